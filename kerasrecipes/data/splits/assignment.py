"""Stratified splits, samples and folds that depend only on the images' content and a seed."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from kerasrecipes.data.dataset import SPLITS, Dataset, Example
from kerasrecipes.data.splits.components import list_groups
from kerasrecipes.data.splits.inheritance import SplitMap, was_trained_on
from kerasrecipes.errors import InputError
from kerasrecipes.recipe.schema import ResolvedRecipe, SplitName


class _Unit:
    """The examples of one group, and their count in each stratum."""

    def __init__(self, members: list[Example]) -> None:
        self.members, self.counts = members, Counter(sorted(member.stratum for member in members))
        self.is_validation = any(member.split == "validation" for member in members)


def assign_splits(
    examples: Sequence[Example], fractions: Mapping[SplitName, float], seed: int, pins: SplitMap | None = None
) -> list[Example]:
    """Move `fractions` of each class out of the training split.

    `pins` fixes the splits of some images, by digest; `fractions` then apply to the other images.

    Training images whose group extends into a given split move only if their class has too few others.
    """
    pins = pins or {}
    if not (fractions or pins):
        return list(examples)
    train_counts = Counter(example.stratum for example in examples if example.split == "train")
    class_sizes = Counter(example.stratum for example in examples)
    quotas = {
        split: {key: _compute_quotas(fractions, class_sizes[key], size)[split] for key, size in train_counts.items()}
        for split in fractions
    }
    result, free, linked = [], [], []
    for unit in _rank_units(examples, seed):
        if pinned := {pins[member.digest] for member in unit.members if member.digest in pins}:
            for member in unit.members:
                group_split = min(pinned, key=SPLITS.index) if member.split == "train" else member.split
                result.append(replace(member, split=(split := pins.get(member.digest, group_split))))
                if member.split == "train" != split:
                    train_counts[member.stratum] -= 1
        elif any(member.split != "train" for member in unit.members):
            result += [member for member in unit.members if member.split != "train"]
            if training := [member for member in unit.members if member.split == "train"]:
                linked.append(_Unit(training))
        else:
            free.append(unit)

    if pins and fractions:
        _set_incremental_quotas(quotas, fractions, [*free, *linked], pins, result, seed)

    # The test split is taken from one end of the ranking and validation from the other, so neither moves the other.
    for split in ("test", "validation"):
        if split in fractions:
            selected, free = _select_units(free, quotas[split], train_counts)
            if linked:
                selected_counts = Counter(member.stratum for unit in selected for member in unit.members)
                deficits = {
                    name: quota - selected_counts[name] if 2 * selected_counts[name] < quota else 0
                    for name, quota in quotas[split].items()
                }
                extra_units, linked = _select_units(linked, deficits, train_counts)
                selected += extra_units
            training = [example for example in result if example.split == "train"]
            training += [member for unit in (*free, *linked) for member in unit.members]
            selected, required = _partition_removable(selected, training)
            result += required
            result += [replace(member, split=split) for unit in selected for member in unit.members]
        free.reverse()
        linked.reverse()
    return result + [member for unit in (*free, *linked) for member in unit.members]


def get_split_limits(recipe: ResolvedRecipe) -> dict[SplitName, int]:
    return dict.fromkeys(SPLITS, limit) if isinstance(limit := recipe.data.limit, int) else limit or {}


def apply_limits(recipe: ResolvedRecipe, examples: Sequence[Example]) -> list[Example]:
    """Sample each split down to its `data.limit`. With `data.split.folds`, validation images count as training ones."""
    if recipe.data.split.folds:
        examples = [replace(item, split="train") if item.split == "validation" else item for item in examples]
    limits = get_split_limits(recipe)
    selected = [example for example in examples if example.split not in limits]
    for split, limit in limits.items():
        candidates = [example for example in examples if example.split == split]
        selected += sample_examples(candidates, limit, recipe.data.split.seed, every_class=split == "train")
    return selected


def sample_examples(examples: Sequence[Example], count: int, seed: int, *, every_class: bool) -> list[Example]:
    """Sample `count` examples in class proportions, one of each class first. Samples of growing size are nested."""
    sizes = Counter(example.stratum for example in examples)
    seen_counts: Counter[str] = Counter()
    keyed = []
    for example in sorted(
        examples, key=lambda example: (_compute_rank(example.digest, seed, "sample"), example.stratum)
    ):
        rank = seen_counts[example.stratum]
        keyed.append(((rank + 0.5) / sizes[example.stratum] if rank else 0, example))
        seen_counts[example.stratum] += 1
    keyed.sort(key=lambda pair: pair[0])
    return [example for _, example in keyed[: max(count, len(sizes)) if every_class else count]]


@dataclass(frozen=True, eq=False)
class Folds:
    examples: tuple[Example, ...]
    indices: np.ndarray  # each example's fold, from 0; -1 for one that is never held out
    count: int

    @property
    def filled_count(self) -> int:
        return len(set(self.indices.tolist()) - {-1})

    @property
    def has_validation_examples(self) -> bool:
        return any(example.split == "validation" for example in self.examples)


def assign_folds(examples: Sequence[Example], fold_count: int, seed: int, inherited: SplitMap | None = None) -> Folds:
    """Partition `examples` by group and class. Those of the validation split go into the first fold.

    A class that consists of one group, and the images that an earlier run trained on, are never held out.
    """
    sizes = Counter(example.stratum for example in examples)
    fold_counts: list[Counter[str]] = [Counter() for _ in range(fold_count)]
    fold_sizes = [0] * fold_count
    fold_by_digest: dict[str, int] = {}
    # Large groups go first, so that the small ones can balance the folds.
    for unit in sorted(_rank_units(examples, seed), key=lambda unit: (not unit.is_validation, -len(unit.members))):
        options = [
            (
                sum(fold_counts[fold][label] * count / sizes[label] ** 2 for label, count in unit.counts.items()),
                size,
                fold,
            )
            for fold, size in enumerate(fold_sizes)
            if all(fold_counts[fold][label] + count < sizes[label] for label, count in unit.counts.items())
        ]
        is_trained = any(was_trained_on(member, inherited or {}) for member in unit.members)
        if unit.is_validation or (options and not is_trained):
            fold = 0 if unit.is_validation else min(options)[-1]
            fold_counts[fold].update(unit.counts)
            fold_sizes[fold] += len(unit.members)
            fold_by_digest.update((member.digest, fold) for member in unit.members)
    return Folds(tuple(examples), np.array([fold_by_digest.get(item.digest, -1) for item in examples]), fold_count)


def assign_all_folds(dataset: Dataset, fold_count: int, seed: int) -> Folds:
    """Partition the training and validation examples alike, and raise InputError if a fold stays empty."""
    examples = [replace(example, split="train") for example in dataset.non_test_examples]
    folds = assign_folds(examples, fold_count, seed, dict(dataset.inherited_splits))
    if (filled_count := folds.filled_count) < fold_count:
        qualifier = "that the earlier run did not train on" if dataset.inherited_splits else "or groups"
        raise InputError(
            f"Expected enough separate images {qualifier} for {fold_count} folds, found enough for {filled_count}."
        )
    return folds


def assign_default_folds(recipe: ResolvedRecipe, dataset: Dataset) -> Folds | None:
    """Return an ensemble's folds of all non-test images, or None if the validation split must stay out of training."""
    if not (recipe.trains_ensemble and recipe.keeps_last_epoch) or "validation" in dataset.given_splits:
        return None
    folds = assign_folds(dataset.non_test_examples, recipe.model.head.ensemble_size or 1, recipe.data.split.seed)
    return folds if folds.filled_count == folds.count else None


def create_folds(dataset: Dataset, fold_count: int, seed: int) -> list[Dataset]:
    """Return a dataset for each fold of `assign_all_folds`, with that fold as its validation split."""
    return hold_out_folds(dataset, assign_all_folds(dataset, fold_count, seed))


def hold_out_folds(dataset: Dataset, folds: Folds) -> list[Dataset]:
    """Return a dataset of `folds.examples` for each fold, with that fold as its validation split."""
    variants = [(replace(example, split="train"), replace(example, split="validation")) for example in folds.examples]
    pairs = list(zip(variants, folds.indices.tolist(), strict=True))
    return [replace(dataset, examples=tuple(pair[i == fold] for pair, i in pairs)) for fold in range(folds.count)]


def _compute_rank(digest: str, seed: int, purpose: str) -> bytes:
    return hashlib.sha256(f"{purpose} {seed} {digest}".encode()).digest()


def _rank_units(examples: Sequence[Example], seed: int) -> list[_Unit]:
    """Return the groups, ranked by their smallest digest and `seed`."""
    groups = list_groups(examples)
    groups.sort(key=lambda group: _compute_rank(min(member.digest for member in group), seed, "split"))
    return [_Unit(group) for group in groups]


def _compute_quotas(fractions: Mapping[SplitName, float], class_size: int, train_count: int) -> dict[SplitName, int]:
    """Return how many of a class's `train_count` training images each split gets."""
    # Beside a very large given split, a fraction of the class could be most of the training images.
    total_fraction = sum(fractions.values())
    base_count = min(class_size, train_count * max(0.5, total_fraction) / total_fraction)
    quotas = {split: max(1, int(fraction * base_count + 0.5)) for split, fraction in fractions.items()}
    while sum(quotas.values()) >= train_count:
        quotas[max(quotas, key=lambda split: (quotas[split], split == "validation"))] -= 1
    return quotas


def _set_incremental_quotas(
    quotas: dict[SplitName, dict[str, int]],
    fractions: Mapping[SplitName, float],
    new_units: list[_Unit],
    pins: Mapping[str, SplitName],
    assigned: list[Example],
    seed: int,
) -> None:
    """Set `quotas` to `fractions` of the new images, whatever the sizes of the pinned splits."""
    new_counts = Counter(member.stratum for unit in new_units for member in unit.members)
    old_classes = {example.stratum for example in assigned if example.digest in pins and example.split == "train"}
    present = {(example.stratum, example.split) for example in assigned}
    first_digest = min((member.digest for unit in new_units for member in unit.members), default="")
    for split, fraction in fractions.items():
        # Remainders carry over between classes, from a hashed start, so that a few images a class are not rounded away.
        remainder = (_compute_rank(first_digest, seed, split)[0] + 0.5) / 256
        for label in sorted(quotas[split]):
            count = new_counts[label]
            if label in old_classes:
                quota, remainder = divmod(remainder + fraction * count, 1)
                quotas[split][label] = max(int(quota), count >= len(SPLITS) and (label, split) not in present)
            else:
                quotas[split][label] = _compute_quotas(fractions, count, count)[split] if count else 0


def _partition_removable(selected: list[_Unit], training: list[Example]) -> tuple[list[_Unit], list[Example]]:
    """Return the `selected` units that can leave training, and the examples of the others.

    With several labels, the quotas count only an image's rarest label, and could remove every image of another.
    """
    trained_classes, removable, required = {name for example in training for name in example.names}, [], []
    for unit in selected:
        if {name for member in unit.members for name in member.tags or ()} - trained_classes:
            trained_classes.update(name for member in unit.members for name in member.names)
            required += unit.members
        else:
            removable.append(unit)
    return removable, required


def _is_removable(unit: _Unit, train_counts: Mapping[str, int]) -> bool:
    return all(train_counts[label] > count for label, count in unit.counts.items())


def _select_units(
    ranked: list[_Unit], quotas: Mapping[str, int], train_counts: Counter[str]
) -> tuple[list[_Unit], list[_Unit]]:
    """Return the units that best approximate `quotas`, and the rest. Decrements `train_counts`."""
    deficits = dict(quotas)
    selected = []
    selected_indices = set()

    def select_unit(index: int) -> None:
        selected_indices.add(index)
        selected.append(ranked[index])
        for label, count in ranked[index].counts.items():
            deficits[label] -= count
            train_counts[label] -= count

    for index, unit in enumerate(ranked):
        # The decrease of the squared distance to the quotas; for a single image, whether its class is below its quota.
        gain = sum(count * (2 * deficits[label] - count) for label, count in unit.counts.items())
        if gain > 0 and _is_removable(unit, train_counts):
            select_unit(index)

    # If every group exceeds the quota, take the smallest, so that the class or split is not left empty.
    if any(0 < quota == deficits[label] for label, quota in quotas.items()):
        for index, unit in sorted(enumerate(ranked), key=lambda entry: len(entry[1].members)):
            is_unrepresented = all(0 < quotas[label] == deficits[label] for label in unit.counts)
            if index not in selected_indices and is_unrepresented and _is_removable(unit, train_counts):
                select_unit(index)
    return selected, [unit for index, unit in enumerate(ranked) if index not in selected_indices]

"""Inherit the splits of a continued run or a teacher, so that no image that was trained on is tested on."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Set
from pathlib import Path
from typing import Any

from kerasrecipes.data.dataset import SPLITS, Dataset, Example
from kerasrecipes.data.splits.components import compute_group_ids
from kerasrecipes.recipe.overrides import find_record
from kerasrecipes.recipe.schema import ResolvedRecipe, SplitName
from kerasrecipes.storage.record import RESULT_FILE, RunSpec, read_record
from kerasrecipes.system.csv_io import read_csv, write_csv

SPLITS_FILE = "splits.csv"
_ABSENT_FILE = "earlier_splits.csv"  # keys of earlier runs that are absent from this run's data and may return

SplitMap = dict[str, SplitName]  # by an image's digest, or by "group " and a group's name


def write_splits(run_directory: Path, dataset: Dataset) -> None:
    group_ids = compute_group_ids(dataset.examples)
    sizes = Counter(group_ids)
    rows = [
        (item.path, item.label, item.split, item.digest, "" if (group, sizes[group]) == (item.digest, 1) else group)
        for item, group in zip(dataset.examples, group_ids, strict=True)
    ]
    write_csv(run_directory / SPLITS_FILE, ("path", "label", "split", "hash", "group"), rows)
    written = _merge_entries(
        entry for *_, split, digest, group in rows for entry in _list_entries(digest, group, split)
    )
    # A joined group has one ID in splits.csv, so the names of its other subjects are stored with the absent keys.
    subjects = [
        (f"group {key}", example.split)
        for example in dataset.examples
        for key in (example.group, example.original_id, *map(" ".join, example.identifiers))
        if key
    ]
    others = _merge_entries([*dataset.inherited_splits.items(), *dataset.restored_splits.items(), *subjects])
    others |= {example.digest: example.split for example in dataset.unlabelled}
    if absent := sorted(others.items() - written.items()):
        write_csv(run_directory / _ABSENT_FILE, ("key", "split"), absent)


def read_stored_splits(run_directory: Path) -> SplitMap:
    """Return the split of each image and group in this run and the runs that it continues."""
    rows = read_csv(run_directory / SPLITS_FILE)
    entries = [entry for row in rows for entry in _list_entries(row["hash"], row.get("group"), row["split"])]
    absent = read_csv(path) if (path := run_directory / _ABSENT_FILE).exists() else []
    return _merge_entries([*entries, *((row["key"], row["split"]) for row in absent)])


def read_inherited_splits(recipe: ResolvedRecipe) -> SplitMap:
    """Return the merged splits of the runs in `model.weights` and `model.teacher`."""
    entries: list[tuple[str, SplitName]] = []
    for key, run in (("model.weights", recipe.model.earlier_run), ("model.teacher", recipe.model.teacher)):
        if run and not (run / RESULT_FILE).is_file():
            hint = f" The best run of a search is in {run / 'best'}." if (run / "best").is_dir() else ""
            raise recipe.error(key, f"expected the folder of a finished run, found no {RESULT_FILE} in {run}.{hint}")
        try:
            entries += read_stored_splits(run).items() if run else ()
        except (OSError, KeyError, ValueError):
            message = f"{run}/{SPLITS_FILE} is missing or damaged, so the training images of that run are unknown."
            raise recipe.error(key, message) from None
    return _merge_entries(entries)


def read_inherited_decoding(recipe: ResolvedRecipe) -> tuple[int | None, tuple[float, float] | None]:
    """Return the decoder and pixel range of the run that the recipe continues or was stored with."""
    run = recipe.model.earlier_run or recipe.config.document.stored_directory
    if not (run and (path := find_record(run)) and (spec := read_record(path, RunSpec))):
        return None, None
    return spec.model.decoder, spec.model.pixel_range if recipe.model.earlier_run else None


def compute_pinned_splits(examples: list[Example], inherited: SplitMap, given_splits: Set[SplitName]) -> SplitMap:
    """Return the inherited split of each known image, and of each new training image of a known group.

    A source with `given_splits` may move an image towards training, but never away from it.
    """
    entries = []
    for example in examples:
        group_splits = _find_group_splits(example, inherited) if example.split == "train" else []
        if split := inherited.get(example.digest, min(group_splits, key=SPLITS.index, default=None)):
            pinned = min(split, example.split, key=SPLITS.index) if split in given_splits else split
            entries.append((example.digest, pinned))
    return _merge_entries(entries)


def was_trained_on(example: Example, inherited: Mapping[str, SplitName]) -> bool:
    return "train" in (inherited.get(example.digest), *_find_group_splits(example, inherited))


def describe_inherited_splits(examples: list[Example], inherited: SplitMap, pinned: SplitMap) -> Iterator[str]:
    if pinned:
        yield (
            f"{len(pinned):,} distinct images keep the splits of the earlier run or teacher; "
            "data.split applies only to the others."
        )
    held_out = [item for item in examples if item.split != "train"]
    if moved := [item for item in held_out if SPLITS.index(pinned.get(item.digest, "test")) < SPLITS.index(item.split)]:
        yield (
            f"Some images that are given for validation or the test were in another split of the earlier run, and "
            f"stay in that split: found {len(moved):,}, such as {moved[0].path}."
        )
    if related := [item for item in held_out if item.digest not in pinned and was_trained_on(item, inherited)]:
        yield (
            f"The earlier run trained on the groups of images that are given for validation or the test, which can "
            f"inflate the results: found {len(related):,}, such as {related[0].path}."
        )


def _find_group_splits(example: Example, inherited: Mapping[str, SplitName]) -> list[SplitName]:
    """Return the earlier splits of the example's subjects and original."""

    def get_splits(keys: Iterable[str | None]) -> list[SplitName]:
        return [split for key in keys if key and (split := inherited.get(f"group {key}"))]

    # A bare value is the fallback: it survives a renamed column, but may also be a value of another identifier.
    bare_values = [example.group] if example.group else [value for _, value in example.identifiers]
    subject_splits = get_splits(map(" ".join, example.identifiers)) or get_splits(bare_values)
    return subject_splits + get_splits([example.original_id])


def _list_entries(digest: str, group: str | None, split: Any) -> list[tuple[str, Any]]:
    return [(digest, split), *([(f"group {group}", split)] if group else [])]


def _merge_entries(entries: Iterable[tuple[str, Any]]) -> SplitMap:
    """A key with several splits gets the first in the order train, validation, test."""
    return dict(sorted(entries, key=lambda entry: -SPLITS.index(entry[1])))

"""Restore the splits of the run that a recipe was stored with, so that a change to the splitter does not affect it."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

from kerasrecipes.data.dataset import SPLITS, Dataset, Example
from kerasrecipes.data.splits.assignment import get_split_limits
from kerasrecipes.data.splits.components import ORIGINAL_PREFIX
from kerasrecipes.data.splits.inheritance import SPLITS_FILE, SplitMap, read_stored_splits
from kerasrecipes.errors import InputError
from kerasrecipes.recipe.overrides import read_document
from kerasrecipes.recipe.schema import Data, ResolvedRecipe, SplitName
from kerasrecipes.storage.record import RESULT_FILE, Result, read_result
from kerasrecipes.system.csv_io import read_csv

_IGNORED_KEYS = {"unlabelled", "image_size", "resize", "pixel_range", "extra_bands"}  # they do not affect splits


@dataclass(frozen=True)
class StoredSplits:
    directory: Path
    result: Result
    examples: list[Example]
    omitted: list[Example]  # by `data.limit`
    splits: SplitMap

    def apply_fingerprint(self, dataset: Dataset) -> Dataset:
        """Give `dataset` the stored fingerprint, unless its unlabelled images differ from the stored ones."""
        is_same = dataset.counts == self.result.counts and all(row.digest in self.splits for row in dataset.unlabelled)
        aliases = {dataset.fingerprint: self.result.data_fingerprint} if is_same else {}
        return replace(dataset, fingerprint_aliases=aliases, restored_splits=self.splits)


def restore_splits(
    recipe: ResolvedRecipe, examples: list[Example], given_splits: Set[SplitName], inherited: SplitMap
) -> StoredSplits | None:
    """Return `examples` in their stored splits and groups, or None if the settings, images or labels differ."""
    if not (root := recipe.config.document.stored_directory):
        return None
    directory = root if (root / RESULT_FILE).is_file() else root / "best"
    # An unfinished or damaged run has no usable splits, and can still be trained from its recipe.
    with suppress(OSError, KeyError, ValueError, InputError):
        result = read_result(directory)
        if not _has_same_settings(recipe, read_document(root).values, result):
            return None
        rows, splits = read_csv(directory / SPLITS_FILE), read_stored_splits(directory)
        # Only a held-out split that the source gives is part of an example's key; the splitter chose the others.
        fixed = given_splits - {"train", "validation" if recipe.data.split.folds else "train"}
        unmatched = defaultdict[tuple[str, str, str | None], list[Example]](list)
        for example in examples:
            unmatched[example.digest, example.label, example.split if example.split in fixed else None].append(example)
        restored = []
        for row in rows:
            if not (matches := unmatched[row["hash"], row["label"], row["split"] if row["split"] in fixed else None]):
                return None
            restored.append(_apply_row(matches.pop(0), row))
        omitted = [
            replace(item, split=splits.get(item.digest, "test")) for items in unmatched.values() for item in items
        ]
        counts = Counter(example.split for example in restored)
        if omitted and all(counts[split] < limit for split, limit in get_split_limits(recipe).items()):
            return None
        # The run that it continues may have been trained again since.
        if any(SPLITS.index(inherited.get(item.digest, "test")) < SPLITS.index(item.split) for item in restored):
            return None
        return StoredSplits(directory, result, restored, omitted, splits)
    return None


def _has_same_settings(recipe: ResolvedRecipe, stored: dict[str, Any], result: Result) -> bool:
    ancestors = {"weights": recipe.model.earlier_run, "teacher": recipe.model.teacher}
    if any(run and run.resolve() != Path(stored["model"].get(key, "")).resolve() for key, run in ancestors.items()):
        return False
    # The splits are those of `result`, which is one trial if `stored` is the recipe of a search.
    data = stored["data"] | {"split": result.recipe["data"].get("split", {})}
    expected = Data.model_validate(data).model_dump(exclude=_IGNORED_KEYS)
    return recipe.config.data.model_dump(exclude=_IGNORED_KEYS) == expected


def _apply_row(example: Example, row: Mapping[str, str]) -> Example:
    example, group_id = replace(example, split=cast("SplitName", row["split"])), row.get("group")
    if not group_id or group_id == example.digest:
        return example
    if example.group or group_id.startswith(ORIGINAL_PREFIX):
        return replace(example, original_id=group_id)
    return replace(example, group=group_id)

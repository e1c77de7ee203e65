"""Read new data as a stored run read its own, and match it against the images that the run has seen."""

from collections.abc import Sequence
from pathlib import Path

from kerasrecipes.data.dataset import Example, Listing
from kerasrecipes.data.loader import read_source, require_source
from kerasrecipes.data.names import format_sample
from kerasrecipes.data.signatures import Signatures
from kerasrecipes.data.splits.groups import mark_copies
from kerasrecipes.data.splits.inheritance import SplitMap, read_stored_splits
from kerasrecipes.data.splits.stored_signatures import inherit_splits, read_signatures
from kerasrecipes.errors import InputError, suggest_spelling
from kerasrecipes.inference.predictor import Run
from kerasrecipes.models.backbones.catalog import describe_backbone
from kerasrecipes.recipe.loader import OverrideLayer, read_recipe
from kerasrecipes.recipe.overrides import Overrides
from kerasrecipes.system.atomic_io import PathLike
from kerasrecipes.system.progress import log_info

_LABEL_KEYS = ("label_pattern", "level", "columns", "path_template", "finding_values", "relabel", "drop")
_TASK_KEYS = ("task", "label_separator")


def match_stored_splits(run: Run, examples: Sequence[Example]) -> SplitMap:
    """Return the run's splits, extended to those of `examples` that are copies of its images."""
    if not run.finished:
        return {}
    splits, notes = inherit_splits(examples, read_signatures([run.folder]), read_stored_splits(run.folder))
    for note in notes:
        log_info(note)
    if run.result.cross_validation:  # the saved model then trained on the images of every fold
        return {key: "train" if split == "validation" else split for key, split in splits.items()}
    return splits


def group_copies(run: Run, examples: list[Example]) -> list[Example]:
    """Mark the copies among `examples`, so that they count once in a statistic, unless the run disabled that."""
    if run.spec.recipe["data"].get("split", {}).get("groups") == "stated":
        return examples
    return mark_copies(examples, Signatures(examples))[0]


def read_labelled_source(run: Run, source: PathLike, overrides: Overrides, classes: Sequence[str]) -> Listing:
    """Read `source` with default settings if its labels are then in `classes`, or else with the run's."""
    data, stored = require_source(source), run.spec.recipe["data"]
    label_settings = {key: value for key, value in stored.items() if key in _LABEL_KEYS}
    task_settings = {key: value for key, value in stored.items() if key in _TASK_KEYS}
    if groups := stored.get("split", {}).get("groups"):
        task_settings["split"] = {"groups": groups}
    errors: list[InputError] = []
    unknown_labels: list[set[str]] = []
    # Column inference could select other label or group columns than the run's.
    columns = label_settings.get("columns") or {}
    preferred = [{"columns": columns}] if columns.get("label") or (columns.get("group") and "table" in data) else []
    if run.task.has_open_label_set and label_settings:  # any label is valid, even one that `relabel` replaces
        preferred.insert(0, label_settings)
    for settings in [*preferred, {}, label_settings] if label_settings else [{}]:
        # Naming the source in an override makes the run's settings inherited, so those that don't apply are no error.
        layer = OverrideLayer({f"data.{key}": path for key, path in data.items()}, "evaluate", Path())
        try:
            recipe = read_recipe({"data": task_settings | settings}, overrides, describe_backbone, base_layers=[layer])
            listing = read_source(recipe)
        except InputError as error:
            errors.append(error)
            continue
        run.task.validate_examples(listing.examples)
        if listing.labels <= set(classes):
            return listing
        unknown_labels.append(listing.labels - set(classes))
        if relabel := label_settings.get("relabel"):
            # Labels that are already classes, or nearly, must not match one of the run's patterns, such as '*'.
            folded = {name.casefold() for name in classes}
            unchanged = {label: label for label in listing.labels - relabel.keys() if label.casefold() in folded}
            label_settings["relabel"] = unchanged | relabel
    if not unknown_labels:
        raise errors[len(preferred)]
    labels = min(unknown_labels, key=len)
    raise InputError(
        f"{source} has labels that the run does not know: "
        f"{format_sample(labels)}.{suggest_spelling(min(labels), classes)} "
        f"Its classes are {format_sample(classes, 20)}. data.relabel renames labels, and data.drop leaves them out."
    )

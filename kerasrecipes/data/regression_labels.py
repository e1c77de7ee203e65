"""Parse and stratify regression targets."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from kerasrecipes.data.dataset import Example, Listing
from kerasrecipes.data.splits.components import compute_group_ids
from kerasrecipes.recipe.schema import ResolvedRecipe

TARGET_NAME = "value"  # the name of a regression's one output, used in place of a class name
MAX_STRATUM_COUNT = 10
MIN_IMAGES_PER_STRATUM, MIN_GROUPS_PER_STRATUM = 20, 10
MAX_ABSOLUTE_TARGET = 1e30  # float32 ends at 3e38

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE | re.ASCII)
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


def parse_numeric_labels(recipe: ResolvedRecipe, listing: Listing) -> Listing:
    """Return `listing` with each label parsed as a number, written in one canonical form, and stratified."""
    ambiguous = [example for example in listing.examples if "," in example.label]
    has_decimal_point = any("." in example.label for example in listing.examples)
    if ambiguous and (has_decimal_point or all(_THOUSANDS.fullmatch(example.label.strip()) for example in ambiguous)):
        raise recipe.error(
            "data.task",
            f'the comma in "{ambiguous[0].label}", the label of {ambiguous[0].path}, could mark decimals or '
            "thousands. Write numbers as 1234.5.",
        )
    examples = [replace(item, label=_normalize_target(recipe, item), tags=(TARGET_NAME,)) for item in listing.examples]
    skipped = tuple((file, None) for file, _ in listing.skipped)
    return replace(listing, examples=stratify_targets(examples), skipped=skipped)


def stratify_targets(examples: Sequence[Example]) -> list[Example]:
    """Assign each example to a quantile of the targets, so that every split gets their whole range.

    Every stratum gives each split at least one group, so few groups need few strata to keep the split fractions.
    """
    if not examples:
        return []
    targets = np.array([float(example.label) for example in examples])
    group_count = len(set(compute_group_ids(examples)))
    limits = MAX_STRATUM_COUNT, len(examples) // MIN_IMAGES_PER_STRATUM, group_count // MIN_GROUPS_PER_STRATUM
    stratum_count = max(1, min(limits))
    edges = np.quantile(targets, np.arange(1, stratum_count) / stratum_count, method="lower")
    strata = np.searchsorted(edges, targets)
    return [replace(example, rarest_label=str(stratum)) for example, stratum in zip(examples, strata, strict=True)]


def _normalize_target(recipe: ResolvedRecipe, example: Example) -> str:
    text = example.label.strip().replace(",", ".").replace("\N{MINUS SIGN}", "-")
    if not (_NUMBER.fullmatch(text) and abs(float(text)) < MAX_ABSOLUTE_TARGET):
        raise recipe.error(
            "data.task",
            f'regression expects a number as each label, found "{example.label}" for {example.path}. '
            "data.relabel can give that label a number, and data.drop leaves its images out.",
        )
    return np.format_float_positional(float(text) + 0.0, trim="-")

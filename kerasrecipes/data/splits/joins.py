"""Join identifiers into groups, and check that the groups can be split."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence

from kerasrecipes.data.dataset import Example
from kerasrecipes.data.names import format_sample
from kerasrecipes.data.splits.components import compute_group_ids, find_components
from kerasrecipes.data.splits.identifiers import (
    Evidence,
    Identifier,
)
from kerasrecipes.recipe.schema import ResolvedRecipe

MIN_GROUP_COUNT = 3  # one for each split
MAX_JOINED_FRACTION = 0.85  # of the images, in the largest group that a join of identifiers creates


def build_copy_identifier(examples: Sequence[Example]) -> Identifier:
    """Return an identifier with one value for the copies and identical files of each original."""
    return Identifier("copies", "pixels", Evidence.VALUES, list(compute_group_ids(examples)))


def count_merges(values: Sequence[str | None], group_ids: Iterable[str | int]) -> int:
    """Return how many times a value occurs in one more of `group_ids`; 0 if the values nest within the groups."""
    pairs = {(value, group_id) for value, group_id in zip(values, group_ids, strict=True) if value}
    return len(pairs) - len({value for value, _ in pairs})


def join_identifiers(identifiers: Sequence[Identifier], example_count: int) -> list[str | int]:
    """Return each example's connected component over `identifiers`, or its index if it has no value in any.

    A component is named by its smallest value of the widest identifier, so that adding a nested identifier changes
    neither the names nor the dataset fingerprint.
    """
    ordered = sorted(
        identifiers,
        key=lambda item: (len(item.counts) - item.counts.total(), -item.evidence, item.source != "column", item.name),
    )
    rows = list(zip(*(identifier.values for identifier in ordered), strict=True)) or [()] * example_count
    keys = {row: [f"{rank:04}{value}" for rank, value in enumerate(row) if value] for row in set(rows)}
    roots = find_components(keys.values())
    names = {
        root: f"{ordered[rank].name} {root[4:]}" if (rank := int(root[:4])) else root[4:] for root in roots.values()
    }
    return [names[roots[keys[row][0]]] if keys[row] else index for index, row in enumerate(rows)]


def count_per_class(examples: Sequence[Example], keys: Iterable[Hashable]) -> Counter[str]:
    """Return the number of distinct `keys` in each class. A regression has one class."""
    pairs = {(name, key) for example, key in zip(examples, keys, strict=True) for name in example.names}
    return Counter(name for name, key in pairs if key is not None)


def explain_unsplittable(
    recipe: ResolvedRecipe, examples: Sequence[Example], split_count: int, identifiers: list[Identifier]
) -> str | None:
    """Return why joining `identifiers` leaves no usable held-out split, or None if it leaves one."""
    group_ids = join_identifiers(identifiers, len(examples))
    sizes = Counter(group_ids)
    if len(sizes) < min(split_count, len(examples)):
        return f"leaves {len(sizes)} group{'s' * (len(sizes) > 1)}; expected at least {split_count}"
    largest_size = max(sizes.values())
    if largest_size > MAX_JOINED_FRACTION * len(examples) and all(
        max(identifier.counts.values(), default=0) < largest_size for identifier in identifiers
    ):
        return f"joins {largest_size:,} of {len(examples):,} images; expected at most {MAX_JOINED_FRACTION:.0%}"
    image_counts = count_per_class(examples, range(len(examples)))
    group_counts = count_per_class(examples, group_ids)
    untestable = [name for name, count in group_counts.items() if count == 1 < image_counts[name]]
    has_too_few_classes = len(group_counts) - len(untestable) < (2 if recipe.data.kind == "one label" else 1)
    if untestable and (has_too_few_classes or 2 * sum(image_counts[key] for key in untestable) > image_counts.total()):
        return f"leaves one group for each of the classes {format_sample(untestable, 4)}; expected at least 2 a class"
    return None

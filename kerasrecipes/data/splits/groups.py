"""Mark the copies of one original, find leaked test images, and describe the grouping."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from kerasrecipes.data.dataset import Example
from kerasrecipes.data.names import format_sample
from kerasrecipes.data.signatures import Signatures
from kerasrecipes.data.splits.components import ORIGINAL_PREFIX, compute_group_ids, find_components, list_groups
from kerasrecipes.data.splits.file_stems import find_stems
from kerasrecipes.data.splits.identifiers import Identifier
from kerasrecipes.data.splits.inheritance import was_trained_on
from kerasrecipes.data.splits.near_duplicates import find_copies, find_shared_layouts
from kerasrecipes.data.splits.selection import SubjectSelection
from kerasrecipes.recipe.schema import SplitName


@dataclass(frozen=True)
class Grouping:
    copies: Mapping[str, list[list[Example]]] = field(default_factory=dict)  # by the images' relation to their original
    layouts: Sequence[list[Example]] = ()  # clusters of similar images that are not joined
    selection: SubjectSelection = field(default_factory=lambda: SubjectSelection([], {}, {}))


def mark_copies(examples: Sequence[Example], signatures: Signatures) -> tuple[list[Example], Grouping]:
    """Return `examples` with `original_id` set where pixels or names show a common original, and those groups."""
    copy_groups = {"are copies of": find_copies(examples, signatures), "are named after": find_stems(examples)}
    roots = find_components(
        [example.digest for example in group] for groups in copy_groups.values() for group in groups
    )
    marked = [
        replace(example, original_id=ORIGINAL_PREFIX + root[:16]) if (root := roots.get(example.digest)) else example
        for example in examples
    ]
    layouts = find_shared_layouts(examples, signatures)
    layouts = [layout for layout in layouts if len({roots.get(item.digest, item.digest) for item in layout}) > 1]
    return marked, Grouping({relation: groups for relation, groups in copy_groups.items() if groups}, layouts)


def find_leaked_digests(examples: Sequence[Example], inherited: Mapping[str, SplitName]) -> frozenset[str]:
    """Return the digests of the test images whose joined group was also trained or validated on."""
    pairs = list(zip(examples, compute_group_ids(examples), strict=True))
    seen_ids = {
        group_id for example, group_id in pairs if example.split != "test" or was_trained_on(example, inherited)
    }
    return frozenset(example.digest for example, group_id in pairs if example.split == "test" and group_id in seen_ids)


def summarize_grouping(examples: Sequence[Example], grouping: Grouping) -> Iterator[str]:
    """Yield at most two notes: what stays in one split, and which evidence of groups was found and not used."""
    selection = grouping.selection
    phrases = [_describe_copies(relation, groups) for relation, groups in grouping.copies.items()]
    if subject_sizes := Counter(example.group for example in examples if example.group):
        names = format_sample(identifier.name for identifier in selection.used)
        source = f" by {names}" if selection.used else ""
        phrases.insert(0, f"{subject_sizes.total():,} images form {len(subject_sizes):,} groups{source}")
    if phrases:
        yield f"New splits keep related images together: {'; '.join(phrases)}."
    sentences = []
    if selection.unused:
        names = format_sample(map(_format_name, selection.unused)).replace('"', "")
        sentences.append(f"Possible identifiers that group nothing: {names}. data.split.groups lists the ones to use.")
    ungrouped = {example.digest for example in examples if not example.group}
    if similar_count := sum(len(layout) for layout in grouping.layouts if ungrouped & {item.digest for item in layout}):
        sentences.append(
            f"{similar_count:,} similar images are split as independent images, as they fill most of a class, "
            "differ in label or are not close enough to be copies. Frames of one scene would inflate the results."
        )
    if sentences:
        yield " ".join(sentences)


def summarize_overlaps(examples: Sequence[Example]) -> Iterator[str]:
    """Yield at most one note on the identical files and subjects that are in several splits or classes."""
    problem, sentences = "in more than one of the given splits can flatter the results", []
    if conflicts := _find_conflicts(examples, "digest", "split"):
        sentences.append(f"Identical images {problem}: found {len(conflicts):,}.")
    if conflicts := _find_conflicts(examples, "digest", "label"):
        sentences.append(f"Identical images have different labels: found {len(conflicts):,}.")
    if conflicts := _find_conflicts(examples, "group", "split"):
        sentences.append(f"Groups {problem}: found {format_sample((str(group[0].group) for group in conflicts), 3)}.")
    if sentences:
        yield " ".join(sentences)


def _find_conflicts(examples: Sequence[Example], key: str, attribute: str) -> list[list[Example]]:
    """Return the lists of examples that share a value of the field `key` and differ in the field `attribute`."""
    members = defaultdict(list)
    for example in examples:
        members[getattr(example, key)].append(example)
    return [
        group for value, group in members.items() if value and len({getattr(item, attribute) for item in group}) > 1
    ]


def summarize_leaks(examples: Sequence[Example], leaked: frozenset[str]) -> Iterator[str]:
    if leaked:
        digests = [example.digest for example in examples if example.split == "test"]
        yield (
            f"{sum(digest in leaked for digest in digests):,} of the {len(digests):,} test images are leaked: "
            "training or validation has a copy, or another image of the same original or group."
        )


def list_grouping_details(examples: Sequence[Example], grouping: Grouping, leaked: frozenset[str]) -> Iterator[str]:
    """Yield the report's sentences on each identifier and kind of copy. `examples` are in their final splits."""
    selection = grouping.selection
    for identifier in selection.used:
        missing_count = len(identifier.values) - identifier.counts.total()
        yield (
            f'"{identifier.name}" groups {identifier.counts.total():,} images by {len(identifier.counts):,} values, '
            f"such as {format_sample(identifier.counts, 3)}."
            + f" {missing_count:,} images have no value."
            * bool(missing_count)
        )
    for counter, parent in selection.nested.items():
        yield f'The numbers of "{counter.name}" restart within "{parent.name}", so they join no further images.'
    for identifier, reason in selection.unused.items():
        yield f'"{identifier.name}", with the values {format_sample(identifier.counts, 3)}, is not used: {reason}.'
    for relation, groups in grouping.copies.items():
        yield f"{_describe_copies(relation, groups)}, such as {_format_pair(groups[0], 'digest')}."
        if mixed := [group for group in groups if len({example.label for example in group}) > 1]:
            yield f"{len(mixed):,} of these have different labels, such as {_format_pair(mixed[0], 'label')}."
    if layouts := grouping.layouts:
        yield f"{len(layouts):,} sets of similar images are not joined, such as {_format_pair(layouts[0], 'digest')}."
    for attribute in ("split", "label"):
        if conflicts := _find_conflicts(examples, "digest", attribute):
            pair = _format_pair(conflicts[0], attribute)
            yield f"{len(conflicts):,} identical images have different {attribute}s, such as {pair}."
    members = list_groups(examples)
    if len(members) < len(examples):
        largest_size = max(map(len, members))
        yield f"The {len(examples):,} images are in groups of up to {largest_size:,}, {len(members):,} in all."
    if spanning := [group for group in members if len({example.split for example in group}) > 1]:
        yield f"{len(spanning):,} groups span several splits, such as that of {_format_pair(spanning[0], 'split')}."
    if paths := [example.path for example in examples if example.split == "test" and example.digest in leaked]:
        yield f"The leaked test images are {format_sample(paths, 3)}."
    if selection.used or grouping.copies:
        yield "data.split.groups selects the identifiers; data.split.groups=stated turns the detection off."


def _format_name(identifier: Identifier) -> str:
    """Return the identifier's name, with an example value unless it is a column."""
    return identifier.name if identifier.source == "column" else f"{identifier.name} (such as {min(identifier.counts)})"


def _describe_copies(relation: str, groups: list[list[Example]]) -> str:
    return f"{sum(map(len, groups)):,} images {relation} {len(groups):,} original{'s' * (len(groups) > 1)}"


def _format_pair(group: list[Example], attribute: str) -> str:
    """Return the paths of two examples in `group` that differ in `attribute`."""
    other = next(example for example in group if getattr(example, attribute) != getattr(group[0], attribute))
    return f"{group[0].path} and {other.path}"

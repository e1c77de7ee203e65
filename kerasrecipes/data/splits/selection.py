"""Select the identifiers that name subjects, such as patients or videos."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from statistics import median

import numpy as np

from kerasrecipes.data.dataset import Example
from kerasrecipes.data.splits.components import compute_group_ids
from kerasrecipes.data.splits.identifiers import (
    Evidence,
    Identifier,
)
from kerasrecipes.data.splits.joins import (
    MIN_GROUP_COUNT,
    build_copy_identifier,
    count_merges,
    count_per_class,
    explain_unsplittable,
    join_identifiers,
)
from kerasrecipes.recipe.schema import ResolvedRecipe

# Thresholds for identifiers whose name has no subject noun.
MIN_VALUE_COUNT = 10
MIN_WORDS_PER_CLASS = 8  # fewer words, or more images for each, are more likely subclasses than subjects
MAX_IMAGES_PER_WEAK_VALUE = 30
MIN_LABEL_AGREEMENT = 0.8  # corrected for chance, as Cohen's kappa is
MAX_TARGET_CORRELATION = 0.95

_FIRST_NUMBER = re.compile(r"\d+(?:\.\d+)?")


class Verdict(Enum):
    """What to do with an identifier whose name has no subject noun. The value is the reason to leave it unused."""

    USE = "use"
    IGNORE = "ignore"
    AMBIGUOUS = "its values may be subjects or subclasses"
    TOO_COARSE = "it has too few values a class, or too many images a value, to be taken for subjects"
    SPANS_INDIVIDUALS = "its values span several individuals and do not predict their labels"
    SPANS_SPLITS = "the given splits share its values"


@dataclass(frozen=True)
class SubjectSelection:
    used: list[Identifier]
    nested: dict[Identifier, Identifier]  # counters such as `study1`, each with the identifier in which it restarts
    unused: dict[Identifier, str]  # each with the reason


def select_identifiers(
    recipe: ResolvedRecipe, examples: Sequence[Example], candidates: list[Identifier], source_labels: Mapping[str, str]
) -> SubjectSelection:
    """Select the named identifiers, and then the unnamed ones that join what is still separate."""
    named = _select_named(recipe, examples, candidates)
    unnamed = [
        identifier
        for identifier in sorted(candidates, key=lambda item: len(item.counts))
        if identifier.evidence < Evidence.SUBJECT and identifier.counts.total() > len(identifier.counts)
        if not _encodes_label(recipe, examples, identifier, source_labels)
    ]
    # In `anna/session1/`, the counter shows that its parent directory is the subject.
    counters = [item for item in named.used if item.source != "column" and item.evidence == Evidence.SUBJECT]
    used = named.used + [
        parent
        for parent in unnamed
        if parent.source == "directory"
        and any(len(item.counts) < len(parent.counts) and _restarts_within(item, parent) for item in counters)
    ]
    # A counter may restart within an unnamed identifier, which it must not hide by joining everything first.
    possible_counters = _find_counters(examples, used, [*used, *unnamed])
    copies = build_copy_identifier(examples)
    unit_ids = join_identifiers([*(item for item in used if item not in possible_counters), copies], len(examples))
    has_individuals = any(
        item.evidence == Evidence.INDIVIDUAL and 2 * item.counts.total() > len(examples) for item in used
    )
    verdicts = {
        identifier: _classify_unnamed(recipe, examples, identifier, unit_ids, has_individuals)
        for identifier in unnamed
        if identifier not in used and count_merges(identifier.values, unit_ids)
    }
    accepted = [identifier for identifier, verdict in verdicts.items() if verdict == Verdict.USE]
    reported = set(Verdict) - {Verdict.USE, Verdict.IGNORE}
    unused = named.unused | {item: verdict.value for item, verdict in verdicts.items() if verdict in reported}
    nested = _find_counters(examples, [*used, *accepted, *unused], [*used, *accepted])
    used = [identifier for identifier in used if identifier not in nested]
    for identifier in accepted:
        if identifier not in nested and count_merges(identifier.values, join_identifiers(used, len(examples))):
            used.append(identifier)
    group_ids = join_identifiers(used, len(examples))
    unused = {item: unused[item] for item in unused if item not in nested and count_merges(item.values, group_ids)}
    return SubjectSelection(used, nested, unused)


def _select_named(
    recipe: ResolvedRecipe, examples: Sequence[Example], candidates: list[Identifier]
) -> SubjectSelection:
    """Select among the `candidates` that are explicit or have a subject noun."""
    used, unused = [], {}
    copy_ids, indices = compute_group_ids(examples), range(len(examples))
    for identifier in candidates:
        if identifier.evidence == Evidence.EXPLICIT:
            used.append(identifier)
        elif identifier.evidence >= Evidence.SUBJECT:
            is_file_name = identifier.source == "filename"
            if count_merges(identifier.values, copy_ids if is_file_name else indices):
                if reason := _explain_non_subject(recipe, examples, identifier):
                    unused[identifier] = reason
                else:
                    used.append(identifier)
    individuals = [identifier for identifier in used if identifier.evidence == Evidence.INDIVIDUAL]
    for identifier in used:
        is_subject = identifier.evidence == Evidence.SUBJECT
        if is_subject and any(_is_cohort(examples, identifier, item) for item in individuals):
            unused[identifier] = Verdict.SPANS_INDIVIDUALS.value
    return SubjectSelection([identifier for identifier in used if identifier not in unused], {}, unused)


def _is_cohort(examples: Sequence[Example], identifier: Identifier, individual: Identifier) -> bool:
    """Return whether the few values of `identifier` are categories of individuals or visits, such as am and pm."""
    value_count = len(identifier.counts)
    if value_count >= MIN_VALUE_COUNT or len(individual.counts) < max(MIN_VALUE_COUNT, 2 * value_count):
        return False
    if count_merges(individual.values, (value or "" for value in identifier.values)):
        return not identifier.is_numbered
    rows = {
        name: (value, example.label)
        for example, value, name in zip(examples, identifier.values, individual.values, strict=True)
    }
    return not _predicts_label(list(rows.values()))


def _explain_non_subject(recipe: ResolvedRecipe, examples: Sequence[Example], identifier: Identifier) -> str | None:
    """Return why the values of an identifier with a subject noun are not subjects, or None if they may be."""
    rows = list(zip(examples, identifier.values, strict=True))
    if len({value for example, value in rows if example.split == "train"}) == 1:
        return "it has one value in all training images"
    pairs = {(value, example.label.casefold()) for example, value in rows}
    repeats_label = all(
        value == label or (label in value and not _FIRST_NUMBER.search(value)) for value, label in pairs if value
    )
    if repeats_label and len(identifier.counts) <= len({label for _, label in pairs}):
        return "its values are the class names"
    is_flag = not identifier.is_numbered or identifier.counts.keys() <= {"0", "1", "0.0", "1.0"}
    is_bare_noun = identifier.name.casefold().isalpha() and not identifier.name.casefold().endswith("id")
    if len(identifier.counts) < MIN_GROUP_COUNT and is_flag and is_bare_noun:
        return "its values are two categories"
    return None


def _encodes_label(
    recipe: ResolvedRecipe, examples: Sequence[Example], identifier: Identifier, source_labels: Mapping[str, str]
) -> bool:
    """Return whether `identifier` follows from the label and split, as class directories and class indices do."""
    if recipe.data.kind == "several labels" or (identifier.source, identifier.evidence) == ("column", Evidence.SERIAL):
        return False
    rows = [(value, example) for example, value in zip(examples, identifier.values, strict=True) if value]
    if recipe.data.kind == "one label":
        keys = [(value, (source_labels[example.path], example.split)) for value, example in rows]
        value_counts = Counter(key for _, key in set(keys))
        return median(value_counts[key] for _, key in keys) < 2
    pairs = {(value, example.label) for value, example in rows}
    numbers = [(float(match[0][:30]), float(label)) for value, label in pairs if (match := _FIRST_NUMBER.search(value))]
    if len(numbers) < MIN_GROUP_COUNT or not np.ptp(numbers, axis=0).all():
        return False
    return bool(abs(np.corrcoef(np.array(numbers), rowvar=False).flat[1]) > MAX_TARGET_CORRELATION)


def _classify_unnamed(
    recipe: ResolvedRecipe,
    examples: Sequence[Example],
    identifier: Identifier,
    unit_ids: list[str | int],
    has_individuals: bool,
) -> Verdict:
    """Classify `identifier` by its values. Examples with equal `unit_ids` are already joined, and count once."""
    rows = {
        (unit_id, value): example
        for example, value, unit_id in zip(examples, identifier.values, unit_ids, strict=True)
        if value
    }
    if identifier.source == "filename":
        # `12_cat.jpg` and `12_dog.jpg` only share a serial number, and a few repeats are a coincidence.
        repeats = Counter((value, example.label, example.split) for (_, value), example in rows.items())
        if 2 * sum(count for count in repeats.values() if count > 1) < len(rows):
            return Verdict.IGNORE
    value_count, class_value_counts = len(identifier.counts), count_per_class(examples, identifier.values)
    # The median is over images, so that a long tail of rare classes does not decide.
    per_class = median([class_value_counts[name] for example in rows.values() for name in example.names] or [0])
    predicts_label = _predicts_label([(value, example.label) for (_, value), example in rows.items()])
    is_serial = identifier.evidence == Evidence.SERIAL
    is_words = not (is_serial or identifier.is_numbered)
    if not (predicts_label or is_serial or (is_words and identifier.source == "directory")):
        return Verdict.IGNORE
    if per_class < 2 and not (is_serial and identifier.source == "column"):
        return Verdict.IGNORE
    if has_individuals and not predicts_label:
        return Verdict.SPANS_INDIVIDUALS
    has_large_values = identifier.counts.total() > MAX_IMAGES_PER_WEAK_VALUE * value_count
    if identifier.source == "filename" and not predicts_label:
        if value_count < MIN_VALUE_COUNT:
            return Verdict.IGNORE
        if has_large_values:
            return Verdict.TOO_COARSE
    if is_words:
        if per_class < MIN_WORDS_PER_CLASS or has_large_values:
            return Verdict.TOO_COARSE
        splits = {(value, example.split) for (_, value), example in rows.items()}
        return Verdict.SPANS_SPLITS if len(splits) > 1.5 * value_count else Verdict.AMBIGUOUS
    is_fine = per_class >= MIN_GROUP_COUNT and (value_count >= MIN_VALUE_COUNT or (is_serial and predicts_label))
    if is_fine and not explain_unsplittable(recipe, examples, MIN_GROUP_COUNT, [identifier]):
        return Verdict.USE
    return Verdict.TOO_COARSE


def _predicts_label(rows: Sequence[tuple[str | None, str]]) -> bool:
    """Return whether the (value, label) `rows` that share a value also share their label, far above chance."""

    def count_pairs(keys: Iterable[Hashable]) -> int:
        return sum(count * (count - 1) for count in Counter(keys).values())

    values = [value for value, _ in rows]
    if len(rows) - len(set(values)) < MIN_VALUE_COUNT:
        return False
    chance = count_pairs(label for _, label in rows) / (len(rows) * (len(rows) - 1))
    return count_pairs(rows) / count_pairs(values) - chance > MIN_LABEL_AGREEMENT * (1 - chance)


def _find_counters(
    examples: Sequence[Example], identifiers: list[Identifier], parents: list[Identifier]
) -> dict[Identifier, Identifier]:
    """Map each of `identifiers` whose numbering restarts within one of `parents` to that parent."""

    def get_rank(identifier: Identifier) -> tuple[bool, bool, int]:
        rows = [(value, example.label) for example, value in zip(examples, identifier.values, strict=True) if value]
        return identifier.evidence >= Evidence.INDIVIDUAL, _predicts_label(rows), len(identifier.counts)

    return {
        child: parent
        for child in identifiers
        if child.evidence < Evidence.INDIVIDUAL
        for parent in parents
        if parent is not child and _restarts_within(child, parent) and get_rank(child) < get_rank(parent)
    }


def _restarts_within(child: Identifier, parent: Identifier) -> bool:
    """Return whether `child` counts from 0 or 1 again in most values of `parent`, as `study1` does in each patient."""
    if len({_FIRST_NUMBER.sub("", value) for value in child.counts}) > 1 or not child.is_numbered:
        return False
    pairs = [(value, other) for value, other in zip(child.values, parent.values, strict=True) if value and other]
    if len(set(pairs)) == len(dict(pairs)):  # no value recurs in another parent, as with `lesion7_1`
        return False
    numbers = defaultdict(set)
    for value, parent_value in set(pairs):
        numbers[parent_value].add(float(_FIRST_NUMBER.findall(value)[-1]))
    restart_count = sum(min(values) <= 1 and max(values) <= 2 * len(values) for values in numbers.values())
    return restart_count > max(1, len(numbers) / 2) and 2 * len(pairs) > child.counts.total()

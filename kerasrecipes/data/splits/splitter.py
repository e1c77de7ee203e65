"""Convert a listing to a split dataset: restore the stored splits, or group the examples and assign new ones."""

from collections.abc import Iterator, Mapping, Set
from dataclasses import replace

from kerasrecipes.data.dataset import SPLITS, Dataset, Example, Listing
from kerasrecipes.data.names import format_sample, get_natural_sort_key
from kerasrecipes.data.regression_labels import stratify_targets
from kerasrecipes.data.signatures import Signatures
from kerasrecipes.data.splits import assignment, groups, inheritance, subjects
from kerasrecipes.data.splits.stored_signatures import inherit_splits, read_signatures
from kerasrecipes.data.splits.stored_splits import restore_splits
from kerasrecipes.data.unlabelled import add_unlabelled_examples, validate_teacher
from kerasrecipes.data.validation import validate_class_counts, validate_decision_data
from kerasrecipes.recipe.schema import ResolvedRecipe, SplitName
from kerasrecipes.recipe.unused_keys import find_keys_unused_on_data, validate_not_explicit


def split_listing(
    recipe: ResolvedRecipe,
    source_key: str,
    listing: Listing,
    source_labels: Mapping[str, str],
    signatures: Signatures,
    *,
    allow_ambiguous: bool,
) -> Dataset:
    """`source_labels` maps each path to its label before `data.relabel`. `allow_ambiguous` accepts any grouping."""
    source_splits = {example.split for example in listing.examples}
    if recipe.data.split.pooled:
        listing = replace(listing, examples=[replace(example, split="train") for example in listing.examples])
    given_splits = frozenset(() if recipe.data.split.pooled else source_splits)
    fractions = _get_missing_fractions(recipe, given_splits)
    inherited, notes = inheritance.read_inherited_splits(recipe), list[str]()
    examples = listing.examples
    if recipe.decision.level == "group" and recipe.config.document.stored_directory:
        # splits.csv has only the joined groups, and neither the subjects nor their identifiers.
        examples = subjects.assign_subjects(recipe, listing, source_labels, held_out_count=0)[0].examples
    stored = restore_splits(recipe, examples, given_splits, inherited)
    records = read_signatures(filter(None, (recipe.model.earlier_run, recipe.model.teacher)))
    if recipe.data.split.groups != "stated":
        inherited, notes = inherit_splits(listing.examples, records, inherited, signatures)

    if stored:
        grouping, unlimited = groups.Grouping(), _stratify(recipe, [*stored.examples, *stored.omitted])
        examples = unlimited[: len(stored.examples)]
        notes += [
            f"The splits and groups are those stored in {stored.directory}.",
            *groups.summarize_overlaps(examples),
        ]
    else:
        held_out_count = 0 if allow_ambiguous else len(fractions) + bool(recipe.data.split.folds)
        listing, grouping = _group_examples(recipe, listing, source_labels, signatures, held_out_count)
        pins = inheritance.compute_pinned_splits(listing.examples, inherited, given_splits)
        unlimited = assignment.assign_splits(listing.examples, fractions, recipe.data.split.seed, pins)
        if pins:
            validate_class_counts(recipe, source_key, replace(listing, examples=unlimited))
        examples = assignment.apply_limits(recipe, unlimited)
        notes += groups.summarize_grouping(listing.examples, grouping)
        notes += groups.summarize_overlaps(listing.examples)
        notes += inheritance.describe_inherited_splits(listing.examples, inherited, pins)

    examples.sort(key=lambda example: (example.digest, example.label, example.split, example.group or ""))
    leaked = groups.find_leaked_digests(examples, inherited)
    notes += [*_describe_missing_classes(unlimited, fractions), *groups.summarize_leaks(examples, leaked)]
    unused_keys = find_keys_unused_on_data(recipe, source_splits, {example.split for example in examples})
    dataset = Dataset(
        classes=tuple(sorted({name for example in examples for name in example.names}, key=get_natural_sort_key)),
        examples=tuple(examples),
        skipped=tuple(file for file, _ in listing.skipped),
        notes=(*listing.notes, *notes),
        grouping_details=tuple(groups.list_grouping_details(examples, grouping, leaked)),
        unused_keys=(*listing.unused_keys, *validate_not_explicit(recipe, unused_keys)),
        unused_drops=listing.unused_drops,
        source_spec=listing.source_spec,
        inherited_splits=inherited,
        inherited_records=records,
        leaked=leaked,
        given_splits=given_splits,
    )
    validate_decision_data(recipe, dataset)
    if recipe.model.teacher:
        validate_teacher(recipe, dataset.classes)
        dataset = add_unlabelled_examples(recipe, dataset, unlimited) if recipe.data.unlabelled else dataset
    return stored.apply_fingerprint(dataset) if stored else dataset


def _group_examples(
    recipe: ResolvedRecipe, listing: Listing, labels: Mapping[str, str], signatures: Signatures, held_out_count: int
) -> tuple[Listing, groups.Grouping]:
    examples, grouping = listing.examples, groups.Grouping()
    if recipe.data.split.groups != "stated":
        examples, grouping = groups.mark_copies(examples, signatures)
    listing = replace(listing, examples=examples)
    listing, selection = subjects.assign_subjects(recipe, listing, labels, held_out_count=held_out_count)
    return replace(listing, examples=_stratify(recipe, listing.examples)), replace(grouping, selection=selection)


def _stratify(recipe: ResolvedRecipe, examples: list[Example]) -> list[Example]:
    """The number of strata of a regression depends on the number of groups, so they are assigned after grouping."""
    return stratify_targets(examples) if recipe.data.kind == "regression" else examples


def _get_missing_fractions(recipe: ResolvedRecipe, given_splits: Set[SplitName]) -> dict[SplitName, float]:
    """Return the fraction of each held-out split that must be taken from the training images."""
    splits = [split for split in SPLITS[2 if recipe.data.split.folds else 1 :] if split not in given_splits]
    return {split: fraction for split in splits if (fraction := getattr(recipe.data.split, split))}


def _describe_missing_classes(examples: list[Example], fractions: Mapping[SplitName, float]) -> Iterator[str]:
    present = {(example.split, name) for example in examples for name in example.names}
    classes = {label for _, label in present}
    for split in SPLITS[1:]:
        absent = {label for label in classes if (split, label) not in present}
        if absent and absent != classes:
            yield f"The {split} split has no image of {format_sample(absent)}."
        elif absent and split in fractions:
            yield f"There are too few separate images or groups for a {split} split."

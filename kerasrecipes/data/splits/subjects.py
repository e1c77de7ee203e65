"""Assign examples to subjects, and raise an error that lists the options if the grouping is ambiguous."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress

from kerasrecipes.data.ambiguity import Option, create_ambiguity_error
from kerasrecipes.data.dataset import Example, Listing
from kerasrecipes.data.names import format_sample
from kerasrecipes.data.splits.identifiers import (
    Evidence,
    Identifier,
    classify_column_name,
    extract_column_identifiers,
    extract_path_identifiers,
)
from kerasrecipes.data.splits.joins import build_copy_identifier, count_merges, explain_unsplittable, join_identifiers
from kerasrecipes.data.splits.selection import SubjectSelection, Verdict, select_identifiers
from kerasrecipes.errors import suggest_spelling
from kerasrecipes.recipe.schema import ResolvedRecipe
from kerasrecipes.recipe.unused_keys import validate_not_explicit


def is_subject_name(name: str) -> bool:
    """Return whether a column's `name` has a subject noun, as `patient_id` does."""
    return (classify_column_name(name) or Evidence.VALUES) >= Evidence.SUBJECT


def assign_subjects(
    recipe: ResolvedRecipe, listing: Listing, source_labels: Mapping[str, str], *, held_out_count: int
) -> tuple[Listing, SubjectSelection]:
    """Return `listing` with `Example.group` set, and the identifiers that were used and left unused.

    `source_labels` maps each path to its label before `data.relabel`. `held_out_count` is the number of splits to take
    from the training images; AmbiguityError is raised if the groups do not allow them.
    """
    examples = listing.examples
    candidates = list(extract_column_identifiers(examples, listing.metadata))
    if recipe.data.folder or recipe.data.table:
        candidates += extract_path_identifiers(examples)
    candidates = [identifier for identifier in candidates if identifier.counts]
    selection = select_identifiers(recipe, examples, candidates, source_labels)
    if stated_key := _get_stated_key(recipe):
        names = recipe.data.split.groups if isinstance(recipe.data.split.groups, tuple) else ()
        listing = _validate_names(recipe, listing, names, candidates)
        used = [item for item in candidates if item.evidence == Evidence.EXPLICIT or item.name in names]
        group_ids = join_identifiers(used, len(examples))
        omitted = [
            identifier
            for identifier in (*selection.used, *selection.unused)
            if identifier.source != "filename" or identifier.evidence >= Evidence.SUBJECT
            if count_merges(identifier.values, group_ids)
        ]
        selection = SubjectSelection(used, {}, dict.fromkeys(omitted, f"{stated_key} does not list it"))
    if held_out_count and len(selection.used) > bool(stated_key):  # a single stated identifier is the user's choice
        is_training = [example.split == "train" for example in examples]
        restricted = [replace(item, values=list(compress(item.values, is_training))) for item in selection.used]
        _validate_splittable(recipe, list(compress(examples, is_training)), restricted, held_out_count + 1)
    if held_out_count and not recipe.data.level:
        _validate_unambiguous(recipe, selection)
    # A value that occurs once joins nothing here, but may name a subject of an earlier or later run.
    unique = [
        identifier
        for identifier in candidates
        if identifier.evidence >= Evidence.SUBJECT and identifier.source != "filename" and not stated_key
        if identifier not in selection.used and identifier.counts.total() == len(identifier.counts)
    ]
    if not (selection.used or unique):
        return listing, selection
    grouped = []
    for index, group in enumerate(join_identifiers(selection.used, len(examples))):
        pairs = tuple((item.name, value) for item in (*selection.used, *unique) if (value := item.values[index]))
        grouped.append(replace(examples[index], group=group if isinstance(group, str) else None, identifiers=pairs))
    return replace(listing, examples=grouped), selection


def _get_stated_key(recipe: ResolvedRecipe) -> str | None:
    """Return the recipe key that replaces the automatic selection, if any."""
    if recipe.data.columns and recipe.data.columns.group:
        return "data.columns.group"
    if recipe.data.split.groups not in (None, "auto"):
        return "data.split.groups"
    return None


def _validate_names(
    recipe: ResolvedRecipe, listing: Listing, names: Sequence[str], candidates: list[Identifier]
) -> Listing:
    """Raise if `data.split.groups` names an unknown identifier; mark the key as unused if it is only inherited."""
    known = [identifier.name for identifier in candidates]
    if not (unknown := [name for name in names if name not in known]):
        return listing
    reason = (
        f'there is no identifier "{unknown[0]}".{suggest_spelling(unknown[0], known)} The data has '
        f"{format_sample(known, 20)}"
    )
    unused_keys = validate_not_explicit(recipe, [(("data", "split", "groups"), reason)])
    return replace(listing, unused_keys=(*listing.unused_keys, *unused_keys))


def _validate_splittable(
    recipe: ResolvedRecipe, examples: Sequence[Example], identifiers: list[Identifier], split_count: int
) -> None:
    """Raise AmbiguityError, with the subsets of `identifiers` that can be split, if their join cannot be."""
    if all(len(set(identifier.values)) == 1 for identifier in identifiers):
        return
    explain_problem = partial(explain_unsplittable, recipe, examples, split_count)
    copies = [build_copy_identifier(examples)]
    if explain_problem(copies):
        copies = []  # no choice of identifiers would help against these
    if not (problem := explain_problem([*identifiers, *copies])):
        return
    subsets: list[list[Identifier]] = []
    for first in identifiers:
        subset: list[Identifier] = []
        for identifier in (first, *(other for other in identifiers if other is not first)):
            if not explain_problem([*subset, identifier, *copies]):
                subset.append(identifier)
        if first in subset and not any(set(subset) == set(other) for other in subsets):
            subsets.append(subset)
    options = [
        Option(
            f"To hold out new values of {format_sample(item.name for item in subset)}, with the others "
            "in several splits"
            if subset
            else "If the model will only see these same subjects, or the values are not subjects",
            _build_settings(recipe, subset),
        )
        for subset in (*subsets, [])
    ]
    names = format_sample(identifier.name for identifier in identifiers)
    if not explain_problem(identifiers):
        names += " together with the copies of images"
        if all(identifier.source == "column" for identifier in identifiers):
            settings = _build_settings(recipe, identifiers) | {"data.split.groups": "stated"}
            options.insert(0, Option("If the apparent copies are different images", settings))
    question = f"grouping by {names} {problem}, so no split is leak-free."
    raise create_ambiguity_error(recipe, "data.table" if recipe.data.table else "data.folder", question, *options)


def _validate_unambiguous(recipe: ResolvedRecipe, selection: SubjectSelection) -> None:
    """Raise AmbiguityError for words that may name subjects (`anna`, `ben`) or subclasses (`beagle`, `pug`)."""
    for identifier, reason in selection.unused.items():
        if reason == Verdict.AMBIGUOUS.value:
            raise create_ambiguity_error(
                recipe,
                "data.table" if recipe.data.table else "data.folder",
                f'do the values of "{identifier.name}", {format_sample(identifier.counts, 4)}, name subjects?',
                Option("To keep each value in one split", _build_settings(recipe, [*selection.used, identifier])),
                Option("If they are subclasses or attributes", _build_settings(recipe, selection.used)),
            )


def _build_settings(recipe: ResolvedRecipe, identifiers: list[Identifier]) -> dict[str, object]:
    """Return the overrides that group by `identifiers` alone."""
    columns = [identifier.name for identifier in identifiers if identifier.source == "column"]
    paths = [identifier.name for identifier in identifiers if identifier.source != "column"]
    settings: dict[str, object] = {"data.columns.group": columns or "none"} if recipe.data.table else {}
    if paths or not recipe.data.table or isinstance(recipe.data.split.groups, tuple):
        settings["data.split.groups"] = paths
    return settings

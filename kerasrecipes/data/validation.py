"""Reject data that would give misleading results."""

import re
from collections import Counter, defaultdict

from kerasrecipes.data.ambiguity import Option, create_ambiguity_error
from kerasrecipes.data.dataset import Dataset, Listing
from kerasrecipes.data.names import format_sample, get_natural_sort_key, normalize_unicode
from kerasrecipes.data.splits.assignment import assign_default_folds
from kerasrecipes.errors import suggest_spelling
from kerasrecipes.recipe.schema import ResolvedRecipe

MAX_SKIPPED_FRACTION = 0.1
MIN_SKIPPED_LIMIT = 5
NO_LABEL = "has no label"  # prefix of the skip reason of a row whose image is readable


def validate_unreadable_count(recipe: ResolvedRecipe, key: str, listing: Listing) -> None:
    files = [file for file, _ in listing.skipped if not file.reason.startswith(NO_LABEL)]
    count = len(files) + len(listing.examples)
    problem = ""
    if len(files) > max(MIN_SKIPPED_LIMIT, MAX_SKIPPED_FRACTION * count) or (files and not listing.examples):
        problem = (
            f"{len(files)} of {count} images cannot be used, and at most {MAX_SKIPPED_FRACTION:.0%} may be skipped"
        )
    else:
        readable = Counter(example.label for example in listing.examples)
        for name, skipped in Counter(label for _, label in listing.skipped if label is not None).items():
            if skipped > readable[name]:
                files = [file for file, label in listing.skipped if label == name]
                problem = f'{skipped} of the {skipped + readable[name]} images of the class "{name}" cannot be used'
                break
    if problem:
        lines = "".join(f"\n  {file.path} {file.reason}" for file in files[:5])
        raise recipe.error(key, f"{problem}. Repair or remove them:{lines}" + ("\n  …" if files[5:] else ""))


def validate_classes(recipe: ResolvedRecipe, key: str, listing: Listing) -> None:
    validate_class_counts(recipe, key, listing)
    if recipe.data.table:
        validate_class_spellings(recipe, key, listing)
        validate_label_separator(recipe, listing)


def validate_class_counts(recipe: ResolvedRecipe, key: str, listing: Listing) -> None:
    training_classes = {name for example in listing.examples if example.split == "train" for name in example.names}
    if listing.examples and not training_classes:
        actual = format_sample({example.split for example in listing.examples})
        raise recipe.error(key, f"expected images to train on, found only the splits {actual}.")
    if recipe.data.kind == "regression" and training_classes:
        if len(values := {example.label for example in listing.examples if example.split == "train"}) < 2:
            problem = f"expected at least two different numbers to train on, found only {format_sample(values)}."
            raise recipe.error(key, problem)
    elif len(training_classes) < 2:
        hint = " That is after relabel and drop." if recipe.data.relabel or recipe.data.drop else listing.advice
        actual = f"only {format_sample(training_classes)}" if training_classes else "none"
        raise recipe.error(key, f"expected at least two classes to train on, found {actual}.{hint}")
    if unseen := listing.labels - training_classes:
        name = min(unseen, key=get_natural_sort_key)
        example = next(example for example in listing.examples if name in example.names)
        raise recipe.error(
            key,
            f"found {format_sample(unseen)} in the validation or test split ({example.path}), but not among the "
            f"training images.{suggest_spelling(name, training_classes)} "
            "Add training images, or use data.relabel or data.drop.",
        )


def validate_class_spellings(recipe: ResolvedRecipe, key: str, listing: Listing) -> None:
    """Cat and cat, or 1 and 1.0, are more likely a typo than two classes. The letters A and a are not."""
    spellings = defaultdict(set)
    for name in listing.labels - set(recipe.data.relabel.values()):
        normalized = name if len(name) == 1 else " ".join(name.casefold().split())
        spellings[re.sub(r"^(\d+)[.,]0+$", r"\1", normalized)].add(name)
    for _, names in sorted(spellings.items()):
        if len(names) > 1:
            first, second, *_ = sorted(names)
            raise recipe.error(
                key,
                f"the labels {format_sample(names)} differ only in how they are written. Spell them alike, or set "
                f"data.relabel: {{'{first}': '{second}'}} joins them, {{'{first}': '{first}'}} does not.",
            )


def validate_label_separator(recipe: ResolvedRecipe, listing: Listing) -> None:
    """Without the right separator, each combination of labels would become a class of its own."""
    labels, separator = listing.labels, recipe.data.label_separator
    joined: dict[str, list[str]] = defaultdict(list)
    for name in sorted(labels - set(recipe.data.relabel.values())):
        if separator and (name[-1] in ",;|" or name.count("[") != name.count("]") or name.startswith("['")):
            raise recipe.error("data.label_separator", f'expected only "{separator}" between labels, found "{name}".')
        delimiter = next((delimiter for delimiter in ";,| " if delimiter in name), None)
        if delimiter and {part.strip() for part in name.split(delimiter)} <= labels:
            joined[delimiter].append(name)
    for delimiter, (name, *others) in joined.items():
        if delimiter != " " or len(others) >= 2:  # "red wine" may be a class beside "red" and "wine"
            expected = f'"{separator}" between labels' if separator else "one label in each cell"
            raise create_ambiguity_error(
                recipe,
                "data.label_separator" if separator else "data.table",
                f'expected {expected}, found "{name}".',
                Option("If an image can have several labels", {"data.label_separator": delimiter}),
                Option("If that is one class", {"data.relabel": {item: item for item in (name, *others)}}),
                obvious=delimiter != " " and not separator,
            )
    if recipe.config.is_explicit("data.label_separator") and all(
        len(example.names) <= 1 for example in listing.examples
    ):
        problem = f'no row has "{separator}" between two labels: found {format_sample(labels)}.'
        raise recipe.error("data.label_separator", problem)


def validate_decision_data(recipe: ResolvedRecipe, dataset: Dataset) -> None:
    """Raise before training if `decision` needs held-out images that the dataset does not have."""
    positive, is_group_level = recipe.decision.positive, recipe.decision.level == "group"
    if positive is None and not (recipe.decision.unknown or is_group_level):
        return
    if is_group_level and not any(example.group for example in dataset.examples):
        problem = "no images share a group. Name the identifier in data.columns.group or data.split.groups."
        raise recipe.error("decision.level", problem)
    held_out, hint = dataset.split("validation"), "Raise data.split.validation, or set data.split.folds."
    if recipe.data.split.folds:
        held_out, hint = dataset.split("train"), "Add images of it."
    elif folds := assign_default_folds(recipe, dataset):
        held_out = tuple(example for example, fold in zip(folds.examples, folds.indices, strict=True) if fold >= 0)
        hint = "A fold can hold it out only if it has two separate images or groups outside the test split."
    if not held_out:
        raise recipe.error("decision", f"is set on validation images, and there are none. {hint}")
    if positive is not None and (name := normalize_unicode(positive)) not in dataset.classes:
        hint = f"{suggest_spelling(name, dataset.classes)} The classes are {format_sample(dataset.classes, 20)}."
        raise recipe.error("decision.positive", f'there is no class "{name}".{hint}')
    if positive is not None and not any(name in item.names for item in held_out):
        raise recipe.error("decision.positive", f'no validation image is of the class "{name}". {hint}')

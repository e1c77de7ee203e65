"""Apply `data.label_separator`, `data.relabel` and `data.drop`."""

from collections import Counter
from collections.abc import Set
from dataclasses import replace
from fnmatch import fnmatchcase

from kerasrecipes.data.dataset import Example, Listing
from kerasrecipes.data.names import format_sample, get_natural_sort_key, normalize_unicode
from kerasrecipes.errors import suggest_spelling
from kerasrecipes.recipe.document import Key
from kerasrecipes.recipe.schema import ResolvedRecipe


def relabel_and_drop(recipe: ResolvedRecipe, listing: Listing) -> Listing:
    separator = recipe.data.label_separator if recipe.data.table else None
    if separator:
        listing = _split_labels(listing, separator)
    labels = listing.labels | {label for _, label in listing.skipped if label}
    classes, unused_keys = _map_labels(recipe, labels)
    dropped, unused_drops = _find_dropped_labels(recipe, classes)
    if len(unused_drops) == len(recipe.data.drop) > 0:
        unused_keys.append(("data", "drop"))
    if separator:
        examples = _assign_tags(
            recipe, listing.examples, {label: classes[label] for label in labels - dropped}, separator
        )
    else:
        examples = [
            example if classes[example.label] == example.label else replace(example, label=classes[example.label])
            for example in listing.examples
            if example.label not in dropped
        ]
    skipped = tuple((file, label and classes[label]) for file, label in listing.skipped if label not in dropped)
    return replace(
        listing, examples=examples, skipped=skipped, unused_keys=tuple(unused_keys), unused_drops=tuple(unused_drops)
    )


def _split_labels(listing: Listing, separator: str) -> Listing:
    """Split each label at `separator`, and merge the rows of one file into one example."""
    by_file: dict[tuple[str, str], Example] = {}
    for example in listing.examples:
        first = by_file.get(key := (example.path, example.split), replace(example, tags=()))
        tags = filter(None, (tag.strip() for tag in example.label.split(separator)))
        by_file[key] = replace(first, tags=(*first.names, *tags))
    return replace(listing, examples=list(by_file.values()), skipped=tuple((file, None) for file, _ in listing.skipped))


def _assign_tags(
    recipe: ResolvedRecipe, examples: list[Example], classes: dict[str, str], separator: str
) -> list[Example]:
    """An image whose labels are all dropped is kept, as a negative for every class."""
    if invalid := [name for name in classes.values() if separator in name]:
        raise recipe.error("data.relabel", f'the class "{invalid[0]}" contains the label separator "{separator}".')
    tag_sets = ({classes[tag] for tag in example.names if tag in classes} for example in examples)
    rows = [sorted(tags, key=get_natural_sort_key) for tags in tag_sets]
    counts = Counter(name for names in rows for name in names)
    rarest_labels = (min(names, key=counts.__getitem__, default="") for names in rows)
    return [
        replace(example, label=separator.join(names), tags=tuple(names), rarest_label=rarest_label)
        for example, names, rarest_label in zip(examples, rows, rarest_labels, strict=True)
    ]


def _map_labels(recipe: ResolvedRecipe, labels: Set[str]) -> tuple[dict[str, str], list[Key]]:
    """Return the class of each label, and the keys of inherited patterns that matched none."""
    classes: dict[str, str] = {}
    unused: list[Key] = []
    for pattern, name in recipe.data.relabel.items():
        if not name:
            raise recipe.error("data.relabel", f'expected a class for "{pattern}", found empty text.')
        matched = _match_labels(labels, normalize_unicode(pattern))
        if matched <= classes.keys():
            key = ("data", "relabel", pattern)
            if recipe.config.document.is_explicit(key):
                problem = "matches only labels that earlier patterns took" if matched else "matches no label"
                hint = "" if matched else suggest_spelling(pattern, labels)
                hint += f" The labels are {format_sample(labels)}."
                raise recipe.error("data.relabel", f'"{pattern}" {problem}.{hint}')
            unused.append(key)
        for label in matched:
            classes.setdefault(label, normalize_unicode(name))
    return {label: classes.get(label, label) for label in labels}, unused


def _match_labels(labels: Set[str], glob: str) -> set[str]:
    # A label such as "size [large]" names itself, although as a pattern it would not.
    if glob in labels and "*" not in glob:
        return {glob}
    return {label for label in labels if fnmatchcase(label, glob)}


def _find_dropped_labels(recipe: ResolvedRecipe, classes: dict[str, str]) -> tuple[set[str], list[str]]:
    """Return the labels to drop, and the inherited `data.drop` entries that match none."""
    dropped, unused = set(), []
    for name in recipe.data.drop:
        # A label before `relabel` also matches; otherwise a catch-all pattern would make it impossible to drop.
        normalized = normalize_unicode(name)
        matched = {label for label in classes if classes[label] == normalized} or classes.keys() & {normalized}
        if not matched:
            if recipe.config.is_explicit("data.drop"):
                names = set(classes.values())
                hint = f"{suggest_spelling(name, names)} The classes are {format_sample(names)}."
                raise recipe.error("data.drop", f'there is no class "{name}".{hint}')
            unused.append(name)
        dropped |= matched
    return dropped, unused

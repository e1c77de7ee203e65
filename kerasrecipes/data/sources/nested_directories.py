"""Handle nested directories: wrappers, a dataset extracted inside itself, and class hierarchies."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from kerasrecipes.data.ambiguity import Option, create_ambiguity_error, describe_classes
from kerasrecipes.data.file_scanner import PathParts
from kerasrecipes.data.integrity import Candidate, scan_images
from kerasrecipes.data.names import are_serial_numbers, find_split_in_name, format_sample, normalize_unicode
from kerasrecipes.recipe.schema import ResolvedRecipe, SplitName

# A file's absolute path, and the parts of that path which remain to give its label.
File = tuple[str, PathParts]


def get_class_at_level(parts: PathParts, level: int) -> str | None:
    """A file above `level` takes its parent directory as its class."""
    return normalize_unicode(parts[min(level, len(parts) - 1) - 1]) if len(parts) > 1 else None


def strip_wrapper_directories(splits: dict[SplitName, list[File]]) -> dict[SplitName, list[File]]:
    """Remove a directory that is a split's only child, as in train/train/ or train/images/."""
    top_names = {split: {get_class_at_level(parts, 1) for _, parts in files} for split, files in splits.items()}
    is_wrapped = len(top_names["train"]) == 1 and all(len(parts) > 2 for _, parts in splits["train"])
    result = dict(splits)
    for split, (name, *other_names) in top_names.items():
        is_split_name = name not in top_names["train"] and find_split_in_name(name or "")[0] == split
        if name and not other_names and (is_wrapped or is_split_name):
            result[split] = [(path, parts[1:]) for path, parts in splits[split]]
    return result


def remove_nested_copy(files: list[File], notes: list[str]) -> list[File]:
    """Deduplicate a directory that repeats its siblings. Images only in the copy join their classes."""
    paths = {parts: path for path, parts in files}
    directories = {parts[:-1] for parts in paths if len(parts) > 1}
    # For each directory whose path ends in that of another, the length of the extra prefix.
    prefix_depths = {
        nested: depth
        for nested in directories
        for depth in range(len(nested) - 1, 0, -1)
        if nested[depth:] in directories and nested[depth] != nested[0]
    }
    unprefixed = {parts: parts[prefix_depths[parts[:-1]] :] for parts in paths if parts[:-1] in prefix_depths}
    counterparts = {nested: original for nested, original in unprefixed.items() if original in paths}
    if not counterparts:
        return files
    listing = scan_images([Candidate(paths[parts], "", "train") for parts in {*counterparts, *counterparts.values()}])
    get_digest = {example.path: example.digest for example in listing.examples}.get
    duplicates = {copy for copy, source in counterparts.items() if get_digest(paths[copy]) == get_digest(paths[source])}
    file_counts = Counter(parts[0] for parts in paths)
    duplicate_counts = Counter(parts[0] for parts in duplicates)
    copy_names = {
        name for name, count in file_counts.items() if 2 * duplicate_counts[name] > min(count, len(paths) - count)
    }
    if not copy_names:
        return files
    count = sum(duplicate_counts[top_name] for top_name in copy_names)
    notes.append(
        f"The folder {format_sample(copy_names)} repeats the folders beside it, so {count:,} copies in it are left out."
    )
    depths = {parts[0]: prefix_depths[parts[:-1]] for parts in sorted(duplicates) if parts[0] in copy_names}
    return [
        (path, parts[min(depths.get(parts[0], 0), len(parts) - 1) :])
        for path, parts in files
        if not (parts[0] in depths and parts in duplicates)
    ]


def validate_class_level(recipe: ResolvedRecipe, files: Sequence[File], notes: list[str], require_level: bool) -> None:
    """If the classes may be below level 1, add a note or, with `require_level`, raise an AmbiguityError."""
    data = recipe.data
    depth = max((len(parts) - 1 for _, parts in files), default=0)
    if data.level and data.level > max(depth, 1):
        raise recipe.error("data.level", f"expected at most {depth}, the depth of the folders, found {data.level}.")
    if data.level or data.label_pattern or depth < 2:
        return
    files = [(path, parts) for path, parts in files if len(parts) > 1 and normalize_unicode(parts[0]) not in data.drop]
    file_counts = Counter(parts[0] for _, parts in files)
    if len(file_counts) < 2:
        return
    children = defaultdict(set)
    for _, parts in files:
        children[parts[0]].add(parts[1] if len(parts) > 2 else "")
    subdirectories = {top_name: names for top_name, names in children.items() if "" not in names}
    for top_name, names in sorted(subdirectories.items()):
        if len((file_counts.keys() & names) - {top_name}) > max(1, len(names) / 2):
            raise create_ambiguity_error(
                recipe,
                "data.folder",
                f'the folder "{top_name}" holds {format_sample(names)} again, with other images.',
                Option("To leave it out", {"data.drop": [*data.drop, top_name]}),
                Option("To add its images to those classes", {"data.level": 2}),
                Option("If it is a class", {"data.level": 1}),
            )
    # Directories that every class has, such as "front" and "side", and numbered ones are no finer classes.
    parent_counts = Counter(name for names in subdirectories.values() for name in names)
    groups = [
        top_name
        for top_name, names in subdirectories.items()
        if len(names) > 1
        and not are_serial_numbers(names)
        and 2 * sum(parent_counts[name] == 1 for name in names) > len(names)
    ]
    if 2 * sum(file_counts[top_name] for top_name in groups) <= len(files) or data.relabel:
        return
    levels = _list_level_options(files, depth)
    if not require_level:
        alternatives = "".join(
            f" data.level={option.settings['data.level']} gives {option.description}." for option in levels[1:]
        )
        notes.append(f"The folders are nested, and the outermost are used as the classes.{alternatives}")
        return
    if len(groups) == 1 and isinstance(data.folder, Path) and (data.folder / groups[0]).is_dir():
        description = f'If only "{groups[0]}" holds the data, {describe_classes(subdirectories[groups[0]])}'
        levels.insert(0, Option(description, {"data.folder": data.folder / groups[0]}))
    raise create_ambiguity_error(
        recipe, "data.folder", "the folders are nested. Which level of them are the classes?", *levels
    )


def _list_level_options(files: Sequence[File], depth: int) -> list[Option]:
    options, previous = [], None
    for level in range(1, depth + 1):
        classes = {get_class_at_level(parts, level) or "" for _, parts in files}
        if classes != previous:
            options.append(Option(describe_classes(classes), {"data.level": level}))
        previous = classes
    return options

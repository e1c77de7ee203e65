"""Read images from directories, labelled by directory or by file name."""

import os
import re
from collections import Counter, defaultdict
from fnmatch import fnmatchcase
from itertools import permutations
from pathlib import Path

from kerasrecipes.data.ambiguity import Option, create_ambiguity_error
from kerasrecipes.data.dataset import Listing
from kerasrecipes.data.file_scanner import PathParts, find_common_prefix, walk_directory
from kerasrecipes.data.integrity import Candidate, scan_images
from kerasrecipes.data.layouts import is_container_name
from kerasrecipes.data.masks import find_masks
from kerasrecipes.data.names import SPLIT_SPELLINGS, find_split_in_name, format_sample, normalize_unicode
from kerasrecipes.data.sources import nested_directories
from kerasrecipes.data.sources.archives import list_archives, resolve_image_directory
from kerasrecipes.data.sources.nested_directories import File
from kerasrecipes.data.sources.sidecars import apply_sidecar_tables
from kerasrecipes.recipe.schema import Data, ResolvedRecipe, SplitName
from kerasrecipes.storage.record import Skipped

_SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(SPLIT_SPELLINGS)})(?=set$|data$|[^a-z]|$)")


def list_files_by_split(
    recipe: ResolvedRecipe, notes: list[str], require_level: bool = False
) -> dict[SplitName, list[File]]:
    directory = recipe.data.folder
    assert directory is not None
    if isinstance(directory, dict):
        if "train" not in directory:
            raise recipe.error("data.folder", f"expected a train folder, found only {format_sample(directory)}.")
        for inner, outer in permutations(directory, 2):
            if directory[inner].resolve().is_relative_to(directory[outer].resolve()):
                message = f"expected separate folders, but {directory[inner]} is part of the {outer} folder."
                raise recipe.error(f"data.folder.{inner}", message)
        splits = {split: _list_files(recipe, f"data.folder.{split}", path, notes) for split, path in directory.items()}
    else:
        files = _list_files(recipe, "data.folder", directory, notes)
        root = Path(files[0][0]).parents[len(files[0][1]) - 1]  # differs from `directory` for an archive
        splits = _group_by_split(recipe, root, files, notes)
    if len(splits) > 1 or isinstance(directory, dict):
        splits = {split: nested_directories.remove_nested_copy(files, notes) for split, files in splits.items()}
        splits = nested_directories.strip_wrapper_directories(splits)
    nested_directories.validate_class_level(recipe, splits["train"], notes, require_level)
    return splits


def read_directory(recipe: ResolvedRecipe) -> Listing:
    notes: list[str] = []
    splits = list_files_by_split(recipe, notes)
    directory = recipe.data.folder
    assert directory is not None
    directories = list(map(resolve_image_directory, directory.values() if isinstance(directory, dict) else [directory]))
    all_candidates, metadata = apply_sidecar_tables(recipe, _label_files(recipe, splits), directories, notes)
    candidates: list[Candidate] = []
    unlabelled: list[tuple[Skipped, None]] = []
    reason = "does not match label_pattern" if recipe.data.label_pattern else "is in no class's folder"
    for split in dict.fromkeys(candidate.split for candidate in all_candidates):
        in_split, files = [candidate for candidate in all_candidates if candidate.split == split], splits.get(split, [])
        if any(candidate.label for candidate in in_split):
            candidates += [candidate for candidate in in_split if candidate.label]
            unlabelled += [(Skipped(candidate.path, reason), None) for candidate in in_split if not candidate.label]
        elif split == "test" and not isinstance(recipe.data.folder, dict):
            notes.append(f"The {len(files)} images of the test folder have no labels and are left out.")
        elif recipe.data.label_pattern:
            actual = format_sample((parts[-1] for _, parts in files), 3)
            raise recipe.error("data.label_pattern", f"matches none of the {split} images, which are named {actual}.")
        else:
            raise recipe.error(
                "data.folder",
                f"expected a folder for each class in {Path(files[0][0]).parent}, found only images. "
                "If their names hold the labels, set data.label_pattern. If a table does, put it beside that folder.",
            )
    listing = scan_images(candidates)
    skipped, advice = (*listing.skipped, *unlabelled), _format_advice(recipe, splits["train"])
    spec = {} if recipe.data.label_pattern else {"level": recipe.data.level or 1}
    return Listing(listing.examples, skipped, tuple(notes), advice, metadata=metadata, source_spec=spec)


def _label_files(recipe: ResolvedRecipe, splits: dict[SplitName, list[File]]) -> list[Candidate]:
    """Return a candidate for each file, with the label "" where neither its directory nor its name gives one."""
    labels = {split: [_extract_label(parts, recipe.data) for _, parts in files] for split, files in splits.items()}
    for split, (name, *other_names) in ((split, set(names)) for split, names in labels.items()):
        if not other_names and is_container_name(name) and name not in labels["train"]:
            labels[split] = [""] * len(splits[split])  # val/images/ is a flat split
    return [
        Candidate(path, label, split)
        for split, files in splits.items()
        for (path, _), label in zip(files, labels[split], strict=True)
    ]


def _list_files(recipe: ResolvedRecipe, key: str, source: Path, notes: list[str]) -> list[File]:
    directory = resolve_image_directory(source)
    if not directory.is_dir():
        actual = "is a file" if directory.exists() else "does not exist"
        raise recipe.error(key, f"expected a folder or zip archive of images, but {source} {actual}.")
    files, archive_names = walk_directory(directory), format_sample(path.name for path in list_archives(directory))
    if not files:
        advice = f" Extract {archive_names}, or name an archive in {key} or data.path_template." * bool(archive_names)
        raise recipe.error(key, f"found no images in {source}.{advice}")
    if archive_names:
        notes.append(f"The archives in {source.name} are not read: {archive_names}.")
    if directory != source and not recipe.data.include:
        # Archives wrap their content in a directory. One level remains for the classes.
        wrappers = find_common_prefix(parts[:-2] for parts in files)
        directory, files = directory.joinpath(*wrappers), [parts[len(wrappers) :] for parts in files]
    if pattern := recipe.data.include:
        included = [parts for parts in files if _matches_pattern(parts, pattern)]
        if not included:
            actual = format_sample(("/".join(parts) for parts in files), 3)
            raise recipe.error("data.include", f'"{pattern}" matches no image in {directory}, which holds {actual}.')
        files = included
    level = 0 if recipe.data.label_pattern else recipe.data.level or 1
    if masks := find_masks(directory, files, level):
        notes.append(f"Left out {len(masks)} masks of other images, such as {directory.joinpath(*min(masks))}.")
    return [(os.sep.join((str(directory), *parts)), parts) for parts in files if parts not in masks]  # noqa: PTH118


def _matches_pattern(parts: PathParts, pattern: str) -> bool:
    path, pattern = (normalize_unicode(text).casefold() for text in ("/".join(parts), pattern.replace("\\", "/")))
    pattern = pattern.removeprefix("./")
    return fnmatchcase(path, pattern) or fnmatchcase(path, pattern.replace("**/", ""))


def _group_by_split(
    recipe: ResolvedRecipe, directory: Path, files: list[File], notes: list[str]
) -> dict[SplitName, list[File]]:
    """Recognize <split>/<class>/ and <class>/<split>/. Any other layout is all training data."""
    files = nested_directories.remove_nested_copy(files, notes)
    depth, names = 0, _detect_top_level_splits(recipe, directory, files)
    if not names:
        depth, names = 1, _detect_class_level_splits(recipe, directory, files)
    if "train" not in names.values():
        return {"train": files}
    splits: dict[SplitName, list[File]] = defaultdict(list)
    unassigned: Counter[str] = Counter()
    for path, parts in files:
        if len(parts) <= depth + 1:
            splits["train"].append((path, parts))
        elif parts[depth] in names:
            splits[names[parts[depth]]].append((path, parts[:depth] + parts[depth + 1 :]))
        else:
            unassigned[parts[depth]] += 1
    if unassigned:
        notes.append(
            f"Left out the {unassigned.total():,} images of {format_sample(unassigned)}, beside the split "
            f"folders {format_sample(names)}. To use them, name each split's folder in data.folder."
        )
    return splits


def _detect_class_level_splits(recipe: ResolvedRecipe, directory: Path, files: list[File]) -> dict[str, SplitName]:
    """Map the directories inside the classes to splits."""
    inner = {parts[1] for _, parts in files if len(parts) > 2}
    names = {name: SPLIT_SPELLINGS[name.lower()] for name in inner if name.lower() in SPLIT_SPELLINGS}
    unassigned = [path for path, parts in files if len(parts) == 2 or (len(parts) > 2 and parts[1] not in names)]
    if unassigned and "train" in names.values() and len(set(names.values())) > 1:
        raise recipe.error(
            "data.folder",
            f"the classes in {directory} have split folders ({format_sample(names)}), but {unassigned[0]} "
            "is in none of them. Move it into one, or leave it out with data.include.",
        )
    return {} if unassigned else names


def _detect_top_level_splits(recipe: ResolvedRecipe, directory: Path, files: list[File]) -> dict[str, SplitName]:
    """Map the top-level directories to splits. Return {} if they are classes, which may include "train"."""
    top_names = {parts[0] for _, parts in files if len(parts) > 1}
    words = {name: match[1] for name in top_names if (match := _SPLIT_WORD.search(name.lower()))}
    names = {name: SPLIT_SPELLINGS[word] for name, word in words.items()}
    # "seg_train" and "seg_test" are splits; "train_station" and "test_tube" beside "harbour" are classes.
    by_affix = defaultdict(set)
    for name, word in words.items():
        by_affix[name.lower().replace(word, "", 1)].add(name)
    if any(group == top_names for group in by_affix.values()) and "train" in names.values():
        return names
    nested = top_names - {parts[0] for _, parts in files if len(parts) == 2}
    subdirectories: dict[str, set[str]] = defaultdict(set)
    for _, parts in files:
        subdirectories[parts[0]].update(name.lower() for name in parts[1:-1][:1])
    common_names = set.intersection(*(subdirectories[name] for name in top_names)) if len(top_names) > 1 else set()
    if (
        # "TrainImages" and "Held out", with the same directories in each
        (any("train" in name.lower() for name in top_names) and len(common_names - SPLIT_SPELLINGS.keys()) > 1)
        or any(len({names[name] for name in group}) > 1 for group in by_affix.values())
        or any(names[name] == "train" for name in by_affix[""] & nested)
        or (len(set(names.values())) > 1 and top_names == set(names))
    ):
        if recipe.data.label_pattern and top_names == set(names):
            return names
        if selected := _select_split_directories(subdirectories, allow_flat=bool(recipe.data.label_pattern)):
            return selected
        proposed = {split: directory / name for name in sorted(nested)[::-1] if (split := find_split_in_name(name)[0])}
        raise create_ambiguity_error(
            recipe,
            "data.folder",
            f"cannot tell whether the folders in {directory} are splits or classes: found {format_sample(top_names)}.",
            *([Option("If these are the splits", {"data.folder": proposed})] if "train" in proposed else []),
            Option("If each is a class", {"data.folder": {"train": directory}}),
        )
    return {}


def _select_split_directories(subdirectories: dict[str, set[str]], allow_flat: bool) -> dict[str, SplitName]:
    """Return the directories whose names differ only in the split, and whose subdirectories, if any, match."""
    groups: dict[str, dict[str, SplitName]] = defaultdict(dict)
    for top_name in sorted(subdirectories):
        split, rest = find_split_in_name(top_name)
        if split:
            groups[rest][top_name] = split
    for _, group in sorted(groups.items()):
        train = next((subdirectories[top_name] for top_name, split in group.items() if split == "train"), None)
        if train is not None and (train or allow_flat) and len(set(group.values())) == len(group) > 1:
            contents = [subdirectories[top_name] - {top_name.lower()} for top_name in group]
            if all(directories & train or not directories for directories in contents):
                return group
    return {}


def _extract_label(parts: PathParts, data: Data) -> str:
    if data.label_pattern is None:
        return nested_directories.get_class_at_level(parts, data.level or 1) or ""
    name, pattern = normalize_unicode(parts[-1]), normalize_unicode(data.label_pattern)
    stem = name.rpartition(".")[0] or name
    match = re.fullmatch(pattern, stem) or re.search(pattern, stem) or re.search(pattern, name)
    return (match and match[1]) or ""


def _format_advice(recipe: ResolvedRecipe, files: list[File]) -> str:
    if recipe.data.label_pattern:
        return ""
    for path, parts in files:
        if len(parts) > 2:
            return f" If the classes are one level down, name the folder {Path(path).parents[len(parts) - 2]}."
    return " Put each class in a folder of its own or, if the files' names hold the labels, set data.label_pattern."

"""Detect segmentation masks, which many datasets store beside their images."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from pathlib import Path

from kerasrecipes.data import memoize
from kerasrecipes.data.file_scanner import PathParts
from kerasrecipes.data.names import MASK_WORDS, find_split_in_name
from kerasrecipes.images import decoder

_WORDS = rf"(?:{MASK_WORDS}|labels?)"
_MASK_AFFIX = re.compile(rf"^{_WORDS}[ _.-]|[ _.-]{_WORDS}(?:[ _-]?\d+)?$")
_MASK_DIRECTORY = re.compile(rf"(?:^|[ _.-]){_WORDS}$")
_LOSSLESS_SUFFIXES = ("png", "bmp", "gif", "tif", "tiff")
_MAX_SHADE_COUNT, _MIN_COVERAGE = 8, 0.9
_SAMPLE_SIZE, _MIN_MASK_FRACTION = 20, 0.8


def find_masks(root: Path, files: Sequence[PathParts], level: int) -> set[PathParts]:
    """Return the files that are named as the mask of another image in their class, and have few shades.

    The name is not sufficient: "anna_mask.jpg" may be a photo. `level` is the depth of the classes, or 0 for none.
    """
    class_by_directory = {parent: _get_class_directory(parent, level) for parent in {parts[:-1] for parts in files}}
    unmarked: dict[PathParts, dict[str, PathParts]] = defaultdict(dict)
    marked: list[tuple[PathParts, str]] = []
    by_stem = defaultdict(list)
    for parts in files:
        class_directory, stem = class_by_directory[parts[:-1]], parts[-1].lower().rpartition(".")[0]
        base_stem = _MASK_AFFIX.sub("", stem)
        if base_stem != stem or any(_MASK_DIRECTORY.search(name.lower()) for name in parts[len(class_directory) : -1]):
            marked.append((parts, base_stem))
        else:
            unmarked[class_directory][stem] = parts
            by_stem[parts[:-1], stem].append(parts)
    candidates = [parts for parts, stem in marked if stem in unmarked[class_by_directory[parts[:-1]]]]
    for group in by_stem.values():
        lossless = [parts for parts in group if parts[-1].lower().endswith(_LOSSLESS_SUFFIXES)]
        if len(lossless) < len(group):
            candidates += lossless
    masks = _select_flat_images(root, candidates)
    classes = set(class_by_directory.values())
    for class_directory in classes:
        if class_directory and _is_named_for_masks(class_directory, classes):
            members = [parts for parts in files if class_by_directory[parts[:-1]] == class_directory]
            other_images = {
                stem: parts for other in sorted(classes - {class_directory}) for stem, parts in unmarked[other].items()
            }
            masks.update(members if _are_matching_masks(root, members, other_images) else ())
    return masks


def _get_class_directory(directories: PathParts, level: int) -> PathParts:
    name = directories[0] if level and directories else ""
    has_split = find_split_in_name(name)[0] and not _MASK_DIRECTORY.search(name.lower())
    return directories[: level + bool(has_split)]


def _is_named_for_masks(class_directory: PathParts, classes: Set[PathParts]) -> bool:
    """Match "masks", or "benign_mask" beside "benign". "bottle_label", "labels" and "mask" are class names."""
    name = class_directory[-1].lower()
    base_name = _MASK_DIRECTORY.sub("", name)
    if base_name == name or name == "mask" or name.endswith(("label", "labels")):
        return False
    return not base_name or any(base_name in map(str.lower, other) for other in classes)


def _are_matching_masks(root: Path, files: Sequence[PathParts], other_images: Mapping[str, PathParts]) -> bool:
    """Drawings and scanned pages also have few shades, so `other_images` must be photos."""
    stems = (_MASK_AFFIX.sub("", parts[-1].lower().rpartition(".")[0]) for parts in files)
    pairs = {parts: other_images[stem] for parts, stem in zip(files, stems, strict=True) if stem in other_images}
    sample = list(pairs)[:: max(1, len(pairs) // _SAMPLE_SIZE)]
    return (
        len(pairs) >= _MIN_MASK_FRACTION * len(files)
        and len(_select_flat_images(root, sample)) >= _MIN_MASK_FRACTION * len(sample)
        and len(_select_flat_images(root, [pairs[parts] for parts in sample])) <= (1 - _MIN_MASK_FRACTION) * len(sample)
    )


def _select_flat_images(root: Path, files: Sequence[PathParts]) -> set[PathParts]:
    paths = {str(root.joinpath(*parts)): parts for parts in files}
    flatness = memoize.memoize_by_file("flat 1", _classify_flatness, list(paths), "Looking for masks")
    return {parts for path, parts in paths.items() if flatness[path] == "flat"}


def _classify_flatness(path: str) -> str:
    try:
        counts = decoder.decode_image(Path(path).read_bytes()).convert("L").histogram()
    except (decoder.UnreadableError, decoder.MissingDecoderError):
        return "unreadable"  # the scan reports it
    return "flat" if sum(sorted(counts)[-_MAX_SHADE_COUNT:]) >= _MIN_COVERAGE * sum(counts) else "varied"

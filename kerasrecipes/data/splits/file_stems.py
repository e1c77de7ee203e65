"""Group the files whose names show that they derive from one image, video or slide."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from kerasrecipes.data.dataset import Example

_MAX_VARIANT_COUNT = 64  # with more, the stem is a word such as "image" or "wheat", and not one photo's name
_SMALL_GROUP_SIZE = 4
_MAX_CLASS_FRACTION = 2 / 3

_SUFFIX = r"(?:jpe?g|png|bmp|webp|tiff?|gif|heic|avif|jfif)"
_UUID = r"[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}"
_TRANSFORM = (
    r"(?:aug(?:ment(?:ed|ation)?)?|copy(?: of)?|orig(?:inal)?|edited|[hv]?flip(?:ped)?(?:[-_]?(?:lr|tb|ud|h|v))?|"
    r"mirror(?:ed)?|rot(?:ated?|ation)?|zoom(?:ed)?|shift(?:ed)?|shear(?:ed)?|blur(?:red)?|nois[ey]|bright(?:ness)?|"
    r"contrast|crop(?:ped)?|resized?|scaled|thumb(?:nail)?)"
)
# Each alternative captures the name of the original file.
_VARIANT_NAME = re.compile(
    "|".join((
        rf"(.+?)(?:[_.]{_SUFFIX})*[-.]rf[-.][\da-z]+",  # Roboflow
        rf".*_original_(.+)\.{_SUFFIX}_{_UUID}",  # Augmentor
        r"aug[a-z]*_(\d+)_\d+",  # Keras's ImageDataGenerator
        rf"(.+?)(?:[_.]{_SUFFIX})?[-_. ]+{_TRANSFORM}(?:[-_ ]*\(?\d+\)?(?:[-_.]+\d+)*)?",
        r"(.+)(?:[-_]\d{2,4}x\d{2,4}|@\dx|_(?:new)?\d+deg(?:flip(?:lr|tb))?)",
        rf"{_TRANSFORM}(?:[-_]?\d+[-_ ]+(?=\D)|[-_ ]+)(.+)",
    ))
)  # fmt: skip
_FRAME_OR_TILE_NAME = re.compile(
    r"(.+?)[-_. ]+(?:(?:frame|tile|patch|slice|chip|mp4|mov|avi|mkv)[-_ ]?\d+|x\d+[-_]y\d+)(?:[-_].*)?"
)


def find_stems(examples: Sequence[Example]) -> list[list[Example]]:
    """Return the examples of each original that several files are named after."""
    names = [os.path.splitext(os.path.basename(item.path))[0].casefold() for item in examples]  # noqa: PTH119, PTH122
    stems = [strip_augmentation(name) for name in names]
    derived = {stem for name, stem in zip(names, stems, strict=True) if stem != name}
    variants, parts = defaultdict(list), defaultdict(list)
    for example, name, stem in zip(examples, names, stems, strict=True):
        if stem in derived:
            variants[example.label, stem].append((example, name))  # each class may have its own "1.jpg"
        if match := _FRAME_OR_TILE_NAME.fullmatch(stem):
            parts[match[1]].append((example, name))  # the tiles of one slide can differ in class
    groups = [
        group
        for entries in variants.values()
        for group in _group_by_original(entries)
        if len(group) <= _MAX_VARIANT_COUNT
    ]
    groups += [group for entries in parts.values() for group in _group_by_original(entries)]
    sizes = Counter(example.stratum for example in examples)
    return [
        group
        for group in groups
        if len({item.digest for item in group}) > 1
        and len(group)
        <= max(_SMALL_GROUP_SIZE, _MAX_CLASS_FRACTION * sum(sizes[name] for name in {item.stratum for item in group}))
    ]


def strip_augmentation(name: str) -> str:
    """Return the lower-case file stem `name` without the affixes that augmentation tools add."""
    while match := _VARIANT_NAME.fullmatch(name):
        name = match[match.lastindex or 0]
    return name


def _group_by_original(entries: list[tuple[Example, str]]) -> list[list[Example]]:
    """A repeated name means that numbering restarts in each directory, so each has separate originals."""
    if len({name for _, name in entries}) == len(entries):
        return [[example for example, _ in entries]]
    by_directory = defaultdict(list)
    for example, _ in entries:
        by_directory[os.path.dirname(example.path)].append(example)  # noqa: PTH120
    return list(by_directory.values())

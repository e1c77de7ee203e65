"""Compare, sort and quote the names of classes, files and splits."""

import re
import unicodedata
from collections.abc import Iterable

from kerasrecipes.recipe.schema import SplitName

SPLIT_SPELLINGS: dict[str, SplitName] = {
    "train": "train",
    "training": "train",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
    "test": "test",
    "testing": "test",
}
# Directory names that may as well be classes are recognised only in tables and beside other splits.
_EXTENDED_SPELLINGS: dict[str, SplitName] = {
    **SPLIT_SPELLINGS,
    **dict.fromkeys(("trainval", "trn"), "train"),
    **dict.fromkeys(("validate", "dev", "devel", "development", "eval", "evaluation", "publictest"), "validation"),
    **dict.fromkeys(("holdout", "heldout", "privatetest", "tst"), "test"),
}
MASK_WORDS = r"masks?|seg|segmentations?|gt|ground[ _-]?truths?|trimaps?|annotations?"
_MASK_NAME = re.compile(rf"\b({MASK_WORDS})\b")


def split_words(name: str) -> list[str]:
    """Return lower-case words: PatientID, patient_id and Patient ID all give "patient" and "id"."""
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def has_mask_word(name: str) -> bool:
    """Return whether a directory or column name such as "SegmentationClass" or "mask_path" refers to masks."""
    return _MASK_NAME.search(" ".join(split_words(name))) is not None


def parse_split_name(text: str) -> SplitName | None:
    """Return the split that all of `text` names, as "TRAIN", "dev" or "test set" do."""
    return _EXTENDED_SPELLINGS.get(re.sub(r"(set|data)$", "", "".join(split_words(text))))


def find_split_in_name(name: str) -> tuple[SplitName | None, str]:
    """Return the split in a name such as "seg_train" or "TestImages", and the remaining words."""
    words = split_words(name)
    for index, word in enumerate(words):
        if split := parse_split_name(word):
            return split, " ".join(words[:index] + words[index + 1 :])
    return None, name


def mask_serial_numbers(name: str) -> str:
    return re.sub(r"[\da-f]*\d[\da-f]*", "0", name)


def are_serial_numbers(names: Iterable[str]) -> bool:
    """Return whether the names mostly differ only in digits, as those of batches, dates and patients do."""
    distinct = set(names)
    return 2 * len({mask_serial_numbers(name.casefold()) for name in distinct}) <= len(distinct)


def normalize_unicode(name: str) -> str:
    """Normalize to NFC: macOS stores "é" as two code points, and keyboards type one."""
    return unicodedata.normalize("NFC", name)


def get_natural_sort_key(name: str) -> tuple[list[str | int], str]:
    """Sort "2" before "10" and "apple" before "Banana"."""
    parts = re.split(r"(\d{1,100})", name.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def format_sample(names: Iterable[str], max_count: int = 8) -> str:
    """Quote the first `max_count` names in natural order."""
    ordered = sorted(names, key=get_natural_sort_key)
    suffix = f" and {len(ordered) - max_count} more" if len(ordered) > max_count else ""
    return ", ".join(f'"{name}"' for name in ordered[:max_count]) + suffix

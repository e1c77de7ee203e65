"""The types that every source is read into: examples, listings and datasets."""

import hashlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from kerasrecipes.recipe.document import Key
from kerasrecipes.recipe.schema import SplitName
from kerasrecipes.storage.record import Skipped

SPLITS: tuple[SplitName, ...] = ("train", "validation", "test")
IMBALANCE_RATIO = 4  # a class counts as small if the largest has at least this many times its training images


@dataclass(frozen=True, slots=True)
class Example:
    path: str  # an absolute path, or a name such as "cifar10/train/17" for an image that is not a file
    label: str
    split: SplitName
    digest: str  # SHA-256, in hex, of the image's content
    read: Callable[[], bytes | np.ndarray] = field(compare=False, repr=False)  # encoded bytes, or uint8 pixels
    group: str | None = None
    tags: tuple[str, ...] | None = None  # with several labels, its classes, which `label` joins
    rarest_label: str = ""  # its rarest class or, in a regression, the quantile of its target
    original_id: str | None = None  # shared by the copies of one image, and by files named after one original
    # Its (identifier, value) pairs, by which another run recognises the subject whatever its joined group's name.
    identifiers: tuple[tuple[str, str], ...] = field(default=(), compare=False)

    @property
    def names(self) -> tuple[str, ...]:
        return (self.label,) if self.tags is None else self.tags

    @property
    def stratum(self) -> str:
        """The key by which splits are stratified."""
        return self.label if self.tags is None else self.rarest_label


@dataclass(frozen=True)
class Dataset:
    classes: tuple[str, ...]
    examples: tuple[Example, ...]  # in an order that depends on content alone
    skipped: tuple[Skipped, ...] = ()
    notes: tuple[str, ...] = ()  # sentences that the user should read, such as duplicates across given splits
    grouping_details: tuple[str, ...] = ()  # sentences for the HTML report on what was grouped, and what was not
    # Default or inherited settings without effect on this data. Stating them is an error, so a saved recipe omits them.
    unused_keys: tuple[Key, ...] = ()
    unused_drops: tuple[str, ...] = ()  # likewise, the entries of `data.drop` that name no class
    inherited_splits: Mapping[str, SplitName] = field(default_factory=dict)  # of the runs that it continues
    inherited_records: np.ndarray | None = field(default=None, compare=False, repr=False)  # those runs' signatures
    leaked: frozenset[str] = frozenset()  # the digests of test images with a copy or group-mate in another split
    pixel_range: tuple[float, float] | None = None  # the values that become black and white in deep images
    decoder: int | None = None  # inherited from a stored run; None means the current one
    given_splits: frozenset[SplitName] = frozenset()  # those that the source gives, and the run does not make
    unlabelled: tuple[Example, ...] = ()  # for a teacher to label; in no split, and sorted by digest
    source_spec: dict[str, Any] = field(default_factory=dict)  # as in Listing
    restored_splits: Mapping[str, SplitName] = field(default_factory=dict)  # of the run that stored its recipe
    # splits.csv holds joined groups only, so a dataset restored from it maps its fingerprint to the stored one.
    fingerprint_aliases: Mapping[str, str] = field(default_factory=dict)

    def split(self, name: SplitName) -> tuple[Example, ...]:
        return tuple(example for example in self.examples if example.split == name)

    @property
    def training_examples(self) -> tuple[Example, ...]:
        return *self.split("train"), *self.unlabelled

    @property
    def non_test_examples(self) -> tuple[Example, ...]:
        return tuple(example for example in self.examples if example.split != "test")

    def labels(self, name: SplitName) -> np.ndarray:
        """Return each example's index in `classes`. Requires single labels."""
        indices = {label: index for index, label in enumerate(self.classes)}
        return np.array([indices[example.label] for example in self.split(name)], dtype=np.int32)

    @property
    def counts(self) -> dict[str, int]:
        split_counts = Counter(example.split for example in self.examples)
        unlabelled = {"unlabelled": len(self.unlabelled)} if self.unlabelled else {}
        return {name: split_counts[name] for name in SPLITS} | unlabelled

    @cached_property
    def class_counts(self) -> Counter[tuple[str, SplitName]]:
        return Counter((name, example.split) for example in self.examples for name in example.names)

    @cached_property
    def fingerprint(self) -> str:
        """Changes with any image, label, split or group, and not with names or paths."""
        rows = [(example.digest, example.label, example.split, example.group) for example in self.examples]
        rows += [(item.digest, "", item.split, item.original_id) for item in self.examples if item.original_id]
        rows += [(example.digest, "", "train", "unlabelled") for example in self.unlabelled]
        digest = hashlib.sha256(ascii((self.classes, rows)).encode()).hexdigest()
        return self.fingerprint_aliases.get(digest, digest)


def merge_unlabelled_count(counts: Mapping[str, int]) -> dict[str, int]:
    """Return `counts` with the unlabelled images added to the training split."""
    return {name: counts[name] + (name == "train") * counts.get("unlabelled", 0) for name in SPLITS}


@dataclass(frozen=True)
class MetadataColumn:
    """A table column that holds neither the paths, the labels nor the splits."""

    name: str
    paths: Sequence[str]  # each row's `Example.path`
    cells: Sequence[str]
    is_explicit: bool = False  # named `group`, or listed in `data.columns.group`


@dataclass(frozen=True)
class Listing:
    examples: list[Example]  # "train" wherever the source names no split
    skipped: tuple[tuple[Skipped, str | None], ...] = ()  # each with its label, where it has one
    notes: tuple[str, ...] = ()
    advice: str = ""  # a sentence, with a leading space, for the error that the source has too few classes
    unused_keys: tuple[Key, ...] = ()  # as in Dataset
    unused_drops: tuple[str, ...] = ()
    metadata: tuple[MetadataColumn, ...] = ()
    source_spec: dict[str, Any] = field(default_factory=dict)  # `data` values that replace the reader's heuristics

    @property
    def labels(self) -> set[str]:
        return {name for example in self.examples for name in example.names}

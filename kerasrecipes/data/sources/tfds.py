"""A TensorFlow Datasets set. TFDS finds, downloads and describes it; its record files are then read in place."""

import hashlib
import os
import struct
import sys
import textwrap
from collections.abc import Iterator
from contextlib import AbstractContextManager, redirect_stdout
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from kerasrecipes.data.dataset import Example, Listing
from kerasrecipes.data.names import SPLIT_SPELLINGS, format_sample
from kerasrecipes.errors import suggest_spelling
from kerasrecipes.recipe.schema import ResolvedRecipe
from kerasrecipes.storage.record import Skipped
from kerasrecipes.system import progress
from kerasrecipes.system.environment import disable_logs_and_telemetry

# A TFRecord is a length, the length's checksum, that many bytes, and their checksum.
_RECORD_HEADER = struct.Struct("<Q4x")
_RECORD_END_BYTES = 4
_DOWNLOAD_RETRY_COUNT = 2
_CONNECT_TIMEOUT_SECONDS, _READ_TIMEOUT_SECONDS = 5, 30


@dataclass(frozen=True, slots=True)
class _ByteRange:
    """The location of an encoded image in a record file."""

    file: Path
    offset: int
    length: int

    def __call__(self) -> bytes:
        with self.file.open("rb", buffering=0) as file:
            file.seek(self.offset)
            return file.read(self.length)


@disable_logs_and_telemetry()
def read_tfds(recipe: ResolvedRecipe) -> Listing:
    builder = _load_builder(recipe)
    image_key, label_key = _select_feature_keys(recipe, builder)
    if not builder.is_prepared():
        _prepare_dataset(recipe, builder)
    names = builder.info.features[label_key].names
    splits = {name: split for name, split in builder.info.splits.items() if name in SPLIT_SPELLINGS}
    if "train" not in map(SPLIT_SPELLINGS.get, splits):
        raise recipe.error("data.tfds", f"expected a train split, found {format_sample(builder.info.splits)}.")
    notes = [f'The split "{name}" of {builder.name} is not used.' for name in builder.info.splits if name not in splits]

    examples, skipped = [], []
    with progress.show_progress(
        f"Reading {builder.name}", sum(split.num_examples for split in splits.values())
    ) as advance:
        for name, split in splits.items():
            unlabelled = []
            for row, (label, digest, byte_range) in enumerate(
                _read_images(recipe, builder, split, image_key, label_key)
            ):
                path = f"{builder.name}/{name}/{row}"
                if label < 0:
                    unlabelled.append((Skipped(path, "has no label"), None))
                else:
                    examples.append(Example(path, names[label], SPLIT_SPELLINGS[name], digest, byte_range))
                if row % 100 == 99:
                    advance(100)
            if len(unlabelled) == split.num_examples:
                notes.append(f"The {name} split of {builder.name} has no labels and is left out.")
            else:
                skipped += unlabelled
    return Listing(examples, tuple(skipped), tuple(notes), source_spec={"label": label_key})


def _get_data_directory() -> Path:
    return Path(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets").expanduser()


def _load_builder(recipe: ResolvedRecipe) -> Any:
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core import naming

    name = recipe.data.tfds
    try:
        parsed, _ = naming.parse_builder_name_kwargs(name)
    except ValueError:
        raise recipe.error("data.tfds", f'expected NAME, NAME/CONFIG or NAME:VERSION, found "{name}".') from None
    if parsed.namespace:
        # TFDS would download the community set's Python code and run it.
        raise recipe.error("data.tfds", f'expected a set of the TFDS catalogue, found the community set "{name}".')
    if not (_get_data_directory() / parsed.name).is_dir():
        builder_names = tfds.list_builders(with_community_datasets=False)  # listing those would go online
        if parsed.name not in builder_names:
            raise recipe.error(
                "data.tfds", f'TFDS has no set "{parsed.name}".{suggest_spelling(parsed.name, builder_names)}'
            )
    try:
        return tfds.builder(name, data_dir=_get_data_directory())
    except Exception as error:  # each set's builder is code of its own, and may raise anything
        raise recipe.error("data.tfds", f'TFDS cannot open "{name}": {_format_cause(error)}') from None


def _select_feature_keys(recipe: ResolvedRecipe, builder: Any) -> tuple[str, str]:
    import tensorflow_datasets as tfds

    features = dict(builder.info.features.items()) if hasattr(builder.info.features, "items") else {}
    images = [key for key, feature in features.items() if isinstance(feature, tfds.features.Image)]
    labels = [key for key, feature in features.items() if isinstance(feature, tfds.features.ClassLabel)]
    if not images or not labels:
        raise recipe.error(
            "data.tfds", f"expected an image and a class label, found the features {format_sample(features)}."
        )
    supervised = builder.info.supervised_keys or ()
    image = next((key for key in (*supervised, "image") if key in images), images[0])
    if label := recipe.data.label:
        if label not in labels:
            hint = suggest_spelling(label, labels)
            raise recipe.error(
                "data.label", f'{builder.name} has no label "{label}".{hint} It has {format_sample(labels)}.'
            )
        return image, label
    default_keys = [key for key in (*supervised, "label") if key in labels]
    if not default_keys and len(labels) > 1:
        raise recipe.error(
            "data.tfds", f"{builder.name} has the labels {format_sample(labels)}. Choose one with data.label."
        )
    return image, (default_keys or labels)[0]


def _prepare_dataset(recipe: ResolvedRecipe, builder: Any) -> None:
    import tensorflow_datasets as tfds

    progress.log_info(f"Downloading and preparing {builder.name} in {_get_data_directory()}.")
    try:
        # TFDS prints its notices to standard output, which is for results.
        with redirect_stdout(sys.stderr), _limit_download_retries():
            builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    except Exception as error:  # each set's builder is code of its own, and may raise anything
        urls = list(builder.url_infos or ())
        file_list = ", ".join(urls[:4]) + (" and the rest" if urls[4:] else "") or "its files"
        raise recipe.error(
            "data.tfds",
            f"{builder.name} could not be downloaded and prepared: {_format_cause(error)}\n"
            f"To do it by hand, download {file_list} into {_get_data_directory() / 'downloads' / 'manual'} "
            "and run this again, or set TFDS_DATA_DIR to a directory that holds the prepared set.",
        ) from None


def _limit_download_retries() -> AbstractContextManager[Any]:
    """TFDS retries a request ten times with exponential backoff and without a timeout, and has no setting for that."""
    from unittest.mock import patch

    from tensorflow_datasets.core.download import downloader

    open_url = partial(downloader._open_url, timeout=(_CONNECT_TIMEOUT_SECONDS, _READ_TIMEOUT_SECONDS))
    return patch.multiple(downloader, MAX_RETRIES=_DOWNLOAD_RETRY_COUNT, _open_url=open_url)


def _format_cause(error: Exception) -> str:
    return textwrap.shorten(f"{type(error).__name__}: {error}", 400, placeholder=" …")


def _read_images(
    recipe: ResolvedRecipe, builder: Any, split: Any, image_key: str, label_key: str
) -> Iterator[tuple[int, str, _ByteRange]]:
    """Yield each record's label, and its image's digest and byte range."""
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
    from tensorflow_datasets.proto import tf_example_pb2

    directory = Path(builder.data_dir)
    if (file_format := getattr(builder.info.file_format, "value", "tfrecord")) != "tfrecord":
        raise recipe.error(
            "data.tfds", f"expected TFRecord files, found {file_format} in {directory}. Prepare the set again."
        )
    for name, expected in zip(split.filenames, split.shard_lengths, strict=True):
        file, count = directory / name, 0
        try:
            for offset, record in _read_records(file):
                features = tf_example_pb2.Example.FromString(record).features.feature
                image = features[image_key].bytes_list.value[0]
                byte_range = _ByteRange(file, offset + record.index(image), len(image))
                yield features[label_key].int64_list.value[0], hashlib.sha256(image).hexdigest(), byte_range
                count += 1
            if count != expected:
                raise ValueError(f"expected {expected} records, found {count}")
        except (OSError, ValueError, IndexError, DecodeError, struct.error) as error:
            message = f"{file} is damaged ({error}). Delete {directory} to have the set prepared again."
            raise recipe.error("data.tfds", message) from None


def _read_records(path: Path) -> Iterator[tuple[int, bytes]]:
    size = path.stat().st_size
    offset = 0
    with path.open("rb") as file:
        while offset < size:
            (length,) = _RECORD_HEADER.unpack(file.read(_RECORD_HEADER.size))
            start = offset + _RECORD_HEADER.size
            offset = start + length + _RECORD_END_BYTES
            if offset > size:
                raise ValueError("its end is missing")
            yield start, file.read(length)
            file.read(_RECORD_END_BYTES)

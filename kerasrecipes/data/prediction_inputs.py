"""Conversion of prediction inputs to examples: paths, tables of paths, encoded bytes, PIL images and arrays."""

import hashlib
import io
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any, NoReturn

import numpy as np
from PIL import Image

from kerasrecipes.data.dataset import Example, Listing
from kerasrecipes.data.file_scanner import create_no_images_error, iterate_files, scan_files, validate_path_exists
from kerasrecipes.data.from_arrays import hash_pixels, validate_images
from kerasrecipes.data.integrity import describe_os_error, read_checked_image
from kerasrecipes.data.pixel_loader import convert_to_rgb
from kerasrecipes.data.prediction_tables import TableOptions, is_table_path, read_path_table
from kerasrecipes.errors import InputError
from kerasrecipes.images import decoder
from kerasrecipes.storage.record import ImageFormat, Skipped
from kerasrecipes.system.atomic_io import PathLike

ImageInput = PathLike | bytes | bytearray | memoryview | IO[bytes] | Image.Image | np.ndarray
Images = ImageInput | Iterable[ImageInput]

_PATH_TYPES, _BYTES_TYPES = str | os.PathLike, bytes | bytearray | memoryview


@dataclass(frozen=True, slots=True)
class _FileReader:
    directory: str  # the working directory when the inputs were listed; all readers share the string
    path: str

    def __call__(self) -> bytes:
        try:
            return read_checked_image(os.path.join(self.directory, self.path))  # noqa: PTH118 (faster than Path)
        except OSError as error:
            raise decoder.UnreadableError(describe_os_error(error)) from None


def read_inputs(
    images: Images, format: ImageFormat, table_options: TableOptions, table_defaults: TableOptions, *, hash_files: bool
) -> Listing:
    """Return an example for each input, image in a directory or table row, in order. An unreadable one raises on read.

    A file is named as it was given, and anything else by its index. A table must be the only input, and its other
    columns become `metadata`. Without `hash_files`, a file is not opened until it is read, and has no digest.
    """
    if isinstance(images, _PATH_TYPES):
        validate_path_exists([Path(images)])
        if is_table_path(Path(images)):
            table = read_path_table(Path(images), table_options, table_defaults)
            return Listing(_make_file_examples(table.files, hash_files), metadata=table.metadata)
    if names := list(table_options.model_dump(exclude_none=True)):
        raise InputError(f"--{names[0].replace('_', '-')} has no effect: the input is not a single table.")
    examples: list[Example] = []
    for are_paths, items in itertools.groupby(enumerate(_iterate_inputs(images)), key=lambda item: _is_path(item[1])):
        if are_paths:
            files = ((name, name) for name in iterate_files(Path(path) for _, path in items))
            examples += _make_file_examples(files, hash_files)
        else:
            examples += [_make_in_memory_example(str(index), image, format) for index, image in items]
    if not examples and isinstance(images, _PATH_TYPES):
        raise create_no_images_error([images])
    return Listing(examples)


def has_unreadable_file(examples: Sequence[Example]) -> bool:
    """Check the files that have no digest. The others passed the same check when they were hashed."""
    for example in examples:
        try:
            if not example.digest:
                example.read()
        except (decoder.UnreadableError, decoder.MissingDecoderError):
            return True
    return False


def _make_file_examples(files: Iterable[tuple[str, str] | Skipped], hash_files: bool) -> list[Example]:
    """Each of `files` is a path and the example's name, or a file that is known to be unreadable."""
    entries: Iterable[Example | Skipped]
    if hash_files:
        files = list(files)
        scanned = iter(
            scan_files([(str(Path(file[0]).absolute()), file[1]) for file in files if isinstance(file, tuple)])
        )
        entries = (file if isinstance(file, Skipped) else next(scanned) for file in files)
    else:
        directory = str(Path.cwd())
        entries = (
            file if isinstance(file, Skipped) else _make_example(file[1], "", _FileReader(directory, file[0]))
            for file in files
        )
    return [
        _make_unreadable_example(entry.path, entry.reason) if isinstance(entry, Skipped) else entry for entry in entries
    ]


def _is_path(item: object) -> bool:
    return isinstance(item, _PATH_TYPES) and item != ""  # an empty cell would stand for the working directory


def _iterate_inputs(images: Any) -> Iterator[Any]:
    if isinstance(images, _PATH_TYPES | _BYTES_TYPES | Image.Image | io.IOBase):
        return iter([images])
    if hasattr(images, "__array__") and (array := np.asarray(images)).dtype.kind not in "OUST":
        # Three axes, of which the last is under 5 long, are one image with its channels.
        batch = array[None] if array.ndim == 2 or (array.ndim == 3 and array.shape[2] < 5) else array
        return iter(batch if batch.dtype == np.uint8 and batch.shape[3:] == (4,) else validate_images(batch))
    if not isinstance(images, Iterable) or (hasattr(images, "keys") and getattr(images, "ndim", 2) > 1):
        raise InputError(f"Expected paths, bytes, PIL images or uint8 arrays, found {type(images).__name__}.")
    return iter(images)


def _make_in_memory_example(name: str, image: Any, format: ImageFormat) -> Example:
    try:
        if (content := _get_encoded_bytes(image)) is not None:
            return _make_example(name, hashlib.sha256(content).hexdigest(), partial(_validate_content, content))
        read = partial(_convert_to_pixels, image, format)
        return _make_example(name, hash_pixels(read()), read)
    except (decoder.UnreadableError, OSError, ValueError) as error:
        reason = str(error) if isinstance(error, decoder.UnreadableError) else f"cannot be read ({error})"
        return _make_unreadable_example(name, reason)


def _get_encoded_bytes(image: Any) -> bytes | None:
    """An unloaded PIL image counts as its file: it gets the same prediction, and its pixels stay unloaded."""
    if isinstance(image, _BYTES_TYPES):
        return bytes(image)
    if isinstance(image, io.BytesIO):
        return image.getvalue()
    if isinstance(image, io.BufferedIOBase | io.RawIOBase):
        return image.read()
    if isinstance(image, Image.Image) and getattr(image, "tile", None) and not image.tell():
        if (file := getattr(image, "fp", None)) is None:
            raise decoder.UnreadableError("was closed before its pixels were loaded")
        position = file.tell()
        file.seek(0)
        content = file.read()
        file.seek(position)
        return content if decoder.has_image_signature(content) or image.format == "TIFF" else None
    return None


def _validate_content(content: bytes) -> bytes:
    decoder.check_image(content)  # as files are: libjpeg decodes some damaged ones without an error
    return content


def _convert_to_pixels(image: Any, format: ImageFormat) -> np.ndarray:
    if not isinstance(image, Image.Image):
        if not hasattr(image, "__array__"):
            raise decoder.UnreadableError(f"is not a path, bytes, a PIL image or an array: found {image!r:.40}")
        array = np.asarray(image)
        if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in ((), (1,), (3,), (4,)) or not array.size:
            raise decoder.UnreadableError(
                "is not a uint8 array of shape (height, width), with an optional last axis of 1, 3 or 4: "
                f"found {array.dtype} of shape {array.shape}"
            )
        if array.shape[2:] != (4,):
            return np.atleast_3d(array)
        image = Image.fromarray(array)
    if not (image.width and image.height):
        raise decoder.UnreadableError("has no pixels")
    return np.asarray(convert_to_rgb(image, format))


def _make_example(name: str, digest: str, read: Callable[[], bytes | np.ndarray]) -> Example:
    return Example(name, "", "test", digest, read)


def _make_unreadable_example(name: str, reason: str) -> Example:
    def raise_error() -> NoReturn:
        raise decoder.UnreadableError(reason)

    return _make_example(name, "", raise_error)

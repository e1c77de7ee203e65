"""Validate and store images that are given as NumPy arrays."""

import hashlib
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from kerasrecipes.data.names import normalize_unicode
from kerasrecipes.errors import InputError
from kerasrecipes.system.atomic_io import write_atomically

_DEFAULT_DIRECTORY = Path("runs", "arrays")  # not the cache, which may be cleared: this may be the only copy


def from_arrays(
    images: ArrayLike, labels: ArrayLike, splits: ArrayLike | None = None, *, path: str | os.PathLike[str] | None = None
) -> dict[str, str]:
    """Return a recipe's `data` section for uint8 `images`, their `labels` and optional `splits`.

    A run has to be repeatable and resumable, so they are saved: as the .npz file `path`, or else in ./runs/arrays.
    """
    pixels = validate_images(images)
    arrays = {"images": pixels, "labels": np.array(validate_labels("labels", labels, len(pixels)))}
    arrays |= {} if splits is None else {"splits": np.array(validate_labels("splits", splits, len(pixels)))}
    digest = _hash_arrays(arrays)
    file = _DEFAULT_DIRECTORY / f"{digest}.npz" if path is None else Path(path)
    if file.suffix != ".npz":
        raise InputError(f"Expected the name of an .npz file, found {file}.")
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(file) as partial_file:
            np.savez(partial_file, allow_pickle=False, **arrays)
    elif path is not None and not (zipfile.is_zipfile(file) and _hash_arrays(np.load(file)) == digest):
        raise InputError(f"{file} already holds something else. Name another file.")
    return {"arrays": str(file.resolve())}


def _hash_arrays(arrays: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256()
    for array in arrays.values():
        digest.update(repr((array.shape, array.dtype)).encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:16]


def validate_labels(name: str, values: ArrayLike, count: int) -> list[str]:
    array = np.asarray(values, dtype=object)
    items = array.ravel().tolist()
    valid_types = str | bytes | int | float | np.integer | np.floating | np.bool_
    invalid = [item for item in items if not isinstance(item, valid_types) or item != item]
    if invalid or array.shape not in ((count,), (count, 1)):
        actual = repr(invalid[0]) if invalid else f"the shape {array.shape}"
        raise InputError(f"expected {count} {name}, as text or numbers, found {actual}.")
    texts = (item.decode(errors="backslashreplace") if isinstance(item, bytes) else str(item) for item in items)
    return list(map(normalize_unicode, texts))


def validate_images(values: ArrayLike) -> np.ndarray:
    """Return `values` with the shape [count, height, width, channels]."""
    images = np.asarray(values)
    if images.dtype != np.uint8 or images.ndim < 3 or images.shape[3:] not in ((), (1,), (3,)) or not images.size:
        raise InputError(
            "expected uint8 images of shape (count, height, width), with an optional last axis of 1 or 3, "
            f"found {images.dtype} of shape {images.shape}."
        )
    return np.ascontiguousarray(images.reshape(*images.shape[:3], -1))


def hash_pixels(image: np.ndarray) -> str:
    """`image` has the shape [height, width, channels]."""
    return hashlib.sha256(repr(image.shape).encode() + image.tobytes()).hexdigest()

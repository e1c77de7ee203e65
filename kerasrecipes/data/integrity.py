"""Hash image files, and detect unreadable ones before training."""

import errno
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kerasrecipes.data import memoize
from kerasrecipes.data.dataset import Example, Listing
from kerasrecipes.data.pixel_loader import DECODER_VERSION
from kerasrecipes.errors import InputError
from kerasrecipes.images import decoder
from kerasrecipes.recipe.schema import SplitName
from kerasrecipes.storage.record import Skipped

MAX_FILE_BYTES = 2**30
_ERROR_PREFIX = "!"
# Pillow would open the thumbnail inside some of these, as if it were the photo.
RAW_SUFFIXES = frozenset({".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".raf", ".rw2"})


@dataclass(frozen=True, slots=True)
class Candidate:
    """A file that a source names, and that may or may not be an image."""

    path: str  # absolute
    label: str
    split: SplitName


@dataclass(frozen=True, slots=True)
class _VerifiedReader:
    path: str
    digest: str

    def __call__(self) -> bytes:
        content = Path(self.path).read_bytes()
        # Features of the new pixels would otherwise be cached under the old digest permanently.
        if hashlib.sha256(content).hexdigest() != self.digest:
            raise decoder.UnreadableError("changed while it was in use. Run the command again")
        return content


def scan_images(candidates: Sequence[Candidate]) -> Listing:
    """Convert each candidate to an example or a skipped file, preserving the order."""
    paths = [candidate.path for candidate in candidates]
    results = memoize.memoize_by_file(f"digest {DECODER_VERSION}", _compute_digest_or_error, paths, "Checking images")
    examples, skipped = [], []
    for candidate in candidates:
        result = results[candidate.path]
        if isinstance(result, OSError):
            skipped.append((Skipped(candidate.path, describe_os_error(result)), candidate.label))
        elif result.startswith(_ERROR_PREFIX):
            skipped.append((Skipped(candidate.path, result.removeprefix(_ERROR_PREFIX)), candidate.label))
        else:
            reader = _VerifiedReader(candidate.path, result)
            examples.append(Example(candidate.path, candidate.label, candidate.split, result, reader))
    return Listing(examples, tuple(skipped))


def read_checked_image(path: str) -> bytes:
    """Return the content of the file, or raise what decoding it would."""
    file = Path(path)
    size = file.stat().st_size
    if not file.is_file():
        raise decoder.UnreadableError("is not a file")
    if file.suffix.lower() in RAW_SUFFIXES:
        raise decoder.UnreadableError("is a camera's raw file; export it as JPEG")
    if size > MAX_FILE_BYTES:
        raise decoder.UnreadableError(f"has {size:,} bytes, more than the limit of {MAX_FILE_BYTES:,}")
    content = file.read_bytes()
    decoder.check_image(content)
    return content


def describe_os_error(error: OSError) -> str:
    return "does not exist" if error.errno == errno.ENOENT else f"cannot be read ({error.strerror})"


def _compute_digest_or_error(path: str) -> str:
    try:
        content = read_checked_image(path)
    except decoder.UnreadableError as error:
        return f"{_ERROR_PREFIX}{error}"
    except decoder.MissingDecoderError as error:
        raise InputError(f"{path} {error}") from None
    return hashlib.sha256(content).hexdigest()

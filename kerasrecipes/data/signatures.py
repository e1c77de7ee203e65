"""A cached signature of about 1 kB for each image, used to detect copies, high bit depth and blank images."""

import zlib
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from PIL import Image

from kerasrecipes.data import memoize
from kerasrecipes.data.dataset import Example
from kerasrecipes.data.extra_bands import ExtraBand, classify_extra_band
from kerasrecipes.data.pixel_loader import DECODER_VERSION, MIN_PIXELS_FOR_THREADS, convert_to_image, read_content
from kerasrecipes.images import decoder
from kerasrecipes.images.high_bit_depth import HighBitDepthImage, PixelRange, compute_shared_range
from kerasrecipes.images.transparency import composite_alpha, drop_alpha_band
from kerasrecipes.storage.cache import RowType
from kerasrecipes.system.hardware import map_in_threads
from kerasrecipes.system.progress import show_progress

THUMBNAIL_SIDE = 24
SIGNATURE_DTYPE = np.dtype([
    ("grey", "u1", (THUMBNAIL_SIDE, THUMBNAIL_SIDE)),  # the whole image, stretched to a square
    ("centre", "u1", (THUMBNAIL_SIDE, THUMBNAIL_SIDE)),  # its central square without padding, which most exports keep
    ("encoding", "<u4"),  # the same for images of one size, format and JPEG quality; 0 if it can't be decoded
    ("deep", "?"),
    ("extent", "<f4", 2),  # of a deep image, the darkest and brightest values
    ("extra_band", "u1"),  # an ExtraBand
])  # fmt: skip
# Increment the first number with any change here that can change a signature.
SIGNATURE_VERSION = f"signature 7 {DECODER_VERSION}"

_UNIFORM_TOLERANCE = 8  # grey levels that compression may add to one colour
_ROW_TYPE = RowType((SIGNATURE_DTYPE.itemsize,), "uint8")


class Signatures:
    """The signatures of some examples, one row for each distinct image, in the order of their digests."""

    def __init__(self, examples: Sequence[Example]) -> None:
        by_digest = {example.digest: example for example in examples}
        self.digests = sorted(by_digest)
        self.rows = np.zeros(len(by_digest), SIGNATURE_DTYPE)
        self._indices = {digest: index for index, digest in enumerate(self.digests)}
        row_bytes, missing = self.rows.view(np.uint8).reshape(-1, SIGNATURE_DTYPE.itemsize), set(by_digest)
        with memoize.open_table(SIGNATURE_VERSION, _ROW_TYPE) as table:
            if table:
                with suppress(OSError):
                    cached = sorted(missing - table.find_missing(missing))
                    for start in range(0, len(cached), 10_000):
                        chunk = cached[start : start + 10_000]
                        row_bytes[[self._indices[digest] for digest in chunk]] = table.read(chunk)
                    missing.difference_update(cached)
            uncached = [example for digest, example in by_digest.items() if digest in missing]
            map_function = map if uncached and _is_tiny(uncached[0]) else map_in_threads
            with show_progress("Computing image signatures", len(uncached)) as advance:
                for example, signature in zip(uncached, map_function(_compute_signature, uncached), strict=True):
                    if signature:
                        self.rows[index := self._indices[example.digest]] = signature
                        if table:
                            with suppress(OSError):
                                table.add(example.digest, row_bytes[index])
                    advance()

    def compute_pixel_range(self, examples: Sequence[Example]) -> PixelRange | None:
        """Return one pixel range for the high-bit-depth `examples`, or None if there are none."""
        if not self.rows["deep"].any():
            return None
        by_class = defaultdict(list)
        for example, index in zip(examples, self.get_indices(examples), strict=True):
            if self.rows["deep"][index]:
                by_class[example.stratum].append(index)
        return compute_shared_range(self.rows["extent"][indices] for indices in by_class.values()) if by_class else None

    def get_indices(self, examples: Sequence[Example]) -> np.ndarray:
        """Return each example's index in `rows`."""
        return np.array([self._indices[example.digest] for example in examples], np.int64)


def _is_tiny(example: Example) -> bool:
    with suppress(OSError, decoder.UnreadableError):
        content = example.read()
        return (len(content) if isinstance(content, bytes) else content.size // 3) <= MIN_PIXELS_FOR_THREADS // 2
    return False


def _compute_signature(example: Example) -> tuple[np.ndarray, np.ndarray, int, bool, tuple[float, float], int] | None:
    frame: Image.Image | HighBitDepthImage
    try:
        content = read_content(example)
        if isinstance(content, bytes):
            frame, box, encoding = decoder.decode_thumbnail(content, 2 * THUMBNAIL_SIDE)
        else:
            frame, box, encoding = convert_to_image(content), None, str(content.shape)
        extra_band = classify_extra_band(content, frame)
    except (OSError, decoder.UnreadableError, decoder.MissingDecoderError):
        return None  # loading its pixels reports that, if the run uses it
    if extra_band == ExtraBand.DATA_IN_ALPHA:
        frame = drop_alpha_band(frame)
    is_deep, extent = False, (0.0, 0.0)
    if isinstance(frame, HighBitDepthImage):
        is_deep, extent = True, frame.compute_extent()
        frame = frame.scale_to_uint8(extent if extent[0] < extent[1] else (extent[0], extent[0] + abs(extent[0]) + 1))
    grey = frame if frame.mode == "L" and not frame.has_transparency_data else composite_alpha(frame).convert("L")
    box = box or (0, 0, *grey.size)  # a reduced JPEG ends in a partial pixel, which would shift it against its copies
    full = _create_thumbnail(grey, box)
    left, top, right, bottom = _find_unpadded_box(grey, full, box) or box
    margin_x, margin_y = max(0, right - left - (bottom - top)) / 2, max(0, bottom - top - (right - left)) / 2
    centre = (
        _create_thumbnail(grey, (left + margin_x, top + margin_y, right - margin_x, bottom - margin_y))
        if margin_x or margin_y
        else full
    )
    return full, centre, zlib.crc32(encoding.encode()) | 1, is_deep, extent, extra_band


def _create_thumbnail(grey: Image.Image, box: decoder.Box) -> np.ndarray:
    return np.asarray(grey.resize((THUMBNAIL_SIDE, THUMBNAIL_SIDE), Image.Resampling.LANCZOS, box))


def _find_unpadded_box(grey: Image.Image, thumbnail: np.ndarray, box: decoder.Box) -> decoder.Box | None:
    """Return the box between two equal, uniform margins, as padding to a square creates them."""
    if (
        grey.width != grey.height
        or grey.width < 2 * THUMBNAIL_SIDE
        or np.ptp(thumbnail[[0, -1], [0, -1]]) > _UNIFORM_TOLERANCE
    ):
        return None
    for is_transposed, lines in enumerate((thumbnail, thumbnail.T)):
        if np.ptp(lines[[0, -1]]) <= _UNIFORM_TOLERANCE:
            pixels = np.asarray(grey, np.int16).T if is_transposed else np.asarray(grey, np.int16)
            # An image's edge spans the full width, while an object on a uniform background starts gradually.
            content_rows = np.flatnonzero((abs(pixels - lines[0, 0]) > 2 * _UNIFORM_TOLERANCE).mean(axis=1) > 0.5)
            if len(content_rows) > len(pixels) / 4 and abs(content_rows[0] - (len(pixels) - 1 - content_rows[-1])) <= 2:
                start, end = int(content_rows[0]), int(content_rows[-1]) + 1
                padding = np.vstack([pixels[: max(1, start - 2)], pixels[min(end + 2, len(pixels) - 1) :]])
                if (abs(padding - lines[0, 0]) > 2 * _UNIFORM_TOLERANCE).mean() < 0.01:
                    return (start, box[1], end, box[3]) if is_transposed else (box[0], start, box[2], end)
    return None

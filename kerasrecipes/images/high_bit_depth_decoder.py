"""Decoders for the images that Pillow would truncate to 8 bits, or does not open at all."""

import io
import math
import re
from typing import TYPE_CHECKING

import numpy as np
from PIL import ExifTags, Image

from kerasrecipes.images.high_bit_depth import HighBitDepthImage

if TYPE_CHECKING:
    import tifffile

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PNG_BIT_DEPTH_OFFSET = 24
_MAX_UNTYPED_BANDS = 4  # with more bands and no RGB tag, the first three are unlikely to be the visible ones
_MAX_BANDS = 6  # the same limit as Pillow's


def is_high_bit_depth_color(image: Image.Image, content: bytes) -> bool:
    if image.mode not in ("RGB", "RGBA"):
        return False
    if image.format == "PNG":
        return content[_PNG_BIT_DEPTH_OFFSET] == 16
    if image.format == "TIFF":
        return int(np.max(image.getexif().get(ExifTags.Base.BitsPerSample, 8))) > 8
    if image.format == "PPM":
        return int(re.sub(rb"#.*", b"", content[:1000]).split()[3]) > 255
    return image.format == "JPEG2000"  # Pillow does not expose its bit depth


def decode_with_opencv(content: bytes) -> HighBitDepthImage | None:
    """Return the stored values, or None if they have 8 bits or OpenCV cannot decode them."""
    import cv2

    values = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
    if values is None or values.dtype == np.uint8:
        return None
    if values.ndim == 2:
        return HighBitDepthImage(values)
    return HighBitDepthImage(values[..., 2::-1], _convert_to_opacity(values[..., 3]) if values.shape[2] == 4 else None)


def read_tiff_shape(content: bytes) -> tuple[int, int]:
    """Return the first page's pixel count, including the padding of its tiles, and its band count."""
    import tifffile

    with tifffile.TiffFile(io.BytesIO(content)) as file:
        _validate_page(page := file.pages.first)
        return _count_padded_pixels(page), page.samplesperpixel


def decode_tiff(content: bytes, max_pixels: int) -> tuple[HighBitDepthImage, int]:
    """Return the first page, and the EXIF orientation that the caller must apply."""
    import tifffile

    with tifffile.TiffFile(io.BytesIO(content)) as file:
        _validate_page(page := file.pages.first)
        if _count_padded_pixels(page) > max_pixels:
            raise ValueError(f"it has more than the limit of {max_pixels:,} pixels")
        has_alpha = any(page.extrasamples) and page.samplesperpixel in (2, 4)
        is_colour = page.samplesperpixel >= 3
        if page.compression == tifffile.COMPRESSION.LZW or page.predictor == tifffile.PREDICTOR.FLOATINGPOINT:
            # tifffile has no decoder for these. OpenCV has, but mixes up the bands of a planar file.
            if (page.planarconfig != 1 and is_colour) or not (image := decode_with_opencv(content)):
                raise ValueError("its compression cannot be read; save it uncompressed or with Deflate")
            return image, 1
        values = np.atleast_3d(np.moveaxis(page.asarray(), 0, -1) if page.axes[0] == "S" else page.asarray())
        alpha = _convert_to_opacity(values[..., -1]) if has_alpha else None
        orientation = page.tags.valueof("Orientation", 1)
        return HighBitDepthImage(values[..., :3] if is_colour else values[..., 0], alpha), orientation


def _validate_page(page: "tifffile.TiffPage") -> None:
    if page.imagewidth < 1 or page.imagelength < 1:
        raise ValueError(f"its size is {page.imagewidth} x {page.imagelength} pixels")
    if page.imagedepth != 1 or page.tiledepth != 1:
        raise ValueError(f"it is a volume of depth {page.imagedepth}; save one slice")
    if page.dtype is None or page.dtype.kind not in "buif":
        raise ValueError(f"expected integer or floating-point samples, got {page.dtype}")
    is_rgb = page.photometric == 2
    if not 1 <= page.samplesperpixel <= (_MAX_BANDS if is_rgb else _MAX_UNTYPED_BANDS):
        raise ValueError(f"it has {page.samplesperpixel} bands; save one or three of them")
    if page.samplesperpixel > 3 and page.photometric not in (0, 1, 2) and not any(page.extrasamples):
        raise ValueError(f"expected grey or RGB, got the photometric interpretation {page.photometric!r}")


def _count_padded_pixels(page: "tifffile.TiffPage") -> int:
    sides = (page.imagewidth, page.tilewidth or 1), (page.imagelength, page.tilelength or 1)
    return math.prod(math.ceil(length / tile_length) * tile_length for length, tile_length in sides)


def _convert_to_opacity(values: np.ndarray) -> np.ndarray | None:
    """Return `values` as uint8 alpha, or None for a varying band that is everywhere beyond the opaque value."""
    opaque = 1 if values.dtype.kind == "f" else np.iinfo(values.dtype).max
    if opaque <= values.min() < values.max():
        return None
    return np.ceil(np.nan_to_num(values / opaque).clip(0, 1) * 255).astype(np.uint8)

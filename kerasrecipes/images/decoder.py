"""Decoding of image files, with the EXIF orientation applied."""

import functools
import io
import math
import re
import struct
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageFile

from kerasrecipes.images import high_bit_depth_decoder
from kerasrecipes.images.high_bit_depth import HighBitDepthImage, scale_per_image

MAX_PIXELS = 250_000_000  # the largest phone cameras take 200 million
SIGNATURE_BYTES = 32

# Pillow also opens formats that start other programs (EPS) or that nobody trains on.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM")
_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx")
# The first marker that is invalid in a JPEG's entropy-coded data. In a complete file it is the end-of-image marker.
_BASELINE_END = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
_PROGRESSIVE_END = re.compile(rb"\xff[^\x00\xd0-\xd7\xff\xc4\xda\xdd]")
_PNG_HEADER = struct.Struct(">16xIIBB7xI4s")  # the header's fields, then the next chunk's length and name
_ORIENTATION_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# What Pillow's plugins raise on damaged files.
_DECODE_ERRORS = (OSError, ValueError, SyntaxError, EOFError, RuntimeError, LookupError, TypeError, struct.error)

_SETTINGS_LOCK = threading.RLock()

Box = tuple[float, float, float, float]


class UnreadableError(Exception):
    """The bytes are no usable image. The message says why, as a phrase that follows the file's name."""


class TooManyPixelsError(UnreadableError):
    """The header declares more than `MAX_PIXELS`."""


class MissingDecoderError(Exception):
    """The image may be fine, and needs a package that is not installed."""


@dataclass(frozen=True)
class ImageHeader:
    pixel_count: int
    band_count: int
    is_deep: bool  # decoded as a `HighBitDepthImage`
    is_jpeg: bool
    is_premultiplied: bool = False  # Pillow divides the colours of such a TIFF by its alpha band


def has_image_signature(prefix: bytes) -> bool:
    """Whether a file that begins with `prefix` claims to be in a common image format."""
    return (
        prefix.startswith((b"\xff\xd8\xff", b"\x89PNG", b"GIF87a", b"GIF89a"))
        or prefix[8:12] in (b"WEBP", b"avif")
        or _is_heic(prefix)
    )


def _override_pillow_settings[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """If the process's own pixel limit or warning filters stop `function`, retry it with those overridden.

    Pillow has no such settings for one call. Only a large TIFF, WebP or GIF, or damaged metadata, gets this far.
    """

    @functools.wraps(function)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with suppress(Image.DecompressionBombError, Warning):
            return function(*args, **kwargs)
        with _SETTINGS_LOCK, warnings.catch_warnings(action="ignore"):
            limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_PIXELS
            try:
                return function(*args, **kwargs)
            except Image.DecompressionBombError:
                raise TooManyPixelsError(f"has more than the limit of {MAX_PIXELS:,} pixels") from None
            finally:
                Image.MAX_IMAGE_PIXELS = limit

    return wrapper


@_override_pillow_settings
def check_image(content: bytes) -> None:
    """Raise what `decode_image` would, without decoding the pixels of a JPEG or PNG that looks complete."""
    if content.startswith(high_bit_depth_decoder.TIFF_SIGNATURES):
        decode_frame(content)
        return
    image = _open_image(content)
    if image.format in ("JPEG", "MPO"):
        markers = _PROGRESSIVE_END if image.info.get("progressive") else _BASELINE_END
        start = image.fp.tell() if image.fp else 0  # Pillow has read up to the pixels
        end = markers.search(content, start)
        if end and end[0] == b"\xff\xd9":
            decode_image(content[:start] + end[0], min_side=1)  # libjpeg checks the tables, and decodes no pixels
            return
        # An interrupted copy leaves zeros, which libjpeg decodes without an error.
        if not end and content.endswith(bytes(256)):
            raise UnreadableError("is damaged (its end is missing)")
    elif image.format == "PNG":
        try:
            image.verify()
            return
        except _DECODE_ERRORS:
            pass  # viewers accept a bad checksum or a missing last chunk, so try to decode the pixels
    decode_image(content, min_side=1)


@_override_pillow_settings
def decode_image(content: bytes, min_side: int | None = None) -> Image.Image:
    """Return the first frame in RGB, composited on white and scaled to 8 bits by its own values.

    A large JPEG is decoded at a reduced scale at which both sides still reach `min_side`.
    """
    image = _open_image(content)
    with _wrap_decode_errors():
        _load_pixels(image, min_side)
        return _apply_orientation(_convert_to_rgb(image), image)


@_override_pillow_settings
def decode_frame(
    content: bytes, min_side: int | None = None, *, raw_bands: bool = False
) -> Image.Image | HighBitDepthImage:
    """Like `decode_image`, but with the file's own depth and transparency.

    With `raw_bands`, the colours of a TIFF are not divided by a band that is tagged as premultiplied alpha.
    """
    image = _open_at_full_depth(content)
    if isinstance(image, HighBitDepthImage):
        return image
    with _wrap_decode_errors():
        if raw_bands and image.format == "TIFF" and image.mode == "RGBA":
            image.tile = [tile._replace(args=_disable_alpha_division(tile.args)) for tile in image.tile]
        _load_pixels(image, min_side)
        return _wrap_deep_frame(_apply_orientation(image, image))


def _disable_alpha_division(decoder_args: Any) -> tuple[Any, ...]:
    raw_mode, *other_args = decoder_args
    return raw_mode.replace("a", "A"), *other_args


@_override_pillow_settings
def decode_thumbnail(content: bytes, min_side: int) -> tuple[Image.Image | HighBitDepthImage, Box | None, str]:
    """Return a reduced frame (possibly grey or unrotated), its valid box, and a description of the encoding."""
    if isinstance(image := _open_at_full_depth(content), HighBitDepthImage):
        return image, None, str((content[:4], image.values.shape))
    encoding = str((image.format, image.size, image.mode, getattr(image, "quantization", None)))
    with _wrap_decode_errors():
        # A square may be a padded photo, whose edges take more pixels to find.
        box = _load_pixels(image, min_side * (2 if image.width == image.height else 1), "L")
        return _wrap_deep_frame(image), box, encoding


def extract_frame(image: Image.Image, *, deep: bool = True) -> Image.Image | HighBitDepthImage:
    """Convert an open Pillow image as `decode_frame` does or, without `deep`, as `decode_image` does."""
    with _wrap_decode_errors():
        image.load()
        return _wrap_deep_frame(_apply_orientation(image if deep else _convert_to_rgb(image), image))


def _wrap_deep_frame(frame: Image.Image) -> Image.Image | HighBitDepthImage:
    return HighBitDepthImage(np.asarray(frame)) if frame.mode.startswith(("I", "F")) else frame


def _load_pixels(image: Image.Image, min_side: int | None, mode: str | None = None) -> Box | None:
    """Decode the pixels. If that is at a reduced scale, returns the box that the image covers."""
    draft = None
    if min_side is not None and (scale := min_side / min(image.size)) <= 0.5:
        draft = image.draft(mode, (math.ceil(image.width * scale), math.ceil(image.height * scale)))
    image.load()
    return draft[1] if draft else None


@contextmanager
def _wrap_decode_errors() -> Iterator[None]:
    try:
        yield
    except _DECODE_ERRORS as error:
        raise UnreadableError(f"is damaged ({error})") from None


def _open_at_full_depth(content: bytes) -> ImageFile.ImageFile | HighBitDepthImage:
    """Like `_open_image`, but an image whose depth Pillow cannot keep is returned decoded and oriented."""
    is_tiff = content.startswith(high_bit_depth_decoder.TIFF_SIGNATURES)
    if not is_tiff or opens_in_pillow(content):
        image = _open_image(content)
        with _wrap_decode_errors():
            if not high_bit_depth_decoder.is_high_bit_depth_color(image, content):
                return image
            if not is_tiff:
                deep = high_bit_depth_decoder.decode_with_opencv(content)
                return _orient_deep_image(deep, _read_orientation(image)) if deep else image
    with _wrap_tiff_errors():
        return _orient_deep_image(*high_bit_depth_decoder.decode_tiff(content, MAX_PIXELS))


@contextmanager
def _wrap_tiff_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # tifffile, its codecs and OpenCV share no base class for invalid input
        raise UnreadableError(f"is a TIFF image that cannot be read ({error})") from None


@_override_pillow_settings
def opens_in_pillow(content: bytes) -> bool:
    try:
        return _identify_image(content) is not None
    except _DECODE_ERRORS:
        return False


@_override_pillow_settings
def read_header(content: bytes) -> ImageHeader:
    """Return what `decode_frame` would allocate for, without decoding pixels."""
    is_tiff = content.startswith(high_bit_depth_decoder.TIFF_SIGNATURES)
    if not is_tiff or opens_in_pillow(content):
        image = _open_image(content)
        with _wrap_decode_errors():
            is_deep_colour = high_bit_depth_decoder.is_high_bit_depth_color(image, content)
            if not (is_tiff and is_deep_colour):
                band_count = len(image.getbands())
                return ImageHeader(
                    image.width * image.height,
                    int(image.getexif().get(ExifTags.Base.SamplesPerPixel, band_count)) if is_tiff else band_count,
                    is_deep=is_deep_colour or image.mode.startswith(("I", "F")),
                    is_jpeg=image.format in ("JPEG", "MPO"),
                    is_premultiplied=is_tiff and image.getexif().get(ExifTags.Base.ExtraSamples) in (1, (1,)),
                )
    with _wrap_tiff_errors():
        return ImageHeader(*high_bit_depth_decoder.read_tiff_shape(content), is_deep=True, is_jpeg=False)


def _orient_deep_image(image: HighBitDepthImage, orientation: int) -> HighBitDepthImage:
    def transpose_plane(plane: np.ndarray) -> np.ndarray:
        return np.asarray(Image.fromarray(plane).transpose(_ORIENTATION_TRANSPOSES[orientation]))

    if orientation not in _ORIENTATION_TRANSPOSES:
        return image
    planes = [transpose_plane(plane) for plane in np.moveaxis(np.atleast_3d(image.values).astype(np.float32), 2, 0)]
    return HighBitDepthImage(
        np.dstack(planes) if planes[1:] else planes[0], None if image.alpha is None else transpose_plane(image.alpha)
    )


def decode_plain_png(content: bytes, max_pixels: int) -> np.ndarray | None:
    """Decode a small 8-bit grey or RGB PNG without metadata; return None for anything else.

    Sets such as CIFAR-10 are stored this way, and Pillow takes longer to open such an image than to decode it.
    """
    if not content.startswith(b"\x89PNG") or len(content) < _PNG_HEADER.size:
        return None
    width, height, depth, colour, length, chunk = _PNG_HEADER.unpack_from(content)
    if depth != 8 or colour not in (0, 2) or width * height > max_pixels or chunk != b"IDAT":
        return None
    offset = _PNG_HEADER.size + length + 4
    while content[offset + 4 : offset + 8] == b"IDAT":
        offset += 12 + int.from_bytes(content[offset : offset + 4])
    if content[offset + 4 : offset + 8] != b"IEND":
        return None
    import cv2

    return cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR_RGB)


def _open_image(content: bytes) -> ImageFile.ImageFile:
    if not content:
        raise UnreadableError("is empty")
    with _wrap_decode_errors():
        image = _identify_image(content)
    if image is None and has_image_signature(content):
        raise UnreadableError("is damaged (its header cannot be read)")
    if image is None:
        raise UnreadableError("is not a JPEG, PNG, WebP, GIF, BMP, TIFF, AVIF, HEIC, JPEG 2000 or PNM image")
    if image.width * image.height > MAX_PIXELS:
        raise TooManyPixelsError(f"has {image.width} x {image.height} pixels, more than the limit of {MAX_PIXELS:,}")
    return image


def _identify_image(content: bytes) -> ImageFile.ImageFile | None:
    """`Image.open` without its pixel limit, which belongs to the process and by default rejects real photos."""
    Image.preinit()
    for name in _register_heic_formats() if _is_heic(content) else _FORMATS:
        if name not in Image.OPEN:
            Image.init()
        factory, accepts = Image.OPEN[name]
        if accepts and (verdict := accepts(content[:16])) and not isinstance(verdict, str):  # a string is a rejection
            with suppress(SyntaxError, IndexError, TypeError, struct.error):  # a plugin rejects the format with these
                return factory(io.BytesIO(content), "")
    return None


def _is_heic(prefix: bytes) -> bool:
    brands = prefix[8:SIGNATURE_BYTES]
    return prefix[4:8] == b"ftyp" and any(brand in brands for brand in _HEIC_BRANDS)


@functools.cache
def _register_heic_formats() -> tuple[str, ...]:
    try:
        import pillow_heif
    except ImportError:
        raise MissingDecoderError("is a HEIC image. To read those: pip install pillow-heif") from None
    pillow_heif.register_heif_opener()
    return ("HEIF",)


def _apply_orientation(frame: Image.Image, file: Image.Image) -> Image.Image:
    transpose = _ORIENTATION_TRANSPOSES.get(_read_orientation(file))
    return frame if transpose is None else frame.transpose(transpose)


def _read_orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except _DECODE_ERRORS:
        return 1  # damaged metadata does not affect the pixels


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = Image.fromarray(scale_per_image(np.asarray(image)))
    if image.has_transparency_data:
        layer = image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(layer, mask=layer)
    return image if image.mode == "RGB" else image.convert("RGB")

"""Conversion of examples to pixel arrays of one size, for both training and prediction."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import PIL
from PIL import Image, ImageOps

from kerasrecipes.data.dataset import Dataset, Example
from kerasrecipes.errors import InputError
from kerasrecipes.images import decoder
from kerasrecipes.images.high_bit_depth import HighBitDepthImage, round_pixel_range
from kerasrecipes.images.transparency import composite_alpha, drop_alpha_band
from kerasrecipes.recipe.schema import ResolvedRecipe
from kerasrecipes.storage.record import CURRENT_DECODER, ImageFormat
from kerasrecipes.system.hardware import map_in_threads

# Part of the cache key. Increment the first number with any change here or in decoding that can change a pixel.
DECODER_VERSION = f"5 pillow-{PIL.__version__}"

# Below this many pixels, in and out, Python overhead dominates, and threads only contend for the GIL.
MIN_PIXELS_FOR_THREADS = 96 * 96
# With twice the size left, the bicubic filter and not the JPEG decoder's cruder one shapes the result.
DRAFT_MARGIN = 2
PIXEL_CHUNK_SIZE = 1_000_000


def get_image_format(recipe: ResolvedRecipe, dataset: Dataset) -> ImageFormat:
    return ImageFormat(
        image_size=recipe.data.image_size,
        resize=recipe.data.resize,
        decoder=dataset.decoder or CURRENT_DECODER,
        pixel_range=dataset.pixel_range,
        extra_bands=recipe.data.extra_bands or "alpha",
    )


def load_pixels(
    examples: Sequence[Example], format: ImageFormat, errors: dict[Example, InputError] | None = None
) -> np.ndarray:
    """uint8 RGB pixels of shape [examples, height, width, 3]. With `errors`, errors are stored there, not raised."""
    size = format.image_size
    pixels = np.empty((len(examples), *size, 3), dtype=np.uint8)

    def load_row(index: int) -> int:
        try:
            pixels[index], pixel_count = _load(examples[index], format)
        except InputError as error:
            if errors is None:
                raise
            errors[examples[index]], pixel_count = InputError(str(error)), 0  # without the frames that hold its bytes
        return pixel_count

    if examples:
        is_tiny = max(load_row(0), size[0] * size[1]) <= MIN_PIXELS_FOR_THREADS
        list((map if is_tiny else map_in_threads)(load_row, range(1, len(examples))))
    return pixels


def _load(example: Example, format: ImageFormat) -> tuple[np.ndarray, int]:
    """Return the example's pixels, and its pixel count before resizing."""
    size = format.image_size
    try:
        content = read_content(example)
        if isinstance(content, bytes):
            image = _decode_rgb(content, format)
        elif content.shape[:2] == size:
            return np.atleast_3d(content), size[0] * size[1]
        else:
            image = convert_to_image(content).convert("RGB")
    except (decoder.UnreadableError, decoder.MissingDecoderError) as error:
        raise InputError(f"{example.path} {error}.") from None
    except OSError as error:
        raise InputError(f"{example.path} cannot be read: {error.strerror or error}.") from None
    return np.asarray(_resize_image(image, format)), image.width * image.height


def read_content(example: Example) -> bytes | np.ndarray:
    """Return the example's encoded bytes, or its pixels if it is an array or a small plain PNG."""
    content = example.read()
    pixels = decoder.decode_plain_png(content, MIN_PIXELS_FOR_THREADS) if isinstance(content, bytes) else None
    return content if pixels is None else pixels


def convert_to_image(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels.squeeze(2) if pixels.shape[2:] == (1,) else pixels)


def _decode_rgb(content: bytes, format: ImageFormat) -> Image.Image:
    min_side = DRAFT_MARGIN * max(format.image_size)
    if format.decoder == 1:
        return decoder.decode_image(content, min_side)
    return _convert_frame_to_rgb(
        decoder.decode_frame(content, min_side, raw_bands=format.extra_bands == "ignore"), format
    )


def convert_to_rgb(image: Image.Image, format: ImageFormat) -> Image.Image:
    """Apply the EXIF orientation and composite transparency, as decoding the image's file would."""
    return _convert_frame_to_rgb(decoder.extract_frame(image, deep=format.decoder > 1), format)


def _convert_frame_to_rgb(frame: Image.Image | HighBitDepthImage, format: ImageFormat) -> Image.Image:
    if format.extra_bands == "ignore":
        frame = drop_alpha_band(frame)
    if isinstance(frame, HighBitDepthImage):
        frame = frame.scale_to_uint8(format.pixel_range or round_pixel_range(*frame.compute_extent()))
    return frame if format.decoder == 1 else composite_alpha(frame)


def render_model_view(example: Example, format: ImageFormat, side: int) -> np.ndarray:
    """Return the model's input region at its original aspect ratio, with `side` pixels on the longer side."""
    content, rgb_format = example.read(), format.model_copy(update={"image_size": (side, side)})
    image = _decode_rgb(content, rgb_format) if isinstance(content, bytes) else convert_to_image(content).convert("RGB")
    shape = image.size[::-1] if format.resize == "stretch" else format.image_size
    size = tuple(max(1, round(side * length / max(shape))) for length in shape)
    return np.asarray(_resize_image(image, format.model_copy(update={"image_size": size})))


def _resize_image(image: Image.Image, format: ImageFormat) -> Image.Image:
    (height, width), resize = format.image_size, format.resize
    if image.size == (width, height):
        return image
    if resize == "stretch":
        return image.resize((width, height), Image.Resampling.BICUBIC)
    if resize == "crop" and format.decoder > 1:
        return ImageOps.fit(image, (width, height), Image.Resampling.BICUBIC)
    if resize == "crop":
        scale = max(width / image.width, height / image.height)
        left, top = max(0, image.width - width / scale) / 2, max(0, image.height - height / scale) / 2
        box = (left, top, image.width - left, image.height - top)
        return image.resize((width, height), Image.Resampling.BICUBIC, box)
    scale = min(width / image.width, height / image.height)
    inner_size = (max(1, round(image.width * scale)), max(1, round(image.height * scale)))
    if format.decoder > 1 and min(inner_size) > 1:  # Pillow would round a thinner image to 0 pixels
        return ImageOps.pad(image, (width, height), Image.Resampling.BICUBIC)
    padded = Image.new("RGB", (width, height))
    offset = (width - inner_size[0]) // 2, (height - inner_size[1]) // 2
    padded.paste(image.resize(inner_size, Image.Resampling.BICUBIC), offset)
    return padded


def stream_pixels(
    examples: Sequence[Example], format: ImageFormat, batch_size: int, errors: dict[Example, InputError] | None = None
) -> Iterator[tuple[Sequence[Example], np.ndarray]]:
    """Yield prefetched batches. Those of small images are multiples of `batch_size`, to amortize thread overhead."""
    batch_size *= max(1, PIXEL_CHUNK_SIZE // (batch_size * math.prod(format.image_size)))
    batches = [examples[start : start + batch_size] for start in range(0, len(examples), batch_size)]
    with ThreadPoolExecutor(1) as pool:
        futures = (pool.submit(load_pixels, batch, format, errors) for batch in batches)
        prefetched = next(futures, None)
        for batch in batches:
            current, prefetched = prefetched, next(futures, None)
            assert current
            yield batch, current.result()

"""Alpha compositing on a white background, or on another colour if white would hide the content."""

import numpy as np
from PIL import Image

from kerasrecipes.images.high_bit_depth import HighBitDepthImage

_PALE_LEVEL, _WHITE_LEVEL = 216, 240  # of a pixel's darkest channel
FAINT_ALPHA = 32  # an image that is nowhere more opaque than this uses its alpha channel as a mask of small numbers
_MAX_SHADE_COUNT = 8  # this many shades cover most of a drawing, and not of a photo


def drop_alpha_band(frame: Image.Image | HighBitDepthImage) -> Image.Image | HighBitDepthImage:
    """Return the grey or RGB bands alone. A palette's transparent colours are no band, and stay."""
    if isinstance(frame, HighBitDepthImage):
        return HighBitDepthImage(frame.values)
    return frame.convert(frame.mode.removesuffix("A")) if frame.mode in ("RGBA", "LA") else frame


def composite_alpha(image: Image.Image) -> Image.Image:
    """Return `image` composited to RGB."""
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    layer = image.convert("RGBA")
    alpha = np.asarray(layer.getchannel("A"))
    max_alpha = int(alpha.max())
    if max_alpha == 0 or alpha.min() == 255:  # some programs write an alpha channel and never fill it
        return layer.convert("RGB")
    if max_alpha < FAINT_ALPHA:
        alpha, max_alpha = alpha * (255 // max_alpha), max_alpha * (255 // max_alpha)
    result = Image.new("RGB", image.size, _choose_background(np.asarray(layer), alpha > max_alpha // 4))
    result.paste(layer, mask=Image.fromarray(alpha))
    return result


def _choose_background(pixels: np.ndarray, is_visible: np.ndarray) -> str:
    shades = np.minimum(np.minimum(pixels[..., 0], pixels[..., 1]), pixels[..., 2])
    counts = np.bincount(shades[is_visible], minlength=256)
    pale_fraction = counts[_PALE_LEVEL:].sum() / counts.sum()
    if pale_fraction < 0.999 and is_visible.mean() > 0.9:
        return "white"  # a page or screenshot with transparent corners
    if pale_fraction > 0.9:
        return "black"
    if pale_fraction and np.sort(counts)[-_MAX_SHADE_COUNT:].sum() > 0.8 * counts.sum():
        padded = np.pad(is_visible, 1, mode="edge")
        outline = is_visible & ~(padded[:-2, 1:-1] & padded[2:, 1:-1] & padded[1:-1, :-2] & padded[1:-1, 2:])
        if (shades[outline] >= _WHITE_LEVEL).sum() > 0.1 * outline.sum():
            return "gray"  # white strokes beside other colours
    return "white"

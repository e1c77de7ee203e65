"""Classification of the band that follows an image's grey or RGB bands: transparency, or data such as infrared."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from enum import IntEnum

import numpy as np
from PIL import Image

from kerasrecipes.data.dataset import Dataset, Example
from kerasrecipes.images.decoder import decode_frame, read_header
from kerasrecipes.images.high_bit_depth import HighBitDepthImage
from kerasrecipes.images.high_bit_depth_decoder import TIFF_SIGNATURES
from kerasrecipes.images.transparency import FAINT_ALPHA
from kerasrecipes.recipe.schema import ResolvedRecipe
from kerasrecipes.recipe.unused_keys import validate_not_explicit

_SAMPLE_SIDE = 256
_OPAQUE_TOLERANCE = 0.02  # relative to the largest alpha value
_MIN_BACKGROUND_FRACTION = 0.05  # of all pixels; a contrast stretch clips fewer to 0
_MIN_OPAQUE_FRACTION, _MIN_OPAQUE_FRACTION_WITHOUT_BACKGROUND = 0.25, 0.75  # of the visible pixels
_MAX_COLOUR_COUNT, _MIN_COLOUR_COVERAGE = 8, 0.8
_MAX_GRADIENT_CURVATURE = 2  # the second difference that rounding leaves in a computed gradient
_MAX_INVALID_FRACTION = 0.1  # of premultiplied colour values, which cannot exceed their alpha
_MIN_IMAGES_FOR_ERROR = 3
_MAX_CLASS_FRACTION = 1 / 4


class ExtraBand(IntEnum):
    NONE = 0  # no such band, or one that is constant and has no effect
    TRANSPARENCY = 1
    DATA_IN_ALPHA = 2  # tagged as alpha, with values that are unlike transparency
    UNREAD = 3  # in the file, and neither colour nor alpha


def classify_extra_band(content: bytes | np.ndarray, frame: Image.Image | HighBitDepthImage) -> ExtraBand:
    """`frame` is the decoded `content`."""
    if isinstance(frame, HighBitDepthImage):
        has_alpha = frame.alpha is not None
        band_count = np.atleast_3d(frame.values).shape[2] + has_alpha
    else:
        has_alpha, band_count = frame.mode in ("RGBA", "LA"), len(frame.getbands())
    if isinstance(content, bytes) and content.startswith(TIFF_SIGNATURES):
        header = read_header(content)
        if header.band_count > band_count:
            return ExtraBand.UNREAD
        if header.is_premultiplied and has_alpha:
            stored = np.asarray(decode_frame(content, raw_bands=True))
            if stored[..., -1].any() and (stored[..., :-1] > stored[..., -1:]).mean() > _MAX_INVALID_FRACTION:
                return ExtraBand.DATA_IN_ALPHA
    if not has_alpha:
        return ExtraBand.NONE
    if isinstance(frame, HighBitDepthImage):
        colours, alpha = np.atleast_3d(frame.values), np.asarray(frame.alpha)
    else:
        pixels = np.asarray(frame)
        colours, alpha = pixels[..., :-1], pixels[..., -1]
    if alpha.max() == 0 or alpha.min() == 255:
        return ExtraBand.NONE
    stride = max(1, min(alpha.shape) // _SAMPLE_SIDE)
    is_transparency = _is_transparency(colours[::stride, ::stride], alpha[::stride, ::stride].astype(np.int16))
    return ExtraBand.TRANSPARENCY if is_transparency else ExtraBand.DATA_IN_ALPHA


def _is_transparency(colours: np.ndarray, alpha: np.ndarray) -> bool:
    """Whether `alpha` is that of a cut-out, a drawing or a fade. A sensor's band has textured, intermediate values."""
    max_alpha = int(alpha.max())
    reaches_opaque = max_alpha >= 255 * (1 - _OPAQUE_TOLERANCE)
    opaque = alpha >= max_alpha * (1 - _OPAQUE_TOLERANCE)
    partial = (alpha > 0) & ~opaque
    if not partial.any():
        # A mask, or a uniform opacity. A 16-bit band of small values also looks uniform, and nearly invisible.
        return max_alpha >= FAINT_ALPHA or alpha.min() == 0
    # Anti-aliasing and feathering confine intermediate values to the border between transparent and opaque regions.
    has_background = (alpha == 0).mean() >= _MIN_BACKGROUND_FRACTION
    min_opaque_fraction = _MIN_OPAQUE_FRACTION if has_background else _MIN_OPAQUE_FRACTION_WITHOUT_BACKGROUND
    if opaque.sum() >= min_opaque_fraction * (alpha > 0).sum():
        return True
    # Thin strokes, shadows and smoke have few opaque pixels, and also few colours.
    colour_counts = np.unique(colours[partial].sum(axis=1, dtype=np.float64), return_counts=True)[1]
    if np.sort(colour_counts)[-_MAX_COLOUR_COUNT:].sum() >= _MIN_COLOUR_COVERAGE * partial.sum():
        return True
    return reaches_opaque and (_is_smooth(alpha, partial) or _is_outline(alpha, partial))


def _is_smooth(alpha: np.ndarray, partial: np.ndarray) -> bool:
    """Whether the `partial` pixels form a computed gradient, as in a fade or a vignette."""
    curvatures = np.concatenate([np.diff(alpha, 2, axis=0)[partial[1:-1]], np.diff(alpha, 2, axis=1)[partial[:, 1:-1]]])
    return bool((abs(curvatures) <= _MAX_GRADIENT_CURVATURE).sum() >= 0.9 * len(curvatures))


def _is_outline(alpha: np.ndarray, partial: np.ndarray) -> bool:
    """Whether the `partial` pixels are the edges of thin or feathered shapes on a transparent background."""
    import cv2

    def is_near(mask: np.ndarray) -> np.ndarray:
        side = 2 * max(3, min(alpha.shape) // 6) + 1
        return cv2.dilate(mask.astype(np.uint8), np.ones((side, side), np.uint8)) > 0

    on_edge = is_near(alpha < FAINT_ALPHA) & is_near(alpha >= 128)
    return bool((alpha == 0).mean() >= 0.25 and on_edge[partial].mean() >= 0.9)


def check_extra_bands(
    recipe: ResolvedRecipe, dataset: Dataset, examples: Sequence[Example], band_types: np.ndarray
) -> Dataset:
    """Raise if many `examples` have a data band that `data.extra_bands` does not cover. For a few, add a note.

    `band_types` holds an `ExtraBand` for each example.
    """
    if not band_types.any():
        reason = "no image has a varying band besides grey or RGB"
        unused_keys = validate_not_explicit(recipe, [(("data", "extra_bands"), reason)])
        return replace(dataset, unused_keys=(*dataset.unused_keys, *unused_keys))
    return replace(dataset, notes=(*dataset.notes, *_report_data_bands(recipe, examples, band_types)))


def _report_data_bands(recipe: ResolvedRecipe, examples: Sequence[Example], band_types: np.ndarray) -> Iterator[str]:
    setting = recipe.data.extra_bands
    undecided = {None: [ExtraBand.DATA_IN_ALPHA, ExtraBand.UNREAD], "alpha": [ExtraBand.UNREAD], "ignore": []}[setting]
    class_sizes = Counter(example.stratum for example in examples)
    transparent_count = (band_types == ExtraBand.TRANSPARENCY).sum()
    for band_type in undecided:
        affected = [examples[index] for index in np.flatnonzero(band_types == band_type).tolist()]
        if not affected:
            continue
        subject = f"{len(affected):,} of {len(examples):,} images, such as {min(item.path for item in affected)},"
        hint = "Set data.extra_bands=ignore to use only the grey or RGB bands"
        if band_type == ExtraBand.DATA_IN_ALPHA:
            problem = f"{subject} have an alpha band whose values look like data (infrared, depth), not transparency."
            hint, treatment = f"{hint}, or data.extra_bands=alpha if it is transparency.", "used as transparency"
        else:
            problem = f"{subject} have bands besides grey or RGB, which the model cannot take."
            hint, treatment = f"{hint}, or save the three bands that matter as RGB.", "not used"
        dominates_class = any(
            count >= _MIN_IMAGES_FOR_ERROR and count > _MAX_CLASS_FRACTION * class_sizes[stratum]
            for stratum, count in Counter(example.stratum for example in affected).items()
        )
        # Among many cut-outs, a few translucent objects are expected.
        is_common = len(affected) >= max(_MIN_IMAGES_FOR_ERROR, transparent_count)
        if dominates_class or is_common:
            raise recipe.error("data.extra_bands", f"{problem} {hint}")
        yield f"{problem} Such a band is {treatment}. {hint}"

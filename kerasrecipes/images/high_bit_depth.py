"""Images of more than 8 bits a channel: compute the black and white levels, and scale to 8 bits."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from PIL import Image

PixelRange = tuple[float, float]

_OUTLIER_FRACTION = 0.02  # of an image's pixels at either end, after median filtering
_MIN_NODATA_GAP_RATIO = 8  # times the spread of the other values
_MAX_SAMPLE_SIZE = 250_000  # a larger image is subsampled


@dataclass(frozen=True)
class HighBitDepthImage:
    values: np.ndarray  # [height, width] or [height, width, 3]
    alpha: np.ndarray | None = None  # uint8

    def compute_extent(self) -> PixelRange:
        """Return the darkest and brightest values, without hot or dead pixels."""
        import cv2

        values = self.values.astype(np.float32)
        is_valid = abs(values) < 1e30  # NaN and values near float32's limits mark missing data
        if self.alpha is not None and self.alpha.any():
            is_valid &= (self.alpha > 0).reshape(self.alpha.shape + (1,) * (values.ndim - 2))
        if not is_valid.any():
            return 0, 0
        valid_values = values[is_valid]
        is_valid &= ~_compute_nodata_mask(values, valid_values)
        retained_values = values[is_valid]
        step = len(retained_values) // _MAX_SAMPLE_SIZE * 3 + 1  # no multiple of 3, so it samples every channel
        values[~is_valid] = np.median(retained_values[::step])
        low, high = _get_range_without_outliers(np.sort(cv2.medianBlur(values, 3)[is_valid][::step]))
        # If only isolated pixels vary, they are the signal.
        return (low, high) if low < high else (float(valid_values.min()), float(valid_values.max()))

    def scale_to_uint8(self, pixel_range: PixelRange) -> Image.Image:
        black_level, white_level = pixel_range
        values = np.clip(np.nan_to_num(self.values.astype(np.float32), nan=black_level), black_level, white_level)
        image = Image.fromarray(np.rint((values - black_level) * (255 / (white_level - black_level))).astype(np.uint8))
        if self.alpha is not None:
            image.putalpha(Image.fromarray(self.alpha))
        return image


def _compute_nodata_mask(values: np.ndarray, valid_values: np.ndarray) -> np.ndarray:
    """Return the mask of no-data values: 0, -9999, 65535 and the like, if they are far from all other values."""
    sentinels = [value for value in (valid_values.min(), valid_values.max()) if value <= 0 or value in (32767, 65535)]
    other_values = valid_values[~np.isin(valid_values, sentinels)]
    if not sentinels or not len(other_values) or (low := other_values.min()) == (high := other_values.max()):
        return np.zeros(values.shape, bool)
    return np.isin(
        values, [value for value in sentinels if max(low - value, value - high) > _MIN_NODATA_GAP_RATIO * (high - low)]
    )


def _get_range_without_outliers(values: np.ndarray) -> PixelRange:
    """Return the range of the sorted `values`, without tails beyond a gap that is wider than the rest.

    Small highlights have continuous intensities, so they leave no gap and are retained.
    """
    outlier_count = int(_OUTLIER_FRACTION * len(values))
    last_inlier_index = len(values) - 1 - outlier_count
    # The width on each gap's inner side.
    inner_widths = np.maximum(values[:-1] - values[outlier_count], values[last_inlier_index] - values[1:])
    gap_indices = np.flatnonzero((np.diff(values) > inner_widths) & (inner_widths > 0))
    start_index, end_index = (
        gap_indices[gap_indices < outlier_count].max(initial=-1) + 1,
        gap_indices[gap_indices >= last_inlier_index].min(initial=len(values) - 1),
    )
    return float(values[start_index]), float(values[end_index])


def compute_shared_range(extents_by_class: Iterable[np.ndarray]) -> PixelRange:
    """Return one pixel range for `extents_by_class`, which holds an [images, 2] array for each class.

    Outliers are determined per class, so that a small class that is brighter than the rest is not discarded.
    """
    inlier_extents = []
    for extents in extents_by_class:
        low = np.quantile(extents[:, 0], 0.1, method="higher")
        high = np.quantile(extents[:, 1], 0.9, method="lower")
        tolerance = high - low if high > low and len(extents) > 2 else np.inf
        inlier_extents += extents[(low - tolerance <= extents) & (extents <= high + tolerance)].tolist()
    return round_pixel_range(min(inlier_extents), max(inlier_extents))


def round_pixel_range(low: float, high: float) -> PixelRange:
    """Round outwards, coarsely, so that added images seldom change the range and invalidate cached features."""
    if low == high:
        low, high = min(low, 0), max(high, 1)
    if 0 <= low <= high / 4:
        white_level = _ceil_power_of_two(high)
        return 0.0, white_level - 1 if white_level >= 256 else white_level  # 255, 1023, 4095: the usual depths
    step = _ceil_power_of_two(high - low) / 4
    return math.floor(low / step) * step, math.ceil(high / step) * step


def _ceil_power_of_two(value: float) -> float:
    return 2.0 ** math.ceil(math.log2(value))


def scale_per_image(values: np.ndarray) -> np.ndarray:
    """Scale high-bit-depth grey `values` to uint8, as decoder 1 does.

    Instruments store 10 or 12 bits in 16, so white is the smallest usual depth that holds the values. Unlike min-max
    normalization, that keeps images from one instrument comparable.
    """
    white_levels = (1, 255, 1023, 4095, 65535) if values.dtype.kind == "f" else (255, 1023, 4095, 65535)
    values = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
    black_level, max_value = min(float(values.min()), 0), float(values.max())
    white_level = next(
        (white_level for white_level in white_levels if black_level == 0 and max_value <= white_level), max_value
    )
    return np.rint((values - black_level) * (255 / (white_level - black_level or 1))).astype(np.uint8)

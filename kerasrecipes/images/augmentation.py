"""Image augmentation that is a deterministic function of the seed, the digest, the settings and the view index."""

import hashlib
from collections.abc import Sequence
from importlib import metadata

import numpy as np

from kerasrecipes.recipe.schema import Augment

# Part of the cache key. Increment the first number with any change here that can change a pixel.
AUGMENTER_VERSION = f"1 opencv-{metadata.version('opencv-python-headless')}"


def augment_images(pixels: np.ndarray, digests: Sequence[str], settings: Augment, seed: int, view: int) -> np.ndarray:
    """Return one augmented view of each of `pixels`, uint8 [images, height, width, 3], which is not modified."""
    if not settings.changes_pixels or not len(pixels):
        return pixels
    import cv2

    height, width = pixels.shape[1:3]
    samples = _draw_uniform_samples(digests, seed, view)
    warps = _compute_warp_matrices(samples[:6], settings, height, width)
    gains, contrasts = (1 + settings.brightness * samples[6]).tolist(), (1 + settings.contrast * samples[7]).tolist()
    is_geometric = settings.flip != "none" or settings.rotation or settings.zoom or settings.shift

    source = np.ascontiguousarray(pixels)
    result = np.empty_like(source) if is_geometric else source.copy()
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    for original, image, warp, gain, contrast in zip(source, result, warps, gains, contrasts, strict=True):
        if is_geometric:
            cv2.warpAffine(original, warp, (width, height), image, flags, cv2.BORDER_REFLECT)
        if settings.brightness or settings.contrast:
            mean = sum(cv2.sumElems(image)) / image.size
            # gain * (mean + contrast * (image - mean)), rounded and clipped in one pass
            cv2.addWeighted(image, gain * contrast, image, 0, gain * (1 - contrast) * mean, image)
    return result


def _draw_uniform_samples(digests: Sequence[str], seed: int, view: int) -> np.ndarray:
    """Return [8, images] samples, uniform in [-1, 1). A hash is far cheaper than a generator for each image."""
    bits = b"".join(hashlib.sha256(f"{seed} {view} {digest}".encode()).digest() for digest in digests)
    return np.frombuffer(bits, dtype="<i4").reshape(-1, 8).T / 2**31


def _compute_warp_matrices(samples: np.ndarray, settings: Augment, height: int, width: int) -> np.ndarray:
    """Return each image's 2 x 3 affine matrix from output coordinates to input coordinates."""
    mirror_x = np.where((samples[0] < 0) & (settings.flip in ("horizontal", "both")), -1, 1)
    mirror_y = np.where((samples[1] < 0) & (settings.flip in ("vertical", "both")), -1, 1)
    angle = np.radians(settings.rotation) * samples[2]
    scale = 1 + settings.zoom * samples[3]
    cos, sin = np.cos(angle) / scale, np.sin(angle) / scale
    centre_x, centre_y = (width - 1) / 2, (height - 1) / 2
    shifted_x, shifted_y = (
        centre_x + settings.shift * width * samples[4],
        centre_y + settings.shift * height * samples[5],
    )
    axes = (mirror_x * cos, mirror_x * sin, centre_x), (-mirror_y * sin, mirror_y * cos, centre_y)
    rows = [[dx, dy, centre - dx * shifted_x - dy * shifted_y] for dx, dy, centre in axes]
    return np.ascontiguousarray(np.transpose(rows, (2, 0, 1)))

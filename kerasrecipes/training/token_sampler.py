"""Samples the tokens of each image for a training step of an attention head."""

import numpy as np

from kerasrecipes.planner import TokenSample

CROP_PHASE_FRACTION = 0.6  # of a phase. Later steps sample the whole image: a crop may miss the labelled defect.
MIN_CROP_SCALE = 0.5  # of each side


def sample_tokens(sample: TokenSample, image_count: int, progress: float, rng: np.random.Generator) -> np.ndarray:
    """Return the indices of the first token and the sampled patches, per image and block. `progress` is from 0 to 1.

    Early in a phase, the patches come from a random crop of the grid. That augments as cropping the image would,
    without running the backbone again, and the head learns to rely less on the background.
    """
    block_count, grid, patch_count = sample
    draws = rng.random((image_count, block_count, *grid), np.float32)
    if progress < CROP_PHASE_FRACTION:
        side = rng.uniform(MIN_CROP_SCALE, 1, (image_count, block_count, 1))
        starts = (1 - side) * rng.random((2, *side.shape))
        centres = [(np.arange(length) + 0.5) / length - start for length, start in zip(grid, starts, strict=True)]
        rows, columns = ((centre >= 0) & (centre < side) for centre in centres)
        draws -= rows[..., :, None] & columns[..., None, :]
    patches = np.sort(np.argpartition(draws.reshape(image_count, block_count, -1), patch_count)[..., :patch_count])
    return np.pad(patches + 1, ((0, 0), (0, 0), (1, 0)))

"""Normalize heat maps and overlay them on images, without Keras."""

import numpy as np
from matplotlib import colormaps
from PIL import Image


def compute_attention_heatmaps(weights: np.ndarray) -> np.ndarray:
    """Reduce `weights` of shape [images, rows, columns, queries] to a map in [0, 1] for each image."""
    heatmap = weights.mean(axis=-1)
    heatmap = heatmap - heatmap.min(axis=(1, 2), keepdims=True)
    return heatmap / np.maximum(heatmap.max(axis=(1, 2), keepdims=True), 1e-30)


def overlay_heatmap(pixels: np.ndarray, heatmap: np.ndarray) -> np.ndarray:
    height, width, _ = pixels.shape
    resized = np.asarray(Image.fromarray(heatmap.astype(np.float32)).resize((width, height), Image.Resampling.BILINEAR))
    colors = colormaps["inferno"](resized)[..., :3]
    return (0.35 * pixels.mean(axis=2, keepdims=True) + 0.65 * 255 * colors).astype(np.uint8)

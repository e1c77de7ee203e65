"""Render a stored run's heat maps as JPEG files."""

import io
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image

from kerasrecipes.backends.defaults import use_keras_defaults
from kerasrecipes.data.dataset import Example
from kerasrecipes.data.pixel_loader import load_pixels, render_model_view
from kerasrecipes.errors import InputError
from kerasrecipes.inference.base import Outputs
from kerasrecipes.inference.overlays import compute_attention_heatmaps, overlay_heatmap
from kerasrecipes.inference.predictor import Run
from kerasrecipes.system.atomic_io import write_atomically

HEATMAP_SIZE = 448
MAX_STEM_LENGTH = 50  # characters, of up to four bytes each


class HeatmapWriter:
    """An attention head outputs its weights. Any other head needs Keras, to compute a gradient for each image."""

    def __init__(self, run: Run) -> None:
        self._run, self._image_format = run, run.spec.model.format
        self._untried_suffixes: dict[Path, Iterator[int]] = defaultdict(lambda: itertools.count(1))  # for each stem

    def render_jpeg(self, example: Example, outputs: Outputs) -> bytes | None:
        """Return the encoded heat map, or None if the model supports none."""
        if "attention" in outputs:
            (heatmap,) = compute_attention_heatmaps(outputs["attention"][None])
        elif self._gradient_explainer:
            probabilities = outputs["probabilities"][None]
            # The most probable of the predicted classes.
            class_index = np.argmax(probabilities + self._run.task.compute_decisions(probabilities), axis=1)
            with use_keras_defaults():
                (heatmap,) = self._gradient_explainer(load_pixels([example], self._image_format), class_index)
        else:
            return None
        image = Image.fromarray(overlay_heatmap(render_model_view(example, self._image_format, HEATMAP_SIZE), heatmap))
        image.save(file := io.BytesIO(), "JPEG", quality=90)
        return file.getvalue()

    def write(self, directory: Path, example: Example, outputs: Outputs) -> Path:
        """Write NAME.heat.jpg, with a numeric suffix if another image has that name. No file is replaced."""
        if (content := self.render_jpeg(example, outputs)) is None:
            raise InputError("Heat maps need an attention head, or a model with a feature map.")
        directory.mkdir(parents=True, exist_ok=True)
        stem = Path(example.path).stem[:MAX_STEM_LENGTH]
        suffixes = self._untried_suffixes[directory / stem]
        paths = (directory / f"{stem}{f'-{suffix}' * (suffix > 1)}.heat.jpg" for suffix in suffixes)
        path = next(path for path in paths if not path.exists() or _has_content(path, content))
        with write_atomically(path, durable=False) as partial_path:
            partial_path.write_bytes(content)
        return path

    @cached_property
    def _gradient_explainer(self) -> Callable[[np.ndarray, np.ndarray], np.ndarray] | None:
        model = self._run.load_model()
        with use_keras_defaults():
            from kerasrecipes.inference.heatmaps import create_gradient_explainer

            return create_gradient_explainer(model, self._run.task)


def _has_content(path: Path, content: bytes) -> bool:
    return path.stat().st_size == len(content) and path.read_bytes() == content

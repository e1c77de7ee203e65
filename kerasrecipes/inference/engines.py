"""Open a stored run's model for prediction: from its LiteRT copy if that is valid, and otherwise from Keras."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from kerasrecipes.backends.defaults import use_keras_defaults
from kerasrecipes.features.cached_inference import CachedHead, CachedModel
from kerasrecipes.features.runtime import Engine, open_litert_engine
from kerasrecipes.inference.litert_copy import LITERT_HEAD_FILE, LITERT_MODEL_FILE, compute_checksums, find_head_input
from kerasrecipes.storage.record import Result, RunSpec
from kerasrecipes.system.hardware import has_nvidia_driver

if TYPE_CHECKING:
    import keras

MIN_IMAGES_FOR_GPU = 500  # above this, a GPU saves more time than importing TensorFlow costs


def open_cached_model(
    directory: Path, spec: RunSpec, load_model: Callable[[], "keras.Model"], image_count: int
) -> CachedModel:
    """Open the engines that are fastest for about `image_count` images."""
    result, image_format = spec if isinstance(spec, Result) else None, spec.model.format
    frozen, on_gpu = result.frozen if result else None, image_count > MIN_IMAGES_FOR_GPU and has_nvidia_driver()
    if not on_gpu and result and result.litert and result.litert == compute_checksums(directory):
        open_head = cache(partial(open_litert_engine, directory / LITERT_HEAD_FILE))
        head = CachedHead(frozen.fingerprint, frozen.shape, open_head) if frozen else None
        return CachedModel(image_format, open_litert_engine(directory / LITERT_MODEL_FILE, many=image_count > 1), head)
    model = load_model()
    with use_keras_defaults():
        from kerasrecipes.features.engines import open_engine
        from kerasrecipes.models.graph import Fingerprints
        from kerasrecipes.models.heads import get_named_outputs

        def create_engine(inputs: "keras.KerasTensor", outputs: list["keras.KerasTensor"]) -> Engine:
            with use_keras_defaults():
                return open_engine(inputs, outputs, image_count)

        outputs = list(get_named_outputs(model).values())
        if (inputs := find_head_input(outputs, frozen.layer) if frozen and image_count > 1 else None) is None:
            return CachedModel(image_format, create_engine(model.inputs[0], outputs))
        # Not the fingerprint in the record, since model.keras may have been edited.
        head = CachedHead(
            Fingerprints().get_cache_key(inputs),
            tuple(inputs.shape[1:]),
            cache(partial(create_engine, inputs, outputs)),
        )
        return CachedModel(image_format, create_engine(model.inputs[0], [*outputs, inputs]), head)

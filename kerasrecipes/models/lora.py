"""Low-rank adaptation. Keras cannot disable LoRA on a layer, so copies train and are merged into the originals."""

import math
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np
from keras import layers, ops


@keras.saving.register_keras_serializable("kerasrecipes")
class FactoredLoraDense(layers.Dense):
    """Applies the factors to the input. `Dense` adds them to the kernel, which needs the whole kernel's gradient."""

    def call(self, inputs: Any) -> Any:
        update = ops.matmul(ops.matmul(inputs, self.lora_kernel_a), self.lora_kernel_b)
        outputs = ops.matmul(inputs, self._kernel) + update
        return self.activation(ops.add(outputs, self.bias) if self.use_bias else outputs)


_LORA_CLASSES = {layers.Dense: FactoredLoraDense, layers.Conv2D: layers.Conv2D, layers.EinsumDense: layers.EinsumDense}


def supports_lora(layer: keras.Layer) -> bool:
    return type(layer) in _LORA_CLASSES and not layer.kernel_constraint and not layer.lora_enabled


def count_saved_parameters(layer: keras.Layer, rank: int) -> int:
    """Return the size of the kernel of `layer`, minus the size of its two factors."""
    *input_shape, width = layer.kernel.shape
    return math.prod(input_shape) * (width - rank) - rank * width


def create_lora_layer(layer: keras.Layer, rank: int, seed: int) -> keras.Layer:
    """Return a copy of `layer` with the same name and output, whose kernel is frozen and has LoRA factors."""
    overrides = {"kernel_initializer": "zeros", "bias_initializer": "zeros", "trainable": True}
    copy = _LORA_CLASSES[type(layer)].from_config(layer.get_config() | overrides)
    copy.build(layer.input.shape)
    copy.set_weights(layer.get_weights())
    copy.enable_lora(rank, a_initializer=keras.initializers.HeUniform(seed))
    return copy


def list_lora_layers(model: keras.Model) -> list[keras.Layer]:
    return [layer for layer in model.layers if getattr(layer, "lora_enabled", False)]


def merge_lora_weights(model: keras.Model, originals: Iterable[keras.Layer]) -> None:
    """Assign to each of `originals` the effective weights of its LoRA copy in `model`."""
    copies = {layer.name: layer for layer in list_lora_layers(model)}
    for layer in originals:
        # The copy's `kernel` property would round the sum to its compute dtype.
        kernel, *bias, factor_a, factor_b = copies[layer.name].get_weights()
        layer.set_weights([kernel + np.matmul(factor_a, factor_b), *bias])

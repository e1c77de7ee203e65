"""A built backbone, and the builder of its built-in Keras layers, with PyTorch's padding and weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import layers

from kerasrecipes.models.backbones.checkpoint import Checkpoint
from kerasrecipes.recipe.schema import Pooling

Tensor = Any  # a keras.KerasTensor
# Returns a layer's weights in Keras's order and layout.
ReadWeights = Callable[[Checkpoint], Sequence[np.ndarray]]
PYTORCH_BATCH_NORM_EPSILON = 1e-5


@dataclass(frozen=True)
class Backbone:
    input: keras.KerasTensor  # float32 RGB pixels, 0 to 255
    pooled: dict[Pooling, keras.KerasTensor]  # (batch, features), all on the one graph
    # What `unfreeze: 20%` counts, in forward order. Every layer with weights is in exactly one unit.
    units: tuple[tuple[keras.Layer, ...], ...]
    stages: dict[str, int]  # the index of each stage's first unit
    # The input of the poolings: a map (batch, rows, columns, channels), or the class token and then the patch tokens
    # in row-major order. Both are None for a registered backbone that ends in a vector.
    spatial_features: keras.KerasTensor | None
    grid: tuple[int, int] | None  # rows and columns


class GraphBuilder:
    """Adds layers, assigns the checkpoint's weights to them, and records their units and stages."""

    def __init__(self, checkpoint: Checkpoint | None) -> None:
        self._checkpoint = checkpoint
        self.units: list[list[keras.Layer]] = []
        self.stages: dict[str, int] = {}

    def begin_stage(self, name: str) -> None:
        self.stages[name] = len(self.units)

    def begin_unit(self) -> None:
        self.units.append([])

    def get_initializer(self, default: str | keras.Initializer = "glorot_uniform") -> str | keras.Initializer:
        """Return "zeros" if a checkpoint will overwrite the weights, because random initialization is slow."""
        return default if self._checkpoint is None else "zeros"

    def apply(self, layer: keras.Layer, inputs: Tensor, read_weights: ReadWeights) -> Tensor:
        """Call a layer that has weights, as part of the current unit."""
        outputs = layer(inputs)
        if self._checkpoint is not None:
            layer.set_weights(read_weights(self._checkpoint))
        self.units[-1].append(layer)
        return outputs

    def add_convolution(
        self,
        features: Tensor,
        source: str,
        width: int | None,
        size: int = 1,
        stride: int = 1,
        *,
        norm: str | None = None,
        activation: str | None = None,
        name: str | None = None,
    ) -> Tensor:
        """Add a unit: a convolution, depthwise if `width` is None, with batch normalization or else a bias.

        `source` and `norm` are their names in the checkpoint.
        """
        name = _to_layer_name(name or source)
        channels = features.shape[-1]
        # With a stride, Keras's "same" pads one side more than the other. PyTorch pads both alike.
        if stride > 1 and size > 1:
            features = self.pad(features, name, size // 2)
        options = {"strides": stride, "padding": "valid" if stride > 1 else "same", "use_bias": not norm, "name": name}
        if width is None:
            layer = layers.DepthwiseConv2D(size, depthwise_initializer=self.get_initializer(), **options)
            shape, axes = (channels, 1, size, size), (2, 3, 0, 1)
        else:
            layer = layers.Conv2D(width, size, kernel_initializer=self.get_initializer(), **options)
            shape, axes = (width, channels, size, size), (2, 3, 1, 0)

        def read_weights(checkpoint: Checkpoint) -> list[np.ndarray]:
            kernel = checkpoint.read(f"{source}.weight", *shape).transpose(axes)
            return [kernel] if norm else [kernel, checkpoint.read(f"{source}.bias", shape[0])]

        self.begin_unit()
        features = self.apply(layer, features, read_weights)
        if norm:
            features = self._add_batch_norm(features, norm, f"{name}_norm")
        return self.activate(features, name, activation) if activation else features

    def project_patches(self, features: Tensor, source: str, width: int, size: int, name: str) -> Tensor:
        """A convolution whose windows neither overlap nor reach beyond the border."""
        return self.apply(
            layers.Conv2D(width, size, strides=size, kernel_initializer=self.get_initializer(), name=name),
            features,
            lambda checkpoint: [
                checkpoint.read(f"{source}.weight", width, features.shape[-1], size, size).transpose(2, 3, 1, 0),
                checkpoint.read(f"{source}.bias", width),
            ],
        )

    def _add_batch_norm(self, features: Tensor, source: str, name: str) -> Tensor:
        parts = ("weight", "bias", "running_mean", "running_var")
        return self.apply(
            layers.BatchNormalization(epsilon=PYTORCH_BATCH_NORM_EPSILON, name=name),
            features,
            lambda checkpoint: [checkpoint.read(f"{source}.{part}", features.shape[-1]) for part in parts],
        )

    def squeeze_and_excite(self, features: Tensor, source: str, squeezed: int, activation: str, gate: str) -> Tensor:
        name = _to_layer_name(source)
        scale = layers.GlobalAveragePooling2D(keepdims=True, name=f"{name}_pool")(features)
        scale = self.add_convolution(scale, f"{source}.conv_reduce", squeezed, activation=activation)
        scale = self.add_convolution(scale, f"{source}.conv_expand", features.shape[-1], activation=gate)
        return layers.Multiply(name=f"{name}_scale")([features, scale])

    def activate(self, features: Tensor, name: str, activation: str) -> Tensor:
        return layers.Activation(activation, name=f"{_to_layer_name(name)}_{activation}")(features)

    def add_residual(self, shortcut: Tensor, features: Tensor, name: str) -> Tensor:
        return layers.Add(name=f"{_to_layer_name(name)}_add")([shortcut, features])

    def pad(self, features: Tensor, name: str, padding: int) -> Tensor:
        return layers.ZeroPadding2D(padding, name=f"{name}_pad")(features)

    def add_max_pool(self, features: Tensor, name: str, size: int) -> Tensor:
        return layers.MaxPooling2D(size, strides=2, name=name)(features)

    def add_attention(self, tokens: Tensor, source: str, heads: int, name: str) -> Tensor:
        """Self-attention with one projection for query, key and value: on a CPU, faster than MultiHeadAttention."""
        _, count, width = tokens.shape
        parts = ("query", "key", "value")
        stacked = self.add_dense(tokens, [f"{source}.attention.{part}" for part in parts], width, f"{name}_input")
        stacked = layers.Reshape((count, 3 * heads, width // heads), name=f"{name}_heads")(stacked)
        stacked = layers.Permute((2, 1, 3), name=f"{name}_heads_first")(stacked)
        query, key, value = (
            layers.Cropping2D(((index * heads, (2 - index) * heads), (0, 0)), name=f"{name}_{part}")(stacked)
            for index, part in enumerate(parts)
        )
        query = layers.Rescaling((width // heads) ** -0.5, name=f"{name}_query_scaled")(query)
        key = layers.Permute((1, 3, 2), name=f"{name}_key_transposed")(key)
        weights = layers.Softmax(name=f"{name}_weights")(multiply_matrices(query, key, f"{name}_scores"))
        mixed = layers.Permute((2, 1, 3), name=f"{name}_heads_last")(multiply_matrices(weights, value, f"{name}_mix"))
        mixed = layers.Reshape((count, width), name=f"{name}_merge")(mixed)
        return self.add_dense(mixed, [f"{source}.output.dense"], width, f"{name}_output")

    def add_layer_scale(self, features: Tensor, source: str, name: str) -> Tensor:
        """Layer scale. Folding it into the layer before would save no time and change that layer's learning rate."""
        width = features.shape[-1]
        depthwise = layers.DepthwiseConv1D if len(features.shape) == 3 else layers.DepthwiseConv2D
        layer = depthwise(1, use_bias=False, depthwise_initializer="ones", name=name)
        return self.apply(layer, features, lambda weights: [weights.read(source, width).reshape(layer.kernel.shape)])

    def add_dense(self, features: Tensor, sources: list[str], width: int, name: str) -> Tensor:
        """Concatenate the checkpoint's linear layers `sources`, each of `width` units, into one layer."""

        def read_weights(checkpoint: Checkpoint) -> list[np.ndarray]:
            kernels = [checkpoint.read(f"{source}.weight", width, features.shape[-1]) for source in sources]
            biases = [checkpoint.read(f"{source}.bias", width) for source in sources]
            return [np.concatenate(kernels).T, np.concatenate(biases)]

        layer = layers.Dense(width * len(sources), kernel_initializer=self.get_initializer(), name=name)
        return self.apply(layer, features, read_weights)

    def add_layer_norm(self, features: Tensor, source: str, epsilon: float, name: str) -> Tensor:
        return self.apply(
            layers.LayerNormalization(epsilon=epsilon, name=name),
            features,
            lambda checkpoint: [checkpoint.read(f"{source}.{part}", features.shape[-1]) for part in ("weight", "bias")],
        )

    def add_gelu(self, features: Tensor, name: str) -> Tensor:
        """Exact GELU through erf. TensorFlow's own goes through erfc, which ONNX lacks.

        LiteRT lacks erf, but its converter recognises this order of operations as its built-in GELU.
        """
        half = layers.Rescaling(0.5, name=f"{name}_half")(features)
        gate = layers.Rescaling(0.5**0.5, name=f"{name}_argument")(features)
        gate = layers.Activation(keras.ops.erf, name=f"{name}_erf")(gate)
        gate = layers.Rescaling(1.0, offset=1.0, name=f"{name}_gate")(gate)
        return layers.Multiply(name=name)([half, gate])


def multiply_matrices(left: Tensor, right: Tensor, name: str) -> Tensor:
    product = keras.ops.matmul(left, right)
    # Keras would number the operation by how many this process has made, and equal graphs would differ in config.
    product._keras_history.operation.name = name
    return product


def _to_layer_name(source: str) -> str:
    # The PyTorch backend rejects a dot in a name.
    return source.replace(".", "_")

"""Build a head, from a backbone's tokens or feature map to logits, out of built-in Keras layers."""

import math
from collections.abc import Iterable, Sequence
from functools import partial

import keras
import numpy as np
from keras import layers

from kerasrecipes.models import layer_names
from kerasrecipes.models.backbones.backbone import Tensor, multiply_matrices
from kerasrecipes.models.graph import sort_nodes_topologically
from kerasrecipes.recipe.schema import Head

VARIANCE_FLOOR = 0.01  # of the mean variance: a feature that is nearly always zero must not be amplified
GROUP_COUNT = 8  # of channels, each with separate queries
# With Adam, a factor before a layer multiplies its learning rate. These make one rate suit every width of backbone.
QUERY_GAIN, OUTPUT_GAIN, SUMMARY_GAIN = 13 * 384, 9 * 384, 3


def build_tokens(sources: Sequence[Tensor], grid: tuple[int, int], max_side: int) -> Tensor:
    """Return an attention head's input: (batch, blocks, tokens, channels), from feature maps or blocks' tokens.

    The first token is the class token, or a map's mean. The others are averaged down to a grid of at most `max_side`.
    """
    window, blocks = tuple(math.ceil(length / max_side) for length in grid), []
    for block, source in enumerate(sources, 1):
        name, width = layer_names.BLOCK_TOKENS.format(block=block), source.shape[-1]
        if len(source.shape) == 4:
            first, patches = layers.GlobalAveragePooling2D(keepdims=True, name=f"{name}_mean")(source), source
        else:
            row = layers.Reshape((1, -1, width), name=f"{name}_all")(source)
            first = layers.Cropping2D(((0, 0), (0, math.prod(grid))), name=f"{name}_first")(row)
            patches = layers.Cropping2D(((0, 0), (1, 0)), name=f"{name}_patches")(row)
            patches = layers.Reshape((*grid, width), name=f"{name}_grid")(patches)
        if window != (1, 1):
            patches = layers.AveragePooling2D(window, padding="same", name=f"{name}_shrunk")(patches)
        patches = layers.Reshape((1, -1, width), name=layer_names.PATCH_SEQUENCE.format(block=block))(patches)
        blocks.append(layers.Concatenate(2, name=name if len(sources) > 1 else layer_names.TOKENS)([first, patches]))
    return layers.Concatenate(1, name=layer_names.TOKENS)(blocks) if len(blocks) > 1 else blocks[0]


def get_token_grid(tensor: Tensor) -> tuple[int, int]:
    """Return the rows and columns of the patches that `build_tokens` produced upstream of `tensor`."""
    name = layer_names.PATCH_SEQUENCE.format(block=1)
    return next(node for node in sort_nodes_topologically(tensor) if node.operation.name == name).inputs[0].shape[1:3]


def build_attention_pooling(tokens: Tensor, head: Head) -> Tensor:
    """Return the first token and all queries' averages as one vector. An ensemble has the queries of every member."""
    summary, blocks = pool_tokens(tokens, head, np.ones((head.queries or 1) * (head.ensemble_size or 1)))
    pooled = [layers.Rescaling(SUMMARY_GAIN, name="head_summary_scaled")(summary)]
    pooled += [layers.Flatten(name=layer_names.HEAD_BLOCK.format(block=i))(block) for i, block in enumerate(blocks, 1)]
    concatenated = layers.Concatenate(name="head_joined")(pooled)
    return layers.Rescaling(OUTPUT_GAIN / concatenated.shape[-1], name=layer_names.HEAD_POOLING)(concatenated)


def pool_tokens(tokens: Tensor, head: Head, query_gains: np.ndarray) -> tuple[Tensor, list[Tensor]]:
    """Return the first token and, for each block, the softmax-weighted averages: (batch, groups, queries, channels).

    Each group of channels has one query for each of `query_gains`, which multiply their learning rates. No layer here
    depends on the number of tokens, so that a training step can be given a sample of them.
    """
    _, block_count, token_count, width = tokens.shape
    groups, queries = math.gcd(GROUP_COUNT, width), len(query_gains)
    select_last_block = layers.Cropping2D(((block_count - 1, 0), (0, 0)), name="head_last_block")
    summary = select_last_block(
        layers.MaxPooling2D(1, strides=(1, token_count), name=layer_names.HEAD_FIRST_TOKENS)(tokens)
    )
    summary, blocks = standardize_features(layers.Flatten(name=layer_names.HEAD_EMBEDDING)(summary), head), []
    gain = QUERY_GAIN / width
    score_gains = gain if (query_gains == 1).all() else (gain * np.tile(query_gains, groups)).tolist()
    for block in range(block_count):
        name = layer_names.HEAD_BLOCK.format(block=block + 1)
        patches = layers.Cropping2D(((block, block_count - 1 - block), (1, 0)), name=f"{name}_patches")(tokens)
        patches = standardize_features(layers.Reshape((-1, width), name=f"{name}_row")(patches), head, name)
        initializer = keras.initializers.RandomNormal(stddev=0.4 / math.sqrt(width) / gain)
        queries_name = layer_names.HEAD_QUERIES.format(block=block + 1)
        projection = layers.Dense(groups * queries, use_bias=False, kernel_initializer=initializer, name=queries_name)
        scores = layers.Rescaling(score_gains, name=f"{name}_scores")(projection(patches))
        projection.kernel.assign(projection.kernel / np.tile(query_gains, groups).astype(np.float32))
        scores = layers.Permute((2, 1), name=f"{name}_by_query")(scores)
        # Keras warns about a softmax over a single patch, whose weight is always 1.
        weight_layer = layers.Softmax if token_count > 2 else partial(layers.Rescaling, 0.0, 1.0)
        weights = weight_layer(name=layer_names.HEAD_ATTENTION.format(block=block + 1))(scores)
        weights = layers.Reshape((groups, queries, -1), name=f"{name}_weights")(weights)
        values = layers.Reshape((-1, groups, width // groups), name=f"{name}_groups")(patches)
        values = layers.Permute((2, 1, 3), name=f"{name}_values")(values)
        blocks.append(multiply_matrices(weights, values, f"{name}_means"))
    return summary, blocks


def get_sgd_gradient_scales(head_layers: Sequence[keras.Layer]) -> dict[str, float]:
    """Return, by variable path, the factors that cancel the attention head's gains under SGD.

    A gain multiplies a kernel's effective learning rate by its square under SGD, which would diverge at ordinary rates.
    """
    by_name, scales = {layer.name: layer for layer in head_layers}, {}
    for name, layer in by_name.items():
        if layer_names.QUERIES_PATTERN.fullmatch(name):
            scales[layer.kernel.path] = (layer.kernel.shape[0] / QUERY_GAIN) ** 2
    if scales:
        first_dense = by_name.get(layer_names.HEAD_DENSE.format(index=1)) or by_name[layer_names.LOGITS]
        scales[first_dense.kernel.path] = (SUMMARY_GAIN * by_name[layer_names.HEAD_POOLING].scale) ** -2
    return scales


def standardize_features(features: Tensor, head: Head, name: str = layer_names.HEAD) -> Tensor:
    return layers.Normalization(name=name + layer_names.STANDARDIZE_SUFFIX)(features) if head.standardize else features


def build_classifier(features: Tensor, head: Head, output_count: int, pretrained: bool) -> Tensor:
    """BatchNormalization and dropout follow each hidden layer or, where there is none, the pooled features."""
    for index, units in enumerate(head.units or (None,), 1):
        if units:
            features = layers.Dense(units, head.activation, name=layer_names.HEAD_DENSE.format(index=index))(features)
        if head.batch_norm:
            features = layers.BatchNormalization(name=layer_names.HEAD_BATCH_NORM.format(index=index))(features)
        if rate := head.dropout[(index - 1) % len(head.dropout)]:
            features = layers.Dropout(rate, name=layer_names.HEAD_DROPOUT.format(index=index))(features)
    # On pretrained features, a zero kernel has no random noise, which few images could not train away.
    initializer = "zeros" if pretrained and not head.units else "glorot_uniform"
    return layers.Dense(output_count, kernel_initializer=initializer, name=layer_names.LOGITS)(features)


def list_unadapted_layers(new_layers: Sequence[keras.Layer]) -> list[keras.Layer]:
    """Return the standardization layers whose statistics have not been computed yet."""
    suffix = layer_names.STANDARDIZE_SUFFIX
    return [layer for layer in new_layers if layer.name.endswith(suffix) and not layer.count.numpy()]


def adapt_layers(norm_layers: Sequence[keras.Layer], batches: Iterable[Sequence[np.ndarray]]) -> None:
    """As `Normalization.adapt`, but with a floor under the variance. Each batch has an input for each layer."""
    moments = [np.zeros((3, layer.input.shape[-1])) for layer in norm_layers]
    for batch in batches:
        for sums, values in zip(moments, batch, strict=True):
            rows = values.reshape(-1, values.shape[-1]).astype(np.float64)
            sums += np.broadcast_arrays(len(rows), rows.sum(axis=0), np.einsum("ic,ic->c", rows, rows))
    for layer, (count, total, squares) in zip(norm_layers, moments, strict=True):
        mean = total / count
        variance = np.maximum(squares / count - mean**2, 0)
        layer.set_weights([mean, variance + (VARIANCE_FLOOR * variance.mean() or 1), np.array(int(count[0]))])
        layer.finalize_state()


def is_in_head(layer: keras.Layer) -> bool:
    """Return whether `layer` can start a head or hold its weights. A backbone can have names like `head_conv`."""
    return bool(layer_names.HEAD_PATTERN.fullmatch(layer.name))


def get_named_outputs(model: keras.Model) -> dict[str, Tensor]:
    """Return the model's output, the `embedding` of each image, and any `attention` map."""
    nodes = {node.operation.name: node for node in sort_nodes_topologically(*model.outputs)}
    weights = [node.outputs[0] for name, node in sorted(nodes.items()) if layer_names.ATTENTION_PATTERN.fullmatch(name)]
    if not weights:
        pooled = next(node for node in nodes.values() if is_in_head(node.operation)).inputs[0]
        return {layer_names.PROBABILITIES: model.outputs[0], "embedding": pooled}
    heatmap = layers.Reshape((*get_token_grid(weights[-1]), -1))(layers.Permute((2, 1))(weights[-1]))
    embedding = nodes[layer_names.HEAD_EMBEDDING].outputs[0]
    return {layer_names.PROBABILITIES: model.outputs[0], "embedding": embedding, "attention": heatmap}

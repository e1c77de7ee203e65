import keras
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers

from kerasrecipes.features.litert.lowering import UnsupportedError, can_lower_graph, lower_graph
from kerasrecipes.models.backbones.backbone import GraphBuilder
from kerasrecipes.models.backbones.builder import _create_backbone, build_backbone
from kerasrecipes.models.backbones.transformers import BlockNames, Transformer
from kerasrecipes.recipe.schema import Model

MAP, TOKENS, VECTOR = (7, 6, 4), (5, 4), (4,)


def build_with_random_weights(start, outputs):
    """Randomize every norm and bias, so that an incorrect fold changes the output."""
    model, random = keras.Model(start, outputs), np.random.default_rng(0)
    for weight in model.weights:
        if "variance" in weight.name:
            weight.assign(random.uniform(0.7, 1.5, weight.shape))
        elif weight.name == "gamma":
            weight.assign(random.uniform(0.5, 1.5, weight.shape) * random.choice([-1, 1], weight.shape))
        elif weight.name != "kernel":
            weight.assign(random.normal(0, 0.3, weight.shape))
    return model


def compute_errors(start, outputs, precision="float32"):
    """Return the relative L2 error of each output against Keras."""
    model = build_with_random_weights(start, outputs)
    values = np.random.default_rng(1).normal(0, 3, (1, *start.shape[1:])).astype("float32")
    assert can_lower_graph(outputs)
    interpreter = Interpreter(model_content=lower_graph(start, outputs, precision), num_threads=1)
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], values)
    interpreter.invoke()
    actual = [interpreter.get_tensor(output["index"]) for output in interpreter.get_output_details()]
    expected = [keras.ops.convert_to_numpy(output) for output in keras.tree.flatten(model(values))]
    assert [output.shape for output in actual] == [output.shape for output in expected]
    return np.array(
        [
            np.linalg.norm(output - reference) / (np.linalg.norm(reference) or 1)
            for output, reference in zip(actual, expected, strict=True)
        ]
    )


def chain_layers(*steps):
    def build(x):
        for step in steps:
            x = step(x)
        return x

    return build


def merge_with_dense(layer, width=4):
    return lambda x: layer([x, layers.Dense(width)(x)])


def build_transformer(width):
    pixels = keras.Input((8, 12, 3))
    tokens = Transformer(width, 2, 2, 2 * width, 4, 2, 1e-6, True, BlockNames(*"abcd")).build(
        GraphBuilder(None), pixels
    )
    return pixels, [*_create_backbone(pixels, tokens, [], {}, patch_size=4).pooled.values(), tokens]


SUPPORTED = {
    "rescaling": (MAP, layers.Rescaling([1, 2, 3, 4], offset=-1)),
    "normalization": (TOKENS, layers.Normalization(mean=[1, 2, 3, 4], variance=[4, 3, 2, 0.1])),
    "normalization of tokens": (TOKENS, layers.Normalization(axis=1, mean=[1, 2, 3, 4, 5], variance=[5, 4, 3, 2, 1])),
    "convolution": (MAP, layers.Conv2D(3, (3, 2), strides=(2, 1), activation="relu")),
    "padded convolution": (MAP, layers.Conv2D(3, 3, strides=2, padding="same", use_bias=False)),
    "depthwise": (
        MAP,
        chain_layers(layers.DepthwiseConv2D(3, 2, "same", depth_multiplier=2), layers.BatchNormalization()),
    ),
    "wide depthwise": (
        MAP,
        chain_layers(layers.DepthwiseConv2D(7, 1, "same", depth_multiplier=2), layers.Rescaling(2, 1)),
    ),
    "strided wide depthwise": ((12, 9, 4), layers.DepthwiseConv2D(7, 2)),
    "separable": (
        MAP,
        chain_layers(layers.SeparableConv2D(3, 3, 2, "same", depth_multiplier=2), layers.BatchNormalization()),
    ),
    "wide separable": ((9, 9, 4), layers.SeparableConv2D(3, 7, 2, activation="relu")),
    "relu layers": (MAP, lambda x: layers.ReLU(6)(x * 3) - layers.ReLU()(x)),
    "arithmetic": (MAP, lambda x: (2 - layers.Dense(4)(x) * 3 + 1) * x / (keras.ops.divide(x, 99) + 4) - 0.5),
    "caffe preprocessing": ((4, 5, 3), keras.applications.vgg16.preprocess_input),
    "torch preprocessing": ((4, 5, 3), keras.applications.densenet.preprocess_input),
    "layer scale": (TOKENS, chain_layers(layers.Dense(3), layers.DepthwiseConv1D(1))),
    "layer scale on a map": (MAP, layers.DepthwiseConv2D(1, use_bias=False)),
    "folded norm": (MAP, chain_layers(layers.Conv2D(3, 1), layers.BatchNormalization(), layers.Rescaling(2, 1))),
    "norm after an activation": (
        MAP,
        chain_layers(layers.Conv2D(3, 1, activation="relu"), layers.BatchNormalization()),
    ),
    "bare batch norm": (VECTOR, layers.BatchNormalization(center=False, scale=False)),
    "layer norm": (MAP, layers.LayerNormalization(epsilon=0.5)),
    "bare layer norm": (TOKENS, chain_layers(layers.LayerNormalization(scale=False), layers.Dense(3))),
    "dense between scales": (
        MAP,
        chain_layers(layers.LayerNormalization(), layers.Dense(3), layers.DepthwiseConv2D(1)),
    ),
    "dense": (VECTOR, layers.Dense(3, "softmax", use_bias=False)),
    "einsum": (TOKENS, layers.EinsumDense("abc,cd->abd", (5, 3), "tanh", bias_axes="bd")),
    **{
        name: (TOKENS, layers.Activation(name))
        for name in ("relu", "relu6", "silu", "hard_silu", "hard_sigmoid", "sigmoid", "softmax", "tanh", "gelu")
    },
    **{f"softmax {axis}": (MAP, layers.Softmax(axis)) for axis in (1, -2, 3)},
    "add": (MAP, lambda x: layers.Add()([x, x, layers.Dense(4)(x)])),
    "multiply": (MAP, lambda x: layers.Multiply()([layers.GlobalMaxPooling2D(keepdims=True)(x), x])),
    "concatenate": (TOKENS, merge_with_dense(layers.Concatenate(), 3)),
    "concatenate many": (MAP, lambda x: layers.Concatenate(1)([layers.Rescaling(scale)(x) for scale in range(7)])),
    **{f"dot {axes}": ((4, 4), merge_with_dense(layers.Dot(axes))) for axes in (1, -1, (1, 2), (2, 1))},
    "matmul": (MAP, lambda x: keras.ops.matmul(x, layers.Permute((1, 3, 2))(x))),
    "matmul of a rotation": ((3, 3, 3), lambda x: keras.ops.matmul(x, layers.Permute((2, 3, 1))(x))),
    "permutations": (MAP, chain_layers(layers.Permute((2, 3, 1)), layers.Permute((1, 3, 2)))),
    "reshape": (MAP, chain_layers(layers.Reshape((-1, 2)), layers.Flatten())),
    "tokens cropped and padded": (TOKENS, chain_layers(layers.Cropping1D((1, 2)), layers.ZeroPadding1D((2, 1)))),
    "map cropped and padded": (
        MAP,
        chain_layers(layers.Cropping2D(((1, 2), (0, 3))), layers.ZeroPadding2D(((0, 1), (2, 3)))),
    ),
    "zeros in a max pool": (MAP, chain_layers(layers.ZeroPadding2D(1), layers.MaxPooling2D(2))),
    "max pool": (MAP, layers.MaxPooling2D((3, 2), (2, 1), "same")),
    "average pool": (MAP, layers.AveragePooling2D((3, 2), (1, 2), "same")),
    "global average": (MAP, layers.GlobalAveragePooling2D()),
    "global average of tokens": (TOKENS, layers.GlobalAveragePooling1D(keepdims=True)),
    "global max of tokens": (TOKENS, layers.GlobalMaxPooling1D()),
    "nothing": (VECTOR, chain_layers(layers.Dropout(0.5), layers.Identity())),
}


class CustomDense(layers.Dense):
    pass


def relu(x):
    return x * 2


def apply_inexact_gelu(x):
    gate = chain_layers(layers.Rescaling(0.7), layers.Activation(keras.ops.erf), layers.Rescaling(1.0, 1.0))(x)
    return layers.Multiply()([layers.Rescaling(0.5)(x), gate])


UNSUPPORTED = {
    "unknown layer": (MAP, layers.UpSampling2D()),
    "subclass": (VECTOR, CustomDense(3)),
    "nested model": (VECTOR, keras.Sequential([layers.Dense(3)])),
    "unknown activation": (VECTOR, layers.Dense(3, "elu")),
    "activation with a known name": (VECTOR, layers.Activation(relu)),
    "almost gelu": (TOKENS, apply_inexact_gelu),
    "leaky relu": (VECTOR, layers.ReLU(negative_slope=0.1)),
    "another relu maximum": (VECTOR, layers.ReLU(3)),
    "reciprocal": (VECTOR, lambda x: 1 / x),
    "row index": (MAP, lambda x: x[:, 0]),
    "groups": (MAP, layers.Conv2D(4, 1, groups=2)),
    "dilation": (MAP, layers.Conv2D(4, 2, dilation_rate=2)),
    "channels first": (MAP, layers.GlobalAveragePooling2D(data_format="channels_first")),
    "wide depthwise": (TOKENS, layers.DepthwiseConv1D(3)),
    "batch norm axis": (MAP, layers.BatchNormalization(axis=1)),
    "layer norm axes": (MAP, layers.LayerNormalization(axis=(2, 3))),
    "inverted": (VECTOR, layers.Normalization(mean=1, variance=2, invert=True)),
    "another einsum": (TOKENS, layers.EinsumDense("abc,bd->adc", (3, 4))),
    "softmax axes": (MAP, layers.Softmax((1, 2))),
    "softmax over the batch": (VECTOR, layers.Softmax(0)),
    "mask": (VECTOR, lambda x: layers.Softmax()(x, mask=x)),
    "training": (VECTOR, lambda x: layers.Dropout(0.5)(x, training=True)),
    "cosine": (TOKENS, merge_with_dense(layers.Dot(2, normalize=True))),
    "ranks": (TOKENS, lambda x: layers.Add()([x, layers.GlobalMaxPooling1D()(x)])),
    "constant": (TOKENS, lambda x: keras.ops.matmul(x, np.ones((1, 4, 2), "float32"))),
    "mixed precision": (VECTOR, layers.Dense(3, dtype="mixed_bfloat16")),
    "unknown size": ((None, 4), layers.Dense(3)),
    "second input": (VECTOR, lambda x: layers.Add()([x, keras.Input(VECTOR)])),
}


@pytest.mark.parametrize("name", SUPPORTED)
def test_a_supported_layer_agrees_with_keras(name):
    shape, build = SUPPORTED[name]
    start = keras.Input(shape)
    assert compute_errors(start, [build(start)]).max() < 1e-5


@pytest.mark.parametrize("name", UNSUPPORTED)
def test_an_unsupported_layer_is_rejected(name):
    shape, build = UNSUPPORTED[name]
    start = keras.Input(shape)
    outputs = [build(start)]
    assert not can_lower_graph(outputs)
    with pytest.raises(UnsupportedError):
        lower_graph(start, outputs, "float32")


@pytest.mark.parametrize(
    "name",
    [
        "resnet18",
        "mobilenet_v2",
        "mobilenet_v3_small",
        "mobilenet_v4_small",
        "efficientnet_b0",
        "vgg16",
        "convnext_tiny",
    ],
)
def test_a_convolutional_backbone_agrees_with_keras(name):
    backbone = build_backbone(Model(backbone=name, weights="random"), (32, 64))
    assert compute_errors(backbone.input, [*backbone.pooled.values(), backbone.spatial_features]).max() < 1e-4


def test_a_transformer_agrees_with_keras():
    assert compute_errors(*build_transformer(16)).max() < 1e-4


def test_int8_is_close_and_smaller():
    pixels = keras.Input((6, 6, 64))
    convolved = chain_layers(layers.Conv2D(64, 3), layers.BatchNormalization())(pixels)
    for start, outputs in (build_transformer(128), (pixels, [convolved])):
        actual = compute_errors(start, outputs, "int8")
        assert actual.min() > 1e-4 and actual.max() < 0.05
        assert len(lower_graph(start, outputs, "int8")) < len(lower_graph(start, outputs, "float32")) / 2


def test_int8_accepts_a_kernel_of_zeros():
    start = keras.Input((256,))
    assert compute_errors(start, [layers.Dense(256, kernel_initializer="zeros")(start)], "int8").max() < 1e-5


def test_a_model_may_start_at_a_cut_that_the_outputs_depend_on_alone():
    before = layers.Dense(4)(keras.Input(VECTOR))
    cut = layers.Dense(4)(before)
    after = layers.BatchNormalization()(cut)
    assert compute_errors(cut, [after]).max() < 1e-5
    with pytest.raises(UnsupportedError, match="more than the start"):
        lower_graph(cut, [layers.Add()([before, after])], "float32")


STEPS = [
    lambda x, y: layers.Dense(4)(x),
    lambda x, y: layers.Conv2D(4, 3)(layers.ZeroPadding2D(1)(x)),
    lambda x, y: layers.BatchNormalization()(x),
    lambda x, y: layers.LayerNormalization()(x),
    lambda x, y: layers.Rescaling(0.5, 1)(x),
    lambda x, y: layers.Activation("relu")(x),
    lambda x, y: layers.Permute((2, 3, 1))(x),
    lambda x, y: layers.Identity()(x),
    lambda x, y: layers.Add()([x, y]),
    lambda x, y: layers.Multiply()([x, y]),
    keras.ops.matmul,
]
OFFSETS = st.integers(1, 3)


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.sampled_from(STEPS), OFFSETS, OFFSETS), min_size=3, max_size=8),
    st.lists(st.integers(1, 4), max_size=4),
)
def test_folding_never_changes_what_other_layers_or_outputs_read(steps, extra_offsets):
    tensors = [keras.Input((4, 4, 4))] * 3
    for step, first, second in steps:
        tensors.append(step(tensors[-first], tensors[-second]))
    assert compute_errors(tensors[0], [tensors[-offset] for offset in (1, *extra_offsets)]).max() < 1e-4

"""Loading weights from a local file, and rejecting invalid files."""

import keras
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from scipy.special import erf, softmax

from kerasrecipes.errors import InputError
from kerasrecipes.models.backbones.builder import build_backbone
from kerasrecipes.models.backbones.transformers import resize_positions
from kerasrecipes.recipe.schema import Model


def compute_features(name, weights, pixels, pooling):
    backbone = build_backbone(Model(backbone=name, weights=weights), pixels.shape[1:3])
    return np.array(keras.Model(backbone.input, backbone.pooled[pooling])(pixels))


@pytest.mark.slow
def test_vgg19_from_a_file_equals_keras_applications(tmp_path, pixels):
    keras.utils.set_random_seed(0)
    reference = keras.applications.VGG19(include_top=False, weights=None, pooling="avg")
    convolutions = [layer for layer in reference.layers if layer.weights]
    positions = [0, 2, 5, 7, 10, 12, 14, 16, 19, 21, 23, 25, 28, 30, 32, 34]
    # Reading the classifier would fail on its NaN.
    tensors = {"pre_logits.fc1.weight": np.full(3, np.nan, "float32")}
    for position, layer in zip(positions, convolutions, strict=True):
        kernel, bias = 1.5 * layer.get_weights()[0], np.linspace(-0.01, 0.01, layer.filters, dtype="float32")
        layer.set_weights([kernel, bias])
        tensors[f"features.{position}.weight"] = np.ascontiguousarray(kernel.transpose(3, 2, 0, 1))
        tensors[f"features.{position}.bias"] = bias
    save_file(tensors, tmp_path / "vgg19.safetensors")
    expected = np.array(reference((pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]))
    actual = compute_features("vgg19", tmp_path / "vgg19.safetensors", pixels, "average")
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * expected.max())


def test_a_snapshot_equals_dinov2_in_numpy_on_a_non_square_image(tiny_dinov2, pixels):
    tensors = load_file(tiny_dinov2 / "model.safetensors")

    def apply_linear(values, name):
        return values @ tensors[f"{name}.weight"].reshape(-1, values.shape[-1]).T + tensors[f"{name}.bias"]

    def apply_layer_norm(values, name):
        scaled = (values - values.mean(1, keepdims=True)) / np.sqrt(values.var(1, keepdims=True) + 1e-6)
        return scaled * tensors[f"{name}.weight"] + tensors[f"{name}.bias"]

    image = ((pixels[0] / 255 - [0.4, 0.5, 0.6]) / [0.2, 0.3, 0.4]).transpose(2, 0, 1)
    corners = [(top, left) for top in range(0, 32, 4) for left in range(0, 48, 4)]
    patches = np.array([image[:, top : top + 4, left : left + 4].ravel() for top, left in corners])
    positions = tensors["embeddings.position_embeddings"][0]
    tokens = np.vstack(
        [tensors["embeddings.cls_token"][0], apply_linear(patches, "embeddings.patch_embeddings.projection")]
    )
    tokens += np.vstack([positions[0], resize_positions(positions[1:].reshape(3, 3, 8), 8, 12).reshape(-1, 8)])
    for block in ("encoder.layer.0", "encoder.layer.1"):
        query, key, value = (
            np.hsplit(
                apply_linear(apply_layer_norm(tokens, f"{block}.norm1"), f"{block}.attention.attention.{part}"), 2
            )
            for part in ("query", "key", "value")
        )
        mixed = np.hstack([softmax(query[head] @ key[head].T / 2, axis=1) @ value[head] for head in (0, 1)])
        tokens += apply_linear(mixed, f"{block}.attention.output.dense") * tensors[f"{block}.layer_scale1.lambda1"]
        hidden = apply_linear(apply_layer_norm(tokens, f"{block}.norm2"), f"{block}.mlp.fc1")
        hidden *= (1 + erf(hidden / np.sqrt(2))) / 2
        tokens += apply_linear(hidden, f"{block}.mlp.fc2") * tensors[f"{block}.layer_scale2.lambda1"]
    actual = compute_features("hf://someone/tiny", tiny_dinov2, pixels, "flatten")[0]
    np.testing.assert_allclose(actual, apply_layer_norm(tokens, "layernorm")[1:].ravel(), atol=1e-5)


def test_positions_resize_each_axis_with_pytorchs_cubic():
    # A quarter from a sample, the taps weigh -27, 225, 67 and -9 parts in 256.
    step = np.array([[0.0, 256.0]] * 3)[..., None]
    np.testing.assert_allclose(resize_positions(step, 5, 4)[..., 0], [[-27, 58, 198, 283]] * 5, atol=1e-4)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_precision_weights_under_a_classifier_load(tiny_dinov2, pixels, dtype):
    path = tiny_dinov2 / "model.safetensors"
    rounded = {name: tensor.astype(dtype) for name, tensor in load_file(path).items()}
    save_file({name: tensor.astype("float32") for name, tensor in rounded.items()}, path)
    expected = compute_features("hf://someone/tiny", tiny_dinov2, pixels, "token")
    save_file({f"dinov2.{name}": tensor for name, tensor in rounded.items()} | {"classifier.bias": np.ones(2)}, path)
    np.testing.assert_array_equal(compute_features("hf://someone/tiny", tiny_dinov2, pixels, "token"), expected)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("embeddings.cls_token", None, 'expected a tensor "embeddings.cls_token", found none'),
        ("embeddings.cls_token", np.ones((1, 1, 9)), r"shape \(1, 1, 8\), found \(1, 1, 9\)"),
        ("embeddings.cls_token", np.ones((1, 1, 8), "int8"), "found I8"),
        ("embeddings.cls_token", np.full((1, 1, 8), np.nan), "found NaN"),
        ("encoder.layer.2.norm1.bias", np.ones(8), 'found 1 more, such as "encoder.layer.2.norm1.bias"'),
    ],
)
def test_mismatched_tensors_are_rejected(tiny_dinov2, name, tensor, message):
    path = tiny_dinov2 / "model.safetensors"
    tensors = load_file(path) | {name: tensor}
    save_file({key: value for key, value in tensors.items() if value is not None}, path)
    with pytest.raises(InputError, match=message):
        build_backbone(Model(backbone="hf://someone/tiny", weights=tiny_dinov2), (8, 8))


def test_a_truncated_file_is_rejected(tiny_dinov2):
    path = tiny_dinov2 / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match="expected a whole safetensors file"):
        build_backbone(Model(backbone="resnet18", weights=path), (32, 32))


def test_a_directory_with_only_pickled_weights_is_rejected(tmp_path):
    (tmp_path / "pytorch_model.bin").touch()
    with pytest.raises(InputError, match=r"(?s)model\.safetensors, found no such file.*never read"):
        build_backbone(Model(backbone="resnet18", weights=tmp_path), (32, 32))


def test_weights_imagenet_error_lists_the_valid_values():
    with pytest.raises(InputError, match="`pretrained` or `random`"):
        build_backbone(Model(backbone="resnet18", weights="imagenet"), (32, 32))

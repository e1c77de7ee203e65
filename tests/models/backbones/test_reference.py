"""Published weights produce the same features as their publishers' code."""

from pathlib import Path

import keras
import numpy as np
import pytest

from kerasrecipes.models.backbones.builder import build_backbone
from kerasrecipes.recipe.schema import Model


@pytest.mark.parametrize(
    ("name", "size", "pooling", "key"),
    [
        ("resnet18", 224, "average", "resnet18.a1_in1k"),
        ("resnet50", 224, "average", "resnet50.a1_in1k"),
        ("vgg16", 224, "average", "vgg16.tv_in1k"),
        ("mobilenet_v2", 224, "average", "mobilenetv2_100.ra_in1k"),
        ("mobilenet_v3_small", 224, "average", "mobilenetv3_small_100.lamb_in1k"),
        ("efficientnet_b0", 224, "average", "efficientnet_b0.ra_in1k"),
        ("dinov2_small", 224, "token", "dinov2-small"),
        ("dinov2_small", 126, "token", "dinov2-small@126"),
        ("vit_base", 224, "token", "vit-base-patch16-224"),
        # timm's a1 weights under transformers' tensor names
        ("hf://microsoft/resnet-50", 224, "average", "resnet50.a1_in1k"),
    ],
)
@pytest.mark.slow
def test_features_match_the_reference(shared, name, size, pooling, key):
    with np.load(shared / "reference" / "features.npz") as reference:
        pixels, expected = reference["pixels"][:, :size, :size].astype("float32"), reference[key]
    backbone = build_backbone(Model(backbone=name), (size, size))
    actual = keras.Model(backbone.input, backbone.pooled[pooling])(pixels)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * np.abs(expected).max())


@pytest.mark.usefixtures("shared")  # as above, so that a plain test run downloads nothing large
@pytest.mark.parametrize(
    ("name", "grid"), [("convnext_tiny", (1, 2)), ("mobilenet_v4_small", (2, 3)), ("dinov2_base", (3, 5))]
)
@pytest.mark.slow
def test_every_position_matches_the_reference_on_a_non_square_image(name, grid):
    with np.load(Path(__file__).with_name("positions.npz")) as reference:
        pixels, expected = reference["pixels"].astype("float32"), reference[name]
    backbone = build_backbone(Model(backbone=name), pixels.shape[1:3])
    actual = keras.Model(backbone.input, backbone.spatial_features)(pixels).numpy().reshape(expected.shape)
    assert backbone.grid == grid
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * np.abs(expected).max())

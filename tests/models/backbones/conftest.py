import json

import numpy as np
import pytest
from safetensors.numpy import save_file


@pytest.fixture
def tiny_dinov2(tmp_path):
    """A snapshot directory in transformers' layout, of a two-block DINOv2 with random weights."""
    config = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4, "image_size": 12}
    processor = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4], "size": {"height": 18, "width": 18}}
    shapes = {
        "embeddings.cls_token": (1, 1, 8),
        "embeddings.mask_token": (1, 8),
        "embeddings.position_embeddings": (1, 10, 8),
    }
    with_bias = {"embeddings.patch_embeddings.projection": (8, 3, 4, 4), "layernorm": (8,)}
    for block in ("encoder.layer.0", "encoder.layer.1"):
        shapes |= {f"{block}.layer_scale{index}.lambda1": (8,) for index in (1, 2)}
        with_bias |= {f"{block}.attention.attention.{part}": (8, 8) for part in ("query", "key", "value")}
        with_bias |= {f"{block}.attention.output.dense": (8, 8), f"{block}.norm1": (8,), f"{block}.norm2": (8,)}
        with_bias |= {f"{block}.mlp.fc1": (32, 8), f"{block}.mlp.fc2": (8, 32)}
    for name, shape in with_bias.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    random = np.random.default_rng(0)
    directory = tmp_path / "tiny"
    directory.mkdir()
    tensors = {name: random.normal(0, 0.4, shape).astype("float32") for name, shape in shapes.items()}
    save_file(tensors, directory / "model.safetensors")
    (directory / "config.json").write_text(json.dumps({"model_type": "dinov2", **config}))
    (directory / "preprocessor_config.json").write_text(json.dumps(processor))
    return directory


@pytest.fixture
def pixels():
    return np.random.default_rng(0).integers(0, 256, (2, 32, 48, 3)).astype("float32")

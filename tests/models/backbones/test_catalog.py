import json
import subprocess
import sys

import pytest

from kerasrecipes.errors import InputError
from kerasrecipes.models.backbones.catalog import BUILT_IN, describe_backbone, look_up_backbone
from kerasrecipes.recipe.schema import Model

TIMM_PRETRAINED_CONFIG = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225], "input_size": [3, 224, 224]}


def create_timm_config(architecture, **overrides):
    return {"architecture": architecture, "pretrained_cfg": TIMM_PRETRAINED_CONFIG, **overrides}


def test_describing_a_built_in_imports_no_large_library():
    script = """
import sys
from kerasrecipes.models.backbones.catalog import Model, describe_backbone
describe_backbone(Model(backbone="dinov2_small"))
print([name for name in ("keras", "numpy", "huggingface_hub") if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("resnet_18", 'Did you mean "resnet18"'),
        ("timm/resnet34.a1_in1k", 'Did you mean "hf://timm/resnet34.a1_in1k"'),
        ("hf://resnet18", "expected a name like hf://owner/repo"),
        ("hf://../resnet18", "expected a name like hf://owner/repo"),
    ],
)
def test_an_invalid_name_gets_a_hint(name, message):
    with pytest.raises(InputError, match=message):
        describe_backbone(Model(backbone=name))


@pytest.mark.parametrize("name", sorted(set(BUILT_IN) - {"vgg19"}))
def test_a_built_in_is_what_its_published_config_describes(shared, name):
    built_in = BUILT_IN[name]
    published = look_up_backbone(Model(backbone=f"hf://{built_in.repository}"))
    assert (published.architecture, published.preprocessing) == (built_in.architecture, built_in.preprocessing)


def test_the_spec_comes_from_the_config_with_the_size_rounded_to_whole_patches(tiny_dinov2):
    spec = describe_backbone(Model(backbone="hf://someone/tiny", weights=tiny_dinov2))
    assert (spec.stages, spec.image_size, spec.size_multiple) == (("block1", "block2"), 16, 4)


@pytest.mark.parametrize(
    ("overrides", "mean", "deviation"),
    [
        ({"do_normalize": False}, (0, 0, 0), (1, 1, 1)),
        ({"do_rescale": False, "image_mean": [51, 102, 153], "image_std": [51] * 3}, (0.2, 0.4, 0.6), (0.2,) * 3),
    ],
)
def test_preprocessing_follows_do_normalize_and_do_rescale(tiny_dinov2, overrides, mean, deviation):
    path = tiny_dinov2 / "preprocessor_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | overrides))
    actual = look_up_backbone(Model(backbone="hf://someone/tiny", weights=tiny_dinov2)).preprocessing
    assert (actual.mean, actual.deviation) == (mean, deviation)


def test_null_crop_settings_of_a_fast_processor_are_accepted(tiny_dinov2):
    path = tiny_dinov2 / "preprocessor_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"do_center_crop": None, "crop_size": None}))
    assert look_up_backbone(Model(backbone="hf://someone/tiny", weights=tiny_dinov2)).preprocessing.image_size == 18


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (create_timm_config("tf_efficientnet_b0"), 'found timm\'s "tf_efficientnet_b0"'),
        (create_timm_config("resnet18", model_args={"output_stride": 8}), "model_args.output_stride"),
        ({"model_type": "dinov2_with_registers"}, 'found transformers\' "dinov2_with_registers"'),
        ({"model_type": "dinov2", "use_swiglu_ffn": True}, "use_swiglu_ffn: .* found true"),
        ({"model_type": "vit", "hidden_act": "quick_gelu"}, 'hidden_act: .* found "quick_gelu"'),
        ({"model_type": "vit", "num_attention_heads": 7}, "to divide 768, found 7"),
        ({"model_type": "resnet", "downsample_in_bottleneck": True}, "downsample_in_bottleneck"),
        ({"model_type": "resnet", "hidden_sizes": [8, 16, 32, 64]}, "expected hidden_sizes"),
        ({"model_type": "vit"}, "preprocessor_config.json: expected a JSON file"),
        ({}, "found neither"),
        ([], "expected a JSON object"),
    ],
)
def test_an_unsupported_config_is_rejected(tmp_path, config, message):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=message):
        describe_backbone(Model(backbone="hf://someone/other", weights=tmp_path))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (create_timm_config("resnet34"), "expected resnet18, found another architecture"),
        (
            create_timm_config("resnet18", pretrained_cfg=TIMM_PRETRAINED_CONFIG | {"mean": [0.5] * 3}),
            r"found \(0.5, 0.5, 0.5\)",
        ),
    ],
)
def test_a_built_in_rejects_the_snapshot_of_another_model(tmp_path, config, message):
    model = Model(backbone="resnet18", weights=tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(create_timm_config("resnet18")))
    assert look_up_backbone(model) is BUILT_IN["resnet18"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=message):
        describe_backbone(model)

"""An architecture and its preprocessing, from the JSON files that timm and transformers publish beside weights."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, FiniteFloat, PositiveFloat, PositiveInt, ValidationError

from kerasrecipes.errors import InputError
from kerasrecipes.models.backbones import convnext, mobilenets, resnet, vgg
from kerasrecipes.models.backbones.transformers import Dinov2Config, Transformer, ViTConfig
from kerasrecipes.recipe.schema import BackboneSpec, Pooling

POOLINGS: tuple[Pooling, ...] = "average", "max", "flatten", "attention"
CONFIG_FILE = "config.json"
PROCESSOR_FILE = "preprocessor_config.json"
# The names of the publisher's classes, which can take megabytes and do not affect the backbone.
_CLASS_NAMES = ("id2label", "label2id", "label_names", "label_descriptions")

# A family's class has `stages`, `build(graph, images)`, and `unused_tensors`: the name prefixes of a checkpoint's
# tensors that are not part of the backbone. A convolutional one also has `min_size` and `batch_norm`.
Architecture = (
    convnext.ConvNeXt
    | mobilenets.InvertedResidualNetwork
    | mobilenets.MobileNetV4
    | resnet.ResNet
    | Transformer
    | vgg.VGG
)
Json = dict[str, Any]

# Exact names only: tf_efficientnet_b0 has the tensors of efficientnet_b0, and pads differently.
TIMM_ARCHITECTURES: dict[str, Architecture] = {
    "convnext_tiny": convnext.CONVNEXT_TINY,
    "efficientnet_b0": mobilenets.EFFICIENTNET_B0,
    "mobilenetv2_100": mobilenets.MOBILENET_V2,
    "mobilenetv3_small_100": mobilenets.MOBILENET_V3_SMALL,
    "mobilenetv4_conv_small": mobilenets.MOBILENET_V4_SMALL,
    "resnet18": resnet.RESNET18,
    "resnet34": resnet.RESNET34,
    "resnet50": resnet.RESNET50,
    "resnet101": resnet.RESNET101,
    "resnet152": resnet.RESNET152,
    "vgg11": vgg.VGG11,
    "vgg13": vgg.VGG13,
    "vgg16": vgg.VGG16,
    "vgg19": vgg.VGG19,
}
TRANSFORMERS_MODEL_TYPES: dict[str, type[Dinov2Config | resnet.ResNetConfig | ViTConfig]] = {
    "dinov2": Dinov2Config,
    "resnet": resnet.ResNetConfig,
    "vit": ViTConfig,
}

Mean = tuple[FiniteFloat, FiniteFloat, FiniteFloat]
Deviation = tuple[PositiveFloat, PositiveFloat, PositiveFloat]


@dataclass(frozen=True)
class Preprocessing:
    """The input that the weights were trained on. Mean and deviation are of pixels scaled to 0 to 1."""

    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    deviation: tuple[float, ...] = (0.229, 0.224, 0.225)
    image_size: int = 224


@dataclass(frozen=True)
class HubModel:
    """An architecture with the Hugging Face repository that holds its weights."""

    architecture: Architecture
    repository: str
    revision: str | None = None
    preprocessing: Preprocessing = Preprocessing()
    configs: dict[str, Json] = field(default_factory=dict)  # the source files of these fields, by name

    @property
    def spec(self) -> BackboneSpec:
        architecture, size = self.architecture, self.preprocessing.image_size
        stages = architecture.stages
        if isinstance(architecture, Transformer):
            patch = architecture.patch_size
            return BackboneSpec(stages, max(patch, size - size % patch), ("token", *POOLINGS), patch, patch, False)
        return BackboneSpec(stages, size, POOLINGS, architecture.min_size, batch_norm=architecture.batch_norm)


class _TimmInput(BaseModel):
    mean: Mean
    std: Deviation
    input_size: tuple[Literal[3], PositiveInt, PositiveInt]


class _TimmArguments(BaseModel, extra="forbid"):
    """The arguments that do not affect the features. Any other can change them without changing a tensor's shape."""

    in_chans: Literal[3] = 3
    num_classes: Any = None
    global_pool: Any = None
    drop_rate: Any = None
    drop_path_rate: Any = None


class _TimmConfig(BaseModel):
    pretrained_cfg: _TimmInput
    arguments: _TimmArguments | None = Field(default=None, alias="model_args")


class _Processor(BaseModel):
    image_mean: Mean  # required, since each processor class has its own default
    image_std: Deviation
    do_normalize: bool = True
    do_rescale: bool = True
    rescale_factor: PositiveFloat = 1 / 255
    do_center_crop: bool | None = True  # a fast processor that has no crop saves null
    crop_size: PositiveInt | dict[str, PositiveInt | None] | None = None
    size: PositiveInt | dict[str, PositiveInt | None] = 224

    def to_preprocessing(self) -> Preprocessing:
        size = self.crop_size if self.do_center_crop and self.crop_size else self.size
        side = size if isinstance(size, int) else size.get("height") or size.get("shortest_edge") or 224
        mean, deviation = (self.image_mean, self.image_std) if self.do_normalize else ((0, 0, 0), (1, 1, 1))
        max_value = 255 * self.rescale_factor if self.do_rescale else 255
        max_value = 1 if math.isclose(max_value, 1) else max_value
        return Preprocessing(
            tuple(value / max_value for value in mean), tuple(value / max_value for value in deviation), side
        )


def read_hub_model(repository: str, revision: str | None, directory: Path, read: Callable[[str], Json]) -> HubModel:
    """`read` returns a config file's content by its name. `directory` is used only in error messages."""
    config, path = read(CONFIG_FILE), directory / CONFIG_FILE
    configs = {CONFIG_FILE: {key: value for key, value in config.items() if key not in _CLASS_NAMES}}
    architecture = _parse_architecture(config, path)
    if "architecture" in config:  # timm keeps preprocessing in config.json, and transformers has a second file
        timm_input = _parse_config(_TimmConfig, config, path).pretrained_cfg
        preprocessing = Preprocessing(timm_input.mean, timm_input.std, timm_input.input_size[1])
    else:
        configs[PROCESSOR_FILE] = read(PROCESSOR_FILE)
        preprocessing = _parse_config(
            _Processor, configs[PROCESSOR_FILE], directory / PROCESSOR_FILE
        ).to_preprocessing()
    return HubModel(architecture, repository, revision, preprocessing, configs)


def _parse_architecture(config: Json, config_file: Path) -> Architecture:
    if "architecture" in config:
        name = str(config["architecture"])
        if name in TIMM_ARCHITECTURES:
            return TIMM_ARCHITECTURES[name]
        actual = f'timm\'s "{name}"'
    else:
        name = str(config.get("model_type"))
        if name in TRANSFORMERS_MODEL_TYPES:
            parsed: Any = _parse_config(TRANSFORMERS_MODEL_TYPES[name], config, config_file)
            return parsed.to_architecture()
        actual = f'transformers\' "{name}"' if "model_type" in config else 'neither "architecture" nor "model_type"'
    raise InputError(
        f"{config_file}: expected a supported architecture, found {actual}.\n"
        f"From timm, these are supported: {', '.join(TIMM_ARCHITECTURES)}. "
        f"From transformers: {', '.join(TRANSFORMERS_MODEL_TYPES)}."
    )


def read_json(path: Path) -> Json:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: expected a JSON file, but reading it failed ({error}).") from error
    if not isinstance(content, dict):
        raise InputError(f"{path}: expected a JSON object, found {json.dumps(content)[:40]}.")
    return content


def _parse_config[Parsed: BaseModel](schema: type[Parsed], content: Json, path: Path) -> Parsed:
    try:
        return schema.model_validate(content)
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            key = ".".join(map(str, problem["loc"]))
            actual = "" if problem["type"] == "missing" else f", found {json.dumps(problem['input'])}"
            problems.append(f"  {key}: {problem['msg']}{actual}" if key else f"  {problem['msg']}")
        raise InputError("\n".join([f"{path} describes a variant that is not supported:", *problems])) from error

"""The backbones that a recipe can name. Importing this module needs neither Keras nor the network."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from kerasrecipes.backends.defaults import import_keras
from kerasrecipes.errors import InputError, suggest_spelling
from kerasrecipes.models.backbones import mobilenets
from kerasrecipes.models.backbones.applications import APPLICATION_PREFIX, APPLICATIONS, look_up_application
from kerasrecipes.models.backbones.convnext import CONVNEXT_TINY
from kerasrecipes.models.backbones.hub_config import (
    CONFIG_FILE,
    POOLINGS,
    HubModel,
    Preprocessing,
    read_hub_model,
    read_json,
)
from kerasrecipes.models.backbones.resnet import RESNET18, RESNET50
from kerasrecipes.models.backbones.transformers import DINOV2_BASE, DINOV2_SMALL, VIT_BASE
from kerasrecipes.models.backbones.vgg import VGG16, VGG19
from kerasrecipes.models.backbones.weights import download_file, download_pinned
from kerasrecipes.recipe.schema import BackboneSpec, Model
from kerasrecipes.storage.record import MODEL_FILE, RESULT_FILE, HubRecord, read_result

if TYPE_CHECKING:
    import keras

    from kerasrecipes.models.backbones.model_file import ModelFile

# A pinned revision keeps a recipe's result reproducible when a publisher changes a repository.
BUILT_IN = {
    "convnext_tiny": HubModel(CONVNEXT_TINY, "timm/convnext_tiny.fb_in22k", "342f2588bb2ea79d793d0712c9be16ec6ae0149a"),
    "dinov2_base": HubModel(DINOV2_BASE, "facebook/dinov2-base", "f9e44c814b77203eaa57a6bdbbd535f21ede1415"),
    "dinov2_small": HubModel(DINOV2_SMALL, "facebook/dinov2-small", "ed25f3a31f01632728cabb09d1542f84ab7b0056"),
    "efficientnet_b0": HubModel(
        mobilenets.EFFICIENTNET_B0, "timm/efficientnet_b0.ra_in1k", "1b5383e5f79cc0f7fc067e372f8f26a5fa73f26a"
    ),
    "mobilenet_v2": HubModel(
        mobilenets.MOBILENET_V2, "timm/mobilenetv2_100.ra_in1k", "5afa12513b048c79b9147a5d210e9bdc50035481"
    ),
    "mobilenet_v3_small": HubModel(
        mobilenets.MOBILENET_V3_SMALL,
        "timm/mobilenetv3_small_100.lamb_in1k",
        "76b303ec28c466e9df37f4745dfb7aef20ab87ae",
    ),
    "mobilenet_v4_small": HubModel(
        mobilenets.MOBILENET_V4_SMALL,
        "timm/mobilenetv4_conv_small.e2400_r224_in1k",
        "331fb803779522b685cf942e15f914fb6741c1eb",
    ),
    "resnet18": HubModel(RESNET18, "timm/resnet18.a1_in1k", "491b427b45c94c7fb0e78b5474cc919aff584bbf"),
    "resnet50": HubModel(RESNET50, "timm/resnet50.a1_in1k", "767268603ca0cb0bfe326fa87277f19c419566ef"),
    "vgg16": HubModel(VGG16, "timm/vgg16.tv_in1k", "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f"),
    "vgg19": HubModel(VGG19, "timm/vgg19.tv_in1k"),
    "vit_base": HubModel(
        VIT_BASE,
        "google/vit-base-patch16-224",
        "3f49326eb077187dfe1c2a2bb15fbd74e6ab91e3",
        Preprocessing(mean=(0.5, 0.5, 0.5), deviation=(0.5, 0.5, 0.5)),
    ),
}


HUB_PREFIX = "hf://"
_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_REVISION = re.compile(r"\w[\w.-]*(/\w[\w.-]*)*")


def describe_backbone(model: Model) -> BackboneSpec:
    name = model.backbone or ""
    if name.startswith(APPLICATION_PREFIX):
        return look_up_application(name).spec
    if path := get_model_file(model):
        if model.weights != "pretrained" and not model.earlier_run:
            raise InputError(f"{path.name} has its own weights, found model.weights: {model.weights}. Remove that key.")
        return _describe_model_file(path).spec
    return (BACKBONES.get(name) or look_up_backbone(model)).spec


def is_imported(model: Model) -> bool:
    """Return whether the backbone is a `keras://` model or a .keras file."""
    return bool(model.backbone_file) or (model.backbone or "").startswith(APPLICATION_PREFIX)


def get_model_file(model: Model) -> Path | None:
    """Return the file that holds an imported backbone's layers: an earlier run's model, or else `model.backbone`."""
    return model.earlier_run / MODEL_FILE if model.earlier_run and is_imported(model) else model.backbone_file


def list_custom_layers(model: Model) -> dict[str, type]:
    """Return by name the classes outside Keras that `model.layers` or a .keras file uses."""
    if model.backbone_file and (path := get_model_file(model)):
        return {layer_class.__name__: layer_class for layer_class in _describe_model_file(path).custom_classes}
    return {name: LAYERS[name] for layer in model.layers or () for name in layer if name in LAYERS}


def _describe_model_file(path: Path) -> "ModelFile":
    import_keras()
    from kerasrecipes.models.backbones.model_file import describe_model_file

    return describe_model_file(path)


def get_hub_record(model: Model) -> HubRecord | None:
    """Return what a run stores about an `hf://` backbone, so that continuing it needs neither network nor cache."""
    if not (model.backbone or "").startswith(HUB_PREFIX):
        return None
    hub_model = look_up_backbone(model)
    return {"repository": hub_model.repository, "revision": hub_model.revision, "configs": hub_model.configs}


def look_up_backbone(model: Model) -> HubModel:
    name = model.backbone or ""
    snapshot = model.weights if isinstance(model.weights, Path) and (model.weights / CONFIG_FILE).is_file() else None
    if name.startswith(HUB_PREFIX):
        return _resolve_hub_model(name.removeprefix(HUB_PREFIX), snapshot, model.earlier_run)
    if name not in BUILT_IN:
        prefix = APPLICATION_PREFIX if name in APPLICATIONS else HUB_PREFIX if _REPOSITORY.fullmatch(name) else None
        hint = f' Did you mean "{prefix}{name}"?' if prefix else suggest_spelling(name, BUILT_IN | BACKBONES)
        raise InputError(
            f'there is no backbone "{name}".{hint}\n'
            f"The built-in ones are {', '.join(BUILT_IN)}; {HUB_PREFIX}owner/repo names one on Hugging Face, "
            f"{APPLICATION_PREFIX}NAME one of keras.applications, and a path that ends in .keras a saved model."
        )
    if snapshot is not None:
        _validate_snapshot(name, snapshot)
    return BUILT_IN[name]


def _resolve_hub_model(name: str, snapshot: Path | None, run: Path | None) -> HubModel:
    repository, has_revision, revision = name.partition("@")
    if not _REPOSITORY.fullmatch(repository) or (has_revision and not _REVISION.fullmatch(revision)):
        raise InputError(f'expected a name like {HUB_PREFIX}owner/repo[@revision], found "{HUB_PREFIX}{name}".')
    # Runs of format 1 have no `backbone` entry.
    if run and (entry := (result := read_result(run)).backbone) and entry["repository"] == repository:
        if revision not in ("", entry["revision"]) and HUB_PREFIX + name != result.recipe["model"].get("backbone"):
            raise InputError(
                f'expected the revision of the run in {run}, {entry["revision"]}, found "{revision}". '
                "Remove model.backbone to use the run's."
            )
        configs = entry["configs"]
        return read_hub_model(repository, entry["revision"], run / RESULT_FILE, lambda file: configs.get(file, {}))
    if snapshot is not None:
        return _read_snapshot(repository, snapshot)
    # The cache names a snapshot's directory after its commit, from which the other files must come too.
    directory = download_pinned(repository, CONFIG_FILE, revision or "main").parent
    commit = directory.name
    return read_hub_model(
        repository, commit, directory, lambda file: read_json(download_file(repository, file, commit))
    )


def _read_snapshot(repository: str, snapshot: Path) -> HubModel:
    return read_hub_model(repository, None, snapshot, lambda name: read_json(snapshot / name))


def _validate_snapshot(name: str, snapshot: Path) -> None:
    """Check the config, because tensors of the right shapes can belong to other padding, heads or normalization."""
    expected, local = BUILT_IN[name], _read_snapshot(name, snapshot)
    advice = f"To build what the directory describes, set model.backbone to {HUB_PREFIX}owner/repo, with its name."
    if local.architecture != expected.architecture:
        raise InputError(f"{snapshot / CONFIG_FILE}: expected {name}, found another architecture.\n{advice}")
    builtin, actual = expected.preprocessing, local.preprocessing
    pairs = zip(builtin.mean + builtin.deviation, actual.mean + actual.deviation, strict=True)
    if not all(math.isclose(*pair, abs_tol=1e-6) for pair in pairs):
        raise InputError(
            f"{snapshot}: {name} expects pixels normalised with mean {builtin.mean} and deviation {builtin.deviation}, "
            f"found {actual.mean} and {actual.deviation}.\n{advice}"
        )


@dataclass(frozen=True)
class RegisteredBackbone:
    build: Callable[[tuple[int, int, int]], "keras.Model"]
    image_size: int
    stages: Mapping[str, str]

    @property
    def spec(self) -> BackboneSpec:
        return BackboneSpec(tuple(self.stages), self.image_size, POOLINGS, published=False)


BACKBONES: dict[str, RegisteredBackbone] = {}
LAYERS: dict[str, type["keras.Layer"]] = {}


def register_backbone(
    name: str,
    build: Callable[[tuple[int, int, int]], "keras.Model"],
    *,
    image_size: int = 224,
    stages: Mapping[str, str] | None = None,
) -> None:
    """Let recipes in this process use `backbone: NAME`.

    `build` takes (height, width, 3) and returns a functional or sequential model, with its weights, from RGB pixels
    between 0 and 255 to a feature map or a vector. `stages` maps the names for `unfreeze` to each one's first layer.
    """
    if name in BUILT_IN or name.startswith(HUB_PREFIX) or is_imported(Model(backbone=name)):
        raise InputError(f'"{name}" already names a published backbone or a file. Choose another name.')
    first_layers = {stage.lower(): layer_name for stage, layer_name in (stages or {}).items()}
    BACKBONES[name] = RegisteredBackbone(build, image_size, first_layers)


def register_layer[Layer: "keras.Layer"](layer: type[Layer]) -> type[Layer]:
    """A class decorator that lets `model.layers` name the class, and lets this process load models that contain it."""
    keras = import_keras()
    if not (isinstance(layer, type) and issubclass(layer, keras.Layer)):
        raise InputError(f"Expected a subclass of keras.Layer, found {layer!r}.")
    if hasattr(keras.layers, layer.__name__):
        raise InputError(f"Keras already has a layer {layer.__name__}. Give the class another name.")
    LAYERS[layer.__name__] = keras.saving.register_keras_serializable()(layer)
    return layer

"""Build the backbone that a recipe's `model` section names, and load its weights."""

from pathlib import Path
from typing import Any

import keras
from keras import layers

from kerasrecipes.errors import InputError, suggest_spelling
from kerasrecipes.models import layer_names
from kerasrecipes.models.backbones.applications import load_application, look_up_application
from kerasrecipes.models.backbones.backbone import Backbone, GraphBuilder, Tensor
from kerasrecipes.models.backbones.catalog import (
    BACKBONES,
    RegisteredBackbone,
    get_model_file,
    is_imported,
    look_up_backbone,
)
from kerasrecipes.models.backbones.checkpoint import Checkpoint
from kerasrecipes.models.backbones.hub_config import HubModel, Preprocessing
from kerasrecipes.models.backbones.importer import call_without_noise, copy_graph, group_units, inline_models
from kerasrecipes.models.backbones.model_file import find_features, find_stage_starts, wrap_rebuild_errors
from kerasrecipes.models.backbones.transformers import Transformer
from kerasrecipes.models.backbones.weights import WEIGHTS_FILE, download_file, resolve_weights_file
from kerasrecipes.models.graph import copy_model, sort_nodes_topologically
from kerasrecipes.models.saved_model import load_model
from kerasrecipes.recipe.schema import KERAS_WEIGHTS_SUFFIXES, Model, Pooling

MAP_POOLINGS: dict[Pooling, Any] = {
    "average": layers.GlobalAveragePooling2D,
    "max": layers.GlobalMaxPooling2D,
    "flatten": layers.Flatten,
}
_TOKEN_POOLINGS = MAP_POOLINGS.copy()
_TOKEN_POOLINGS.update({"average": layers.GlobalAveragePooling1D, "max": layers.GlobalMaxPooling1D})


def build_backbone(model: Model, image_size: tuple[int, int]) -> Backbone:
    if registered := BACKBONES.get(model.backbone or ""):
        if model.weights != "pretrained" and not model.earlier_run:
            raise InputError("a registered backbone has the weights that its function gives it. Remove model.weights.")
        return _build_registered_backbone(registered, image_size)
    if is_imported(model):
        return _build_imported_backbone(model, image_size)
    hub_model = look_up_backbone(model)
    architecture = hub_model.architecture
    checkpoint = _open_checkpoint(model, hub_model)
    pixels = keras.Input((*image_size, 3), dtype="float32", name=layer_names.PIXELS)
    graph = GraphBuilder(checkpoint)
    features = architecture.build(graph, _normalize_pixels(pixels, hub_model.preprocessing))
    if checkpoint is not None:
        checkpoint.validate_all_read(architecture.unused_tensors)
    patch_size = architecture.patch_size if isinstance(architecture, Transformer) else 0
    return _create_backbone(pixels, features, graph.units, graph.stages, patch_size)


def _create_backbone(
    pixels: Tensor, features: Tensor, units: list[list[keras.Layer]], stages: dict[str, int], patch_size: int = 0
) -> Backbone:
    """`features` are a transformer's tokens if there is a `patch_size`, and otherwise a map or a vector."""
    if not patch_size and len(features.shape) == 2:
        return Backbone(pixels, {"average": features}, tuple(map(tuple, units)), stages, None, None)
    pooled: dict[Pooling, Tensor] = {}
    patches, grid, pooling_classes = features, features.shape[1:3], MAP_POOLINGS
    if patch_size:
        grid, pooling_classes = (pixels.shape[1] // patch_size, pixels.shape[2] // patch_size), _TOKEN_POOLINGS
        class_token = layers.Cropping1D((0, features.shape[1] - 1), name="class_token")(features)
        patches = layers.Cropping1D((1, 0), name="patch_tokens")(features)
        pooled["token"] = layers.Flatten(name=layer_names.POOLED_TOKEN)(class_token)
    pooled |= {name: pooling(name=f"pooled_{name}")(patches) for name, pooling in pooling_classes.items()}
    return Backbone(pixels, pooled, tuple(map(tuple, units)), stages, features, grid)


def _open_checkpoint(model: Model, hub_model: HubModel) -> Checkpoint | None:
    if model.weights == "random" or model.earlier_run:
        return None
    if isinstance(model.weights, Path):
        if model.weights.suffix in KERAS_WEIGHTS_SUFFIXES:
            raise InputError(
                f"{model.backbone} reads safetensors, found the Keras file {model.weights.name}.\n"
                "To build on the model in a .keras file, set model.backbone to the file and remove model.weights. "
                "For weights of keras.applications, set model.backbone to keras://NAME. "
                "To continue a run, set model.weights to its directory."
            )
        path = resolve_weights_file(model.weights)
        advice = (
            "Set model.weights to `pretrained` or `random`, or to a path: "
            f"a file like {WEIGHTS_FILE} of https://huggingface.co/{hub_model.repository}, its directory, "
            "or a finished run's directory. Pickled files (.bin, .pt, .pth) are never read."
        )
        if not path.is_file():
            raise InputError(f"expected weights for {model.backbone} at {path}, found no such file.\n{advice}")
    else:
        path = download_file(hub_model.repository, WEIGHTS_FILE, hub_model.revision)
        # The cache's entry is a link. Deleting only the link would restore the same bytes.
        advice = f"If the download is damaged, delete {path.resolve()} and run again, or set model.weights to a copy."
    return Checkpoint(path, str(model.backbone), advice)


def _normalize_pixels(pixels: Tensor, preprocessing: Preprocessing) -> Tensor:
    return layers.Rescaling(
        scale=[1 / (255 * deviation) for deviation in preprocessing.deviation],
        offset=[-mean / deviation for mean, deviation in zip(preprocessing.mean, preprocessing.deviation, strict=True)],
        name=layer_names.NORMALIZATION,
    )(pixels)


def _build_registered_backbone(registered: RegisteredBackbone, image_size: tuple[int, int]) -> Backbone:
    """Build a registered backbone as a flat graph with units and stages."""
    pixels = keras.Input((*image_size, 3), name=layer_names.PIXELS)
    model = registered.build((*image_size, 3))
    if not isinstance(model, keras.Model):
        raise InputError(f"expected the registered function to return a keras.Model, found {type(model).__name__}.")
    features = inline_models(call_without_noise, model, pixels)
    if not isinstance(features, keras.KerasTensor) or len(features.shape) not in (2, 4):
        raise InputError(f"expected the backbone to give one feature map or one vector, found {features}.")
    try:
        copy = copy_model(keras.Model(pixels, features))  # the function may return a model that the user still uses
    except (TypeError, ValueError) as error:  # two layers of one name, or a Lambda
        cause = str(error).split(". ")[0]
        raise InputError(f"the backbone can't be rebuilt from its layers' configs. Keras says: {cause}.") from error
    pixels, features = copy.input, copy.output
    nodes = sort_nodes_topologically(features)
    positions = {node.operation.name: position for position, node in reversed(list(enumerate(nodes)))}
    for layer_name in registered.stages.values():
        if layer_name not in positions:
            hint = suggest_spelling(layer_name, positions)
            raise InputError(f'the backbone has no layer "{layer_name}" to start a stage.{hint}')
    stage_starts = {stage: positions[layer_name] for stage, layer_name in registered.stages.items()}
    return _create_backbone(pixels, features, *group_units(nodes, stage_starts))


def _build_imported_backbone(model: Model, image_size: tuple[int, int]) -> Backbone:
    """Build a `keras://` model or a .keras file. A continued run takes the layers of that run's model."""
    name = str(model.backbone)
    inputs = pixels = keras.Input((*image_size, 3), name=layer_names.PIXELS)
    if path := get_model_file(model):
        source = load_model(path)
    else:
        source, scale, offset = load_application(name, model.weights, image_size)
        if offset.any():
            inputs = layers.Rescaling(scale.tolist(), offset.tolist(), name=layer_names.NORMALIZATION)(pixels)
    with wrap_rebuild_errors(pixels):
        features = copy_graph(find_features(source), inputs)
    if not all(features.shape[1:]):
        raise InputError(f"data.image_size {list(image_size)} gives features of shape {features.shape[1:]}. Raise it.")
    nodes = sort_nodes_topologically(features)
    if model.backbone_file:
        stage_starts = find_stage_starts(nodes)
    else:
        stage_starts = look_up_application(name).find_stage_starts([node.operation.name for node in nodes])
    return _create_backbone(pixels, features, *group_units(nodes, stage_starts))

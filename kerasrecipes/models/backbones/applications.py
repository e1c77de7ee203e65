"""The models of `keras.applications`, by their `keras://` names. Importing this module does not import Keras."""

import importlib
import re
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from kerasrecipes.backends.defaults import import_keras
from kerasrecipes.errors import InputError, suggest_spelling
from kerasrecipes.models.backbones.hub_config import POOLINGS, Preprocessing
from kerasrecipes.recipe.schema import KERAS_WEIGHTS_SUFFIXES, BackboneSpec

if TYPE_CHECKING:
    import keras
    import numpy as np

APPLICATION_PREFIX = "keras://"


@dataclass(frozen=True)
class Application:
    # For each stage, a pattern that matches the name of its first layer. The first stage starts at the input.
    stage_patterns: dict[str, str]
    image_size: int = 224
    min_size: int = 32
    batch_norm: bool = True
    starts_after_match: bool = False  # the patterns match the previous stage's last layer instead

    @property
    def spec(self) -> BackboneSpec:
        stages = tuple(self.stage_patterns)
        return BackboneSpec(stages, self.image_size, POOLINGS, self.min_size, batch_norm=self.batch_norm)

    def find_stage_starts(self, names: list[str]) -> dict[str, int]:
        """Return the index in `names`, the layers' names in topological order, at which each stage starts."""
        (first_stage, _), *patterns = self.stage_patterns.items()
        return {first_stage: 0} | {
            stage: self.starts_after_match + next(index for index, name in enumerate(names) if re.match(pattern, name))
            for stage, pattern in patterns
        }


def _number_stages(stage: str, pattern: str, count: int, *, has_stem: bool = False) -> dict[str, str]:
    patterns = {f"{stage}{number}": pattern.format(number) for number in range(1, count + 1)}
    return {"stem": ""} | patterns if has_stem else patterns


def _describe_efficientnet(block_count: int, image_size: int) -> Application:
    return Application(_number_stages("block", "block{}a_", block_count, has_stem=True), image_size)


def _describe_nasnet(cell_count: int, image_size: int) -> Application:
    patterns = {
        "stem": "",
        "stage1": "reduction_concat_stem_2$",
        "stage2": f"normal_concat_{cell_count - 1}$",
        "stage3": f"normal_concat_{2 * cell_count}$",
    }
    return Application(patterns, image_size, starts_after_match=True)


_CONVNEXT_STAGES = {"stem": "", "stage1": ".*_stage_0_"} | {
    f"stage{index + 2}": f".*_downsampling_layernorm_{index}" for index in range(3)
}
_INCEPTION_STAGES = {f"mixed{index}": f"mixed{index - 1}$" for index in range(11)}
_INCEPTION_RESNET_STAGES = {"stem": "", "block35": "mixed_5b$", "block17": "block35_10_ac$", "block8": "block17_20_ac$"}

APPLICATIONS = {
    **{
        f"ConvNeXt{size}": Application(_CONVNEXT_STAGES, batch_norm=False)
        for size in ("Tiny", "Small", "Base", "Large", "XLarge")
    },
    **{f"DenseNet{depth}": Application(_number_stages("conv", "conv{}_", 5)) for depth in (121, 169, 201)},
    **{
        f"EfficientNetB{index}": _describe_efficientnet(7, size)
        for index, size in enumerate((224, 240, 260, 300, 380, 456, 528, 600))
    },
    **{f"EfficientNetV2B{index}": _describe_efficientnet(6, size) for index, size in enumerate((224, 240, 260, 300))},
    "EfficientNetV2S": _describe_efficientnet(6, 384),
    "EfficientNetV2M": _describe_efficientnet(7, 480),
    "EfficientNetV2L": _describe_efficientnet(7, 480),
    "InceptionResNetV2": Application(_INCEPTION_RESNET_STAGES, 299, 75, starts_after_match=True),
    "InceptionV3": Application(_INCEPTION_STAGES, 299, 75, starts_after_match=True),
    "MobileNet": Application(_number_stages("block", "conv_dw_{}$", 13, has_stem=True)),
    "MobileNetV2": Application(_number_stages("block", "block_{}_", 16, has_stem=True)),
    "MobileNetV3Large": Application(_number_stages("block", "expanded_conv_{}_", 14, has_stem=True)),
    "MobileNetV3Small": Application(_number_stages("block", "expanded_conv_{}_", 10, has_stem=True)),
    "NASNetLarge": _describe_nasnet(6, 331),
    "NASNetMobile": _describe_nasnet(4, 224),
    **{
        f"ResNet{depth}{version}": Application(_number_stages("conv", "conv{}_", 5))
        for version in ("", "V2")
        for depth in (50, 101, 152)
    },
    **{f"VGG{depth}": Application(_number_stages("block", "block{}_", 5), batch_norm=False) for depth in (16, 19)},
    "Xception": Application(_number_stages("block", "block{}_", 14), 299, 71),
}


def look_up_application(backbone: str) -> Application:
    if (name := backbone.removeprefix(APPLICATION_PREFIX)) not in APPLICATIONS:
        raise InputError(
            f'keras.applications has no model "{name}".{suggest_spelling(name, APPLICATIONS)}\n'
            f"Its models are {', '.join(APPLICATIONS)}."
        )
    return APPLICATIONS[name]


def load_application(
    backbone: str, weights: str | Path, image_size: tuple[int, int]
) -> tuple["keras.Model", "np.ndarray", "np.ndarray"]:
    """Return the model without its classifier, and the scale and offset of each RGB channel that it expects.

    They are measured from its `preprocess_input`. A model that expects BGR gets its first kernel reversed instead.
    """
    import numpy as np

    keras = import_keras()
    build = getattr(keras.applications, backbone.removeprefix(APPLICATION_PREFIX))
    options = {"include_top": False, "input_shape": (*image_size, 3)}
    if weights == "pretrained":
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "`input_shape` is undefined")  # MobileNets, at other sizes than 224
                model = build(weights="imagenet", **options)
        except Exception as error:  # Keras raises a bare Exception for a failed download
            raise InputError(
                f"could not get the ImageNet weights of {backbone}: {str(error).splitlines()[0]}\n"
                "Fetch that file elsewhere and set model.weights to its path, or set model.weights to `random`."
            ) from error
    else:
        model = build(weights=None, **options)
    if isinstance(weights, Path):
        _load_weights(model, backbone, weights)
    black_and_primaries = 255 * np.eye(4, 3, k=-1)[None]
    offset, *responses = importlib.import_module(build.__module__).preprocess_input(black_and_primaries)[0]
    matrix = (np.array(responses) - offset) / 255
    if not matrix[0, 0]:
        kernel = next(layer.kernel for layer in model.layers if isinstance(layer, keras.layers.Conv2D))
        kernel.assign(np.flip(kernel.numpy(), axis=2).copy())
        matrix, offset = matrix[:, ::-1], offset[::-1]
    return model, matrix.diagonal(), offset


def _load_weights(model: "keras.Model", backbone: str, path: Path) -> None:
    import numpy as np

    if path.suffix not in KERAS_WEIGHTS_SUFFIXES or not path.is_file():
        raise InputError(f"expected a .keras, .weights.h5 or .h5 file or a finished run for {backbone}, found {path}.")
    try:
        model.load_weights(path)
    except Exception as error:  # a damaged file fails in zipfile, h5py or Keras
        raise InputError(
            f"{path} does not hold weights for {backbone}. Keras says: {str(error).splitlines()[0][:300]}\n"
            "To use the architecture that a .keras file holds, set model.backbone to the file and remove model.weights."
        ) from error
    # EfficientNet's published weights hold ImageNet's deviation as the variance. Keras corrects that with an
    # additional layer for weights="imagenet", but not for a path.
    for layer in model.layers:
        variance = getattr(layer, "adapt_variance", None)
        if variance is not None and np.allclose(variance.numpy(), Preprocessing().deviation):
            variance.assign(variance.numpy() ** 2)

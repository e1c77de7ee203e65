"""ResNet as torchvision and timm build it: a bottleneck strides in its 3x3 convolution."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Self

from pydantic import BaseModel, PositiveInt, model_validator

if TYPE_CHECKING:
    from kerasrecipes.models.backbones.backbone import GraphBuilder, Tensor


@dataclass(frozen=True)
class ResNet:
    depths: tuple[int, ...]
    bottleneck: bool

    stages = ("stem", "layer1", "layer2", "layer3", "layer4")
    min_size = 1
    batch_norm = True
    unused_tensors = ("fc.", "classifier.")

    def build(self, graph: GraphBuilder, images: Tensor) -> Tensor:
        graph.begin_stage("stem")
        features = graph.add_convolution(images, "conv1", 64, size=7, stride=2, norm="bn1", activation="relu")
        # PyTorch pads a max pool with minus infinity. After a ReLU, zeros give the same result.
        features = graph.add_max_pool(graph.pad(features, "stem_pool", 1), "stem_pool", size=3)
        for index, (stage, depth) in enumerate(zip(self.stages[1:], self.depths, strict=True)):
            graph.begin_stage(stage)
            for block in range(depth):
                stride = 2 if index > 0 and block == 0 else 1
                features = self._build_block(graph, features, f"{stage}.{block}", 64 * 2**index, stride)
        return features

    def _build_block(self, graph: GraphBuilder, shortcut: Tensor, name: str, width: int, stride: int) -> Tensor:
        if self.bottleneck:
            convolutions = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
        else:
            convolutions = [(width, 3, stride), (width, 3, 1)]
        features = shortcut
        for index, shape in enumerate(convolutions, start=1):
            activation = "relu" if index < len(convolutions) else None
            features = graph.add_convolution(
                features, f"{name}.conv{index}", *shape, norm=f"{name}.bn{index}", activation=activation
            )
        if stride > 1 or shortcut.shape[-1] != features.shape[-1]:
            shortcut = graph.add_convolution(
                shortcut, f"{name}.downsample.0", features.shape[-1], stride=stride, norm=f"{name}.downsample.1"
            )
        return graph.activate(graph.add_residual(shortcut, features, name), name, "relu")


class ResNetConfig(BaseModel):
    """The keys of transformers' config.json, with its defaults."""

    depths: tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt] = (3, 4, 6, 3)
    layer_type: Literal["basic", "bottleneck"] = "bottleneck"
    hidden_sizes: tuple[int, ...] = (256, 512, 1024, 2048)
    # Other values make variants that are not built here.
    embedding_size: Literal[64] = 64
    hidden_act: Literal["relu"] = "relu"
    num_channels: Literal[3] = 3
    downsample_in_first_stage: Literal[False] = False
    downsample_in_bottleneck: Literal[False] = False

    @model_validator(mode="after")
    def _validate_hidden_sizes(self) -> Self:
        expected = [64, 128, 256, 512] if self.layer_type == "basic" else [256, 512, 1024, 2048]
        if list(self.hidden_sizes) != expected:
            raise ValueError(f"expected hidden_sizes {expected}, found {list(self.hidden_sizes)}")
        return self

    def to_architecture(self) -> ResNet:
        return ResNet(self.depths, bottleneck=self.layer_type == "bottleneck")


RESNET18 = ResNet((2, 2, 2, 2), bottleneck=False)
RESNET34 = ResNet((3, 4, 6, 3), bottleneck=False)
RESNET50 = ResNet((3, 4, 6, 3), bottleneck=True)
RESNET101 = ResNet((3, 4, 23, 3), bottleneck=True)
RESNET152 = ResNet((3, 8, 36, 3), bottleneck=True)

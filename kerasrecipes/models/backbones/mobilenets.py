"""MobileNets and EfficientNet: networks of inverted residual blocks, with timm's names and padding."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kerasrecipes.models.backbones.backbone import GraphBuilder, Tensor


@dataclass(frozen=True)
class Block:
    expanded: int
    width: int
    size: int
    stride: int
    activation: str
    squeezed: int = 0  # channels inside squeeze-and-excitation; 0 for a block without it


def repeat_blocks(
    width: int, rows: list[tuple[int, int, int, int, int]], activation: str, squeeze: bool = False
) -> tuple[tuple[Block, ...], ...]:
    """Return the stages after a stem of `width` channels, from `rows` of expansion, width, size, stride and repeats."""
    stages = []
    for expansion, output_width, size, stride, repeats in rows:
        blocks = []
        for index in range(repeats):
            squeezed = width // 4 if squeeze else 0
            blocks.append(Block(width * expansion, output_width, size, 1 if index else stride, activation, squeezed))
            width = output_width
        stages.append(tuple(blocks))
    return tuple(stages)


@dataclass(frozen=True)
class InvertedResidualNetwork:
    stem_width: int
    blocks: tuple[tuple[Block, ...], ...]  # by stage
    final_width: int
    activation: str  # of the stem and the final convolution
    squeeze_activations: tuple[str, str] = ("silu", "sigmoid")
    final_names: tuple[str, str] = ("conv_head", "bn2")
    unused_tensors: tuple[str, ...] = ("classifier.",)

    min_size = 1
    batch_norm = True

    @property
    def stages(self) -> tuple[str, ...]:
        return ("stem", *(f"block{index}" for index in range(1, len(self.blocks) + 1)))

    def build(self, graph: GraphBuilder, images: Tensor) -> Tensor:
        graph.begin_stage("stem")
        features = graph.add_convolution(
            images, "conv_stem", self.stem_width, size=3, stride=2, norm="bn1", activation=self.activation
        )
        for stage, blocks in enumerate(self.blocks):
            graph.begin_stage(self.stages[stage + 1])
            for index, block in enumerate(blocks):
                features = self._build_block(graph, features, f"blocks.{stage}.{index}", block)
        convolution, norm = self.final_names
        return graph.add_convolution(features, convolution, self.final_width, norm=norm, activation=self.activation)

    def _build_block(self, graph: GraphBuilder, shortcut: Tensor, name: str, block: Block) -> Tensor:
        norms = (f"{name}.bn{index}" for index in (1, 2, 3))
        expands = block.expanded != shortcut.shape[-1]
        features = shortcut
        if expands:
            features = graph.add_convolution(
                features, f"{name}.conv_pw", block.expanded, norm=next(norms), activation=block.activation
            )
        features = graph.add_convolution(
            features, f"{name}.conv_dw", None, block.size, block.stride, norm=next(norms), activation=block.activation
        )
        if block.squeezed:
            features = graph.squeeze_and_excite(features, f"{name}.se", block.squeezed, *self.squeeze_activations)
        projection = f"{name}.conv_pwl" if expands else f"{name}.conv_pw"
        features = graph.add_convolution(features, projection, block.width, norm=next(norms))
        if block.stride == 1 and block.width == shortcut.shape[-1]:
            return graph.add_residual(shortcut, features, name)
        return features


@dataclass(frozen=True)
class UniversalBlock:
    """MobileNetV4's inverted residual, with a depthwise convolution before the expansion, after it, or both."""

    size_before: int  # 0 for none
    size_after: int
    expansion: int
    width: int
    stride: int = 1  # of the convolution after the expansion


@dataclass(frozen=True)
class MobileNetV4:
    """The variant without attention. As in V3, the final convolution belongs to the last stage."""

    plain_widths: tuple[tuple[int, int], ...]  # by stage: of a strided 3x3 convolution and the 1x1 that follows it
    blocks: tuple[tuple[UniversalBlock, ...], ...]  # of the stages after those

    stages = ("stem", "block1", "block2", "block3", "block4")
    min_size = 1
    batch_norm = True
    unused_tensors = ("conv_head.", "norm_head.", "classifier.")  # all come after the pooling

    def build(self, graph: GraphBuilder, images: Tensor) -> Tensor:
        def add_plain_convolution(features: Tensor, name: str, width: int, size: int = 1, stride: int = 1) -> Tensor:
            source, norm = f"{name}.conv", f"{name}.bn1"
            return graph.add_convolution(features, source, width, size, stride, norm=norm, activation="relu")

        graph.begin_stage("stem")
        features = graph.add_convolution(images, "conv_stem", 32, size=3, stride=2, norm="bn1", activation="relu")
        for stage, (strided_width, width) in enumerate(self.plain_widths):
            graph.begin_stage(self.stages[stage + 1])
            features = add_plain_convolution(features, f"blocks.{stage}.0", strided_width, size=3, stride=2)
            features = add_plain_convolution(features, f"blocks.{stage}.1", width)
        for stage, blocks in enumerate(self.blocks, start=len(self.plain_widths)):
            graph.begin_stage(self.stages[stage + 1])
            for index, block in enumerate(blocks):
                features = self._build_block(graph, features, f"blocks.{stage}.{index}", block)
        return add_plain_convolution(features, "blocks.4.0", 960)

    def _build_block(self, graph: GraphBuilder, shortcut: Tensor, name: str, block: UniversalBlock) -> Tensor:
        features = shortcut
        for part, width, size, stride, activation in (
            ("dw_start", None, block.size_before, 1, None),
            ("pw_exp", shortcut.shape[-1] * block.expansion, 1, 1, "relu"),
            ("dw_mid", None, block.size_after, block.stride, "relu"),
            ("pw_proj", block.width, 1, 1, None),
        ):
            if size:
                source = f"{name}.{part}"
                features = graph.add_convolution(
                    features, f"{source}.conv", width, size, stride, norm=f"{source}.bn", activation=activation
                )
        if block.stride == 1 and block.width == shortcut.shape[-1]:
            return graph.add_residual(shortcut, features, name)
        return features


_V2_ROWS = [
    (1, 16, 3, 1, 1),
    (6, 24, 3, 2, 2),
    (6, 32, 3, 2, 3),
    (6, 64, 3, 2, 4),
    (6, 96, 3, 1, 3),
    (6, 160, 3, 2, 3),
    (6, 320, 3, 1, 1),
]
MOBILENET_V2 = InvertedResidualNetwork(32, repeat_blocks(32, _V2_ROWS, "relu6"), 1280, "relu6")

_SWISH = "hard_silu"
MOBILENET_V3_SMALL = InvertedResidualNetwork(
    stem_width=16,
    blocks=(
        (Block(16, 16, 3, 2, "relu", 8),),
        (Block(72, 24, 3, 2, "relu"), Block(88, 24, 3, 1, "relu")),
        (Block(96, 40, 5, 2, _SWISH, 24), Block(240, 40, 5, 1, _SWISH, 64), Block(240, 40, 5, 1, _SWISH, 64)),
        (Block(120, 48, 5, 1, _SWISH, 32), Block(144, 48, 5, 1, _SWISH, 40)),
        (Block(288, 96, 5, 2, _SWISH, 72), Block(576, 96, 5, 1, _SWISH, 144), Block(576, 96, 5, 1, _SWISH, 144)),
    ),
    final_width=576,
    activation=_SWISH,
    squeeze_activations=("relu", "hard_sigmoid"),
    final_names=("blocks.5.0.conv", "blocks.5.0.bn1"),
    unused_tensors=("conv_head.", "classifier."),  # in V3, conv_head comes after the pooling
)

MOBILENET_V4_SMALL = MobileNetV4(
    plain_widths=((32, 32), (96, 64)),
    blocks=(
        (UniversalBlock(5, 5, 3, 96, stride=2), *[UniversalBlock(0, 3, 2, 96)] * 4, UniversalBlock(3, 0, 4, 96)),
        (
            UniversalBlock(3, 3, 6, 128, stride=2),
            UniversalBlock(5, 5, 4, 128),
            UniversalBlock(0, 5, 4, 128),
            UniversalBlock(0, 5, 3, 128),
            *[UniversalBlock(0, 3, 4, 128)] * 2,
        ),
    ),
)

_B0_ROWS = [
    (1, 16, 3, 1, 1),
    (6, 24, 3, 2, 2),
    (6, 40, 5, 2, 2),
    (6, 80, 3, 2, 3),
    (6, 112, 5, 1, 3),
    (6, 192, 5, 2, 4),
    (6, 320, 3, 1, 1),
]
# With PyTorch's symmetric padding, which timm's `tf_` variants do not use.
EFFICIENTNET_B0 = InvertedResidualNetwork(32, repeat_blocks(32, _B0_ROWS, "silu", squeeze=True), 1280, "silu")

"""ConvNeXt as timm stores it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kerasrecipes.models.backbones.backbone import GraphBuilder, Tensor

EPSILON = 1e-6


@dataclass(frozen=True)
class ConvNeXt:
    depths: tuple[int, ...]
    width: int  # of the first stage; each later one doubles it

    stages = ("stem", "stage1", "stage2", "stage3", "stage4")
    min_size = 32  # the stem and three downsamplings drop what does not fill a patch
    batch_norm = False
    unused_tensors = ("head.",)  # its norm comes after the pooling

    def build(self, graph: GraphBuilder, images: Tensor) -> Tensor:
        graph.begin_stage("stem")
        graph.begin_unit()
        features = graph.project_patches(images, "stem.0", self.width, 4, "stem_conv")
        features = graph.add_layer_norm(features, "stem.1", EPSILON, "stem_norm")
        for index, (stage, depth) in enumerate(zip(self.stages[1:], self.depths, strict=True)):
            graph.begin_stage(stage)
            if index:
                graph.begin_unit()
                source, name = f"stages.{index}.downsample", f"{stage}_downsample"
                features = graph.add_layer_norm(features, f"{source}.0", EPSILON, f"{name}_norm")
                features = graph.project_patches(features, f"{source}.1", 2 * features.shape[-1], 2, name)
            for block in range(depth):
                features = self._build_block(
                    graph, features, f"stages.{index}.blocks.{block}", f"{stage}_block{block + 1}"
                )
        return features

    def _build_block(self, graph: GraphBuilder, shortcut: Tensor, source: str, name: str) -> Tensor:
        """Add one unit, which starts at the depthwise convolution."""
        width = shortcut.shape[-1]
        features = graph.add_convolution(shortcut, f"{source}.conv_dw", None, size=7, name=f"{name}_depthwise")
        features = graph.add_layer_norm(features, f"{source}.norm", EPSILON, f"{name}_norm")
        features = graph.add_dense(features, [f"{source}.mlp.fc1"], 4 * width, f"{name}_mlp_hidden")
        features = graph.add_gelu(features, f"{name}_gelu")
        features = graph.add_dense(features, [f"{source}.mlp.fc2"], width, f"{name}_mlp_output")
        return graph.add_residual(shortcut, graph.add_layer_scale(features, f"{source}.gamma", f"{name}_scale"), name)


CONVNEXT_TINY = ConvNeXt((3, 3, 9, 3), 96)

"""VGG without batch normalization, up to its last pooling layer."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kerasrecipes.models.backbones.backbone import GraphBuilder, Tensor


@dataclass(frozen=True)
class VGG:
    depths: tuple[int, ...]

    stages = ("block1", "block2", "block3", "block4", "block5")
    min_size = 32  # five poolings halve the image without padding
    batch_norm = False
    unused_tensors = ("pre_logits.", "head.", "classifier.")

    def build(self, graph: GraphBuilder, images: Tensor) -> Tensor:
        features = images
        source_index = 0  # the checkpoint numbers ReLUs and poolings along with the convolutions
        for stage, depth, width in zip(self.stages, self.depths, (64, 128, 256, 512, 512), strict=True):
            graph.begin_stage(stage)
            for index in range(1, depth + 1):
                features = graph.add_convolution(
                    features, f"features.{source_index}", width, size=3, activation="relu", name=f"{stage}_conv{index}"
                )
                source_index += 2
            features = graph.add_max_pool(features, f"{stage}_pool", size=2)
            source_index += 1
        return features


VGG11 = VGG((1, 1, 2, 2, 2))
VGG13 = VGG((2, 2, 2, 2, 2))
VGG16 = VGG((2, 2, 3, 3, 3))
VGG19 = VGG((2, 2, 4, 4, 4))

"""A backbone that is built like the published ones, with 0.15 million seeded weights and no download."""

import math
import zlib

import numpy as np

from kerasrecipes.models.backbones import builder, catalog
from kerasrecipes.models.backbones.hub_config import HubModel
from kerasrecipes.models.backbones.resnet import ResNet

NAME = "small_resnet"


class SmallResNet(ResNet):
    """Nine convolutions, five of them in layer4."""

    stages = ("stem", "layer3", "layer4")

    def build(self, graph, images):
        graph.begin_stage("stem")
        features = graph.add_convolution(images, "conv1", 16, size=7, stride=4, norm="bn1", activation="relu")
        graph.begin_stage("layer3")
        features = self._build_block(graph, features, "layer3.0", 32, stride=2)
        graph.begin_stage("layer4")
        features = self._build_block(graph, features, "layer4.0", 64, stride=2)
        return self._build_block(graph, features, "layer4.1", 64, stride=1)


class SeededCheckpoint:
    def read(self, name, *shape):
        random = np.random.default_rng(zlib.crc32(name.encode()))
        if len(shape) > 1:
            return random.normal(0, math.prod(shape[1:]) ** -0.5, shape).astype("float32")
        return random.uniform(-0.2, 0.2, shape).astype("float32") + name.endswith(("weight", "running_var"))

    def validate_all_read(self, unused_prefixes):
        pass


def install(monkeypatch):
    small_model, open_checkpoint = HubModel(SmallResNet((), False), "tests/small"), builder._open_checkpoint

    def open_seeded_checkpoint(model, hub_model):
        is_seeded = hub_model is small_model and model.weights == "pretrained"
        return SeededCheckpoint() if is_seeded else open_checkpoint(model, hub_model)

    monkeypatch.setitem(catalog.BUILT_IN, NAME, small_model)
    monkeypatch.setattr(builder, "_open_checkpoint", open_seeded_checkpoint)

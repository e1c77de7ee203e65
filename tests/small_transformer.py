"""A backbone with DINOv2's layers: four blocks of width 16 with seeded weights, and no download."""

from small_resnet import SeededCheckpoint

from kerasrecipes.models.backbones import builder, catalog
from kerasrecipes.models.backbones.hub_config import HubModel
from kerasrecipes.models.backbones.transformers import Dinov2Config

NAME = "small_transformer"


def install(monkeypatch):
    config = Dinov2Config(hidden_size=16, num_hidden_layers=4, num_attention_heads=2, image_size=16, patch_size=4)
    monkeypatch.setitem(catalog.BUILT_IN, NAME, HubModel(config.to_architecture(), "tests/small"))
    monkeypatch.setattr(builder, "_open_checkpoint", lambda model, hub_model: SeededCheckpoint())


def create_recipe(photos, **phase):
    return {
        "data": {"folder": photos, "image_size": 16},
        "model": {"backbone": NAME, "head": {"pooling": "attention", "blocks": [2, 4]}},
        "training": {"head_phase": False, "batch_size": 12},
        "phases": {"tune": {"unfreeze": "block4", "epochs": 2, "learning_rate": 0.01, "keep": "last"} | phase},
    }

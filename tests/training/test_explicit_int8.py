"""An explicit `precision: int8` is applied or rejected, never replaced by float32."""

import keras

from kerasrecipes import load_recipe, register_backbone
from kerasrecipes.models.builder import build_network
from kerasrecipes.planner import make_plan


def plan_cheap_backbone():
    """Plan a run whose frozen convolution is cheaper to compute than to read from the cache."""
    layers = [keras.layers.Conv2D(8, 1), keras.layers.Conv2D(8, 1, name="last")]
    register_backbone("cheap", lambda _: keras.Sequential(layers), image_size=8, stages={"top": "last"})
    overrides = {"training.precision": "int8", "phases.train.unfreeze": "top", "phases.train.learning_rate": 0.01}
    recipe = load_recipe({"data": {"folder": "photos"}, "model": {"backbone": "cheap"}}, overrides)
    return make_plan(recipe, build_network(recipe, "ab"), {"train": 20, "validation": 5, "test": 5})


def test_int8_applies_to_frozen_layers_that_would_not_be_cached_otherwise():
    assert plan_cheap_backbone().phases[0].precision.frozen == "int8"

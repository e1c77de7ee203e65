import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kerasrecipes import InputError, load_recipe
from kerasrecipes.models.builder import build_network
from kerasrecipes.models.graph import Fingerprints, sort_nodes_topologically
from kerasrecipes.planner import find_cuts, make_plan
from kerasrecipes.recipe.resolver import resolve_for_counts

COUNTS = {"train": 100, "validation": 10, "test": 10}
RESNET = {
    "data": {"folder": "a", "image_size": 64},
    "model": {"backbone": "resnet18", "weights": "random", "head": {"pooling": "average"}},
}


@pytest.fixture(scope="module")
def network():
    return build_network(load_recipe(RESNET), "abc")


def plan_phase(network, overrides=None, **phase):
    recipe = load_recipe(RESNET | {"phases": {"only": phase}}, {"model.weights": "pretrained", **(overrides or {})})
    return make_plan(resolve_for_counts(recipe, COUNTS), network, COUNTS)


@settings(max_examples=25)
@given(st.lists(st.integers(0, 3), min_size=1, max_size=6))
def test_cuts_are_exactly_the_tensors_that_no_skip_crosses(blocks):
    """Each depth is a block: a plain layer for 0, otherwise that many layers with a skip around them."""
    pixels = tensor = keras.Input((2,))
    expected = [pixels]
    for depth in blocks:
        skip = tensor
        for _ in range(max(depth, 1)):
            tensor = keras.layers.ReLU()(tensor)
        tensor = keras.layers.Add()([skip, tensor]) if depth else tensor
        expected.append(tensor)
    cuts = find_cuts(sort_nodes_topologically(keras.layers.ReLU()(tensor)))
    assert [id(cut.tensor) for cut in cuts] == [id(tensor) for tensor in expected]


@given(st.integers(0, 100))
def test_any_percentage_trains_the_last_layers_rounded_up_and_cuts_before_them(network, percent):
    phase = plan_phase(network, unfreeze=f"{percent}%").phases[-1]
    convolutions = [layer for layer in phase.layers if isinstance(layer, keras.layers.Conv2D)]
    assert len(convolutions) == -(-20 * percent // 100)
    assert not any(isinstance(layer, keras.layers.BatchNormalization) for layer in phase.layers)
    frozen = {id(step.operation) for step in sort_nodes_topologically(phase.cut.tensor)}
    assert frozen.isdisjoint(map(id, phase.layers))


def test_a_head_phase_caches_pooled_features(network):
    plan = plan_phase(network)
    assert plan.phases[0].training_cut.row_type.shape == (512,)
    assert plan.phases[0].trainable_parameters == 512 * 3 + 3
    assert plan.cache_bytes == 120 * 512 * 4


@pytest.mark.parametrize("backbone", ["dinov2_small", "vgg16", "mobilenet_v3_small"])
def test_the_plan_has_a_cut_for_every_pooling_except_flatten(backbone):
    overrides = {"model.backbone": backbone, "data.image_size": 56}
    network = build_network(load_recipe(RESNET, overrides), "abc")
    assert len(plan_phase(network, overrides).poolings) == len(network.backbone.pooled) - 1


def test_a_stage_trains_itself_and_all_after_it(network):
    phase = plan_phase(network, unfreeze="layer4", train_batch_norm=True).phases[-1]
    assert phase.trainable_parameters == 8_393_728 + 512 * 3 + 3  # torchvision's count for layer4
    assert phase.cut.row_type.shape == (4, 4, 256)


def test_fresh_augmentation_starts_from_pixels_but_validation_and_views_do_not(network):
    (fresh,) = plan_phase(network, {"augment.flip": "both"}).phases
    assert fresh.training_cut.is_pixels and not fresh.cut.is_pixels
    (with_views,) = plan_phase(network, {"augment.flip": "both", "augment.views": 4}, epochs=3).phases
    assert not with_views.training_cut.is_pixels and with_views.views == (0, 1, 2)


def test_features_that_a_phase_changes_are_stored_again(network):
    def compute_cache_bytes(**phases):
        recipe = load_recipe(RESNET | {"phases": phases}, {"model.weights": "pretrained"})
        return make_plan(resolve_for_counts(recipe, COUNTS), network, COUNTS).cache_bytes

    top, pooled = {"unfreeze": "layer4"}, 120 * 512 * 4
    assert compute_cache_bytes(head={}, again={}) == pooled
    assert compute_cache_bytes(head={}, top=top, again={}) == compute_cache_bytes(head={}, top=top) + pooled


def test_a_fingerprint_depends_only_on_upstream_weights(network):
    phase = plan_phase(network, unfreeze="layer4").phases[-1]
    original = Fingerprints().get_cache_key(phase.cut.tensor)
    trainable_weight, frozen_weight = phase.weights[0], network.backbone.units[0][0].weights[0]
    trainable_weight.assign(np.zeros(trainable_weight.shape))
    assert Fingerprints().get_cache_key(phase.cut.tensor) == original
    frozen_weight.assign(np.zeros(frozen_weight.shape))
    assert Fingerprints().get_cache_key(phase.cut.tensor) != original


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ({"Dense": {"units": 2, "activation": "softmax"}}, "added from the data"),
        ({"Dense": {"units": 1, "activation": "sigmoid"}}, "added from the data"),
        ({"Rescaling": {"scale": "1./255"}}, "already get pixels from 0 to 1"),
        ("Normalization", "has no effect without `mean`"),
        ("Conv2d", 'Did you mean "Conv2D"'),
        ({"Conv2D": {"filters": 2}}, "kernel_size"),
        ({"Conv2D": {"filters": 2, "kernel_size": 99}}, "Keras says"),
        ({"Lambda": {"function": "x"}}, "not a Keras layer that a recipe can use"),
        (
            {"Dense": {"units": 2, "activation": {"module": "os", "class_name": "function", "config": "getpid"}}},
            "module",
        ),
    ],
)
def test_an_invalid_layer_error_names_its_key(layer, message):
    with pytest.raises(InputError, match=r"model\.layers\.1") as exception_info:
        build_network(load_recipe({"data": {"folder": "a"}, "model": {"layers": ["ReLU", layer]}}), "ab")
    assert message in str(exception_info.value)

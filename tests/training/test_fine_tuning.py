import json
from pathlib import Path

import keras
import numpy as np
import pytest
from run_helpers import Interrupt, assert_same_weights, get_weights, read_history

import kerasrecipes
from kerasrecipes.recipe.schema import Phase
from kerasrecipes.recipe.serialization import serialize_recipe
from kerasrecipes.training.batch_augmentation import BatchAugmenter, create_rand_augment_operations

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def test_each_stage_steps_at_its_own_rate(resnet):
    """Adam's first step moves every weight that has a gradient by the learning rate."""
    phase = {
        "unfreeze": "layer3",
        "learning_rate": 0.01,
        "backbone_learning_rate": 1e-3,
        "layer_decay": 0.5,
        "epochs": 1,
        "schedule": "constant",
    }
    recipe = resnet | {
        "training": {},
        "phases": {"top": phase},
        "model": resnet["model"] | {"head": {"units": [4]}},
    }
    before = get_weights(kerasrecipes.build(recipe))
    after = get_weights(kerasrecipes.run(recipe, {"data.split.validation": 0}))
    step_sizes = {name: np.abs(after[f"{name}/kernel"] - before[f"{name}/kernel"]).max() for name in (
        "head_dense_1", "layer4_1_conv2", "layer3_0_conv1", "conv1")}  # fmt: skip
    assert list(step_sizes.values()) == pytest.approx([0.01, 1e-3, 5e-4, 0], rel=0.02)


def test_learning_rate_warms_up_and_then_follows_the_schedule(scratch):
    training = {"epochs": 6, "warmup": 0.5, "schedule": "linear", "learning_rate": 0.012}
    rates = [float(row["learning_rate"]) for row in read_history(kerasrecipes.run(scratch | {"training": training}))]
    assert rates == pytest.approx([0.003, 0.006, 0.009, 0.012, 0.008, 0.004], rel=1e-4)


def test_label_smoothing_caps_the_confidence_that_training_reaches(scratch, photos):
    recipe = scratch | {
        "model": {"layers": ["GlobalAveragePooling2D"]},
        "training": {"epochs": 150, "learning_rate": 0.3},
    }
    run = kerasrecipes.run(recipe, {"training.label_smoothing": 0.3, "data.split.validation": 0})
    assert np.mean([prediction.confidence for prediction in run.predict(photos)]) == pytest.approx(
        1 - 0.3 + 0.3 / 3, abs=0.02
    )


def test_weight_averaging_keeps_the_moving_average(scratch):
    class KernelRecorder(keras.callbacks.Callback):
        kernels = []

        def on_epoch_end(self, epoch, logs):
            self.kernels.append(self.model.get_layer("logits").kernel.numpy())

    overrides = {"training.batch_size": 99, "training.weight_averaging": 0.75, "data.split.validation": 0}
    run = kerasrecipes.run(scratch, overrides, callbacks=[KernelRecorder()])
    first, second, third = KernelRecorder.kernels
    np.testing.assert_allclose(
        get_weights(run)["logits/kernel"], 0.75 * (0.75 * first + 0.25 * second) + 0.25 * third, atol=1e-6
    )


@pytest.mark.parametrize("setting", [{"mixup": 1}, {"cutmix": 1}])
def test_mixed_targets_match_the_pixel_proportions(setting):
    is_white = np.arange(16) % 2
    pixels = np.ones((16, 64, 64, 3), np.uint8) * is_white[:, None, None, None].astype(np.uint8) * 255
    mixed, targets = BatchAugmenter(Phase(**setting))(pixels, np.eye(2, dtype=np.float32)[is_white], [0])
    assert ((targets > 0.05) & (targets < 0.95)).any()
    np.testing.assert_allclose(mixed.mean(axis=(1, 2, 3)) / 255, targets[:, 1], atol=0.04)


def test_rand_augment_changes_less_the_lower_its_strength():
    ramp = np.linspace(0, 250, 24, dtype=np.float32)
    pixels = np.stack(np.broadcast_arrays(ramp[:, None], ramp[None], ramp[::-1, None]), axis=-1)[None].repeat(8, axis=0)
    keras.utils.set_random_seed(0)
    weak, strong = (
        [
            float(np.abs(operation(pixels, training=True) - pixels).mean())
            for operation in create_rand_augment_operations(strength)[:-2]
        ]
        for strength in (0.01, 0.9)
    )
    assert max(weak) < 2 and all(low < high for low, high in zip(weak, strong, strict=True))


@pytest.mark.slow
def test_run_with_every_key_resumes_to_the_same_weights(resnet):
    phase = {"unfreeze": "5%", "epochs": 3, "learning_rate": 1e-3, "backbone_learning_rate": 1e-4, "warmup": 0.4}
    phase |= {"mixup": 0.4, "cutmix": 1, "rand_augment": 0.2, "label_smoothing": 0.1, "weight_averaging": 0.5}
    recipe = resnet | {"training": {"batch_size": 12, "class_weights": "balanced"}, "phases": {"top": phase}}
    recipe["data"]["split"] = {"validation": 0}
    uninterrupted = kerasrecipes.run(recipe, out="uninterrupted")
    assert uninterrupted.result.phases[0].cut is None
    with pytest.raises(KeyboardInterrupt):
        kerasrecipes.run(recipe, out="resumed", callbacks=[Interrupt(1)])
    assert_same_weights(uninterrupted, kerasrecipes.run(recipe, out="resumed"))
    assert kerasrecipes.load_recipe("uninterrupted/recipe.yaml").phases == kerasrecipes.load_recipe(recipe).phases


def test_backbone_rate_in_a_frozen_phase_is_rejected(resnet):
    with pytest.raises(kerasrecipes.InputError, match=r"phases\.head\.layer_decay: has no effect"):
        kerasrecipes.load_recipe(resnet | {"phases": {"head": {"layer_decay": 0.5}}})


@pytest.mark.parametrize("setting", [{"train_batch_norm": True}, {"layer_decay": 0.5}])
def test_unused_backbone_setting_is_rejected_unless_inherited_and_is_not_saved(setting):
    recipe = {
        "data": {"folder": "a"},
        "model": {"backbone": "vgg16"},
        "phases": {"top": {"unfreeze": "block5", **setting}},
    }
    with pytest.raises(kerasrecipes.InputError, match="has no effect"):
        kerasrecipes.load_recipe(recipe)
    Path("base.yaml").write_text(json.dumps(recipe))
    child_recipe = kerasrecipes.load_recipe({"extends": "base.yaml"})
    assert kerasrecipes.load_recipe(serialize_recipe(child_recipe)).phases == child_recipe.phases

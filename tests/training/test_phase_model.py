import zipfile

import keras
import numpy as np
import pytest
import small_transformer
from run_helpers import Interrupt, assert_same_weights, get_weights

import kerasrecipes
from kerasrecipes.models.lora import create_lora_layer, merge_lora_weights
from kerasrecipes.models.residuals import compute_drop_rates
from kerasrecipes.training.phase_model import build_phase_model

pytestmark = pytest.mark.usefixtures("in_tmp_path")


@pytest.mark.slow
def test_lora_run_resumes_and_saves_a_plain_model_with_low_rank_updates(photos, monkeypatch):
    small_transformer.install(monkeypatch)
    recipe = small_transformer.create_recipe(photos, lora_rank=2, drop_path=0.3, weight_averaging=0.5)
    built = kerasrecipes.build(recipe)
    run = kerasrecipes.run(recipe, out="uninterrupted")
    before, after = get_weights(built), get_weights(run)
    assert before.keys() == after.keys()
    update = after["block4_mlp_hidden/kernel"] - before["block4_mlp_hidden/kernel"]
    assert np.linalg.matrix_rank(update, tol=1e-5) == 2
    np.testing.assert_array_equal(after["block3_mlp_hidden/kernel"], before["block3_mlp_hidden/kernel"])
    config = zipfile.ZipFile(run.folder / "model.keras").read("config.json").decode()
    assert "lora_rank" not in config
    assert "drop_path" not in config

    class ParameterCounter(keras.callbacks.Callback):
        def on_train_begin(self, logs):
            self.count = sum(np.prod(weight.shape) for weight in self.model.trainable_weights)

    with pytest.raises(KeyboardInterrupt):
        kerasrecipes.run(recipe, out="resumed", callbacks=[counter := ParameterCounter(), Interrupt(1)])
    assert run.result.phases[0].trainable_parameters == counter.count
    assert_same_weights(run, kerasrecipes.run(recipe, out="resumed"))


@pytest.mark.parametrize(
    "create_layer", [lambda: keras.layers.Dense(5, "relu"), lambda: keras.layers.Conv2D(5, 3, use_bias=False)]
)
def test_merged_layer_computes_the_output_of_its_lora_copy(create_layer):
    rng, inputs, layer = np.random.default_rng(0), keras.Input((4, 4, 3)), create_layer()
    layer(inputs)
    copy = create_lora_layer(layer, 2, seed=0)
    for weight in copy.trainable_weights:
        weight.assign(rng.normal(size=weight.shape))
    merge_lora_weights(keras.Model(inputs, copy(inputs)), [layer])
    values = rng.normal(size=(2, 4, 4, 3)).astype("float32")
    np.testing.assert_allclose(*(keras.ops.convert_to_numpy(each(values)) for each in (layer, copy)), atol=1e-4)


def test_drop_rate_rises_with_depth_and_skips_frozen_branches_and_projection_shortcuts(resnet):
    built = kerasrecipes.build(resnet | {"phases": {"tune": {"unfreeze": "layer4"}}})
    rates = compute_drop_rates(built.network.logits, built.plan.phases[-1].layers, 0.3)
    expected = [built.model.get_layer(f"layer4_{block}_conv2_norm").output.name for block in (0, 1)]
    assert [branch.name for branch, _ in rates] == expected
    assert [rate for _, rate in rates] == pytest.approx([0.2, 0.3])


def test_drop_path_drops_a_whole_branch_per_image_in_training_only(resnet):
    built = kerasrecipes.build(resnet | {"phases": {"tune": {"unfreeze": "5%", "drop_path": 0.25}}})
    model = build_phase_model(built.network, built.plan.phases[-1], seed=0)
    dropout = model.get_layer("layer4_1_conv2_norm_drop_path")
    probe = keras.Model(model.inputs[0], [dropout.input, dropout.output])
    inputs = np.random.default_rng(0).random((400, *model.inputs[0].shape[1:]), "float32")
    for layer in probe.layers:
        layer.trainable = False
    branch, dropped = map(keras.ops.convert_to_numpy, probe(inputs, training=True))
    is_kept = dropped.any(axis=(1, 2, 3), keepdims=True)
    assert is_kept.mean() == pytest.approx(0.75, abs=0.1)
    np.testing.assert_allclose(dropped, branch * is_kept / 0.75, rtol=1e-5)
    np.testing.assert_array_equal(*map(keras.ops.convert_to_numpy, probe(inputs)))


def test_head_dropout_stays_active_in_a_rebuilt_model(resnet):
    recipe = resnet | {"phases": {"tune": {"unfreeze": "5%", "lora_rank": 1}}}
    built = kerasrecipes.build(recipe, {"model.head.dropout": 0.5, "model.head.units": [8]})
    model = build_phase_model(built.network, built.plan.phases[-1], seed=0)
    inputs = np.random.default_rng(0).random((1, *model.inputs[0].shape[1:]), "float32").repeat(8, axis=0)
    assert np.ptp(keras.ops.convert_to_numpy(model(inputs, training=True)), axis=0).max() > 1e-3


@pytest.mark.parametrize("key", ["lora_rank: 4", "drop_path: 0.1"])
def test_key_in_a_frozen_phase_is_rejected(key, tmp_path):
    (tmp_path / "recipe.yaml").write_text(f"data: {{folder: a}}\nphases:\n  head: {{{key}}}\n")
    with pytest.raises(kerasrecipes.InputError, match=r"recipe.yaml:3: phases\.head\.\w+: has no effect"):
        kerasrecipes.load_recipe("recipe.yaml")


def test_drop_path_without_residual_branches_is_rejected(photos):
    kerasrecipes.register_backbone(
        "plain", lambda shape: keras.Sequential([keras.Input(shape), keras.layers.Conv2D(4, 3)]), image_size=8
    )
    recipe = {"data": {"folder": photos}, "model": {"backbone": "plain"}}
    with pytest.raises(kerasrecipes.InputError, match=r"drop_path: has no effect: .* no residual branch"):
        kerasrecipes.build(recipe | {"phases": {"tune": {"unfreeze": "all", "drop_path": 0.1}}})


def test_schedule_spans_the_phase_under_gradient_accumulation(scratch):
    optimizer = {"name": "sgd", "gradient_accumulation_steps": 2}
    training = {"epochs": 4, "batch_size": 99, "warmup": 0, "schedule": "linear", "learning_rate": 0.4}
    built = kerasrecipes.build(scratch | {"training": training | {"optimizer": optimizer}})
    model = built.compile(built.plan.phases[0].name)
    for _ in range(2):
        model.optimizer.apply([keras.ops.zeros(weight.shape) for weight in model.trainable_weights])
    assert float(model.optimizer.learning_rate) == pytest.approx(0.2)

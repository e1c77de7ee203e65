import itertools

import keras
import numpy as np
import pytest

import kerasrecipes
from kerasrecipes.recipe.schema import Phase
from kerasrecipes.system.csv_io import write_csv
from kerasrecipes.training.optimizers import create_schedule

pytestmark = pytest.mark.usefixtures("in_tmp_path")


@pytest.mark.parametrize(
    ("kind", "expected_fractions"),
    [
        ("cosine", [1 / 3, 2 / 3, 1, 0.75, 0.25, 0]),
        ("linear", [1 / 3, 2 / 3, 1, 2 / 3, 1 / 3, 0]),
        ("constant", [1 / 3, 2 / 3, 1, 1, 1, 1]),
    ],
)
def test_a_schedule_with_warmup_is_restored_from_its_config(kind, expected_fractions):
    config = keras.saving.serialize_keras_object(create_schedule(Phase(schedule=kind, warmup=0.4, epochs=5), 1, 0.1))
    restored = keras.saving.deserialize_keras_object(config)
    assert [float(restored(step)) / 0.1 for step in range(6)] == pytest.approx(expected_fractions, abs=1e-6)


@pytest.mark.filterwarnings("error:Skipping variable loading")
@pytest.mark.parametrize("phase", [{}, {"unfreeze": "all", "layer_decay": 0.5, "learning_rate": 1e-3, "warmup": 0.5}])
def test_a_built_model_is_saved_and_loaded_with_its_optimizer(resnet, phase):
    built = kerasrecipes.build(resnet | {"phases": {"only": phase}})
    model = built.compile("only")
    model.save("built.keras")
    assert "kerasrecipes" not in str(keras.saving.serialize_keras_object(model.optimizer))
    assert len(keras.saving.load_model("built.keras").optimizer.variables) == len(model.optimizer.variables)


def test_model_checkpoint_saves_under_the_default_schedule(resnet):
    kerasrecipes.run(resnet, callbacks=[keras.callbacks.ModelCheckpoint("epoch_{epoch}.keras")])
    assert int(keras.saving.load_model("epoch_2.keras").optimizer.iterations) == 2


@pytest.mark.parametrize("momentum", [0, 0.9])
def test_sgd_lowers_the_attention_heads_loss_at_an_ordinary_rate(resnet, momentum):
    overrides = {"model.head.pooling": "attention", "data.image_size": 64, "training.epochs": 8}
    overrides |= {"training.learning_rate": 0.01, "training.optimizer": {"name": "sgd", "momentum": momentum}}
    history = np.genfromtxt(kerasrecipes.run(resnet, overrides).folder / "history.csv", delimiter=",", names=True)
    assert history["loss"].max() == history["loss"][0]
    assert history["loss"][-1] < 0.8 * history["loss"][0]


@pytest.mark.parametrize("data", [{"task": "regression"}, {"label_separator": ";"}])
def test_built_models_of_other_tasks_evaluate_identically_after_loading(scratch, photos, tmp_path, data):
    labels = itertools.cycle(["1.5", "20", "7"] if "task" in data else ["a", "a;b", "b"])
    write_csv(tmp_path / "labels.csv", ("path", "label"), zip(sorted(photos.glob("*/*")), labels, strict=False))
    built = kerasrecipes.build(scratch | {"data": {"table": "labels.csv", "image_size": 8} | data})
    model = built.compile("train")
    model.save("built.keras")
    expected = model.test_on_batch(*built.arrays("test"))
    assert keras.saving.load_model("built.keras").test_on_batch(*built.arrays("test")) == pytest.approx(expected)


@pytest.mark.parametrize("pass_variables", [False, True])
def test_sgd_scales_gradients_for_each_call_signature_of_apply(resnet, pass_variables):
    """JAX's `stateless_apply` omits the variables, and float16's `LossScaleOptimizer` passes them by keyword."""
    overrides = {"model.head.pooling": "attention", "training.optimizer": "sgd", "training.warmup": 0}
    model = kerasrecipes.build(resnet, overrides).compile("train")
    variables = model.trainable_variables
    gradients = [keras.ops.ones(variable.shape) for variable in variables]

    def compute_updates(*args, **kwargs):
        for variable in (*variables, model.optimizer.iterations):
            variable.assign(keras.ops.zeros(variable.shape, variable.dtype))
        model.optimizer.apply(gradients, *args, **kwargs)
        return [float(variable.numpy().mean()) for variable in variables]

    keywords = {"trainable_variables": variables} if pass_variables else {}
    assert compute_updates(**keywords) == compute_updates(variables)

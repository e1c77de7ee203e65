"""`Built.save_run`: a model from a custom training loop, saved as a run."""

from pathlib import Path

import keras
import numpy as np
import pytest

import kerasrecipes

pytestmark = pytest.mark.usefixtures("in_tmp_path")


@pytest.fixture
def recipe(photos):
    layers = [{"Conv2D": {"filters": 4, "kernel_size": 1, "activation": "tanh"}}]
    data = {"folder": photos, "image_size": 4, "split": {"validation": 0.4, "test": 0.2}}
    return {"data": data, "model": {"layers": layers}, "training": {"epochs": 1}}


def predict_split(model, built, split):
    return keras.ops.convert_to_numpy(model(built.arrays(split)[0].astype(np.float32)))


@pytest.mark.slow
def test_saved_run_is_a_calibrated_copy_and_not_the_recipes_run(recipe, photos, write_photos):
    write_photos(photos, count=30)
    built = kerasrecipes.build(recipe, {"training.learning_rate": 0.05})
    model = built.compile(built.plan.phases[0].name)
    model.fit(*built.arrays("train"), epochs=3, verbose=0)
    model.layers[2].trainable = False
    weights = model.get_weights()

    run = built.save_run(model)
    assert all(map(np.array_equal, weights, model.get_weights()))
    assert not model.layers[2].trainable
    assert run.result.temperature != 1
    expected = predict_split(model, built, "test").astype(np.float64) ** (1 / run.result.temperature)
    expected /= expected.sum(axis=1, keepdims=True)
    predictions = run.predict([example.path for example in built.dataset.split("test")])
    np.testing.assert_allclose([list(item.probabilities.values()) for item in predictions], expected, atol=1e-4)
    assert run.result.test.accuracy == np.mean(expected.argmax(axis=1) == built.dataset.labels("test"))
    for text in (repr(run), *(Path(run.folder, name).read_text() for name in ("report.html", "model_card.md"))):
        assert "trained outside kerasrecipes" in text

    model.save("checkpoint.keras")
    assert built.save_run(keras.saving.load_model("checkpoint.keras", compile=False)).result == run.result
    with pytest.raises(kerasrecipes.InputError, match="trained outside kerasrecipes"):
        kerasrecipes.run(run.folder)
    model.weights[-1].assign_add(np.ones(3, np.float32))
    with pytest.raises(kerasrecipes.InputError, match="it has other weights"):
        built.save_run(model, out=run.folder)


def test_recipes_own_run_is_not_overwritten(small_run):
    built = kerasrecipes.build(small_run.folder)
    with pytest.raises(kerasrecipes.InputError, match="the recipe's own run"):
        built.save_run(built.model, out=small_run.folder)


def test_folds_give_an_uncalibrated_run_and_reject_a_decision(recipe):
    recipe["data"]["split"] = {"folds": 2}
    built = kerasrecipes.build(recipe | {"decision": {"unknown": 0.1}})
    with pytest.raises(kerasrecipes.InputError, match=r"data\.split\.folds leaves none"):
        built.save_run(built.model)
    run = kerasrecipes.build(recipe).save_run(built.model)
    assert (run.result.validation, run.result.temperature) == (None, 1)
    assert "not calibrated" in repr(run)


def test_incompatible_model_is_rejected_before_writing(recipe):
    def build_model(**arguments):
        layer = {"Conv2D": recipe["model"]["layers"][0]["Conv2D"] | arguments}
        return kerasrecipes.build(recipe, {"model.layers": [layer]}).model

    built, diverged_model = kerasrecipes.build(recipe), build_model()
    diverged_model.weights[-1].assign(np.full(3, np.nan))
    models_by_message = {
        "expected a keras.Model, got str": "model.keras",
        "4 weights, got 3": build_model(use_bias=False),
        r"expected the shape \(1, 1, 3, 4\)": build_model(filters=5),
        "got a difference of": build_model(activation="sigmoid"),
        "NaN or infinity in logits/bias": diverged_model,
    }
    for message, model in models_by_message.items():
        with pytest.raises(kerasrecipes.InputError, match=message):
            built.save_run(model)
    assert not Path("runs").exists()

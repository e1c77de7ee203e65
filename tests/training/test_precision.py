import numpy as np
import pytest
from run_helpers import Interrupt, assert_same_weights, get_weights

import kerasrecipes
from kerasrecipes import planner
from kerasrecipes.metrics import drift
from kerasrecipes.models.builder import build_network
from kerasrecipes.models.graph import use_precision
from kerasrecipes.recipe.resolver import resolve_for_counts
from kerasrecipes.storage.record import Precision
from kerasrecipes.system import hardware
from kerasrecipes.system.csv_io import read_csv
from kerasrecipes.training.recipe_loader import load_recipe

pytestmark = pytest.mark.usefixtures("in_tmp_path")


@pytest.fixture
def set_cpu_flags(monkeypatch):
    """Return a function that mocks the CPU flags. A tiny ResNet job qualifies for reduced precision."""
    monkeypatch.setattr(planner, "MIN_MACS_FOR_REDUCED_PRECISION", 0)
    monkeypatch.setattr(planner, "INT8_BACKBONES", ("small_resnet",))
    return lambda cpu_flags: monkeypatch.setattr(hardware, "get_cpu_flags", lambda: cpu_flags)


def test_run_uses_litert_int8_and_predict_reproduces_its_predictions(resnet, photos, set_cpu_flags):
    float32_run = kerasrecipes.run(resnet, {"training.precision": "float32"})
    set_cpu_flags({"avx512_vnni"})
    int8_run = kerasrecipes.run(resnet)
    assert int8_run.result.phases[0].precision.frozen == "int8" and "litert int8" in int8_run.result.runtimes
    assert not np.array_equal(get_weights(float32_run)["logits/kernel"], get_weights(int8_run)["logits/kernel"])
    predictions = {prediction.path: prediction for prediction in int8_run.predict(photos)}
    rows = [row for row in read_csv(int8_run.folder / "predictions.csv") if row["split"] == "test"]
    assert len(rows) == 6  # the other rows are out of fold, and not the saved model's
    assert all(predictions[row["path"]].label == row["predicted"] for row in rows)
    mismatch_count = sum(abs(predictions[row["path"]].confidence - float(row["confidence"])) > 1e-4 for row in rows)
    assert mismatch_count <= int8_run.result.approximate_confidences
    reference = drift.DriftReference.load(int8_run.folder / drift.REFERENCE_FILE)
    paths = {row["hash"]: row["path"] for row in read_csv(int8_run.folder / "splits.csv")}
    embeddings = int8_run.embed([paths[digest] for digest in reference.digests], cache=False)
    np.testing.assert_allclose(reference.embeddings, drift.compress_embeddings(embeddings), rtol=1e-4, atol=1e-4)
    assert kerasrecipes.run(resnet, {"seed": 1}).result.features_computed == 0


@pytest.mark.parametrize(
    ("cpu_flags", "backbone", "expected"),
    [
        (set(), "small_resnet", ("float32", "float32")),
        ({"avx512_vnni"}, "small_resnet", ("int8", "float32")),
        ({"avx512_bf16"}, "small_resnet", ("float32", "bfloat16")),
        ({"avx512_bf16"}, "dinov2_small", ("float32", "bfloat16")),
        ({"avx512_vnni", "avx512_bf16"}, "mobilenet_v3_small", ("float32", "float32")),
    ],
)
def test_auto_selects_only_precisions_that_the_cpu_and_the_backbone_support(
    resnet, set_cpu_flags, cpu_flags, backbone, expected
):
    set_cpu_flags(cpu_flags)
    recipe = load_recipe(
        resnet | {"model": {"backbone": backbone}, "phases": {"top": {"unfreeze": "20%"}}}, {"data.image_size": 42}
    )
    counts = {"train": 20, "validation": 5, "test": 5}
    plan = planner.make_plan(resolve_for_counts(recipe, counts), build_network(recipe, ["a", "b"]), counts)
    assert plan.phases[-1].precision == Precision(*expected)


def test_frozen_layers_in_bfloat16_differ_slightly_and_are_saved_in_float32(resnet):
    float32_run, bfloat16_run = (
        kerasrecipes.run(resnet, {"training.precision": name}) for name in ("float32", "bfloat16")
    )
    assert bfloat16_run.result.runtimes == ["keras bfloat16"]
    assert {layer.compute_dtype for layer in bfloat16_run.model.layers} == {"float32"}
    assert bfloat16_run.result.test.loss == pytest.approx(float32_run.result.test.loss, rel=0.2)


def test_int8_without_cached_layers_is_rejected(scratch):
    with pytest.raises(kerasrecipes.InputError, match=r"training\.precision: has no effect"):
        kerasrecipes.run(scratch, {"training.precision": "int8"})


def test_resumed_run_keeps_its_initial_precision(resnet, set_cpu_flags):
    set_cpu_flags({"avx512_vnni"})
    uninterrupted = kerasrecipes.run(resnet, out="uninterrupted")
    assert uninterrupted.result.phases[0].precision.frozen == "int8"
    with pytest.raises(KeyboardInterrupt):
        kerasrecipes.run(resnet, out="resumed", callbacks=[Interrupt(1)])
    set_cpu_flags(set())
    assert_same_weights(uninterrupted, kerasrecipes.run(resnet, out="resumed"))


def test_only_the_output_stays_in_float32():
    model = {"backbone": "dinov2_small", "weights": "random"}
    network = build_network(load_recipe({"data": {"folder": "a", "image_size": 28}, "model": model}), "ab")
    with use_precision(network.model, "bfloat16"):
        float32_layers = [layer.name for layer in network.model.layers[1:] if layer.compute_dtype == "float32"]
    assert float32_layers == ["logits", "probabilities"]

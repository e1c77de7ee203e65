import csv
import io
import json
from pathlib import Path

import keras
import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image
from sklearn import metrics

import kerasrecipes
from kerasrecipes.cli import main
from kerasrecipes.data.loader import open_dataset
from kerasrecipes.features.litert.lowering import lower_graph
from kerasrecipes.features.runtime import open_litert_engine
from kerasrecipes.system.csv_io import read_csv
from kerasrecipes.tasks.regression import Regression

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def write_dataset(labels, separator=","):
    """Write one image for each of `labels`, with a brightness that rises with its index, and return a recipe."""
    generator, lines = np.random.default_rng(0), [f"path{separator}label"]
    for index, label in enumerate(labels):
        Image.fromarray((generator.integers(0, 100, (6, 6, 3)) + index).astype(np.uint8)).save(f"{index}.png")
        lines.append(f"{index}.png{separator}{label}")
    Path("labels.csv").write_text("\n".join(lines))
    return {
        "data": {"table": "labels.csv", "task": "regression", "image_size": 6, "split": {"validation": 0.2}},
        "model": {"layers": ["GlobalAveragePooling2D"]},
        "training": {"epochs": 25, "learning_rate": 0.2},
    }


def read_labels(recipe):
    examples = open_dataset(kerasrecipes.load_recipe(recipe)).examples
    return [example.label for example in sorted(examples, key=lambda example: example.path)]


@pytest.mark.parametrize(("step", "start"), [(1e-6, 0), (5000, -2e6)])
def test_run_predict_keras_and_evaluate_agree_at_any_label_scale(step, start):
    run = kerasrecipes.run(write_dataset(start + step * np.arange(150)), out="run")
    rows = [row for row in read_csv(run.folder / "predictions.csv") if row["split"] == "test"]
    labels, values = (np.array([float(row[column]) for row in rows]) for column in ("label", "predicted"))
    test = run.result.test
    assert test.mean_absolute_error == pytest.approx(metrics.mean_absolute_error(labels, values), rel=1e-3)
    assert test.r2 == pytest.approx(metrics.r2_score(labels, values), rel=1e-3)
    assert test.r2 > 0.95
    stdout = CliRunner().invoke(main, ["predict", "run", *(row["path"] for row in rows)]).stdout
    assert stdout.startswith("path,value,low,high\n")
    value, low, high = np.array([row[1:] for row in csv.reader(io.StringIO(stdout))][1:], float).T
    assert value == pytest.approx(values, abs=step / 100)
    assert test.coverage == ((low <= labels) & (labels <= high)).mean()
    keras_output = keras.saving.load_model("run/model.keras")(np.float32([Image.open(rows[0]["path"])]))
    assert float(keras_output[0, 0]) == pytest.approx(values[0], abs=step / 100)
    assert kerasrecipes.evaluate(run, "labels.csv").r2 > 0.95
    assert "Test mean absolute error" in repr(run)
    assert "The worst misses" in Path("run/report.html").read_text()
    assert kerasrecipes.run("run/recipe.yaml", out="run").result == run.result


def test_predictions_stay_within_the_limits_of_bounded_labels():
    run = kerasrecipes.run(write_dataset(np.clip(np.arange(150), 50, 100)), {"training.learning_rate": 1})
    dark, bright = run.predict(np.uint8([np.zeros((6, 6, 3)), np.full((6, 6, 3), 255)]))
    assert 50 == dark.low <= dark.value < 51
    assert 99 < bright.value <= bright.high == 100
    assert run.result.test.r2 > 0.9


@pytest.mark.slow
def test_search_benchmark_and_export_use_mean_absolute_error():
    recipe = write_dataset(np.arange(60) * 5000.5) | {"training": {"epochs": 8, "batch_size": 2, "learning_rate": 1e-9}}
    space = {"tuner": "grid", "space": {"training.learning_rate": [0.2]}}
    search = kerasrecipes.search(recipe | {"search": space})
    assert search.overrides == {"training.learning_rate": 0.2}
    exported = kerasrecipes.export(search.run, "onnx", quantize="float16")  # whose maximum is 65,504
    assert json.loads(exported.description.read_text())["margin"] == search.run.result.margin
    Path("recipe.yaml").write_text(json.dumps(recipe))
    Path("suite.yaml").write_text("runs: [{recipe: recipe.yaml, vary: {training.learning_rate: [1.0e-9, 0.2]}}]")
    table = kerasrecipes.benchmark("suite.yaml").table
    assert "test mean absolute error" in table
    assert "absolute error: recipe, training.learning_rate=0.2." in table


def test_prediction_interval_has_90_percent_coverage():
    generator, task = np.random.default_rng(0), Regression(["value"])
    margins = [
        task.calibrate(np.zeros((19, 1)), generator.uniform(-1, 1, (19, 1)), np.arange(19)).margin for _ in range(1000)
    ]
    assert np.mean(margins) == pytest.approx(0.9, abs=0.007)
    assert task.calibrate(np.zeros((8, 1)), np.ones((8, 1)), np.arange(8)).compute_interval(1.0) == (None, None)


def test_splits_are_stratified_over_the_label_range():
    test = open_dataset(kerasrecipes.load_recipe(write_dataset(range(100)))).split("test")
    assert np.bincount([int(example.label) // 20 for example in test]).tolist() == [4] * 5


def test_numeric_labels_are_parsed_in_any_notation():
    assert read_labels(write_dataset(["1,50", "-0", " 2e3", "+0,25", "7"], ";")) == ["1.5", "0", "2000", "0.25", "7"]


@pytest.mark.parametrize(
    ("labels", "overrides", "message"),
    [
        (["1", "2", "tall"], {}, 'found "tall" for .*2.png'),
        (["1", "2", "inf"], {}, 'found "inf"'),
        (["1,200", "3,400", "900"], {}, "decimals or thousands"),
        (["1", "1.0", "1"], {}, "two different numbers"),
        (["1", "2"], {"training.monitor": "accuracy"}, "use mean_absolute_error"),
        (["1", "2"], {"training.class_weights": "balanced"}, "has no classes"),
    ],
)
def test_invalid_regression_is_rejected(labels, overrides, message):
    with pytest.raises(kerasrecipes.InputError, match=message):
        open_dataset(kerasrecipes.load_recipe(write_dataset(labels, ";"), overrides))


ROWS = np.arange(40)
SCORES = np.clip(ROWS, 10, 30)
GREY_LEVELS = np.stack([np.full((6, 6, 3), level, np.uint8) for level in (55, 70, 85)])


def predict_before_and_after_continuing(first_labels, second_labels):
    first = kerasrecipes.run(write_dataset(first_labels), {"training.epochs": 2}, out="first")
    continued = kerasrecipes.build(write_dataset(second_labels) | {"model": {"weights": "first"}}).compile("train")
    expected = np.array([prediction.value for prediction in first.predict(GREY_LEVELS)])
    return expected, keras.ops.convert_to_numpy(continued(GREY_LEVELS.astype(np.float32)))[:, 0]


@pytest.mark.parametrize(
    ("first_labels", "second_labels"),
    [(ROWS, 2 * ROWS + 25), (ROWS, SCORES), (SCORES, 12 + ROWS / 4)],
    ids=["linear", "new_limits", "old_limits"],
)
def test_continuing_on_other_labels_starts_from_the_earlier_predictions(first_labels, second_labels):
    expected, actual = predict_before_and_after_continuing(first_labels, second_labels)
    assert actual == pytest.approx(expected, abs=1e-3)


def test_continuing_in_another_unit_converts_the_predictions():
    expected, actual = predict_before_and_after_continuing(1000 + ROWS, (1000 + ROWS) / 1000)
    assert actual == pytest.approx(expected / 1000, rel=1e-5)


def test_litert_preserves_precision_with_a_large_centre():
    features = keras.Input((4096,))
    logits = keras.layers.Dense(1, kernel_initializer=keras.initializers.Constant(1 / 4096))(features)
    value = Regression(["value"], target=(1_234_000.0, 20.0)).create_output_layer()(logits)
    (actual,) = open_litert_engine(lower_graph(features, [value], "float32"))(np.ones((1, 4096), np.float32))
    assert actual.item() == 1_234_020

"""The commands' output and exit codes."""

import csv
import io
import json
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from kerasrecipes.cli import main
from kerasrecipes.system.csv_io import read_csv

pytestmark = pytest.mark.usefixtures("in_tmp_path")

PLAIN_KERAS = """
import csv, json, sys
sys.modules["kerasrecipes"] = None
import keras, numpy as np
from PIL import Image, ImageOps
result = json.load(open("run/result.json"))
model = keras.saving.load_model("run/model.keras", safe_mode=True)
height, width = result["model"]["image_size"]
paths = [row["path"] for row in csv.DictReader(open("run/predictions.csv")) if row["split"] == "test"]
pixels = np.stack([ImageOps.fit(Image.open(path).convert("RGB"), (width, height), Image.BICUBIC) for path in paths])
print(json.dumps([[result["classes"][row.argmax()], float(row.max())] for row in model.predict(pixels, verbose=0)]))
"""


def run_python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True)


def invoke_cli(*arguments):
    return CliRunner().invoke(main, arguments)


@pytest.mark.slow
def test_predict_and_plain_keras_reproduce_the_runs_predictions(tmp_path, write_photos):
    write_photos(tmp_path / "photos", ["=red", "007", "no"], count=100, size=16)
    Path("photos/no/broken.jpg").write_bytes(Path("photos/no/1.png").read_bytes()[:99])
    Path("recipe.yaml").write_text("data: {folder: photos, image_size: 28}\ntraining: {epochs: 2}")
    process = run_python("-m", "kerasrecipes", "run", "recipe.yaml", "--out", "run")
    assert process.returncode == 0, process.stderr
    assert "Test accuracy" in process.stdout and "broken.jpg" in process.stdout
    assert not any(library in process.stderr.lower() for library in ("tensorflow", "cuda", "absl"))
    files = {"recipe.yaml", "model.keras", "result.json", "history.csv", "splits.csv", "predictions.csv", "report.html"}
    files |= {"predict.tflite", "head.tflite", "signatures.npz", "drift_reference.npz"}
    assert {path.name for path in Path("run").iterdir()} == files | {"model_card.md", "out_of_fold.npz"}
    assert json.loads(Path("run/result.json").read_text())["temperature"] != 1

    expected = [row for row in read_csv(Path("run/predictions.csv")) if row["split"] == "test"]
    assert len(expected) == 60  # the other rows are out of fold, and not the saved model's
    labels = [row["predicted"] for row in expected]
    confidences = pytest.approx([float(row["confidence"]) for row in expected], abs=1e-4)
    keras_predictions = json.loads(run_python("-c", PLAIN_KERAS).stdout)
    assert [label for label, _ in keras_predictions] == labels and [
        value for _, value in keras_predictions
    ] == confidences

    stdout = invoke_cli("predict", "run", *(row["path"] for row in expected), "--probabilities").stdout
    header, *rows = csv.reader(io.StringIO(stdout))
    assert header[:3] == ["path", "label", "confidence"] and set(header[3:]) == {"'=red", "007", "no"}
    assert [row[1].lstrip("'") for row in rows] == labels and [float(row[2]) for row in rows] == confidences

    lines = [
        json.loads(line)
        for line in invoke_cli("predict", "run", "photos/no", "--top", "2", "--json").stdout.splitlines()
    ]
    assert [line["path"] for line in lines if "error" in line] == ["photos/no/broken.jpg"]
    lines = [line for line in lines if "error" not in line]
    assert len(lines) == 100 and list(lines[0]) == ["path", "label", "confidence", "label_2", "confidence_2"]
    assert all(line["label"] != line["label_2"] and line["confidence"] >= line["confidence_2"] for line in lines)


@pytest.mark.parametrize(
    "arguments",
    [["--help"], ["list"], ["show", "quickstart"], ["run", "quickstart", "training.epoch=1"], ["run", "wrong.yaml"]],
)
def test_help_and_recipe_errors_do_not_import_keras(arguments):
    Path("wrong.yaml").write_text("data: {folder: a}\nmodel: {backbone: vgg16}\nphases: {a: {unfreeze: block6}}")
    process = run_python("-X", "importtime", "-m", "kerasrecipes", *arguments)
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "click" in imported and not imported & {"keras", "tensorflow", "matplotlib", "huggingface_hub"}
    assert process.returncode == (2 if arguments[0] == "run" else 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "quickstrat"], 'Did you mean "quickstart"?'),
        (["run", "photos"], "is a folder"),
        (["run", "quickstart", "epochs"], "Expected KEY=VALUE"),
        (["run", "quickstart", "data.folder=absent"], "absent"),
        (["run", "quickstart", "data.folder=empty"], "empty"),
        (["run", "quickstart", "data.folder=photos", "data.drop=[red,blue]"], "green"),
        (["predict", "photos", "photos"], "photos is not a run"),
        (["predict", "future", "photos"], "Upgrade"),
    ],
)
def test_bad_input_exits_2_with_the_cause(photos, arguments, message):
    Path("empty").mkdir()
    Path("future").mkdir()
    Path("future/result.json").write_text('{"format": 99}')
    result = invoke_cli(*arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


def test_control_characters_in_a_name_are_escaped():
    assert r"\x1b[2J" in invoke_cli("run", "\x1b[2J").stderr

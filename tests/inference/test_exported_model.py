"""An export predicts and serves as its run does, with only the packages that docs/export.md lists."""

import importlib.metadata
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from packaging.requirements import Requirement
from PIL import Image

import kerasrecipes
from kerasrecipes.cli import main

pytestmark = pytest.mark.usefixtures("in_tmp_path")

EXPORT_PAGE = Path(__file__).parents[2] / "docs/export.md"
# Hides the top-level modules in argv[1], and then predicts and serves with each further argument.
RESTRICTED_CLIENT = """
import http.client, json, sys
sys.modules.update(dict.fromkeys(set(sys.argv[1].split()) - sys.modules.keys()))
from kerasrecipes.cli import main
from kerasrecipes.commands.serve.server import start_server
for path in sys.argv[2:]:
    main(["predict", path, "new.csv", "--json"], standalone_mode=False)
    with start_server(path, "127.0.0.1", 0, 1) as (url, _):
        connection = http.client.HTTPConnection(url.removeprefix("http://"))
        connection.request("POST", "/predict?name=new.png&heat_map", open("new.png", "rb").read())
        print(connection.getresponse().read().decode(), end="", flush=True)
"""


@pytest.fixture(scope="module")
def exports(small_run, tmp_path_factory):
    directory = tmp_path_factory.mktemp("exports")
    return [kerasrecipes.export(small_run, out=directory / name).path for name in ("model.onnx", "model.tflite")]


def predict_records(model_path, *arguments):
    result = CliRunner().invoke(main, ["predict", str(model_path), *arguments, "--json"])
    assert result.exit_code == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "format_label", "names"),
    [
        (
            {"decision": {"positive": "red", "recall": 0.5, "unknown": 0.2}, "data.resize": "pad"},
            lambda color, index: color,
            ["model.onnx", "model.tflite"],
        ),
        ({"data.label_separator": "+"}, lambda color, index: color + "+any", ["model.tflite"]),
        ({"data.task": "regression"}, lambda color, index: len(color) + index / 50, ["model.tflite"]),
    ],
    ids=["decision", "multi-label", "regression"],
)
def test_export_gives_the_records_of_the_run(write_photos, overrides, format_label, names):
    write_photos(Path("photos"), ("red", "green"), count=30, size=12)
    rows = [f"{color}/{index},{format_label(color, index)}" for color in ("red", "green") for index in range(30)]
    Path("labels.csv").write_text("\n".join(["id,label", *rows]))
    recipe = {
        "data": {"table": "labels.csv", "path_template": "photos/{}.png", "image_size": 8},
        "model": {"layers": [{"Conv2D": {"filters": 6, "kernel_size": 3, "activation": "tanh"}}]},
        "training": {"epochs": 2, "batch_size": 8, "learning_rate": 0.05},
    }
    run = kerasrecipes.run(recipe, {"data.split.validation": 0.4} | overrides)
    Image.new("RGB", (30, 10), "blue").save("photos/outlier.png")
    Path("new.csv").write_text("\n".join(["id,label", *rows, "outlier,", "absent,"]))
    expected = predict_records(run.folder, "new.csv")
    assert expected[-1]["error"] == "absent does not exist."
    assert expected[-2].get("label") == "" or "decision" not in overrides
    assert expected[0].get("low", 0) is not None
    for name in names:
        actual = predict_records(kerasrecipes.export(run, out=name).path, "new.csv")
        assert actual == [pytest.approx(record, abs=1e-4) for record in expected]


def list_installed_requirements(name):
    requirements = map(Requirement, importlib.metadata.requires(name) or [])
    names = [item.name for item in requirements if not item.marker or item.marker.evaluate({"extra": ""})]
    return {importlib.metadata.distribution(name).name}.union(*map(list_installed_requirements, names))


@pytest.mark.slow
def test_documented_packages_suffice_to_predict_and_serve(small_run, exports, photos):
    names = " ".join(re.findall(r"^pip install ([a-z][^#\n]*)", EXPORT_PAGE.read_text(), re.MULTILINE)).split()
    installed = {"kerasrecipes"}.union(*map(list_installed_requirements, names))
    providers = importlib.metadata.packages_distributions()
    hidden = {module for module in providers if installed.isdisjoint(providers[module])} - sys.stdlib_module_names
    assert {"keras", "tensorflow", "scipy", "matplotlib"} <= hidden
    shutil.copy(photos / "red/0.png", "new.png")
    Path("new.csv").write_text("path\nnew.png")
    command = [sys.executable, "-c", RESTRICTED_CLIENT, " ".join(hidden), *exports]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    expected = small_run.predict("new.png")[0].to_record()
    assert list(map(json.loads, process.stdout.splitlines())) == [
        pytest.approx(record, abs=1e-5) for record in [expected, expected | {"heat_map": None}] * 2
    ]


def test_files_are_read_lazily_and_nothing_is_cached(exports, photos, cache_directory):
    model = kerasrecipes.load(exports[0])
    examples = model.create_examples(photos)
    Path(examples[0].path).write_text("no image")
    unreadable, *others = model.try_predict_examples(examples, cache=True)
    assert "is not a JPEG" in str(unreadable)
    assert len(others) == 35
    assert not list(cache_directory.iterdir())


def test_error_column_is_added_only_for_an_unreadable_file(exports, photos):
    arguments = ["predict", str(exports[1]), "photos/red"]
    assert CliRunner().invoke(main, arguments).stdout.startswith("path,label,confidence\n")
    Path("photos/red/99.png").touch()
    header, *_, last_row = CliRunner().invoke(main, arguments).stdout.splitlines()
    assert (header, last_row) == ("path,label,confidence,error", "photos/red/99.png,,,photos/red/99.png is empty.")


def test_sidecar_of_version_0_2_is_read(small_run, exports, photos):
    sidecar = {"classes": small_run.classes, "image_size": [8, 8], "resize": "stretch", "decoder": 2}
    sidecar |= {"pixel_range": None, "activation": "sigmoid", "thresholds": [0, 2, 0], "format": "litert"}
    shutil.copy(exports[1], "old.tflite")
    Path("old.tflite.json").write_text(json.dumps(sidecar))
    (prediction,) = kerasrecipes.load("old.tflite").predict(photos / "red/0.png")
    assert prediction.label == ";".join(small_run.classes[::2])


@pytest.mark.parametrize("index", [0, 1], ids=["onnx", "litert"])
@pytest.mark.parametrize(
    ("changes", "byte_count", "message"),
    [
        (None, None, "copy or rename both files"),
        ({"resize": "zoom"}, None, "is damaged, or was not written"),
        ({"thresholds": [0.5]}, None, "expected 3 thresholds"),
        ({"classes": ["a", "b"]}, None, "belongs to another export"),
        ({"image_size": [9, 9]}, None, "belongs to another export"),
        ({"decision": {"max_distance": 0.1}}, None, "belongs to another export"),
        ({}, 300, "is damaged"),
        ({}, 0, "is damaged"),
    ],
)
def test_damaged_or_mismatched_export_exits_2(small_run, exports, index, changes, byte_count, message):
    path = Path(exports[index].name)
    path.write_bytes(exports[index].read_bytes()[:byte_count])
    if changes is not None:
        Path(f"{path}.json").write_text(json.dumps(json.loads(Path(f"{exports[index]}.json").read_text()) | changes))
    result = CliRunner().invoke(main, ["predict", str(path), str(small_run.folder.parent / "photos")])
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


def test_features_that_need_a_run_reject_an_export(exports, photos):
    with pytest.raises(kerasrecipes.InputError, match="Expected a run, got the export"):
        kerasrecipes.suggest(kerasrecipes.load(exports[0]), photos)
    result = CliRunner().invoke(main, ["predict", str(exports[0]), "photos", "--heat-maps", "maps"])
    assert "--heat-maps: expected a run" in result.stderr

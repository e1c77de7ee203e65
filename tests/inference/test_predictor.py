"""`predict` and `embed` accept in-memory images, and return one result for each input, in order."""

import csv
import io
from dataclasses import replace
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from PIL import ExifTags, Image

import kerasrecipes
from kerasrecipes.cli import main
from kerasrecipes.inference.heatmap_writer import HeatmapWriter
from kerasrecipes.inference.prediction import Prediction

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def get_red_probabilities(predictions):
    return [prediction.probabilities.get("red") for prediction in predictions]


def test_every_input_type_gives_the_same_prediction_as_the_file(small_run, photos):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    pixels = np.array(Image.open(photos / "red/0.png").convert("RGBA"))
    pixels[:20, :9, 3] = 0
    Image.fromarray(pixels).save("sideways.png", exif=exif)
    content, loaded = Path("sideways.png").read_bytes(), Image.open("sideways.png")
    loaded.load()
    forms = ["sideways.png", content, io.BytesIO(content), Image.open("sideways.png"), loaded, np.rot90(pixels, -1)]
    (expected,) = get_red_probabilities(small_run.predict("sideways.png"))
    assert get_red_probabilities(small_run.predict(pixels)) != pytest.approx([expected], abs=1e-6)
    assert get_red_probabilities(small_run.predict(forms)) == [expected] * 6
    assert [get_red_probabilities(small_run.predict(form)) for form in forms] == [[expected]] * 6
    assert get_red_probabilities(small_run.predict(pd.Series(["sideways.png"] * 2))) == [expected] * 2


def test_unreadable_input_keeps_its_index_and_reports_the_error(small_run, photos):
    valid_path, content = photos / "blue/1.png", (photos / "red/0.png").read_bytes()
    Path("short.png").write_bytes(content[:200])
    with Image.open(valid_path) as closed:
        pass
    invalid_inputs = {
        "does not exist": "absent.png",
        "damaged": "short.png",
        "is empty": b"",
        "is damaged": content[:200],
    }
    invalid_inputs |= {
        "found None": None,
        "found nan": np.nan,
        "found ''": "",
        "float64": np.ones((4, 4)),
        "closed": closed,
    }
    predictions = small_run.predict([image for item in invalid_inputs.values() for image in (item, valid_path)])
    assert [prediction.error for prediction in predictions[1::2]] == [None] * 9
    assert len(set(get_red_probabilities(predictions[1::2]))) == 1
    for reason, prediction in zip(invalid_inputs, predictions[::2], strict=True):
        assert reason in prediction.error
        assert (prediction.label, prediction.confidence, prediction.top(1)) == ("", 0, [])
    assert [prediction.path for prediction in predictions[:5]] == [
        "absent.png",
        str(valid_path),
        "short.png",
        str(valid_path),
        "4",
    ]
    assert small_run.predict([]) == []
    with pytest.raises(kerasrecipes.InputError, match="found DataFrame"):
        small_run.predict(pd.DataFrame({"path": [str(valid_path)]}))


def test_embeddings_equal_the_keras_pooling_output(small_run):
    images = np.random.default_rng(0).integers(0, 255, (2, 8, 8, 3), np.uint8)
    pooled = keras.Model(small_run.model.input, small_run.model.get_layer("head_pooling").output)(images)
    embeddings = small_run.embed([images[0], b"no image", images[1]])
    assert embeddings[::2] == pytest.approx(np.asarray(pooled), abs=1e-5)
    assert np.isnan(embeddings[1]).all()
    assert small_run.embed([]).shape == (0, embeddings.shape[1])


def test_predict_command_reports_unreadable_files_and_writes_heat_maps(small_run):
    for directory, (row, column) in {"a": (0, 0), "b": (30, 60)}.items():
        pixels = np.zeros((40, 80, 3), np.uint8)
        pixels[row : row + 10, column : column + 20, 0] = 255
        Path("new", directory).mkdir(parents=True)
        Image.fromarray(pixels).save(f"new/{directory}/1.png")
    Path("new/a/2.png").write_text("no image")
    for _ in range(2):
        result = CliRunner().invoke(main, ["predict", str(small_run.folder), "new", "--heat-maps", "maps"])
    maps = [Path(row["heat_map"]) for row in csv.DictReader(io.StringIO(result.stdout)) if not row["error"]]
    assert set(maps) == set(Path("maps").iterdir())
    assert [path.name for path in maps] == ["1.heat.jpg", "1-2.heat.jpg"]
    assert Image.open(maps[0]).size == (448, 224)
    assert "2.png is not a JPEG" in result.stderr
    result = CliRunner().invoke(main, ["predict", str(small_run.folder), "new/a/2.png"])
    assert result.exit_code == 2
    assert result.stdout.startswith('path,label,confidence,error\nnew/a/2.png,,,"new/a/2.png is not a JPEG')
    assert "Found no readable image" in result.stderr


def test_unknown_prediction_has_the_same_columns():
    probabilities = {"cat": 0.7, "dog": 0.3}
    known, unknown = (
        Prediction("a", "cat", 0.7, probabilities, ("cat",)),
        Prediction("b", "", 0, probabilities, (), unknown=True),
    )
    assert list(unknown.to_record(top=5)) == list(known.to_record(top=5))


def test_heat_map_name_collisions_take_linear_time(small_run, monkeypatch, tmp_path):
    writer, (example,), compared_paths = (
        HeatmapWriter(small_run),
        small_run.create_examples(np.zeros((8, 8), np.uint8)),
        [],
    )
    monkeypatch.setattr(writer, "render_jpeg", lambda example, outputs: example.path.encode())
    monkeypatch.setattr(
        "kerasrecipes.inference.heatmap_writer._has_content", lambda path, content: compared_paths.append(path)
    )
    paths = {writer.write(tmp_path, replace(example, path=f"{index}/scan.png"), {}) for index in range(20)}
    assert len(paths) == 20
    assert len(compared_paths) < 20

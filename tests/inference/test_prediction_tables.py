"""`predict` reads a table of paths, writes `--out`, and gives an unreadable file a row."""

import csv
import io
import json
import shutil
from pathlib import Path

import openpyxl
import pytest
from click.testing import CliRunner

from kerasrecipes.cli import main
from kerasrecipes.data.prediction_tables import TableOptions, read_path_table
from kerasrecipes.inference.prediction_writer import format_record
from kerasrecipes.system.csv_io import read_csv

pytestmark = pytest.mark.usefixtures("in_tmp_path")

IMAGE_PATHS = ["photos/red/1.png", "photos/blue/2.png"]


@pytest.fixture(autouse=True)
def images(in_tmp_path, write_photos):
    write_photos(Path("photos"), count=3)


@pytest.fixture
def invoke_predict(small_run):
    return lambda *arguments: CliRunner().invoke(main, ["predict", str(small_run.folder), *arguments])


def parse_rows(text):
    return list(csv.DictReader(io.StringIO(text)))


@pytest.mark.parametrize(
    ("name", "text", "options"),
    [
        ("new.csv", "path\nphotos/red/1.png\nphotos/blue/2.png", []),
        ("new.txt", "photos/red/1.png\nphotos/blue/2.png", []),
        ("new.csv", "Visits\n\nid;Photo\r\n2;photos\\red\\1.png\r\n1;photos\\blue\\2.png", []),
        ("new.csv", "file\nD:/clinic/red/1.png\nD:/clinic/blue/2.png", []),
        ("new.jsonl", '{"image": "photos/red/1.png"}\n{"image": "photos/blue/2.png"}', []),
        ("new.csv", "id\nred/1\nblue/2", ["--path-template", "photos/{}.png"]),
        ("new.csv", "path,b\nphotos/red/0.png,photos/red/1.png\nx,photos/blue/2.png", ["--path-column", "B"]),
    ],
)
def test_table_gives_the_predictions_of_its_files(invoke_predict, small_run, name, text, options):
    Path(name).write_text(text)
    actual = [float(row["confidence"]) for row in parse_rows(invoke_predict(name, *options).stdout)]
    assert actual == pytest.approx([prediction.confidence for prediction in small_run.predict(IMAGE_PATHS)], abs=1e-5)


def test_every_table_row_has_an_output_row_in_order(invoke_predict):
    Path("tables").mkdir()
    Path("text.png").write_text("no image")
    cells = ["../absent.png", "../photos/red/1.png", "", "../text.png", "../photos/red/1.png"]
    Path("tables/new.csv").write_text("path,patient\n" + "".join(f"{cell},7\n" for cell in cells))
    result = invoke_predict("tables/new.csv", "--out", "new/out.csv", "--top", "2", "--probabilities")
    rows = read_csv(Path("new/out.csv"))
    assert (result.exit_code, result.stdout) == (0, "")
    assert "3 of 5 images are unreadable" in result.stderr
    assert [row["path"] for row in rows] == cells
    assert [bool(row["label"]) for row in rows] == [not row["error"] for row in rows] == [0, 1, 0, 0, 1]
    assert rows[0]["error"] == "../absent.png does not exist."
    assert "line 4 of new.csv" in rows[2]["error"]


def test_other_columns_are_metadata(small_run):
    Path("new.csv").write_text("patient,path\n007,photos/red/1.png\n8,photos/blue/2.png")
    (column,) = small_run.read_inputs("new.csv").metadata
    assert (column.name, column.paths, column.cells) == ("patient", IMAGE_PATHS, ["007", "8"])


def test_ambiguous_name_is_an_error_row(small_run):
    shutil.copy(IMAGE_PATHS[0], "photos/red/unique.png")
    Path("new.csv").write_text("path\n1.png\nunique.png")
    ambiguous, unique = small_run.predict("new.csv")
    assert "matches 3 images" in ambiguous.error
    assert unique.error is None


def test_training_options_are_used_only_where_they_apply():
    defaults = TableOptions(path_column="right", path_template="photos/blue/{}.png")
    Path("same.csv").write_text("left,right\n1,2")
    Path("other.csv").write_text("file\nphotos/blue/2.png")
    for name in ("same.csv", "other.csv"):
        ((path, _),) = read_path_table(Path(name), TableOptions(), defaults).files
        assert Path(path).samefile("photos/blue/2.png")


def test_workbook_with_several_worksheets_needs_a_choice(invoke_predict):
    workbook = openpyxl.Workbook()
    for title, cells in {"May": IMAGE_PATHS, "June": IMAGE_PATHS[::-1]}.items():
        worksheet = workbook.create_sheet(title)
        for cell in ("path", *cells):
            worksheet.append([cell])
    workbook.save("new.xlsx")
    assert "--worksheet" in invoke_predict("new.xlsx").stderr
    rows = parse_rows(invoke_predict("new.xlsx", "--worksheet", "June").stdout)
    assert [row["path"] for row in rows] == IMAGE_PATHS[::-1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("new.csv --path-column paht", 'Did you mean "path"'),
        ("new.csv --path-template absent/{}", "Found none of the images"),
        ("new.csv --worksheet May", "is not a workbook"),
        ("new.csv photos", "as the only input"),
        ("photos --path-column path", "has no effect"),
        ("new.csv --out new.csv", "is an input"),
        ("photos --out photos/red/0.png", "is not an output of `predict`"),
        ("photos --out out.xlsx", "expected a .csv or .jsonl file"),
    ],
)
def test_invalid_arguments_exit_2_and_change_no_file(invoke_predict, arguments, message):
    Path("new.csv").write_text("path,label,confidence\nphotos/red/1.png,red,1")
    before = {path: path.read_bytes() for path in Path().rglob("*.*")}
    result = invoke_predict(*arguments.split())
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
    assert {path: path.read_bytes() for path in Path().rglob("*.*")} == before


def test_out_replaces_an_earlier_output_in_the_format_of_its_suffix(invoke_predict):
    Path("empty.png").touch()
    invoke_predict("photos", "--out", "out.jsonl")
    invoke_predict(IMAGE_PATHS[0], "empty.png", "--out", "out.jsonl")
    readable, unreadable = map(json.loads, Path("out.jsonl").read_text().splitlines())
    assert list(readable) == ["path", "label", "confidence"]
    assert unreadable == {"path": "empty.png", "label": None, "confidence": None, "error": "empty.png is empty."}


def test_class_named_like_a_column_gets_a_prefix():
    record = {"path": "a", "probabilities": {"error": 0.25, "ok": 0.75}, "error": None}
    assert format_record(record, with_header=True, as_json=False) == "path,probability_error,ok,error\na,0.25,0.75,\n"

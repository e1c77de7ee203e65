import re
import shutil
import statistics
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from click.testing import CliRunner
from sklearn.metrics import f1_score

import kerasrecipes
from kerasrecipes import InputError
from kerasrecipes.cli import main
from kerasrecipes.commands.benchmark.comparison import Row, format_verdict, rank_rows
from kerasrecipes.commands.benchmark.latency import measure_latency
from kerasrecipes.commands.benchmark.suite import Cell, read_suite
from kerasrecipes.commands.benchmark.tables import write_outputs
from kerasrecipes.system.csv_io import read_csv, write_csv

pytestmark = pytest.mark.usefixtures("in_tmp_path")

RECIPE = "data: {folder: photos, image_size: 4}\nmodel: {layers: [Flatten]}\ntraining: {epochs: 3, batch_size: 8}\n"
SUITE = """\
seeds: [0, 1]
runs:
  - recipe: tiny.yaml
    vary: {training.learning_rate: [1e-9, 0.1]}
  - recipe: tiny.yaml
    name: =1+1 | <script>
    set: {data.folder: nowhere}
"""


@pytest.fixture
def suite(photos, in_tmp_path):
    Path("tiny.yaml").write_text(RECIPE)
    Path("suite.yaml").write_text(SUITE)
    return Path("suite.yaml")


def parse_table(markdown):
    lines = [line for line in markdown.splitlines() if line.startswith("|")]
    header, _, *rows = ([cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1]] for line in lines)
    return [dict(zip(header, row, strict=True)) for row in rows]


@pytest.mark.slow
def test_suite_runs_ranks_resumes_and_reports_failures(suite):
    result = CliRunner().invoke(main, ["benchmark", "suite.yaml", "--out", "out"])
    assert result.exit_code == 1
    assert "1 of 3 cells failed" in result.stderr
    markdown = Path("out/table.md").read_text()
    assert result.stdout == markdown
    assert "Winner on validation accuracy: tiny, training.learning_rate=0.1." in markdown
    (failed,) = parse_table(markdown.split("### ")[-1])
    assert (failed["run"], failed["validation accuracy %"]) == (r"=1+1 \| \<script\>", "failed")
    page = Path("out/report.html").read_text()
    assert "<script>" not in page
    assert page.count('src="data:image/svg+xml') == 2
    assert "\n'=1+1" in Path("out/table.csv").read_text()

    low_rate, high_rate, failing = read_csv(Path("out/table.csv"))
    assert [row["status"] for row in (low_rate, high_rate, failing)] == ["done", "done", "failed"]
    assert (low_rate["winner"], high_rate["winner"], high_rate["trainable_parameters"]) == (
        "False",
        "True",
        str(4 * 4 * 3 * 3 + 3),
    )
    assert float(high_rate["latency_ms"]) > 0
    assert "nowhere" in failing["note"]
    accuracies = [kerasrecipes.load(directory).result.test.accuracy for directory in Path("out").glob("cells/*1e-9*/*")]
    assert float(low_rate["test_accuracy"]) == pytest.approx(statistics.mean(accuracies), abs=1e-5)
    assert float(low_rate["test_spread"]) == pytest.approx(statistics.stdev(accuracies), abs=1e-5)

    saved = {path: path.stat().st_mtime_ns for path in Path("out").rglob("model.keras")}
    extended = kerasrecipes.benchmark(suite, ["seeds=[0,1,2]"], out="out")
    assert [len(row.runs) for row in extended.rows] == [3, 3, 0]
    assert len(saved) == 4
    assert all(path.stat().st_mtime_ns == time for path, time in saved.items())
    with pytest.raises(InputError, match=r"training\.epochs was 3 and is now 4"):
        kerasrecipes.benchmark(suite, ["training.epochs=4"], out="out")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SUITE.replace("vary", "varry"), 'suite.yaml:4: runs.0.varry: unknown key. Did you mean "vary"?'),
        (SUITE.replace("1e-9", "fast"), 'suite.yaml:4: training.learning_rate: expected a number, found "fast"'),
        (SUITE.replace("1e-9", "0.1"), "two cells are called"),
        (SUITE.replace("tiny.yaml", "tinny.yaml", 1), 'suite.yaml:3: runs.0.recipe: No file "tinny.yaml"'),
        (SUITE.replace("training.learning_rate", "seed"), "under `seeds`"),
        (RECIPE, "expected a suite"),
    ],
)
def test_invalid_suite_is_rejected_before_any_cell_runs(suite, text, message):
    suite.write_text(text)
    with pytest.raises(InputError) as error_info:
        kerasrecipes.benchmark(suite)
    assert message in str(error_info.value)
    assert not Path("runs").exists()


def test_override_of_a_varied_key_is_rejected(suite):
    suite.write_text("runs: [{recipe: tiny.yaml, vary: {training.optimizer.name: [adam, sgd]}}]")
    with pytest.raises(InputError, match="is varied"):
        kerasrecipes.benchmark(suite, ["training.optimizer=adamw"])


def create_scored_row(run, name, correct_count, monitor="accuracy", group_size=1, **validation_metrics):
    """Return a row whose run is correct on the first `correct_count` of 100 validation images."""
    directory = Path(shutil.copytree(run.folder, name))
    images = [(index, index, f"group {index // group_size}") for index in range(100)]
    write_csv(directory / "splits.csv", ["path", "hash", "group"], images)
    predictions = [(index, "validation", "red", "red" if index < correct_count else "blue") for index in range(100)]
    write_csv(directory / "predictions.csv", ["path", "split", "label", "predicted"], predictions)
    return create_row(replace(run, folder=directory), name, monitor, accuracy=correct_count / 100, **validation_metrics)


@pytest.mark.parametrize(
    ("correct_count", "group_size", "expected"),
    [(82, 1, "2.0 points, which is within noise"), (90, 1, "10.0 points."), (90, 10, "10.0 points, which is within")],
)
def test_verdict_tests_the_accuracy_lead_by_group(small_run, correct_count, group_size, expected):
    counts = {"a": 80, "b": correct_count}
    rows = [create_scored_row(small_run, name, count, group_size=group_size) for name, count in counts.items()]
    verdict = format_verdict(rank_rows(rows))
    assert verdict.startswith(f"Winner on validation accuracy: b. Its lead over a is {expected}")


@pytest.mark.parametrize(
    ("monitor", "first", "second", "expected"),
    [
        ("auc", {"auc": 0.7, "auc_interval": (0.6, 0.74)}, {"auc": 0.8, "auc_interval": (0.77, 0.9)}, "0.100"),
        (
            "auc",
            {"auc": 0.76, "auc_interval": (0.6, 0.8)},
            {"auc": 0.8, "auc_interval": (0.77, 0.9)},
            "0.040, which is within noise (±0.050)",
        ),
        ("loss", {"loss": 0.5}, {"loss": 0.25}, "0.2500, which is not tested for significance"),
    ],
)
def test_verdict_gives_the_lead_in_the_ranking_metric(small_run, monitor, first, second, expected):
    rows = [
        create_scored_row(small_run, "a", 90, monitor, **first),
        create_scored_row(small_run, "b", 80, monitor, **second),
    ]
    assert format_verdict(rank_rows(rows)).endswith(
        f": b. Its lead over a is {expected}. In accuracy it is behind by 10.0 points."
    )


def test_seeds_may_differ_in_the_phases_that_their_folds_kept(small_run, scratch):
    (first,) = small_run.result.phases
    longer = small_run.result.model_copy(
        update={"phases": [first, first.model_copy(update={"name": "more", "epochs": 4})]}
    )
    cell = Cell("folds", "", kerasrecipes.load_recipe(scratch | {"phases": {"train": {}, "more": {}}}), (0, 1))
    markdown = write_outputs(Path(), "suite", [Row(cell, [small_run, replace(small_run, spec=longer)])], {})
    assert parse_table(markdown)[0]["epochs"] == "5 + 2"


def create_row(run, name, monitor, **validation_metrics):
    """Return a finished row whose single run is `run` with `validation_metrics` replaced."""
    validation = run.result.validation.model_copy(update=validation_metrics)
    recipe = kerasrecipes.load_recipe({"data": {"folder": "photos"}, "training": {"monitor": monitor}})
    result = run.result.model_copy(update={"validation": validation})
    return Row(Cell(name, "", recipe, (0,)), [replace(run, spec=result)])


@pytest.mark.parametrize(
    ("monitor", "column", "values", "expected"),
    [
        ("balanced_accuracy", "validation balanced accuracy %", (0.5, 0.75, 0.6), ["75.0", "60.0", "50.0"]),
        ("auc", "validation ROC AUC", (0.5, 0.75, 0.6), ["0.750", "0.600", "0.500"]),
        ("loss", "validation loss", (0.9, 0.25, 0.5), ["0.2500", "0.5000", "0.9000"]),
    ],
)
def test_tables_show_and_sort_by_the_ranking_metric(small_run, monitor, column, values, expected):
    rows = [
        create_row(small_run, name, monitor, accuracy=accuracy, **{monitor: value})
        for name, accuracy, value in zip("abc", (0.9, 0.7, 0.8), values, strict=True)
    ]
    table = parse_table(write_outputs(Path(), "suite", rows, {}))
    assert [row["run"] for row in table] == ["**b** (winner)", "c", "a"]
    assert [row[column] for row in table] == expected
    assert [row["validation accuracy %"] for row in table] == ["70.0", "80.0", "90.0"]
    assert re.findall(r'<tr class="winner">.*</span>(.*)</td>', Path("report.html").read_text()) == ["b (winner)"]
    records = read_csv(Path("table.csv"))
    assert [record["rank"] for record in records] == ["3", "1", "2"]
    assert tuple(float(record["validation_score"]) for record in records) == values


def test_tables_show_macro_f1_model_size_and_latency(small_run):
    (row,) = parse_table(write_outputs(Path(), "suite", [create_row(small_run, "a", "accuracy")], {"a": 0.0125}))
    predictions = [record for record in read_csv(small_run.folder / "predictions.csv") if record["split"] == "test"]
    labels, predicted = ([record[column] for record in predictions] for column in ("label", "predicted"))
    assert row["run"] == "a"
    assert row["test macro F1 %"] == f"{100 * f1_score(labels, predicted, average='macro'):.1f}"
    assert float(row["model MB"]) == pytest.approx((small_run.folder / "model.keras").stat().st_size / 1e6, rel=0.01)
    assert row["latency ms"] == "12.5"


def test_latency_is_the_median_call_after_a_warm_up(small_run, monkeypatch):
    clock, durations, shapes = SimpleNamespace(seconds=0), iter([100, 1, 8, 3]), set()

    def run_engine(pixels):
        shapes.add(pixels.shape)
        clock.seconds += next(durations)

    monkeypatch.setattr(type(small_run), "get_engine", lambda run, count: run_engine)
    monkeypatch.setitem(measure_latency.__globals__, "time", SimpleNamespace(perf_counter=lambda: clock.seconds))
    assert measure_latency(small_run.folder) == 3
    assert shapes == {(1, 8, 8, 3)}


def test_optimizer_argument_applies_to_each_varied_optimizer(suite):
    settings = "set: {training.optimizer.momentum: 0.7}, vary: {training.optimizer: [sgd, rmsprop]}"
    suite.write_text(f"runs: [{{recipe: tiny.yaml, {settings}}}]")
    optimizers = [cell.recipe.phases["train"].optimizer for cell in read_suite(suite, ())]
    assert optimizers == [{"name": "sgd", "momentum": 0.7}, {"name": "rmsprop", "momentum": 0.7}]

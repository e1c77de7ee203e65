"""The figures in a run's report.html, compared with the run's CSV files."""

import re
import shutil
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright

import kerasrecipes
from kerasrecipes.reports.html import find_path_prefix
from kerasrecipes.system.csv_io import read_csv

BREEDS = [
    "Abyssinian", "American_Pit_Bull_Terrier", "Basset_Hound", "British_Shorthair", "Egyptian_Mau",
    "English_Cocker_Spaniel", "German_Shorthaired", "Maine_Coon", "Staffordshire_Bull_Terrier", "Yorkshire_Terrier",
]  # fmt: skip


@pytest.fixture(scope="module")
def run(tmp_path_factory, write_photos):
    """A `keep: last` run with shifted validation labels, so validation loss rises. Two test images are outliers."""
    directory = tmp_path_factory.mktemp("report")
    write_photos(directory / "pets/train", BREEDS, count=10, size=8)
    write_photos(directory / "pets/test", BREEDS, count=4, size=8, start=10)
    write_photos(directory / "pets/val", np.roll(BREEDS, 1), count=3, size=8, start=20)
    for name in ("black", "white"):
        Image.new("RGB", (8, 8), name).save(directory / "pets/test" / BREEDS[0] / f"{name}.png")
    shutil.copy(directory / "pets/train" / BREEDS[1] / "0.png", directory / "pets/test" / BREEDS[1] / "copy.png")
    recipe = {
        "data": {"folder": directory / "pets", "image_size": 8},
        "model": {"layers": ["Flatten"]},
        "training": {"epochs": 8, "batch_size": 8, "learning_rate": 0.01, "schedule": "constant", "monitor": "loss"},
        "phases": {"train": {"keep": "last"}},
        "decision": {"unknown": 0.2},
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERASRECIPES_CACHE", str(directory / "cache"))
        return kerasrecipes.run(recipe, out=directory / "run")


@pytest.fixture
def html(run):
    return (run.folder / "report.html").read_text(encoding="utf-8")


@pytest.fixture
def predictions(run):
    return [row for row in read_csv(run.folder / "predictions.csv") if row["split"] == "test"]


def parse_table(html, heading):
    """Return the text of each cell, by row, of the first table after `heading`."""
    table = html.split(f"<h2>{heading}</h2>")[1].split("</table>")[0]
    rows = (re.findall(r"<t[dh]\b[^>]*>(.*?)</t[dh]>", row) for row in table.split("<tr>")[1:])
    return [[re.sub(r"<.*?>", "", cell) for cell in row] for row in rows]


def test_confusion_matrix_counts_every_prediction_including_unknown(html, predictions):
    header, *rows = parse_table(html, "Confusion")
    assert header[1:] == [*BREEDS, "no label (unknown)"]
    actual = {
        (label, predicted): int(count)
        for label, *counts in rows
        for predicted, count in zip([*BREEDS, ""], counts, strict=True)
        if count
    }
    assert actual == Counter((row["label"], row["predicted"]) for row in predictions)


def test_mistake_captions_include_the_split_directory(run, html, predictions):
    captions = re.findall(r'<span class="aside">(.*)</span></figcaption>', html)
    incorrect_paths = {row["path"] for row in predictions if row["label"] != row["predicted"]}
    assert len(captions) == 8
    assert {str(run.folder.parent / "pets" / caption) for caption in captions} <= incorrect_paths


def test_truncated_mistakes_state_their_total(html, predictions):
    mistake_count = sum(row["predicted"] not in ("", row["label"]) for row in predictions)
    assert f"Showing 8 of {mistake_count} mistakes" in html
    assert f"Not shown: {sum(not row['predicted'] for row in predictions)} images" in html


def test_grouping_details_name_a_leaked_file(html):
    assert "copy.png" in html.split("<h2>Groups</h2>")[1].split("</ul>")[0]


def test_class_table_shows_the_stored_intervals(run, html):
    header, *rows = parse_table(html, "Classes")
    row = dict(zip(header, rows[0], strict=True))
    metrics = run.result.test.per_class[row["class"]]
    assert row["recall"] == "{:.1%} ({:.1%} to {:.1%})".format(metrics.recall, *metrics.recall_interval)
    assert row["specificity"] == "{:.1%} ({:.1%} to {:.1%})".format(metrics.specificity, *metrics.specificity_interval)
    assert row["ROC AUC"] == "{:.3f} ({:.3f} to {:.3f})".format(metrics.auc, *metrics.auc_interval)


def test_best_epoch_differs_from_the_kept_epoch_under_keep_last(run, html):
    expected = min(read_csv(run.folder / "history.csv"), key=lambda row: float(row["val_loss"]))["epoch"]
    phase = dict(zip(*parse_table(html, "Training"), strict=True))
    assert expected != "8"
    assert (phase["kept epoch"], phase["best epoch"]) == ("8 of 8", expected)


@pytest.mark.slow
def test_confusion_matrix_of_ten_classes_needs_no_scrolling(run):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        page.goto(Path(run.folder, "report.html").as_uri())
        for width in (375, 1280):
            page.set_viewport_size({"width": width, "height": 700})
            assert page.locator(".wide:has(.matrix)").evaluate("box => box.scrollWidth - box.clientWidth") == 0


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        (["/data/train/cat/1.jpg", "/data/test/cat/1.jpg"], "/data/"),
        (["/data/cat/1.jpg", "/data/cat 2/1.jpg", "/data/cat/2.jpg"], "/data/"),
        (["/data/cat/1.jpg"], "/data/cat/"),
        (["cifar10/train/17", "cifar10/test/17"], "cifar10/"),
        (["C:/cat/1.jpg", "D:/cat/1.jpg"], ""),
    ],
)
def test_path_prefix_is_the_deepest_common_directory(paths, expected):
    dataset = SimpleNamespace(examples=[SimpleNamespace(path=path) for path in paths], skipped=())
    assert find_path_prefix(dataset) == expected

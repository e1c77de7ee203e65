import re
import runpy
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

import kerasrecipes
from kerasrecipes.cli import main
from kerasrecipes.commands.audit import findings
from kerasrecipes.data.loader import open_dataset
from kerasrecipes.errors import InputError
from kerasrecipes.system.csv_io import read_csv, write_csv
from kerasrecipes.training.recipe_loader import load_recipe

pytestmark = pytest.mark.usefixtures("in_tmp_path")

STORED = Path(__file__).parents[1] / "stored"
MOBILENET = {"model.backbone": "mobilenet_v3_small", "data.image_size": 32}
TINY = {"model.backbone": "tiny"}


@pytest.fixture(autouse=True)
def tiny_backbone():
    runpy.run_path(str(STORED / "make_format1.py"))["register"]()


def test_injected_defects_are_found_and_no_file_is_modified(tmp_path, write_photos):
    root = tmp_path / "data"
    write_photos(root / "train", ["red", "green"], count=60)
    write_photos(root / "train", ["red", "green", "blue"], count=4)
    write_photos(root / "test", ["red", "green"], count=10, start=100)
    (root / "train/red/7.png").rename(root / "train/green/swapped.png")
    shutil.copy(root / "train/red/1.png", root / "test/red/leak.png")
    Image.open(root / "train/green/2.png").resize((80, 80)).save(root / "train/green/copy.jpg", quality=95)
    for index in range(30):  # above a run's limit on unreadable files
        (root / f"train/red/broken{index}.jpg").write_text("not an image")
    before = {path: path.stat().st_mtime_ns for path in root.rglob("*")}

    audit = kerasrecipes.audit(root, MOBILENET)
    names_by_kind = {}
    for row in read_csv(audit.folder / "findings.csv"):
        names_by_kind.setdefault(row["kind"], []).append(Path(row["path"]).name)
    assert sorted(names_by_kind["leak"]) == sorted(names_by_kind["duplicate"]) == ["1.png", "leak.png"]
    assert sorted(names_by_kind["near_duplicate"]) == ["2.png", "copy.jpg"]
    assert names_by_kind["wrong_label"][0] == "swapped.png"
    assert len(names_by_kind["wrong_label"]) < 5
    assert names_by_kind["imbalance"] == ["blue"]
    assert len(names_by_kind["unreadable"]) == 30
    rows = read_csv(audit.folder / "findings.csv")
    pairs = {(row["kind"], Path(row["path"]).name, Path(row["other_path"]).name) for row in rows if row["other_path"]}
    assert {("leak", "leak.png", "1.png"), ("near_duplicate", "2.png", "copy.jpg")} < pairs
    assert {kind for kind, *_ in pairs} == {"leak", "duplicate", "near_duplicate"}
    assert before == {path: path.stat().st_mtime_ns for path in root.rglob("*")}

    table = {Path(row.pop("path")).relative_to(root).as_posix(): row for row in read_csv(audit.table)}
    assert len(table) == 146
    assert all(row["split"] == path.split("/")[0] for path, row in table.items())
    assert len({table[path]["group"] for path in ("train/green/2.png", "train/green/copy.jpg")}) == 1
    assert table["train/red/1.png"]["group"] == table["test/red/leak.png"]["group"]
    assert sum(bool(row["group"]) for row in table.values()) == 4
    swapped = table["train/green/swapped.png"]
    assert (swapped["label"], swapped["suspect"], swapped["suggested_label"]) == ("green", "wrong_label", "red")

    for name in ("findings.csv", "corrected.csv"):
        (audit.folder / name).write_text("my notes")
    assert kerasrecipes.audit(root, MOBILENET).folder == audit.folder
    assert {(audit.folder / name).read_text() for name in ("findings.csv", "corrected.csv")} == {"my notes"}


def test_a_pair_counts_once_and_its_caption_identifies_both_files(tmp_path, write_photos, monkeypatch):
    monkeypatch.setattr(findings, "MAX_CARDS_PER_KIND", 2)
    write_photos(tmp_path / "data/train", count=10)
    write_photos(tmp_path / "data/test", count=3, start=10)
    for name in ("0.png", "1.png", "2.png"):
        shutil.copy(tmp_path / "data/train/red" / name, tmp_path / "data/test/red" / name)
    audit = kerasrecipes.audit(tmp_path / "data", TINY)
    assert "Leaks between splits: 3 pairs" in repr(audit).splitlines()
    sections = (audit.folder / "report.html").read_text().replace("\\", "/").split("<h2>")
    (section,) = [section for section in sections if section.startswith("Identical files: 3 pairs")]
    assert "Showing the first 2 of 3" in section
    assert re.findall(r"<strong>(.*)</strong>.*identical to (\S*)", section) == [
        ("test/red/0.png", "train/red/0.png"),
        ("test/red/1.png", "train/red/1.png"),
    ]


def test_the_printed_command_trains_on_the_table_with_copies_in_one_split(tmp_path, write_photos):
    photos = write_photos(tmp_path / "my photos", ["=red", "007", "NA"], count=10)
    for path in list(photos.glob("*/*.png")):
        Image.open(path).resize((80, 80)).save(path.with_suffix(".jpg"), quality=95)
    stated = {"data.split.groups": "stated"}
    audit = kerasrecipes.audit(photos, TINY | stated)
    assert any(finding.kind == "leak" for finding in audit.findings)

    _, *command = shlex.split(repr(audit).splitlines()[-1])
    settings = [f"{key}={value}" for key, value in (TINY | stated | {"training.epochs": 1}).items()]
    result = CliRunner().invoke(main, [*command, *settings])
    assert result.exit_code == 0, result.output
    rows = read_csv(Path("runs/corrected/splits.csv"))
    assert len(rows) == 60
    assert {row["label"] for row in rows} == {"=red", "007", "NA"}
    assert len({(Path(row["path"]).with_suffix(""), row["split"]) for row in rows}) == 30
    assert {row["split"] for row in rows} == {"train", "validation", "test"}


def test_duplicate_merges_groups_and_conflicting_labels_mark_both_files(photos):
    shutil.copy(photos / "red/0.png", photos / "green/copy.png")
    groups = {"red/0.png": "ann", "red/1.png": "ann", "green/copy.png": "bob", "blue/2.png": "bob", "blue/3.png": "cy"}
    names = [path.relative_to(photos).as_posix() for path in photos.glob("*/*")]
    write_csv(
        photos / "all.csv",
        ("path", "label", "group"),
        [(name, name.split("/")[0], groups.get(name, "")) for name in names],
    )
    rows = read_csv(kerasrecipes.audit(photos / "all.csv", TINY).table)
    table = {Path(row["path"]).relative_to(photos).as_posix(): row for row in rows}
    expected = dict.fromkeys(groups, "ann") | {"blue/3.png": "cy"}
    assert {name: row["group"] for name, row in table.items() if row["group"]} == expected
    assert {name for name, row in table.items() if "conflicting" in row["suspect"]} == {"red/0.png", "green/copy.png"}


@pytest.mark.parametrize(
    ("labels", "settings"),
    [
        ({"red": "warm;bright", "green": "bright", "blue": "dropped"}, {"label_separator": ";", "drop": "dropped"}),
        ({"red": "-1.23456789e-7", "green": "20", "blue": "1234567.25"}, {"task": "regression"}),
    ],
)
def test_multi_label_and_regression_labels_round_trip_through_the_table(photos, labels, settings):
    write_csv(photos / "all.csv", ("path", "label"), [(path, labels[path.parent.name]) for path in photos.glob("*/*")])
    data = {"table": photos / "all.csv", **settings}
    _, _, table, *settings = shlex.split(repr(kerasrecipes.audit({"data": data}, TINY)).splitlines()[-1])
    before, after = (open_dataset(recipe) for recipe in (load_recipe({"data": data}), load_recipe(table, settings)))
    assert after.examples == before.examples
    assert len(after.examples) == 36


def test_images_that_are_not_files_get_no_table():
    images = np.random.default_rng(0).integers(0, 256, (20, 12, 12, 3), dtype=np.uint8)
    np.savez("images.npz", images=images, labels=np.arange(20) % 2)
    audit = kerasrecipes.audit({"data": {"arrays": "images.npz"}}, TINY)
    assert audit.table is None
    assert "corrected" not in repr(audit) + (audit.folder / "report.html").read_text()


def test_audit_and_run_share_cached_features(resnet, capsys):
    kerasrecipes.audit(resnet)
    assert "Auditing 36 images" in capsys.readouterr().err
    result = kerasrecipes.run(resnet).result
    assert result.features_computed == result.counts["test"]  # again, in float32


def test_an_audit_of_format_1_is_recognised_as_an_audit_and_left_unchanged(tmp_path):
    shutil.unpack_archive(STORED / "format1.tar.xz", tmp_path, filter="data")
    directory = Path("runs/frozen-audit")
    findings = (directory / "findings.csv").read_bytes()
    with pytest.raises(InputError, match="an audit of other files, labels, splits or settings"):
        kerasrecipes.audit("frozen.yaml", {"data.extra_bands": "alpha"}, out=directory)
    assert (directory / "findings.csv").read_bytes() == findings

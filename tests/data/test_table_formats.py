"""Workbooks, Parquet files, zip archives, and the size limits of each."""

import json
import shutil
import zipfile
from pathlib import Path

import openpyxl
import pyarrow as pa
import pytest
from pyarrow import parquet

import kerasrecipes
from kerasrecipes import InputError
from kerasrecipes.data.loader import open_dataset
from kerasrecipes.data.sources import archives, table_formats
from kerasrecipes.storage import cache
from kerasrecipes.system.csv_io import write_csv

pytestmark = pytest.mark.usefixtures("in_tmp_path")

HEADER = ("file", "label")
ROWS = [(f"images/{index}.png", ("cat", "dog")[index % 2]) for index in range(12)]


@pytest.fixture
def images(write_photos):
    return write_photos(Path("set"), ["images"], size=12)


def write_workbook(path, **worksheets):
    workbook = openpyxl.Workbook()
    for title, rows in worksheets.items():
        worksheet = workbook.create_sheet(title)
        for row in rows:
            worksheet.append(row)
    workbook.save(path)


def write_rows(path, rows=ROWS):
    records = [dict(zip(HEADER, row, strict=True)) for row in rows]
    if path.suffix == ".xlsx":
        write_workbook(path, legend=[("cat", "a small feline")], labels=[("Survey",), (), HEADER, *rows])
    elif path.suffix == ".parquet":
        parquet.write_table(pa.Table.from_pylist(records), path)
    elif path.suffix == ".jsonl":
        path.write_text("\n".join(map(json.dumps, records)))
    else:
        write_csv(path, HEADER, rows)
    return path


def load_with_init(source, *overrides):
    return open_dataset(kerasrecipes.load_recipe(kerasrecipes.init(source, overrides)))


def get_rows(dataset):
    return {("/".join(Path(example.path).parts[-2:]), example.label) for example in dataset.examples}


@pytest.mark.parametrize("name", ["labels.xlsx", "labels.parquet"])
@pytest.mark.parametrize("names_table", [False, True])
def test_init_reads_binary_table(images, name, names_table):
    table = write_rows(images / name)
    assert get_rows(load_with_init(table if names_table else images)) == set(ROWS)


@pytest.mark.parametrize("name", ["labels.xlsx", "labels.parquet"])
def test_whole_numbers_and_nulls_read_as_in_csv(images, open_data, name):
    rows = [(path, float(index % 2) if index else None) for index, (path, _) in enumerate(ROWS)]
    dataset = open_data(table=write_rows(images / name, rows))
    assert get_rows(dataset) == {(path, str(int(label))) for path, label in rows[1:]}


def test_worksheets_named_for_splits_give_the_splits(images, open_data):
    write_workbook(images / "labels.xlsx", Train=[HEADER, *ROWS[:8]], Test=[HEADER, *ROWS[8:]])
    examples = open_data(table=images / "labels.xlsx").split("test")
    assert {int(Path(example.path).stem) for example in examples} == {8, 9, 10, 11}


def test_several_label_worksheets_need_the_worksheet_key(images):
    write_workbook(images / "labels.xlsx", draft=[HEADER, *ROWS[:8]], final=[HEADER, *ROWS])
    with pytest.raises(InputError, match=r"data\.worksheet=final"):
        load_with_init(images)
    assert get_rows(load_with_init(images, "data.worksheet=final")) == set(ROWS)


@pytest.mark.parametrize("name", ["labels.xlsx", "labels.parquet"])
def test_truncated_binary_table_raises_input_error(images, open_data, name):
    table = write_rows(images / name)
    table.write_bytes(table.read_bytes()[:200])
    with pytest.raises(InputError, match="cannot be read"):
        open_data(table=table)


@pytest.mark.parametrize("name", ["labels.csv", "labels.jsonl", "labels.xlsx", "labels.parquet"])
@pytest.mark.parametrize(
    ("constant", "limit", "unit"),
    [("MAX_TABLE_BYTES", 100, "uncompressed bytes"), ("MAX_ROW_COUNT", 10, "rows"), ("MAX_CELL_COUNT", 20, "cells")],
)
def test_table_over_a_limit_is_refused(images, open_data, monkeypatch, name, constant, limit, unit):
    monkeypatch.setattr(table_formats, constant, limit)
    with pytest.raises(InputError, match=f"at most {limit} {unit}"):
        open_data(table=write_rows(images / name))


def test_json_lines_with_a_new_key_in_each_row_are_refused(images, open_data):
    (images / "labels.jsonl").write_text("".join(f'{{"key{index}": 1}}\n' for index in range(4000)))
    with pytest.raises(InputError, match="at least 16,000,000"):
        open_data(table=images / "labels.jsonl")


@pytest.fixture
def archive(photos):
    return Path(shutil.make_archive("download/pets", "zip", photos.parent, photos.name))


@pytest.mark.parametrize("source", ["download/pets.zip", "download/pets.zip/photos", "download"])
def test_archive_reads_as_its_directory(archive, photos, open_data, source):
    assert open_data(folder=source).fingerprint == open_data(folder=photos).fingerprint


@pytest.mark.parametrize("source", ["download/pets.zip", "download"])
def test_init_names_the_archive_and_not_the_cache(archive, source):
    assert "folder: download/pets.zip/photos" in kerasrecipes.init(source).read_text()


def test_table_in_an_archive_is_read_again_after_the_cache_is_cleared(images, cache_directory):
    write_rows(images / "labels.csv")
    recipe = kerasrecipes.init(shutil.make_archive("set", "zip", images))
    cache._archive_pins.clear()  # as at process exit
    cache.clear_cache()
    assert not list(cache_directory.rglob("*.png"))
    assert get_rows(open_dataset(kerasrecipes.load_recipe(recipe))) == set(ROWS)


def test_clear_cache_keeps_an_archive_in_use(archive, open_data):
    dataset = open_data(folder=archive)
    cache.clear_cache()
    assert all(Path(example.path).is_file() for example in dataset.examples)


def test_init_reads_a_table_beside_an_archive(images):
    shutil.make_archive("download/images", "zip", images)
    write_rows(Path("download/labels.csv"))
    assert get_rows(load_with_init("download")) == set(ROWS)


def test_changed_archive_is_extracted_again(archive, photos, open_data):
    open_data(folder=archive)
    shutil.rmtree(photos / "red")
    shutil.make_archive("download/pets", "zip", photos)
    assert open_data(folder=archive).classes == ("blue", "green")


@pytest.mark.parametrize("name", ["../outside.png", "photos/../../outside.png", "..\\outside.png"])
def test_member_outside_the_archive_is_refused(archive, open_data, cache_directory, name):
    with zipfile.ZipFile(archive, "a") as file:
        file.writestr(name, b"content")
    with pytest.raises(InputError, match="expected member paths inside the archive"):
        open_data(folder=archive)
    assert not list(cache_directory.rglob("*.png"))


@pytest.mark.parametrize("constant", ["MAX_EXTRACTED_BYTES", "MAX_MEMBER_COUNT"])
def test_archive_over_a_limit_is_refused(archive, open_data, monkeypatch, constant):
    monkeypatch.setattr(archives, constant, 10)
    with pytest.raises(InputError, match="expected at most 10 "):
        open_data(folder=archive)


def test_highly_compressed_archive_is_refused(archive, open_data, monkeypatch):
    monkeypatch.setattr(archives, "_MIN_BYTES_FOR_RATIO_CHECK", 0)
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as file:
        file.writestr("zeros.bmp", bytes(1_000_000))
    with pytest.raises(InputError, match="compression ratio"):
        open_data(folder=archive)


def test_truncated_archive_raises_input_error(archive, open_data):
    archive.write_bytes(archive.read_bytes()[:5000])
    with pytest.raises(InputError, match="cannot be extracted"):
        open_data(folder=archive)

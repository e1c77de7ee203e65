import unicodedata
from pathlib import Path

import pytest

from kerasrecipes.data.sources import column_mapping, image_locator
from kerasrecipes.errors import InputError
from kerasrecipes.system.csv_io import read_csv, write_csv

BASE_TABLE = """path,label,split
red/0.png,café,train
red/1.png,café,validation
blue/0.png,007,train
blue/1.png,007,test
"""
EXPECTED = {
    ("red/0.png", "café", "train"),
    ("red/1.png", "café", "validation"),
    ("blue/0.png", "007", "train"),
    ("blue/1.png", "007", "test"),
}


@pytest.fixture
def open_table(photos, open_data):
    def write_and_open(text, encoding="utf-8", **settings):
        (photos / "labels.csv").write_bytes(text.encode(encoding))
        return open_data(table=photos / "labels.csv", **settings)

    return write_and_open


def get_rows(dataset):
    return {("/".join(Path(row.path).parts[-2:]), row.label, row.split) for row in dataset.examples}


@pytest.mark.parametrize(
    "text",
    [
        BASE_TABLE,
        "\ufeff" + BASE_TABLE.replace("\n", "\r\n"),
        BASE_TABLE.replace("\n", "\r"),
        "sep=;\n" + BASE_TABLE.replace(",", ";"),
        BASE_TABLE.replace(",", "\t"),
        BASE_TABLE.replace(",", " , "),
        BASE_TABLE.replace("/", "\\"),
        BASE_TABLE.replace("path,label,split", '"Path","LABEL",Split').replace("validation", "Val"),
        BASE_TABLE.replace("\n", "\n\n,,\n"),
        BASE_TABLE.replace("\n", ",,\n"),
        "Photos, May; by Anna\n\n" + BASE_TABLE,
        BASE_TABLE + BASE_TABLE,
        unicodedata.normalize("NFD", BASE_TABLE),
        ",," + BASE_TABLE.replace("\n", "\n,,"),
    ],
    ids=range(14),
)
def test_table_dialects_give_the_same_rows(open_table, text):
    dataset = open_table(text)
    assert (get_rows(dataset), len(dataset.examples), dataset.skipped) == (EXPECTED, 4, ())


def test_columns_and_template_find_the_images(open_table):
    text = BASE_TABLE.replace("path,label", "Image ID,kind").replace(".png", "")
    assert get_rows(open_table(text, columns={"path": "image id", "label": "kind"}, path_template="{}.png")) == EXPECTED


def test_file_is_found_in_either_unicode_normalization(photos, open_table):
    (photos / "red" / "0.png").rename(photos / "red" / unicodedata.normalize("NFD", "é.png"))
    assert len(open_table(BASE_TABLE.replace("red/0", "red/é")).examples) == 4


def test_rows_of_one_group_share_a_split(open_table):
    lines = [f"{name}/{index}.png,{name},site {index // 2}" for name in ("red", "blue") for index in range(12)]
    dataset = open_table("\n".join(["path,label,Site", *lines]), columns={"group": "Site"})
    assert len({(example.group, example.split) for example in dataset.examples}) == 6
    assert dataset.counts == {"train": 16, "validation": 4, "test": 4}


def test_group_across_given_splits_is_reported(open_table):
    text = "path,label,split,group\nred/0.png,a,train,x\nblue/0.png,b,train,y\nred/1.png,a,test,x\n"
    assert any("Groups in more than one" in note and '"x"' in note for note in open_table(text).notes)


def test_rows_without_file_or_label_are_skipped(open_table):
    dataset = open_table(BASE_TABLE + "red/absent.png,café,train\nred/2.png,,train\nred/3.png,#N/A,train\n")
    assert get_rows(dataset) == EXPECTED
    assert [file.reason for file in dataset.skipped] == [
        "does not exist",
        "has no label on line 7 of labels.csv",
        "has no label on line 8 of labels.csv",
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("path,label\n", "no labelled rows"),
        ("path\nred/0.png\nred/1.png\n", 'no column "label"'),
        (BASE_TABLE.replace("split", "Label"), 'labels.csv:1: expected one column "label", found 2'),
        (BASE_TABLE.replace("test", "spare"), 'labels.csv:5: .*found "spare"'),
        (BASE_TABLE.replace(",test", ","), 'labels.csv:5: expected the split .*found ""'),
        (BASE_TABLE.replace("007,test", "a,b,test"), "labels.csv:5: expected 3 cells, found 4"),
        (BASE_TABLE.replace("café,train", '"café,train'), "labels.csv:2: .*quote missing"),
        (BASE_TABLE.replace(".png", "x"), "none of the images.*path_template"),
        (BASE_TABLE.replace("train", "test"), "expected images to train on"),
        (BASE_TABLE + "red/2.png,Café,train", "differ only in how they are written"),
        (BASE_TABLE + "red/2.png,007.0,train", "differ only in how they are written"),
    ],
    ids=range(12),
)
def test_invalid_or_ambiguous_table_raises_with_the_cause(open_table, text, message):
    with pytest.raises(InputError, match=message):
        open_table(text)


def test_relabel_merges_similar_labels(open_table):
    text = BASE_TABLE + "red/2.png,Café,train"
    assert open_table(text, relabel={"Café": "café"}).classes == ("007", "café")
    assert open_table(text, relabel={"Café": "Café"}).classes == ("007", "Café", "café")


@pytest.mark.parametrize(("encoding", "line"), [("cp1252", 2), ("utf-16", 1)])
def test_table_that_is_not_utf8_is_rejected(open_table, encoding, line):
    with pytest.raises(InputError, match=f"labels.csv:{line}: the table is not UTF-8"):
        open_table(BASE_TABLE, encoding)


def format_table(header, row, count=12):
    return "\n".join([header, *(row(name, index) for name in ("red", "blue") for index in range(count))])


@pytest.mark.parametrize(
    ("column_name", "cells"),
    [
        ("set", ("TRAIN", "VALIDATE", "TEST")),
        ("ml_use", ("training", "validation", "test")),
        ("Usage", ("Training", "PublicTest", "PrivateTest")),
        ("subset", ("train", "dev", "holdout")),
        ("partition", ("0", "1", "2")),
        ("is_valid,is_test", ("False,False", "True,False", "False,True")),
    ],
)
def test_inferred_split_column_is_used_and_reported(open_table, column_name, cells):
    text = format_table(
        f"path,label,{column_name}", lambda name, index: f"{name}/{index}.png,{name},{cells[max(0, index - 9)]}"
    )
    dataset = open_table(text)
    held_out = {(Path(example.path).name, example.split) for example in dataset.examples if example.split != "train"}
    assert held_out == {("10.png", "validation"), ("11.png", "test")}
    assert column_name.split(",")[0] in " ".join(dataset.notes)
    assert open_table(text, columns={"split": "none"}).counts["test"] == 4


def test_mostly_true_is_valid_column_gives_no_splits(open_table):
    text = format_table("path,label,is_valid", lambda name, index: f"{name}/{index}.png,{name},{index > 0}")
    assert open_table(text).counts == {"train": 18, "validation": 2, "test": 4}


@pytest.mark.parametrize("column_name", ["patient_id", "PatientID", "Subject", "lesion id", "video", "anon_patient_no"])
def test_subject_column_groups_rows(open_table, column_name):
    text = format_table(
        f"path,label,{column_name}", lambda name, index: f"{name}/{index}.png,{name},{name}{index // 2}"
    )
    dataset = open_table(text)
    pairs = {(example.label, int(Path(example.path).stem) // 2, example.split) for example in dataset.examples}
    assert len(pairs) == 12 and column_name in " ".join(dataset.notes)
    assert any(f"group nothing: {column_name}" in note for note in open_table(text, split={"groups": "stated"}).notes)


@pytest.mark.parametrize(
    ("column_name", "cell"),
    [("upper_case", lambda name, index: index // 2), ("subject", lambda name, index: f"a {name} thing")],
)
def test_column_with_a_misleading_subject_name_groups_nothing(open_table, column_name, cell):
    dataset = open_table(
        format_table(f"path,label,{column_name}", lambda name, index: f"{name}/{index}.png,{name},{cell(name, index)}")
    )
    assert not any(example.group for example in dataset.examples) and dataset.counts["test"] == 4


@pytest.mark.parametrize("cell", ['"[{""x"": 3, ""labels"": [""a""]}]"', '"[0.1, 0.9]"', '"{""a"": 1, ""b"": 2}"'])
def test_structure_never_becomes_class(open_table, cell):
    with pytest.raises(InputError, match=r"labels\.csv:6: expected a class .* found the structure"):
        open_table(f"{BASE_TABLE}red/2.png,{cell},train")


def test_unlabelled_rows_are_counted_without_a_limit(open_table):
    dataset = open_table(format_table("path,label", lambda name, index: f"{name}/{index}.png,{name * (index < 2)}"))
    assert (len(dataset.examples), dataset.skipped) == (4, ())
    assert "20 of 24 rows have no label" in dataset.notes[0]


def test_table_from_write_csv_round_trips(photos, open_data):
    write_csv(photos / "labels.csv", ("path", "label"), [("red/0.png", "-ve"), ("blue/0.png", "+ve")])
    assert open_data(table=photos / "labels.csv").classes == ("+ve", "-ve")


@pytest.mark.parametrize(
    ("names", "classes"),
    [
        (("cat", "dog", "NA"), ("cat", "dog")),
        (("cat", "dog", "Unlabeled"), ("cat", "dog")),
        (("AS", "EU", "NA"), ("AS", "EU", "NA")),
        (("labelled", "torn", "unlabelled"), ("labelled", "torn", "unlabelled")),
    ],
)
def test_missing_label_marker_is_not_a_class(open_table, names, classes):
    text = format_table("path,label", lambda name, index: f"{name}/{index}.png,{names[index % 3]}")
    assert open_table(text).classes == classes
    assert open_table(text, relabel={names[2]: names[2]}).classes == names


def test_invalid_one_hot_cell_is_reported(open_table):
    text = format_table(
        "path,red,blue", lambda name, index: f"{name}/{index}.png,{int(name == 'red')},{int(name == 'blue')}"
    )
    with pytest.raises(InputError, match=r'labels\.csv:3: expected 0 or 1 in the column "red", found "1x"'):
        open_table(text.replace("red/1.png,1", "red/1.png,1x"))


@pytest.mark.parametrize(
    "text",
    [
        "red/0.png a\nblue/0.png b\n",
        '"red/0.png a"\n"blue/0.png b"\n',
        "red/0.png  a,\nblue/0.png b,\n",
        "My photos,\n\nred/0.png,a\nblue/0.png,b\n",
        "# path label\nred/0.png\ta\nblue/0.png\tb\n",
    ],
    ids=range(5),
)
def test_headerless_list_dialects_give_the_same_rows(open_table, text):
    assert get_rows(open_table(text)) == {("red/0.png", "a", "train"), ("blue/0.png", "b", "train")}


@pytest.mark.parametrize("header", ["file,label\n", ""])
def test_split_table_with_another_header_is_not_silently_dropped(photos, open_data, header):
    (photos / "train.csv").write_text(format_table("path,label", lambda name, index: f"{name}/{index}.png,{name}", 10))
    (photos / "test.csv").write_text(header.replace("label", "class") + "red/11.png,red\nblue/11.png,blue\n")
    with pytest.raises(InputError, match=r'column "path", and .*test\.csv has nothing'):
        open_data(table={"train": photos / "train.csv", "test": photos / "test.csv"})


def test_unclosed_quote_loses_no_rows(open_table):
    text = format_table("path,label,notes", lambda name, index: f"{name}/{index}.png,{name},{name}-{index}")
    with pytest.raises(InputError, match=r"labels\.csv:17: .* Is a quote missing"):
        open_table(text.replace("blue-3", '"blurred'))
    assert len(open_table(text.replace("blue-3", '"blurred, like\n2.png"')).examples) == 24


def test_missing_group_marker_groups_nothing(open_table):
    text = format_table(
        "path,label,group", lambda name, index: f"{name}/{index}.png,{name},{'a' if index < 2 else 'NA'}"
    )
    assert open_table(text).examples == open_table(text.replace("NA", "")).examples


def test_directory_label_is_normalized_to_nfc(photos, open_table):
    (photos / "red").rename(photos / unicodedata.normalize("NFD", "café"))
    text = format_table("path", lambda name, index: f"{name}/{index}.png").replace("red", "café")
    assert open_table(text, columns={"label": "folder"}).classes == ("blue", "café")


@pytest.mark.parametrize("other_directory", ["test", "masks"])
def test_missing_image_is_not_replaced_by_a_file_of_the_same_name(tmp_path, write_photos, open_data, other_directory):
    folder = write_photos(tmp_path / "contest", ("train", other_directory))
    (folder / "train" / "5.png").unlink()
    (folder / "labels.csv").write_text("id,label\n" + "".join(f"{index},{'ab'[index % 2]}\n" for index in range(12)))
    dataset = open_data(table=folder / "labels.csv")
    assert {Path(example.path).parent.name for example in dataset.examples} == {"train"}
    assert (len(dataset.examples), [Path(file.path).name for file in dataset.skipped]) == (11, ["5"])


def record_calls(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *arguments: calls.append(1) or function(*arguments))
    return calls


@pytest.mark.parametrize("cell", ["1.png", "/content/drive/{}/1.png"])
def test_name_lookup_cost_is_linear_in_class_count(tmp_path, monkeypatch, cell):
    names = [f"class {index}" for index in range(100)]
    for name in names:
        (tmp_path / name).mkdir()
        (tmp_path / name / "1.png").touch()
    calls, locator = (
        record_calls(monkeypatch, image_locator, "_normalize_name"),
        image_locator.ImageLocator(tmp_path / "labels.csv", None),
    )
    actual = [locator.find_by_name(cell.format(name), name, "train") for name in names]
    assert actual == [[str(tmp_path / name / "1.png")] for name in names]
    assert len(calls) < 20 * len(names)


def test_wide_table_is_searched_for_splits_once(open_table, monkeypatch):
    calls = record_calls(monkeypatch, column_mapping, "find_split_columns")
    open_table(
        format_table(
            "path,red,blue", lambda name, index: f"{name}/{index}.png,{int(name == 'red')},{int(name == 'blue')}"
        )
    )
    assert len(calls) == 1


def test_read_csv_accepts_a_byte_order_mark_and_a_truncated_row(tmp_path):
    (tmp_path / "splits.csv").write_bytes("\ufeffpath,split\r\na.png,train\r\nb.png".encode())
    assert read_csv(tmp_path / "splits.csv") == [{"path": "a.png", "split": "train"}, {"path": "b.png", "split": ""}]

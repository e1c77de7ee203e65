"""Tables and columns that change labels or splits are used, or raise an error with the key that decides."""

from pathlib import Path

import pytest

import kerasrecipes
from kerasrecipes import InputError
from kerasrecipes.data.ambiguity import AmbiguityError
from kerasrecipes.data.loader import open_dataset
from kerasrecipes.system.csv_io import write_csv

pytestmark = pytest.mark.usefixtures("in_tmp_path")

CLASSES = ("cat", "dog", "fox")
LABELS = {index: CLASSES[index % 3] for index in range(24)}


@pytest.fixture
def write_images(write_photos):
    def write(pattern, indices=LABELS):
        write_photos(Path("source"), ["all"], count=len(LABELS), size=12)
        for index in indices:
            path = Path("set", pattern.format(index=index, label=LABELS[index]))
            path.parent.mkdir(parents=True, exist_ok=True)
            Path("source", "all", f"{index}.png").rename(path)

    return write


def write_table(name, header, rows):
    write_csv(Path("set", name), header.split(","), rows)


def load_dataset(overrides=(), **data):
    return open_dataset(kerasrecipes.load_recipe({"data": data}, overrides))


def load_with_init(*overrides):
    return open_dataset(kerasrecipes.load_recipe(kerasrecipes.init("set", overrides)))


def get_index(example):
    return int(Path(example.path).stem.rpartition("_")[2])


def get_labels(dataset):
    return {get_index(example): example.label for example in dataset.examples}


def get_indices(dataset, split):
    return set(map(get_index, dataset.split(split)))


def get_options(**data):
    with pytest.raises(AmbiguityError) as raised:
        load_dataset(**data)
    return [dict(option.settings) for option in raised.value.options]


@pytest.mark.parametrize(
    ("directory", "table", "header"),
    [
        ("val", "val_labels.csv", "ImageId,Class"),
        ("val/images", "val/annotations.csv", "file,animal"),
        ("test", "solution.csv", "id,label"),
    ],
)
@pytest.mark.parametrize("train_count", [6, 18])
@pytest.mark.parametrize("load", [load_with_init, lambda: load_dataset(folder="set")], ids=["init", "recipe"])
def test_flat_split_takes_labels_from_its_table(write_images, directory, table, header, train_count, load):
    held_out = range(train_count, 24)
    write_images("train/{label}/{index}.png", range(train_count))
    write_images(directory + "/img_{index}.png", held_out)
    write_table(table, header, [(f"img_{index}", LABELS[index]) for index in held_out])
    dataset = load()
    assert get_labels(dataset) == LABELS
    assert get_indices(dataset, "test" if directory == "test" else "validation") == set(held_out)


@pytest.mark.parametrize("header", ["file,label", "file,expert_opinion"])
def test_table_that_contradicts_class_directories_raises_with_both_choices(write_images, header):
    write_images("{label}/{index}.png")
    corrected = LABELS | {3: "dog"}
    write_table("review.csv", header, [(f"{index}.png", label) for index, label in corrected.items()])
    use_table, ignore_table = get_options(folder="set")
    assert get_labels(load_dataset(use_table, folder="set")) == corrected
    assert get_labels(load_dataset(ignore_table, folder="set")) == LABELS


def test_init_does_not_ignore_a_short_table_of_corrections(write_images):
    write_images("{label}/{index}.png")
    write_table("fixes.csv", "path,label", [("cat/0.png", "dog"), ("cat/3.png", "fox")])
    with pytest.raises(InputError, match=r"data\.ignore_tables"):
        load_with_init()


def test_class_indices_that_contradict_class_directories_raise(write_images):
    write_images("{label}/{index}.png")
    write_table("meta.csv", "file,class_id", [(f"{index}.png", index % 3 if index else 1) for index in LABELS])
    with pytest.raises(InputError, match=r"in 1 rows: .* line 2 of meta\.csv"):
        load_dataset(folder="set")


@pytest.mark.parametrize(
    "values", [CLASSES, ("7", "8", "9"), ("pet", "pet", "wild")], ids=["same", "renamed", "coarser"]
)
def test_consistent_table_is_named_and_changes_nothing(write_images, values):
    write_images("{label}/{index}.png")
    expected = load_dataset(folder="set").examples
    write_table("meta.csv", "file,label", [(f"{index}.png", values[index % 3]) for index in LABELS])
    dataset = load_dataset(folder="set")
    assert dataset.examples == expected
    assert "meta.csv" in " ".join(dataset.notes)


def test_class_directories_take_splits_from_a_column(write_images):
    write_images("{label}/{index}.png")
    write_table("meta.csv", "file,subset", [(f"{index}.png", "test" if index < 9 else "train") for index in LABELS])
    assert get_indices(load_dataset(folder="set"), "test") == set(range(9))


def test_class_directories_take_splits_from_a_list(write_images):
    write_images("images/{label}/{index}.png")
    Path("set/test.txt").write_text("".join(f"{LABELS[index]}/{index}\n" for index in range(9)))
    assert get_indices(load_dataset(folder="set/images"), "test") == set(range(9))


def test_table_that_contradicts_split_directories_raises(write_images):
    write_images("train/{label}/{index}.png", range(18))
    write_images("test/{label}/{index}.png", range(18, 24))
    write_table("meta.csv", "file,split", [(f"{index}.png", "test" if index < 6 else "train") for index in LABELS])
    with pytest.raises(InputError, match=r"(?s)in the train directory, and in the test split.*data\.ignore_tables"):
        load_dataset(folder="set")


def test_class_directories_take_subjects_from_a_table(write_images):
    write_images("{label}/{index}.png")
    write_table("meta.csv", "file,patient_id", [(f"{index}.png", f"p{index % 12}") for index in LABELS])
    examples = load_dataset(folder="set").examples
    assert len({(get_index(example) % 12, example.split) for example in examples}) == 12


def test_unreadable_label_table_beside_class_directories_raises(write_images):
    write_images("{label}/{index}.png")
    Path("set/labels.xlsx").write_bytes(b"truncated")
    with pytest.raises(InputError, match=r"labels\.xlsx may hold labels"):
        load_dataset(folder="set")


def test_ignore_tables_pattern_must_match_a_table(write_images):
    write_images("{label}/{index}.png")
    with pytest.raises(InputError, match=r'"lables\.csv" matches no table'):
        load_dataset(folder="set", ignore_tables="lables.csv")


def test_flat_directory_with_a_table_names_the_table_key(write_images):
    write_images("images/{index}.png")
    write_table("labels.csv", "path,label", [(f"images/{index}.png", label) for index, label in LABELS.items()])
    assert get_labels(load_dataset(get_options(folder="set")[0], folder="set")) == LABELS


def write_long_table(column_name, present=1, absent=0):
    positives = [(f"{index}.png", label, present) for index, label in LABELS.items()]
    negatives = [(f"{index}.png", CLASSES[(index + 1) % 3], absent) for index in LABELS]
    write_table("annotations.csv", f"ImageID,LabelName,{column_name}", negatives + positives)


@pytest.mark.parametrize("column", [("Confidence", 1, 0), ("is_present", "yes", "no"), ("value", 1, -1)])
def test_negative_rows_give_no_label(write_images, column):
    write_images("{index}.png")
    write_long_table(*column)
    assert sorted((get_index(example), example.label) for example in load_with_init().examples) == [*LABELS.items()]


@pytest.mark.parametrize("column", [("checked", 1, 0), ("confidence", 0.9, 0)])
def test_column_that_may_mark_negative_rows_raises_with_its_key(write_images, column):
    write_images("{index}.png")
    write_long_table(*column)
    dataset = load_dataset(get_options(table="set/annotations.csv")[0], table="set/annotations.csv")
    assert sorted((get_index(example), example.label) for example in dataset.examples) == [*LABELS.items()]


@pytest.fixture
def findings_table(write_images):
    write_images("{index}.png")
    rows = [("1.0", "1.0"), ("1.0", ""), ("0.0", "1.0"), ("-1.0", "1.0"), ("", ""), ("0.0", "0.0")]
    write_table("findings.csv", "Path,edema,mass", [(f"{index}.png", *rows[index % 6]) for index in LABELS])
    return "set/findings.csv"


@pytest.mark.parametrize(
    ("finding_values", "expected"),
    [
        ({"-1": "absent"}, {0: "edema;mass", 1: "edema", 2: "mass", 3: "mass", 5: ""}),
        (
            {"-1.0": "present", "empty": "absent"},
            {0: "edema;mass", 1: "edema", 2: "mass", 3: "edema;mass", 4: "", 5: ""},
        ),
        ({"-1": "unlabelled", "empty": "unlabelled"}, {0: "edema;mass", 2: "mass", 5: ""}),
    ],
)
def test_finding_values_define_empty_and_minus_one(findings_table, finding_values, expected):
    labels = get_labels(load_dataset(table=findings_table, label_separator=";", finding_values=finding_values))
    assert labels == {index: expected[index % 6] for index in LABELS if index % 6 in expected}


def test_minus_one_raises_once_with_complete_options(findings_table):
    datasets = [load_dataset(option, table=findings_table) for option in get_options(table=findings_table)]
    assert [get_labels(dataset).get(3) for dataset in datasets] == ["mass", "edema;mass", None]


@pytest.mark.parametrize(("cell", "key"), [("\u22121.0", "-1"), ("-1e0", "-1"), ("u", "U"), ("NA", "NA")])
def test_finding_values_match_other_spellings(findings_table, cell, key):
    table = Path(findings_table)
    table.write_text(table.read_text().replace("-1.0", cell), encoding="utf-8")
    dataset = load_dataset(table=findings_table, label_separator=";", finding_values={key: "present"})
    assert get_labels(dataset)[3] == "edema;mass"


def test_init_accepts_finding_values_as_overrides(findings_table):
    assert get_labels(load_with_init("data.finding_values.-1=present"))[3] == "edema;mass"


def test_finding_values_without_finding_columns_raises(write_images):
    write_images("{index}.png")
    write_table("labels.csv", "path,label", [(f"{index}.png", label) for index, label in LABELS.items()])
    with pytest.raises(InputError, match=r"finding_values: has no effect"):
        load_dataset(table="set/labels.csv", finding_values={"empty": "absent"})


def write_extra_column(name, cells):
    rows = [(f"{index}.png", label, cells.get(index, "")) for index, label in LABELS.items()]
    write_table("labels.csv", f"path,label,{name}", rows)


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("notes", {0: "test"}),
        ("notes", {0: "test", 1: "train"}),
        ("camera", {0: "test"}),
        ("reviewed", dict.fromkeys(range(20), "valid")),
    ],
)
def test_stray_split_words_give_no_splits(write_images, name, cells):
    write_images("{index}.png")
    write_extra_column(name, cells)
    assert load_dataset(table="set/labels.csv").given_splits == {"train"}


def test_partly_filled_split_column_is_used(write_images):
    write_images("{index}.png")
    write_extra_column("subset", dict.fromkeys(range(6), "test"))
    assert get_indices(load_dataset(table="set/labels.csv"), "test") == set(range(6))


def test_many_test_cells_under_another_name_raise(write_images):
    write_images("{index}.png")
    write_extra_column("bucket", dict.fromkeys(range(6), "test"))
    assert get_options(table="set/labels.csv") == [{"data.columns.split": "bucket"}, {"data.columns.split": "none"}]


def test_two_split_columns_that_differ_raise(write_images):
    write_images("{index}.png")
    rows = [
        (f"{index}.png", label, *(("train", "test")[index // 6 == fold] for fold in (0, 1)))
        for index, label in LABELS.items()
    ]
    write_table("labels.csv", "path,label,split_a,split_b", rows)
    assert [option["data.columns.split"] for option in get_options(table="set/labels.csv")] == [
        "split_a",
        "split_b",
        "none",
    ]

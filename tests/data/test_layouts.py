"""Directory layouts, from `init` to the labels that a run would train on."""

import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import kerasrecipes
from kerasrecipes import InputError
from kerasrecipes.data.loader import open_dataset

pytestmark = pytest.mark.usefixtures("in_tmp_path")

CLASSES = ("cat", "dog", "fox")
ROWS = [(image_index, CLASSES[image_index % 3]) for image_index in range(18)]


def write_image(path, seed):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(0, 255, (16, 16, 3), dtype=np.uint8)).save(path)


def write_images(pattern, rows=ROWS):
    for image_index, kind in rows:
        write_image("set/" + pattern.format(n=image_index, kind=kind), image_index)


def write_table(name, header, row, rows=ROWS):
    def format_row(n, kind):
        hot = ",".join(str(int(kind == other_name)) for other_name in CLASSES)
        return row.format(n=n, kind=kind, hot=hot, index=CLASSES.index(kind))

    Path("set", name).parent.mkdir(parents=True, exist_ok=True)
    Path("set", name).write_text("\n".join([*filter(None, [header]), *(format_row(*item) for item in rows)]))


def load_with_init(*overrides, source="set"):
    return open_dataset(kerasrecipes.load_recipe(kerasrecipes.init(source, overrides)))


def get_labels(dataset):
    """Return each image's index and label."""
    return sorted((int(Path(item.path).stem.rpartition("_")[2]), item.label) for item in dataset.examples)


def load_with_option(option):
    """Return the dataset for the command that `init` prints under `option`."""
    with pytest.raises(InputError) as raised:
        kerasrecipes.init("set")
    lines = str(raised.value).splitlines()
    program, command, source, *overrides = shlex.split(lines[1 + [option in text for text in lines].index(True)])
    assert (program, command) == ("kerasrecipes", "init")
    return load_with_init(*overrides, source=source)


TABLES = {
    "one-hot ids": ("train.csv", "image_id,cat,dog,fox", "img_{n},{hot}"),
    "pandas": ("meta/labels.csv", ",filename,breed,width", "{n},img_{n}.png,{kind},16"),
    "unnamed label": ("metadata.csv", "image_id,dx,dx_type", "img_{n},{kind},histo"),
    "name and number": ("labels.tsv", "file\tanimal\tanimal_no", "img_{n}.png\t{kind}\t{index}"),
    "list": ("train.txt", "", "images/img_{n}.png {kind}"),
    "list of ids": ("labels.csv", "", "img_{n};{kind}"),
    "MXNet": ("all.lst", "", "{n}\t{kind}\timages/img_{n}.png"),
    "another machine": ("labels.csv", "path,label", r"C:\Users\anna\images\img_{n}.png,{kind}"),
    "Vertex": ("import.csv", "", "UNASSIGNED,gs://bucket/img_{n}.png,{kind}"),
    "Label Studio": (
        "project-1.csv",
        "annotation_id,annotator,choice,created_at,id,image,lead_time",
        "{n},1,{kind},2024-01-01,{n},/data/upload/1/0a1b2c3d-img_{n}.png,{n}.5",
    ),
    "VIA": (
        "via.csv",
        "filename,file_size,file_attributes,region_count,region_id,region_shape_attributes,region_attributes",
        'img_{n}.png,99,"{{""animal"":""{kind}""}}",0,0,"{{}}","{{}}"',
    ),
    "Hugging Face": ("metadata.jsonl", "", '{{"file_name": "images/img_{n}.png", "label": "{kind}"}}'),
    "lists in cells": ("labels.csv", "image,tags", "img_{n}.png,['{kind}']"),
}


@pytest.mark.parametrize("table_layout", TABLES.values(), ids=TABLES)
def test_init_finds_the_table_in_directory(table_layout):
    write_images("images/img_{n}.png")
    write_table(*table_layout)
    write_table("sample_submission.csv", "image,label", "img_{n}.png,cat")
    assert get_labels(load_with_init()) == ROWS


def test_init_reads_label_studios_json():
    write_images("images/img_{n}.png")
    tasks = [
        {
            "id": n,
            "data": {"image": f"/data/local-files/?d=images/img_{n}.png"},
            "annotations": [{"result": [{"from_name": "animal", "value": {"choices": [kind]}}]}] * (n > 0),
        }
        for n, kind in ROWS
    ]
    Path("set/project.json").write_text(json.dumps(tasks))
    assert get_labels(load_with_init()) == ROWS[1:]


def test_competition_labels_come_from_the_table_and_not_file_names():
    write_images("images/Train_{n}.png", ROWS[:9])
    write_images("images/Test_{n}.png", ROWS[9:])
    with pytest.raises(InputError):
        kerasrecipes.init("set")
    write_table("train.csv", "image_id,cat,dog,fox", "Train_{n},{hot}", ROWS[:9])
    write_table("test.csv", "image_id", "Test_{n}", ROWS[9:])
    assert get_labels(load_with_init()) == get_labels(load_with_init(source="set/images")) == ROWS[:9]


@pytest.mark.parametrize(
    ("images", "name", "header", "row"),
    [
        ("SPLIT/{n}.png", "SPLIT/_classes.csv", "filename, cat, dog, fox", "{n}.png,{hot}"),
        ("images/{n}.png", "meta/SPLIT.txt", "", "{n}.png {kind}"),
        ("SPLIT_images/{n}.png", "SPLIT_labels.csv", "id,label", "{n},{kind}"),
        ("images/{kind}/{n}.png", "meta/SPLIT.txt", "", "{kind}/{n}"),
    ],
)
def test_init_finds_table_for_each_split(images, name, header, row):
    for split, rows in {"train": ROWS[:9], "valid": ROWS[9:12], "test": ROWS[12:]}.items():
        write_images(images.replace("SPLIT", split), rows)
        write_table(name.replace("SPLIT", split), header, row, rows)
    dataset = load_with_init()
    assert get_labels(dataset) == ROWS and dataset.counts == {"train": 9, "validation": 3, "test": 6}


def test_split_directories_apply_with_a_single_table():
    write_images("train/{n}.png", ROWS[:12])
    write_images("test/{n}.png", ROWS[12:])
    write_table("labels.csv", "id,label", "{n},{kind}")
    assert load_with_init().counts["test"] == 6


def test_numbered_classes_take_their_names_from_the_list_beside_them():
    write_images("images/{n}.png")
    write_table("train.txt", "", "images/{n}.png {index}")
    Path("set/classes.txt").write_text("cat\ndog\nfox\n")
    assert get_labels(load_with_init()) == ROWS


def test_several_labels_in_row_need_no_key():
    write_images("images/{n}.png")
    write_table("labels.csv", "id,cat,dog,fox,indoors", "{n},{hot},1")
    Path("set/labels.csv").write_text(Path("set/labels.csv").read_text().removesuffix("1") + "0")
    dataset = load_with_init()
    assert dataset.classes == (*CLASSES, "indoors") and sum(len(item.names) for item in dataset.examples) == 35


def test_init_asks_which_column_holds_the_labels():
    write_images("src/data/images/{n}.png")
    write_image("set/doc/overview.png", 99)
    rows = [f"images/{n}.png   {kind}    {('mono', 'poly')[n % 2]}" for n, kind in ROWS]
    Path("set/src/data/labels.csv").write_text("\n".join(rows))
    assert get_labels(load_with_option('"cat"')) == ROWS


def test_init_asks_which_of_two_tables_holds_the_labels():
    write_images("images/{n}.png")
    write_table("anna's labels.csv", "id,label", "{n},{kind}")
    write_table("first try.csv", "id,label", "{n},{index}")
    assert get_labels(load_with_option("anna")) == ROWS


@pytest.mark.parametrize(
    ("header", "row", "rows"),
    [
        ("file,camera", "{n}.png,{index}x", ROWS),
        ("path,label", "{n}.png,{index}", ROWS[:4]),
        ("file,credit", "{n}.png,by Anna, Ben", ROWS),
    ],
)
def test_unrelated_table_does_not_replace_class_directories(header, row, rows):
    write_images("{kind}/{n}.png")
    write_table("other.csv", header, row, rows)
    assert get_labels(load_with_init()) == ROWS


def test_class_directories_take_subjects_from_table_beside_them():
    write_images("{kind}/{n}.png")
    Path("set/people.csv").write_text("\n".join(["file,patient", *(f"{n}.png,{n // 6}{n % 3}" for n, _ in ROWS)]))
    dataset = load_with_init()
    assert get_labels(dataset) == ROWS
    assert len({(int(Path(item.path).stem) // 6, item.label, item.split) for item in dataset.examples}) == 9


def test_unreadable_table_raises_before_labels_are_inferred_from_names():
    write_images("images/{kind}_{n}.png")
    write_table("labels.csv", "file,label", "{kind}_{n}.png,a,b")
    with pytest.raises(InputError, match=r"labels\.csv:2: expected 2 cells"):
        kerasrecipes.init("set")


@pytest.mark.parametrize("lists", [False, True])
def test_init_offers_each_class_level_and_excludes_an_unrelated_directory(lists):
    directories = {"cat": "tame/cat", "dog": "tame/dog", "fox": "wild/fox"}
    for split, rows in {"train": ROWS[:12], "test": ROWS[12:]}.items():
        write_images(f"dataset/{split}/{{kind}}/{{n}}.png", [(n, directories[kind]) for n, kind in rows])
        if lists:
            lines = (f"{split}/{directories[kind]}/{n}.png, {CLASSES.index(kind)}, 0" for n, kind in rows)
            Path(f"set/dataset/{split}.txt").write_text("\n".join(lines))
    write_image("set/dataset/icons/tame/cat/99.png", 99)
    write_image("set/samples/98.png", 98)
    dataset = load_with_option("3 classes")
    assert get_labels(dataset) == ROWS and dataset.counts["test"] == 6
    outermost = open_dataset(kerasrecipes.load_recipe({"data": {"folder": "set/dataset"}}))
    assert outermost.classes == ("tame", "wild") and "data.level=2 gives 3 classes" in " ".join(outermost.notes)


@pytest.mark.parametrize(("outer", "inner"), [("", "pets/"), ("pets/", "pets/pets/"), ("", "archive/pets/")])
def test_nested_copy_is_deduplicated(outer, inner):
    write_images(outer + "{kind}/{n}.png")
    write_images(inner + "{kind}/{n}.png")
    assert get_labels(load_with_init()) == ROWS


def test_nested_copy_with_splits_is_deduplicated():
    write_images("train/{kind}/{n}.png", ROWS[:12])
    write_images("test/{kind}/{n}.png", ROWS[12:])
    shutil.copytree("set", "copy")
    shutil.move("copy", "set/pets")
    dataset = load_with_init()
    assert get_labels(dataset) == ROWS and dataset.counts["test"] == 6


def test_init_raises_for_repeated_classes_with_other_images():
    write_images("{kind}/{n}.png", ROWS[:12])
    write_images("more/{kind}/{n}.png", ROWS[12:])
    assert get_labels(load_with_option("To add")) == ROWS


@pytest.mark.parametrize("name", ["shipping_label", "labels", "annotations", "invoice_label", "mask", "ground truth"])
def test_class_of_flat_images_is_not_detected_as_masks(name):
    for index, kind in enumerate(("invoice", name)):
        for image_index in range(4):
            page = Image.new("L", (16, 16), 255)
            page.paste(0, (image_index, 0, image_index + 3, 5 + 8 * index))
            Path("set", kind).mkdir(parents=True, exist_ok=True)
            page.save(f"set/{kind}/{image_index}.png")
    dataset = load_with_init()
    assert set(dataset.classes) == {"invoice", name} and len(dataset.examples) == 8


@pytest.mark.parametrize(
    ("column_name", "value", "task"),
    [
        ("label", lambda n: n * 0.37, "regression"),
        ("age", lambda n: 20 + n // 2, "regression"),
        ("target", lambda n: n * n, "regression"),
        ("label", lambda n: n // 2, None),
        ("class_id", lambda n: 100 * (n // 2), None),
        ("score", lambda n: n % 4 / 3, None),
    ],
)
def test_init_proposes_regression_for_measurements_only(column_name, value, task):
    write_images("images/{n}.png", [(n, "") for n in range(30)])
    Path("set/labels.csv").write_text("\n".join([f"file,{column_name}", *(f"{n}.png,{value(n)}" for n in range(30))]))
    assert kerasrecipes.load_recipe(kerasrecipes.init("set")).data.task == task


def test_label_table_takes_precedence_over_image_directories():
    for image_index, _ in ROWS:
        write_image(f"set/{('berlin', 'paris')[image_index % 2]}/{image_index}.png", image_index)
    write_table("ground_truth.csv", "file,finding", "{n}.png,{kind}")
    assert get_labels(load_with_init()) == ROWS


def test_init_asks_whether_spaces_separate_tags():
    write_images("images/{n}.png")
    write_table("train.csv", "id,tags", "{n},{kind} outdoors")
    assert load_with_option("If spaces").classes == (*CLASSES, "outdoors")

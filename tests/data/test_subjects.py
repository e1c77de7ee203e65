"""Subject identifiers in columns, directories and file names, through `open_dataset`."""

import csv
import random
import shlex
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from kerasrecipes.data.ambiguity import AmbiguityError, format_options
from kerasrecipes.data.loader import open_dataset
from kerasrecipes.errors import InputError
from kerasrecipes.training.recipe_loader import load_recipe

NAMES = [first + last for first in ("an", "be", "cla", "do", "eli", "fa") for last in ("na", "ra", "mi", "lo")]


def write_noise(path, seed, size=16):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(0, 256, (16, 16, 3), dtype=np.uint8)
    Image.fromarray(pixels).resize((size, size), Image.Resampling.NEAREST).save(path)


def write_table(directory, rows):
    with (directory / "labels.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return directory / "labels.csv"


@pytest.fixture
def write_subjects(tmp_path):
    """Write `shot_count` images for each subject. Each column is a function of the subject and shot indices."""

    def write(path=lambda s, i: f"{100 * s + i}.png", label=lambda s, i: "ab"[s % 2], shot_count=3, **columns):
        rows, subject_by_path = [], {}
        for subject in range(len(NAMES)):
            for shot in range(shot_count):
                functions = {"path": path, "label": label, **columns}
                rows.append({name: function(subject, shot) for name, function in functions.items()})
                write_noise(tmp_path / rows[-1]["path"], (subject, shot))
                subject_by_path[str(tmp_path / rows[-1]["path"])] = subject
        return write_table(tmp_path, rows), subject_by_path

    return write


def assert_grouped_by_subject(dataset, subject_by_path):
    """Assert that the groups are exactly the subjects, each in one split, and that no split is empty."""
    rows = {(subject_by_path[example.path], example.group, example.split) for example in dataset.examples}
    subjects, groups, splits = map(set, zip(*rows, strict=True))
    assert None not in groups
    assert len(rows) == len(subjects) == len(groups)
    assert splits == {"train", "validation", "test"}


def open_with_option(data, option):
    return open_dataset(load_recipe({"data": data}, shlex.split(format_options([option]).splitlines()[-1])))


@pytest.mark.parametrize(
    ("label", "settings"),
    [
        (lambda s, i: 20.5 + 7 * s % 24, {"task": "regression"}),
        (lambda s, i: ";".join(tag for bit, tag in enumerate("abcde") if s + 1 >> bit & 1), {"label_separator": ";"}),
        (lambda s, i: f"{'ab'[s % 2]}{s}", {"relabel": {"a*": "a", "b*": "b"}}),
        (lambda s, i: "ab"[s % 2] if s > 3 else f"rare{s}", {"drop": [f"rare{index}" for index in range(4)]}),
        (lambda s, i: "ab"[s % 2] if s > 3 else f"rare{s}", {}),
    ],
    ids=["regression", "multi_label", "relabel", "drop", "long_tail"],
)
@pytest.mark.parametrize("column", ["patient_id", "cow_id"])
def test_subjects_are_grouped_when_most_labels_have_one_subject(write_subjects, open_data, label, settings, column):
    table, subject_by_path = write_subjects(label=label, **{column: lambda s, i: f"p{s}"})
    assert_grouped_by_subject(open_data(table=table, **settings), subject_by_path)


@pytest.mark.parametrize(
    "columns",
    [
        {"group": lambda s, i: "", "animal_id": lambda s, i: f"a{s}", "video": lambda s, i: f"v{2 * s + i // 2}"},
        {"cow_id": lambda s, i: s, "video": lambda s, i: f"v{2 * s + i // 2}"},
        {"cow_id": lambda s, i: 50 + s, "video": lambda s, i: 1 + i // 2},
        {"mouse": lambda s, i: f"m{s}"},
        {"patient": lambda s, i: s, "lesion": lambda s, i: 1 + i // 2},
        {"patient": lambda s, i: s if i < 2 else "NA", "lesion_id": lambda s, i: f"x{s}" if i else ""},
        {"patient": lambda s, i: (s, f"{s:03}", f"{s}.0")[i]},
        {"patient": lambda s, i: s, "age": lambda s, i: s // 4, "device_id": lambda s, i: 7 * s % 11},
        {"patient": lambda s, i: s, "study_id": lambda s, i: s // 8, "session": lambda s, i: ("am", "pm", "night")[i]},
    ],
    ids=[
        "nested",
        "unknown_noun",
        "counter",
        "no_suffix",
        "local_lesions",
        "partial",
        "spellings",
        "attributes",
        "cohorts",
    ],
)
def test_identifier_columns_are_joined_by_their_values(write_subjects, open_data, columns):
    table, subject_by_path = write_subjects(**columns)
    assert_grouped_by_subject(open_data(table=table), subject_by_path)


@pytest.mark.parametrize(
    "template",
    [
        "{label}/patient{s:05}/study1/view{i}.png",
        "{label}/north/ward/Patient {s}/{i}.png",
        "{label}/sub-{s:02}/anat/{i}.png",
        "{label}/P{s:03}/{i}.png",
        "{label}/{s}/{i}.png",
        "{label}/{name}/session{half}/{i}.png",
        "{label}/person{s}_virus_{i}.png",
        "{label}/IM-{s:04}-{i:04}.png",
        "{label}/{s}_l{i}.png",
        "{label}/{i}_k{s}.png",
    ],
)
@pytest.mark.parametrize("source", ["folder", "table"])
def test_subjects_are_found_in_paths(write_subjects, open_data, tmp_path, template, source):
    table, subject_by_path = write_subjects(
        lambda s, i: template.format(label="ab"[s % 2], s=s, i=i, half=1 + i // 2, name=NAMES[s])
    )
    assert_grouped_by_subject(open_data(**{source: table if source == "table" else tmp_path}), subject_by_path)


@pytest.mark.parametrize(
    "template",
    [
        "{label}/{n}_{label}.png",
        "{label}/IMG_{n:04}.png",
        "{label}/{index}_{n}.png",
        "{label}/clip_{n}.png",
        "{label}/batch_{batch}/{n}.png",
        "{label}/{n}_224x224.png",
    ],
)
def test_serial_numbers_in_paths_group_nothing(write_subjects, open_data, tmp_path, template):
    write_subjects(lambda s, i: template.format(label="ab"[s % 2], index=s % 2, n=s // 2 * 3 + i, batch=s // 2))
    assert not any(example.group for example in open_data(folder=tmp_path).examples)


def test_attribute_codes_and_hash_shards_group_nothing(write_subjects, open_data):
    table, _ = write_subjects(
        lambda s, i: f"{s + 10}/{s + 10}{i:014x}.png", lambda s, i: "ab"[i % 2], zip_code=lambda s, i: s
    )
    assert not any(example.group for example in open_data(table=table).examples)


def test_serial_codes_are_subjects_although_their_labels_vary(write_subjects, open_data):
    table, subject_by_path = write_subjects(label=lambda s, i: "ab"[i % 2], mouse=lambda s, i: f"m{s}")
    assert_grouped_by_subject(open_data(table=table), subject_by_path)


def test_directories_named_after_a_regression_target_group_nothing(write_subjects, open_data):
    table, _ = write_subjects(lambda s, i: f"{s}/{i}.png", lambda s, i: s)
    assert not any(example.group for example in open_data(table=table, task="regression").examples)


def test_a_regression_with_few_subjects_keeps_the_split_fractions(write_subjects, open_data):
    table, _ = write_subjects(label=lambda s, i: 7 * s % 24, shot_count=8, patient_id=lambda s, i: s)
    assert open_data(table=table, task="regression").counts == pytest.approx(
        {"train": 134, "validation": 19, "test": 38}, abs=12
    )


def test_a_list_of_columns_joins_rows_that_share_any_value(write_subjects, open_data):
    table, subject_by_path = write_subjects(left=lambda s, i: f"{s}-{i // 2}", right=lambda s, i: f"{s}-{i > 0}")
    assert_grouped_by_subject(open_data(table=table, columns={"group": ["left", "right"]}), subject_by_path)


def test_a_nested_identifier_leaves_the_fingerprint_unchanged(write_subjects, open_data):
    table, _ = write_subjects(patient_id=lambda s, i: f"P{s}", lesion_id=lambda s, i: f"a{2 * s + i // 2}")
    assert open_data(table=table).fingerprint == open_data(table=table, columns={"group": "patient_id"}).fingerprint


def test_crossed_identifiers_raise_with_valid_options(write_subjects):
    table, subject_by_path = write_subjects(patient=lambda s, i: s, session=lambda s, i: f"day {50 + (s + i) % 9}")
    with pytest.raises(AmbiguityError, match='"patient", "session" leaves 1 group') as error:
        open_dataset(load_recipe({"data": {"table": table}}))
    by_patient, by_session, ungrouped = (open_with_option({"table": table}, option) for option in error.value.options)
    assert_grouped_by_subject(by_patient, subject_by_path)
    assert len({example.group for example in by_session.examples}) == 9
    assert {example.group for example in ungrouped.examples} == {None}
    assert any("group nothing: session" in note for note in by_patient.notes)


@pytest.mark.parametrize("path", ["{label}/patient{n}/{s}-{i}.png", "{label}/video{n}_frame_{s}0{i}.png"])
def test_one_subject_for_each_class_raises(write_subjects, open_data, tmp_path, path):
    write_subjects(lambda s, i: path.format(label="abc"[s % 3], n=s % 3, s=s, i=i), lambda s, i: "abc"[s % 3])
    with pytest.raises(AmbiguityError, match="one group for each of the classes"):
        open_data(folder=tmp_path)


def test_copies_that_chain_all_subjects_together_raise(write_subjects, open_data, tmp_path):
    table, _ = write_subjects(patient_id=lambda s, i: s)
    for subject in range(1, len(NAMES)):
        write_noise(tmp_path / f"{100 * subject + 2}.png", (subject - 1, 0), size=32)
    with pytest.raises(AmbiguityError, match="together with the copies of images leaves 1 group"):
        open_data(table=table)


def test_directories_that_may_be_subjects_or_subclasses_raise(write_subjects, tmp_path):
    _, subject_by_path = write_subjects(lambda s, i: f"{'ab'[s % 2]}/{NAMES[s]}/{i}.png")
    with pytest.raises(AmbiguityError, match="name subjects") as error:
        open_dataset(load_recipe({"data": {"folder": tmp_path}}))
    grouped, ungrouped = (open_with_option({"folder": tmp_path}, option) for option in error.value.options)
    assert_grouped_by_subject(grouped, subject_by_path)
    assert {example.group for example in ungrouped.examples} == {None}


def test_an_unknown_identifier_name_is_an_error(write_subjects, open_data):
    table, _ = write_subjects(cow=lambda s, i: s)
    with pytest.raises(InputError, match=r'no identifier "cows"\. Did you mean "cow"'):
        open_data(table=table, split={"groups": ["cows"]})


def test_the_summary_has_two_lines_and_the_details_have_the_paths(write_subjects, open_data, tmp_path):
    table, _ = write_subjects(patient_id=lambda s, i: s, camera_id=lambda s, i: f"cam{5 + s % 3}")
    write_noise(tmp_path / "1.png", (0, 0), size=32)
    dataset = open_data(table=table)
    grouped, unused = dataset.notes
    assert '72 images form 24 groups by "patient_id"; 2 images are copies of 1 original' in grouped
    assert "camera_id" in unused
    assert str(tmp_path / "1.png") in " ".join(dataset.grouping_details)


@pytest.mark.parametrize("seed", range(20))
def test_no_subject_is_in_two_splits_under_random_structures(tmp_path, open_data, seed):
    """Subjects are marked by a column, a directory or a file name, among nested identifiers, copies and attributes."""
    generator = random.Random(seed)
    task = generator.choice([{}, {"task": "regression"}, {"label_separator": ";"}])
    subject_column = generator.choice(["patient_id", "Subject", "animal_id", "cow_id", "group", None, None])
    templates = ["patient{s}/study{visit}/{n}.png", "x/case_{s}/y/{n}.png", "P{s:03}/{n}.png", "subject{s}-{n}.png"]
    template = "{n}.png" if subject_column else generator.choice(templates)
    other_columns = generator.sample(["video", "session", "width", "clip_id"], generator.randint(0, 4))
    rows, subject_by_path = [], {}
    for subject in range(generator.randint(20, 30)):
        if "task" in task:
            label = round(generator.uniform(0, 90), 1)
        else:
            label = ";".join(generator.sample("abcd", generator.randint(1, 2))) if task else "abc"[subject % 3]
        for shot in range(generator.randint(2, 5)):
            visit = 1 + shot // 2
            path = template.format(s=subject, visit=visit, n=len(rows))
            cells = {
                "video": f"v{9 * subject + visit}",
                "session": visit,
                "width": generator.randrange(20),
                "clip_id": "",
            }
            row = {"path": path, "label": label, **{name: cells[name] for name in other_columns}}
            is_copy = shot > 0 and generator.random() < 0.3
            write_noise(tmp_path / path, (seed, subject, 0 if is_copy else shot), generator.choice([16, 32]))
            # A copy may lack its identifier, and is then linked to its subject through the pixels alone.
            rows.append(row | ({subject_column: "" if is_copy else f"s{subject}"} if subject_column else {}))
            subject_by_path[Path(tmp_path, path)] = subject
    generator.shuffle(rows)
    dataset = open_data(table=write_table(tmp_path, rows), split={"seed": seed}, **task)
    splits_by_subject = defaultdict(set)
    for example in dataset.examples:
        splits_by_subject[subject_by_path[Path(example.path)]].add(example.split)
    assert Counter(map(len, splits_by_subject.values())).keys() == {1}
    assert dataset.counts["test"] / len(rows) == pytest.approx(0.2, abs=0.12)


def test_a_numbered_identifier_joins_rows_that_lack_the_wider_one(write_subjects):
    """`l7_1` ends in a counter, but is unique across patients, so it links the rows without a patient_id."""
    table, subject_by_path = write_subjects(
        shot_count=6, patient_id=lambda s, i: f"p{s}" * (i < 4), lesion_id=lambda s, i: f"l{s}_{i // 3}"
    )
    assert_grouped_by_subject(open_dataset(load_recipe({"data": {"table": table}})), subject_by_path)

import hashlib
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps

import kerasrecipes
from kerasrecipes.data import signatures
from kerasrecipes.data.dataset import Example
from kerasrecipes.data.loader import open_dataset
from kerasrecipes.data.splits.assignment import create_folds
from kerasrecipes.data.splits.file_stems import find_stems
from kerasrecipes.data.splits.near_duplicates import find_copies, find_shared_layouts
from kerasrecipes.system.csv_io import read_csv


def create_photo(index):
    coarse = np.random.default_rng(index).integers(0, 256, (9, 12, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((200, 150), Image.Resampling.BICUBIC)


def save_image(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)


def write_copies(directory, indices):
    for index in indices:
        image, stem = create_photo(index), f"{'ab'[index % 2]}/{index}"
        save_image(image, directory / f"{stem}-p.jpg", quality=90)
        save_image(image.resize((64, 64)), directory / f"{stem}-q.webp", quality=50, method=0)
        save_image(ImageOps.mirror(image.convert("L")).reduce(2), directory / f"{stem}-r.png")
    return directory


def get_splits_by_original(dataset):
    splits = defaultdict(set)
    for example in dataset.examples:
        splits[Path(example.path).name.partition("-")[0]].add(example.split)
    return splits


def test_copies_share_a_split_and_a_fold_unless_groups_is_stated(tmp_path, open_data):
    dataset = open_data(folder=write_copies(tmp_path, range(20)))
    assert dataset.counts == {"train": 42, "validation": 6, "test": 12}
    assert "60 images are copies of 20 originals" in dataset.notes[0]
    assert not dataset.leaked
    for variant in (dataset, *create_folds(dataset, 3, 0)):
        assert max(map(len, get_splits_by_original(variant).values())) == 1
    stated = open_data(folder=tmp_path, split={"groups": "stated"})
    assert max(map(len, get_splits_by_original(stated).values())) > 1
    assert not stated.notes


def test_copies_that_were_padded_or_cropped_to_a_square_share_a_split(tmp_path, open_data):
    for index in range(12):
        image, stem = create_photo(index).rotate(90 * (index % 3), expand=True), f"{'ab'[index % 2]}/{index}"
        save_image(image, tmp_path / f"{stem}-p.jpg")
        save_image(ImageOps.fit(image, (96, 96)), tmp_path / f"{stem}-q.jpg")
        save_image(ImageOps.pad(image, (160, 160), color=("black", "white")[index % 2]), tmp_path / f"{stem}-r.jpg")
    assert "36 images are copies of 12 originals" in open_data(folder=tmp_path).notes[0]


def test_only_new_images_get_signatures_and_few_splits_change(tmp_path, open_data, monkeypatch):
    before = get_splits_by_original(open_data(folder=write_copies(tmp_path, range(30))))
    computed, compute_signature = [], signatures._compute_signature
    monkeypatch.setattr(
        signatures, "_compute_signature", lambda example: computed.append(example) or compute_signature(example)
    )
    after = get_splits_by_original(open_data(folder=write_copies(tmp_path, [30])))
    assert len(computed) == 3
    assert sum(before[name] != after[name] for name in before) <= 2


def test_forms_that_share_a_layout_are_not_copies(tmp_path, open_data):
    random = np.random.default_rng(0)
    for index in range(60):
        page = Image.new("L", (200, 260), 255)
        draw = ImageDraw.Draw(page)
        draw.rectangle((10, 10, 190, 40), fill=60)
        for top in range(60, 240, 25 + 10 * (index % 2)):
            draw.rectangle((10, top, 190, top + 20), outline=0)
            draw.text((14, top + 4), str(random.integers(10**6)), fill=0)
        save_image(page, tmp_path / "ab"[index % 2] / f"{index}.png")
    dataset = open_data(folder=tmp_path)
    assert dataset.counts == {"train": 42, "validation": 6, "test": 12}
    assert sum(bool(example.original_id) for example in dataset.examples) <= 4


def create_example(pixels, label, origin):
    pixels = np.asarray(pixels).clip(0, 255).astype(np.uint8)
    return Example(str(origin), label, "train", hashlib.sha256(pixels.tobytes()).hexdigest(), lambda: pixels)


def create_frames(scene, labels, max_shift=0):
    generator, pixels = np.random.default_rng(scene), np.asarray(create_photo(scene).convert("L").resize((64, 64)))
    corners = generator.integers(max_shift + 1, size=(len(labels), 2))
    return [
        create_example(pixels[top : top + 48, left : left + 48] + generator.normal(0, 3, (48, 48)), label, scene)
        for label, (top, left) in zip(labels, corners, strict=True)
    ]


def count_origins(clusters):
    return sorted(sorted(Counter(example.path for example in cluster).items()) for cluster in clusters)


@pytest.mark.parametrize("max_shift", [0, 4])
@pytest.mark.parametrize("frame_counts", [(120,) * 6, (400, 150, 110, 300)])
def test_frames_of_each_scene_form_one_cluster(frame_counts, max_shift):
    scenes = [create_frames(scene, "ab"[scene % 2] * count, max_shift) for scene, count in enumerate(frame_counts)]
    clusters = find_copies([frame for frames in scenes for frame in frames])
    assert count_origins(clusters) == [[(str(scene), count)] for scene, count in enumerate(frame_counts)]


def test_scenes_with_per_frame_labels_form_clusters():
    clusters = find_copies([frame for scene in range(8) for frame in create_frames(scene, "ab" * 55)])
    assert count_origins(clusters) == [[(str(scene), 110)] for scene in range(8)]


@pytest.mark.parametrize("labels", [("a" * 40, "b" * 40), ("ab" * 20, "ab" * 20)])
def test_two_fixed_cameras_are_shared_layouts(labels):
    examples = [*create_frames(0, labels[0]), *create_frames(1, labels[1])]
    assert find_copies(examples) == []
    assert count_origins(find_shared_layouts(examples)) == [[("0", 40)], [("1", 40)]]


@pytest.mark.parametrize("max_shift", [0, 4])
@pytest.mark.parametrize("labels", [("a" * 60, "b" * 60), ("ab" * 30, "ab" * 30), ("a" * 12, "b" * 12)])
def test_unjoined_frames_get_a_note_without_paths(tmp_path, open_data, labels, max_shift):
    frames = [*create_frames(0, labels[0], max_shift), *create_frames(1, labels[1], max_shift)]
    for index, frame in enumerate(frames):
        save_image(Image.fromarray(frame.read()), tmp_path / frame.label / f"{index}.png")
    dataset = open_data(folder=tmp_path)
    assert any(f"{len(frames)} similar images are split as independent" in note for note in dataset.notes)
    assert str(tmp_path) not in "".join(dataset.notes)


def test_identical_files_are_counted_in_one_note_and_named_in_the_details(tmp_path, open_data):
    for index in range(12):
        save_image(create_photo(index), tmp_path / "train" / "ab"[index % 2] / f"{index}.png")
    save_image(create_photo(0), tmp_path / "test" / "b" / "duplicate.png")
    dataset = open_data(folder=tmp_path)
    assert [note.count("found 1") for note in dataset.notes if "Identical" in note] == [2]
    assert str(tmp_path) not in "".join(dataset.notes)
    assert sum("identical images" in line and "duplicate.png" in line for line in dataset.grouping_details) == 2


def test_flips_of_few_originals_at_two_sizes_form_one_cluster_each():
    examples = [
        create_example(np.rot90(pixels[::step], turns) + offset, "ab"[original % 2], original)
        for original in range(4)
        for size in (32, 64)
        for pixels in [np.asarray(create_photo(original).convert("L").resize((size, size))) * 0.9]
        for step in (1, -1)
        for turns in range(4)
        for offset in (0, 20)
    ]
    assert count_origins(find_copies(examples)) == [[(str(original), 32)] for original in range(4)]


def test_line_scan_frames_that_share_only_a_column_profile_are_not_copies():
    generator, examples = np.random.default_rng(0), []
    for index in range(60):
        profile = np.random.default_rng(index // 3).uniform(40, 200, 12).repeat(4)
        examples.append(
            create_example(profile + generator.normal(0, 8, (12, 12)).repeat(4, 0).repeat(4, 1), "a", index)
        )
    copy = create_example(Image.fromarray(examples[0].read()).resize((64, 64)), "a", "copy")
    assert count_origins(find_copies([*examples, copy])) == [[("0", 1), ("copy", 1)]]


def test_fashion_mnist_images_are_not_grouped():
    dataset = open_dataset(kerasrecipes.load_recipe("quickstart"))
    original_counts = Counter(example.original_id for example in dataset.examples if example.original_id)
    assert original_counts.total() < 0.02 * len(dataset.examples)
    assert "similar images" not in "".join(dataset.notes)


def test_given_splits_are_kept_and_a_leak_free_score_is_reported(tmp_path, scratch):
    for index in range(24):
        save_image(
            create_photo(index),
            tmp_path / "set" / ("train" if index < 16 else "test") / "ab"[index % 2] / f"{index}.jpg",
        )
    for index in range(3):
        save_image(create_photo(index).reduce(2), tmp_path / "set" / "test" / "ab"[index % 2] / f"leak{index}.png")
    run = kerasrecipes.run(scratch, {"data.folder": tmp_path / "set", "training.epochs": 1}, out=tmp_path / "run")
    rows = [row for row in read_csv(run.folder / "predictions.csv") if row["split"] == "test"]
    is_correct = [row["label"] == row["predicted"] for row in rows if not Path(row["path"]).name.startswith("leak")]
    clean = run.result.test_without_leaks
    assert (run.result.test.count, clean.count, clean.accuracy) == (11, 8, np.mean(is_correct))
    for text in (repr(run), (run.folder / "report.html").read_text()):
        assert "Without the 3 leaked test images" in text


def test_validation_is_created_although_every_group_is_in_the_given_test_split(tmp_path, open_data):
    rows = "path,label,split,group\n"
    for index in range(60):
        save_image(create_photo(index), tmp_path / f"{index}.jpg")
        rows += f"{index}.jpg,{'ab'[index % 2]},{'train' if index < 40 else 'test'},{index % 20}\n"
    (tmp_path / "table.csv").write_text(rows)
    dataset = open_data(table=tmp_path / "table.csv")
    trained, validated = ({example.group for example in dataset.split(name)} for name in ("train", "validation"))
    assert validated
    assert not trained & validated
    assert len(dataset.leaked) == 20


def find_stem_paths(paths, other_count=20):
    paths = [*paths, *(f"{label}/other{index}.jpg" for label in "ab" for index in range(other_count))]
    examples = [Example(path, Path(path).parent.name, "train", path, bytes) for path in paths]
    return [[example.path for example in group] for group in find_stems(examples)]


@pytest.mark.parametrize(
    "names",
    [
        ["IMG_1_jpg.rf.0a1b.jpg", "IMG_1_jpg.rf.9f8e.jpg", "IMG_1_JPG_jpg.rf.77aa.jpg"],
        ["7.png", "7_aug0.png", "7_aug_1_4821.png", "aug_7.png", "7_flipped_rot90.png", "7 - Copy (2).png"],
        ["rose.jpg", "rose-300x200.jpg", "rose@2x.png", "aug_3_rose.jpg", "Copy of rose.jpg", "rose_180deg.jpg"],
        ["aug_12_3456.jpeg", "aug_12_987.jpeg"],
        ["cat.jpg", "a_original_cat.jpg_0b2f6d1c-1111-4222-8333-123456789abc.jpg"],
        ["clip_mp4-3_jpg.rf.0a.jpg", "clip_mp4-14_jpg.rf.1b.jpg"],
    ],
)
def test_augmented_file_names_map_to_their_original(names):
    paths = [f"a/{name}" for name in names]
    assert find_stem_paths(paths) == [paths]


def test_tiles_of_a_slide_are_grouped_across_classes():
    paths = ["a/10253_idx5_x1351_y1101_class0.png", "b/10253_idx5_x51_y11_class1.png"]
    assert find_stem_paths(paths) == [paths]


@pytest.mark.parametrize(
    "paths",
    [
        ["a/1_jpg.rf.0a.jpg", "b/1_jpg.rf.1b.jpg"],
        ["a/cat_1.jpg", "a/cat_2.jpg", "a/cat (3).jpg", "a/cat.jpg", "a/IMG_2020_1.jpg", "a/IMG_2020_2.jpg"],
        ["train/a/blur_1.jpg", "test/a/blur_1.jpg"],
        [f"a/pizza_slice_{index}.jpg" for index in range(50)],
        [f"a/wheat_crop_{index}.jpg" for index in range(50)],
    ],
)
def test_serial_numbers_in_file_names_group_nothing(paths):
    assert find_stem_paths(paths) == []

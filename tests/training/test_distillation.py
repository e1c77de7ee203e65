import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import Image
from run_helpers import Interrupt, assert_same_weights

import kerasrecipes
from kerasrecipes.data.loader import open_dataset
from kerasrecipes.data.pixel_loader import load_pixels
from kerasrecipes.images.augmentation import augment_images
from kerasrecipes.recipe.serialization import serialize_recipe
from kerasrecipes.storage.cache import open_store
from kerasrecipes.system.csv_io import read_csv, write_csv
from kerasrecipes.tasks import create_task
from kerasrecipes.training.distillation import DistillationTargets, Teacher

pytestmark = pytest.mark.usefixtures("in_tmp_path")
LAYERS = {"layers": [{"Conv2D": {"filters": 4, "kernel_size": 3}}]}
SHORT_TRAINING = {"epochs": 4, "batch_size": 8, "learning_rate": 0.05}


def write_images(directory, count, seed):
    """Write smooth images, so that resized copies are detectable. The classes cycle through red, green and blue."""
    for index in range(count):
        coarse = np.random.default_rng([seed, index]).integers(0, 160, (6, 6, 3), dtype=np.uint8)
        coarse[..., index % 3] += 90
        path = directory / ("red", "green", "blue")[index % 3] / f"{seed}x{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(coarse).resize((64, 64), Image.BICUBIC).save(path)


@pytest.fixture(scope="module")
def teacher_project(tmp_path_factory):
    directory = tmp_path_factory.mktemp("original")
    write_images(directory / "photos", 36, seed=1)
    write_images(directory / "more", 12, seed=2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERASRECIPES_CACHE", str(tmp_path_factory.mktemp("cache")))
        data = {"folder": directory / "photos", "image_size": 12, "split": {"seed": 5}}
        kerasrecipes.run({"data": data, "model": LAYERS, "training": SHORT_TRAINING}, out=directory / "teacher")
    return directory


@pytest.fixture
def student_recipe(teacher_project, tmp_path):
    shutil.copytree(teacher_project, tmp_path / "project")
    return {
        "data": {"folder": "project/photos", "unlabelled": "project/more", "image_size": 8},
        "model": LAYERS | {"teacher": "project/teacher"},
        "augment": {"rotation": 40, "brightness": 0.5, "views": 2},
        "training": SHORT_TRAINING,
    }


def read_splits(run):
    return {row["hash"]: row["split"] for row in read_csv(Path(run) / "splits.csv")}


def assert_targets_blend(recipe, teacher):
    dataset = open_dataset(recipe := kerasrecipes.load_recipe(recipe))
    task, examples = create_task(dataset.classes, dict(recipe.data)), dataset.training_examples
    with open_store() as store:
        targets = DistillationTargets(Teacher(recipe, dataset, store), dataset, task, (0, 1))
        actual = targets(np.arange(len(examples)), 1)
    pixels = load_pixels(examples, teacher.result.model.format)
    view = augment_images(pixels, [example.digest for example in examples], recipe.augment, recipe.seed, 1)
    predictions, labels = teacher.model.predict_on_batch(view), task.compute_targets(dataset.split("train"))
    assert (
        np.abs(predictions - teacher.model.predict_on_batch(pixels)).max() > 0.01 and len(examples) == len(labels) + 12
    )
    expected = np.concatenate([(predictions[:-12] + labels) / 2, predictions[-12:]])
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


def test_targets_blend_the_teachers_prediction_for_the_same_view_with_the_label(student_recipe):
    assert_targets_blend(student_recipe, kerasrecipes.load("project/teacher"))


@pytest.mark.parametrize(
    ("kind", "labels"), [({"task": "regression"}, (100, 130, 170)), ({"label_separator": ";"}, ("a;b", "b", "c"))]
)
def test_regression_and_multi_label_targets_are_distilled(student_recipe, kind, labels):
    labelled_directories = zip(sorted(Path("project/photos").iterdir()), labels, strict=True)
    write_csv(
        Path("t.csv"),
        ("path", "label"),
        ((path, label) for directory, label in labelled_directories for path in directory.iterdir()),
    )
    data = {"table": "t.csv", "image_size": 8} | kind
    teacher = kerasrecipes.run({"data": data, "model": LAYERS, "training": SHORT_TRAINING}, out="other")
    recipe = student_recipe | {"data": data | {"unlabelled": "project/more"}, "model": LAYERS | {"teacher": "other"}}
    assert_targets_blend(recipe, teacher)
    with pytest.raises(kerasrecipes.InputError, match="and this recipe for one label"):
        kerasrecipes.run(student_recipe, {"model.teacher": "other"})


def test_unlabelled_images_override_wrong_labels(student_recipe):
    shutil.rmtree("project/more")
    write_images(Path("project/more"), 90, seed=3)
    for class_name in ("red", "green"):  # the only labels that it trains on are swapped
        Path("project/photos", class_name).rename(f"project/{class_name}")
    Path("project/red").rename("project/photos/green"), Path("project/green").rename("project/photos/red")
    run = kerasrecipes.run(student_recipe, {"data.limit": {"train": 3}, "phases.train.keep": "last"})
    predictions = run.predict("project/more")
    assert np.mean([prediction.label == Path(prediction.path).parent.name for prediction in predictions]) > 0.9


def test_no_held_out_image_or_copy_of_one_is_among_the_unlabelled(student_recipe):
    rows = read_csv(Path("project/teacher/splits.csv"))
    train, validation, test = (
        [row["path"] for row in rows if row["split"] == split] for split in ("train", "validation", "test")
    )
    shutil.copy(train[0], "project/more/trained.png")
    shutil.copy(validation[0], "project/more/same.png")
    Image.open(test[0]).resize((50, 50)).save("project/more/smaller.jpg")
    Image.open(test[1]).transpose(Image.FLIP_LEFT_RIGHT).save("project/more/mirrored.png")
    Image.open(test[2]).crop((0, 0, 20, 30)).save(f"project/more/{Path(test[2]).stem}_crop1.png")
    shutil.move(Path("project/photos", *Path(test[3]).parts[-2:]), "project/more/no_longer_labelled.png")
    Path("project/more/broken.jpg").write_text("not an image")
    for overrides in ({}, {"data.limit": {"validation": 1, "test": 1}}):
        dataset = open_dataset(kerasrecipes.load_recipe(student_recipe, overrides))
        assert sorted(Path(example.path).stem for example in dataset.unlabelled) == sorted(f"2x{n}" for n in range(12))
        assert "Left out 5 unlabelled" in dataset.notes[-1] and dataset.skipped[0].path.endswith("broken.jpg")


@pytest.mark.slow
def test_student_keeps_the_splits_and_resumes_after_a_move_from_the_cache(student_recipe):
    assert "labels 12 more images" in repr(kerasrecipes.plan(student_recipe))
    uninterrupted = kerasrecipes.run(student_recipe, out="uninterrupted")
    counts = uninterrupted.result.counts
    assert read_splits("uninterrupted") == read_splits("project/teacher")
    assert uninterrupted.result.features_computed == 2 * (counts["train"] + counts["unlabelled"])
    with pytest.raises(KeyboardInterrupt):
        kerasrecipes.run(student_recipe, out="project/student", callbacks=[Interrupt(1)])
    Path("project").rename("moved")
    paths = {"data.folder": "moved/photos", "data.unlabelled": "moved/more", "model.teacher": "moved/teacher"}
    resumed = kerasrecipes.run(student_recipe, paths, out="moved/student", callbacks=[counter := Interrupt(99)])
    assert_same_weights(uninterrupted, resumed)
    assert (counter.remaining_epochs, resumed.result.features_computed) == (96, 0)

    Path("moved").rename("again")
    assert kerasrecipes.run("again/student/recipe.yaml", out="again/student").result == resumed.result
    assert kerasrecipes.export("again/student", "litert").path.exists()
    model = keras.saving.load_model("again/teacher/model.keras")
    model.get_layer("logits").bias.assign([1, 0, 0])
    model.save("again/teacher/model.keras")
    with pytest.raises(kerasrecipes.InputError, match="the teacher changed"):
        kerasrecipes.run("again/student/recipe.yaml", out="again/student")

    # Unlabelled training images that are labelled later never enter the test split.
    shutil.copytree("again/more", "again/photos", dirs_exist_ok=True)
    continued_recipe = kerasrecipes.load_recipe(
        {"data": {"folder": "again/photos"}, "model": {"weights": "again/student"}}
    )
    assert continued_recipe.model.teacher is None
    assert {
        example.split for example in open_dataset(continued_recipe).examples if Path(example.path).name.startswith("2x")
    } == {"train"}


@pytest.mark.slow
def test_search_distils_in_every_trial(student_recipe):
    search = {"tuner": "grid", "space": {"training.learning_rate": [0.05, 0.001]}}
    result = kerasrecipes.search(student_recipe | {"search": search}, {"training.epochs": 1}, out="search")
    assert [trial.status for trial in result.trials] == ["completed"] * 2
    assert_same_weights(kerasrecipes.load("search/best"), kerasrecipes.run("search/best.yaml", out="alone"))
    with pytest.raises(kerasrecipes.InputError, match="a teacher decides the splits"):
        kerasrecipes.search(student_recipe | {"search": {"space": {"model.teacher": ["project/teacher", "alone"]}}})


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.teacher": "project/photos"}, "model.teacher: expected the folder of a finished run"),
        ({"data.drop": "red"}, 'this data lacks "red"'),
        ({"data.relabel": {"red": "pink"}}, 'that run lacks "pink"'),
        ({"data.unlabelled": "absent"}, "data.unlabelled: .*absent does not exist"),
        ({"data.unlabelled": "project/photos"}, "data.unlabelled: has no effect"),
        ({"model.teacher": None, "data.unlabelled": "project/more"}, "there is no model.teacher"),
    ],
)
def test_invalid_distillation_settings_are_rejected(student_recipe, overrides, message):
    with pytest.raises(kerasrecipes.InputError, match=message):
        kerasrecipes.run(student_recipe, overrides)


@pytest.mark.parametrize("backbone", ["mobilenet_v2", "dinov2_small"])
def test_student_without_phases_is_fine_tuned_and_its_recipe_round_trips(backbone):
    config = {"data": {"folder": "photos"}, "model": {"backbone": backbone, "teacher": "teacher"}}
    recipe = kerasrecipes.load_recipe(config)
    (phase,) = recipe.phases.values()
    assert phase.unfrozen_percent and phase.augment and recipe.augment.views
    assert phase.train_batch_norm or phase.backbone_learning_rate < 1e-4
    for overrides in ({}, {"training.epochs": 2}, {"phases.train.unfreeze": "none"}, {"augment.flip": "none"}):
        values = serialize_recipe(kerasrecipes.load_recipe(config, overrides))
        assert serialize_recipe(kerasrecipes.load_recipe(values)) == values
    assert kerasrecipes.load_recipe(config, {"training.epochs": 2}).phases["train"].epochs == 2
    assert kerasrecipes.load_recipe(config, {"augment.flip": "both"}).augment.zoom == 0
    assert kerasrecipes.load_recipe(config | {"phases": {"mine": {}}}).phases["mine"].unfrozen_percent == 0

"""End-to-end invariants of `run`."""

import errno
import shutil

import keras
import numpy as np
import pytest
from PIL import ExifTags, Image
from run_helpers import Interrupt, assert_same_weights, get_weights, read_history

import kerasrecipes
from kerasrecipes import InputError, KerasRecipesError
from kerasrecipes.data.loader import open_dataset
from kerasrecipes.models.builder import build_seeded_backbone
from kerasrecipes.run_spec import create_run_spec, diff_run_specs

pytestmark = pytest.mark.usefixtures("in_tmp_path")
PLAIN_HEAD = {"model.head": {"pooling": "average", "standardize": False}}


@pytest.mark.parametrize(
    ("unfreeze", "convolutions", "overrides"),
    [
        # The attention head's gains make it diverge at the rate that suits the others.
        ("none", 0, {"augment.rotation": 20, "augment.views": 2, "phases.only.learning_rate": 3e-4}),
        ("layer4", 5, PLAIN_HEAD),
        ("5%", 1, PLAIN_HEAD),  # the second convolution of the last residual block
    ],
)
def test_cached_and_uncached_training_give_the_same_weights(resnet, unfreeze, convolutions, overrides):
    recipe = resnet | {"phases": {"only": {"unfreeze": unfreeze, "optimizer": "sgd", "learning_rate": 0.02}}}
    overrides = {**overrides, "training.batch_size": 8, "data.split.validation": 0, "training.precision": "float32"}
    cached = kerasrecipes.run(recipe, overrides)
    uncached = kerasrecipes.run(recipe, overrides | {"training.cache": False})
    assert cached.result.phases[0].cut
    assert not uncached.result.phases[0].cut
    assert_same_weights(cached, uncached, tolerance=1e-5)

    backbone = build_seeded_backbone(kerasrecipes.load_recipe(recipe))
    trained = get_weights(cached)
    pretrained = [weight for unit in backbone.units for layer in unit for weight in layer.weights]
    changed = [weight.path for weight in pretrained if not np.array_equal(weight.numpy(), trained[weight.path])]
    assert changed == [weight.path for weight in pretrained if weight.name == "kernel"][9 - convolutions :]


def test_only_new_images_miss_the_cache(resnet, photos, write_photos):
    resnet["training"]["precision"] = "float32"
    assert kerasrecipes.run(resnet).result.features_computed == 36
    (photos / "red").rename(photos / "crimson")
    other_head = {"model.head": {"units": [8], "pooling": "max"}, "data.split.seed": 5, "seed": 3}
    assert kerasrecipes.run(resnet, other_head).result.features_computed == 0
    write_photos(photos, ["crimson", "green"], count=5, start=100)
    assert kerasrecipes.run(resnet).result.features_computed == 10


def test_features_are_recomputed_after_a_phase_trains_the_backbone(resnet):
    phases = {"top": {"unfreeze": "layer4", "learning_rate": 0.02}, "head": {}}
    recipe = resnet | {"phases": phases, "training": {"epochs": 1, "optimizer": "sgd", "batch_size": 8}}
    overrides = PLAIN_HEAD | {"data.split.validation": 0}
    assert_same_weights(
        kerasrecipes.run(recipe, overrides), kerasrecipes.run(recipe, overrides | {"training.cache": False}), 1e-5
    )


def test_full_cache_gives_the_same_weights(scratch, monkeypatch):
    expected_run = kerasrecipes.run(scratch, {"augment.flip": "both"}, out="roomy")
    kerasrecipes.clear_cache()
    monkeypatch.setenv("KERASRECIPES_CACHE_GB", "0")
    assert_same_weights(expected_run, kerasrecipes.run(scratch, {"augment.flip": "both"}, out="full"))


def test_test_split_does_not_affect_the_weights(scratch, photos, write_photos):
    for split, start in (("train", 0), ("validation", 20), ("test", 40)):
        write_photos(photos.with_name("given") / split, start=start)
    recipe = scratch | {"data": {"folder": "given", "image_size": 8}}
    first = kerasrecipes.run(recipe)
    shutil.rmtree("given/test")
    write_photos(photos.with_name("given") / "test", ["blue", "red", "green"], start=60)
    second = kerasrecipes.run(recipe)
    assert first.result.test.loss != second.result.test.loss
    assert_same_weights(first, second)


def test_run_keeps_and_reports_its_best_phase(scratch):
    good = {"learning_rate": 0.03, "epochs": 8}
    recipe = scratch | {"training": {"monitor": "loss", "batch_size": 8}}
    diverging = {"learning_rate": 1e4, "epochs": 1}
    both = kerasrecipes.run(recipe | {"phases": {"good": good, "diverging": diverging}})
    assert both.result.kept_phase == "good"
    assert "Kept phase good: no later one had a better validation loss." in repr(both)
    assert_same_weights(both, kerasrecipes.run(recipe | {"phases": {"good": good}}))


def test_early_stopping_resets_for_each_phase(scratch):
    stalled = {"learning_rate": 1e-30, "epochs": 9, "early_stopping": 2}
    recipe = scratch | {"model": {"layers": ["Flatten"]}, "training": {}, "phases": {"one": stalled, "two": stalled}}
    assert [phase.epochs for phase in kerasrecipes.run(recipe).result.phases] == [3, 3]


def test_batch_norm_statistics_converge_in_a_short_run(scratch):
    run = kerasrecipes.run(scratch, {"model.layers": ["BatchNormalization"], "training.epochs": 1})
    expected_mean = (79.5 + 80 / 3) / 255  # see write_photos
    np.testing.assert_allclose(run.model.get_layer("batchnormalization_1").moving_mean, expected_mean, atol=0.1)


def test_schedules_follow_their_formulas(scratch):
    phases = {name: {"schedule": name} for name in ("constant", "cosine", "linear")}
    run = kerasrecipes.run(scratch | {"phases": phases}, {"training.learning_rate": 0.012})
    rates = [float(row["learning_rate"]) for row in read_history(run)]
    assert rates == pytest.approx([0.012] * 3 + [0.012, 0.009, 0.003] + [0.012, 0.008, 0.004], rel=1e-4)


def test_balanced_class_weights_equalize_predicted_priors(tmp_path):
    images = np.zeros((100, 2, 2, 3), np.uint8)
    images[:, 0, 0, 0] = np.random.default_rng(0).permutation(100)
    np.savez("rare.npz", images=images, labels=["common"] * 90 + ["rare"] * 10)
    recipe = {
        "data": {"arrays": "rare.npz", "image_size": 2, "split": {"validation": 0, "test": 0}},
        "model": {"layers": [{"Rescaling": {"scale": 0}}]},
        "training": {"learning_rate": 0.1, "epochs": 60, "batch_size": 100},
    }
    for setting, expected_probability in (("none", 0.1), ("balanced", 0.5)):
        run = kerasrecipes.run(recipe, {"training.class_weights": setting})
        assert float(run.model(images[:1])[0, 1]) == pytest.approx(expected_probability, abs=0.04)
    assert run.result.test is None
    assert run.result.phases[0].best_epoch == 60


def test_resumed_run_equals_an_uninterrupted_run(scratch, photos):
    phases = {"one": {"schedule": "cosine", "optimizer": {"use_ema": True, "ema_momentum": 0.5}}, "two": {}}
    recipe = scratch | {"phases": phases, "augment": {"rotation": 30}}
    uninterrupted = kerasrecipes.run(recipe, out="unbroken")
    for stop in (Interrupt(2), Interrupt(2), Interrupt(1, OSError(errno.ENOSPC, "No space left on device"))):
        with pytest.raises((KeyboardInterrupt, OSError)) as caught:
            kerasrecipes.run(recipe, out="broken", callbacks=[stop])
        assert "resume" in caught.value.__notes__[0]
    assert len(kerasrecipes.load("broken").predict(photos)) == 36
    counter = Interrupt(99)
    resumed = kerasrecipes.run(recipe, out="broken", callbacks=[counter])
    assert counter.remaining_epochs == 98
    assert_same_weights(uninterrupted, resumed)
    assert [row | {"seconds": 0} for row in read_history(resumed)] == [
        row | {"seconds": 0} for row in read_history(uninterrupted)
    ]


def test_resuming_after_the_best_epoch_keeps_it(scratch):
    class ExplodeLearningRate(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs):
            self.model.optimizer.learning_rate = 1e4

    recipe = scratch | {"training": {"epochs": 4, "monitor": "loss"}, "phases": {"only": {"schedule": "constant"}}}
    with pytest.raises(KeyboardInterrupt):
        kerasrecipes.run(recipe, out="run", callbacks=[Interrupt(2)])
    best = get_weights(kerasrecipes.load("run"))
    resumed = kerasrecipes.run(recipe, out="run", callbacks=[ExplodeLearningRate()])
    assert resumed.result.phases[0].epochs == 4
    assert resumed.result.phases[0].best_epoch <= 2
    assert all(np.array_equal(best[name], value) for name, value in get_weights(resumed).items())


def test_head_dropout_stays_active_above_frozen_batch_norm(resnet):
    recipe = resnet | {
        "training": {"epochs": 1, "batch_size": 8},
        "phases": {"top": {"unfreeze": "5%", "learning_rate": 0.01}},
    }
    losses = {read_history(kerasrecipes.run(recipe, {"model.head.dropout": rate}))[0]["loss"] for rate in (0, 0.9)}
    assert len(losses) == 2


def test_concurrent_cache_clear_keeps_rows_in_use(scratch, monkeypatch):
    class ClearCache(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            kerasrecipes.clear_cache()

    expected_run = kerasrecipes.run(scratch, out="alone")
    monkeypatch.setattr("kerasrecipes.features.extractor.MAX_IN_MEMORY_BYTES", 0)  # every batch comes from the disk
    assert_same_weights(expected_run, kerasrecipes.run(scratch, out="shared", callbacks=[ClearCache()]))


def test_damaged_cache_is_recomputed(scratch, cache_directory):
    first = kerasrecipes.run(scratch, out="first")
    shards = list(cache_directory.rglob("*.shard"))
    assert shards  # of the pixels and the scan results
    for shard in shards:
        shard.write_bytes(shard.read_bytes()[:-300] + bytes(300))
    assert_same_weights(first, kerasrecipes.run(scratch, out="second"))


def test_predict_applies_exif_orientation(scratch, photos):
    run = kerasrecipes.run(scratch, {"model.head.pooling": "flatten"})
    upright = Image.open(photos / "red/0.png")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    upright.rotate(90).save("tagged.png", exif=exif)
    upright.rotate(90).save("sideways.png")
    original, tagged, sideways = run.predict([photos / "red/0.png", "tagged.png", "sideways.png"])
    assert original.probabilities == pytest.approx(tagged.probabilities, abs=1e-6)
    assert original.probabilities != pytest.approx(sideways.probabilities, abs=1e-6)


def test_nan_loss_error_names_the_phase(scratch):
    recipe = scratch | {"model": {"layers": ["Flatten", {"Dense": {"units": 8}}]}}
    with pytest.raises(KerasRecipesError, match="NaN or infinite in epoch 1 of phase train"):
        kerasrecipes.run(recipe, {"training.learning_rate": 1e30, "training.optimizer": "sgd"})


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_lower_precision_trains_and_saves_float32(scratch, precision):
    run = kerasrecipes.run(scratch, {"training.precision": precision, "training.learning_rate": 0.05})
    assert run.result.phases[0].precision.trained == precision
    assert run.result.test.accuracy == 1
    assert {layer.compute_dtype for layer in run.model.layers} == {"float32"}


def test_finished_run_is_never_overwritten(scratch, photos, write_photos, tmp_path):
    first = kerasrecipes.run(scratch)
    model_mtime = (first.folder / "model.keras").stat().st_mtime_ns
    assert kerasrecipes.run(scratch).folder == first.folder
    with pytest.raises(InputError, match=r"training\.epochs was 3 and is now 2"):
        kerasrecipes.run(scratch, ["training.epochs=2"], out=first.folder)
    with pytest.raises(InputError, match="already holds something else"):
        kerasrecipes.run(scratch, out=photos)
    assert_same_weights(first, kerasrecipes.run(first.folder / "recipe.yaml", out="again"))
    write_photos(photos, count=1, start=50)
    with pytest.raises(InputError, match="36 images then, 39 now"):
        kerasrecipes.run(scratch, out=first.folder)
    assert kerasrecipes.run(scratch).folder.name == "recipe-2"
    assert (first.folder / "model.keras").stat().st_mtime_ns == model_mtime


def test_changed_weights_file_changes_the_run_spec(resnet, tmp_path):
    specs = []
    for content in (b"one", b"two"):
        (tmp_path / "model.safetensors").write_bytes(content)
        recipe = kerasrecipes.load_recipe(resnet, {"model.weights": tmp_path})
        specs.append(create_run_spec(recipe, open_dataset(recipe)))
    assert diff_run_specs(*specs) == ["the weights that it starts from changed"]


def test_output_directory_is_locked_during_a_run(scratch):
    class StartConcurrentRun(keras.callbacks.Callback):
        def on_train_begin(self, logs):
            with pytest.raises(InputError, match="Another process is working in"):
                kerasrecipes.run(scratch, out="one")

    assert kerasrecipes.run(scratch, out="one", callbacks=[StartConcurrentRun()]).finished


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"training.optimizer": {"name": "adam", "momentum": 0.9}}, "training.optimizer: Keras says"),
        ({"training.optimizer": {"name": "adam", "beta_1": "0,9"}}, "training.optimizer: Keras says"),
        ({"search.trials": 3}, "no effect on a single run"),
        ({"data.folder": "~photos"}, "does not exist"),
        ({"model.head": {"units": [4], "activation": "rleu"}}, "model.head.activation: Keras says"),
        ({"model.backbone": "resnet18", "data.image_size": 32, "model.weights": "absent"}, "model.weights"),
        ({"data.split.validation": 0, "training.early_stopping": 2}, "training.early_stopping: has no effect"),
    ],
)
def test_invalid_input_fails_before_training_and_leaves_no_directory(scratch, tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        kerasrecipes.run(scratch, overrides, out="nothing")
    assert not (tmp_path / "nothing").exists()


def test_fit_input_disables_autotuning(scratch, monkeypatch):
    """The end of each phase would wait for the autotuner's sleeping thread."""
    fit, autotune_flags = keras.Model.fit, []

    def record_autotune(model, data, **options):
        autotune_flags.append(data.options().autotune.enabled)
        return fit(model, data, **options)

    monkeypatch.setattr(keras.Model, "fit", record_autotune)
    kerasrecipes.run(scratch, {"training.epochs": 1})
    assert autotune_flags == [False]

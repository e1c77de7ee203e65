"""`training.loss`, `training.monitor`, `class_weights` and `augment.layers`, without training a run."""

import math
from pathlib import Path

import keras
import numpy as np
import pytest
from sklearn import metrics as sklearn_metrics

import kerasrecipes
from kerasrecipes import InputError, objectives
from kerasrecipes.metrics.scores import average_scores, compute_score
from kerasrecipes.models.training_code import fingerprint_training_code, list_edited_code
from kerasrecipes.recipe.serialization import serialize_recipe
from kerasrecipes.storage.metrics import Score
from kerasrecipes.tasks import create_task
from kerasrecipes.tasks.keras_objectives import compute_monitor, get_loss_implementation, get_metric_implementation
from kerasrecipes.tasks.probes import create_probe
from kerasrecipes.training.batch_augmentation import BatchAugmenter
from kerasrecipes.training.data_loader import compute_sample_weights
from kerasrecipes.training.objective_validation import validate_objectives

pytestmark = pytest.mark.usefixtures("in_tmp_path")

CLASSES = ["blue", "green", "red"]
TARGETS = np.eye(3, dtype=bool)[[0, 0, 0, 1, 1, 2]]
PROBABILITIES = np.array(
    [[0.7, 0.2, 0.1], [0.3, 0.6, 0.1], [0.5, 0.1, 0.4], [0.2, 0.7, 0.1], [0.5, 0.2, 0.3], [0.1, 0.3, 0.6]], np.float32
)
DATA_BY_KIND = {"one label": {}, "several labels": {"label_separator": ";"}, "regression": {"task": "regression"}}


def load_recipe(overrides=(), **sections):
    return kerasrecipes.load_recipe({"data": {"folder": "photos", "image_size": 14}} | sections, overrides)


def load_phase(**training):
    return load_recipe(training=training).phases["train"]


@pytest.mark.parametrize("name", ["categorical_focal_crossentropy", "CategoricalFocalCrossentropy"])
def test_focal_loss_matches_its_formula(name):
    loss = create_task(CLASSES, {}).create_keras_loss(load_phase(loss={"name": name, "gamma": 3, "alpha": 0.5}))
    likelihoods = PROBABILITIES[TARGETS]
    expected = np.mean(-0.5 * (1 - likelihoods) ** 3 * np.log(likelihoods))
    assert float(loss(TARGETS.astype(np.float32), PROBABILITIES)) == pytest.approx(expected, rel=1e-5)


def test_registered_loss_gets_arguments_label_smoothing_and_sample_weights():
    @kerasrecipes.register_loss
    def scaled_error(targets, outputs, factor, label_smoothing=0.0):
        return factor * keras.ops.sum(targets * (1 - outputs), axis=1) + label_smoothing

    phase = load_phase(loss={"name": "scaled_error", "factor": 2}, label_smoothing=0.25)
    loss, weights = create_task(CLASSES, {}).create_keras_loss(phase), np.arange(6, dtype=np.float32)
    restored = keras.losses.deserialize(keras.losses.serialize(loss))
    expected = np.mean(weights * (2 * (1 - PROBABILITIES[TARGETS]) + 0.25))
    assert float(restored(TARGETS.astype(np.float32), PROBABILITIES, weights)) == pytest.approx(expected)


def test_monitors_match_scikit_learn():
    @kerasrecipes.register_metric
    def class_recall(targets, outputs, classes, label):
        index = classes.index(label)
        return np.mean(outputs.argmax(axis=1)[targets[:, index] == 1] == index)

    labels, predicted = TARGETS.argmax(axis=1), PROBABILITIES.argmax(axis=1)
    for monitor, expected in [
        ("macro_f1", sklearn_metrics.f1_score(labels, predicted, average="macro")),
        ("F1Score", sklearn_metrics.f1_score(labels, predicted, average="macro")),
        ({"name": "TopKCategoricalAccuracy", "k": 2}, sklearn_metrics.top_k_accuracy_score(labels, PROBABILITIES, k=2)),
        ({"name": "class_recall", "label": "green"}, sklearn_metrics.recall_score(labels == 1, predicted == 1)),
    ]:
        recipe = load_recipe(training={"monitor": monitor})
        name = kerasrecipes.load_recipe(serialize_recipe(recipe)).training.monitor
        score = compute_score(create_task(CLASSES, {}, name), PROBABILITIES, TARGETS)
        assert Score.model_validate_json(score.model_dump_json()).measures[name] == pytest.approx(expected), name


def test_rank_follows_the_direction_and_puts_an_undefined_value_last():
    kerasrecipes.register_metric(np.sum, name="cost", greater_is_better=False)
    undefined = average_scores([Score(loss=0.1, cost=None), Score(loss=0.1, cost=1)])
    scores = [Score(loss=0.3, cost=2), Score(loss=0.2, cost=5), undefined]
    assert sorted(scores, key=lambda score: score.rank("cost")) == scores[::-1]


@pytest.mark.parametrize("name", objectives.KERAS_LOSSES)
def test_each_listed_loss_is_a_keras_class(name):
    assert issubclass(get_loss_implementation(name), keras.losses.Loss)


@pytest.mark.parametrize("name", objectives.KERAS_METRICS)
def test_each_keras_metric_prefers_accurate_outputs(name):
    required = {"num_classes": 3, "target_class_ids": [0]} if name == "one_hot_iou" else {}
    required |= {"num_classes": 3} if name == "one_hot_mean_iou" else {}
    required |= {name.partition("_at_")[2]: 0.9} if "_at_" in name else {"k": 2} if name.startswith("top_k") else {}
    assert issubclass(get_metric_implementation(name), keras.metrics.Metric)
    metric = objectives.KERAS_METRICS[name]
    classes = ["value"] if metric.kinds[-1] == "regression" else CLASSES
    targets, outputs = create_probe(create_task(classes, DATA_BY_KIND[metric.kinds[-1]]))
    monitor = objectives.format_call(name, required)
    random, accurate = (compute_monitor(monitor, classes, targets, values) for values in (outputs, targets))
    assert accurate > random if metric.greater_is_better else accurate < random


def test_reported_metrics_are_the_fields_of_a_score():
    assert objectives.REPORTED_METRICS.keys() == Score.model_fields.keys()


def test_mapped_class_weights_default_to_one_and_average_over_labels():
    phase = load_phase(class_weights={"red": 5, "green": 2})
    assert compute_sample_weights(create_task(CLASSES, {}), TARGETS, phase).tolist() == [1, 1, 1, 2, 2, 5]
    multi_hot = np.array([[1, 0, 1], [0, 0, 0]], bool)
    assert compute_sample_weights(create_task(CLASSES, {"label_separator": ";"}), multi_hot, phase).tolist() == [3, 1]


def test_overrides_extend_a_loss_and_another_name_replaces_its_arguments():
    def resolve_loss(loss, override):
        return load_recipe([override], training={"loss": loss}).phases["train"].loss

    assert resolve_loss("huber", "training.loss.delta=2") == {"name": "huber", "delta": 2}
    assert resolve_loss({"name": "huber", "delta": 2}, "training.loss={name: dice}") == {"name": "dice"}


def test_an_added_head_phase_inherits_the_loss_and_is_not_augmented():
    recipe = load_recipe(augment={"layers": ["RandomFlip"]}, phases={"tune": {"unfreeze": "all", "loss": "dice"}})
    assert [phase.loss for phase in recipe.phases.values()] == [{"name": "dice"}] * 2
    assert [phase.label_smoothing for phase in recipe.phases.values()] == [0, 0]
    assert [phase.has_batch_augmentation for phase in recipe.phases.values()] == [False, True]


def test_unset_layers_change_no_cache_key_or_checkpoint_name():
    augment = load_recipe(augment={"zoom": 0.1}).augment
    assert "layers" not in repr(augment) + repr(augment.model_dump())


def test_augmentation_layers_run_in_order_and_depend_only_on_the_seed():
    layers = [{"RandomFlip": {"mode": "horizontal"}}, {"RandomInvert": {"factor": [1, 1]}}]
    phase = load_recipe(augment={"layers": layers}).phases["train"]
    pixels, targets = np.random.default_rng(0).integers(256, size=(16, 4, 4, 3), dtype=np.uint8), np.eye(16)
    first, repeated, other = (BatchAugmenter(phase)(pixels, targets, [seed])[0] for seed in (1, 1, 2))
    is_flipped, is_kept = ((first == 255 - source).all(axis=(1, 2, 3)) for source in (pixels[:, :, ::-1], pixels))
    assert (is_flipped | is_kept).all()
    assert 0 < is_flipped.sum() < 16
    np.testing.assert_array_equal(first, repeated)
    assert not np.array_equal(first, other)


@pytest.fixture
def invalid_objectives():
    class Unseeded(keras.Layer):
        def call(self, pixels):
            return pixels + keras.random.uniform(pixels.shape, maxval=9)

    ops = keras.ops
    kerasrecipes.register_layer(Unseeded)
    kerasrecipes.register_loss(lambda targets, outputs: ops.mean(outputs), name="batch_mean")
    kerasrecipes.register_loss(lambda targets, outputs: ops.sum(ops.sign(outputs), axis=1), name="step")
    kerasrecipes.register_metric(lambda targets, outputs: np.abs(targets - outputs), name="distance")
    kerasrecipes.register_metric(lambda targets, outputs: math.nan, name="undefined")


@pytest.mark.usefixtures("invalid_objectives")
@pytest.mark.parametrize(
    ("section", "line", "message"),
    [
        ("training", "loss: categorical_focal_crosentropy", 'Did you mean "categorical_focal_crossentropy"'),
        ("training", "loss: os.system", "there is no loss"),
        ("training", "loss: {gamma: 2}", "expected a name"),
        ("training", "loss: mean_absolute_percentage_error", "is for regression"),
        ("training", "loss: {name: huber, detla: 2}", 'loss.detla: .* Did you mean "delta"'),
        ("training", "loss: {name: categorical_focal_crossentropy, gamma: high}", "fails on synthetic data"),
        ("training", "loss: {name: categorical_crossentropy, from_logits: true}", "not logits"),
        ("training", "loss: batch_mean", "a value for each"),
        ("training", "loss: step", "(?i)no gradient"),
        ("training", "label_smoothing: 0.1\n  loss: dice", "has no argument label_smoothing"),
        ("training", "monitor: macro_f2", 'Did you mean "macro_f1"'),
        ("training", "monitor: {name: macro_f1, k: 2}", "takes no arguments"),
        ("training", "monitor: {name: TopKCategoricalAccuracy, n: 2}", "It takes k"),
        ("training", "monitor: RecallAtPrecision", "missing 1 required"),
        ("training", "monitor: precision(top_k=len('a'))", "expected a name"),
        ("training", "monitor: distance", "greater_is_better=False"),
        ("training", "monitor: undefined", "no finite number"),
        ("training", "class_weights: {rde: 2}", 'Did you mean "red"'),
        ("training", "class_weights: {red: 0}", "greater than 0"),
        ("augment", "layers: [RandomErasng]", 'Did you mean "RandomErasing"'),
        ("augment", "layers: [{RandomFlip: {modus: both}}]", "modus"),
        ("augment", "layers: [{RandomCrop: {height: 4, width: 4}}]", "End with Resizing"),
        ("augment", "layers: [MixUp]", "training.mixup"),
        ("augment", "layers: [BatchNormalization]", "has weights"),
        ("augment", "layers: [Unseeded]", "SeedGenerator"),
        ("augment", "layers: [Lambda]", "not a Keras layer that a recipe can use"),
        ("augment", "views: 2\n  layers: [RandomFlip]", "never cached"),
    ],
)
def test_an_invalid_setting_is_an_error_with_its_line(section, line, message):
    Path("recipe.yaml").write_text(f"data: {{folder: photos, image_size: 14}}\n{section}:\n  {line}\n")
    with pytest.raises(InputError, match=rf"^recipe.yaml:3: {section}\.") as error:
        validate_objectives(kerasrecipes.load_recipe("recipe.yaml"), CLASSES)
    error.match(message)


@pytest.mark.parametrize("name", ["accuracy", "F1Score", "count", "rank", "two words", None])
def test_a_metric_needs_a_free_name(name):
    with pytest.raises(InputError, match="name=…"):
        kerasrecipes.register_metric(lambda targets, outputs: 0, name=name)


def test_fingerprint_covers_an_array_that_the_source_hash_does_not():
    costs = np.ones((3, 3))

    @kerasrecipes.register_metric(greater_is_better=False)
    def cost(targets, outputs):
        return costs[targets.argmax(axis=1), outputs.argmax(axis=1)]

    recipes = [load_recipe(training={"monitor": "cost"})]
    stored = fingerprint_training_code(recipes, CLASSES)
    assert list_edited_code(stored, fingerprint_training_code(recipes, CLASSES)) == []
    costs[2, 0] = 5
    assert list_edited_code(stored, fingerprint_training_code(recipes, CLASSES)) == ["metric cost"]

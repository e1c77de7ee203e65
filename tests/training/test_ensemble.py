from pathlib import Path
from statistics import mean

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import kerasrecipes
from kerasrecipes.data.dataset import Example
from kerasrecipes.data.splits.assignment import Folds, assign_folds
from kerasrecipes.errors import InputError
from kerasrecipes.models.head_stack import HeadStack, Member
from kerasrecipes.models.saved_model import load_model_without_validation
from kerasrecipes.recipe.schema import Phase
from kerasrecipes.system.csv_io import read_csv
from kerasrecipes.tasks import create_task
from kerasrecipes.training.ensemble import fit_mixture

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def create_example(index, label, split="train", group=None):
    return Example(str(index), str(label), split, f"{index:064x}", bytes, group)


@pytest.fixture
def noise(resnet):
    """Groups of two near-duplicate images, with arbitrary labels that a model can only memorize."""
    rng, lines = np.random.default_rng(0), ["path,label,group"]
    for group in range(60):
        pattern = rng.integers(0, 250, (4, 4, 3)).repeat(16, axis=0).repeat(16, axis=1)
        for copy in range(2):
            Image.fromarray((pattern + copy).astype(np.uint8)).save(f"{group}-{copy}.png")
            lines.append(f"{group}-{copy}.png,{group % 2},{group}")
    Path("labels.csv").write_text("\n".join(lines))
    data = {"table": "labels.csv", "image_size": 64, "split": {"groups": "stated"}}
    return resnet | {"data": data, "training": {"epochs": 15, "learning_rate": 0.003}}


@pytest.mark.parametrize("pooling", ["attention", "average"])
def test_merged_head_equals_the_weighted_members_and_the_probe(resnet, pooling):
    overrides = {"model.head.pooling": pooling, "model.head.ensemble_size": 3, "data.image_size": 64}
    built, rng = kerasrecipes.build(resnet, overrides), np.random.default_rng(0)
    members = [Member(0, 0.1), Member(1, 0.2, rate_factor=3), Member(2, 0.2, rate_factor=0.5)]
    stack = HeadStack(built.network, built.recipe.model.head, members)
    for layer in stack.network.new_layers:
        for weight in layer.trainable_weights:
            weight.assign(rng.normal(0, 0.01, weight.shape))
    pixels = built.arrays("test")[0]
    logits, summary = keras.Model(built.model.input, [stack.network.logits, stack.summary]).predict_on_batch(pixels)
    weights, kernel, bias = np.array([0.2, 0.5, 1.1]), rng.normal(0, 0.1, (summary.shape[1], 3)), rng.normal(size=3)
    stack.merge_into_target(weights, (kernel, bias))
    expected = np.einsum("bmc,m->bc", logits, weights) + summary @ kernel + bias
    actual = keras.Model(built.model.input, built.network.logits).predict_on_batch(pixels)
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-4 * np.abs(expected).max())


@pytest.mark.slow
def test_default_trains_on_validation_images_and_scores_them_out_of_fold(noise):
    run = kerasrecipes.run(noise, out="run")
    splits = {row["path"]: row for row in read_csv(run.folder / "splits.csv")}
    rows = [row for row in read_csv(run.folder / "predictions.csv") if row["split"] == "validation"]
    assert [row["path"] for row in rows] == [path for path, row in splits.items() if row["split"] != "test"]
    assert run.result.validation.accuracy == mean(row["label"] == row["predicted"] for row in rows) < 0.7
    assert kerasrecipes.evaluate(run, "labels.csv").seen_in_training == len(rows)

    # A continued run validates on the same images, so it starts from the first fold's head.
    dataset = kerasrecipes.build(noise)
    pixels, targets = dataset.arrays("validation")
    is_validation = [example.split == "validation" for example in dataset.dataset.non_test_examples]
    expected = run.task.compute_probabilities(
        np.load("run/out_of_fold.npz")["logits"][is_validation] / run.result.temperature
    )
    holdout_model = load_model_without_validation(run.folder)
    queries = holdout_model.get_layer("head_block_1_queries").get_weights()[0]
    assert np.unique(queries, axis=1).shape[1] == queries.shape[1] // 5
    holdout = holdout_model.predict_on_batch(pixels)
    np.testing.assert_allclose(holdout, expected, atol=2e-3)
    assert (run.load_model().predict_on_batch(pixels) * targets).sum() > (holdout * targets).sum()


@pytest.mark.slow
def test_given_validation_split_changes_no_head(noise):
    header, *lines = Path("labels.csv").read_text().splitlines()

    def train(name, validation_label):
        rows = [f"{line},train" for line in lines[:80]]
        rows += [f"{line.split(',')[0]},{validation_label},v{i},validation" for i, line in enumerate(lines[80:])]
        Path("labels.csv").write_text("\n".join([f"{header},split", *rows]))
        run = kerasrecipes.run(noise, {"data.split.test": 0, "training.epochs": 2}, out=name)
        assert (run.result.validation.count, run.result.cross_validation) == (40, None)
        return run.load_model().get_layer("logits").get_weights()[0] * run.result.temperature

    np.testing.assert_allclose(train("zeros", 0), train("ones", 1), rtol=1e-3, atol=1e-7)


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ({"model.head.units": 8}, "hidden layers"),
        ({"training.optimizer": "muon"}, "it requires one of adam"),
        ({"training.mixup": 0.2}, "batch augmentation"),
        ({"data.split.folds": 4}, "equal to that"),
        ({"model.weights": "random"}, "pretrained"),
    ],
)
def test_stated_size_is_refused_where_the_default_is_a_single_head(resnet, overrides, reason):
    expected = overrides.get("data.split.folds", None if "model.weights" in overrides else 1)
    assert kerasrecipes.load_recipe(resnet, overrides).model.head.ensemble_size == expected
    with pytest.raises(InputError, match=f"ensemble_size: has no effect: .*{reason}"):
        kerasrecipes.load_recipe(resnet, overrides | {"model.head.ensemble_size": 3})


@pytest.mark.parametrize("informative", ["head", "embedding", "neither"])
def test_mixture_follows_the_informative_input(informative):
    rng, labels = np.random.default_rng(0), np.arange(300) % 3
    examples, signal = [create_example(*pair) for pair in enumerate(labels)], 4 * np.eye(3)[labels]
    head_logits = rng.normal(size=(300, 3)) + signal * (informative == "head")
    embeddings = rng.normal(size=(300, 400)).astype(np.float32)
    embeddings[:, :3] += signal * (informative == "embedding")
    folds = Folds(tuple(examples), np.arange(300) % 5, 5)
    mixture = fit_mixture(create_task(("0", "1", "2"), {}), Phase(), folds, head_logits, embeddings)
    accuracy = (mixture.logits.argmax(axis=1) == labels).mean()
    assert accuracy < 0.42 if informative == "neither" else accuracy > 0.9


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 15)), min_size=1, max_size=60), st.integers(2, 6))
def test_folds_keep_groups_whole_and_validation_in_the_first(rows, fold_count):
    examples = [
        create_example(index, label, "validation" if group < 2 else "train", f"g{group}")
        for index, (label, group) in enumerate(rows)
    ]
    folds = assign_folds(examples, fold_count, seed=0)
    pairs = {(example.group, fold) for example, fold in zip(examples, folds.indices, strict=True)}
    assert len(pairs) == len({example.group for example in examples})
    assert all(fold == 0 for group, fold in pairs if group in ("g0", "g1"))
    for fold in range(1, fold_count):
        trained = {example.label for example, index in zip(examples, folds.indices, strict=True) if index != fold}
        assert trained == {example.label for example in examples}

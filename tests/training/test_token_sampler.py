"""Token sampling, and the default epoch count and token grid of a head."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kerasrecipes
from kerasrecipes.planner import TokenSample
from kerasrecipes.recipe.resolver import resolve_for_counts
from kerasrecipes.training.token_sampler import sample_tokens


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.integers(1, 9), st.integers(2, 9), st.floats(0, 1), st.data())
def test_a_sample_is_the_first_token_and_distinct_patches(rows, columns, progress, data):
    count = data.draw(st.integers(1, rows * columns - 1))
    tokens = sample_tokens(TokenSample(2, (rows, columns), count), 3, progress, np.random.default_rng(0))
    assert tokens.shape == (3, 2, 1 + count) and not tokens[..., 0].any()
    assert (np.diff(tokens) > 0).all() and tokens.max() <= rows * columns


def test_early_steps_sample_crops_and_late_steps_sample_uniformly():
    sample, rng = TokenSample(1, (12, 20), 50), np.random.default_rng(0)
    early, late = (sample_tokens(sample, 4000, progress, rng)[:, 0, 1:] - 1 for progress in (0.1, 0.9))
    heights, widths = (np.ptp(coordinates, axis=1) + 1 for coordinates in np.divmod(early, 20))
    assert heights.min() == 6 and widths.min() == 10 and np.abs(heights / 12 - widths / 20).max() < 0.25
    assert len(np.unique(early)) == 240
    np.testing.assert_allclose(np.bincount(late.ravel()), 4000 * 50 / 240, rtol=0.15)


@pytest.mark.parametrize(
    ("overrides", "image_count", "expected_epochs"),
    [
        ({}, 40, 50),
        ({}, 1000, 20),
        ({}, 2560, 10),
        ({}, 100_000, 8),
        ({"model.head.pooling": "token"}, 100_000, 20),
        ({"training.epochs": 30}, 100_000, 30),
    ],
)
def test_the_default_epochs_follow_the_number_of_images(overrides, image_count, expected_epochs):
    recipe = kerasrecipes.load_recipe({"data": {"folder": "photos"}}, overrides)
    assert resolve_for_counts(recipe, {"train": image_count}).phases["train"].epochs == expected_epochs


@pytest.mark.parametrize(
    ("overrides", "image_count", "expected_grid"),
    [
        ({}, 25_000, None),
        ({}, 26_000, 8),
        ({}, 100_000, 8),
        ({}, 400_000, 4),
        ({"model.head.blocks": 12}, 50_000, None),
        ({"model.head.grid": 16}, 400_000, 16),
        ({"model.backbone": "resnet18"}, 300_000, 4),
        ({"augment": {"flip": "horizontal", "views": 4}}, 6_000, 8),
    ],
)
def test_the_token_grid_follows_the_number_of_images(overrides, image_count, expected_grid):
    recipe = kerasrecipes.load_recipe({"data": {"folder": "photos"}}, overrides)
    assert resolve_for_counts(recipe, {"train": image_count}).model.head.grid == expected_grid

from pathlib import Path

import pytest

import kerasrecipes
from kerasrecipes.commands.plan import _format_size
from kerasrecipes.data.loader import open_dataset

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def test_plan_matches_the_run_and_writes_nothing(photos):
    recipe = {
        "data": {"folder": photos, "image_size": 32},
        "model": {"backbone": "mobilenet_v3_small"},
        "phases": {"head": {"epochs": 1}, "top": {"unfreeze": "2%", "epochs": 1}},
    }
    open_dataset(kerasrecipes.load_recipe(recipe))  # the scan caches a signature of each image
    scan_bytes = kerasrecipes.cache_usage().bytes
    estimate = kerasrecipes.plan(recipe)
    assert not Path("runs").exists() and kerasrecipes.cache_usage().bytes == scan_bytes
    result = kerasrecipes.run(recipe, tensorboard=True).result
    assert (estimate.counts, estimate.images_to_compute) == (result.counts, result.features_computed)
    for phase in result.phases:
        assert f"trains {phase.trainable_parameters:,} parameters" in estimate.text
        assert f"starts from {phase.cut}, cached" in estimate.text
    assert kerasrecipes.plan(recipe).images_to_compute == 0

    logs = [path.read_bytes() for path in sorted(Path("runs/recipe/tensorboard").glob("phase_*/*tfevents*"))]
    assert len(logs) == 2 and all(b"val_accuracy" in log for log in logs)


def test_sizes_have_three_digits_and_no_exponent():
    byte_counts = 0, 999, 789_504, 999_600, 19_960_000_000, 1_200 * 10**9
    assert list(map(_format_size, byte_counts)) == ["0 bytes", "999 bytes", "790 KB", "1 MB", "20 GB", "1200 GB"]

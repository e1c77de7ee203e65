import numpy as np
import pytest
from PIL import Image
from tfds_stand_ins import write_stand_in

import kerasrecipes
from kerasrecipes.commands.benchmark.suite import read_suite
from kerasrecipes.models.builder import build_seeded_backbone
from kerasrecipes.recipe.library import list_bundled

pytestmark = pytest.mark.usefixtures("in_tmp_path")
PRESETS = ["accurate", "fast"]  # they name no data


@pytest.fixture(scope="module")
def tfds_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("tfds")


def get_small_overrides(recipe):
    """Return overrides that reduce the epochs, image count and image size of `recipe`."""
    overrides = {f"phases.{name}.epochs": 1 for name in recipe.phases} | {"data.limit": 8}
    if recipe.data.image_size > (32, 32):
        overrides["data.image_size"] = 28 if str(recipe.model.backbone).startswith("dinov2") else 48
    if recipe.model.backbone == "vgg19":
        overrides["model.weights"] = "random"  # the other backbones cover downloading, and this file is 575 MB
    return overrides


@pytest.mark.parametrize("name", [name for name in list_bundled() if name not in PRESETS])
@pytest.mark.slow
def test_bundled_recipe_starts_with_its_command_and_runs(name, tfds_directory, tmp_path, monkeypatch):
    assert kerasrecipes.show(name).startswith(f"# kerasrecipes run {name}")
    recipe = kerasrecipes.load_recipe(name)
    overrides = get_small_overrides(recipe)
    if recipe.data.tfds:
        monkeypatch.setenv("TFDS_DATA_DIR", str(tfds_directory))
        if not (tfds_directory / recipe.data.tfds).exists():
            write_stand_in(recipe.data.tfds, tfds_directory)
    elif recipe.data.folder:
        for index in range(20):
            Image.new("RGB", (9, 9), (index * 12, 0, 0)).save(f"{['Maine_Coon', 'pug'][index % 2]}_{index}.jpg")
        overrides["data.folder"] = tmp_path
    result = kerasrecipes.run(name, overrides).result
    assert [phase.name for phase in result.phases] == list(recipe.phases)
    assert result.test.count and np.isfinite(result.test.loss)
    assert not recipe.data.folder or result.classes == ["cat", "dog"]


@pytest.mark.parametrize("name", PRESETS)
def test_preset_starts_with_its_key_and_changes_the_default(name):
    assert kerasrecipes.show(name).startswith(f"# extends: {name}")
    default, extended = (
        kerasrecipes.load_recipe({"data": {"folder": "a"}} | extra_keys) for extra_keys in ({}, {"extends": name})
    )
    assert (extended.model, extended.data.image_size) != (default.model, default.data.image_size)


@pytest.mark.parametrize("name", list_bundled("suites"))
def test_a_bundled_suite_is_valid(name):
    assert kerasrecipes.show(name).startswith(f"# kerasrecipes benchmark {name}")
    assert len(read_suite(list_bundled("suites")[name], ())) >= 6


@pytest.mark.slow
def test_unfreezing_all_of_vgg16_changes_its_first_layer(shared):
    directories = {split: shared / "data/flowers102" / split for split in ("train", "validation")}
    overrides = get_small_overrides(kerasrecipes.load_recipe("vgg16_warm_up")) | {
        "data.folder": directories,
        "data.image_size": 32,
    }
    recipe = kerasrecipes.load_recipe("vgg16_warm_up", overrides | {"data.limit": 102, "training.monitor": "loss"})
    run = kerasrecipes.run(recipe)
    assert run.classes == [str(index) for index in range(1, 103)]
    assert run.result.kept_phase == "all"
    initial_layer = build_seeded_backbone(recipe).units[0][0]
    assert not np.array_equal(initial_layer.kernel, run.model.get_layer(initial_layer.name).kernel)

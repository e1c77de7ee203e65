import json
import shutil
from pathlib import Path

import jsonschema
import pytest

import kerasrecipes
from kerasrecipes import InputError
from kerasrecipes.data.loader import open_dataset
from kerasrecipes.recipe.document import parse_scalars, read_yaml
from kerasrecipes.recipe.json_schema import SCHEMA_FILE, build_json_schema
from kerasrecipes.recipe.library import list_bundled

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def load_classes(path):
    return open_dataset(kerasrecipes.load_recipe(path)).classes


def test_init_writes_recipe_that_runs_and_overwrites_nothing(photos):
    path = kerasrecipes.init("photos", out="recipes/mine.yaml")
    assert "folder: ../photos" in path.read_text()
    run = kerasrecipes.run(path, ["data.image_size=14", "training.epochs=1"])
    assert run.classes == ["blue", "green", "red"] and "Test accuracy" in repr(run)
    with pytest.raises(InputError, match="already exists"):
        kerasrecipes.init("photos", out=path)


def test_init_finds_classes_in_wrapping_directory_or_in_names(photos):
    shutil.copytree(photos, "archive/PetImages")
    assert load_classes(kerasrecipes.init("archive")) == ("blue", "green", "red")
    Path("flat").mkdir()
    for file in photos.glob("*/*.png"):
        shutil.copy(file, f"flat/dark_{file.parent.name}.{file.name}")
    assert load_classes(kerasrecipes.init("flat")) == ("dark_blue", "dark_green", "dark_red")


def test_init_keeps_tables_columns_and_offers_to_balance_the_classes(photos):
    rows = [f'photos/red/{index}.png;"no"' for index in range(12)] + ["photos/blue/0.png;007"]
    Path("labels.csv").write_text("\n".join(["file;kind", *rows]))
    path = kerasrecipes.init("labels.csv", ["data.columns={path: file, label: kind}"])
    assert load_classes(path) == ("007", "no")
    assert kerasrecipes.load_recipe(path).phases["train"].class_weights == "mild"
    path.write_text(path.read_text().replace("# training:", "training:"))
    assert kerasrecipes.load_recipe(path).phases["train"].class_weights == "balanced"


def test_shipped_schema_is_current():
    assert json.loads(SCHEMA_FILE.read_text()) == build_json_schema(), "run: python -m kerasrecipes.recipe.json_schema"


@pytest.mark.parametrize("path", list_bundled().values(), ids=list_bundled())
def test_schema_accepts_the_bundled_recipes(path):
    jsonschema.validate(parse_scalars(read_yaml(path)[0]), build_json_schema())


@pytest.mark.parametrize("recipe", [{"dta": {}}, {"data": {"resize": "zoom"}}, {"phases": {"a": {"epochs": 0}}}])
def test_schema_rejects_invalid_recipes(recipe):
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(recipe, build_json_schema())


def test_invalid_class_directories_do_not_fall_back_to_file_name_labels(tmp_path, write_photos):
    write_photos(tmp_path / "given/train", ["cat", "dog"])
    write_photos(tmp_path / "given/test", ["cat", "dog", "fox"], start=50)
    for path in list(tmp_path.glob("given/*/*/*")):
        path.rename(path.with_name(f"{['IMG', 'DSC'][int(path.stem) % 2]}_{path.name}"))
    with pytest.raises(kerasrecipes.InputError, match="fox"):
        kerasrecipes.init(tmp_path / "given", out=tmp_path / "recipe.yaml")


def test_init_takes_directory_for_each_split_and_prints_accents(write_photos):
    write_photos(Path("wine/a"), ["rosé", "red"])
    write_photos(Path("wine/b"), ["rosé", "red"], start=50)
    path = kerasrecipes.init("wine", ["data.folder={train: wine/a, validation: wine/b}"])
    text = path.read_text(encoding="utf-8")
    assert "{train: wine/a, validation: wine/b}" in text and '"rosé"' in text

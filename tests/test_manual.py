"""Run the manual's examples in order, and check its links."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import keras
import pytest
from PIL import ExifTags, Image

import kerasrecipes
from kerasrecipes.recipe.document import parse_yaml
from kerasrecipes.recipe.reference import render_reference

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
pytestmark = pytest.mark.usefixtures("in_tmp_path")


def read_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


def run_python_blocks(*pages):
    script = "\n".join(block for page in pages for block in read_code_blocks(page, "python"))
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-3000:]
    return process.stdout


@pytest.fixture
def photo(photos):
    """Write an EXIF-rotated JPEG of an ambiguous class, large enough to be decoded at a reduced scale."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    blend = Image.blend(Image.open(photos / "red/0.png"), Image.open(photos / "blue/0.png"), 0.5)
    blend.resize((2600, 1900), Image.NEAREST).save("photo.jpg", exif=exif)


@pytest.mark.slow
def test_ten_line_onnx_example_matches_predict(photo):
    for line in "".join(
        read_code_blocks("docs/start.md", "sh") + read_code_blocks("docs/export.md", "sh")
    ).splitlines():
        # In processes of their own, as tf2onnx takes gigabytes that it never frees.
        process = subprocess.run([sys.executable, "-m", *shlex.split(line)], capture_output=True, text=True)
        assert process.returncode == 0, process.stderr[-3000:]
    (expected,) = kerasrecipes.load("runs/photos").predict("photo.jpg")
    label, confidence = run_python_blocks("docs/export.md").split()
    assert expected.confidence < 0.999
    assert len(read_code_blocks("docs/export.md", "python")[0].splitlines()) <= 10
    assert (label, float(confidence)) == (expected.label, pytest.approx(expected.confidence, abs=1e-4))
    assert run_python_blocks("docs/runs.md").split()[-1] == expected.label


@pytest.mark.slow
def test_the_python_pages_run(photo):
    assert "Test accuracy" in run_python_blocks("docs/python.md", "docs/extending.md")
    assert len(list(Path("runs").glob("*/result.json"))) == 4
    assert "val_accuracy" in Path("log.csv").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_recipes_load_and_links_resolve(page):
    if "models/mine.keras" in page.read_text():
        Path("models").mkdir()
        pixels = keras.Input((32, 32, 3))
        keras.Model(pixels, keras.layers.Conv2D(4, 3)(pixels)).save("models/mine.keras")
    for text in read_code_blocks(page, "yaml"):
        values = parse_yaml(text, page.name)[0]
        if values.keys() <= kerasrecipes.ResolvedRecipe.model_fields.keys() and "hf://" not in text:
            Path("example.yaml").write_text(text if "data" in values else text + "data: {folder: photos}")
            assert kerasrecipes.load_recipe("example.yaml").phases
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = Path(os.path.normpath(page.parent / target)) if target else page
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in {
            re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
        }


def test_the_reference_is_current():
    assert (ROOT / "docs/reference.md").read_text() == render_reference(), "run `make generated`"

import shutil
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

import kerasrecipes
from kerasrecipes.inference.heatmaps import compute_heatmaps
from kerasrecipes.models.builder import build_network

pytestmark = [pytest.mark.usefixtures("in_tmp_path"), pytest.mark.charts]

HTML_INJECTION = "<img src=x onerror=console.error(1)>"


@pytest.fixture(scope="module")
def load_page():
    """Return a function that loads a page at 375 px, checks its requests, images and size, and returns its text."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)

        def load_page(path):
            page, events = browser.new_page(viewport={"width": 375, "height": 700}), []
            for event_name in ("console", "pageerror", "request"):
                page.on(event_name, lambda event: events.append(getattr(event, "url", event)))
            page.goto(path.resolve().as_uri())
            assert [event for event in events if not str(event).startswith("data:")] == [path.resolve().as_uri()]
            assert page.evaluate(
                "document.images.length > 0 && [...document.images].every(image => image.naturalWidth)"
            )
            assert page.evaluate("document.documentElement.scrollWidth") <= 375
            assert path.stat().st_size < 5_000_000
            return page.inner_text("body")

        yield load_page
        browser.close()


def write_recipe(class_count):
    names = [HTML_INJECTION, *(f"class {index}" for index in range(1, class_count))]
    images = np.random.default_rng(0).integers(0, 255, (class_count * 20, 28, 28, 3), np.uint8)
    images[1] = images[0]
    np.savez("noise.npz", images=images, labels=names * 20)
    Path("noise.yaml").write_text(
        "data: {arrays: noise.npz, image_size: 28}\naugment: {flip: both}\n"
        "model: {layers: [{Conv2D: {filters: 2, kernel_size: 3}}]}\n"
        "phases: {'$\\frac <b>': {epochs: 2}, 第二: {epochs: 1}}"
    )


@pytest.mark.parametrize(("class_count", "heading"), [(2, "Confusion"), (102, "The most confused pairs")])
@pytest.mark.slow
def test_run_report_renders_and_escapes_names(load_page, class_count, heading):
    write_recipe(class_count)
    run = kerasrecipes.run("noise.yaml")
    text = load_page(run.folder / "report.html")
    assert f"{run.result.test.accuracy:.1%} test accuracy" in text
    assert all(
        part in text for part in (HTML_INJECTION, heading, "Calibration", "taken for", "Augmented", "$\\frac <b>")
    )


@pytest.mark.slow
def test_benchmark_and_audit_reports_render_and_escape_names(load_page):
    write_recipe(2)
    Path("suite.yaml").write_text(
        f"runs: [{{recipe: noise.yaml, name: '{HTML_INJECTION}', set: {{phases.第二: null}}}}]"
    )
    assert HTML_INJECTION in load_page(kerasrecipes.benchmark("suite.yaml").folder / "report.html")
    audit = kerasrecipes.audit("noise.yaml", ["model.backbone=dinov2_small"])
    assert HTML_INJECTION in load_page(audit.folder / "report.html")


def test_run_without_held_out_images_has_a_report():
    write_recipe(2)
    run = kerasrecipes.run("noise.yaml", {"data.split": {"validation": 0, "test": 0}, "phases.第二": None})
    assert "accuracy on new images is unknown" in (run.folder / "report.html").read_text(encoding="utf-8")


def test_heatmap_marks_the_pixels_that_determine_the_class():
    recipe = {"data": {"folder": "a", "image_size": [4, 6]}, "model": {"layers": ["ReLU"]}}
    network = build_network(kerasrecipes.load_recipe(recipe), "ab")
    network.model.get_layer("logits").set_weights([np.eye(3, 2), np.zeros(2)])  # red means 0, green means 1
    pixels = np.zeros((2, 4, 6, 3), np.uint8)
    pixels[:, 1, 4, 0] = pixels[:, 3, 0, 1] = 255
    heatmaps = compute_heatmaps(network, pixels, np.array([0, 1]))
    assert [np.argwhere(grid).tolist() for grid in heatmaps] == [[[1, 4]], [[3, 0]]]
    assert np.array_equal(compute_heatmaps(network, pixels[:1], np.array([0])), heatmaps[:1])


@pytest.mark.parametrize("pooling", ["token", "average"])
def test_transformer_heatmap_has_one_cell_per_patch(pooling):
    recipe = {
        "data": {"folder": "a", "image_size": [28, 42]},
        "model": {"weights": "random", "head": {"pooling": pooling}},
    }
    pixels = np.random.default_rng(0).integers(0, 255, (2, 28, 42, 3), np.uint8)
    heatmaps = compute_heatmaps(build_network(kerasrecipes.load_recipe(recipe), "ab"), pixels[[0, 0]], np.array([0, 1]))
    assert heatmaps.shape == (2, 2, 3)
    assert heatmaps.max() == 1
    assert heatmaps.std() > 0

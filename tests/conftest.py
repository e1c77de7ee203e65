import ctypes
import gc
import itertools
import os
import platform
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from matplotlib.figure import Figure
from PIL import Image

import kerasrecipes
from kerasrecipes import objectives
from kerasrecipes.backends.defaults import import_keras
from kerasrecipes.models.backbones import catalog
from kerasrecipes.system import user_modules
from kerasrecipes.system.environment import tune_process

tune_process()
keras = import_keras()

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")

_TEST_COUNTER = itertools.count(1)


def pytest_collection_finish():
    """Exclude the imported libraries' objects from garbage collections, which would each scan them all."""
    gc.freeze()


@pytest.fixture(autouse=True)
def cache_directory(tmp_path_factory, monkeypatch):
    """Give every test an empty feature cache, separate from the user's."""
    directory = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("KERASRECIPES_CACHE", str(directory))
    return directory


@pytest.fixture(autouse=True)
def clear_registries():
    yield
    catalog.BACKBONES.clear()
    catalog.LAYERS.clear()
    objectives.REGISTERED_LOSSES.clear()
    objectives.REGISTERED_METRICS.clear()
    user_modules.IMPORTED_MODULES.clear()


class _BlankFigure(Figure):
    def savefig(self, target, **options):
        if isinstance(target, os.PathLike):  # a standalone file, not a chart in a page
            super().savefig(target, **options)


@pytest.fixture(autouse=True)
def blank_charts(request, monkeypatch):
    """Rendering a report's charts takes a quarter of a small run. The plotting code still runs."""
    if not request.node.get_closest_marker("charts"):
        monkeypatch.setattr("kerasrecipes.reports.html.Figure", _BlankFigure)


def _free_memory():
    """Models have reference cycles. After `tune_process`, collections are rare and glibc keeps freed memory."""
    keras.utils.clear_session(free_memory=False)
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@pytest.fixture(autouse=True)
def free_memory_periodically(request):
    yield
    if request.node.get_closest_marker("slow") or next(_TEST_COUNTER) % 50 == 0:
        _free_memory()


@pytest.fixture(scope="session")
def shared():
    """The directory with `data` and `reference`, which are not part of the repository."""
    if not os.environ.get("KERASRECIPES_SHARED"):
        pytest.skip("KERASRECIPES_SHARED is not set")
    return Path(os.environ["KERASRECIPES_SHARED"]).resolve()


@pytest.fixture(scope="session")
def write_photos():
    """Return a function that writes noisy images, coloured by class, as directory/<class>/<index>.png."""

    def write(directory, classes=("red", "green", "blue"), count=12, size=40, start=0):
        for class_index, name in enumerate(classes):
            (directory / name).mkdir(parents=True, exist_ok=True)
            for index in range(start, start + count):
                pixels = np.random.default_rng([class_index, index]).integers(0, 160, (size, size, 3), dtype=np.uint8)
                pixels[..., class_index % 3] += 80
                Image.fromarray(pixels).save(directory / name / f"{index}.png")
        return directory

    return write


@pytest.fixture
def photos(tmp_path, write_photos):
    return write_photos(tmp_path / "photos")


@pytest.fixture
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def resnet(photos, monkeypatch):
    import small_resnet  # it imports Keras, which has to come after `tune_process`

    small_resnet.install(monkeypatch)
    model = {"backbone": small_resnet.NAME}
    return {"data": {"folder": photos, "image_size": 32}, "model": model, "training": {"epochs": 2}}


@pytest.fixture
def scratch(photos):
    layers = [{"Conv2D": {"filters": 4, "kernel_size": 3, "activation": "relu"}}, "BatchNormalization"]
    return {
        "data": {"folder": photos, "image_size": 8},
        "model": {"layers": layers, "head": {"dropout": 0.2}},
        "training": {"epochs": 3, "batch_size": 8},
    }


@pytest.fixture(scope="session")
def small_run(tmp_path_factory, write_photos):
    """A trained run for read-only tests. Its images are in the sibling directory `photos`."""
    directory = tmp_path_factory.mktemp("small")
    recipe = {
        "data": {"folder": write_photos(directory / "photos", ("red", "<img src=x onerror=console.error(1)>", "blue"))},
        "model": {"layers": [{"Conv2D": {"filters": 6, "kernel_size": 3, "activation": "tanh"}}]},
        "training": {"epochs": 5, "batch_size": 8, "learning_rate": 0.05},
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERASRECIPES_CACHE", str(directory / "cache"))
        return kerasrecipes.run(recipe, {"data.image_size": 8}, out=directory / "run")

"""The library ignores and preserves the process's global settings."""

import subprocess
import sys

import keras
import pytest
from run_helpers import assert_same_weights

import kerasrecipes

pytestmark = pytest.mark.usefixtures("in_tmp_path")

PREDICT_IN_THREADS = """
import gc, os, sys
from concurrent.futures import ThreadPoolExecutor
from PIL import Image

def get_settings():
    return Image.MAX_IMAGE_PIXELS, gc.get_freeze_count(), gc.get_threshold(), gc.isenabled(), os.fstat(2).st_ino

before = get_settings()
import kerasrecipes
with ThreadPoolExecutor(4) as pool:
    list(pool.map(lambda _: kerasrecipes.load("run").predict(sys.argv[1]), range(8)))
assert get_settings() == before, (get_settings(), before)
"""


def test_dtype_policy_and_data_format_are_ignored_and_restored(scratch, photos):
    expected_run = kerasrecipes.run(scratch, out="plain")
    keras.config.set_dtype_policy("mixed_float16")
    keras.config.set_image_data_format("channels_first")
    try:
        run = kerasrecipes.run(scratch, out="other")
        assert len(run.predict(photos)) == 36
        assert kerasrecipes.export(run, "litert").difference < 1e-4
        assert (keras.config.dtype_policy().name, keras.config.image_data_format()) == (
            "mixed_float16",
            "channels_first",
        )
    finally:
        keras.config.set_dtype_policy("float32")
        keras.config.set_image_data_format("channels_last")
    assert {layer.compute_dtype for layer in run.model.layers} == {"float32"}
    assert_same_weights(expected_run, run)


def test_threaded_prediction_preserves_pillow_gc_and_stderr_settings(scratch, photos):
    kerasrecipes.run(scratch, out="run")
    process = subprocess.run([sys.executable, "-c", PREDICT_IN_THREADS, photos], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


def test_search_preserves_the_keras_session(scratch):
    first_name = keras.layers.Dense(1).name
    kerasrecipes.search(scratch, {"search.trials": 2, "search.tuner": "random", "training.epochs": 1})
    assert keras.layers.Dense(1).name not in ("dense", first_name)  # clear_session would start the numbering again

"""On a GPU, compiling takes most of a short run. JAX compiles the same programs on a CPU."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

MAX_COMPILATION_COUNT = 25
SCRIPT = """
import jax, keras, pytest
import kerasrecipes, small_transformer

small_transformer.install(pytest.MonkeyPatch())
keras.distribution.list_devices = lambda *_: ["gpu:0"]
jax.config.update("jax_log_compiles", True)
model = {"backbone": small_transformer.NAME, "head": {"pooling": "attention", "blocks": [2, 4], "tokens": 8}}
kerasrecipes.run({"data": {"folder": "photos", "image_size": 16}, "model": model, "training": {"epochs": 2}})
"""


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="the jax extra is not installed")
def test_frozen_run_stays_within_the_compilation_limit(tmp_path, write_photos):
    write_photos(tmp_path / "photos", count=17)
    python_path = os.pathsep.join(map(str, Path(__file__).parents[:2]))
    environment = os.environ | {"KERAS_BACKEND": "jax", "PYTHONPATH": python_path}
    command = [sys.executable, "-c", SCRIPT]
    process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-3000:]
    programs = re.findall(r"Finished XLA compilation of (\S+)", process.stderr)
    assert "jit(predict_step)" in programs
    assert len(programs) <= MAX_COMPILATION_COUNT, programs

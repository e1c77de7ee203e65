from pathlib import Path

import numpy as np

from kerasrecipes.data.file_scanner import find_images
from kerasrecipes.data.from_arrays import from_arrays


def test_each_input_gives_an_example_in_order(photos, monkeypatch):
    monkeypatch.chdir(photos)
    paths = ["red/1.png", "blue/1.png", "red/1.png", str(photos / "red/1.png")]
    examples, _ = find_images([Path(path) for path in paths])
    assert [example.path for example in examples] == paths


def test_arrays_are_saved_beside_the_runs_and_not_in_the_cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved = Path(from_arrays(np.zeros((2, 4, 4), np.uint8), [0, 1])["arrays"])
    assert saved.is_file()
    assert saved.parent == tmp_path.resolve() / "runs/arrays"

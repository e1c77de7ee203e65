import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import kerasrecipes
from kerasrecipes.commands.export.command import FORMATS

LATIN_1_NAME = b"caf\xe9".decode(errors="surrogateescape")

pytestmark = pytest.mark.usefixtures("in_tmp_path")
requires_byte_paths = pytest.mark.skipif(sys.platform != "linux", reason="file names must be Unicode here")


@pytest.mark.parametrize(
    ("format_name", "conflict"), [("onnx", "model"), ("onnx", "model.json"), ("saved_model", "model")]
)
def test_a_file_created_during_conversion_is_not_overwritten(small_run, monkeypatch, format_name, conflict):
    export_format = FORMATS[format_name]

    def write_and_create_conflict(model, path):
        export_format.write(model, path)
        Path(conflict).write_text("existing")

    monkeypatch.setitem(FORMATS, format_name, replace(export_format, write=write_and_create_conflict))
    with pytest.raises(kerasrecipes.InputError, match=f"{conflict} already exists"):
        kerasrecipes.export(small_run, format_name, "model")
    assert {path.name: path.read_text() for path in Path().iterdir()} == {conflict: "existing"}


def test_a_dangling_symlink_is_not_replaced(small_run):
    Path("model.onnx").symlink_to("unmounted/model.onnx")
    with pytest.raises(kerasrecipes.InputError, match="already exists"):
        kerasrecipes.export(small_run, out="model.onnx")
    assert Path("model.onnx").is_symlink()


@requires_byte_paths
def test_run_and_predict_work_in_latin_1_run_and_cache_directories(scratch, photos, monkeypatch):
    monkeypatch.setenv("KERASRECIPES_CACHE", f"{LATIN_1_NAME}/cache")
    run = kerasrecipes.run(scratch, out=f"{LATIN_1_NAME}/run", tensorboard=True)
    assert list(run.folder.glob("tensorboard/*/*tfevents*"))
    assert (run.folder / "predict.tflite").exists()
    shutil.copytree(run.folder, "ascii")
    assert kerasrecipes.load(run.folder).predict(photos) == kerasrecipes.load("ascii").predict(photos)


@requires_byte_paths
@pytest.mark.parametrize(("format_name", "quantize"), [("onnx", "int8"), ("litert", None), ("saved_model", None)])
def test_export_works_in_a_latin_1_directory(small_run, format_name, quantize):
    Path(LATIN_1_NAME).mkdir()
    exported = kerasrecipes.export(small_run, format_name, f"{LATIN_1_NAME}/model", quantize=quantize)
    assert exported.difference < 1e-4
    assert sorted(path.name for path in Path(LATIN_1_NAME).iterdir()) == ["model", "model.json"]

import zipfile

import keras
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import encode, number_types, packer
from flatbuffers.table import Table

import kerasrecipes
from kerasrecipes.commands.export.command import FORMATS
from kerasrecipes.features.litert import converter

LITERT = FORMATS["litert"]


def read_metadata(content):
    model = schema.ModelT.InitFromPackedBuf(content)
    return {entry.name.decode(): bytes(model.buffers[entry.buffer].data) for entry in model.metadata}


def get_offset(table, index):
    return table.Offset(4 + 2 * index)


def read_tables(table, index):
    offset = get_offset(table, index)
    positions = (table.Vector(offset) + 4 * item for item in range(table.VectorLen(offset)))
    return [Table(table.Bytes, table.Indirect(position)) for position in positions]


def read_string(table, index):
    return table.String(table.Pos + get_offset(table, index)).decode()


@pytest.mark.parametrize(
    "layer", [keras.layers.Conv2D(2000, 3), keras.layers.Dense(6000)], ids=["convolution", "fully connected"]
)
def test_int8_min_runtime_version_equals_that_of_tensorflows_quantizer(tmp_path, monkeypatch, layer):
    pixels = keras.Input((3, 3, 3), name="pixels")
    model = keras.Model(pixels, layer(pixels))
    monkeypatch.setattr(converter, "can_lower_graph", lambda _: False)
    LITERT.write(model, tmp_path / "float32")
    LITERT.quantize(model, tmp_path / "float32", "int8", [], tmp_path / "int8")
    expected = read_metadata(converter.convert_to_litert(pixels, model.outputs, "int8"))["min_runtime_version"]
    assert read_metadata((tmp_path / "float32").read_bytes())["min_runtime_version"] != expected
    assert read_metadata((tmp_path / "int8").read_bytes())["min_runtime_version"] == expected


def test_a_lowered_export_states_the_runtime_version_that_tensorflow_states_for_gelu(tmp_path, monkeypatch):
    pixels = keras.Input((3, 3, 3), name="pixels")
    model = keras.Model(pixels, keras.layers.Dense(4, "gelu")(pixels))
    LITERT.write(model, tmp_path / "lowered")
    monkeypatch.setattr(converter, "can_lower_graph", lambda _: False)
    LITERT.write(model, tmp_path / "converted")
    actual, expected = (read_metadata((tmp_path / name).read_bytes()) for name in ("lowered", "converted"))
    assert list(actual) == ["min_runtime_version"]
    assert actual["min_runtime_version"] == expected["min_runtime_version"]


@pytest.mark.parametrize("quantize", [None, "float16", "int8"])
def test_export_has_mediapipe_normalization_and_labels(small_run, tmp_path, quantize):
    """The field indices are those of MediaPipe's metadata_schema.fbs."""
    path = kerasrecipes.export(small_run, out=tmp_path / "model.tflite", quantize=quantize).path
    metadata = read_metadata(path.read_bytes())["TFLITE_METADATA"]
    assert metadata[4:8] == b"M001"
    (subgraph,) = read_tables(Table(metadata, encode.Get(packer.uoffset, metadata, 0)), 3)
    (pixels,), (output,) = read_tables(subgraph, 2), read_tables(subgraph, 3)
    (process_unit,), (label_file,) = read_tables(pixels, 4), read_tables(output, 6)
    options = Table(metadata, process_unit.Indirect(process_unit.Pos + get_offset(process_unit, 1)))
    mean_and_std = [options.GetVectorAsNumpy(number_types.Float32Flags, get_offset(options, index)) for index in (0, 1)]
    np.testing.assert_array_equal(mean_and_std, [[0], [1]])
    assert read_string(output, 0) == "probabilities"
    with zipfile.ZipFile(path) as archive:
        assert archive.read(read_string(label_file, 0)).decode().splitlines() == list(small_run.classes)


def test_each_label_takes_one_line_whatever_its_characters(small_run, tmp_path):
    LITERT.write(small_run.model, tmp_path / "model")
    LITERT.write_labels(tmp_path / "model", {"probabilities": ["two\r\nlines", "猫", "caf\udce9"]})
    with zipfile.ZipFile(tmp_path / "model") as archive:
        assert archive.read("probabilities.txt").decode() == "two lines\n猫\ncaf\\udce9\n"

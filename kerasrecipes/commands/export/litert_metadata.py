"""The metadata of an exported .tflite file: its minimum runtime version, and what MediaPipe's ImageClassifier reads."""

import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from kerasrecipes.features.litert.flatbuffer import pack_model
from kerasrecipes.models import layer_names

# Enum and union values of the TFLite metadata schema (metadata_schema.fbs), for which LiteRT has no generated classes.
_RGB, _FEATURE_PROPERTIES, _IMAGE_PROPERTIES, _NORMALIZATION_OPTIONS, _TENSOR_AXIS_LABELS = 1, 1, 2, 1, 2

# A flatbuffer table by field index. A value is a byte, a string, a table, a list of tables or a float32 vector.
Table = dict[int, Any]


def bump_min_runtime_version(model: Any, version: str) -> None:
    """Set the `min_runtime_version` of the unpacked `model` to `version`, unless it already states a later one."""
    buffer = _get_metadata_buffer(model, "min_runtime_version")
    current = bytes(buffer.data).rstrip(b"\0").decode() or "0"
    latest = max(current, version, key=lambda text: tuple(map(int, text.split("."))))
    buffer.data = np.frombuffer(latest.encode().ljust(16, b"\0"), np.uint8)


def write_classifier_metadata(path: Path, labels_by_output: Mapping[str, Sequence[str]]) -> None:
    """Describe the input and outputs of the model at `path`, and append each output's labels as a ZIP member."""
    model = schema.ModelT.InitFromPackedBuf(path.read_bytes())
    builder = flatbuffers.Builder()
    builder.Finish(_pack_table(builder, _build_metadata(list(labels_by_output))), file_identifier=b"M001")
    _get_metadata_buffer(model, "TFLITE_METADATA").data = np.frombuffer(builder.Output(), np.uint8)
    path.write_bytes(pack_model(model))
    with zipfile.ZipFile(path, "a") as archive:
        for name, labels in labels_by_output.items():
            lines = "".join(" ".join(label.splitlines()) + "\n" for label in labels)
            archive.writestr(zipfile.ZipInfo(f"{name}.txt"), lines.encode(errors="backslashreplace"))


def _get_metadata_buffer(model: Any, name: str) -> Any:
    """Return the buffer of the metadata entry `name`, after adding an empty entry if `model` has none."""
    for entry in model.metadata:
        if entry.name == name.encode():
            return model.buffers[entry.buffer]
    model.metadata.append(schema.MetadataT(name.encode(), len(model.buffers)))
    model.buffers.append(schema.BufferT(np.zeros(0, np.uint8)))
    return model.buffers[-1]


def _build_metadata(output_names: Sequence[str]) -> Table:
    # The model normalizes its own input, so mean 0 and std 1 make MediaPipe pass on values from 0 to 255.
    normalization = {0: np.zeros(1, np.float32), 1: np.ones(1, np.float32)}
    input_metadata = {  # TensorMetadata: name, content, process_units
        0: layer_names.PIXELS,
        3: {0: _IMAGE_PROPERTIES, 1: {0: _RGB}},
        4: [{0: _NORMALIZATION_OPTIONS, 1: normalization}],
    }
    output_metadata = [  # TensorMetadata: name, content, associated_files
        {0: name, 3: {0: _FEATURE_PROPERTIES, 1: {}}, 6: [{0: f"{name}.txt", 2: _TENSOR_AXIS_LABELS}]}
        for name in output_names
    ]
    subgraph = {2: [input_metadata], 3: output_metadata}  # SubGraphMetadata: its input and output tensors
    return {3: [subgraph], 7: "1.0.0"}  # ModelMetadata: subgraph_metadata, min_parser_version


def _pack_table(builder: flatbuffers.Builder, table: Table) -> int:
    offsets = {index: _pack_value(builder, value) for index, value in table.items() if not isinstance(value, int)}
    builder.StartObject(max(table, default=-1) + 1)
    for index, value in table.items():
        if index in offsets:
            builder.PrependUOffsetTRelativeSlot(index, offsets[index], 0)
        else:
            builder.PrependUint8Slot(index, value, 0)
    return builder.EndObject()


def _pack_value(builder: flatbuffers.Builder, value: str | np.ndarray | Table | list[Table]) -> int:
    if isinstance(value, str):
        return builder.CreateString(value)
    if isinstance(value, np.ndarray):
        return builder.CreateNumpyVector(value)
    if isinstance(value, dict):
        return _pack_table(builder, value)
    offsets = [_pack_table(builder, table) for table in value]
    builder.StartVector(4, len(offsets), 4)
    for offset in reversed(offsets):
        builder.PrependUOffsetTRelative(offset)
    return builder.EndVector()

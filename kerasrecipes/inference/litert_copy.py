"""predict.tflite: the run's model in float32 for LiteRT, so that predicting starts without TensorFlow.

If the model starts with frozen layers, their features are its last output, and head.tflite takes them as input. The two
are used only while they and model.keras are all as the run wrote them. Without them, `predict` loads model.keras.
"""

import mmap
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from kerasrecipes.storage.record import MODEL_FILE, FrozenCut
from kerasrecipes.system.atomic_io import write_atomically

if TYPE_CHECKING:
    import keras

LITERT_MODEL_FILE, LITERT_HEAD_FILE = "predict.tflite", "head.tflite"


def write_litert_copy(
    directory: Path, model: "keras.Model", frozen: FrozenCut | None
) -> tuple[list[int] | None, FrozenCut | None]:
    """Return the checksums, or None if a layer can't be lowered, and `frozen`, or None if its layer is not a cut."""
    from kerasrecipes.features.litert.lowering import can_lower_graph, lower_graph
    from kerasrecipes.models.heads import get_named_outputs

    outputs = list(get_named_outputs(model).values())
    head_input = find_head_input(outputs, frozen.layer) if frozen else None
    frozen, features = (None, []) if head_input is None else (frozen, [head_input])
    if not can_lower_graph([*outputs, *features]):
        return None, frozen
    with write_atomically(directory / LITERT_MODEL_FILE, durable=False) as temporary_path:
        temporary_path.write_bytes(lower_graph(model.inputs[0], [*outputs, *features], "float32"))
    if head_input is not None:
        with write_atomically(directory / LITERT_HEAD_FILE, durable=False) as temporary_path:
            temporary_path.write_bytes(lower_graph(head_input, outputs, "float32"))
    return compute_checksums(directory), frozen


def find_head_input(outputs: list["keras.KerasTensor"], layer: str) -> "keras.KerasTensor | None":
    """Return the output of `layer`, if `outputs` can be computed from it alone."""
    from kerasrecipes.models.graph import sort_nodes_topologically

    nodes = sort_nodes_topologically(*outputs)
    if len(matches := [node.outputs[0] for node in nodes if node.operation.name == layer]) != 1:
        return None
    upstream = {id(tensor) for node in sort_nodes_topologically(matches[0]) for tensor in node.outputs}
    consumed = [*outputs, *(tensor for node in nodes if id(node.outputs[0]) not in upstream for tensor in node.inputs)]
    return matches[0] if upstream.intersection(map(id, consumed)) == {id(matches[0])} else None


def compute_checksums(directory: Path) -> list[int] | None:
    file_names = (
        [LITERT_MODEL_FILE, LITERT_HEAD_FILE] if (directory / LITERT_HEAD_FILE).exists() else [LITERT_MODEL_FILE]
    )
    with suppress(OSError, ValueError, zipfile.BadZipFile), zipfile.ZipFile(directory / MODEL_FILE) as archive:
        return [
            *(_compute_crc32(directory / name) for name in file_names),
            *(member.CRC for member in archive.infolist()),
        ]
    return None


def _compute_crc32(path: Path) -> int:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return zlib.crc32(content)

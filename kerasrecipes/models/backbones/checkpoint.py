"""Read and validate the tensors of a safetensors file, one at a time."""

import re
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from kerasrecipes.errors import InputError

_TRANSFORMERS_RESNET_BLOCK = re.compile(
    r"encoder\.stages\.(\d+)\.layers\.(\d+)\.(?:layer\.(\d+)|shortcut)\.(\w+)\.(\w+)"
)


def normalize_tensor_name(stored_name: str) -> str:
    """Return timm's name for a ResNet's tensor, and transformers' name in the bare model for a transformer's."""
    # A transformers model with a classifier nests its backbone under the family's name.
    name = re.sub(r"^(dinov2|vit|resnet)\.", "", stored_name)
    if match := _TRANSFORMERS_RESNET_BLOCK.fullmatch(name):
        stage, block, layer, kind, tensor = match.groups()
        convolution, norm = (
            ("downsample.0", "downsample.1") if layer is None else (f"conv{int(layer) + 1}", f"bn{int(layer) + 1}")
        )
        return f"layer{int(stage) + 1}.{block}.{convolution if kind == 'convolution' else norm}.{tensor}"
    return name.replace("embedder.embedder.convolution", "conv1").replace("embedder.embedder.normalization", "bn1")


class Checkpoint:
    def __init__(self, path: Path, backbone: str, advice: str) -> None:
        self._path, self._backbone, self._advice = path, backbone, advice
        try:
            self._file = safe_open(path, framework="numpy")
        except (SafetensorError, OSError) as error:
            raise self._create_error(f"expected a whole safetensors file, but reading it failed ({error})") from error
        self._stored_names = {normalize_tensor_name(name): name for name in self._file.keys()}  # noqa: SIM118
        self._unread = set(self._stored_names)

    def read(self, name: str, *shape: int) -> np.ndarray:
        if name not in self._stored_names:
            raise self._create_error(
                f'expected a tensor "{name}", found none of that name among {len(self._stored_names)}'
            )
        header = self._file.get_slice(self._stored_names[name])
        if tuple(header.get_shape()) != shape:
            raise self._create_error(f'expected "{name}" to have shape {shape}, found {tuple(header.get_shape())}')
        if header.get_dtype() not in ("F64", "F32", "F16", "BF16"):
            raise self._create_error(f'expected "{name}" to hold floats of 16 bits or more, found {header.get_dtype()}')
        tensor = self._file.get_tensor(self._stored_names[name]).astype(np.float32, copy=False)
        if not np.isfinite(tensor).all():
            raise self._create_error(f'expected "{name}" to hold finite numbers, found NaN or infinity')
        self._unread.discard(name)
        return tensor

    def validate_all_read(self, unused_prefixes: tuple[str, ...]) -> None:
        """Reject a larger variant: ResNet-34's file has every tensor of ResNet-18, with the same shape."""
        unread = (name for name in self._unread if not name.startswith(unused_prefixes))
        extra = sorted(name for name in unread if not name.endswith("num_batches_tracked"))
        if extra:
            raise self._create_error(f'expected only its own tensors, found {len(extra)} more, such as "{extra[0]}"')

    def _create_error(self, problem: str) -> InputError:
        return InputError(f"{self._path} does not hold weights for {self._backbone}: {problem}.\n{self._advice}")

"""The torch backend."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import keras
import numpy as np
import torch

from kerasrecipes.backends.backend import Backend, Tensor


class TorchBackend(Backend):
    name, version, gpu_package = "torch", str(torch.__version__), "PyTorch with CUDA"
    traces_models = False
    max_bytes_per_execution = 0  # it runs eagerly, so several steps per execution save nothing

    @contextmanager
    def disable_tf32(self) -> Iterator[None]:
        operations = torch.backends.cuda.matmul, torch.backends.cudnn.conv
        previous_precisions = [operation.fp32_precision for operation in operations]
        for operation in operations:
            operation.fp32_precision = "ieee"
        try:
            yield
        finally:
            for operation, precision in zip(operations, previous_precisions, strict=True):
                operation.fp32_precision = precision

    def compute_gradient(self, function: Callable[[Tensor], Tensor], inputs: Tensor) -> np.ndarray:
        inputs = inputs.detach().requires_grad_()
        return _convert_to_numpy(torch.autograd.grad(function(inputs), inputs, materialize_grads=True)[0])

    def get_compute_capability(self) -> int:
        return int(torch.cuda.get_device_capability()[0]) if torch.version.cuda else 0

    @contextmanager
    def seed_epochs(self, seed: Sequence[int]) -> Iterator[list[keras.callbacks.Callback]]:
        """An unseeded Dropout layer draws from torch's global generator, which is restored afterwards."""

        epochs: list[int] = []

        def seed_epoch(batch: int, logs: object) -> None:
            # Not at the epoch's start: torch's DataLoader then draws from the generator, in a fit's first epoch only.
            if batch == 0:
                torch.manual_seed(np.random.default_rng([*seed, epochs[-1]]).integers(2**31))

        with torch.random.fork_rng(range(torch.cuda.device_count())):
            yield [
                keras.callbacks.LambdaCallback(lambda epoch, _: epochs.append(epoch), on_train_batch_begin=seed_epoch)
            ]

    def convert_batch(self, arrays: Sequence[np.ndarray]) -> tuple[Tensor, ...]:
        return tuple(map(_convert_to_tensor, arrays))

    def predict_batch(self, model: keras.Model, inputs: np.ndarray) -> list[np.ndarray]:
        with torch.no_grad():
            outputs = model(_convert_to_tensor(inputs), training=False)
        return list(map(_convert_to_numpy, keras.tree.flatten(outputs)))


def _convert_to_tensor(array: np.ndarray) -> Tensor:
    """Keras copies every array on the host, and converts bfloat16 through float32."""
    array = np.require(array, requirements=("C_CONTIGUOUS", "WRITEABLE"))
    is_bfloat16 = array.dtype.name == "bfloat16"
    tensor = torch.from_numpy(array.view(np.int16)).view(torch.bfloat16) if is_bfloat16 else torch.from_numpy(array)
    return keras.ops.convert_to_tensor(tensor)


def _convert_to_numpy(tensor: Tensor) -> np.ndarray:
    if tensor.dtype == torch.bfloat16:
        return np.asarray(tensor.view(torch.int16).cpu()).view("bfloat16")
    return np.asarray(tensor.cpu())


BACKEND = TorchBackend()

"""One thread that runs the model on all pending requests as a batch, so that it uses every core."""

import base64
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

import numpy as np

from kerasrecipes.data.dataset import Example
from kerasrecipes.inference.base import Outputs, Predictor
from kerasrecipes.inference.predictor import Run
from kerasrecipes.system.progress import suppress_progress

if TYPE_CHECKING:
    from kerasrecipes.inference.heatmap_writer import HeatmapWriter

MAX_BATCH_SIZE = 32


@dataclass(frozen=True)
class PredictionRequest:
    example: Example
    pixels: np.ndarray  # `example`, decoded at the model's input size
    top: int
    probabilities: bool
    heat_map: bool
    response: Future[dict[str, Any]] = field(default_factory=Future)

    def get_decoded_example(self) -> Example:
        return replace(self.example, read=lambda: self.pixels)


class Batcher:
    def __init__(self, predictor: Predictor) -> None:
        self._predictor, self._executor = predictor, ThreadPoolExecutor(1)
        self._queue: SimpleQueue[PredictionRequest] = SimpleQueue()
        for batch_size in (MAX_BATCH_SIZE, 1):  # each has its own engine, which no request should wait for
            predictor.get_engine(batch_size)(np.zeros((1, *predictor.image_format.image_size, 3), np.uint8))

    def submit_request(self, request: PredictionRequest) -> Future[dict[str, Any]]:
        self._queue.put(request)
        self._executor.submit(self._process_batch)
        return request.response

    def _process_batch(self) -> None:
        pending = [self._queue.get() for _ in range(min(self._queue.qsize(), MAX_BATCH_SIZE))]
        if not (requests := [request for request in pending if request.response.set_running_or_notify_cancel()]):
            return
        with suppress_progress():
            try:
                # `outputs` bypasses the cache, so an upload leaves nothing on the disk.
                batch_outputs = list(
                    self._predictor.predict_examples([request.get_decoded_example() for request in requests])
                )
            except Exception as error:
                for request in requests:
                    request.response.set_exception(RuntimeError(f"Prediction failed: {error!r}"))
                return
            for request, outputs in zip(requests, batch_outputs, strict=True):
                try:
                    request.response.set_result(self._build_response(request, outputs))
                except Exception as error:
                    request.response.set_exception(error)

    def _build_response(self, request: PredictionRequest, outputs: Outputs) -> dict[str, Any]:
        fields = self._predictor.create_prediction(request.example, outputs).to_record(
            request.top, request.probabilities
        )
        if request.heat_map:
            jpeg = self._heat_maps and self._heat_maps.render_jpeg(request.example, outputs)
            fields["heat_map"] = jpeg and f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"
        return fields

    @cached_property
    def _heat_maps(self) -> "HeatmapWriter | None":
        if not isinstance(self._predictor, Run):
            return None
        from kerasrecipes.inference.heatmap_writer import HeatmapWriter

        return HeatmapWriter(self._predictor)

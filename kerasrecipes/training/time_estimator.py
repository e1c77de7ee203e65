"""Estimates a plan's duration from a few timed batches."""

import time
from functools import cached_property

import keras
import numpy as np

from kerasrecipes.data.dataset import merge_unlabelled_count
from kerasrecipes.data.pixel_loader import get_image_format, load_pixels
from kerasrecipes.features.engines import KerasEngine, open_engine
from kerasrecipes.features.extractor import MAX_IN_MEMORY_BYTES
from kerasrecipes.features.runtime import Engine
from kerasrecipes.models.graph import use_precision
from kerasrecipes.planner import Cut, PhasePlan
from kerasrecipes.training.distillation import Teacher
from kerasrecipes.training.trainer import Trainer

SAMPLE_SIZE = 16
MAX_TIMED_BYTES = 100_000_000
MIN_TIMED_SECONDS = 0.6
TIMED_EPOCH_COUNT, MAX_TIMED_STEPS = 4, 400
MAX_TIMED_MACS = 5_000_000_000  # multiply-adds in each timed epoch


class TimeEstimator(Trainer):
    """Trains on zero inputs, so the network is unusable afterwards."""

    @cached_property
    def _decoded_sample(self) -> tuple[np.ndarray, float]:
        """A sample of decoded images, and the decoding seconds per image."""
        image_format, sample = get_image_format(self.recipe, self.dataset), self.dataset.examples[:SAMPLE_SIZE]
        load_pixels(sample[:1], image_format)  # loads the decoder
        start_time = time.perf_counter()
        return load_pixels(sample, image_format), (time.perf_counter() - start_time) / len(sample)

    def estimate_extraction(self) -> tuple[int, float]:
        """Return the number of images that miss the cache, and the seconds to compute their features."""
        (sample, decoding_seconds), seen, miss_count, seconds = self._decoded_sample, set(), 0, 0.0
        for phase in self.plan.phases:
            requests = self.list_requests(phase.index)
            unseen = [request for request in requests if (request.cut, request.view) not in seen]
            seen |= {(request.cut, request.view) for request in unseen}
            for job in self.features.list_jobs(unseen):
                miss_count, seconds = miss_count + len(job.examples), seconds + len(job.examples) * decoding_seconds
                if job.outputs:
                    seconds += _time_engine(
                        self.features.get_engine(job.outputs, job.forward_count), sample, job.forward_count
                    )
        if self.recipe.model.teacher:
            teacher = Teacher(self.recipe, self.dataset, self.features.store)
            sample = load_pixels(self.dataset.examples[:SAMPLE_SIZE], teacher.format)
            views = [view for phase in self.plan.phases for view in phase.views]
            for job in teacher.features.list_jobs(teacher.list_requests(views)):
                miss_count, seconds = max(miss_count, len(job.examples)), seconds + len(job.examples) * decoding_seconds
                seconds += _time_engine(
                    teacher.features.get_engine(job.outputs, job.forward_count), sample, job.forward_count
                )
        return miss_count, seconds

    def estimate_phase_seconds(self, phase: PhasePlan) -> float:
        """Estimate all epochs of `phase`, without early stopping."""
        counts, epochs = merge_unlabelled_count(self.dataset.counts), phase.settings.epoch_count
        batch_size = min(phase.settings.batch_size, counts["train"])
        max_examples = min(MAX_TIMED_MACS // phase.mac_count, MAX_TIMED_BYTES // phase.fit_row_type.byte_count)
        step_count = max(min(max_examples // batch_size, MAX_TIMED_STEPS, phase.steps), 1)
        network, inputs = (
            self.get_trained_network(phase),
            np.zeros_like(phase.fit_row_type.allocate(step_count * batch_size)),
        )
        targets = np.zeros((len(inputs), *network.logits.shape[1:]), np.float32)
        timestamps = [time.perf_counter()]
        timer = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: timestamps.append(time.perf_counter()))
        with use_precision(network.model, phase.precision.trained):
            model = self.compile(phase)
            model.fit(inputs, targets, batch_size, TIMED_EPOCH_COUNT, verbose=0, shuffle=False, callbacks=[timer])
        seconds = _extrapolate_seconds(timestamps, epochs * phase.steps / step_count)
        if phase.fit_cut != phase.training_cut:
            engine = open_engine(phase.training_cut.tensor, [phase.fit_cut.tensor], counts["train"])
            zeros = np.zeros_like(phase.training_cut.row_type.allocate(1))
            seconds += _time_engine(engine, zeros, epochs * counts["train"])
        uncached_fraction = 1 - self.features.store.get_capacity_bytes() / self.plan.cache_bytes
        if uncached_fraction > 0 and counts["train"] * phase.training_cut.row_type.byte_count > MAX_IN_MEMORY_BYTES:
            sample, decoding_seconds = self._decoded_sample
            image_count = round(uncached_fraction * epochs * counts["train"])
            seconds += image_count * decoding_seconds
            if not phase.training_cut.is_pixels:
                seconds += _time_engine(
                    self.features.get_engine([phase.training_cut], image_count), sample, image_count
                )
        if phase.folds:
            seconds += self._estimate_inference_seconds(phase.plain_cut, len(phase.folds.examples))
        return seconds + self._estimate_inference_seconds(phase.cut, counts["validation"], epochs)

    def estimate_evaluation_seconds(self) -> float:
        count, cut = self.dataset.counts["validation"] + self.dataset.counts["test"], self.plan.final_cut
        return self._estimate_inference_seconds(cut, count) + cut.is_pixels * count * self._decoded_sample[1]

    def _estimate_inference_seconds(self, start: Cut, image_count: int, pass_count: int = 1) -> float:
        engine = KerasEngine(start.tensor, [self.network.logits], image_count)
        zeros = np.zeros_like(start.row_type.allocate(1))
        return _time_engine(engine, zeros, pass_count * image_count) if image_count else 0


def _time_engine(engine: Engine, sample: np.ndarray, count: int) -> float:
    batch = sample[np.arange(engine.batch_size) % len(sample)]
    timestamps = [time.perf_counter()]
    while len(timestamps) < 3 or timestamps[-1] - timestamps[1] < MIN_TIMED_SECONDS:
        engine(batch)
        timestamps.append(time.perf_counter())
    return _extrapolate_seconds(timestamps, count / len(batch))


def _extrapolate_seconds(timestamps: list[float], repeat_count: float) -> float:
    """Extrapolate from timestamps around repeated calls. The fastest call counts, since load only slows one down."""
    first, *later = np.diff(timestamps).tolist()
    return max(first - min(later), 0) + repeat_count * min(later)

"""The prediction interface that a stored run and an export share."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar

import numpy as np

from kerasrecipes.data.dataset import Example, Listing
from kerasrecipes.data.prediction_inputs import Images, read_inputs
from kerasrecipes.data.prediction_tables import TableOptions
from kerasrecipes.errors import InputError
from kerasrecipes.features.runtime import Engine
from kerasrecipes.inference.group_predictor import GroupPrediction, pool_group_predictions, resolve_group_ids
from kerasrecipes.inference.prediction import Prediction
from kerasrecipes.metrics.scores import SplitPredictions
from kerasrecipes.storage.record import ImageFormat
from kerasrecipes.system.progress import show_progress
from kerasrecipes.tasks.task import Task

Outputs = dict[str, np.ndarray]


class Predictor(ABC):
    needs_digests: ClassVar[bool]  # whether files are hashed before the first prediction, for the feature cache

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def task(self) -> Task: ...

    @property
    @abstractmethod
    def image_format(self) -> ImageFormat: ...

    @property
    @abstractmethod
    def table_defaults(self) -> TableOptions:
        """The options with which the training table was read."""

    @abstractmethod
    def get_engine(self, image_count: int) -> Engine:
        """Return an engine for about `image_count` images. Its first output is the probabilities."""

    @abstractmethod
    def _iterate_outputs(self, examples: Sequence[Example], cache: bool) -> Iterator[Outputs | InputError]: ...

    @abstractmethod
    def _compute_distance(self, outputs: Outputs) -> float:
        """Return the distance that `decision.unknown` thresholds."""

    @property
    def classes(self) -> list[str]:
        return list(self.task.classes)

    def predict(self, images: Images, *, cache: bool = True) -> list[Prediction]:
        """Return a prediction for each image, in order. An unreadable image gets no label, and the reason in `error`.

        `images` is a path, a directory, encoded bytes, a PIL image or a uint8 array, a list of these, or the path of a
        table of paths. With `cache`, a run stores its frozen layers' features, for any run with the same frozen layers.
        """
        return list(self.stream(images, cache=cache))

    def stream(self, images: Images, *, cache: bool = True) -> Iterator[Prediction]:
        """Like `predict`, but lazy."""
        examples = self.create_examples(images)
        outputs = self.try_predict_examples(examples, cache=cache)
        return itertools.starmap(self.create_prediction, zip(examples, outputs, strict=True))

    def predict_groups(
        self, images: Images | Listing, *, group_by: str | None = None, cache: bool = True
    ) -> list[GroupPrediction]:
        """With `decision.level: group`, return a pooled prediction for each group of `images`.

        `group_by` is a table's column or "directory", and defaults to the identifiers that grouped the training data.
        """
        listing = images if isinstance(images, Listing) else self.read_inputs(images)
        group_ids = resolve_group_ids(self.task, listing, group_by)
        outputs = self.try_predict_examples(listing.examples, cache=cache)
        predictions = list(map(self.create_prediction, listing.examples, outputs))
        return list(pool_group_predictions(self.task, predictions, group_ids))

    def read_inputs(self, images: Images, table_options: TableOptions | None = None) -> Listing:
        """Return an example for each image and, if `images` is a table, its other columns as `metadata`."""
        options = table_options or TableOptions()
        return read_inputs(images, self.image_format, options, self.table_defaults, hash_files=self.needs_digests)

    def create_examples(self, images: Images) -> list[Example]:
        return self.read_inputs(images).examples

    def create_prediction(self, example: Example, outputs: Outputs | InputError) -> Prediction:
        if isinstance(outputs, InputError):
            return Prediction(example.path, "", 0.0, {}, (), error=str(outputs))
        task, predictions = self.task, self.apply_decision([example], [outputs])
        (text,), (confidence,) = predictions.texts, predictions.confidence.tolist()
        fields = task.get_prediction_fields(predictions.probabilities[0], predictions.decisions[0])
        return Prediction(example.path, text, confidence, unknown=bool(predictions.unknown[0]), **fields)

    def apply_decision(self, examples: Sequence[Example], outputs: Iterable[Outputs]) -> SplitPredictions:
        """Apply the fitted decision to the `outputs` of `examples`."""
        probabilities, distances = [], []
        for image_outputs in outputs:
            probabilities.append(image_outputs["probabilities"])
            if self.task.max_distance is not None:
                distances.append(self._compute_distance(image_outputs))
        return SplitPredictions(
            self.task, examples, np.stack(probabilities), distances=np.array(distances) if distances else None
        )

    def predict_examples(self, examples: Sequence[Example]) -> Iterator[Outputs]:
        """Yield each image's probabilities and, from a run, its embedding and any attention weights."""
        for outputs in self.try_predict_examples(examples):
            if isinstance(outputs, InputError):
                raise outputs
            yield outputs

    def try_predict_examples(
        self, examples: Sequence[Example], *, cache: bool = False
    ) -> Iterator[Outputs | InputError]:
        """Yield each image's outputs, or the error of an unreadable image."""
        all_outputs = self._iterate_outputs(examples, cache)
        with show_progress("Predicting", len(examples)) as advance:
            for outputs in all_outputs:
                yield outputs
                advance()

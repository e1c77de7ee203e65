"""A teacher run's predictions as training targets. They are computed once per augmented image and cached."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import batched

import numpy as np

from kerasrecipes.data.dataset import Dataset
from kerasrecipes.features.extractor import FeatureExtractor, FeatureRequest, View
from kerasrecipes.models import layer_names
from kerasrecipes.models.graph import sort_nodes_topologically
from kerasrecipes.models.saved_model import load_model_without_validation
from kerasrecipes.planner import Plan, find_cuts, select_frozen_precision
from kerasrecipes.recipe.schema import Model, ResolvedRecipe
from kerasrecipes.storage.cache import Store
from kerasrecipes.storage.record import read_result
from kerasrecipes.tasks import create_task
from kerasrecipes.tasks.task import Task

TEACHER_WEIGHT = 0.5  # in the target of a labelled image
CHUNK_SIZE = 4096


class Teacher:
    def __init__(self, recipe: ResolvedRecipe, dataset: Dataset, store: Store) -> None:
        assert recipe.model.teacher
        result = read_result(recipe.model.teacher)
        self.format, model = result.model.format, Model.model_validate(result.recipe["model"])
        self.task = replace(
            create_task(result.classes, result.recipe["data"]), target=result.target, limits=result.limits
        )
        self.examples = dataset.training_examples
        logits = load_model_without_validation(recipe.model.teacher).get_layer(layer_names.LOGITS).output
        nodes = sort_nodes_topologically(logits)
        pixels, macs = find_cuts(nodes)[0], sum(node.mac_count for node in nodes)
        is_float32 = recipe.training.precision == "float32"
        precision = "float32" if is_float32 else select_frozen_precision(model, macs * len(self.examples))
        self.cut = replace(
            pixels, tensor=logits, name=layer_names.LOGITS, position=len(nodes), mac_count=macs, precision=precision
        )
        plan = Plan(phases=(), pixels=pixels, logits=self.cut, poolings=())
        self.features = FeatureExtractor(recipe, self.format, plan, store, title="Running the teacher")

    def list_requests(self, views: Sequence[View]) -> list[FeatureRequest]:
        return [FeatureRequest(self.cut, self.examples, view) for view in views]


class DistillationTargets:
    """For each training image, the teacher's prediction on an augmented view, blended with the label if it has one."""

    def __init__(self, teacher: Teacher, dataset: Dataset, task: Task, views: Sequence[View]) -> None:
        teacher.features.prepare(requests := teacher.list_requests(views))
        self._readers = {
            request.view: teacher.features.open_rows(*request, reader_count=len(views)) for request in requests
        }
        self._task, self._columns = teacher.task, list(map(list(teacher.task.classes).index, task.classes))
        labels = task.compute_targets(dataset.split("train"))
        self._labelled_count = len(labels)
        chunks = map(np.array, batched(range(len(labels), len(teacher.examples)), CHUNK_SIZE))
        # The teacher's prediction replaces a missing label wherever classes are counted.
        self.targets = np.concatenate(
            [labels, *(task.compute_decisions(self._predict(chunk, views[0])) for chunk in chunks)]
        )

    def __call__(self, indices: np.ndarray, view: View) -> np.ndarray:
        weight = np.where(indices < self._labelled_count, TEACHER_WEIGHT, 1)[:, None]
        return (weight * self._predict(indices, view) + (1 - weight) * self.targets[indices]).astype(np.float32)

    def _predict(self, indices: np.ndarray, view: View) -> np.ndarray:
        return self._task.compute_probabilities(self._readers[view](indices).astype(np.float32))[:, self._columns]

"""Trains and scores trials in this process: together in a stack of heads where possible, and otherwise one by one."""

import gc
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np

from kerasrecipes.backends.defaults import use_keras_defaults
from kerasrecipes.commands.search.stack_trainer import get_learning_rate, infer_folds, train_stack
from kerasrecipes.commands.search.stacking import get_stack_capacity, get_stack_key, with_single_head
from kerasrecipes.commands.search.state import RecipeValues, TrialReport
from kerasrecipes.data.dataset import Dataset
from kerasrecipes.errors import KerasRecipesError
from kerasrecipes.features.extractor import FeatureRequest
from kerasrecipes.metrics.scores import SplitPredictions, average_scores, compute_score
from kerasrecipes.models.backbones.backbone import Backbone
from kerasrecipes.models.builder import build_seeded_backbone
from kerasrecipes.models.graph import Fingerprints, discard_new_calls
from kerasrecipes.models.layer_list import wrap_keras_errors
from kerasrecipes.recipe.schema import ResolvedRecipe
from kerasrecipes.training.ensemble import fit_mixture
from kerasrecipes.training.evaluation import TensorReader
from kerasrecipes.training.optimizers import validate_optimizers
from kerasrecipes.training.recipe_loader import load_recipe
from kerasrecipes.training.session import Callbacks, TrainingSession

MAX_CACHED_BACKBONES = 2
MAX_REASON_LENGTH = 500


class _Outcome(NamedTuple):
    report: TrialReport
    predictions: SplitPredictions | None = None  # for the validation splits of all datasets, in turn


class TrialRunner:
    def __init__(self, datasets: Sequence[Dataset], checkpoint_directory: Path, callbacks: Callbacks = ()) -> None:
        """A trial's score is its mean over `datasets`, none of which has test examples."""
        self.datasets, self.checkpoint_directory, self.callbacks = datasets, checkpoint_directory, callbacks
        self._backbones: dict[str, tuple[Backbone, Fingerprints]] = {}

    @use_keras_defaults()
    def validate_recipes(self, recipe: ResolvedRecipe, samples: Sequence[ResolvedRecipe]) -> None:
        """Raise the InputErrors that only Keras can detect, for `recipe` and for the sample recipe of each choice."""
        with self._open_session(recipe, self.datasets[0], is_training=False) as session:
            assert session.plan.phases  # planning raises the errors
        for sample in (recipe, *samples):
            validate_optimizers(sample)
            with wrap_keras_errors(sample, "model.head.activation"):
                keras.activations.get(sample.model.head.activation)

    def run_trials(self, recipes: Sequence[RecipeValues]) -> list[TrialReport]:
        """Score each of `recipes` with one head for each dataset."""
        return [outcome.report for outcome in self._run_all(recipes, self.datasets, is_final=False)]

    def predict_held_out(
        self, recipes: Sequence[RecipeValues], datasets: Sequence[Dataset]
    ) -> list[SplitPredictions | None]:
        """Return each recipe's predictions, or None if it fails. Over folds, an ensemble's include its probe."""
        return [outcome.predictions for outcome in self._run_all(recipes, datasets, is_final=True)]

    @use_keras_defaults()
    def _run_all(
        self, values: Sequence[RecipeValues], datasets: Sequence[Dataset], *, is_final: bool
    ) -> list[_Outcome]:
        groups: dict[str | int, list[int]] = {}
        for index, recipe in enumerate(values):
            key = self._get_stack_key(load_recipe(recipe)) if len(values) > 1 else None
            groups.setdefault(key or index, []).append(index)
        outcomes: dict[int, _Outcome] = {}
        for indices in groups.values():
            group_outcomes = self._run_group([values[index] for index in indices], datasets, is_final)
            outcomes.update(zip(indices, group_outcomes, strict=True))
        return [outcomes[index] for index in range(len(values))]

    def _get_stack_key(self, recipe: ResolvedRecipe) -> str | None:
        return None if self.callbacks else get_stack_key(recipe)  # callbacks expect one model and its validation

    def _run_group(self, values: Sequence[RecipeValues], datasets: Sequence[Dataset], is_final: bool) -> list[_Outcome]:
        """Train recipes with equal stack keys. A stack that is too large or fails is bisected."""
        start_time, reason = time.perf_counter(), ""
        try:
            recipes = [load_recipe(recipe) for recipe in values]
            if not self._get_stack_key(recipes[0]):
                return [self._train_separately(recipes[0], datasets, is_final)]
            if len(recipes) <= get_stack_capacity(datasets):
                return self._train_together(recipes, datasets, is_final)
        except (OSError, SystemError):
            raise  # a full disk, or Ctrl-C within TensorFlow: the trial stays unfinished and can be resumed
        except Exception as error:
            text = str(error) if isinstance(error, KerasRecipesError) else f"{type(error).__name__}: {error}"
            reason = " ".join(text.split())[:MAX_REASON_LENGTH]
        finally:
            gc.collect()  # a trial's graphs contain reference cycles
        if not (middle := len(values) // 2):
            return [_Outcome(TrialReport(reason=reason, seconds=round(time.perf_counter() - start_time, 2)))]
        halves = values[:middle], values[middle:]
        return [outcome for half in halves for outcome in self._run_group(half, datasets, is_final)]

    def _train_separately(self, recipe: ResolvedRecipe, datasets: Sequence[Dataset], is_final: bool) -> _Outcome:
        start_time, scores, probabilities = time.perf_counter(), [], []
        for dataset in datasets:
            # Each trial pins only its own features, so that those of earlier trials can be evicted.
            with self._open_session(recipe, dataset) as session:
                score, task = session.create_trainer(self.callbacks).train().validation, session.network.task
                assert score
                scores.append(score)
                if is_final:
                    count = dataset.counts["validation"]
                    read = TensorReader(session.network.logits, session.plan.final_cut, session.features, count)
                    probabilities.append(task.compute_probabilities(read(dataset.split("validation"))))
        report = TrialReport(score=average_scores(scores), seconds=round(time.perf_counter() - start_time, 2))
        examples = [example for dataset in datasets for example in dataset.split("validation")]
        return _Outcome(report, SplitPredictions(task, examples, np.concatenate(probabilities)) if is_final else None)

    def _train_together(
        self, recipes: Sequence[ResolvedRecipe], datasets: Sequence[Dataset], is_final: bool
    ) -> list[_Outcome]:
        folds = infer_folds(datasets)
        # The members' output biases share the session's rate, and the lowest cannot make another member diverge.
        with self._open_session(min(recipes, key=get_learning_rate), datasets[0]) as session:
            (phase,), task = session.plan.phases, session.network.task
            requests = [
                FeatureRequest(phase.training_cut, datasets[0].split("train"), view) for view in phase.stored_views
            ]
            session.features.prepare([*requests, FeatureRequest(phase.plain_cut, folds.examples)])
            start_time = time.perf_counter()
            all_logits, embeddings = train_stack(session, recipes, folds)
        if not np.isfinite(all_logits).all():
            raise KerasRecipesError("The logits became NaN or infinite. Try a lower learning_rate.")
        seconds = round((time.perf_counter() - start_time) / len(recipes), 2)
        fold_rows = [np.flatnonzero(folds.indices == fold) for fold in range(folds.count)]
        targets, outcomes = task.compute_targets(folds.examples), []
        for logits in all_logits:
            if is_final and folds.count > 1:
                logits = fit_mixture(task, phase.settings, folds, logits, embeddings).logits
            probabilities = task.compute_probabilities(logits)
            score = average_scores([compute_score(task, probabilities[rows], targets[rows]) for rows in fold_rows])
            predictions = SplitPredictions(task, folds.examples, probabilities).select_rows(np.concatenate(fold_rows))
            outcomes.append(_Outcome(TrialReport(score=score, seconds=seconds), predictions))
        return outcomes

    @contextmanager
    def _open_session(
        self, recipe: ResolvedRecipe, dataset: Dataset, *, is_training: bool = True
    ) -> Iterator[TrainingSession]:
        """Open a session on a cached backbone, which is built and hashed once until a trial trains it."""
        model = recipe.model
        create_session = partial(
            TrainingSession, with_single_head(recipe), self.datasets[0], self.checkpoint_directory, dataset
        )
        if model.layers is not None:
            with create_session() as session:
                yield session
            return
        key = repr((model.backbone, model.weights, recipe.data.image_size, model.pretrained or recipe.seed))
        cached = self._backbones.pop(key, None)
        backbone, fingerprints = cached or (build_seeded_backbone(recipe), Fingerprints())
        unfreezes = any(phase.unfrozen_percent != 0 for phase in recipe.phases.values())
        if not (is_training and unfreezes):
            self._backbones = dict([*self._backbones.items(), (key, (backbone, fingerprints))][-MAX_CACHED_BACKBONES:])
        session = create_session(backbone, None if unfreezes else fingerprints)
        with discard_new_calls(*backbone.pooled.values()), session:
            yield session

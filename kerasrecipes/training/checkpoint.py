"""A phase's state after an epoch, in one file that is replaced atomically."""

import hashlib
import json
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import keras
import numpy as np
from pydantic import TypeAdapter

from kerasrecipes.data.dataset import Dataset
from kerasrecipes.data.pixel_loader import get_image_format
from kerasrecipes.models.backbones.weights import hash_teacher, hash_weights
from kerasrecipes.recipe.schema import ResolvedRecipe
from kerasrecipes.storage.metrics import Score
from kerasrecipes.storage.record import Precision
from kerasrecipes.system.atomic_io import write_atomically
from kerasrecipes.system.progress import log_info
from kerasrecipes.training.records import EpochRecord

_RECORDS = TypeAdapter(tuple[list[EpochRecord], Precision])


def snapshot_variables(variables: Sequence[keras.Variable]) -> list[np.ndarray]:
    return [np.array(variable.numpy()) for variable in variables]


def restore_variables(variables: Sequence[keras.Variable], values: Sequence[np.ndarray]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


def reseed_generators(generators: Sequence[keras.Variable], rng: np.random.Generator) -> None:
    restore_variables(generators, [np.array([seed, 0]) for seed in rng.integers(2**31, size=len(generators))])


@dataclass
class Checkpoint:
    history: list[EpochRecord] = field(default_factory=list)
    best_epoch: int = 0
    best: list[np.ndarray] = field(default_factory=list)  # the weights that the phase trains, at its best epoch
    latest: list[np.ndarray] = field(default_factory=list)  # weights, seed and optimizer state; empty once finished
    precision: Precision = field(default_factory=Precision)

    @property
    def finished(self) -> bool:
        return bool(self.history) and not self.latest

    @property
    def validation(self) -> Score | None:
        """The validation score of the best epoch."""
        return self.history[self.best_epoch - 1].validation if self.best else None

    def save(self, path: Path) -> None:
        records = np.frombuffer(_RECORDS.dump_json((self.history, self.precision)), np.uint8)
        with write_atomically(path) as temporary_path:
            np.savez(temporary_path, records, np.array([self.best_epoch, len(self.best)]), *self.best, *self.latest)

    @classmethod
    def load(cls, path: Path) -> "Checkpoint":
        """Load `path`, or return an empty checkpoint if it is missing or damaged."""
        try:
            with np.load(path, allow_pickle=False) as file:
                records, (best_epoch, weight_count), *arrays = file.values()
            history, precision = _RECORDS.validate_python(json.loads(records.tobytes())[:2])  # format 1 has a third
            return cls(history, int(best_epoch), arrays[:weight_count], arrays[weight_count:], precision)
        except FileNotFoundError:
            return cls()
        except (zipfile.BadZipFile, EOFError, ValueError):
            log_info(f"The checkpoint {path} is damaged, so its phase starts again.")
            return cls()


def compute_checkpoint_names(recipe: ResolvedRecipe, dataset: Dataset) -> list[str]:
    """Return a file name per phase that hashes all its inputs, so that a shared prefix of phases is trained once."""
    training, model = recipe.training, recipe.model
    model_values: dict[str, Any] = model.model_dump(exclude_none=True) | {
        "weights": hash_weights(model) or model.weights
    }
    if model.head.ensemble_size == 1:  # as in formats 1 and 2, whose unfinished runs resume by these names
        del model_values["head"]["ensemble_size"]
    model_values |= {"teacher": hash_teacher(model)} if model.teacher else {}
    image_format = get_image_format(recipe, dataset)
    shared_inputs = recipe.seed, dataset.fingerprint, image_format, model_values, training.monitor, training.precision
    digest, names = hashlib.sha256(repr(shared_inputs).encode()), []
    if recipe.trains_ensemble:  # these select the folds and their images
        fold_inputs = recipe.data.split.seed, recipe.keeps_last_epoch, "validation" in dataset.given_splits
        digest.update(repr(fold_inputs).encode())
    for name, phase in recipe.phases.items():
        digest.update(repr((name, phase.model_dump(exclude_none=True), phase.augment and recipe.augment)).encode())
        names.append(f"{digest.hexdigest()[:32]}.npz")
    return names


def read_frozen_precision(directory: Path, recipe: ResolvedRecipe, dataset: Dataset) -> str | None:
    """Return the precision of the cached layers in unfinished work, which resumes in it even on another machine."""
    phases = zip(recipe.phases.values(), compute_checkpoint_names(recipe, dataset), strict=True)
    # A phase that trains from pixels records float32, whatever precision the other phases have.
    checkpoints = (
        Checkpoint.load(directory / name)
        for phase, name in phases
        if not phase.has_batch_augmentation and (recipe.augment.views or not phase.augment)
    )
    precisions = [checkpoint.precision.frozen for checkpoint in checkpoints if checkpoint.history]
    return next((precision for precision in precisions if precision != "float32"), "float32") if precisions else None


def rename_checkpoints(directory: Path, recipe: ResolvedRecipe, dataset: Dataset) -> None:
    """Give an unfinished run's checkpoints the names that `recipe` expects. The run must have no folds.

    An equal recipe can hash differently: a default 0 is reloaded as 0.0, format 2 omitted a grid that the cache's size
    selected, and format 1 hashed the project's path.
    """
    names = dict(zip(recipe.phases, compute_checkpoint_names(recipe, dataset), strict=True))
    for path in list(directory.glob("*.npz")):
        if path.name not in names.values() and (history := Checkpoint.load(path).history):
            path.replace(directory / names[history[0].phase])

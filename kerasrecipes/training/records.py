"""What happened in each epoch, phase and fold."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from kerasrecipes.storage.metrics import Score
from kerasrecipes.storage.record import PhaseRecord
from kerasrecipes.system.atomic_io import write_atomically


class EpochRecord(BaseModel):
    phase: str
    epoch: int  # from 1, within the phase
    loss: float
    accuracy: float | None = None
    mean_absolute_error: float | None = None  # in its place, for a regression
    validation: Score | None
    learning_rate: float  # at the epoch's first step
    seconds: float


@dataclass(frozen=True)
class OutOfFold:
    """For each image outside the test split, the logits of the fold's model that did not train on it."""

    folds: np.ndarray  # each image's, from 0; -1 for one that every fold had to train on
    logits: np.ndarray  # before any temperature
    best_epochs: np.ndarray  # [folds, phases]; 0 where a phase did no better than those before it
    # If the model trained on the validation split: the first fold's output kernel, which did not, with its bias below.
    holdout_head: np.ndarray | None = None

    def save(self, path: Path) -> None:
        with write_atomically(path) as partial:
            np.savez(partial, **{name: array for name, array in vars(self).items() if array is not None})

    @classmethod
    def load(cls, path: Path) -> "OutOfFold":
        with np.load(path, allow_pickle=False) as file:
            return cls(**file)


@dataclass
class TrainingOutcome:
    phases: list[PhaseRecord] = field(default_factory=list)
    history: list[EpochRecord] = field(default_factory=list)
    kept_phase: str = ""
    callbacks: list[str] = field(default_factory=list)  # the classes of those that the caller gave
    resumed_seconds: float = 0  # spent on epochs that came from checkpoints
    validation: Score | None = None
    out_of_fold: OutOfFold | None = None  # if it replaces the validation split's predictions

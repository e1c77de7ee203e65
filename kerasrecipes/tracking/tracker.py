"""The interface that commands log to."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kerasrecipes.inference.predictor import Run
from kerasrecipes.storage.metrics import Score

if TYPE_CHECKING:
    import keras


class Tracker:
    """A store, or one tracked run in it. This base class logs nothing."""

    @contextmanager
    def start_run(
        self, name: str, directory: Path, parameters: Mapping[str, Any], *, resume: bool = True
    ) -> Iterator["Tracker"]:
        """Yield a run nested in this one. With `resume`, reopen the latest one that had the same other arguments."""
        yield self

    def create_callbacks(self) -> list["keras.callbacks.Callback"]:
        """Return the callbacks that log each epoch as it ends."""
        return []

    def log_metrics(self, metrics_by_step: Mapping[int, Mapping[str, float]]) -> None:
        """Log each metric that has no value at its step yet, so that a repeated call adds nothing."""

    def log_files(self, directory: Path, *names: str) -> None:
        """Upload those of the files `names` that exist in `directory`."""

    def log_run(self, run: Run) -> None:
        """Log a finished run's curves, held-out metrics and files."""

    def mark_failed(self, reason: str) -> None:
        """Make this run end with the status FAILED."""


def flatten_score(score: Score | None, prefix: str) -> dict[str, float]:
    """Return the scalar metrics and interval bounds of `score`, with `prefix` before each name."""
    metrics: dict[str, float] = {}
    for name, value in (dict(score) | score.measures if score else {}).items():
        if isinstance(value, int | float):
            metrics[prefix + name] = value
        elif name.endswith("interval") and value:
            metric = name.removesuffix("interval") or "accuracy_"
            metrics[f"{prefix}{metric}low"], metrics[f"{prefix}{metric}high"] = value
    return metrics

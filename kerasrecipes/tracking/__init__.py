"""Experiment tracking: log parameters, curves, metrics and files to an external store."""

from importlib.util import find_spec

from kerasrecipes.errors import InputError
from kerasrecipes.tracking.tracker import Tracker

TRACKER_NAMES = ("mlflow",)


def open_tracker(tracker: str | Tracker | None) -> Tracker:
    """Connect to the tracker with this name. None gives one that logs nothing, and a `Tracker` is returned as it is."""
    if tracker is None or isinstance(tracker, Tracker):
        return tracker or Tracker()
    if tracker not in TRACKER_NAMES:
        raise InputError(f"tracker: expected {' or '.join(TRACKER_NAMES)}, got {tracker!r}.")
    if not find_spec("mlflow"):
        raise InputError("The mlflow tracker needs an extra: pip install 'kerasrecipes[mlflow]'")
    from kerasrecipes.tracking.mlflow_tracker import connect_mlflow

    return connect_mlflow()

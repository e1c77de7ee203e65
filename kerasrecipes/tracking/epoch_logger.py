"""The Keras callback that logs curves during training."""

from collections.abc import Mapping, Sequence

import keras

from kerasrecipes.tracking.tracker import Tracker


class EpochLogger(keras.callbacks.Callback):
    """Logs each epoch with its row number in history.csv as the step, so that steps continue across phases."""

    def __init__(self, tracker: Tracker, logged_phases: Sequence[int]) -> None:
        """`logged_phases` has the phase number of each step that an interrupted attempt logged."""
        super().__init__()
        self.tracker, self.logged_phases = tracker, list(logged_phases)

    def on_epoch_end(self, epoch: int, logs: Mapping[str, float]) -> None:
        phase = int(self.model.name.rpartition("_")[2])
        step = sum(logged_phase < phase for logged_phase in self.logged_phases) + epoch + 1
        # A resumed run can repeat epochs, or follow untracked ones. `log_run` fills any gap at the end.
        if step == len(self.logged_phases) + 1:
            self.logged_phases.append(phase)
            self.tracker.log_metrics({step: {**logs, "phase": phase}})

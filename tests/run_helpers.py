"""Helpers for tests that train whole runs."""

import keras
import numpy as np

from kerasrecipes.system.csv_io import read_csv


def get_weights(run):
    return {"/".join(weight.path.split("/")[-2:]): weight.numpy() for weight in run.model.weights}


def assert_same_weights(first_run, second_run, tolerance=0.0):
    first, second = get_weights(first_run), get_weights(second_run)
    assert first.keys() == second.keys()
    for name in first:
        np.testing.assert_allclose(first[name], second[name], rtol=0, atol=tolerance, err_msg=name)


def read_history(run):
    return read_csv(run.folder / "history.csv")


class Interrupt(keras.callbacks.Callback):
    def __init__(self, after, error=KeyboardInterrupt):
        super().__init__()
        self.remaining_epochs, self.error = after, error

    def on_epoch_end(self, epoch, logs):
        self.remaining_epochs -= 1
        if self.remaining_epochs == 0:
            raise self.error

"""The directory of checkpoints that trials share, pruned to a bounded size."""

from collections.abc import Sequence
from pathlib import Path

from kerasrecipes.commands.search.stacking import with_single_head
from kerasrecipes.commands.search.state import Trial
from kerasrecipes.data.dataset import Dataset
from kerasrecipes.training.checkpoint import compute_checkpoint_names
from kerasrecipes.training.recipe_loader import load_recipe

MAX_PREFIXES = 8


class CheckpointStore:
    def __init__(self, directory: Path, datasets: Sequence[Dataset]) -> None:
        self.directory, self.datasets = directory, datasets
        self._names: dict[int, list[tuple[str, ...]]] = {}
        directory.mkdir(exist_ok=True)

    def prune(self, trials: Sequence[Trial], protected: Sequence[Trial] = ()) -> None:
        """Keep all phases of `protected`, and the phase prefixes of the first and the latest `trials` for reuse."""
        retained = {name for trial in protected for phase in self._list_names(trial) for name in phase}
        prefixes = dict.fromkeys(tuple(self._list_names(trial)[:-1]) for trial in (*trials[:1], *reversed(trials)))
        retained |= {name for phases in list(prefixes)[:MAX_PREFIXES] for phase in phases for name in phase}
        for path in self.directory.glob("*.npz"):
            if path.name.rpartition("-")[2] not in retained:  # a file that is still being written has a prefix
                path.unlink(missing_ok=True)

    def _list_names(self, trial: Trial) -> list[tuple[str, ...]]:
        """Return, for each phase of `trial`, its checkpoint's file name in each fold."""
        if trial.recipe and trial.number not in self._names:
            recipe = with_single_head(load_recipe(trial.recipe))
            by_fold = (compute_checkpoint_names(recipe, dataset) for dataset in self.datasets)
            self._names[trial.number] = list(zip(*by_fold, strict=True))
        return self._names.get(trial.number, [])

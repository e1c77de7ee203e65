"""Trials, and search.json, which holds all the state that a search needs to resume."""

import copy
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from kerasrecipes.recipe.overrides import list_path_keys
from kerasrecipes.recipe.serialization import diff_values
from kerasrecipes.run_spec import diff_run_specs
from kerasrecipes.storage.metrics import Monitor, Score
from kerasrecipes.storage.record import RunSpec, read_record
from kerasrecipes.system.atomic_io import write_text

STATE_FILE = "search.json"

RecipeValues = dict[str, Any]


class TrialReport(BaseModel):
    """A trial's result: a score, or the reason for its failure."""

    score: Score | None = None
    reason: str = ""
    seconds: float = 0


class Trial(BaseModel):
    number: int  # from 1, which is the recipe as written
    overrides: dict[str, Any]
    recipe: RecipeValues  # resolved; empty if the overrides are incompatible
    report: TrialReport | None = None
    deaths: int = 0  # of workers that were running it

    @property
    def score(self) -> Score | None:
        return self.report.score if self.report else None

    @property
    def status(self) -> Literal["unfinished", "completed", "failed"]:
        return "unfinished" if self.report is None else "completed" if self.score else "failed"

    def is_duplicate(self, other: "Trial") -> bool:
        return self.overrides == other.overrides or (bool(self.recipe) and self.recipe == other.recipe)


class Proposal(BaseModel):
    """A point that the tuner proposed. Points that resolve to the same recipe share a trial."""

    point: dict[str, Any]
    trial: int


class Comparison(BaseModel):
    """A finalist's paired test against trial 1, in the unit of the monitored metric."""

    lead: float
    margin: float | None  # which `lead` must exceed; None if there are too few groups

    @property
    def is_significant(self) -> bool:
        return self.margin is not None and self.lead > self.margin


class Selection(BaseModel):
    trial_count: int  # when it was made
    winner: int
    baseline_failed: bool = False
    comparisons: dict[int, Comparison] = {}  # by the finalist's number
    image_count: int = 0  # of the comparisons; 0 if none was run
    is_independent: bool = False  # whether those images are other than the ones that ranked the trials


class SearchState(RunSpec):
    search: dict[str, Any]  # the immutable settings, which exclude the trial count
    trials: list[Trial] = []
    proposals: list[Proposal] = []
    oracle: dict[str, Any] | None = None
    selection: Selection | None = None

    @property
    def monitor(self) -> Monitor:
        return self.recipe["training"]["monitor"]

    @property
    def winner(self) -> Trial:
        assert self.selection
        return self.trials[self.selection.winner - 1]

    def save(self, directory: Path) -> None:
        write_text(directory / STATE_FILE, self.model_dump_json() + "\n")

    def update_paths(self, current: "SearchState") -> None:
        """Replace the recipes' paths by those of `current`, the same search in a project that has moved."""
        old_recipe = copy.deepcopy(self.recipe)
        for values in (self.recipe, *(trial.recipe for trial in self.trials if trial.recipe)):
            for section, key in list_path_keys(old_recipe):
                if values[section].get(key) == old_recipe[section][key]:
                    values[section][key] = current.recipe[section][key]

    def rank_trials(self) -> list[Trial]:
        """Return the completed trials, best first. Ties go to the earlier trial, so trial 1 must be beaten."""
        ranks = {trial.number: trial.score.rank(self.monitor) for trial in self.trials if trial.score}
        return [self.trials[number - 1] for number in sorted(ranks, key=ranks.__getitem__, reverse=True)]


def read_state(directory: Path) -> SearchState | None:
    return read_record(directory / STATE_FILE, SearchState)


def diff_searches(stored: SearchState | None, current: SearchState) -> list[str] | None:
    if stored is None:
        return None
    return [*(diff_run_specs(stored, current) or ()), *diff_values(stored.search, current.search, ("search",))]

"""Assigns trials and records their results. A search has one coordinator for any number of workers."""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from kerasrecipes.commands.search.results import describe_trial, write_table
from kerasrecipes.commands.search.space import Space, create_trial_recipe, get_phase_key
from kerasrecipes.commands.search.stacking import get_stack_capacity, get_stack_key
from kerasrecipes.commands.search.state import Proposal, SearchState, Trial, TrialReport
from kerasrecipes.data.dataset import Dataset
from kerasrecipes.errors import InputError
from kerasrecipes.recipe.document import parse_scalars
from kerasrecipes.recipe.resolver import list_written_phases, resolve_for_counts
from kerasrecipes.recipe.schema import ResolvedRecipe
from kerasrecipes.run_spec import create_run_spec
from kerasrecipes.system.progress import log_info
from kerasrecipes.training.recipe_loader import load_recipe

if TYPE_CHECKING:
    from kerasrecipes.commands.search.checkpoints import CheckpointStore

MAX_DUPLICATE_PROPOSALS = 50
FINAL_MEMBER_COUNT = 25  # about as many heads as the finalists and the winner's ensemble train


@dataclass
class Coordinator:
    recipe: ResolvedRecipe
    space: Space
    dataset: Dataset
    state: SearchState
    directory: Path
    checkpoints: "CheckpointStore"
    on_trial_finished: Callable[[Trial], None] = lambda trial: None
    running: dict[Hashable, Trial] = field(default_factory=dict)  # by worker
    _is_exhausted: bool = False

    @property
    def finished(self) -> bool:
        return not self._needs_more_trials and all(trial.report for trial in self.state.trials)

    @property
    def _needs_more_trials(self) -> bool:
        return not self._is_exhausted and len(self.state.trials) < self.recipe.search.trials

    def assign_trial(self, worker: Hashable) -> Trial | None:
        """Return the next trial for `worker`, or None if the search is finished or the worker must wait."""
        while worker not in self.running:
            running_numbers = {trial.number for trial in self.running.values()}
            pending = (trial for trial in self.state.trials if not trial.report and trial.number not in running_numbers)
            if trial := next(pending, None):
                self.running[worker] = trial
            # The first trial runs alone: it fills the cache and trains the phases that the others share.
            elif self._needs_more_trials and 1 not in running_numbers:
                self._add_trial()
            else:
                return None
        return self.running[worker]

    def assign_batch(self, *, can_stack: bool = True) -> list[Trial]:
        """Return the next trials that can train in one pass, or [] at the end. For a search without workers."""
        trials, capacity = self.state.trials, get_stack_capacity(self.checkpoints.datasets) if can_stack else 1
        while self._needs_more_trials and all(trial.report for trial in trials):
            remaining_count = self.recipe.search.trials - len(trials)
            batch_count = math.ceil(remaining_count / capacity) if self._has_stackable_space else remaining_count
            for _ in range(math.ceil(remaining_count / batch_count)):
                if not self._add_trial(within_round=True):
                    break
        pending = [trial for trial in trials if not trial.report]
        keys = [get_stack_key(load_recipe(trial.recipe)) for trial in pending]
        batch = [trial for trial, key in zip(pending, keys, strict=True) if key and key == keys[0]]
        return batch[:capacity] or pending[:1]

    @property
    def _has_stackable_space(self) -> bool:
        return bool(get_stack_key(self.recipe)) and any(
            key.endswith((".learning_rate", ".dropout")) for key in self.space
        )

    def finish_trial(self, worker: Hashable, trial_number: int, report: TrialReport) -> None:
        """Record `report`, unless `worker` was presumed dead and its trial reassigned."""
        if worker in self.running and self.running[worker].number == trial_number:
            self.record_reports([self.running.pop(worker)], [report])

    def requeue_trial(self, worker: Hashable) -> bool:
        """Requeue the trial of a dead `worker`, and return whether it had one."""
        if (trial := self.running.pop(worker, None)) is None:
            return False
        trial.deaths += 1
        if trial.deaths > 1:
            self.record_reports([trial], [TrialReport(reason="Its worker died twice, perhaps for lack of memory.")])
        else:
            log_info(f"The worker of trial {trial.number} died, so the trial will run again.")
        return True

    def _add_trial(self, *, within_round: bool = False) -> bool:
        """Return whether a trial was added. With `within_round`, a round of Hyperband ends before another starts."""
        state = self.state
        if not state.trials:
            state.trials.append(Trial(number=1, overrides={}, recipe=state.recipe))
            state.save(self.directory)
            return True
        from kerasrecipes.commands.search.oracles import get_epoch_fraction, get_round, propose_point

        open_rounds = {get_round(item.point) for item in state.proposals if not state.trials[item.trial - 1].report}
        is_grid = self.recipe.search.tuner == "grid"
        for _ in itertools.count() if is_grid else range(MAX_DUPLICATE_PROPOSALS):
            previous_oracle = state.oracle
            if (point := propose_point(self.space, state)) is None:
                break
            if within_round and open_rounds and get_round(point) not in open_rounds:
                state.oracle = previous_oracle
                return False
            candidate = self._create_trial(point, get_epoch_fraction(point))
            trial = next(filter(candidate.is_duplicate, state.trials), candidate)
            state.proposals.append(Proposal(point=point, trial=trial.number))
            if trial is candidate:
                state.trials.append(candidate)
                if candidate.report:
                    self.record_reports([candidate], [candidate.report])
                else:
                    state.save(self.directory)
                return True
        self._is_exhausted = True
        log_info(f"The search space has no untried settings after {len(state.trials)} trials.")
        return False

    def _create_trial(self, point: dict[str, Any], epoch_fraction: float) -> Trial:
        """Create the trial for `point`. Each phase gets `epoch_fraction` of a full-length trial's epochs."""
        overrides: dict[str, Any] = {key: dimension.get_value(point[key]) for key, dimension in self.space.items()}
        trial = Trial(number=len(self.state.trials) + 1, overrides={}, recipe={})
        try:
            recipe = create_trial_recipe(self.recipe, overrides, f"trial {trial.number}")
            if epoch_fraction < 1:
                phases = resolve_for_counts(recipe, self.dataset.counts).phases
                for name in list_written_phases(recipe.config):
                    epochs = math.ceil(round(phases[name].epoch_count * epoch_fraction, 6))
                    overrides[get_phase_key(recipe, name, "epochs")] = epochs
                recipe = create_trial_recipe(self.recipe, overrides, f"trial {trial.number}")
        except InputError as error:
            trial.report = TrialReport(reason=str(error))
        else:
            trial.recipe = create_run_spec(recipe, self.dataset).recipe
        trial.overrides = parse_scalars(overrides)
        return trial

    def record_reports(self, trials: Sequence[Trial], reports: Sequence[TrialReport]) -> None:
        state = self.state
        for trial, report in zip(trials, reports, strict=True):
            trial.report = report
        state.save(self.directory)
        write_table(self.directory, self.recipe, state)
        self.prune_checkpoints()
        best = state.rank_trials()[:1]
        for trial in trials:
            title = f"Trial {trial.number}/{self.recipe.search.trials}" + " (best so far)" * (best == [trial])
            time_left = self._describe_time_left() if trial is trials[-1] else ""
            log_info(f"{title}: {describe_trial(trial, state.monitor)}{time_left}")
            self.on_trial_finished(trial)

    def prune_checkpoints(self) -> None:
        """Protect the checkpoints of unfinished trials, and of those that `select_winner` restores."""
        state = self.state
        contenders = [state.trials[0], *state.rank_trials()[:1], *([state.winner] if state.selection else [])]
        self.checkpoints.prune(state.trials, [*contenders, *(trial for trial in state.trials if not trial.report)])

    def _describe_time_left(self) -> str:
        """Estimate the time for the remaining trials and the winner. Trial 1 can include the feature extraction."""
        trials = self.state.trials
        durations = [trial.report.seconds for trial in trials[1:] if trial.report and trial.score]
        if not durations:
            return ""
        total_count = len(trials) if self._is_exhausted else self.recipe.search.trials
        if self.recipe.search.tuner == "grid":
            total_count = min(total_count, 1 + math.prod(dimension.size or 0 for dimension in self.space.values()))
        remaining_count = max(total_count, len(trials)) - sum(bool(trial.report) for trial in trials)
        final_count = FINAL_MEMBER_COUNT / len(self.checkpoints.datasets) if get_stack_key(self.recipe) else 1
        seconds = fmean(durations) * (remaining_count / (len(self.running) + 1) + final_count)
        return f" (about {timedelta(seconds=math.ceil(seconds))} left in the search)"

"""Logs a search as one tracked run, with a nested run for each trial and one for the winner."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from kerasrecipes.commands.search.results import TRIALS_FILE, SearchResult
from kerasrecipes.commands.search.state import SearchState, Trial
from kerasrecipes.tracking.tracker import Tracker, flatten_score


@dataclass(frozen=True)
class SearchLogger:
    tracker: Tracker
    directory: Path

    def log_trial(self, trial: Trial) -> None:
        """Log a finished trial. Its validation metrics also go to the search's run, with its number as the step."""
        assert trial.report
        metrics = flatten_score(trial.score, "validation_")
        with self.tracker.start_run(f"trial {trial.number}", self.directory, trial.recipe | trial.overrides) as tracked:
            tracked.log_metrics({0: metrics | {"total_seconds": trial.report.seconds}})
            if trial.status == "failed":
                tracked.mark_failed(trial.report.reason)
        self.tracker.log_metrics({trial.number: metrics})

    def log_result(self, result: SearchResult) -> None:
        """Log the winner. The step of its test metrics is the trial count, as an extended search can replace it."""
        run = result.run
        with self.tracker.start_run(f"best (trial {result.best.number})", run.folder, run.spec.recipe) as tracked:
            tracked.log_run(run)
        self.tracker.log_metrics({len(result.trials): flatten_score(run.result.test, "test_")})
        self.tracker.log_files(self.directory, TRIALS_FILE, "scores.png", "report.html", "best.yaml")


@contextmanager
def track_search(tracker: Tracker, directory: Path, state: SearchState) -> Iterator[SearchLogger]:
    """Start or reopen the search's tracked run, and log the trials that `state` has already finished."""
    parameters = state.recipe | {"search": state.search}
    with tracker.start_run(directory.resolve().name, directory, parameters, resume=bool(state.trials)) as tracked:
        logger = SearchLogger(tracked, directory)
        for trial in state.trials:
            if trial.report:
                logger.log_trial(trial)
        yield logger

"""Selects the winner: trial 1, unless a finalist beats it in a paired test."""

from collections.abc import Sequence

import numpy as np

from kerasrecipes.commands.search.datasets import create_finalist_datasets
from kerasrecipes.commands.search.runner import TrialRunner
from kerasrecipes.commands.search.state import Comparison, SearchState, Selection
from kerasrecipes.data.dataset import Dataset
from kerasrecipes.metrics.scores import SplitPredictions, compute_score
from kerasrecipes.metrics.statistics import compute_paired_margin, count_groups
from kerasrecipes.recipe.schema import ResolvedRecipe
from kerasrecipes.storage.metrics import Monitor
from kerasrecipes.system.progress import log_info
from kerasrecipes.training.recipe_loader import load_recipe

FINALIST_COUNT = 3
MAX_JACKKNIFE_BLOCKS = 40


def select_winner(recipe: ResolvedRecipe, dataset: Dataset, state: SearchState, runner: TrialRunner) -> Selection:
    ranked, baseline = state.rank_trials(), state.trials[0]
    selection = Selection(trial_count=len(state.trials), winner=ranked[0].number, baseline_failed=not baseline.score)
    if ranked[0] is baseline or not baseline.score:
        return selection
    finalists, datasets = ranked[: ranked.index(baseline)][:FINALIST_COUNT], []
    # The winner before an extension stays a finalist.
    incumbents = [trial for trial in state.trials[1:] if state.selection and trial.number == state.selection.winner]
    trials = [baseline, *finalists, *incumbents]
    if not (recipe.trial_folds or runner.callbacks) and all(_is_cheap(load_recipe(trial.recipe)) for trial in trials):
        datasets = create_finalist_datasets(recipe, dataset)
    finalists = finalists if datasets else finalists[:1]
    finalists += [trial for trial in incumbents if trial not in finalists]
    log_info(f"Comparing trial 1 with {', '.join(f'trial {trial.number}' for trial in finalists)}.")
    expected, *candidates = runner.predict_held_out(
        [trial.recipe for trial in (baseline, *finalists)], datasets or runner.datasets
    )
    if expected is None:
        return selection.model_copy(update={"baseline_failed": True})
    # Images that selected the finalists favour them: omit those, or else correct for every trial that they ranked.
    screened = {example.digest for example in runner.datasets[0].split("validation")} if datasets else set()
    rows = [row for row, example in enumerate(expected.examples) if example.digest not in screened]
    selection.image_count, selection.is_independent = len(rows), bool(datasets)
    comparison_count = len(finalists) if datasets else len(ranked) - 1
    for trial, actual in zip(finalists, candidates, strict=True):
        if actual:
            pair = actual.select_rows(rows), expected.select_rows(rows)
            selection.comparisons[trial.number] = compare_predictions(*pair, state.monitor, comparison_count)
    leads = {number: item.lead for number, item in selection.comparisons.items() if item.is_significant}
    selection.winner = max(leads, key=leads.__getitem__, default=1)
    return selection


def _is_cheap(recipe: ResolvedRecipe) -> bool:
    """Return whether `recipe` trains only a head on cached features, and learns nothing from a held-out fold."""
    phase, *_ = recipe.phases.values()
    is_cached = (
        recipe.training.cache and not phase.has_batch_augmentation and (recipe.augment.views or not phase.augment)
    )
    return bool(recipe.keeps_last_epoch and phase.unfrozen_percent == 0 and is_cached and not recipe.model.teacher)


def compare_predictions(
    candidate: SplitPredictions, baseline: SplitPredictions, monitor: Monitor, comparison_count: int
) -> Comparison:
    """Run the paired test of `compare`. A metric that is no mean over images is tested on jackknife pseudo-values."""
    pair, group_indices = (candidate, baseline), baseline.group_indices
    if monitor == "accuracy":
        differences = candidate.is_correct.astype(float) - baseline.is_correct
    elif monitor == "mean_absolute_error":
        differences = (abs(baseline.decisions - baseline.targets) - abs(candidate.decisions - candidate.targets))[:, 0]
    elif (block_count := min(count_groups(group_indices), MAX_JACKKNIFE_BLOCKS)) > 1:
        blocks, group_indices = group_indices % block_count, np.arange(block_count)
        leads = np.array([_compute_lead(pair, blocks != block, monitor) for block in range(block_count + 1)])
        differences = leads[-1] + (block_count - 1) * (leads[:-1].mean() - leads[:-1])  # the last omits no block
    else:
        return Comparison(lead=_compute_lead(pair, group_indices >= 0, monitor), margin=None)
    margin = compute_paired_margin(differences, group_indices, comparison_count=comparison_count)
    return Comparison(lead=differences.mean(), margin=margin if np.isfinite(margin) else None)


def _compute_lead(pair: Sequence[SplitPredictions], mask: np.ndarray, monitor: Monitor) -> float:
    """Return by how much the first of `pair` is better on the rows in `mask`, or 0 if `monitor` is undefined there."""
    scores = [compute_score(item.task, item.probabilities[mask], item.targets[mask]) for item in pair]
    is_defined = all(monitor in score.measures for score in scores)
    return scores[0].rank(monitor)[0] - scores[1].rank(monitor)[0] if is_defined else 0.0

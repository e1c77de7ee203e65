"""A search's report.html: the ranked trials, and the effect of each key."""

import base64
import math
from collections import defaultdict
from itertools import batched
from statistics import fmean

from kerasrecipes.commands.search.plot import write_plot
from kerasrecipes.commands.search.results import SearchResult, build_ranking, describe_selection, describe_trial
from kerasrecipes.commands.search.space import Dimension, Range, Space
from kerasrecipes.commands.search.state import SearchState
from kerasrecipes.recipe.document import format_value
from kerasrecipes.reports.html import write_page
from kerasrecipes.storage.metrics import get_metric_name

MAX_BIN_COUNT = 4  # of a range's values


def write_report(result: SearchResult, space: Space, state: SearchState) -> None:
    write_plot(plot_path := result.folder / "scores.png", space, state)
    header, rows = build_ranking(state)
    write_page(
        result.folder / "report.html",
        "search.html",
        title=result.folder.resolve().name,
        verdict=describe_selection(state),
        test=result.run.result.test,
        header=header,
        rows=rows,
        winner=result.best.number,
        monitor=state.monitor,
        metric_name=get_metric_name(state.monitor),
        plot=base64.b64encode(plot_path.read_bytes()).decode(),
        effects={key: summarize_key(key, dimension, state) for key, dimension in space.items()},
        failures={trial.number: describe_trial(trial, state.monitor) for trial in state.trials if not trial.score},
    )


def summarize_key(key: str, dimension: Dimension, state: SearchState) -> list[tuple[str, int, float, float]]:
    """Return the label, trial count, mean score and best score of each value of `key`, or of each bin of a range."""
    trials = [trial for trial in state.rank_trials() if key in trial.overrides]
    values = [trial.overrides[key] for trial in trials]
    labels = {text: text for text in map(format_value, values)}
    if isinstance(dimension, Range):
        distinct = sorted(set(values))
        bins = batched(distinct, math.ceil(len(distinct) / MAX_BIN_COUNT) or 1)
        labels = {
            format_value(value): " to ".join(map(format_value, sorted({part[0], part[-1]})))
            for part in bins
            for value in part
        }
    scores = defaultdict(list)
    for trial, value in zip(trials, values, strict=True):
        assert trial.score
        scores[labels[format_value(value)]].append(trial.score.measures.get(state.monitor, math.nan))
    return [
        (label, len(scores[label]), fmean(scores[label]), scores[label][0]) for label in dict.fromkeys(labels.values())
    ]

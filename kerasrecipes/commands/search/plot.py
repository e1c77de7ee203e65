"""Each trial's score against each key of the space."""

import math
import textwrap
import warnings
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter

from kerasrecipes.commands.search.space import Choices, Dimension, Space
from kerasrecipes.commands.search.state import SearchState
from kerasrecipes.recipe.document import format_value, parse_scalars
from kerasrecipes.system.atomic_io import write_atomically
from kerasrecipes.system.progress import escape_control_characters

MAX_COLUMNS = 3


def write_plot(path: Path, space: Space, state: SearchState) -> None:
    column_count = min(MAX_COLUMNS, len(space))
    row_count = math.ceil(len(space) / column_count)
    # Render the user's text literally, without mathtext or warnings about missing glyphs.
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure = Figure(figsize=(max(4.2 * column_count, 6), 3.4 * row_count + 0.4), layout="constrained")
        for index, (key, dimension) in enumerate(space.items()):
            axes = figure.add_subplot(row_count, column_count, index + 1)
            _plot_dimension(axes, key, dimension, state)
            if index % column_count == 0:
                axes.set_ylabel(f"validation {state.monitor.replace('_', ' ')}")
        figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
        with write_atomically(path) as temporary_path:
            figure.savefig(temporary_path, dpi=120)


def _plot_dimension(axes: Axes, key: str, dimension: Dimension, state: SearchState) -> None:
    trials = [trial for trial in state.rank_trials() if key in trial.overrides and trial.number != 1]
    x_values = [trial.overrides[key] for trial in trials]
    if isinstance(dimension, Choices):
        # An epoch count that Hyperband reduced is not among the choices.
        names = list(dict.fromkeys(map(format_value, [*parse_scalars(dimension.values), *x_values])))
        x_values = [names.index(format_value(value)) for value in x_values]
        labels = [textwrap.fill(escape_control_characters(name), 16, max_lines=5) for name in names]
        axes.set_xticks(range(len(names)), labels)
        axes.set_xlim(-0.5, len(names) - 0.5)
    elif dimension.bounds.scale == "log" and trials:
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")  # the default formatter uses mathtext
        axes.xaxis.set_minor_formatter(LogFormatter(minor_thresholds=(1, 0.4)))
    scores = [trial.score.measures.get(state.monitor, math.nan) for trial in trials if trial.score]
    axes.scatter(x_values, scores, s=22, alpha=0.6, label="trial")
    if trials and trials[0] is state.rank_trials()[0]:
        axes.scatter(x_values[:1], scores[:1], s=150, marker="*", color="tab:orange", label="best")
    if baseline := state.trials[0].score:
        value = baseline.measures.get(state.monitor, math.nan)
        axes.axhline(value, color="grey", linestyle="--", label="the recipe as written")
    axes.set_xlabel(escape_control_characters(key))

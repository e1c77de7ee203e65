"""Charts of a run's predictions, each as a data URL."""

from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes

from kerasrecipes.metrics.curves import ThresholdCurve
from kerasrecipes.metrics.scores import SplitPredictions, compute_reliability_bins
from kerasrecipes.reports.html import create_axes, encode_chart, get_color
from kerasrecipes.storage.metrics import Metrics

MAX_CURVES, MAX_POINTS = 6, 1000  # these bound the page's size for any dataset


def _create_percent_axes(x_label: str, y_label: str) -> Axes:
    axes = create_axes()
    axes.set(xlabel=x_label, ylabel=y_label, xlim=(0, 1), ylim=(0, 1))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(ticker.PercentFormatter(1))
    return axes


def plot_calibration(predictions: SplitPredictions) -> dict[str, Any]:
    known = ~predictions.unknown
    is_correct = predictions.is_correct[known]
    confidence, accuracy, fraction = compute_reliability_bins(predictions.confidence[known], is_correct)
    axes = _create_percent_axes("confidence", "accuracy")
    axes.plot([0, 1], [0, 1], color="grey", linestyle=":")
    axes.scatter(confidence, accuracy, s=12 + 300 * fraction, color=get_color(0), clip_on=False)
    return {"url": encode_chart(axes), "error": float(fraction @ abs(confidence - accuracy))}


def plot_threshold_curves(predictions: SplitPredictions, metrics: Metrics) -> dict[str, Any]:
    """Plot curves and operating points for the positive class and the classes of lowest average precision."""
    precisions = {name: row.average_precision or 0 for name, row in metrics.per_class.items() if row.auc is not None}
    class_names = sorted(precisions, key=lambda name: (name != predictions.task.positive, precisions[name]))
    roc, precision = _create_percent_axes("false positive rate", "recall"), _create_percent_axes("recall", "precision")
    roc.plot([0, 1], [0, 1], color="grey", linestyle=":")
    legend = {name: get_color(index) for index, name in enumerate(class_names[:MAX_CURVES])}
    for name, color in legend.items():
        column = list(predictions.task.classes).index(name)
        targets, predicted = predictions.targets[:, column], predictions.decisions[:, column]
        curve = ThresholdCurve.from_scores(predictions.probabilities[:, column], targets)
        style: dict[str, Any] = {"color": color, "clip_on": False}
        indices = _subsample_indices(len(curve.scores))
        roc.plot([0, *curve.false_positive_rate[indices]], [0, *curve.recall[indices]], **style)
        precision.plot(curve.recall[indices], curve.precision[indices], drawstyle="steps-pre", **style)
        roc.plot(predicted[~targets].mean(), predicted[targets].mean(), "o", **style)
        if predicted.any():
            precision.plot(predicted[targets].mean(), targets[predicted].mean(), "o", **style)
    return {"legend": legend, "roc": encode_chart(roc), "precision_recall": encode_chart(precision)} if legend else {}


def plot_scatter(predictions: SplitPredictions) -> dict[str, Any]:
    """Plot a regression's predicted values against its targets, with the prediction interval as a band."""
    axes, indices, margin = create_axes(), _subsample_indices(len(predictions.examples)), predictions.task.margin
    targets, values = predictions.targets[indices, 0], predictions.decisions[indices, 0]
    limits = np.array([min(targets.min(), values.min()), max(targets.max(), values.max())])
    axes.plot(limits, limits, color="grey", linestyle=":")
    if margin is not None:
        axes.fill_between(limits, limits - margin, limits + margin, color="grey", alpha=0.12, linewidth=0)
    axes.plot(targets, values, ".", color=get_color(0), alpha=0.5)
    axes.set(xlabel="label", ylabel="predicted value")
    return {"url": encode_chart(axes), "count": len(indices)}


def _subsample_indices(count: int) -> np.ndarray:
    return np.linspace(0, count - 1, min(count, MAX_POINTS)).round().astype(int)

"""The metrics that a run stores, and their text formatting."""

import math

from pydantic import BaseModel, ConfigDict

from kerasrecipes.objectives import REPORTED_METRICS, list_metrics

Interval = tuple[float, float]
Monitor = str  # a field of `Score`, or a Keras or registered metric as `objectives.format_call` writes it
_DISPLAY_NAMES = {"auc": "ROC AUC", "r2": "R²", "macro_f1": "macro F1", "micro_f1": "micro F1"}


def get_metric_name(metric: str) -> str:
    name, parenthesis, arguments = metric.partition("(")
    return _DISPLAY_NAMES.get(name, name.replace("_", " ")) + f" {parenthesis}{arguments}".rstrip()


def list_reserved_names() -> set[str]:
    """Return the fields and attributes of the records, which a registered metric can't be named after."""
    records = Metrics, ClassMetrics, Fold, CrossValidation
    return {name for record in records for name in (*record.model_fields, *dir(record))}


def format_metric(metric: str, value: float | None) -> str:
    if value is None:
        return "unknown"
    if metric in ("mean_absolute_error", "root_mean_squared_error"):
        return format_quantity(value)
    if metric not in Metrics.model_fields | ClassMetrics.model_fields:  # a Keras or registered metric has no known unit
        return f"{value:.4g}"
    return format(value, {"loss": ".4f", "auc": ".3f", "r2": ".3f"}.get(metric, ".1%"))


def format_interval(metric: str, interval: Interval) -> str:
    return " to ".join(format_metric(metric, bound) for bound in interval)


def format_quantity(value: float) -> str:
    """Format a value in the labels' unit, at any magnitude."""
    return f"{value:,.0f}" if 100 <= abs(value) < 1e15 else f"{value:.3g}"


class Score(BaseModel):
    """A metric is None if the task lacks it or it is undefined for these images.

    A `training.monitor` that is not a field is stored as an extra one.
    """

    model_config = ConfigDict(frozen=True, extra="allow")
    __pydantic_extra__: dict[str, float | None]

    accuracy: float | None = None  # for multi-label runs, the exact-match ratio
    balanced_accuracy: float | None = None
    loss: float
    mean_average_precision: float | None = None  # for multi-label runs
    average_precision: float | None = None  # for single-label runs; like `auc`, a one-vs-rest macro average
    auc: float | None = None
    mean_absolute_error: float | None = None  # of a regression
    r2: float | None = None
    macro_f1: float | None = None
    micro_f1: float | None = None
    root_mean_squared_error: float | None = None

    @property
    def measures(self) -> dict[str, float]:
        names = *Score.model_fields, *self.__pydantic_extra__
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    @property
    def main(self) -> Monitor:
        """The primary metric of the task."""
        if self.accuracy is None:
            return "mean_absolute_error"
        return "accuracy" if self.mean_average_precision is None else "mean_average_precision"

    @property
    def headline(self) -> str:
        return self.describe(self.main) + self._describe_extras()

    def _describe_extras(self) -> str:
        return "".join(f", {self.describe(name)}" for name in self.__pydantic_extra__)

    def describe(self, metric: str) -> str:
        return f"{get_metric_name(metric)} {format_metric(metric, getattr(self, metric, None))}"

    def rank(self, monitor: Monitor) -> tuple[float, float]:
        """Return a sort key: higher is better, and the loss breaks ties."""
        if (value := getattr(self, monitor, None)) is None:
            return 0.0 if monitor in REPORTED_METRICS else -math.inf, -self.loss
        return value if list_metrics()[monitor.partition("(")[0]].greater_is_better else -value, -self.loss


class ClassMetrics(BaseModel):
    count: int
    precision: float | None  # None if the class was never predicted
    recall: float | None  # None if it has no images
    false_alarms: int | None = None  # false positives
    auc: float | None = None
    average_precision: float | None = None
    group_count: int | None = None  # of the groups that have an image of the class
    recall_interval: Interval | None = None
    specificity: float | None = None  # None if every image has the class
    specificity_interval: Interval | None = None
    auc_interval: Interval | None = None


class Metrics(Score):
    """Intervals have a confidence of 95%, with the group as the independent unit."""

    count: int
    group_count: int | None = None
    interval: Interval | None = None  # around the accuracy
    auc_interval: Interval | None = None
    mean_absolute_error_interval: Interval | None = None
    per_class: dict[str, ClassMetrics] = {}
    unknown: float | None = None  # the fraction of images rejected as out of distribution
    constant_error: float | None = None  # the mean absolute error of predicting the median training label
    coverage: float | None = None  # the fraction of labels within their 90% prediction interval

    def _format_with_interval(self, metric: str, interval: Interval | None) -> str:
        is_grouped = self.group_count is not None and self.group_count < self.count
        groups = f", from {self.group_count:,} group{'s' * (self.group_count != 1)}" if is_grouped else ""
        return format_metric(metric, getattr(self, metric)) + (
            f" (95% interval {format_interval(metric, interval)}{groups})" if interval else ""
        )

    @property
    def sentence(self) -> str:
        return self._describe_fields() + self._describe_extras()

    def _describe_fields(self) -> str:
        if self.interval is None:
            error = self._format_with_interval(self.main, self.mean_absolute_error_interval)
            constant = f"a constant has {format_metric(self.main, self.constant_error)}"
            coverage = "" if self.coverage is None else f"; the 90% interval holds {self.coverage:.1%} of the labels"
            return f"{get_metric_name(self.main)} {error}, where {constant}; {self.describe('r2')}{coverage}"
        accuracy = self._format_with_interval("accuracy", self.interval)
        if self.mean_average_precision is not None:
            return f"{self.describe(self.main)}, macro F1 {self.macro_f1:.1%}, all labels right {accuracy}"
        auc = "" if self.auc is None else f", {self.describe('auc')}"
        return f"accuracy {accuracy}{auc}" + (
            f" ({format_interval('auc', self.auc_interval)})" if self.auc_interval else ""
        )


class Fold(Score):
    count: int
    best_epochs: list[int]  # per phase; 0 if it did not improve on the earlier phases


class CrossValidation(Score):
    """The inherited metrics are means over the folds."""

    spread: dict[str, float]  # their standard deviations
    folds: list[Fold]

    @property
    def sentence(self) -> str:
        fold_scores = ", ".join(format_metric(self.main, fold.measures[self.main]) for fold in self.folds)
        spread = format_metric(self.main, self.spread[self.main])
        mean = f"{self.describe(self.main)} ± {spread} ({fold_scores}){self._describe_extras()}"
        return f"Cross-validation over {len(self.folds)} folds: {mean}"

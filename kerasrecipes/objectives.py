"""The names that `training.loss` and `training.monitor` accept: reported, Keras's and registered ones. No Keras."""

import ast
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

SINGLE_LABEL, MULTI_LABEL, REGRESSION = ("one label",), ("several labels",), ("regression",)
CLASSIFICATION = SINGLE_LABEL + MULTI_LABEL
ALL_KINDS = CLASSIFICATION + REGRESSION


@dataclass(frozen=True)
class Objective:
    kinds: tuple[str, ...]  # the values of `Data.kind` that it applies to
    greater_is_better: bool = False
    degree: int = 1  # of a regression loss: its value scales with this power of the labels' unit
    implementation: Callable[..., Any] | None = None  # a registered function or class


def _define(names: str, kinds: tuple[str, ...], **fields: Any) -> dict[str, Objective]:
    return dict.fromkeys(names.split(), Objective(kinds, **fields))


# Keras's classes in snake case. Those that need sparse targets, embeddings or sequences are omitted.
KERAS_LOSSES = {
    **_define("categorical_crossentropy categorical_focal_crossentropy categorical_hinge", SINGLE_LABEL),
    **_define("kl_divergence", SINGLE_LABEL),
    **_define("binary_crossentropy binary_focal_crossentropy hinge squared_hinge", CLASSIFICATION),
    **_define("cosine_similarity dice tversky", CLASSIFICATION),
    **_define("huber log_cosh mean_absolute_error poisson", ALL_KINDS),
    **_define("mean_squared_error", ALL_KINDS, degree=2),
    **_define("mean_absolute_percentage_error mean_squared_logarithmic_error", REGRESSION, degree=0),
}
KERAS_METRICS = {
    **_define("categorical_accuracy top_k_categorical_accuracy", SINGLE_LABEL, greater_is_better=True),
    **_define("one_hot_iou one_hot_mean_iou", SINGLE_LABEL, greater_is_better=True),
    **_define("categorical_crossentropy categorical_hinge kl_divergence", SINGLE_LABEL),
    **_define("auc binary_accuracy binary_iou cosine_similarity", CLASSIFICATION, greater_is_better=True),
    **_define("f1_score fbeta_score precision recall", CLASSIFICATION, greater_is_better=True),
    **_define("precision_at_recall recall_at_precision", CLASSIFICATION, greater_is_better=True),
    **_define("sensitivity_at_specificity specificity_at_sensitivity", CLASSIFICATION, greater_is_better=True),
    **_define("true_negatives true_positives", CLASSIFICATION, greater_is_better=True),
    **_define("binary_crossentropy false_negatives false_positives hinge squared_hinge", CLASSIFICATION),
    **_define("log_cosh_error mean_squared_error poisson", ALL_KINDS),
    **_define("mean_absolute_percentage_error mean_squared_logarithmic_error", REGRESSION),
    **_define("concordance_correlation pearson_correlation r2_score", REGRESSION, greater_is_better=True),
}
# The fields of `Score`, which every run computes.
REPORTED_METRICS = {
    **_define("accuracy balanced_accuracy auc macro_f1 micro_f1", CLASSIFICATION, greater_is_better=True),
    **_define("average_precision", SINGLE_LABEL, greater_is_better=True),
    **_define("mean_average_precision", MULTI_LABEL, greater_is_better=True),
    **_define("mean_absolute_error root_mean_squared_error", REGRESSION),
    **_define("r2", REGRESSION, greater_is_better=True),
    **_define("loss", ALL_KINDS),
}
REGISTERED_LOSSES: dict[str, Objective] = {}
REGISTERED_METRICS: dict[str, Objective] = {}


def list_losses() -> dict[str, Objective]:
    return KERAS_LOSSES | REGISTERED_LOSSES


def list_metrics() -> dict[str, Objective]:
    return REPORTED_METRICS | KERAS_METRICS | REGISTERED_METRICS


def normalize_name(name: str, known_names: Iterable[str]) -> str:
    """Return the one of `known_names` that differs from `name` only in case and underscores, or else `name`."""
    normalized = name.replace("_", "").lower()
    return next((known for known in known_names if known.replace("_", "").lower() == normalized), name)


def format_call(name: str, arguments: Mapping[str, Any]) -> str:
    """Return `name(key=value, …)`, or `name` without `arguments`. A monitor is stored and reported in this form."""
    keywords = ", ".join(f"{key}={value!r}" for key, value in sorted(arguments.items()))
    return f"{name}({keywords})" if keywords else name


def parse_call(text: str) -> tuple[str, dict[str, Any]]:
    """Invert `format_call`. Only literals are evaluated."""
    name, parenthesis, remainder = text.partition("(")
    try:
        call = ast.parse(f"call({remainder if parenthesis else ')'}", mode="eval").body
        if isinstance(call, ast.Call) and isinstance(call.func, ast.Name) and not call.args:
            return name, {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
    except (SyntaxError, ValueError, TypeError):
        pass
    raise ValueError(f'expected a name or {{name: …, argument: value}}, found "{text}".')

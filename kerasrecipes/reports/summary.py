"""The text summary of a finished run."""

from collections.abc import Iterator
from pathlib import Path

from kerasrecipes.metrics.scores import describe_weakest_class
from kerasrecipes.storage.metrics import Metrics, format_interval, format_metric, get_metric_name
from kerasrecipes.storage.record import Result
from kerasrecipes.tasks import restore_task

MAX_LISTED_SKIPPED_FILES = 5


def format_summary(result: Result, run_directory: Path) -> str:
    task = restore_task(result)
    counts = ", ".join(f"{count:,} {split}" for split, count in result.counts.items() if count)
    lines = [result.warning] if result.warning else []
    lines.append(f"{task.output_description}; {counts}")
    if result.trained_on_validation:
        lines.append("The model trained on the validation images too, so their figures are out-of-fold ones.")
    lines += [f"Skipped {file.path}: {file.reason}" for file in result.skipped[:MAX_LISTED_SKIPPED_FILES]]
    if len(result.skipped) > MAX_LISTED_SKIPPED_FILES:
        lines.append(f"Skipped {len(result.skipped):,} files in all; result.json names them.")
    lines += result.notes
    for phase in result.phases:
        score = f", validation {phase.validation.headline}" if phase.validation else ""
        cost = f"{phase.epochs} epoch{'s' * (phase.epochs != 1)}, {phase.trainable_parameters:,} parameters"
        lines.append(f"Phase {phase.name}: {cost}{score}")
    lines += describe_kept_phase(result)
    if result.decision and result.phases:
        lines.append("The figures above are without the recipe's decision, and those below are with it.")
    if result.cross_validation:
        lines.append(result.cross_validation.sentence)
    if result.test:
        lines.append(f"Test {result.test.sentence}")
        monitor = result.recipe["training"].get("monitor", task.metric)
        if get_metric_name(monitor) not in result.test.sentence:
            lines[-1] += f"; {result.test.describe(monitor)}"
        if leak_free := result.test_without_leaks:
            leaked_count = result.test.count - leak_free.count
            lines.append(f"Without the {leaked_count:,} leaked test images: {leak_free.headline}")
    else:
        lines.append(f"There is no test split, so no test {get_metric_name(task.metric)}.")
    lines += [*describe_low_recall(result), *describe_decision(result), *describe_group_decision(result)]
    lines += task.summary_notes
    lines.append(f"Saved in {run_directory} after {result.seconds:.0f} s")
    return "\n".join(lines)


def describe_decision(result: Result) -> Iterator[str]:
    """Describe the fitted decision and its error counts on the test split, or else on validation."""
    decision, metrics, split = result.decision, result.test or result.validation, "test" if result.test else "held-out"
    if decision and metrics and decision.positive is not None:
        prefix = "For a single image, " if decision.group_pooling else ""
        rule = f'{prefix}"{decision.positive}" is the answer from a probability of {decision.threshold:.3g}.'
        yield from _describe_threshold(rule, metrics, decision.positive, f"{split} images")
    if metrics and metrics.unknown is not None:
        yield (
            f"{round(metrics.unknown * metrics.count):,} of the {metrics.count:,} {split} images "
            f"({metrics.unknown:.1%}) are too unlike the training images, and get no label. That counts as an error."
        )


def describe_group_decision(result: Result) -> Iterator[str]:
    """Like `describe_decision`, for the pooled predictions of `decision.level: group`."""
    decision, split = result.decision, "test" if result.test else "held-out"
    if not (decision and (metrics := result.group_test or result.group_validation)):
        return
    identifiers = f" by {', '.join(decision.group_by)}" if decision.group_by else ""
    yield f"With one answer for each of the {metrics.count:,} {split} groups{identifiers}: {metrics.sentence}"
    if decision.positive is not None:
        pooling = "highest" if decision.group_pooling == "max" else "mean"
        rule = f'A group is "{decision.positive}" from a {pooling} probability of {decision.group_threshold:.3g}.'
        yield from _describe_threshold(rule, metrics, decision.positive, f"{split} groups")


def _describe_threshold(rule: str, metrics: Metrics, class_name: str, row_name: str) -> Iterator[str]:
    positive = metrics.per_class[class_name]
    negative_count, false_positives = metrics.count - positive.count, positive.false_alarms or 0
    recall, precision = format_metric("recall", positive.recall), format_metric("precision", positive.precision)
    yield (
        f"{rule} That finds {round((positive.recall or 0) * positive.count):,} of its {positive.count:,} {row_name} "
        f"(recall {recall}, precision {precision}), with {false_positives:,} false alarms "
        f"among the {negative_count:,} others ({false_positives / max(negative_count, 1):.1%})."
    )
    if positive.recall_interval and positive.specificity_interval:
        yield (
            f"The 95% intervals are {format_interval('recall', positive.recall_interval)} for recall and "
            f"{format_interval('specificity', positive.specificity_interval)} for specificity."
        )


def describe_kept_phase(result: Result) -> Iterator[str]:
    if result.phases and result.kept_phase != result.phases[-1].name:
        monitor = get_metric_name(result.recipe["training"].get("monitor", restore_task(result).metric))
        yield f"Kept phase {result.kept_phase}: no later one had a better validation {monitor}."


def describe_low_recall(result: Result) -> Iterator[str]:
    metrics = result.test or result.validation
    # A threshold trades one class for another on purpose, and `describe_decision` reports that.
    if metrics and restore_task(result).positive is None and (text := describe_weakest_class(metrics)):
        yield text

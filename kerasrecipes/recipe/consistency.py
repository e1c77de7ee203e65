"""Validation across keys, which the schema cannot express: contradictions, and mismatches with the backbone."""

from collections.abc import Iterator, Mapping

from kerasrecipes.errors import suggest_spelling
from kerasrecipes.objectives import KERAS_METRICS, REPORTED_METRICS, Objective, list_losses, list_metrics, parse_call
from kerasrecipes.recipe.document import Key
from kerasrecipes.recipe.overrides import ALTERNATIVES
from kerasrecipes.recipe.schema import BackboneSpec, ResolvedRecipe

KeyErrors = Iterator[tuple[Key, str]]


def find_contradictions(recipe: ResolvedRecipe) -> KeyErrors:
    for section, alternatives in ALTERNATIVES.items():
        selected = [name for name in alternatives if getattr(getattr(recipe, section), name) is not None]
        if len(selected) != 1:
            actual = " and ".join(selected) or "none"
            yield (section, *selected[-1:]), f"expected one of {', '.join(alternatives)}, found {actual}."
    split, head = recipe.data.split, recipe.model.head
    if split.validation + split.test >= 1:
        yield ("data", "split"), f"validation {split.validation} and test {split.test} leave nothing to train on."
    if len(head.dropout) not in (1, len(head.units)):
        message = f"expected one rate, or one for each of the {len(head.units)} hidden layers"
        yield ("model", "head", "dropout"), f"{message}, found {len(head.dropout)}."
    if head.blocks and head.pooling == "attention" and recipe.model.layers is not None:
        yield ("model", "head", "blocks"), "is for a transformer as the backbone."
    if recipe.config.document.get(("phases",)) == {}:
        yield ("phases",), "expected at least one phase, found none."
    yield from _find_task_mismatches(recipe)
    yield from _find_decision_mismatches(recipe)
    for name, phase in recipe.phases.items():
        if phase.weight_averaging and phase.optimizer.keys() & {"use_ema", "ema_momentum"}:
            yield ("phases", name, "weight_averaging"), "the optimizer already sets use_ema or ema_momentum."
        if phase.keep == "last" and phase.early_stopping:
            yield ("phases", name, "keep"), "early_stopping restores the best epoch. Set this to best."
        if "." in name or not name:
            yield ("phases", name), "expected a name without dots, so that overrides can address it."


def _find_task_mismatches(recipe: ResolvedRecipe) -> KeyErrors:
    kind, monitor = recipe.data.kind, recipe.training.monitor
    metric_name, arguments = parse_call(monitor)
    if message := _describe_invalid_name(metric_name, kind, "metric", list_metrics(), REPORTED_METRICS):
        yield ("training", "monitor"), message
    elif arguments and metric_name in REPORTED_METRICS.keys() - KERAS_METRICS.keys():
        yield ("training", "monitor"), f"{metric_name} takes no arguments, found {', '.join(arguments)}."
    losses, locate = list_losses(), recipe.config.document.locate
    for name, phase in recipe.phases.items():
        is_written = recipe.config.document.get(loss_key := locate(("phases", name, "loss")))
        if phase.loss and is_written and (message := _describe_invalid_name(phase.loss["name"], kind, "loss", losses)):
            yield loss_key, message
    if kind == "regression":
        if recipe.data.table and recipe.data.label_separator:
            yield ("data", "label_separator"), "a regression has one number for each image."
        for name, phase in recipe.phases.items():
            for key, neutral_value in (("class_weights", "none"), ("label_smoothing", 0)):
                if getattr(phase, key) != neutral_value:
                    yield recipe.config.document.locate(("phases", name, key)), "a regression has no classes."


def _describe_invalid_name(
    name: str, kind: str, noun: str, known: Mapping[str, Objective], listed: Mapping[str, Objective] | None = None
) -> str | None:
    """Return why `name` is invalid for the task `kind`. The message offers the names in `listed`, or else `known`."""
    valid_names = ", ".join(other for other, objective in (listed or known).items() if kind in objective.kinds)
    if name not in known:
        advice = f"For {kind}, use {valid_names}, or give --import MODULE for a registered {noun}."
        return f'there is no {noun} "{name}".{suggest_spelling(name, known)}\n{advice}'
    kinds = known[name].kinds
    return None if kind in kinds else f"{name} is for {' or '.join(kinds)}. For {kind}, use {valid_names}."


def _find_decision_mismatches(recipe: ResolvedRecipe) -> KeyErrors:
    settings = recipe.decision.model_dump(exclude_none=True)
    targets = [key for key in ("recall", "precision", "specificity") if key in settings]
    if settings and recipe.data.kind == "regression":
        yield ("decision",), "is for classes, and a regression has none."
    elif len(targets) > 1:
        yield ("decision", targets[1]), f"one threshold can't set both {targets[0]} and {targets[1]}. Set one to null."
    elif recipe.decision.level == "group" and recipe.data.label_separator:
        yield ("decision", "level"), "group requires one label for each image, and data.label_separator is set."
    elif targets and "positive" not in settings:
        yield ("decision", targets[0]), "expected decision.positive beside it, naming the class that it applies to."
    elif "positive" in settings and not targets:
        yield ("decision", "positive"), "expected decision.recall or precision or specificity beside it, such as 0.95."


def find_backbone_mismatches(recipe: ResolvedRecipe, backbone: BackboneSpec) -> KeyErrors:
    name, pooling, multiple = recipe.model.backbone, recipe.model.head.pooling, backbone.size_multiple
    for phase_name, phase in recipe.phases.items():
        if phase.unfrozen_percent is None and phase.unfreeze not in backbone.stages:
            hint = suggest_spelling(phase.unfreeze, [*backbone.stages, "none", "all"])
            stages = f"Its stages are {', '.join(backbone.stages)}; none, all and a percentage such as 20% also work."
            yield ("phases", phase_name, "unfreeze"), f'{name} has no stage "{phase.unfreeze}".{hint}\n{stages}'
    if pooling not in backbone.poolings:
        yield ("model", "head", "pooling"), f'{name} offers {", ".join(backbone.poolings)}, found "{pooling}".'
    if pooling == "attention" and (blocks := recipe.model.head.blocks):
        depth, key = len(backbone.stages), ("model", "head", "blocks")
        if "token" not in backbone.poolings:
            yield key, f"is for transformers, and {name} is not one."
        elif list(blocks) != sorted(set(blocks)) or blocks[-1] != depth:
            yield key, f"expected increasing numbers that end with {name}'s last block, {depth}, found {list(blocks)}."
    for side in recipe.data.image_size:
        if side < backbone.min_size:
            yield ("data", "image_size"), f"{name} needs at least {backbone.min_size} pixels, found {side}."
        elif remainder := side % multiple:
            hint = f"The nearest are {side - remainder} and {side - remainder + multiple}."
            yield ("data", "image_size"), f"{name} needs a multiple of {multiple}, found {side}. {hint}"

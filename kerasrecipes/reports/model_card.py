"""A run's model_card.md: its data, splits, metrics, preprocessing and the licence of its initial weights."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from kerasrecipes.data.dataset import SPLITS, Dataset
from kerasrecipes.data.splits.components import compute_group_ids
from kerasrecipes.models.backbones.catalog import BUILT_IN
from kerasrecipes.recipe.schema import Model, ResolvedRecipe
from kerasrecipes.reports import summary
from kerasrecipes.reports.licenses import LICENSES_BY_REPOSITORY
from kerasrecipes.storage.metrics import Metrics, format_interval, format_metric, get_metric_name
from kerasrecipes.storage.record import MODEL_CARD_FILE, Result
from kerasrecipes.system.atomic_io import write_text
from kerasrecipes.tasks import restore_task

# Inline markup, HTML, table separators and autolinks. An underscore between two letters or digits is not markup.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
_RESIZE_DESCRIPTIONS = {
    "crop": "cropped to the centre and resized",
    "pad": "padded and resized",
    "stretch": "stretched",
}


def write_model_card(directory: Path, recipe: ResolvedRecipe, dataset: Dataset, result: Result) -> None:
    sections = {
        "Model": _format_list(_describe_model(recipe.model, result)),
        "Data": f"{_format_list(_describe_data(recipe, dataset, result))}\n\n{_format_splits(dataset, result)}",
        "Metrics": _format_metrics(result),
        "Preprocessing": _format_list(_describe_preprocessing(result)),
        "Notes": _format_list(_list_notes(result)),
    }
    body = "".join(f"\n## {title}\n\n{text}\n" for title, text in sections.items() if text)
    write_text(directory / MODEL_CARD_FILE, f"# {escape_markdown(recipe.name)}\n{body}")


def escape_markdown(text: str) -> str:
    """Return `text` as one line that Markdown renders literally."""
    return _MARKUP.sub(r"\\\g<0>", "".join(character if character.isprintable() else " " for character in text))


def _format_list(items: Iterator[str]) -> str:
    return "\n".join(f"- {escape_markdown(item)}" for item in items)


def _format_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(map(escape_markdown, row))} |" for row in (header, ["---"] * len(header), *rows))


def _describe_model(model: Model, result: Result) -> Iterator[str]:
    backbone = model.backbone or "none"
    yield f"Backbone: {Path(backbone).name if Path(backbone).is_absolute() else backbone}"
    if not model.pretrained:
        yield "Licence: no pretrained weights were used"
    else:
        built_in = BUILT_IN.get(model.backbone or "")
        repository = built_in.repository if built_in else result.backbone["repository"] if result.backbone else None
        revision = built_in.revision if built_in else result.revision
        if repository:
            yield f"Published weights: {repository} on Hugging Face" + (f", revision {revision}" if revision else "")
        yield f"Licence of the published weights: {LICENSES_BY_REPOSITORY.get(repository or '', 'not recorded')}"
    if isinstance(model.weights, Path) and model.earlier_run:
        yield f"Initial weights: the run {model.weights.name}, whose model card has their origin"
    elif isinstance(model.weights, Path):
        yield f"Initial weights: the local copy {model.weights.name}, whose origin and licence are not recorded"
    if model.teacher:
        yield f"Teacher: the run {model.teacher.name}, whose model card has its licence"
    yield f"Saved on {(result.date or '')[:10]} by kerasrecipes {result.versions['kerasrecipes']}"


def _describe_data(recipe: ResolvedRecipe, dataset: Dataset, result: Result) -> Iterator[str]:
    source = recipe.data.folder or recipe.data.table or recipe.data.arrays
    paths = source.values() if isinstance(source, dict) else [source] if source else []
    yield f"Source: {recipe.data.tfds or ', '.join(path.name for path in paths)}"
    task = restore_task(result)
    yield f"Labels: {task.describe_labels(dataset.examples, str) if task.class_names else task.output_description}"
    yield f"Fingerprint of the images, labels and splits: {result.data_fingerprint[:16]}"
    if dataset.unlabelled:
        yield f"Unlabelled training images: {len(dataset.unlabelled):,}"
    if result.skipped:
        yield f"Skipped files: {len(result.skipped):,}"


def _format_splits(dataset: Dataset, result: Result) -> str:
    origins = dict.fromkeys(dataset.given_splits, "given with the data") | {"train": "not held out"}
    if result.trained_on_validation:
        origins["validation"] = "made by kerasrecipes; trained on, and held out in the first fold"
    rows = [
        [
            split,
            f"{len(examples):,}",
            f"{len(set(compute_group_ids(examples))):,}",
            origins.get(split, "made by kerasrecipes"),
        ]
        for split in SPLITS
        if (examples := dataset.split(split))
    ]
    return _format_table(["split", "images", "independent groups", "origin"], rows)


def _format_metrics(result: Result) -> str:
    validation = "out-of-fold" if result.cross_validation else "validation"
    candidates = {
        "test": result.test,
        "test without leaks": result.test_without_leaks,
        "test by group": result.group_test,
        validation: result.validation,
        f"{validation} by group": result.group_validation,
    }
    columns = {title: _format_values(metrics) for title, metrics in candidates.items() if metrics}
    if not columns:
        return "No images were held out, so nothing was measured."
    names = dict.fromkeys(name for column in columns.values() for name in column)
    rows = [[name, *(column.get(name, "") for column in columns.values())] for name in names]
    caption = "Ranges are 95% intervals, with the group as the unit."
    if result.cross_validation:
        caption += " Out-of-fold predictions cover the images outside the test split, on which the saved model trained."
    if result.validation:
        caption += f" The {validation} images also calibrated the model, so their metrics can be optimistic."
    return f"{_format_table(['metric', *columns], rows)}\n\n{caption}"


def _format_values(metrics: Metrics) -> Mapping[str, str]:
    values = {}
    for name, value in metrics.measures.items():
        interval = metrics.interval if name == "accuracy" else getattr(metrics, f"{name}_interval", None)
        bounds = f" ({format_interval(name, interval)})" if interval else ""
        values[get_metric_name(name)] = format_metric(name, value) + bounds
    return values


def _describe_preprocessing(result: Result) -> Iterator[str]:
    model = result.model
    height, width = model.image_size
    yield (
        f"Each image is rotated by its EXIF orientation, converted to RGB, and {_RESIZE_DESCRIPTIONS[model.resize]} to "
        f"a height of {height} and a width of {width} pixels, with {model.interpolation} interpolation."
    )
    if model.pixel_range:
        black, white = model.pixel_range
        yield f"In images of more than 8 bits, {black:g} becomes 0 and {white:g} becomes 255."
    if model.extra_bands == "ignore":
        yield "Bands beyond RGB are ignored."
    yield f"The input of model.keras is {model.pixels}. The model normalises it."


def _list_notes(result: Result) -> Iterator[str]:
    yield from [result.warning] if result.warning else []
    yield from result.notes
    yield from summary.describe_low_recall(result)
    yield from summary.describe_decision(result)
    yield from summary.describe_group_decision(result)

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

import kerasrecipes
from kerasrecipes.cli import arguments
from kerasrecipes.errors import InputError
from kerasrecipes.system.atomic_io import write_atomically
from kerasrecipes.system.progress import escape_control_characters, log_info


@click.command("predict")
@click.argument("run", metavar="RUN_OR_EXPORT")
@click.argument("images", nargs=-1, required=True, type=Path, metavar="IMAGE_FOLDER_OR_TABLE...")
@click.option("--out", type=arguments.PATH, metavar="FILE", help="Write to a .csv or .jsonl file.")
@click.option("--top", type=click.IntRange(min=1), default=1, metavar="N", help="Give the N most probable classes.")
@click.option("--probabilities", is_flag=True, help="Add the probability of every class.")
@click.option("--json", "--jsonl", "as_json", is_flag=True, help="Write JSON lines instead of CSV.")
@click.option("--heat-maps", type=click.Path(file_okay=False, path_type=Path), metavar="FOLDER", help="Save heat maps.")
@click.option("--path-column", metavar="NAME", help="The table's column of paths.  [default: inferred]")
@click.option("--path-template", metavar="TEXT", help="Turns a cell into a path, as in '../images/{}.jpg'.")
@click.option("--worksheet", metavar="NAME", help="The worksheet, if the table is a workbook with several.")
@click.option("--level", type=click.Choice(["image", "group"]), help="What a row is.  [default: decision.level]")
@click.option("--group-by", metavar="NAME", help="The table's column of group IDs, or 'directory'.")
@arguments.cache
def command(
    run: str,
    images: tuple[Path, ...],
    out: Path | None,
    top: int,
    probabilities: bool,
    as_json: bool,
    heat_maps: Path | None,
    level: str | None,
    group_by: str | None,
    cache: bool,
    **table_options: str | None,
) -> None:
    """Classify images with a run, or with its .onnx or .tflite export.

    The input is images and folders, or one table of paths. An unreadable file gets a row with its error.
    """
    from kerasrecipes.data.file_scanner import create_no_images_error, validate_path_exists
    from kerasrecipes.data.prediction_inputs import has_unreadable_file
    from kerasrecipes.data.prediction_tables import TableOptions, is_table_path
    from kerasrecipes.inference import prediction_writer

    predictor = kerasrecipes.load(run)
    predictor.task.validate_prediction_options(top, probabilities, "--")
    validate_path_exists(images)
    if len(images) > 1 and is_table_path(images[0]) and all(is_table_path(path) or path.is_dir() for path in images):
        raise InputError(f"Expected the table {images[0]} as the only input, got {len(images)} inputs.")
    if out:
        prediction_writer.validate_output_path(out, images, as_json)
        as_json = as_json or out.suffix.lower() in prediction_writer.JSON_LINES_SUFFIXES
    if group_by and level == "image":
        raise InputError("--group-by has no effect with --level image.")
    is_group_level = level == "group" or (not level and bool(group_by or predictor.task.group_pooling))
    if heat_maps and is_group_level:
        raise InputError("--heat-maps: a group has no heat map. Add --level image.")
    if heat_maps:
        if not isinstance(predictor, kerasrecipes.Run):
            raise InputError(f"--heat-maps: expected a run, got the export {run}, which has no feature maps.")
        from kerasrecipes.inference.heatmap_writer import HeatmapWriter

        if any(heat_maps.resolve().is_relative_to(path.resolve()) for path in images):
            raise InputError(f"--heat-maps: expected a directory outside the input images, got {heat_maps}.")
        heatmap_writer = HeatmapWriter(predictor)
    listing = predictor.read_inputs(images if images[1:] else images[0], TableOptions(**table_options))
    if is_group_level:
        groups = predictor.predict_groups(listing, group_by=group_by, cache=cache)
        with _open_output(out) as write:
            for index, group in enumerate(groups):
                record = group.to_record(top, probabilities) | ({} if as_json else {"error": group.error})
                write(prediction_writer.format_record(record, with_header=not index, as_json=as_json))
        if all(group.error and not group.image_count for group in groups):
            raise create_no_images_error(images, [group.error for group in groups if group.error])
        return
    examples = listing.examples
    # On standard output, readable files keep the plain columns that shell pipelines split.
    has_error_column = not as_json and (bool(out) or is_table_path(images[0]) or has_unreadable_file(examples))
    results, errors = zip(examples, predictor.try_predict_examples(examples, cache=cache), strict=True), []
    with _open_output(out) as write:
        for index, (example, outputs) in enumerate(results):
            if isinstance(outputs, InputError):
                errors.append(error := str(outputs))
                record = prediction_writer.create_error_record(predictor.task, example.path, error, top, probabilities)
                record |= {"heat_map": None} if heat_maps else {}
            else:
                record = predictor.create_prediction(example, outputs).to_record(top, probabilities)
                record |= {"heat_map": str(heatmap_writer.write(heat_maps, example, outputs))} if heat_maps else {}
            if has_error_column:
                record.setdefault("error", None)
            elif not as_json and "error" in record:  # it failed only after the check, and the header is written
                log_info(record.pop("error"))
            write(prediction_writer.format_record(record, with_header=not index, as_json=as_json))
    if len(errors) == len(examples):
        raise create_no_images_error(images, errors)
    if errors:
        log_info(f"{len(errors):,} of {len(examples):,} images are unreadable. The first: {errors[0]}")
    if out:
        log_info(f"Saved {out}")


@contextmanager
def _open_output(path: Path | None) -> Iterator[Callable[[str], object]]:
    """Yield a function that writes text to standard output, or to a file that replaces `path` on success."""
    if path is None:
        yield _echo_text
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with (
        write_atomically(path) as partial_path,
        partial_path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        yield file.write


def _echo_text(text: str) -> None:
    output = escape_control_characters(text) if sys.stdout.isatty() else text.encode(errors="backslashreplace")
    click.echo(output, nl=False)


def echo_row(fields: dict[str, Any], *, with_header: bool) -> None:
    from kerasrecipes.inference.prediction_writer import format_record

    _echo_text(format_record(fields, with_header=with_header, as_json=False))

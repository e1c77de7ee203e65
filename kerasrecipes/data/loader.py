"""Open a recipe's dataset: read the source, relabel, split, and check the pixels."""

from collections.abc import Callable
from dataclasses import replace
from os import PathLike
from pathlib import Path

from kerasrecipes.data import validation
from kerasrecipes.data.blank_images import check_blanks
from kerasrecipes.data.dataset import Dataset, Listing
from kerasrecipes.data.extra_bands import check_extra_bands
from kerasrecipes.data.labels import relabel_and_drop
from kerasrecipes.data.pixel_loader import get_image_format
from kerasrecipes.data.regression_labels import parse_numeric_labels
from kerasrecipes.data.signatures import Signatures
from kerasrecipes.data.sources import arrays, directory, table, tfds
from kerasrecipes.data.sources.archives import resolve_archive_path
from kerasrecipes.data.sources.source_spec import apply_stored_source_spec
from kerasrecipes.data.sources.table_formats import TABLE_SUFFIXES
from kerasrecipes.data.splits import inheritance, subjects
from kerasrecipes.data.splits.splitter import split_listing
from kerasrecipes.errors import InputError
from kerasrecipes.recipe.schema import ResolvedRecipe
from kerasrecipes.recipe.unused_keys import validate_not_explicit

SOURCES: dict[str, Callable[[ResolvedRecipe], Listing]] = {
    "folder": directory.read_directory,
    "table": table.read_table,
    "tfds": tfds.read_tfds,
    "arrays": arrays.read_arrays,
}


def detect_source(path: str | PathLike[str]) -> dict[str, Path] | None:
    """Return the `data` section that reads `path`, or None if it is not a directory, archive or table."""
    path = Path(path)
    if resolve_archive_path(path).is_dir():
        return {"folder": path.resolve()}
    is_table = resolve_archive_path(path).is_file() and path.suffix.lower() in {*TABLE_SUFFIXES} - {".json"}
    return {"table": path.resolve()} if is_table else None


def require_source(path: str | PathLike[str]) -> dict[str, Path]:
    if Path(path).is_file() and Path(path).suffix.lower() == ".json":  # elsewhere, that could be a recipe
        return {"table": Path(path).resolve()}
    if (data := detect_source(path)) is None:
        raise InputError(f"Expected a folder or zip archive of images, or a table, at {path}.")
    return data


def open_dataset(recipe: ResolvedRecipe, *, allow_unreadable: bool = False) -> Dataset:
    """Return the labelled, split images. `allow_unreadable` accepts any number of unreadable or blank files."""
    source_key = f"data.{_get_source_name(recipe)}"
    listing, source_labels = _read_labelled_examples(recipe, allow_unreadable)
    validation.validate_classes(recipe, source_key, listing)
    signatures = Signatures(listing.examples)
    dataset = split_listing(recipe, source_key, listing, source_labels, signatures, allow_ambiguous=allow_unreadable)
    dataset = _resolve_pixel_range(recipe, dataset, signatures)
    if dataset.decoder != 1:  # decoder 1 treats every extra band as transparency
        band_types = signatures.rows["extra_band"][signatures.get_indices(listing.examples)]
        dataset = check_extra_bands(recipe, dataset, listing.examples, band_types)
    if allow_unreadable:
        return dataset
    blank_notes = check_blanks(recipe, source_key, dataset.examples, signatures, get_image_format(recipe, dataset))
    return replace(dataset, notes=(*dataset.notes, *blank_notes))


def _resolve_pixel_range(recipe: ResolvedRecipe, dataset: Dataset, signatures: Signatures) -> Dataset:
    decoder, inherited = inheritance.read_inherited_decoding(recipe)
    if decoder == 1 and not recipe.data.pixel_range:
        return replace(dataset, decoder=decoder)
    if not signatures.rows["deep"].any():
        unused = validate_not_explicit(recipe, [(("data", "pixel_range"), "no image has more than 8 bits a channel")])
        return replace(dataset, pixel_range=inherited, unused_keys=(*dataset.unused_keys, *unused))
    if recipe.data.pixel_range:
        return replace(dataset, pixel_range=recipe.data.pixel_range)
    if not (limits := inherited or signatures.compute_pixel_range(dataset.split("train"))):
        return dataset
    note = (
        f"In images of over 8 bits, {limits[0]:g} becomes black and {limits[1]:g} white. data.pixel_range changes that."
    )
    return replace(dataset, pixel_range=limits, notes=(*dataset.notes, note))


def read_source(recipe: ResolvedRecipe, *, allow_unreadable: bool = False) -> Listing:
    """Return all images after `relabel` and `drop`, in the source's splits. A single class is accepted."""
    listing, source_labels = _read_labelled_examples(recipe, allow_unreadable)
    return subjects.assign_subjects(recipe, listing, source_labels, held_out_count=0)[0]


def _read_labelled_examples(recipe: ResolvedRecipe, allow_unreadable: bool) -> tuple[Listing, dict[str, str]]:
    """Return the listing after `relabel` and `drop`, and each path's label before them."""
    source = _get_source_name(recipe)
    listing = SOURCES[source](apply_stored_source_spec(recipe))
    source_labels = {example.path: example.label for example in listing.examples}
    listing = relabel_and_drop(recipe, listing)
    if recipe.data.kind == "regression":
        listing = parse_numeric_labels(recipe, listing)
    if not (allow_unreadable and listing.examples):
        validation.validate_unreadable_count(recipe, f"data.{source}", listing)
    return listing, source_labels


def _get_source_name(recipe: ResolvedRecipe) -> str:
    return next(name for name in SOURCES if getattr(recipe.data, name) is not None)

"""Detect images that reach the model as one flat colour, and diagnose the cause."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from kerasrecipes.data.dataset import Example
from kerasrecipes.data.pixel_loader import load_pixels
from kerasrecipes.data.regression_labels import TARGET_NAME
from kerasrecipes.data.signatures import Signatures
from kerasrecipes.recipe.schema import ResolvedRecipe
from kerasrecipes.storage.record import ImageFormat

_FLAT_TOLERANCE = 2  # grey levels between the darkest and brightest pixel
_MAX_BLANKED_FRACTION = 1 / 4  # of a class in one split, by a setting
_MIN_CLASS_SIZE = 4  # one image does not represent a class, however small
_MAX_STRATA_CHECKED, _MAX_IMAGES_CHECKED = 12, 8


@dataclass(frozen=True)
class _BlankImage:
    key: str  # the setting that causes it, or "" if the file itself shows nothing
    reason: str
    colour: tuple[int, ...]


def check_blanks(
    recipe: ResolvedRecipe, source: str, examples: Sequence[Example], signatures: Signatures, format: ImageFormat
) -> Iterator[str]:
    """Raises if a setting blanks much of a class, or if two classes are blank alike. Fewer blank images get a note.

    One class of empty files is allowed, as blank pages or covered lenses may be what it represents.
    """
    rows = signatures.get_indices(examples)
    strata = [(TARGET_NAME if recipe.data.kind == "regression" else item.stratum, item.split) for item in examples]
    candidates = defaultdict(list)
    for index in np.flatnonzero(_find_blank_candidates(signatures.rows, format)[rows]).tolist():
        candidates[strata[index]].append(index)
    sizes = Counter(strata)
    fractions = {key: len(indices) / max(sizes[key], _MIN_CLASS_SIZE) for key, indices in candidates.items()}
    blank_classes: dict[str, _BlankImage] = {}
    note, is_range_explicit = None, recipe.data.pixel_range is not None
    ranked = sorted(fractions, key=lambda stratum: (-fractions[stratum], stratum[1] != "train", stratum))
    for label, split in ranked[:_MAX_STRATA_CHECKED]:
        sample = candidates[label, split][:_MAX_IMAGES_CHECKED]
        blanks = [
            blank
            for index in sample
            if (blank := _diagnose_blank(examples[index], signatures.rows[rows[index]], format, is_range_explicit))
        ]
        weight = fractions[label, split] / len(sample)  # the fraction of the stratum that each one represents
        if weight * len(blanked := [blank for blank in blanks if blank.key]) > _MAX_BLANKED_FRACTION:
            raise recipe.error(blanked[0].key, f'many images of "{label}" reach the model blank. {blanked[0].reason}')
        if weight * len(blanks) > 1 / 2:
            for other, blank in blank_classes.items():
                if other != label and np.allclose(blank.colour, blanks[0].colour, rtol=0, atol=_FLAT_TOLERANCE):
                    problem = f'most images of "{other}" and "{label}" reach the model blank, in the same colour.'
                    raise recipe.error(source, f"{problem} {blank.reason}")
            blank_classes[label] = blanks[0]
        if blanks and not note:
            note = f"Some images reach the model blank. {blanks[0].reason}"
    if note:
        yield note


def _find_blank_candidates(rows: np.ndarray, format: ImageFormat) -> np.ndarray:
    views = (rows["grey"], rows["centre"][:, 2:-2, 2:-2]) if format.resize == "crop" else (rows["grey"],)
    is_candidate = np.any([np.ptp(view, axis=(1, 2)) <= _FLAT_TOLERANCE for view in views], axis=0)
    if format.pixel_range:
        black, white = format.pixel_range
        spans = np.ptp(rows["extent"].clip(black, white), axis=1)
        is_candidate |= rows["deep"] & (spans * 255 <= _FLAT_TOLERANCE * (white - black))
    return is_candidate & (rows["encoding"] != 0)


def _diagnose_blank(
    example: Example, signature: np.void, format: ImageFormat, is_range_explicit: bool
) -> _BlankImage | None:
    """Return the cause if `example` is blank. A flat image within an explicit `pixel_range` is not attributed to it."""
    uncropped_format = format.model_copy(update={"resize": "stretch"})
    (pixels,) = load_pixels([example], format if format.resize == "crop" else uncropped_format)  # padding would hide it
    if not _is_flat(pixels):
        return None
    colour = tuple(pixels[0, 0].tolist())
    if format.resize == "crop" and not _is_flat(load_pixels([example], uncropped_format)[0]):
        reason = f"Cropping cuts away all that {example.path} shows. data.resize=stretch keeps the whole image."
        return _BlankImage("data.resize", reason, colour)
    low, high = signature["extent"].tolist()
    if low < high and format.pixel_range:
        black, white = format.pixel_range
        reason = (
            f"The values of {example.path} run from {low:g} to {high:g}, while {black:g} becomes black and {white:g} "
            "white. Set data.pixel_range to the values that matter, or store all images on one scale."
        )
        is_in_range = is_range_explicit and black <= low and high <= white
        return _BlankImage("" if is_in_range else "data.pixel_range", reason, colour)
    return _BlankImage("", f"All of {example.path} is the colour {colour}, within {_FLAT_TOLERANCE} levels.", colour)


def _is_flat(pixels: np.ndarray) -> bool:
    return bool(np.ptp(pixels, axis=(0, 1)).max() <= _FLAT_TOLERANCE)

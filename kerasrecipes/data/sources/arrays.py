"""Images held in a NumPy .npz file: `images`, `labels` and optionally `splits`."""

import re
import zipfile
import zlib
from functools import partial

import numpy as np

from kerasrecipes.data.dataset import Example, Listing
from kerasrecipes.data.from_arrays import hash_pixels, validate_images, validate_labels
from kerasrecipes.data.names import SPLIT_SPELLINGS, format_sample
from kerasrecipes.errors import InputError
from kerasrecipes.recipe.schema import ResolvedRecipe


def read_arrays(recipe: ResolvedRecipe) -> Listing:
    path = recipe.data.arrays
    assert path is not None
    if not zipfile.is_zipfile(path):
        problem = "is not one" if path.exists() else "does not exist"
        raise recipe.error("data.arrays", f"expected an .npz file, but {path} {problem}.")
    try:
        with np.load(path, allow_pickle=False) as file:
            if not {"images", "labels"} <= set(file):
                raise recipe.error(
                    "data.arrays", f'expected the arrays "images" and "labels", found {format_sample(file)}.'
                )
            arrays = {name: np.asarray(file[name]) for name in ("images", "labels", "splits") if name in file}
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise recipe.error("data.arrays", f"{path} cannot be read: {error}.") from None

    try:
        images = validate_images(arrays["images"])
        labels = validate_labels("labels", arrays["labels"], len(images))
        splits = validate_labels("splits", arrays.get("splits", ["train"] * len(images)), len(images))
    except InputError as error:
        raise recipe.error("data.arrays", str(error)) from None
    fractions = [label for label in labels if re.fullmatch(r"-?\d+\.\d*[1-9]", label)]
    if recipe.data.task is None and len(fractions) > len(labels) / 2:
        raise recipe.error(
            "data.arrays", f"found labels such as {fractions[0]}. Set data.task to regression or to classification."
        )
    if unknown := {split for split in splits if split.lower() not in SPLIT_SPELLINGS}:
        raise recipe.error(
            "data.arrays", f"expected the splits train, validation or test, found {format_sample(unknown)}."
        )

    examples = []
    for index, (label, split) in enumerate(zip(labels, splits, strict=True)):
        digest = hash_pixels(images[index])
        pixels = partial(images.__getitem__, index)
        examples.append(Example(f"{path.stem}/{index}", label, SPLIT_SPELLINGS[split.lower()], digest, pixels))
    return Listing(examples)

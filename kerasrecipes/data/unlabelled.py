"""Add the images that a teacher labels, excluding held-out images and their copies."""

from collections.abc import Sequence
from dataclasses import replace

from kerasrecipes.data.dataset import Dataset, Example
from kerasrecipes.data.file_scanner import find_images
from kerasrecipes.data.names import format_sample
from kerasrecipes.data.splits.components import find_components
from kerasrecipes.data.splits.file_stems import find_stems
from kerasrecipes.data.splits.near_duplicates import find_copies
from kerasrecipes.data.splits.stored_signatures import inherit_splits
from kerasrecipes.errors import InputError
from kerasrecipes.recipe.schema import Data, ResolvedRecipe
from kerasrecipes.storage.record import read_result


def validate_teacher(recipe: ResolvedRecipe, classes: Sequence[str]) -> None:
    assert recipe.model.teacher
    result = read_result(recipe.model.teacher)
    kind, teacher_classes = Data.model_construct(**result.recipe["data"]).kind, set(result.classes)
    if kind != recipe.data.kind:
        raise recipe.error("model.teacher", f"that run is for {kind}, and this recipe for {recipe.data.kind}.")
    for names, owner in ((set(classes) - teacher_classes, "that run"), (teacher_classes - set(classes), "this data")):
        if names:
            problem = f"expected the same classes in both, and {owner} lacks {format_sample(names)}."
            raise recipe.error("model.teacher", problem)


def add_unlabelled_examples(recipe: ResolvedRecipe, dataset: Dataset, labelled: Sequence[Example]) -> Dataset:
    """`labelled` holds all images of the source in their splits, including those that `data.limit` omits."""
    assert recipe.data.unlabelled
    try:
        scanned, skipped = find_images([recipe.data.unlabelled])
    except InputError as error:
        raise recipe.error("data.unlabelled", str(error)) from None
    training_digests = {item.digest for item in dataset.split("train")}
    new = {item.digest: replace(item, split="train") for item in scanned if item.digest not in training_digests}
    held_out = {item.digest for item in labelled if item.split != "train"}
    assert dataset.inherited_records is not None
    inherited, _ = inherit_splits(list(new.values()), dataset.inherited_records, dataset.inherited_splits)
    held_out |= {digest for digest, split in inherited.items() if split != "train"}
    roots = _find_copy_roots(labelled, list(new.values()))
    excluded_roots = {roots.get(digest, digest) for digest in held_out}
    included = tuple(new[digest] for digest in sorted(new) if roots.get(digest, digest) not in excluded_roots)
    if not included:
        message = "has no effect: each of its images is already in the data, or is a copy of a held-out one."
        raise recipe.error("data.unlabelled", message)
    notes = []
    if excluded := [item for digest, item in new.items() if roots.get(digest, digest) in excluded_roots]:
        notes.append(
            f"Left out {len(excluded):,} unlabelled images that are validation or test images, or copies of them, "
            f"such as {excluded[0].path}."
        )
    return replace(dataset, unlabelled=included, skipped=(*dataset.skipped, *skipped), notes=(*dataset.notes, *notes))


def _find_copy_roots(labelled: Sequence[Example], new: Sequence[Example]) -> dict[str, str]:
    """Map each digest that has a copy to the smallest digest of the same original."""
    labelled_digests = {item.digest for item in labelled}
    examples = [*labelled, *(item for item in new if item.digest not in labelled_digests)]
    # Names are compared within a class, and the new images have none.
    stem_groups = find_stems([replace(item, label="", tags=None) for item in examples])
    return find_components([item.digest for item in group] for group in (*find_copies(examples), *stem_groups))

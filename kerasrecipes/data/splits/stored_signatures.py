"""The image signatures that a run stores, which identify copies of its images after the originals are gone."""

import os
import zipfile
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from kerasrecipes.data import memoize
from kerasrecipes.data.dataset import SPLITS, Dataset, Example
from kerasrecipes.data.signatures import Signatures
from kerasrecipes.data.splits.inheritance import SPLITS_FILE, read_stored_splits
from kerasrecipes.data.splits.near_duplicates import RECORD_DTYPE, build_records, cluster_records
from kerasrecipes.errors import InputError
from kerasrecipes.recipe.schema import Data, SplitName
from kerasrecipes.storage.record import read_result
from kerasrecipes.system.atomic_io import write_atomically
from kerasrecipes.system.csv_io import read_csv

SIGNATURES_FILE = "signatures.npz"


def write_signatures(run_directory: Path, dataset: Dataset) -> None:
    """Store the records of the images in `dataset` and of those in the runs that it inherits from."""
    records = [build_records([*dataset.examples, *dataset.unlabelled])]
    if dataset.inherited_records is not None:
        records.append(dataset.inherited_records)
    with write_atomically(run_directory / SIGNATURES_FILE) as partial_path:
        np.savez_compressed(partial_path, allow_pickle=False, records=_merge_records(records))


def read_signatures(run_directories: Iterable[Path]) -> np.ndarray:
    """Return a `RECORD_DTYPE` for each image of the runs and their ancestors; `encoding` 0 means no signature."""
    return _merge_records(map(_read_records, run_directories))


def inherit_splits(
    examples: Sequence[Example],
    records: np.ndarray,
    splits: Mapping[str, SplitName],
    signatures: Signatures | None = None,
) -> tuple[dict[str, SplitName], list[str]]:
    """Return `splits` extended to the new `examples` that are near-duplicates of `records`, and notes for the user.

    A near-duplicate of images in several splits gets the first of those in the order train, validation, test.
    """
    new_digests = {example.digest for example in examples} - splits.keys()
    if not (new_digests and len(records)):
        return dict(splits), []
    current = build_records(examples, signatures)
    # The stored labels alone decide what is a shared layout, as the new data may rename classes or be a small sample.
    current["label"] = current["class"] = 0
    merged = _merge_records([records, current])
    digests, roots = merged["digest"].astype(str).tolist(), cluster_records(merged)[0].tolist()
    split_by_root: dict[int, SplitName] = {}
    for digest, root in zip(digests, roots, strict=True):
        if digest in splits:
            split_by_root[root] = min(splits[digest], split_by_root.get(root, "test"), key=SPLITS.index)
    matches = {
        digest: split_by_root[root]
        for digest, root in zip(digests, roots, strict=True)
        if digest in new_digests and root in split_by_root
    }
    notes = []
    if matches:
        path = min(example.path for example in examples if example.digest in matches)
        notes.append(f"Found {len(matches):,} copies of images that an earlier run used, such as {path}.")
    unsigned = merged["digest"][merged["encoding"] == 0].astype(str)
    if unsigned_count := sum(splits.get(digest) == "train" for digest in unsigned):
        notes.append(
            f"Copies of {unsigned_count:,} images that an earlier run trained on cannot be recognised, and would "
            f"inflate the results: {SIGNATURES_FILE} lacks them, and the files in {SPLITS_FILE} are missing or changed."
        )
    return {**splits, **matches}, notes


def _read_records(run_directory: Path) -> np.ndarray:
    path = run_directory / SIGNATURES_FILE
    if not path.exists():
        return _recompute_records(run_directory)
    try:
        with zipfile.ZipFile(path) as archive, archive.open("records.npy") as member:
            records = np.lib.format.read_array(member, allow_pickle=False)
        if records.dtype != RECORD_DTYPE or records.ndim != 1:
            raise ValueError(f"expected a vector of signature records, got {records.dtype} with shape {records.shape}")
    except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"Cannot read {path}: {error}. Restore it, or delete it to use the image files in {SPLITS_FILE} instead."
        ) from None
    return records


def _recompute_records(run_directory: Path) -> np.ndarray:
    """Build the records of a run without `SIGNATURES_FILE` from those of its image files whose hash is unchanged."""
    rows = read_csv(run_directory / SPLITS_FILE)
    paths = [row["path"] for row in rows if os.path.isabs(row["path"]) and os.path.isfile(row["path"])]  # noqa: PTH113, PTH117
    actual = memoize.hash_files(paths, "Checking the earlier run's images")
    tags = None if Data.model_construct(**read_result(run_directory).recipe["data"]).kind == "one label" else ()
    examples = [
        Example(row["path"], row["label"], "train", row["hash"], Path(row["path"]).read_bytes, tags=tags)
        for row in rows
        if actual.get(row["path"]) == row["hash"]
    ]
    digests = [key for key in read_stored_splits(run_directory) if not key.startswith("group ")]
    placeholders = np.zeros(len(digests), RECORD_DTYPE)
    placeholders["digest"] = digests
    return np.concatenate([build_records(examples), placeholders])


def _merge_records(parts: Iterable[np.ndarray]) -> np.ndarray:
    """Return one record for each digest, sorted by digest: the first that has a signature, if any has."""
    records = np.concatenate([np.empty(0, RECORD_DTYPE), *parts])
    order = np.argsort(records["encoding"] == 0, kind="stable")
    return records[order[np.unique(records["digest"][order], return_index=True)[1]]]

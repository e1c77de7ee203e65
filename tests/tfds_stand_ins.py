"""Tiny prepared stand-ins for the TFDS sets that the recipes name, written without a download."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds

SPLITS = {
    "cats_vs_dogs": ("train",),
    "cifar10": ("train", "test"),
    "fashion_mnist": ("train", "test"),
    "oxford_flowers102": ("train", "test", "validation"),
    "oxford_iiit_pet": ("train", "test"),
    "tf_flowers": ("train",),
}
CLASS_COUNT = 4
IMAGES_PER_CLASS = 12

# These builders learn their label names from the download.
DOWNLOADED_LABEL_NAMES = {
    "cifar10": ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"],
}


def write_stand_in(name: str, data_dir: Path) -> None:
    """Write seeded random images that `tfds.builder(name, data_dir=data_dir)` reads as the prepared set.

    Every label name is declared, but only the first four classes have images.
    """
    builder = tfds.builder_cls(name)(data_dir=data_dir)
    features = builder.info.features
    if name in DOWNLOADED_LABEL_NAMES:
        features["label"].names = DOWNLOADED_LABEL_NAMES[name]
    splits = {split: _examples(features, split) for split in SPLITS[name]}
    # The real builder does the writing, so its supervised keys and citation are kept too.
    builder._split_generators = lambda dl_manager: splits
    builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))


def _examples(features: tfds.features.FeaturesDict, split: str) -> Iterator[tuple[str, dict[str, Any]]]:
    random = np.random.default_rng(list(split.encode()))
    for label, class_name in enumerate(features["label"].names[:CLASS_COUNT]):
        for number in range(IMAGES_PER_CLASS):
            # Sizes vary wherever the real set's do.
            shape = [size or int(random.integers(32, 49)) for size in features["image"].shape]
            key = f"{split}_{label}_{number}"
            values = {
                # Brightness follows the class, so that a model has something to learn.
                "image": random.integers(40 * label, 40 * label + 136, shape, dtype=np.uint8),
                "label": label,
                "id": key,
                "file_name": f"{key}.jpg",
                "image/filename": f"{key}.jpg",
                "species": "Cat" if class_name[0].isupper() else "Dog",  # Oxford-IIIT Pet capitalises cat breeds
                "segmentation_mask": np.ones((*shape[:2], 1), np.uint8),
                "head_bbox": tfds.features.BBox(0.0, 0.0, 0.0, 0.0),
            }
            yield key, {feature: values[feature] for feature in features}

"""Measure the fraction of an uncached epoch that augmentation takes, with all six of its settings on.

usage: python benchmarks/augmentation_cost.py LABELS.csv
"""

import statistics
import sys
import tempfile
from pathlib import Path

import kerasrecipes
from kerasrecipes.system.csv_io import read_csv

AUGMENT = {"flip": "horizontal", "rotation": 20, "zoom": 0.15, "shift": 0.1, "brightness": 0.1, "contrast": 0.1}
SMALL_CNN = kerasrecipes.load_recipe("cifar10_cnn").model.model_dump(mode="json", include={"layers"})
# Models with cheap epochs, where augmentation costs most: the model, the image size and the training image count.
CASES = {
    "resnet18, frozen, 224 px": ({"backbone": "resnet18"}, 224, 96),
    "mobilenet_v2, frozen, 224 px": ({"backbone": "mobilenet_v2"}, 224, 128),
    "cifar10_cnn, 32 px": (SMALL_CNN, 32, 2400),
}
EPOCH_COUNT = 2  # in each phase; the first includes tracing and is not counted


def main(table: Path) -> None:
    for name, (model, image_size, train_count) in CASES.items():
        recipe = {
            "data": {
                "table": table,
                "image_size": image_size,
                "limit": {"train": train_count, "validation": 1, "test": 1},
            },
            "augment": AUGMENT,
            "model": model,
            "training": {"cache": False, "epochs": EPOCH_COUNT},
            "phases": {
                f"{kind}{repeat}": {"augment": kind == "with"} for repeat in range(3) for kind in ("with", "without")
            },
        }
        with tempfile.TemporaryDirectory() as output_directory:
            rows = [
                row
                for row in read_csv(kerasrecipes.run(recipe, out=output_directory).folder / "history.csv")
                if row["epoch"] != "1"
            ]
        augmented_seconds, plain_seconds = (
            statistics.median(float(row["seconds"]) for row in rows if row["phase"][:-1] == kind)
            for kind in ("with", "without")
        )
        fraction = 1 - plain_seconds / augmented_seconds
        print(f"{name}: {plain_seconds:.2f} s an epoch, {augmented_seconds:.2f} s augmented, {fraction:.1%} of it")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())

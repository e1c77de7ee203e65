"""Measure the time and memory of `audit` with a warm cache, on synthetic images with 1% swapped labels and 1% copies.

usage: python benchmarks/audit_scale.py DIRECTORY IMAGE_COUNT CLASS_COUNT

The first call writes the images and fills the cache, so run it twice. The backbone is a random projection of 12 x 12
pixels to 384 features, as many as the default's.
"""

import resource
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image

import kerasrecipes

IMAGE_SIZE, FAULT_INTERVAL = 12, 100


def write_images(directory: Path, image_count: int, class_count: int) -> None:
    generator = np.random.default_rng(0)
    centres = generator.normal(128, 25, (class_count, IMAGE_SIZE, IMAGE_SIZE, 3))
    for label in range(class_count):
        (directory / str(label)).mkdir(parents=True)
    for index in range(image_count):
        label, kind = generator.integers(class_count), {1: "swap", 2: "original"}.get(index % FAULT_INTERVAL, "plain")
        image = Image.fromarray(generator.normal(centres[label], 35).clip(0, 255).astype(np.uint8))
        image.save(directory / str((label + (kind == "swap")) % class_count) / f"{kind}{index}.png")
        if kind == "original":
            image.resize((4 * IMAGE_SIZE, 4 * IMAGE_SIZE), Image.Resampling.LANCZOS).save(
                directory / str(label) / f"c{index}.png"
            )


def build_projection(shape):
    import keras

    dense = keras.layers.Dense(384, kernel_initializer=keras.initializers.Orthogonal(seed=0))
    return keras.Sequential([keras.Input(shape), keras.layers.Flatten(), dense])


def main(directory: Path, image_count: int, class_count: int) -> None:
    if not directory.exists():
        write_images(directory / "images", image_count, class_count)
    kerasrecipes.register_backbone("projection", build_projection, image_size=IMAGE_SIZE)
    start_time, cpu_seconds = time.perf_counter(), time.process_time()
    audit = kerasrecipes.audit(
        directory / "images", {"model.backbone": "projection"}, out=directory / f"audit{time.time()}"
    )
    seconds, cpu_seconds = time.perf_counter() - start_time, time.process_time() - cpu_seconds
    for kind, prefix in (("wrong_label", "swap"), ("near_duplicate", "original")):
        names = [Path(finding.path).name for finding in audit.findings if finding.kind == kind]
        detected_count = sum(name.startswith(prefix) for name in names)
        print(f"{kind}: {detected_count} of {image_count // FAULT_INTERVAL}, among {len(names)}")
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    print(f"{seconds:.0f} s, {cpu_seconds:.0f} s of CPU time, {megabytes} MB")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), *map(int, sys.argv[2:]))

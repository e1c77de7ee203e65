"""Missed copies and false joins of the near-duplicate detector, and its CPU time.

usage: python benchmarks/near_duplicates.py copies TABLE.csv...   add 300 copies to each table's images
       python benchmarks/near_duplicates.py scenes TABLE.csv      generate frames and flips from a table's photos
       python benchmarks/near_duplicates.py scan TABLE.csv...     scan the images as they are

In place of a table, `copies` and `scan` take a directory with Fashion-MNIST's idx.gz files.
"""

import gzip
import hashlib
import io
import os
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import scipy.sparse.csgraph
import scipy.spatial  # noqa: F401 (imported before any timing)
from PIL import Image, ImageEnhance, ImageOps

from kerasrecipes.data.dataset import Example
from kerasrecipes.data.signatures import Signatures
from kerasrecipes.data.splits.near_duplicates import find_copies
from kerasrecipes.system.csv_io import read_csv

COPY_COUNT = 300
# The kind of variation, the scene count and the frame count per scene.
SCENE_CASES = [
    *((kind, 24, 120) for kind in ("still", "pan", "shake", "object")),
    ("flips", 6, 8),
    ("flips", 6, 24),
    ("still", 4, 1000),
    ("still", 4, 4000),
]


def create_example(content: bytes | np.ndarray, label: str, origin: str | None = None) -> Example:
    """`Example.path` identifies the original image or scene."""
    digest = hashlib.sha256(content).hexdigest()
    return Example(origin or digest, label, "train", digest, lambda: content)


def read_examples(source: Path) -> list[Example]:
    if source.is_file():
        examples = [
            create_example((source.parent / row["path"]).read_bytes(), row["label"]) for row in read_csv(source)
        ]
    else:
        images, labels = (
            np.frombuffer(b"".join(gzip.decompress(path.read_bytes())[offset:] for path in paths), np.uint8)
            for kind, offset in (("images", 16), ("labels", 8))
            for paths in [sorted(source.glob(f"*-{kind}-*.gz"))]
        )
        examples = list(map(create_example, images.reshape(-1, 28, 28), map(str, labels)))
    return list({example.digest: example for example in examples}.values())


def open_image(example: Example) -> Image.Image:
    content = example.read()
    return (Image.open(io.BytesIO(content)) if isinstance(content, bytes) else Image.fromarray(content)).convert("RGB")


def encode_jpeg(image: Image.Image, quality: int = 75) -> bytes:
    image.save(buffer := io.BytesIO(), "JPEG", quality=quality)
    return buffer.getvalue()


def generate_copies(examples: list[Example]) -> Iterator[Example]:
    """Yield resized and re-encoded copies, of which a third are also mirrored and a third darkened."""
    generator = np.random.default_rng(0)
    for count, index in enumerate(generator.choice(len(examples), COPY_COUNT, replace=False)):
        image = open_image(examples[index])
        image = ImageOps.scale(image, generator.uniform(0.4, 0.9) if image.width > 64 else generator.uniform(1.5, 3))
        image = (image, ImageOps.mirror(image), ImageEnhance.Brightness(image).enhance(0.8))[count % 3]
        content = encode_jpeg(image, int(generator.integers(60, 95)))
        yield create_example(content, examples[index].label, examples[index].path)


def generate_scenes(photos: list[Example], kind: str, scene_count: int, frame_count: int) -> Iterator[Example]:
    generator = np.random.default_rng(0)
    for scene, index in enumerate(generator.choice(len(photos), scene_count, replace=False)):
        photo = open_image(photos[index]).resize((96, 96))
        for frame in range(frame_count):
            if kind == "flips":
                image = (ImageOps.mirror(photo) if frame & 4 else photo).rotate(90 * frame)
                image = image.resize((96 - 16 * (frame // 8),) * 2)
            else:
                left, top = 16 + generator.integers(-2, 3, 2) * (kind == "shake")
                left = 32 * frame / frame_count if kind == "pan" else left
                pixels = np.array(photo.resize((64, 64), box=(left, top, left + 64, top + 64)))
                if kind == "object":
                    row, column = generator.integers(58, size=2)
                    pixels[row : row + 6, column : column + 6] = 255
                image = Image.fromarray((pixels + generator.normal(0, 3, pixels.shape)).clip(0, 255).astype(np.uint8))
            yield create_example(encode_jpeg(image), "ab"[scene % 2], f"scene {scene}")


def report_errors(name: str, examples: list[Example]) -> None:
    """Print the copies outside the largest group of their original, and the originals grouped with another."""
    start_time = time.process_time()
    signatures = Signatures(examples)
    signature_end_time = time.process_time()
    groups = find_copies(examples, signatures)
    search_end_time = time.process_time()
    sizes = Counter(example.path for example in examples)
    largest_parts = Counter(sizes.keys())
    joined: set[str] = set()
    for group in groups:
        counts = Counter(example.path for example in group)
        for origin, count in counts.items():
            largest_parts[origin] = max(largest_parts[origin], count)
        joined.update(counts if len(counts) > 1 else ())
    print(
        f"{name}: {len(examples):,} images; missed {len(examples) - largest_parts.total():,} of "
        f"{len(examples) - len(sizes):,} copies; joined {len(joined):,} of {len(sizes):,} originals; largest group "
        f"{max(map(len, groups), default=1):,}; "
        f"CPU {signature_end_time - start_time:.2f} s signatures, {search_end_time - signature_end_time:.2f} s search",
        flush=True,
    )


def main(mode: str, sources: list[Path]) -> None:
    for source in sources:
        examples = read_examples(source)
        if mode != "scenes":
            report_errors(source.stem, examples + (list(generate_copies(examples)) if mode == "copies" else []))
            continue
        for case in SCENE_CASES:
            report_errors("{}, {} x {}".format(*case), list(generate_scenes(examples, *case)))


if __name__ == "__main__":
    if len(sys.argv) < 3 or sys.argv[1] not in ("copies", "scenes", "scan"):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as os.environ["KERASRECIPES_CACHE"]:
        main(sys.argv[1], [Path(argument) for argument in sys.argv[2:]])

"""Make the quickstart recipe's sample from the official Fashion-MNIST training files.

python benchmarks/make_quickstart_sample.py DIRECTORY_OF_IDX_GZ_FILES recipes/quickstart.npz
"""

import argparse
import gzip
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

# In the order of the label file's numbers.
CLASS_NAMES = ("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot")
IMAGES_PER_CLASS = 230  # about 1 MB in all, small enough to ship in the wheel


def read_idx(path: Path) -> NDArray[np.uint8]:
    """Read a gzipped IDX file of unsigned bytes, in the shape that its header gives."""
    content = gzip.decompress(path.read_bytes())
    rank = content[3]
    shape = np.frombuffer(content, ">u4", count=rank, offset=4)
    return np.frombuffer(content, np.uint8, offset=4 + 4 * rank).reshape(shape)


def write_sample(directory: Path, output: Path) -> None:
    """Save the first images of each class, in their original order, with class names as labels."""
    images = read_idx(directory / "train-images-idx3-ubyte.gz")
    labels = read_idx(directory / "train-labels-idx1-ubyte.gz")
    rows_by_class = [np.flatnonzero(labels == label)[:IMAGES_PER_CLASS] for label in range(len(CLASS_NAMES))]
    rows = np.sort(np.concatenate(rows_by_class))
    np.savez_compressed(output, images=images[rows], labels=np.array(CLASS_NAMES)[labels[rows]])


def main() -> None:
    parser = argparse.ArgumentParser(description="Make the quickstart recipe's sample of Fashion-MNIST.")
    parser.add_argument("directory", type=Path, help="the directory with Fashion-MNIST's idx.gz files")
    parser.add_argument("output", type=Path, help="the .npz file to write")
    arguments = parser.parse_args()
    write_sample(arguments.directory, arguments.output)


if __name__ == "__main__":
    main()

"""Count the injected faults that `audit` detects: 3% of the labels swapped at random, and 20 resized copies.

usage: python benchmarks/audit_recall.py LABELS.csv OUTPUT_DIRECTORY [SEED]
"""

import random
import sys
from pathlib import Path

from PIL import Image

import kerasrecipes
from kerasrecipes.system.csv_io import read_csv, write_csv

SWAP_FRACTION, COPY_COUNT = 0.03, 20


def main(table: Path, output_directory: Path, seed: int) -> None:
    generator = random.Random(seed)
    rows = {str(table.parent / row["path"]): row for row in read_csv(table)}
    classes = sorted({row["label"] for row in rows.values()})
    swapped_paths = generator.sample(list(rows), round(SWAP_FRACTION * len(rows)))
    for path in swapped_paths:
        rows[path]["label"] = generator.choice([name for name in classes if name != rows[path]["label"]])
    output_directory.mkdir(parents=True)
    copy_paths = []
    for index, path in enumerate(generator.sample(list(rows), COPY_COUNT)):
        image, scale = Image.open(path), generator.uniform(0.3, 1.5)
        copy_paths.append(str(output_directory / f"copy{index}.jpg"))
        image.resize((round(image.width * scale), round(image.height * scale))).save(copy_paths[-1], quality=75)
        rows[copy_paths[-1]] = rows[path]
    write_csv(
        output_directory / "labels.csv",
        ("path", "label", "split"),
        ((path, row["label"], row["split"]) for path, row in rows.items()),
    )

    audit = kerasrecipes.audit(output_directory / "labels.csv", out=output_directory / "audit")
    suspects, duplicates = (
        {finding.path for finding in audit.findings if finding.kind == kind}
        for kind in ("wrong_label", "near_duplicate")
    )
    print(audit)
    print(f"Swaps: {len(suspects & set(swapped_paths))} of {len(swapped_paths)} among {len(suspects)} suspects")
    print(f"Copies: {len(duplicates & set(copy_paths))} of {COPY_COUNT} among {len(duplicates)} near duplicates")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve(), int(sys.argv[3]) if sys.argv[3:] else 0)

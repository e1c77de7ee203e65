"""Growing data and several labels, on the photos of tf_flowers.

usage: python benchmarks/real_projects.py growing DIRECTORY OUT [KEY=VALUE...]
       python benchmarks/real_projects.py pairs DIRECTORY OUT [KEY=VALUE...]

`growing` trains without the last class and a sixth of the other photos, continues with everything, and compares that
with a new run on the same splits. `pairs` puts two photos side by side, with the labels of both. No photo is in
more than one pair.
"""

import random
import sys
from pathlib import Path

from PIL import Image, ImageOps

import kerasrecipes
from kerasrecipes.system.csv_io import write_csv

PAIR_COUNT = 1000


def run_growing_data(photos, output_directory, overrides):
    last_class = max(photo.parent.name for photo in photos)
    initial_photos = [photo for index, photo in enumerate(photos) if index % 6 and photo.parent.name != last_class]
    for name, subset in (("earlier", initial_photos), ("all", photos)):
        write_csv(
            output_directory / f"{name}.csv", ("path", "label"), ((str(photo), photo.parent.name) for photo in subset)
        )
    first_run = kerasrecipes.run(
        {"data": {"table": output_directory / "earlier.csv"}}, overrides, out=output_directory / "first"
    )
    recipe = {"data": {"table": output_directory / "all.csv"}, "model": {"weights": first_run.folder}}
    continued_run = kerasrecipes.run(recipe, out=output_directory / "continued")
    new_run = kerasrecipes.run(
        {"data": {"table": continued_run.folder / "splits.csv"}}, overrides, out=output_directory / "afresh"
    )
    print(f"{len(photos) - len(initial_photos):,} photos added to {len(initial_photos):,}")
    for run in (first_run, continued_run, new_run):
        result = run.result
        cost = f"{result.features_computed:,} features, {result.seconds:.0f} s"
        print(f"{run.folder.name}: {cost}, test {result.test.accuracy:.1%}")


def run_photo_pairs(photos, output_directory, overrides):
    rows, sample = [], iter(random.Random(0).sample(photos, 2 * PAIR_COUNT))
    for index, pair in enumerate(zip(sample, sample, strict=True)):
        image = Image.new("RGB", (448, 224))
        for position, photo in enumerate(pair):
            image.paste(ImageOps.fit(Image.open(photo).convert("RGB"), (224, 224)), (224 * position, 0))
        image.save(output_directory / f"{index}.jpg", quality=92)
        rows.append((f"{index}.jpg", ";".join(photo.parent.name for photo in pair)))
    write_csv(output_directory / "pairs.csv", ("path", "label"), rows)
    data = {"table": output_directory / "pairs.csv", "label_separator": ";", "image_size": [112, 224]}
    print(kerasrecipes.run({"data": data}, overrides, out=output_directory / "run"))


if __name__ == "__main__":
    mode, directory, output_directory, *overrides = sys.argv[1:]
    Path(output_directory).mkdir(parents=True, exist_ok=True)
    {"growing": run_growing_data, "pairs": run_photo_pairs}[mode](
        sorted(Path(directory).resolve().glob("*/*.jpg")), Path(output_directory), overrides
    )

"""Check that `evaluate` reports drift for changed and foreign images, and rarely for fresh ones.

usage: python benchmarks/drift_detection.py TABLE FOREIGN_DIRECTORY OUT [KEY=VALUE...]

TABLE has the columns path and label, and optionally patient_id. Half of its patients or images make a run. Each
sample is drawn from the other half, which the run has not seen. The exit status is 1 if a check fails.
"""

import random
import sys
from collections import defaultdict
from pathlib import Path

from PIL import Image, ImageEnhance, ImageFilter

import kerasrecipes
from kerasrecipes.system.csv_io import read_csv, write_csv

SAMPLE_SIZE, FRESH_SAMPLE_COUNT, MAX_FALSE_ALARMS = 100, 20, 1
BLUR_RADIUS, BRIGHTNESS = 0.01, 0.5  # the radius is a fraction of the shorter side
TRANSFORMS = {
    "blurred": lambda image: image.filter(ImageFilter.GaussianBlur(BLUR_RADIUS * min(image.size))),
    "darkened": lambda image: ImageEnhance.Brightness(image).enhance(BRIGHTNESS),
}


def write_table(path, rows, columns):
    columns = [name for name in columns if name in rows[0]]
    write_csv(path, columns, ([row[name] for name in columns] for row in rows))
    return path


def sample_rows(groups, seed):
    group_size = sum(map(len, groups)) / len(groups)
    return [row for group in random.Random(seed).sample(groups, round(SAMPLE_SIZE / group_size)) for row in group]


def transform_rows(rows, transform, directory):
    directory.mkdir(exist_ok=True)
    for index, row in enumerate(rows):
        with Image.open(row["path"]) as image:
            image.thumbnail((512, 512))
            transform(image.convert("RGB")).save(path := directory / f"{index}.png", compress_level=1)
        yield row | {"path": str(path)}


def detect_drift(run, name, rows, output_directory):
    report = kerasrecipes.evaluate(run, write_table(output_directory / "sample.csv", rows, ("path", "patient_id")))
    tests = ", ".join(f"{key} {test.distance:.3f} (p {test.p_value:.4f})" for key, test in report.tests.items())
    print(f"{name}: {report.sentence} {tests}; {report.unfamiliar_fraction:.0%} unfamiliar", flush=True)
    return report.is_drifted


def run_benchmark(table, foreign_directory, output_directory, overrides):
    rows_by_group = defaultdict(list)
    for row in read_csv(table):
        rows_by_group[row.get("patient_id", row["path"])].append(row | {"path": str(table.parent / row["path"])})
    groups = random.Random(0).sample(list(rows_by_group.values()), len(rows_by_group))
    training_rows, fresh_groups = [row for group in groups[::2] for row in group], groups[1::2]
    training_table = write_table(output_directory / "train.csv", training_rows, ("path", "label", "patient_id"))
    run = kerasrecipes.run({"data": {"table": training_table}}, overrides, out=output_directory / "run")

    rows = sample_rows(fresh_groups, 0)
    samples = {name: list(transform_rows(rows, apply, output_directory / name)) for name, apply in TRANSFORMS.items()}
    foreign_paths = random.Random(0).sample(sorted(foreign_directory.rglob("*.jpg")), SAMPLE_SIZE)
    samples["foreign"] = [{"path": str(path)} for path in foreign_paths]
    detections = [detect_drift(run, name, sample, output_directory) for name, sample in samples.items()]
    # The transformed images are also resized and saved again, which alone must not be what is detected.
    control = list(transform_rows(rows, lambda image: image, output_directory / "control"))
    is_control_drifted = detect_drift(run, "control", control, output_directory)
    false_alarm_count = sum(
        detect_drift(run, f"fresh {seed}", sample_rows(fresh_groups, seed), output_directory)
        for seed in range(FRESH_SAMPLE_COUNT)
    )
    print(
        f"Drift in {sum(detections)} of 3 changed samples, and {false_alarm_count} of {FRESH_SAMPLE_COUNT} fresh ones"
    )
    return all(detections) and not is_control_drifted and false_alarm_count <= MAX_FALSE_ALARMS


if __name__ == "__main__":
    paths = [Path(argument).absolute() for argument in sys.argv[1:4]]
    paths[2].mkdir(parents=True, exist_ok=True)
    sys.exit(not run_benchmark(*paths, sys.argv[4:]))

"""Measure the cost of a search against one run and against plain KerasTuner.

    python benchmarks/search_speed.py LABELS.csv             # times, each a whole process from a cold feature cache
    python benchmarks/search_speed.py LABELS.csv --growth    # memory and disk over 200 trials (Linux)

LABELS.csv has the columns path, label and split. The backbone's weights are downloaded before the clock starts.
"""

import argparse
import csv
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from kerasrecipes import load_recipe
from kerasrecipes.models.backbones.catalog import look_up_backbone
from kerasrecipes.models.backbones.weights import download_file
from kerasrecipes.recipe.document import dump_yaml
from kerasrecipes.system.hardware import get_core_count

COMMAND = [sys.executable, "-m", "kerasrecipes"]


def run_plain_trial(directory: Path, epochs: int) -> None:
    """Run one trial as a KerasTuner tutorial would, with the decoded images cached in memory."""
    import keras
    import keras_tuner
    import tensorflow as tf

    from kerasrecipes.models.builder import build_seeded_backbone

    recipe = load_recipe(directory / "recipe.yaml")
    with (directory / "run" / "splits.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    classes = sorted({row["label"] for row in rows})

    def decode_image(path: tf.Tensor, label: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        image = tf.io.decode_image(tf.io.read_file(path), channels=3, expand_animations=False)
        return keras.ops.image.resize(image, recipe.data.image_size, crop_to_aspect_ratio=True), label

    def create_dataset(split: str) -> tf.data.Dataset:
        paths = [row["path"] for row in rows if row["split"] == split]
        labels = [classes.index(row["label"]) for row in rows if row["split"] == split]
        return tf.data.Dataset.from_tensor_slices((paths, labels)).map(decode_image, tf.data.AUTOTUNE).cache()

    def build_model(parameters: keras_tuner.HyperParameters) -> keras.Model:
        backbone = build_seeded_backbone(recipe)  # stock Keras layers with the same weights that the search uses
        frozen = keras.Model(backbone.input, backbone.pooled["average"])
        frozen.trainable = False
        dropout = keras.layers.Dropout(parameters.Float("dropout", 0, 0.7))
        model = keras.Sequential([frozen, dropout, keras.layers.Dense(len(classes), "softmax")])
        optimizer = keras.optimizers.Adam(parameters.Float("learning_rate", 1e-4, 3e-2, sampling="log"))
        model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
        return model

    tuner = keras_tuner.RandomSearch(build_model, "val_accuracy", max_trials=1, seed=1, directory=directory / "tuner")
    # KerasTuner imports TensorBoard for every trial, used or not.
    tuner._configure_tensorboard_dir = lambda *arguments: None
    epoch_end_times: list[float] = []
    tuner.search(
        create_dataset("train").shuffle(1024).batch(recipe.phases["train"].batch_size).prefetch(tf.data.AUTOTUNE),
        validation_data=create_dataset("validation")
        .batch(recipe.phases["train"].batch_size)
        .prefetch(tf.data.AUTOTUNE),
        epochs=epochs,
        callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: epoch_end_times.append(time.perf_counter()))],
        shuffle=False,  # the dataset is already shuffled
        verbose=0,
    )
    (directory / "plain.json").write_text(
        json.dumps({"epoch": (epoch_end_times[-1] - epoch_end_times[0]) / (epochs - 1)})
    )


def create_environment(directory: Path, name: str) -> dict[str, str]:
    return os.environ | {"KERASRECIPES_CACHE": str(directory / f"cache-{name}")}


def time_command(command: list[str], directory: Path, name: str) -> float:
    start_time = time.perf_counter()
    subprocess.run(command, cwd=directory, env=create_environment(directory, name), stdout=sys.stderr, check=True)
    return time.perf_counter() - start_time


def compare_times(directory: Path, options: argparse.Namespace) -> None:
    run_seconds = time_command([*COMMAND, "run", "recipe.yaml", "--out", "run"], directory, "run")
    search_seconds = time_command([*COMMAND, "search", "recipe.yaml", "--out", "search"], directory, "search")
    script = [sys.executable, str(Path(__file__).resolve()), str(options.table)]
    plain_seconds = time_command(
        [*script, "--plain-in", str(directory), "--plain-epochs", str(options.plain_epochs)], directory, "plain"
    )
    epoch_seconds = json.loads((directory / "plain.json").read_text())["epoch"]
    # Starting up, building and tracing are counted once, though each trial would repeat the last two.
    extrapolated = plain_seconds + (options.trials * options.epochs - options.plain_epochs) * epoch_seconds
    print(f"mobilenet_v2, {options.epochs} epochs, {get_core_count()} cores")
    print(f"One run: {run_seconds:.1f} s")
    print(f"Search of {options.trials} trials: {search_seconds:.1f} s, {search_seconds / run_seconds:.2f}x one run")
    print(f"Plain KerasTuner, measured: {plain_seconds:.1f} s for {options.plain_epochs} epochs")
    print(f"Plain KerasTuner, a later epoch: {epoch_seconds:.2f} s")
    print(f"Plain KerasTuner, extrapolated: {extrapolated:.0f} s, {extrapolated / search_seconds:.1f}x the search")


def track_growth(directory: Path, trial_count: int) -> None:
    command = [*COMMAND, "search", "recipe.yaml", "--out", "search"]
    print("trial  resident MB  output MB  cache MB")
    with subprocess.Popen(
        command,
        cwd=directory,
        env=create_environment(directory, "search"),
        stdout=sys.stderr,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        for line in process.stderr or ():
            if not (match := re.match(r"Trial (\d+)/", line)):
                print(line, end="", file=sys.stderr)
            elif int(match[1]) % max(trial_count // 10, 1) == 0:
                page_count = int(Path(f"/proc/{process.pid}/statm").read_text().split()[1])
                resident = page_count * os.sysconf("SC_PAGE_SIZE") / 1e6
                output_size, cache_size = (get_size_megabytes(directory / name) for name in ("search", "cache-search"))
                print(f"{match[1]:>5}  {resident:11.0f}  {output_size:9.2f}  {cache_size:8.2f}", flush=True)
    sys.exit(process.returncode)


def get_size_megabytes(directory: Path) -> float:
    total = 0
    for path in directory.rglob("*"):
        with suppress(FileNotFoundError):  # the running search deletes files
            total += path.stat().st_size
    return total / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", type=lambda text: Path(text).resolve())
    parser.add_argument("--growth", action="store_true", help="track memory and disk on a small recipe")
    parser.add_argument("--trials", type=int, help="default: 50, or 200 with --growth")
    parser.add_argument("--epochs", type=int, help="default: 30, or 2 with --growth")
    parser.add_argument("--limit", type=int, help="images in each split; default: all, or 200 with --growth")
    parser.add_argument("--plain-epochs", type=int, default=3, choices=range(2, 31), metavar="N")
    parser.add_argument("--plain-in", type=Path, help=argparse.SUPPRESS)
    if parser.parse_args().growth:
        parser.set_defaults(trials=200, epochs=2, limit=200)
    else:
        parser.set_defaults(trials=50, epochs=30)
    options = parser.parse_args()
    if options.plain_in:
        run_plain_trial(options.plain_in, options.plain_epochs)
        return
    recipe = {
        "data": {"table": str(options.table), "limit": options.limit, "image_size": 32 if options.growth else None},
        "model": {"backbone": "mobilenet_v2"},
        "training": {"epochs": options.epochs},
        "search": {
            "trials": options.trials,
            "space": {
                "training.learning_rate": {"min": 1e-4, "max": 3e-2, "scale": "log"},
                "model.head.dropout": {"min": 0, "max": 0.7},
            },
        },
    }
    hub_model = look_up_backbone(load_recipe(recipe).model)
    download_file(hub_model.repository, "model.safetensors", hub_model.revision)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        (directory / "recipe.yaml").write_text(dump_yaml(recipe))
        if options.growth:
            track_growth(directory, options.trials)
        else:
            compare_times(directory, options)


if __name__ == "__main__":
    main()

"""Plain Keras: `fit` on the whole model, with decoded images held in memory. It does not import kerasrecipes.

usage: plain_keras.py JOB.json

The job names an untrained model.keras, the layers that train, and a table of files or an .npz of arrays. It runs
`epochs_run` of its `epochs`, and reports how long the others would take at the median step's pace.
"""

import csv
import json
import sys
import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

SPLITS = "train", "validation", "test"


def from_table(table, size):
    with open(table, newline="") as file:
        rows = list(csv.DictReader(file))
    classes = sorted({row["label"] for row in rows})

    def decode(path, label):
        image = tf.io.decode_image(tf.io.read_file(path), channels=3, expand_animations=False)
        return keras.ops.image.resize(image, size, "bicubic", crop_to_aspect_ratio=True), label

    for split in SPLITS:
        paths, labels = zip(*((r["path"], classes.index(r["label"])) for r in rows if r["split"] == split), strict=True)
        images = tf.data.Dataset.from_tensor_slices((list(paths), list(labels))).map(decode, tf.data.AUTOTUNE).cache()
        yield {"x": (images.shuffle(len(paths)) if split == "train" else images).batch(32).prefetch(tf.data.AUTOTUNE)}


def from_arrays(path):
    with np.load(path) as arrays:
        yield from ({"x": arrays[f"{split}_images"], "y": arrays[f"{split}_labels"]} for split in SPLITS)


def main(job):
    keras.utils.set_random_seed(0)
    model = keras.saving.load_model(job["model"])
    for layer in model.layers:
        layer.trainable = layer.name in job["trained"]
    data = job["data"]
    train, validation, test = from_arrays(data) if data.endswith(".npz") else from_table(data, model.input.shape[1:3])
    model.compile(keras.optimizers.Adam(job["learning_rate"]), "sparse_categorical_crossentropy", metrics=["accuracy"])
    steps, checks = [], []
    clock = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: steps.append(time.perf_counter()),
        on_test_batch_end=lambda batch, logs: checks.append(time.perf_counter()),
    )
    run, left = job["epochs_run"], job["epochs"] - job["epochs_run"]
    held_out = tuple(validation.values()) if "y" in validation else validation["x"]
    model.fit(**train, validation_data=held_out, epochs=run, verbose=0, callbacks=[clock] if left else [])
    accuracy = model.evaluate(**test, verbose=0)[1]
    model.save(Path(job["model"]).with_name("trained.keras"))
    if left:
        # Validation counts only from its second batch, as the first holds the tracing: this understates the time.
        validating = checks[len(checks) // run - 1] - checks[0]
        epoch = np.median(np.diff(steps)) * job["images"] / 32 + validating
        print(json.dumps({"accuracy": None, "extrapolated": left * epoch}))
    else:
        print(json.dumps({"accuracy": accuracy}))


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()))

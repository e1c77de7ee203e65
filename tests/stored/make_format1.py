"""Writes format1.tar.xz: a tiny project as version 0.1.0 left it. Run it with that version, in an empty folder."""

import json
import shutil
from contextlib import suppress
from pathlib import Path

import keras
import numpy as np
from PIL import Image

import kerasrecipes

LAYERS = [{"Conv2D": {"filters": 4, "kernel_size": 3, "activation": "relu"}}]
SMALL = {"model": {"layers": LAYERS, "head": {"pooling": "flatten"}}, "training": {"epochs": 3, "learning_rate": 0.01}}
RECIPES = {
    "padded": SMALL | {"data": {"folder": "photos", "image_size": 12, "resize": "pad"}},
    "tags": SMALL | {"data": {"table": "tags.csv", "image_size": 12, "label_separator": ";"}},
    "frozen": {"data": {"folder": "photos"}, "model": {"backbone": "tiny"}},
    "stopped": {
        "data": {"folder": "photos"},
        "model": {"backbone": "tiny"},
        "phases": {"head": {"epochs": 3}, "top": {"unfreeze": "top", "epochs": 2}},
    },
    "tuned": {"data": {"folder": "photos"}, "model": {"backbone": "tiny"}, "search": {"tuner": "random", "trials": 2}},
    "suite": {"runs": [{"recipe": "padded.yaml", "vary": {"training.epochs": [1, 2]}}]},
}


def tiny(shape):
    pixels = keras.Input(shape)
    features = keras.layers.Rescaling(1 / 255)(pixels)
    for seed, name in enumerate(("first", "last")):
        initializer = keras.initializers.HeNormal(seed)
        features = keras.layers.Conv2D(8, 3, activation="relu", name=name, kernel_initializer=initializer)(features)
    return keras.Model(pixels, features)


def register():
    kerasrecipes.register_backbone("tiny", tiny, image_size=12, stages={"top": "last"})


def write_photos():
    """Of several shapes, with resized copies, 16-bit grey and transparency, all of which later versions treat anew."""
    random, rows = np.random.default_rng(0), ["path,label"]
    for position, name in enumerate(("red", "green", "blue")):
        (folder := Path("photos", name)).mkdir(parents=True)
        for number in range(10):
            pixels = random.integers(0, 160, (5, 5, 3), dtype=np.uint8)
            pixels[..., position] += 80
            picture = Image.fromarray(pixels).resize((32, 15 + 3 * number), Image.BICUBIC)
            picture.save(folder / f"{number}.jpg")
            if number < 4:
                picture.resize((24, picture.height * 3 // 4)).save(folder / f"{number}_small.jpg")
        Image.fromarray(random.integers(0, 900 * (1 + position), (9, 9), dtype=np.uint16)).save(folder / "deep.png")
        Image.fromarray(random.integers(0, 256, (9, 9, 4), dtype=np.uint8)).save(folder / "clear.png")
        rows += [f"{path},{name}{';odd' * (at % 2)}" for at, path in enumerate(sorted(folder.iterdir()))]
    Path("tags.csv").write_text("\n".join(rows) + "\n")


class Stop(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs):
        if epoch == 1:
            raise KeyboardInterrupt


def main():
    write_photos()
    register()
    for name, recipe in RECIPES.items():
        Path(f"{name}.yaml").write_text(json.dumps(recipe))
    runs = [kerasrecipes.run(f"{name}.yaml") for name in ("padded", "tags", "frozen")]
    runs.append(kerasrecipes.run("stopped.yaml", out="runs/unbroken"))
    with suppress(KeyboardInterrupt):
        kerasrecipes.run("stopped.yaml", callbacks=[Stop()])
    runs += [kerasrecipes.load("runs/stopped"), kerasrecipes.search("tuned.yaml").run]
    kerasrecipes.benchmark("suite.yaml")
    kerasrecipes.audit("frozen.yaml")
    answers = {
        str(run.folder): {one.path: [one.label, *one.probabilities.values()] for one in run.predict("photos")}
        for run in runs
    }
    Path("answers.json").write_text(json.dumps(answers))
    shutil.make_archive("../format1", "xztar")


if __name__ == "__main__":
    main()

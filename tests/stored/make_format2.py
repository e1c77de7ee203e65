"""Write format2.tar.xz: a tiny project as commit 21dfffd stores it. Run it with that commit, in an empty directory."""

import json
import shutil
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import keras
import numpy as np
from PIL import Image
from safetensors.numpy import save_file

import kerasrecipes

WIDTH, DEPTH, PATCH_SIZE, IMAGE_SIZE = 16, 2, 4, 16
DEFAULT = {"data": {"folder": "photos", "image_size": IMAGE_SIZE}, "model": {"backbone": "hf://tiny/dinov2"}}
LAYERS = [{"Conv2D": {"filters": 4, "kernel_size": 3, "activation": "relu"}}]
RECIPES = {
    "default": DEFAULT,
    "decision": DEFAULT
    | {
        "data": DEFAULT["data"] | {"split": {"folds": 3}},
        "decision": {"positive": "red", "recall": 0.7, "unknown": 0.2},
    },
    "regression": DEFAULT | {"data": {"table": "values.csv", "task": "regression", "image_size": IMAGE_SIZE}},
    "student": {
        "data": {"folder": "photos", "image_size": 12},
        "model": {"layers": LAYERS, "teacher": "runs/default"},
        "training": {"epochs": 3, "learning_rate": 0.01},
    },
    "stopped": DEFAULT | {"phases": {"head": {"epochs": 3}, "top": {"unfreeze": "all", "epochs": 2}}},
    "tuned": DEFAULT | {"search": {"tuner": "random", "trials": 2}},
    "suite": {"runs": [{"recipe": "default.yaml", "vary": {"training.epochs": [1, 2]}}]},
}
HUB_DIRECTORY = Path("hub")  # the value of HF_HUB_CACHE, with HF_HUB_OFFLINE=1


def write_backbone():
    """Put a DINOv2 with random weights into the Hugging Face cache, so that runs get the default attention head."""
    generator, commit = np.random.default_rng(0), "0" * 39 + "1"
    repository = HUB_DIRECTORY / "models--tiny--dinov2"
    (snapshot := repository / "snapshots" / commit).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    shapes = {
        "embeddings.cls_token": (1, 1, WIDTH),
        "embeddings.position_embeddings": (1, 1 + (IMAGE_SIZE // PATCH_SIZE) ** 2, WIDTH),
    }
    kernels = {"embeddings.patch_embeddings.projection": (WIDTH, 3, PATCH_SIZE, PATCH_SIZE), "layernorm": (WIDTH,)}
    for block in (f"encoder.layer.{index}" for index in range(DEPTH)):
        for name in ("attention.query", "attention.key", "attention.value", "output.dense"):
            kernels[f"{block}.attention.{name}"] = (WIDTH, WIDTH)
        kernels |= {f"{block}.mlp.fc1": (4 * WIDTH, WIDTH), f"{block}.mlp.fc2": (WIDTH, 4 * WIDTH)}
        kernels |= {f"{block}.norm1": (WIDTH,), f"{block}.norm2": (WIDTH,)}
        shapes |= {f"{block}.layer_scale1.lambda1": (WIDTH,), f"{block}.layer_scale2.lambda1": (WIDTH,)}
    for name, shape in kernels.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    weights = {
        name: generator.normal("norm" in name and "weight" in name, 0.2, shape) for name, shape in shapes.items()
    }
    save_file({name: value.astype("float32") for name, value in weights.items()}, snapshot / "model.safetensors")
    config = {"model_type": "dinov2", "hidden_size": WIDTH, "num_hidden_layers": DEPTH, "num_attention_heads": 2}
    config |= {"patch_size": PATCH_SIZE, "image_size": IMAGE_SIZE, "mlp_ratio": 4, "layer_norm_eps": 1e-6}
    (snapshot / "config.json").write_text(json.dumps(config))
    preprocessing = {"image_mean": [0.5] * 3, "image_std": [0.25] * 3, "size": IMAGE_SIZE}
    (snapshot / "preprocessor_config.json").write_text(json.dumps(preprocessing))


def write_photos():
    generator, rows = np.random.default_rng(0), ["path,label"]
    for channel, name in enumerate(("red", "green", "blue")):
        (directory := Path("photos", name)).mkdir(parents=True)
        for index in range(20):
            pixels = generator.integers(0, 160, (5, 5, 3), dtype=np.uint8)
            pixels[..., channel] += 60
            image = Image.fromarray(pixels).resize((32, 20 + index), Image.BICUBIC)
            image.save(directory / f"{index}.jpg")
            if index < 2:
                image.resize((24, image.height * 3 // 4)).save(directory / f"{index}_small.jpg")
            rows.append(f"{directory / f'{index}.jpg'},{pixels[..., 0].mean():.2f}")
        Image.fromarray(generator.integers(0, 900 * (1 + channel), (9, 9), np.uint16)).save(directory / "deep.png")
        pixels = generator.integers(0, 256, (9, 9, 4), dtype=np.uint8)
        pixels[..., 3] = np.linspace(-200, 500, 9).clip(0, 255)
        Image.fromarray(pixels).save(directory / "transparent.png")
    Path("values.csv").write_text("\n".join(rows) + "\n")


class Interrupt(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs):
        if epoch == 1:
            raise KeyboardInterrupt


def main():
    write_backbone()
    write_photos()
    for name, recipe in RECIPES.items():
        Path(f"{name}.yaml").write_text(json.dumps(recipe))
    runs = [kerasrecipes.run(f"{name}.yaml") for name in ("default", "decision", "regression", "student")]
    runs.append(kerasrecipes.run("stopped.yaml", out="runs/unbroken"))
    with suppress(KeyboardInterrupt):
        kerasrecipes.run("stopped.yaml", callbacks=[Interrupt()])
    runs += [kerasrecipes.load("runs/stopped"), kerasrecipes.search("tuned.yaml").run]
    runs += [row.runs[0] for row in kerasrecipes.benchmark("suite.yaml").rows]
    kerasrecipes.audit("default.yaml")
    predictions = {str(run.folder): [asdict(prediction) for prediction in run.predict("photos")] for run in runs}
    Path("predictions.json").write_text(json.dumps(predictions))
    shutil.make_archive("../format2", "xztar")


if __name__ == "__main__":
    main()

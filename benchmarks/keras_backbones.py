"""Check `keras://` models and a saved model against the originals, and time them beside built-in backbones.

usage: python benchmarks/keras_backbones.py [NAME...] [--size 96] [--formats onnx litert] [--no-training]

The weights are random, with BatchNormalization statistics adapted to the images, so nothing is downloaded. For each
model it prints the error of the frozen features relative to the largest one, their CPU time per image, and the largest
difference of a probability from the run's in plain Keras and in each export. NAME `saved` is a .keras file.
"""

import argparse
import importlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import keras
import numpy as np
from PIL import Image

import kerasrecipes
from kerasrecipes.commands.export.command import FORMATS
from kerasrecipes.features.engines import open_engine
from kerasrecipes.models.backbones.builder import build_backbone
from kerasrecipes.models.graph import sort_nodes_topologically
from kerasrecipes.recipe.schema import Model
from kerasrecipes.system.environment import tune_process

# For each model, the built-in backbone that it is timed beside.
PEERS = {
    "ConvNeXtTiny": "convnext_tiny",
    "DenseNet121": "resnet50",
    "EfficientNetB0": "efficientnet_b0",
    "EfficientNetV2B0": "efficientnet_b0",
    "InceptionV3": "resnet50",
    "MobileNet": "efficientnet_b0",
    "MobileNetV2": "mobilenet_v2",
    "MobileNetV3Small": "mobilenet_v3_small",
    "NASNetMobile": "efficientnet_b0",
    "ResNet50": "resnet50",
    "ResNet50V2": "resnet50",
    "VGG16": "vgg16",
    "Xception": "resnet50",
    "saved": "mobilenet_v2",
}
ROUND_COUNT = 21
IMAGE_STRIDE = 6  # features are compared and timed on every sixth image
RELOAD_PROGRAM = """
import json, sys, keras, numpy
model = keras.saving.load_model(sys.argv[1], safe_mode=True)
assert "kerasrecipes" not in sys.modules
print(json.dumps(keras.ops.convert_to_numpy(model(numpy.load(sys.argv[2]))).tolist()))
"""


def write_images(directory, size):
    """Write 12 noisy images for each of two classes, and return their pixels in the order of their paths."""
    images = np.random.default_rng(0).integers(0, 160, (2, 12, size, size, 3), dtype=np.uint8)
    for label, class_images in enumerate(images):
        class_images[..., label] += 80
        (directory / str(label)).mkdir(parents=True)
        for index, image in enumerate(class_images):
            Image.fromarray(image).save(directory / str(label) / f"{index:02}.png")
    return images.reshape(-1, size, size, 3).astype("float32")


def save_original(name, pixels, path):
    """Save a model with random weights. Return the recipe's `model` section, and the model's features of `pixels`."""
    build, shape = getattr(keras.applications, "MobileNetV2" if name == "saved" else name), pixels.shape[1:]
    preprocess_input = importlib.import_module(build.__module__).preprocess_input
    model, random = build(include_top=False, weights=None, input_shape=shape), np.random.default_rng(0)
    for weight in model.weights:
        if weight.name in ("beta", "bias"):
            weight.assign(random.normal(0, 0.1, weight.shape))
        elif weight.trainable and weight.ndim == 1:  # the gains of norms and layer scales
            weight.assign(random.uniform(0.2, 0.6, weight.shape))
    batch_norms = [layer for layer in model.layers if isinstance(layer, keras.layers.BatchNormalization)]
    for layer in batch_norms:
        layer.momentum = 0.0
    if batch_norms:
        model(preprocess_input(pixels.copy()), training=True)
    features = keras.ops.convert_to_numpy(model(preprocess_input(pixels.copy())))
    if name != "saved":
        model.save(path)
        return {"backbone": f"keras://{name}", "weights": path}, features
    inputs = keras.Input(shape)
    pooled = keras.layers.GlobalAveragePooling2D()(model(preprocess_input(inputs), training=False))
    keras.Model(inputs, keras.layers.Dense(10, "softmax")(keras.layers.Dropout(0.2)(pooled))).save(path)
    return {"backbone": str(path)}, features


def compare_features(model, peer, pixels, expected):
    engines, mac_counts = [], []
    for section in (model, {"backbone": peer, "weights": "random"}):
        backbone = build_backbone(Model(**section), pixels.shape[1:3])
        engines.append(open_engine(backbone.input, [backbone.spatial_features], len(pixels)))
        mac_counts.append(sum(node.mac_count for node in sort_nodes_topologically(backbone.spatial_features)))
    seconds = np.zeros((ROUND_COUNT, len(engines)))
    for round_index, index in np.ndindex(seconds.shape):
        start_time = time.process_time()
        engines[index](pixels)
        seconds[round_index, index] = time.process_time() - start_time
    milliseconds, peer_milliseconds = 1000 * np.median(seconds, axis=0) / len(pixels)
    return {
        "engine": engines[0].name,
        "error": f"{np.abs(engines[0](pixels)[0] - expected).max() / np.abs(expected).max():.0e}",
        "ms": f"{milliseconds:.2f}",
        "peer": peer,
        "peer_ms": f"{peer_milliseconds:.2f}",
        "time_ratio": f"{milliseconds / peer_milliseconds:.2f}",
        "mac_ratio": f"{mac_counts[0] / mac_counts[1]:.2f}",
    }


def train_and_export(model, directory, pixels, formats):
    recipe = {"data": {"folder": directory / "images", "image_size": pixels.shape[1]}, "model": model}
    run = kerasrecipes.run(recipe, {"training.epochs": 10}, out=directory / "run")
    np.save(directory / "pixels.npy", pixels[:2])
    command = [sys.executable, "-c", RELOAD_PROGRAM, run.folder / "model.keras", directory / "pixels.npy"]
    reloaded = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    predictions = run.predict(sorted(directory.glob("images/*/*.png"))[::IMAGE_STRIDE][:2])
    expected = [list(prediction.probabilities.values()) for prediction in predictions]
    differences = {"plain_keras": np.abs(np.subtract(reloaded, expected)).max()}
    differences |= {name: kerasrecipes.export(run, name, directory / name).difference for name in formats}
    return {name: f"{difference:.0e}" for name, difference in differences.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(PEERS))
    parser.add_argument("--size", type=int, default=96)
    parser.add_argument("--formats", nargs="*", default=list(FORMATS))
    parser.add_argument("--no-training", action="store_true")
    options = parser.parse_args()
    tune_process()
    for name in options.names:
        with tempfile.TemporaryDirectory() as directory_name:
            directory = Path(directory_name)
            pixels = write_images(directory / "images", options.size)[::IMAGE_STRIDE]
            model, expected = save_original(name, pixels, directory / "original.keras")
            results = compare_features(model, PEERS.get(name, "resnet50"), pixels, expected)
            if not options.no_training:
                results |= train_and_export(model, directory, pixels, options.formats)
        print(name, *(f"{key}={value}" for key, value in results.items()), flush=True)


if __name__ == "__main__":
    main()

"""Backbones from `keras://` names and .keras files. benchmarks/keras_backbones.py checks the full-size models."""

import keras
import numpy as np
import pytest
from keras import layers
from keras.src.applications import convnext, efficientnet, inception_resnet_v2

from kerasrecipes import InputError, load_recipe, run
from kerasrecipes.features.litert.lowering import can_lower_graph
from kerasrecipes.models.backbones.applications import APPLICATIONS
from kerasrecipes.models.backbones.builder import build_backbone
from kerasrecipes.models.builder import build_network, build_seeded_backbone
from kerasrecipes.recipe.schema import Model

PIXELS = np.random.default_rng(0).uniform(0, 255, (2, 16, 16, 3)).astype("float32")


def randomize_weights(model):
    random = np.random.default_rng(1)
    for weight in model.weights:
        if len(weight.shape) == 1:
            weight.assign(random.uniform(0.5, 1.5, weight.shape))
    return model


def assert_same_features(backbone, expected):
    actual = keras.Model(backbone.input, backbone.spatial_features)(PIXELS)
    actual, expected = map(keras.ops.convert_to_numpy, (actual, expected))
    np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())


def build_small_resnet(include_top=False, weights=None, input_shape=(16, 16, 3)):
    features = pixels = keras.Input(input_shape)
    for number in range(1, 6):
        features = layers.BatchNormalization(name=f"conv{number}_bn")(features)
        features = layers.Conv2D(4, 3, padding="same", name=f"conv{number}_conv")(features)
    return keras.Model(pixels, features)


def build_small_vgg(include_top=False, weights=None, input_shape=(16, 16, 3)):
    convolutions = (layers.Conv2D(4, 3, name=f"block{number}_conv") for number in range(1, 6))
    return keras.Sequential([keras.Input(input_shape), *convolutions])


def replace_application(monkeypatch, name, build):
    monkeypatch.setattr(build, "__module__", getattr(keras.applications, name).__module__)
    monkeypatch.setattr(keras.applications, name, build)


def save_classifier(path, *head):
    """Save the usual transfer-learning model, and return the model of its feature map."""
    convolutions = [layers.Conv2D(8, 3, 2), layers.BatchNormalization(), layers.ReLU(), layers.Conv2D(8, 3, 2)]
    base = keras.Sequential([keras.Input((None, None, 3)), *convolutions])
    pixels = keras.Input((16, 16, 3))
    outputs = features = base(keras.applications.vgg16.preprocess_input(layers.RandomFlip()(pixels)), training=False)
    randomize_weights(base).trainable = False
    for layer in head or (layers.GlobalAveragePooling2D(), layers.Dropout(0.5), layers.Dense(5, name="logits")):
        outputs = layer(outputs)
    keras.Model(pixels, outputs).save(path)
    return lambda values: keras.Model(pixels, features)(values, training=False)


def test_the_catalog_lists_every_model_of_keras_applications():
    assert set(APPLICATIONS) == {name for name in dir(keras.applications) if name[0].isupper()}


@pytest.mark.parametrize(
    ("name", "module", "build", "file_name"),
    [("VGG16", "vgg16", build_small_vgg, "a.keras"), ("DenseNet121", "densenet", build_small_resnet, "a.weights.h5")],
)
def test_an_application_applies_its_own_preprocess_input(tmp_path, monkeypatch, name, module, build, file_name):
    replace_application(monkeypatch, name, build)
    original, path = randomize_weights(build()), tmp_path / file_name
    (original.save if path.suffix == ".keras" else original.save_weights)(path)
    backbone = build_backbone(Model(backbone=f"keras://{name}", weights=path), (16, 16))
    assert_same_features(backbone, original(getattr(keras.applications, module).preprocess_input(PIXELS.copy())))


def test_efficientnets_published_statistics_get_the_rescaling_that_keras_adds_for_imagenet(tmp_path, monkeypatch):
    def build(include_top=False, weights=None, input_shape=(16, 16, 3)):
        convolutions = (layers.Conv2D(4, 1, name=f"block{number}a_conv") for number in range(1, 8))
        return keras.Sequential([keras.Input(input_shape), layers.Normalization(), *convolutions])

    replace_application(monkeypatch, "EfficientNetB0", build)
    original, deviation = build(), np.array(efficientnet.IMAGENET_STDDEV_RGB)
    original.layers[0].set_weights([np.zeros(3), deviation, np.array(0)])
    original.layers[0].finalize_state()
    original.save(tmp_path / "mine.keras")
    backbone = build_backbone(Model(backbone="keras://EfficientNetB0", weights=tmp_path / "mine.keras"), (16, 16))
    assert_same_features(backbone, original(PIXELS / np.sqrt(deviation)))


def test_a_stage_includes_its_leading_batch_norm(monkeypatch):
    replace_application(monkeypatch, "ResNet50V2", build_small_resnet)
    backbone = build_backbone(Model(backbone="keras://ResNet50V2", weights="random"), (16, 16))
    unfrozen = [layer.name for unit in backbone.units[backbone.stages["conv5"] :] for layer in unit]
    assert unfrozen == ["conv5_bn", "conv5_conv"]


def test_a_failed_download_names_the_url_and_the_alternative(monkeypatch):
    def fail_download(weights, **options):
        raise Exception(f"URL fetch failure on https://example.invalid/{weights}.h5")

    replace_application(monkeypatch, "VGG16", fail_download)
    with pytest.raises(InputError, match=r"imagenet\.h5\n.*set model\.weights to its path"):
        build_backbone(Model(backbone="keras://VGG16"), (32, 32))


def test_private_and_unexportable_layers_become_public_ones_with_equal_features(tmp_path):
    pixels = keras.Input((16, 16, 3))
    stem = layers.Conv2D(4, 2, activation="gelu")(layers.Rescaling(1 / 255)(pixels))
    block = convnext.ConvNeXtBlock(4, drop_path_rate=0.5, name="block")(stem)
    widened = layers.Conv2D(8, 3, groups=4)(inception_resnet_v2.CustomScaleLayer(0.2)([stem, block]))
    original = randomize_weights(keras.Model(pixels, widened))
    original.save(tmp_path / "mine.keras")
    backbone = build_backbone(Model(backbone=str(tmp_path / "mine.keras")), (16, 16))
    assert_same_features(backbone, original(PIXELS))
    assert can_lower_graph([backbone.spatial_features])


@pytest.mark.parametrize(
    "create_head",
    [
        lambda: [layers.Flatten(), layers.Dense(4), layers.Dense(2)],
        lambda: [layers.GlobalAveragePooling2D(keepdims=True), layers.Conv2D(2, 1), layers.Flatten()],
        lambda: [
            lambda x: layers.Concatenate()([layers.GlobalMaxPooling2D()(x), layers.GlobalAveragePooling2D()(x)]),
            layers.Dense(2),
        ],
    ],
)
def test_the_classifier_is_removed_at_any_image_size(tmp_path, create_head):
    compute_features = save_classifier(tmp_path / "mine.keras", *create_head())
    model = Model(backbone=str(tmp_path / "mine.keras"))
    assert_same_features(build_backbone(model, (16, 16)), compute_features(PIXELS))
    assert build_backbone(model, (32, 16)).spatial_features.shape == (None, 7, 3, 8)


def test_a_transformer_gives_its_pooled_vector_without_dropout(tmp_path):
    pixels = keras.Input((16, 16, 3))
    tokens = layers.Reshape((4, 4))(layers.Conv2D(4, 8, 8)(layers.Rescaling(1 / 255)(pixels)))
    vector = layers.GlobalAveragePooling1D()(layers.MultiHeadAttention(2, 2, dropout=0.5)(tokens, tokens))
    keras.Model(pixels, layers.Dense(2)(vector)).save(tmp_path / "mine.keras")
    values = {"data": {"folder": "photos"}, "model": {"backbone": tmp_path / "mine.keras"}}
    backbone = build_seeded_backbone(load_recipe(values))
    actual = keras.Model(backbone.input, backbone.pooled["average"])(PIXELS, training=True)
    np.testing.assert_allclose(*map(keras.ops.convert_to_numpy, (actual, keras.Model(pixels, vector)(PIXELS))), 1e-4)
    with pytest.raises(InputError, match=r"can't rebuild the model for image_size \[32, 32\]"):
        build_seeded_backbone(load_recipe(values, {"data.image_size": 32}))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("{backbone: keras://ResNet5}", 'model.backbone: .*Did you mean "ResNet50"'),
        ("{backbone: Xception}", 'model.backbone: .*Did you mean "keras://Xception"'),
        ("{backbone: missing.keras}", "model.backbone: .*found no such file"),
        ("{backbone: damaged.keras}", "model.backbone: Can't load"),
        ("{backbone: lambda.keras}", "model.backbone: Can't load .*Lambda"),
        ("{backbone: grey.keras}", r"model.backbone: .*input shapes \[\(8, 8, 1\)\]"),
        ("{backbone: grey.keras, weights: random}", "model.backbone: grey.keras has its own weights"),
        ("{weights: grey.keras}", "model.weights: .*\n.*set model.backbone to the file"),
        ("{backbone: keras://VGG16, weights: grey.keras}", "model.weights: .*does not hold weights for keras://VGG16"),
    ],
)
def test_invalid_input_is_an_error_with_its_line(tmp_path, monkeypatch, model, message):
    replace_application(monkeypatch, "VGG16", build_small_vgg)
    (tmp_path / "damaged.keras").write_bytes(b"not a zip archive")
    keras.Sequential([keras.Input((8, 8, 3)), layers.Lambda(lambda x: x)]).save(tmp_path / "lambda.keras")
    keras.Sequential([keras.Input((8, 8, 1)), layers.Conv2D(2, 1)]).save(tmp_path / "grey.keras")
    (tmp_path / "recipe.yaml").write_text(f"data: {{folder: photos}}\nmodel: {model}\n")
    with pytest.raises(InputError, match=f"recipe.yaml:2: {message}"):
        build_seeded_backbone(load_recipe(tmp_path / "recipe.yaml"))


@pytest.mark.slow
def test_a_file_trains_is_identified_by_its_content_and_is_not_needed_afterwards(tmp_path, photos):
    recipe, path, output_directory = tmp_path / "recipe.yaml", tmp_path / "mine.keras", tmp_path / "run"
    save_classifier(path)
    original_kernels = [weight.numpy() for weight in keras.saving.load_model(path).weights if weight.ndim == 4]
    recipe.write_text(
        "data: {folder: photos}\nmodel: {backbone: mine.keras}\n"
        "phases: {top: {unfreeze: stage2, epochs: 1, learning_rate: 1e-2, batch_size: 8}}\n"
    )
    trained = run(recipe, out=output_directory)
    assert trained.result.recipe["model"]["head"]["pooling"] == "attention"
    reloaded = keras.saving.load_model(output_directory / "model.keras", safe_mode=True)
    kernels = [weight.numpy() for weight in reloaded.weights if weight.ndim == 4]
    assert list(map(np.array_equal, kernels, original_kernels)) == [True, False]

    renamed = path.rename(tmp_path / "renamed.keras")
    assert run(recipe, {"model.backbone": renamed}, out=output_directory).result == trained.result
    save_classifier(path)
    with pytest.raises(InputError, match="the weights that it starts from changed"):
        run(recipe, out=output_directory)

    path.unlink()
    continued = load_recipe({"data": {"folder": photos}, "model": {"weights": output_directory}})
    features = reloaded.get_layer("tokens_1_mean").input
    assert_same_features(
        build_network(continued, trained.result.classes).backbone, keras.Model(reloaded.input, features)(PIXELS)
    )

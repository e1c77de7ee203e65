import keras
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from keras import layers

from kerasrecipes.commands.export.command import FORMATS
from kerasrecipes.commands.export.quantization import quantize_kernel, select_kernels


def test_gptq_has_less_output_error_than_nearest_rounding():
    random = np.random.default_rng(0)
    inputs = np.maximum(random.normal(size=(2000, 12)) @ random.normal(size=(12, 96)) + 2, 0)
    kernel, (calibration, held_out) = random.normal(size=(96, 20)).astype(np.float32), np.split(inputs, 2)
    scales = np.abs(kernel).max(axis=0) / 127
    nearest = np.rint(kernel / scales) * scales
    np.testing.assert_allclose(np.multiply(*quantize_kernel(kernel, None)), nearest, rtol=1e-6)
    np.testing.assert_allclose(np.multiply(*quantize_kernel(kernel, np.zeros((96, 96)))), nearest, rtol=1e-6)
    calibrated = np.multiply(*quantize_kernel(kernel, calibration.T @ calibration))
    assert np.std(held_out @ (calibrated - kernel)) < 0.5 * np.std(held_out @ (nearest - kernel))


def test_small_kernels_stay_in_float32_unless_they_are_much_of_the_model():
    assert select_kernels({"stem": 864, "small": 9000, "large": 400_000}) == ["large"]
    assert select_kernels({"stem": 108, "small": 4000, "other": 9000}) == ["small", "other"]


@pytest.mark.parametrize("name", ["onnx", "litert"])
def test_int8_depthwise_network_is_small_and_matches_keras(tmp_path, name):
    keras.utils.set_random_seed(0)
    pixels = keras.Input((8, 8, 3), name="pixels")
    features = layers.Conv2D(160, 1, activation="relu")(layers.Rescaling(1 / 255)(pixels))
    features = layers.Conv2D(200, 1)(layers.DepthwiseConv2D(3, activation="relu")(features))
    features = layers.Normalization(mean=np.linspace(-0.1, 0.1, 200), variance=np.linspace(0.5, 2, 200))(features)
    model = keras.Model(pixels, layers.Dense(100, name="value")(layers.GlobalAveragePooling2D()(features)))
    calibration, held_out = np.random.default_rng(0).integers(0, 256, (2, 16, 8, 8, 3)).astype(np.float32)
    export_format, expected = FORMATS[name], model.predict_on_batch(held_out)
    float32, miscalibrated, calibrated = (
        tmp_path / f"{stem}{export_format.suffix}" for stem in ("float32", "miscalibrated", "calibrated")
    )
    export_format.write(model, float32)
    export_format.quantize(model, float32, "int8", [0 * calibration - 255], miscalibrated)
    export_format.quantize(model, float32, "int8", np.split(calibration, 4), calibrated)
    errors = [
        np.std(export_format.open(path, ["value"])(held_out)[0] - expected)
        for path in (float32, calibrated, miscalibrated)
    ]
    assert errors[0] < 1e-5 and errors[1] < 0.01 * expected.std() and errors[1] != errors[2]
    assert name == "litert" or errors[1] < 0.5 * errors[2]  # LiteRT rounds the activations too, which hides the gain
    assert calibrated.stat().st_size < 0.4 * float32.stat().st_size
    if name == "litert":
        assert Interpreter(str(calibrated)).get_signature_runner()(pixels=held_out[:1])["value"].shape == (1, 100)
        written = schema.ModelT.InitFromPackedBuf(calibrated.read_bytes())
        assert not any(code.customCode for code in written.operatorCodes)
        assert not any(buffer.offset for buffer in written.buffers)
        shapes = {
            tuple(tensor.shape) for tensor in written.subgraphs[0].tensors if tensor.type == schema.TensorType.INT8
        }
        assert shapes == {(200, 1, 1, 160), (100, 200)}

import keras
import numpy as np
import pytest
import tensorflow as tf

from kerasrecipes.features import engines
from kerasrecipes.features.engines import KerasEngine
from kerasrecipes.features.runtime import predict_rows


@pytest.mark.parametrize("count", [1, 5, 2049])
def test_padding_changes_no_output_and_batch_size_exceeds_one(count):
    values = keras.Input((3,))
    engine = KerasEngine(values, [keras.layers.Rescaling(2)(values)], count)
    inputs = np.arange(count * 3, dtype=np.float32).reshape(count, 3)
    assert engine.batch_size > 1
    np.testing.assert_array_equal(predict_rows(engine, inputs.__getitem__, count), 2 * inputs)


def test_keras_engine_disables_and_restores_tf32():
    tf32_states = []

    class Spy(keras.Layer):
        def call(self, inputs):
            tf32_states.append(tf.config.experimental.tensor_float_32_execution_enabled())
            return inputs

    start = keras.Input((3,))
    engine = KerasEngine(start, [Spy()(start)], 2)
    tf32_states.clear()
    engine(np.ones((2, 3), np.float32))
    assert set(tf32_states) == {False}
    assert tf.config.experimental.tensor_float_32_execution_enabled()


@pytest.mark.parametrize(("count", "name"), [(1, "litert"), (100, "keras")])
def test_a_gpu_is_used_for_more_than_one_image(monkeypatch, count, name):
    monkeypatch.setattr(engines, "has_gpu", lambda: True)
    start = keras.Input((3,))
    assert engines.open_engine(start, [keras.layers.Dense(2)(start)], count).name == name

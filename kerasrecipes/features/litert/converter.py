"""Convert a Keras graph to built-in LiteRT operators: by `lowering` if possible, or else with TensorFlow's converter.

That converter handles any layer that TensorFlow can trace, but it needs the TensorFlow backend and is slow.
"""

import keras
from ai_edge_litert import schema_py_generated as schema

from kerasrecipes.features.litert.flatbuffer import Precision, pack_model
from kerasrecipes.features.litert.lowering import can_lower_graph, lower_graph
from kerasrecipes.models import layer_names
from kerasrecipes.system.environment import suppress_native_logs


def convert_to_litert(start: keras.KerasTensor, outputs: list[keras.KerasTensor], precision: Precision) -> bytes:
    """Return a model for a batch size of 1. With int8 `precision`, activations are quantized dynamically."""
    if can_lower_graph(outputs):
        return lower_graph(start, outputs, precision)
    import tensorflow as tf

    model = keras.Model(start, outputs)
    # Temporary outputs, so that a regression's centre is not folded into the bias, where it rounds the products away.
    unfused = [layer.input for layer in model.layers if layer.name == layer_names.VALUE]
    model = keras.Model(start, [*outputs, *unfused])
    function = tf.function(lambda pixels: model(pixels), autograph=False)
    with suppress_native_logs():
        traced = function.get_concrete_function(tf.TensorSpec((1, *start.shape[1:]), name=layer_names.PIXELS))
        # Without an object to track, the converter freezes the weights and keeps the order of the outputs.
        converter = tf.lite.TFLiteConverter.from_concrete_functions([traced])
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
        converter.optimizations = [tf.lite.Optimize.DEFAULT] if precision == "int8" else []
        converted = schema.ModelT.InitFromPackedBuf(converter.convert())
    converted.subgraphs[0].outputs = converted.subgraphs[0].outputs[: len(outputs)]
    return pack_model(converted)

import numpy as np
from onnx import TensorProto, helper

from kerasrecipes.inference.onnx_engine import OnnxEngine


def test_dynamic_quantization_does_not_share_a_scale_between_images():
    nodes = [
        helper.make_node("DynamicQuantizeLinear", ["pixels"], ["quantized", "scale", "zero_point"]),
        helper.make_node("DequantizeLinear", ["quantized", "scale", "zero_point"], ["output"]),
    ]
    pixels, output = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, [None, 1]) for name in ("pixels", "output")
    )
    graph = helper.make_graph(nodes, "round_trip", [pixels], [output])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)
    inputs = np.float32([[0.1], [255]] * 20)  # a shared scale would round 0.1 to 0
    np.testing.assert_allclose(OnnxEngine(model.SerializeToString(), many=False)(inputs)[0], inputs, rtol=1e-5)

"""Small models in number types that not every GPU has."""

import ml_dtypes
import numpy as np
from onnx import TensorProto, helper, numpy_helper
from onnx.helper import make_node

from tests.support.models import tensor, weight

_FP8 = ml_dtypes.float8_e4m3fn


def _constant(name, value, dtype=np.float32):
    return numpy_helper.from_array(np.array(value).astype(dtype), name)


def _weights(dtype):
    return _constant("w", numpy_helper.to_array(weight("w", 64, 64)), dtype)


def _model(nodes, weights, *, opset=21, element=TensorProto.FLOAT, functions=()):
    graph = helper.make_graph(nodes, "g", [tensor("x", [32, 64], element)], [tensor("y", [32, 64], element)], weights)
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("trt", 1), helper.make_opsetid("local", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10, functions=functions)


def _round_trip(source="x"):
    return [
        make_node("QuantizeLinear", [source, "s", "z"], ["q"]),
        make_node("DequantizeLinear", ["q", "s", "z"], ["a"]),
    ]


def _fp8_scale():
    return [_constant("s", 0.01), _constant("z", 0, _FP8)]


def fp8():
    nodes = [make_node("DequantizeLinear", ["w", "s", "z"], ["b"]), make_node("MatMul", ["a", "b"], ["y"])]
    return _model([*_round_trip(), *nodes], [*_fp8_scale(), _weights(_FP8)])


def fp8_within_one_kernel():
    """No tensor between the engine's layers is FP8."""
    return _model([*_round_trip(), make_node("Add", ["a", "w"], ["y"])], [*_fp8_scale(), weight("w", 64)])


def fp8_by_tensorrts_operators():
    nodes = [
        make_node("TRT_FP8QuantizeLinear", ["x", "s"], ["q"], domain="trt"),
        make_node("TRT_FP8DequantizeLinear", ["q", "s"], ["a"], domain="trt"),
        make_node("MatMul", ["a", "w"], ["y"]),
    ]
    return _model(nodes, [_constant("s", 0.01), _weights(np.float32)])


def fp8_in_a_function():
    """Only an attribute of the call names the type."""
    quantize = make_node("QuantizeLinear", ["v", "s"], ["q"])
    quantize.attribute.add(name="output_dtype", ref_attr_name="kind", type=2)
    body = [quantize, make_node("DequantizeLinear", ["q", "s"], ["r"])]
    function = helper.make_function("local", "Round", ["v", "s"], ["r"], body, [helper.make_opsetid("", 21)], ["kind"])
    call = make_node("Round", ["x", "s"], ["a"], domain="local", kind=TensorProto.FLOAT8E4M3FN)
    nodes = [call, make_node("MatMul", ["a", "w"], ["y"])]
    return _model(nodes, [_constant("s", 0.01), _weights(np.float32)], functions=[function])


def fp8_in_a_dead_branch():
    return _model([*_round_trip(), make_node("MatMul", ["x", "w"], ["y"])], [*_fp8_scale(), _weights(np.float32)])


def int4():
    nodes = [
        make_node("DequantizeLinear", ["w", "s"], ["b"], axis=0, block_size=32),
        make_node("MatMul", ["x", "b"], ["y"]),
    ]
    return _model(nodes, [_constant("s", np.ones((2, 64))), _weights(ml_dtypes.int4)])


def fp4():
    nodes = [
        make_node("DequantizeLinear", ["s8", "g"], ["s"]),
        make_node("DequantizeLinear", ["w", "s"], ["b"], axis=0, block_size=16),
        make_node("MatMul", ["x", "b"], ["y"]),
    ]
    weights = [_constant("g", 0.1), _constant("s8", np.ones((4, 64)), _FP8), _weights(ml_dtypes.float4_e2m1fn)]
    return _model(nodes, weights, opset=23)


def bf16():
    nodes = [make_node("MatMul", ["x", "w"], ["y"])]
    return _model(nodes, [_weights(ml_dtypes.bfloat16)], element=TensorProto.BFLOAT16)

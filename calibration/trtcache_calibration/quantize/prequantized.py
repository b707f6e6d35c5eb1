"""Reads the scales out of a model that already has INT8 Q/DQ nodes."""

import onnx_ir as ir

from trtcache_calibration.graph.constants import find_constants, read_constant
from trtcache_calibration.quantize.layers import has_weights


def read_scales(model: ir.Model) -> dict[str, float]:
    """The per-tensor scale of each INT8 activation, in subgraphs too. Of several for one tensor, the largest."""
    constants = find_constants(model)
    scales: dict[str, float] = {}
    for node in model.graph.all_nodes():
        activation = _int8_operand(node)
        if activation is None or activation in constants or not activation.name:
            continue
        scale = read_constant(node.inputs[1])
        if scale is not None and scale.size == 1:
            scales[activation.name] = max(float(scale.item()), scales.get(activation.name, 0.0))
    return scales


def count_layers(model: ir.Model) -> tuple[int, int]:
    """How many layers have weights, and how many of those have both their input and their weights dequantized."""
    constants = find_constants(model)
    layers = [node for node in model.graph.all_nodes() if has_weights(node, constants)]
    return len(layers), sum(all(_is_dequantized(value) for value in node.inputs[:2]) for node in layers)


def _is_dequantized(value: ir.Value | None) -> bool:
    node = None if value is None else value.producer()
    if node is not None and node.op_type in {"Identity", "Reshape", "Transpose"}:
        return _is_dequantized(node.inputs[0])
    return node is not None and node.op_type == "DequantizeLinear"


def _int8_operand(node: ir.Node) -> ir.Value | None:
    """The tensor that a node quantizes to INT8, or the INT8 input of the model that it dequantizes."""
    if len(node.inputs) < 2 or (operand := node.inputs[0]) is None:
        return None
    if node.op_type == "QuantizeLinear" and _quantizes_to_int8(node):
        return operand
    if node.op_type == "DequantizeLinear" and operand.is_graph_input() and operand.dtype == ir.DataType.INT8:
        return operand
    return None


def _quantizes_to_int8(node: ir.Node) -> bool:
    zero_point = read_constant(node.inputs[2]) if len(node.inputs) > 2 else None
    if zero_point is None:
        return node.attributes.get_int("output_dtype") == ir.DataType.INT8
    return zero_point.dtype.name == "int8"

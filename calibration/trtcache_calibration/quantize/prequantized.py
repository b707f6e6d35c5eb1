"""Reads the scales and counts the quantized layers of a model that already has Q/DQ nodes."""

import onnx_ir as ir

from trtcache_calibration.graph.constants import find_constants, read_constant
from trtcache_calibration.quantize.layers import has_weights


def read_scales(model: ir.Model) -> dict[str, float]:
    """Return the per-tensor scale of each INT8 activation, in subgraphs too. Of several scales, the largest counts."""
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
    """Count the layers with weights, and those among them that are quantized."""
    constants = find_constants(model)
    layers = [node for node in model.graph.all_nodes() if has_weights(node, constants)]
    return len(layers), sum(map(_is_quantized, layers))


def is_quantized(model: ir.Model) -> bool:
    return any(node.op_type.endswith("DequantizeLinear") for node in model.graph.all_nodes())


def _is_quantized(layer: ir.Node) -> bool:
    """Both operands must be quantized, unless the weights are quantized in blocks, as in INT4."""
    sources = [_dequantizer(value) for value in layer.inputs[:2]]
    return None not in sources or any(it is not None and it.attributes.get_int("block_size") for it in sources)


def _dequantizer(value: ir.Value | None) -> ir.Node | None:
    node = None if value is None else value.producer()
    if node is not None and node.op_type in {"Identity", "Reshape", "Transpose"}:
        return _dequantizer(node.inputs[0])
    return node if node is not None and node.op_type == "DequantizeLinear" else None


def _int8_operand(node: ir.Node) -> ir.Value | None:
    """Return the tensor that a node quantizes to INT8, or the INT8 graph input that it dequantizes."""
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

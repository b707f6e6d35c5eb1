"""Folding int32 biases to float. ONNX Runtime's quantizer stores biases in int32, which TensorRT cannot dequantize.

TensorRT takes a float bias beside quantized operands, and rescales it by itself. So no layer leaves INT8.
"""

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from trtcache_calibration.graph.constants import read_constant


def fold_int32_biases(model: ir.Model) -> None:
    """Replace each DequantizeLinear of an int32 constant by its result. The model is changed in place."""
    for node in list(model.graph.all_nodes()):
        if isinstance(graph := node.graph, ir.Graph) and (bias := _dequantized(node)) is not None:
            result, operands = node.outputs[0], dict.fromkeys(filter(None, node.inputs))
            folded = ir.val(result.name or "", const_value=ir.tensor(bias, name=result.name))
            result.replace_all_uses_with(folded)
            graph.remove(node, safe=True)
            graph.register_initializer(folded)
            for value in operands:
                if value.graph and value.is_initializer() and not (value.uses() or value.is_graph_output()):
                    del value.graph.initializers[value.name or ""]


def _dequantized(node: ir.Node) -> NDArray[np.generic] | None:
    """The result of a node that dequantizes an int32 constant, or None for any other node."""
    if node.op_type != "DequantizeLinear" or len(node.inputs) < 2 or node.attributes.get_int("block_size"):
        return None
    if (stored := node.inputs[0]) is None or stored.dtype != ir.DataType.INT32 or node.outputs[0].is_graph_output():
        return None
    values, scale = read_constant(stored), read_constant(node.inputs[1])
    zero = read_constant(node.inputs[2]) if len(node.inputs) > 2 and node.inputs[2] else np.zeros(())
    if values is None or scale is None or zero is None or zero.any():
        return None
    shape = [1] * values.ndim
    if scale.size > 1:
        axis = node.attributes.get_int("axis", 1)
        if not -values.ndim <= axis < values.ndim or values.shape[axis] != scale.size:
            return None
        shape[axis] = -1
    dtype = ir.DataType(wanted).numpy() if (wanted := node.attributes.get_int("output_dtype")) else scale.dtype
    return np.asarray(values.astype(np.float32) * scale.astype(np.float32).reshape(shape)).astype(dtype)

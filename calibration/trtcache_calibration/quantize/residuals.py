"""Finds the skip inputs of residual connections.

With its skip input in INT8, TensorRT can fuse a residual Add into the layers before it and pass INT8 between blocks.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from trtcache_calibration.graph.constants import find_constants
from trtcache_calibration.quantize.layers import CONVOLUTIONS, Layer


@dataclass(frozen=True)
class Residual:
    add: ir.Node
    skip_index: int  # which of its inputs bypasses the convolution
    convolution: Layer


def find_residuals(model: ir.Model, layers: Sequence[Layer]) -> Iterator[Residual]:
    constants = find_constants(model)
    depths = _depths(model.graph)
    convolutions = {layer.node: layer for layer in layers if layer.node.op_type in CONVOLUTIONS}
    for node in model.graph:
        if node.domain or node.op_type != "Add" or any(value in constants for value in node.inputs):
            continue
        # Where both inputs come from convolutions, the shallower is the projection on the skip path.
        for index in sorted((0, 1), key=lambda index: -depths.get(node.inputs[index], 0)):
            source = _source(node.inputs[index], constants)
            if source in convolutions:
                yield Residual(node, 1 - index, convolutions[source])
                break


def _depths(graph: ir.Graph) -> dict[ir.Value | None, int]:
    depths: dict[ir.Value | None, int] = {}
    for node in graph:
        depth = 1 + max((depths.get(value, 0) for value in node.inputs), default=0)
        depths.update(dict.fromkeys(node.outputs, depth))
    return depths


def _source(value: ir.Value | None, constants: set[ir.Value]) -> ir.Node | None:
    """The node that makes `value` for one consumer only, looking past the biases and batch norms fused into it."""
    while value is not None and len(value.uses()) == 1 and (node := value.producer()) is not None:
        activations = [operand for operand in node.inputs if operand not in constants]
        if node.op_type not in {"Add", "BatchNormalization", "Identity", "Mul"} or len(activations) != 1:
            return node
        value = activations[0]
    return None

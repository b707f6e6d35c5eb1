"""Rewrites a 16-bit graph so that ONNX Runtime on the CPU reproduces its rounding and overflow."""

import onnx_ir as ir

from trtcache_calibration.graph import operators
from trtcache_calibration.graph.editor import Editor
from trtcache_calibration.graph.operators import operator
from trtcache_calibration.graph.tensor_types import Types

_NARROW_TYPES = {ir.DataType.FLOAT16, ir.DataType.BFLOAT16}


def simulate(model: ir.Model) -> ir.Model:
    """Return a copy whose 16-bit nodes compute in float32 and then round, or overflow, to their 16-bit type.

    It rounds after every node, where TensorRT may round only after a fused group. Weights stay where they are.
    """
    model = model.clone()
    types, editor = Types(model), Editor(model)
    widened: dict[ir.Value, ir.Value] = {}

    def widen(value: ir.Value) -> ir.Value:
        if value not in widened:
            widened[value] = editor.cast(value, ir.DataType.FLOAT)
        return widened[value]

    for node in list(model.graph.all_nodes()):
        name = operator(node)
        if name not in operators.LOWERABLE | operators.SHAPE_READERS | {"Cast"}:
            continue  # Any other 16-bit node came with the original model, so it runs unchanged.
        for index, value in enumerate(node.inputs):
            if value is not None and types.dtype(value) in _NARROW_TYPES:
                node.replace_input_with(index, widen(value))
        for result in node.outputs:
            if (
                (dtype := types.dtype(result)) is None
                or dtype not in _NARROW_TYPES
                or name == "Cast"
                or not result.name
            ):
                continue
            if "output_dtype" in node.attributes:
                node.attributes["output_dtype"] = ir.AttrInt64("output_dtype", ir.DataType.FLOAT)
            readers = list(result.uses())
            narrow = editor.cast(result, dtype)
            for reader, index in readers:
                reader.replace_input_with(index, narrow)
            if result.is_graph_output():
                editor.move_output(result, narrow)
            result.type = None
            types.declare(narrow, dtype)
    return model

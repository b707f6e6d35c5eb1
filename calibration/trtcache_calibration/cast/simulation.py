"""Rewrites a 16-bit graph so that ONNX Runtime's CPU provider shows what the lower precision does to it."""

import onnx_ir as ir

from trtcache_calibration.cast import operators
from trtcache_calibration.cast.editor import Editor
from trtcache_calibration.cast.operators import operator
from trtcache_calibration.cast.tensor_types import Types

_LOW = {ir.DataType.FLOAT16, ir.DataType.BFLOAT16}


def simulate(model: ir.Model) -> ir.Model:
    """A copy whose 16-bit nodes compute in float32 and then round, or overflow, to their 16-bit type.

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
            continue  # what else is in 16 bits was so in the original, and runs as it does there
        for index, value in enumerate(node.inputs):
            if value is not None and types.dtype(value) in _LOW:
                node.replace_input_with(index, widen(value))
        for result in node.outputs:
            if (dtype := types.dtype(result)) is None or dtype not in _LOW or name == "Cast" or not result.name:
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

"""What a model's own make-up rules out, whatever the data."""

import onnx_ir as ir

from trtcache.errors import InvalidOptionsError
from trtcache_calibration.graph.constants import RANDOM_OPERATORS

_TYPES = {"fp16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16}


def require_own_precision(model: ir.Model, precision: str) -> None:
    """For a model with nothing in float32 to cast: it gives an engine in `precision` only if it is in that already."""
    values = [*model.graph.inputs, *(value for graph in model.graphs() for value in graph.initializers.values())]
    types: set[int | None] = {value.const_value.dtype if value.const_value else value.dtype for value in values}
    types |= {node.attributes.get_int("to") for node in model.graph.all_nodes() if node.op_type == "Cast"}
    if types & {*_TYPES.values(), ir.DataType.DOUBLE} != {_TYPES[precision]}:
        raise InvalidOptionsError(
            f"Nothing in this model can be cast to {precision.upper()}: it has no layer that computes in float32. "
            "Use fp32, which keeps the model's own types, or export the model in float32."
        )


def first_random_node(model: ir.Model) -> str | None:
    """With one of these, two runs differ whatever the precision."""
    return next((node.name for node in model.graph.all_nodes() if node.op_type in RANDOM_OPERATORS), None)

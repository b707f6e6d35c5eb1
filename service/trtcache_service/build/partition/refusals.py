"""Recognises nodes that must stay out of engines even if TensorRT parses them, as it would compute something else."""

import onnx
import onnx_ir as ir

from trtcache.graph.checks import IO_TYPES, SAME_AS_STANDARD
from trtcache.graph.quantization import INTEGER_OPERATORS, QDQ
from trtcache_calibration.graph.constants import read_constant
from trtcache_calibration.graph.facts import Fact, Facts

_SYMMETRIC = "TensorRT needs symmetric Q/DQ: QuantizeLinear and DequantizeLinear with an int8 zero point of 0"
_PASS_ON = {"Cast", "Expand", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}


def shadows_standard_operator(node: ir.Node) -> bool:
    """Returns whether a custom operator has a standard operator's name. TensorRT's parser would confuse the two."""
    is_custom = node.domain not in ("", "trt") and (node.domain, node.op_type) not in SAME_AS_STANDARD
    return is_custom and onnx.defs.has(node.op_type)


def exclusion_reason(node: ir.Node, facts: Facts) -> str | None:
    """Returns why TensorRT would build `node` incorrectly, or None if it would not."""
    if shadows_standard_operator(node):
        return f"TensorRT would take this operator of the domain {node.domain!r} for the standard one of that name"
    if node.op_type in INTEGER_OPERATORS:
        return _SYMMETRIC
    if node.op_type in QDQ and node.inputs and (fault := _asymmetry(node, facts)):
        return f"{_SYMMETRIC}; this has {fault}"
    return None


def has_unsupported_type(fact: Fact) -> bool:
    return fact.is_typed and fact.dtype not in IO_TYPES


def unsupported_type_reason(node: ir.Node, facts: Facts) -> str | None:
    """Returns a message if `node` uses a tensor type that TensorRT lacks, or else None.

    Weights are not checked, because the parser converts some of their types.
    """
    for value in (*node.inputs, *node.outputs):
        if value is None or value.is_initializer():
            continue
        if has_unsupported_type(fact := facts.get(value, Fact())):
            return f"TensorRT lacks the type of {value.name!r}, which is {fact.type_name}"
    return None


def _asymmetry(node: ir.Node, facts: Facts) -> str | None:
    """Describes what makes a Q/DQ node asymmetric (a non-zero zero point, or uint8), or returns None."""
    zero_point = node.inputs[2] if len(node.inputs) > 2 else None
    if zero_point is None and node.op_type == "QuantizeLinear":
        dtype: int | None = node.attributes.get_int("output_dtype") or ir.DataType.UINT8
    else:
        typed = zero_point or node.inputs[0]
        dtype = facts.get(typed, Fact()).dtype if typed else None
    if (offset := _first_nonzero(zero_point, facts)) is not None:
        return f"the zero point {offset}"
    return "uint8" if dtype == ir.DataType.UINT8 else None


def _first_nonzero(value: ir.Value | None, facts: Facts) -> object:
    while value is not None and facts.get(value, Fact()).data is None and not value.is_initializer():
        node = value.producer()
        if node is not None and node.op_type == "ConstantOfShape" and (fill := node.attributes.get_tensor("value")):
            return fill.numpy().item() or None
        value = node.inputs[0] if node is not None and node.op_type in _PASS_ON and node.inputs else None
    if value is None:
        return None
    array = read_constant(value) if value.is_initializer() else facts[value].array()
    return array[array != 0].flat[0] if array is not None and array.any() else None

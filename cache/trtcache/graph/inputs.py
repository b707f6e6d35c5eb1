"""Reads the names, types and shapes of a model's inputs."""

from onnx import TensorProto, TensorShapeProto, ValueInfoProto, helper

from trtcache.graph.live import LiveGraph, domain_of
from trtcache.graph.model import Model
from trtcache.graph.summary import Dim, InputSpec

# The index of the operand that holds a shape, by operator. The list is incomplete; the build asks TensorRT itself.
_SHAPE_OPERAND = {"Reshape": 1, "Expand": 1, "Tile": 1, "ConstantOfShape": 0, "Resize": 3}
_KEEPS_VALUES = ("Identity", "Cast", "Concat", "Squeeze", "Unsqueeze", "Add", "Sub", "Mul", "Div")


def input_specs(model: Model) -> tuple[InputSpec, ...]:
    declared = {value.name: value for value in model.proto.graph.input}
    shape_values = _shape_values(model.main.graph)
    return tuple(_spec(declared[name], name in shape_values) for name in model.main.graph.inputs)


def _spec(value: ValueInfoProto, feeds_a_shape: bool) -> InputSpec:
    tensor = value.type.tensor_type
    has_type = tensor.elem_type in helper.get_all_tensor_dtypes()
    return InputSpec(
        name=value.name,
        dtype=helper.tensor_dtype_to_np_dtype(tensor.elem_type).name if has_type else "unknown",
        shape=tuple(map(_dim, tensor.shape.dim)) if tensor.HasField("shape") else None,
        sets_a_shape=feeds_a_shape and tensor.elem_type in (TensorProto.INT32, TensorProto.INT64),
    )


def _dim(dim: TensorShapeProto.Dimension) -> Dim:
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return dim.dim_value
    return str(dim.dim_param) or None


def _shape_values(graph: LiveGraph) -> set[str]:
    """Returns the names of the tensors whose values are used as a shape, directly or through simple arithmetic."""
    names: set[str] = set()
    for node in reversed(graph.nodes):
        operator = node.proto.op_type
        if domain_of(node.proto.domain):
            continue
        if (operand := _SHAPE_OPERAND.get(operator)) is not None:
            names.update(node.inputs[operand : operand + 1])
        elif operator in _KEEPS_VALUES and names.intersection(node.outputs):
            names.update(node.inputs)
    return names

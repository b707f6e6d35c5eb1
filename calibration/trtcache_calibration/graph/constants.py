"""Tells a graph's constants from its activations, and reads constants."""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

RANDOM_OPERATORS = {
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
}
_SUBGRAPH_ATTRIBUTES = {ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS}


def find_constants(model: ir.Model) -> set[ir.Value]:
    """Return the initializers and all tensors that are computed only from initializers, in subgraphs too."""
    constants = {value for graph in model.graphs() for value in graph.initializers.values()}
    for node in model.graph.all_nodes():
        # A subgraph may read activations that are not among its node's inputs.
        has_subgraph = any(attribute.type in _SUBGRAPH_ATTRIBUTES for attribute in node.attributes.values())
        if has_subgraph or node.op_type in RANDOM_OPERATORS:
            continue
        if all(value is None or value in constants for value in node.inputs):
            constants.update(node.outputs)
    return constants


def read_constant(value: ir.Value | None) -> NDArray[Any] | None:
    """Read a stored tensor, also through Identity, Cast, Transpose and Reshape. Return None for any other value."""
    if value is None:
        return None
    if (tensor := ir.convenience.get_const_tensor(value)) is not None:
        return _read(tensor)
    node = value.producer()
    if node is None or node.domain or node.op_type not in {"Identity", "Cast", "Transpose", "Reshape"}:
        return None
    array = read_constant(node.inputs[0])
    if array is None:
        return None
    match node.op_type:
        case "Cast":
            return array.astype(ir.DataType(node.attributes["to"].as_int()).numpy())
        case "Transpose":
            return array.transpose(node.attributes.get_ints("perm"))
        case "Reshape":
            return _reshape(array, read_constant(node.inputs[1]))
    return array


def _read(tensor: ir.TensorProtocol) -> NDArray[Any]:
    if not isinstance(tensor, ir.ExternalTensor):
        return tensor.numpy()
    array = np.array(tensor.numpy())
    tensor.release()  # each mapped tensor holds a file descriptor, and a model may have thousands
    return array


def _reshape(array: NDArray[Any], shape: NDArray[Any] | None) -> NDArray[Any] | None:
    if shape is None:
        return None
    try:
        return array.reshape([size or array.shape[axis] for axis, size in enumerate(shape.tolist())])
    except (IndexError, ValueError):
        return None


def first_random_node(model: ir.Model) -> str | None:
    """Name a node that generates random numbers. The outputs of such a model cannot be compared between runs."""
    return next((node.name for node in model.graph.all_nodes() if node.op_type in RANDOM_OPERATORS), None)

"""Finds the number types in a model that not every GPU supports, such as FP8."""

from collections.abc import Iterator

from onnx import AttributeProto, GraphProto, TensorProto, defs

from trtcache.graph.live import LiveGraph, domain_of
from trtcache.graph.model import Model, function_defaults, function_id
from trtcache.precisions import NUMBER_TYPES, in_table_order

_BY_ONNX_TYPE = {it.onnx_type: it.name for it in NUMBER_TYPES.values()}
_TYPE_ATTRIBUTES = frozenset(("to", "dtype", "output_dtype", "output_datatype", "scale_type", "precision"))
# TensorRT's own quantization operators often state their type only in their name.
_BY_OPERATOR_PREFIX = {"TRT_FP8": "fp8", "TRT_MXFP8": "fp8", "TRT_INT4": "int4", "TRT_FP4": "fp4"}


def number_types(model: Model) -> tuple[str, ...]:
    """Returns the names of the special number types, such as fp8, that the model's live nodes and weights use."""
    found = {_BY_ONNX_TYPE.get(tensor.data_type) for tensor in model.tensors()}
    graphs = [graph for body in model.bodies for graph in body.graph.walk()]
    attributes = [it for body in model.bodies for it in function_defaults(body)]
    attributes += [it for graph in graphs for node in graph.nodes for it in node.attributes]
    found.update(map(_BY_ONNX_TYPE.get, _attribute_types(attributes)))
    found.update(map(_BY_ONNX_TYPE.get, _input_types(model.main.graph)))
    for operator in {node.proto.op_type for graph in graphs for node in graph.nodes}:
        found.update(name for prefix, name in _BY_OPERATOR_PREFIX.items() if operator.startswith(prefix))
    return in_table_order(found)


def fp16_removes_bf16(model: Model) -> bool:
    """Whether a conversion to FP16 removes all BF16. It keeps the types of inputs, outputs and custom operators."""
    main = model.main.graph
    assert isinstance(main.proto, GraphProto)
    interface = {*_input_types(main), *(value.type.tensor_type.elem_type for value in main.proto.output)}
    nodes = (node.proto for body in model.bodies for graph in body.graph.walk() for node in graph.nodes)
    return interface.isdisjoint((TensorProto.BFLOAT16, TensorProto.UNDEFINED)) and all(
        function_id(node) in model.functions or (not domain_of(node.domain) and defs.has(node.op_type))
        for node in nodes
    )


def _attribute_types(attributes: list[AttributeProto]) -> list[int]:
    """Returns the ONNX element types that attributes such as Cast's `to` name.

    A function can receive a type from its caller under any attribute name, so attribute references are followed.
    """
    names = set(_TYPE_ATTRIBUTES)
    references = [it for it in attributes if it.ref_attr_name]
    while passed := {it.ref_attr_name for it in references if it.name in names} - names:
        names |= passed
    return [it.i for it in attributes if it.name in names]


def _input_types(graph: LiveGraph) -> Iterator[int]:
    assert isinstance(graph.proto, GraphProto)
    inputs = set(graph.inputs)
    return (value.type.tensor_type.elem_type for value in graph.proto.input if value.name in inputs)

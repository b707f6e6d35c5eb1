"""Rewrites a model in canonical form, which holds only what the graph hash covers.

Engines are built from this form, so nothing that the hash ignores can change an engine. The one exception is
whether the name of an axis is a placeholder, which is a part of the key by itself.
"""

import itertools
from collections.abc import Mapping

import numpy as np
import onnx
from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    ValueInfoProto,
    helper,
    numpy_helper,
)

from trtcache.errors import InvalidModelError
from trtcache.graph.limits import RANK
from trtcache.graph.live import LiveGraph, LiveNode, Weight, domain_of
from trtcache.graph.model import Body, Model, function_defaults
from trtcache.graph.sizes import check_decoded_weights
from trtcache.graph.skeleton import INLINE_BYTES, set_external_data
from trtcache.graph.summary import is_placeholder
from trtcache.graph.weights import Weights, byte_size, external_span, holds_varints

_IR_VERSION = 10  # This ONNX IR version has function overloads, and every supported runtime reads it.


def canonical_proto(
    model: Model, weights: Weights, new_locations: Mapping[str, str], *, decode: bool = True
) -> ModelProto:
    """Returns the model without unused nodes, in canonical order, with its large weights as external data.

    `new_locations` maps each external-data location to the location to write. Sparse weights and large varint lists are
    decoded into the result, which can take gigabytes. With `decode=False` they get no values, and the result is good
    only for looking up names.
    """
    check_decoded_weights(model)
    writer = _Writer(model, weights, new_locations, decode)
    proto = ModelProto(ir_version=_IR_VERSION, producer_name="trtcache")
    writer.graph(model.main.graph, model.main, proto.graph)
    for body in model.functions.values():
        writer.function(body, proto.functions.add())
    proto.opset_import.extend(_used_opsets(model.main, model.main))
    return proto


def _used_opsets(body: Body, main: Body) -> list[onnx.OperatorSetIdProto]:
    """Returns the opset imports for the operator domains that a graph or function actually uses."""
    operators: dict[str, set[str]] = {"": set()}
    for graph in body.graph.walk():
        for node in graph.nodes:
            operators.setdefault(domain_of(node.proto.domain), set()).add(node.proto.op_type)
    opsets = []
    for domain in sorted(filter(body.opsets.__contains__, operators)):
        own = body.opsets[domain]
        outer = main.opsets.get(domain, own)
        # A function can be inlined only if it has the model's opset version. ONNX allows a different version if the
        # function's operators are the same in both, so use the model's version in that case.
        agree = all(
            _since_version(name, own, domain) == _since_version(name, outer, domain) for name in operators[domain]
        )
        opsets.append(helper.make_opsetid(domain, outer if agree else own))
    return opsets


def _since_version(operator: str, version: int, domain: str) -> int:
    """Returns the opset version that last changed a standard operator, or `version` for a custom operator."""
    is_standard = onnx.defs.has(operator, version, domain)
    return onnx.defs.get_schema(operator, version, domain).since_version if is_standard else version


def _name_and_type(value: ValueInfoProto) -> ValueInfoProto:
    """Returns a copy of a value's name and type, without annotations and with unknown sizes in one form."""
    bare = ValueInfoProto(name=value.name)
    if value.type.WhichOneof("value"):
        bare.type.CopyFrom(value.type)
        bare.type.ClearField("denotation")
    for dim in bare.type.tensor_type.shape.dim:
        dim.ClearField("denotation")
        if dim.dim_value < 0 or not (dim.HasField("dim_value") or dim.dim_param) or is_placeholder(dim.dim_param):
            dim.Clear()
        elif not isinstance(dim.dim_param, str):  # protobuf hands over bytes where a name is not UTF-8
            dim.dim_param = str(dim.dim_param)
    return bare


def _add_outputs(function: LiveGraph, out: FunctionProto) -> None:
    """Writes a function's outputs, adding an Identity node for each output that repeats an input or another output.

    Inlining renames a value after the function's output, and without the Identity it could rename a model input.
    """
    names = {name for graph in function.walk() for name in (*graph.inputs, *graph.weights)}
    names.update(name for graph in function.walk() for node in graph.nodes for name in node.outputs)
    unused_names = itertools.filterfalse(names.__contains__, (f"output_{number}" for number in itertools.count()))
    taken = set(function.inputs)
    for name in function.outputs:
        out.output.append(next(unused_names) if name in taken else name)
        if name in taken:
            out.node.append(helper.make_node("Identity", [name], out.output[-1:]))
        taken.add(name)


class _Writer:
    """Copies the live nodes and weights of a model into the protobuf messages of its canonical form."""

    def __init__(self, model: Model, weights: Weights, new_locations: Mapping[str, str], decode: bool) -> None:
        self._model = model
        self._weights = weights
        self._new_locations = new_locations
        self._decode = decode

    def graph(self, live: LiveGraph, body: Body, out: GraphProto) -> None:
        assert isinstance(live.proto, GraphProto)
        out.name = "graph"
        declared = {value.name: value for value in live.proto.input}
        out.input.extend(_name_and_type(declared[name]) for name in live.inputs)
        out.output.extend(map(_name_and_type, live.proto.output))
        out.initializer.extend(self._dense(name, weight) for name, weight in live.weights.items())
        self._nodes(live, body, out)

    def function(self, body: Body, out: FunctionProto) -> None:
        function = body.graph.proto
        assert isinstance(function, FunctionProto)
        out.name, out.domain, out.overload = function.name, domain_of(function.domain), function.overload
        out.input.extend(body.graph.inputs)
        out.attribute.extend(sorted(function.attribute))
        out.opset_import.extend(_used_opsets(body, self._model.main))
        for default in function_defaults(body):
            self._attribute(default, out.attribute_proto.add())
        for name, weight in body.graph.weights.items():
            out.node.append(helper.make_node("Constant", [], [name], value=self._dense(name, weight)))
        self._nodes(body.graph, body, out)
        _add_outputs(body.graph, out)

    def _nodes(self, live: LiveGraph, body: Body, out: GraphProto | FunctionProto) -> None:
        declared = {value.name: value for value in live.proto.value_info}
        for node in live.nodes:
            self._node(node, body, out.node.add())
            if declared and self._model.is_custom(body, node.proto):
                out.value_info.extend(_name_and_type(declared[name]) for name in node.outputs if name in declared)

    def _node(self, node: LiveNode, body: Body, out: NodeProto) -> None:
        # TensorRT gives an unnamed node the same name.
        out.name = node.proto.name or f"node_of_{next(filter(None, node.outputs))}"
        out.op_type, out.domain, out.overload = node.proto.op_type, domain_of(node.proto.domain), node.proto.overload
        out.input.extend(node.inputs)
        out.output.extend(node.outputs)
        for attribute in node.attributes:
            subgraphs = node.subgraphs.get(attribute.name)
            if subgraphs is None:
                self._attribute(attribute, out.attribute.add())
                continue
            copy = out.attribute.add(name=attribute.name, type=attribute.type)
            for subgraph in subgraphs:
                self.graph(subgraph, body, copy.g if attribute.HasField("g") else copy.graphs.add())

    def _attribute(self, attribute: AttributeProto, out: AttributeProto) -> None:
        out.CopyFrom(attribute)
        out.ClearField("doc_string")
        for tensor in [*out.tensors, *([out.t] if out.HasField("t") else [])]:
            tensor.CopyFrom(self._dense("", tensor))
        if attribute.HasField("sparse_tensor") or attribute.sparse_tensors:
            raise InvalidModelError(f"TensorRT cannot take the sparse attribute {attribute.name!r}. Make it dense.")

    def _dense(self, name: str, weight: Weight) -> TensorProto:
        """Returns a weight as a dense tensor: a reference to external data if it is large, and otherwise inline."""
        if isinstance(weight, onnx.SparseTensorProto):
            if self._decode:
                return self._densify(name, weight)
            return TensorProto(name=name, data_type=weight.values.data_type, dims=weight.dims)
        tensor = TensorProto(name=name, data_type=weight.data_type, dims=weight.dims)
        if weight.data_type == TensorProto.STRING:
            tensor.string_data.extend(weight.string_data)
        elif (
            weight.data_location == TensorProto.EXTERNAL
            and byte_size(weight) > INLINE_BYTES
            and not holds_varints(weight)
        ):
            location, offset, length = external_span(weight)
            set_external_data(tensor, self._new_locations[location], offset, length)
        elif self._decode or not holds_varints(weight):
            tensor.raw_data = self._weights.bytes_of(weight)
        return tensor

    def _densify(self, name: str, sparse: onnx.SparseTensorProto) -> TensorProto:
        """Converts a sparse weight to a dense tensor, because TensorRT's parser cannot read sparse weights."""
        values, indices = self._weights.array_of(sparse.values), self._weights.array_of(sparse.indices)
        shape = tuple(sparse.dims)
        damaged = InvalidModelError(
            f"The sparse weight {name!r} is damaged: its indices do not fit its values or its shape. "
            "Export the model again."
        )
        fits = indices.dtype.kind == "i" and indices.shape in (values.shape, (*values.shape, len(shape)))
        if not fits or values.ndim != 1 or len(shape) > RANK.maximum or min(shape, default=0) < 0:
            raise damaged
        try:
            dense = np.zeros(shape, values.dtype)
            if values.size:
                positions = indices.astype(np.int64)
                flat = np.ravel_multi_index(tuple(positions.T), shape) if positions.ndim == 2 else positions
                if flat.min() < 0:
                    raise damaged
                dense.reshape(-1)[flat] = values
        except (ValueError, IndexError) as error:
            raise damaged from error
        return numpy_helper.from_array(dense, name)

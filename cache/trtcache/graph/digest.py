"""Computes the graph hash: BLAKE3 over everything in a model that can change the engine.

The bytes that are hashed are a released format. Changing them requires a new SCHEME and changes every cache key.
"""

import struct
from collections import ChainMap
from dataclasses import dataclass
from typing import Final

from blake3 import blake3
from onnx import AttributeProto, FunctionProto, GraphProto, SparseTensorProto, TensorProto, TensorShapeProto, TypeProto

from trtcache.errors import InvalidModelError
from trtcache.graph.live import LiveGraph, LiveNode, Weight
from trtcache.graph.model import Body, Model, function_defaults, function_id, weights_in
from trtcache.graph.summary import SCHEME
from trtcache.graph.weights import Weights

_SINGLE_MESSAGES: Final = ("t", "g", "sparse_tensor", "tp")

_Scope = ChainMap[str, int]


@dataclass(frozen=True)
class GraphDigests:
    """A model's graph hash, together with separate hashes of its names and of its structure."""

    graph_hash: str
    tensor_names: str  # Hash of the intermediate tensors' names, which calibration tables refer to.
    node_names: str  # Hash of the node names, which appear in the engine info.
    # Hash without the weights' values, which identifies fine-tunes of one graph. It is not part of any key.
    structure: str


class _FieldHasher:
    """Hashes labelled, length-prefixed fields, so that different sequences of fields never give the same bytes."""

    def __init__(self) -> None:
        self._hasher = blake3()
        self.without_values = blake3()
        self._pending: list[bytes] = []

    def add(self, label: bytes, value: bytes = b"") -> None:
        self._pending.append(b"%b:%d:%b" % (label, len(value), value))
        if len(self._pending) > 4096:
            self._flush()

    def values(self, label: bytes, value: bytes) -> None:
        """Adds weight values to the main hash, and leaves them out of the `without_values` hash."""
        self._flush()
        self._hasher.update(b"%b:%d:%b" % (label, len(value), value))

    def text(self, label: bytes, value: str) -> None:
        if not isinstance(value, str):  # protobuf hands over bytes where a name is not UTF-8
            raise InvalidModelError(f"The name {value!r} is not UTF-8. The file is damaged; export the model again.")
        self.add(label, value.encode())

    def ints(self, label: bytes, *values: int) -> None:
        self.add(label, struct.pack(f"<{len(values)}q", *values))

    def hexdigest(self) -> str:
        self._flush()
        return self._hasher.hexdigest()

    def _flush(self) -> None:
        self._hasher.update(fields := b"".join(self._pending))
        self.without_values.update(fields)
        self._pending.clear()


def digest_model(model: Model, weights: Weights) -> GraphDigests:
    """Hashes a model's live graph and weights."""
    return _GraphHasher(model, weights).digests()


class _GraphHasher:
    """Walks a model's live graph in canonical order and feeds each element to the hashes."""

    def __init__(self, model: Model, weights: Weights) -> None:
        self._model = model
        self._weights = weights
        self._body = model.main
        self._out = _FieldHasher()
        self._tensor_names = _FieldHasher()
        self._node_names = _FieldHasher()
        self._value_count = 0
        self._symbols: dict[object, int] = {}

    def digests(self) -> GraphDigests:
        main = self._model.main
        self._out.ints(b"trtcache-graph-scheme", SCHEME)
        self._out.ints(b"opset", main.opsets.get("", -1))
        for label, names in ((b"input-name", main.graph.inputs), (b"output-name", main.graph.outputs)):
            for name in names:
                self._out.text(label, name)
        self._graph(main.graph, ChainMap())
        for identity, body in self._model.functions.items():
            self._function(identity, body)
        hashers = (self._out, self._tensor_names, self._node_names, self._out.without_values)
        return GraphDigests(*(hasher.hexdigest() for hasher in hashers))

    def _function(self, identity: tuple[str, ...], body: Body) -> None:
        self._body = body
        for part in identity:
            self._out.text(b"function", part)
        assert isinstance(body.graph.proto, FunctionProto)
        for name in sorted(body.graph.proto.attribute, key=str):
            self._out.text(b"takes", name)
        for default in function_defaults(body):
            self._attribute(default)
        self._graph(body.graph, ChainMap())

    def _graph(self, graph: LiveGraph, outer: _Scope) -> None:
        scope = outer.new_child({"": -1})
        self._out.ints(b"graph", len(graph.inputs), len(graph.outputs))
        if isinstance(graph.proto, GraphProto):
            input_types = {value.name: value.type for value in graph.proto.input}
            for declared in [input_types[name] for name in graph.inputs] + [v.type for v in graph.proto.output]:
                self._type(declared)
        for name in graph.inputs:
            self._define(name, scope)
        for name, weight in graph.weights.items():
            self._weight(weight)
            self._define(name, scope)
        inner_types = {value.name: value.type for value in graph.proto.value_info}
        for node in graph.nodes:
            self._node(node, scope, inner_types)
        self._out.ints(b"outputs", *(scope[name] for name in graph.outputs))

    def _define(self, name: str, scope: _Scope) -> None:
        # Tensors are identified by sequence number, not by a hash of how they are computed, because one RandomNormal
        # node that is used twice differs from two identical nodes.
        if name:
            self._tensor_names.text(b"tensor", name)
            scope[name] = self._value_count
        self._value_count += 1

    def _node(self, node: LiveNode, scope: _Scope, inner_types: dict[str, TypeProto]) -> None:
        out = self._out
        domain, operator, overload = function_id(node.proto)
        out.text(b"node", operator)
        out.text(b"domain", domain)
        out.text(b"overload", overload)
        out.ints(b"version", self._body.opsets.get(domain, -1))
        out.ints(b"inputs", *[scope[name] for name in node.inputs])
        out.add(b"makes", bytes(map(bool, node.outputs)))
        self._node_names.text(b"node", node.proto.name)
        for attribute in node.attributes:
            self._attribute(attribute)
            for subgraph in node.subgraphs.get(attribute.name, ()):
                self._graph(subgraph, scope)
        # A custom operator's output types cannot be inferred, so the types that the model declares are hashed.
        if inner_types and self._model.is_custom(self._body, node.proto):
            for index, name in enumerate(node.outputs):
                if name in inner_types:
                    out.ints(b"declared", index)
                    self._type(inner_types[name])
        for name in node.outputs:
            self._define(name, scope)

    def _attribute(self, attribute: AttributeProto) -> None:
        out = self._out
        out.text(b"attribute", attribute.name)
        out.ints(b"kind", attribute.type)
        if attribute.ref_attr_name:
            out.text(b"refers-to", attribute.ref_attr_name)
        # Hash every value field, whatever type the attribute declares. ONNX reads an absent scalar as zero.
        out.add(b"scalars", struct.pack("<fq", attribute.f, attribute.i) + attribute.s)
        for member in _SINGLE_MESSAGES:  # A single value must hash differently from a list of one value.
            if attribute.HasField(member):
                out.text(b"single", member)
        if attribute.ints:
            out.ints(b"ints", *attribute.ints)
        if attribute.floats:
            out.add(b"floats", struct.pack(f"<{len(attribute.floats)}f", *attribute.floats))
        for value in attribute.strings:
            out.add(b"string", value)
        for weight in weights_in(attribute):
            self._weight(weight)
        for declared in [attribute.tp, *attribute.type_protos] if attribute.HasField("tp") else attribute.type_protos:
            self._type(declared)

    def _weight(self, weight: Weight) -> None:
        if isinstance(weight, SparseTensorProto):
            self._out.ints(b"sparse", *weight.dims)
            self._weight(weight.values)
            self._weight(weight.indices)
            return
        self._out.ints(b"weight", weight.data_type, *weight.dims)
        if weight.data_type == TensorProto.STRING:
            for value in weight.string_data:
                self._out.add(b"string", value)
            return
        self._out.values(b"bytes", self._weights.digest_of(weight))

    def _type(self, declared: TypeProto) -> None:
        kind = declared.WhichOneof("value")
        self._out.text(b"type", kind or "")
        if kind in ("tensor_type", "sparse_tensor_type"):
            tensor = getattr(declared, kind)
            self._out.ints(b"element", tensor.elem_type)
            if tensor.HasField("shape"):
                self._out.ints(b"shape", *map(self._dimension, tensor.shape.dim))
        elif kind in ("sequence_type", "optional_type"):
            self._type(getattr(declared, kind).elem_type)
        elif kind == "map_type":
            self._out.ints(b"key", declared.map_type.key_type)
            self._type(declared.map_type.value_type)
        elif kind == "opaque_type":
            self._out.text(b"opaque", declared.opaque_type.domain)
            self._out.text(b"opaque", declared.opaque_type.name)

    def _dimension(self, dim: TensorShapeProto.Dimension) -> int:
        """Encodes a dimension as its fixed size, or as a negative number that all dimensions of the same name share."""
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return dim.dim_value
        return -1 - self._symbols.setdefault(dim.dim_param or object(), len(self._symbols))

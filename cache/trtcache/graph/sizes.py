"""Rejects a model whose file is small, but which would be huge with its tensors allocated or its functions inlined."""

import math
from collections import Counter
from dataclasses import dataclass, field

from onnx import SparseTensorProto

from trtcache.errors import InvalidModelError
from trtcache.graph import limits
from trtcache.graph.live import LiveGraph, LiveNode
from trtcache.graph.model import FunctionId, Model, function_defaults, function_id
from trtcache.graph.weights import BITS, byte_size, holds_varints

MAX_DENSE_BYTES = 2**30  # sparse weights are made dense in memory

_NAME_OVERHEAD = 32  # estimated bytes that inlining adds to a node's name, besides the caller's name
_INLINED = "With its functions inlined, the model"


def check_sizes(model: Model) -> None:
    _check_interface(model)
    check_decoded_weights(model)
    if model.functions:
        _InlinedSizeCheck(model).check()


def _check_interface(model: Model) -> None:
    graph = model.main.graph
    limits.INTERFACE.check(len(graph.inputs) + len(graph.outputs))
    inputs = set(graph.inputs)
    declared = [("input", value) for value in model.proto.graph.input if value.name in inputs]
    for role, value in declared + [("output", value) for value in model.proto.graph.output]:
        tensor, subject = value.type.tensor_type, f"The {role} {value.name!r}"
        limits.RANK.check(len(tensor.shape.dim), subject)
        elements = math.prod(max(dim.dim_value, 1) for dim in tensor.shape.dim)  # a dynamic axis counts as 1
        limits.TENSOR_BYTES.check(elements * BITS.get(tensor.elem_type, 8) // 8, subject)


def check_decoded_weights(model: Model) -> None:
    """Rejects a model whose sparse and varint-encoded weights are too large to decode into memory.

    These weights cannot be referenced as external data, so the canonical model has to contain them.
    """
    dense_bytes = sparse_bytes = 0
    for weight in model.stored_weights:
        # A weight with too many axes is skipped here, and rejected as damaged when it is read.
        if isinstance(weight, SparseTensorProto) and len(weight.dims) <= limits.RANK.maximum:
            element_bytes = max(1, BITS.get(weight.values.data_type, 64) // 8)
            dense_bytes += max(0, math.prod(weight.dims)) * element_bytes
            sparse_bytes += byte_size(weight.values) + byte_size(weight.indices)
            if dense_bytes > MAX_DENSE_BYTES:
                raise InvalidModelError(
                    f"With {weight.values.name!r} the sparse weights need {dense_bytes:,} bytes when dense; the limit "
                    f"is {MAX_DENSE_BYTES:,}. Store them dense, as external data."
                )
    varint_bytes = sum(map(byte_size, filter(holds_varints, model.tensors())))
    limits.DECODED_BYTES.check(dense_bytes + sparse_bytes + varint_bytes)


@dataclass
class _InlinedSize:
    """The size that a graph or function would have with all its function calls inlined."""

    counts: Counter[limits.Limit] = field(default_factory=Counter)
    uses: Counter[str] = field(default_factory=Counter)  # how often each of the function's attributes is copied
    call_depth: int = 0  # deepest nesting of the function calls inside it
    subgraph_depth: int = 0


class _InlinedSizeCheck:
    """Checks the size limits against the model as it would be after inlining, without inlining anything."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._functions: dict[FunctionId, _InlinedSize] = {}

    def check(self) -> None:
        for identity in reversed(self._model.callers_first):
            body = self._model.functions[identity]
            self._functions[identity] = expansion = self._expand(body.graph)
            for default in function_defaults(body):
                expansion.counts[limits.ATTRIBUTES] += 1
                expansion.counts[limits.GRAPH_BYTES] += default.ByteSize() * expansion.uses[default.name]
        self._expand(self._model.main.graph)

    def _expand(self, graph: LiveGraph) -> _InlinedSize:
        total = _InlinedSize()
        total.counts[limits.GRAPH_BYTES] = graph.proto.ByteSize()
        self._add_graph(graph, total, 0)
        for limit, count in total.counts.items():
            limit.check(count, _INLINED)
        limits.CALL_DEPTH.check(total.call_depth)
        limits.SUBGRAPH_DEPTH.check(total.subgraph_depth, _INLINED)
        return total

    def _add_graph(self, graph: LiveGraph, total: _InlinedSize, depth: int) -> None:
        total.subgraph_depth = max(total.subgraph_depth, depth)
        total.counts[limits.NODES] += len(graph.nodes)
        total.counts[limits.TENSORS] += len(graph.weights)
        total.counts[limits.LINKS] += len(graph.inputs) + len(graph.outputs)
        for node in graph.nodes:
            total.counts[limits.LINKS] += len(node.inputs) + len(node.outputs)
            total.counts[limits.ATTRIBUTES] += len(node.attributes)
            if callee := self._functions.get(function_id(node.proto)):
                self._add_call(node, callee, total, depth)
            else:
                total.uses.update(attribute.ref_attr_name for attribute in node.attributes if attribute.ref_attr_name)
            for subgraphs in node.subgraphs.values():
                for subgraph in subgraphs:
                    total.counts[limits.GRAPHS] += 1
                    self._add_graph(subgraph, total, depth + 1)

    def _add_call(self, node: LiveNode, callee: _InlinedSize, total: _InlinedSize, depth: int) -> None:
        total.counts.update(callee.counts)
        # An inlined node's name includes the names of the calls that it came from.
        total.counts[limits.GRAPH_BYTES] += callee.counts[limits.NODES] * (len(node.proto.name) + _NAME_OVERHEAD)
        total.call_depth = max(total.call_depth, callee.call_depth + 1)
        total.subgraph_depth = max(total.subgraph_depth, callee.subgraph_depth + depth)
        for attribute in node.attributes:
            if attribute.ref_attr_name:
                total.uses[attribute.ref_attr_name] += callee.uses[attribute.name]
            else:
                total.counts[limits.GRAPH_BYTES] += attribute.ByteSize() * callee.uses[attribute.name]

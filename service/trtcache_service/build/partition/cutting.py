"""Extracts a subset of a model's nodes as a standalone ONNX model."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

import onnx
import onnx_ir as ir

from trtcache.parts import Group, Tensor
from trtcache_calibration.graph.facts import Fact, Facts
from trtcache_calibration.graph.operators import SHAPE_READERS
from trtcache_calibration.graph.single_nodes import subgraphs


@dataclass(frozen=True)
class Cut:
    """A subset of a model's nodes, with the weights and inputs that they read and the outputs that they give."""

    nodes: tuple[ir.Node, ...]  # in the model's order
    weights: tuple[ir.Value, ...]
    inputs: tuple[ir.Value, ...]
    outputs: tuple[ir.Value, ...]

    def group(self, facts: Facts, copied: Collection[ir.Node]) -> Group:
        """Describes the cut for an analysis report. The `copied` nodes are left out of its node count."""
        return Group(
            nodes=[node.name or "" for node in self.nodes],
            node_count=sum(node not in copied for node in self.nodes),
            inputs=[_tensor(value, facts) for value in self.inputs],
            outputs=[_tensor(value, facts) for value in self.outputs],
        )


class Cutter:
    """Extracts subsets of one model's nodes. It indexes subgraphs too, so that their nodes can be tried separately."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.positions = {node: place for place, node in enumerate(model.graph.all_nodes())}
        self.reads = {node: _reads(node) for node in self.positions}
        self.readers: dict[ir.Value, list[ir.Node]] = {}  # consumers of each tensor, in the main graph only
        for node in model.graph:
            for value in self.reads[node]:
                self.readers.setdefault(value, []).append(node)
        self._protos: dict[ir.Node, onnx.NodeProto] = {}

    def gather(self, own: Iterable[ir.Node], *copied: Collection[ir.Node]) -> Cut:
        """Returns a cut of the `own` nodes and any `copied` nodes that they depend on. The cut has no outputs yet."""
        nodes = set(own)
        pending = list(nodes)
        while pending:
            for value in self.reads[pending.pop()]:
                source = value.producer()
                if source is not None and source not in nodes and any(source in each for each in copied):
                    nodes.add(source)
                    pending.append(source)
        ordered = sorted(nodes, key=self.positions.__getitem__)
        outer = dict.fromkeys(value for node in ordered for value in self.reads[node] if value.producer() not in nodes)
        weights = tuple(value for value in outer if value.is_initializer())
        return Cut(tuple(ordered), weights, tuple(value for value in outer if not value.is_initializer()), ())

    def alone(self, node: ir.Node, copied: Collection[ir.Node]) -> Cut:
        """Returns a cut of one node and the `copied` nodes that it depends on, with the node's results as outputs."""
        cut = self.gather([node], copied)
        return Cut(cut.nodes, cut.weights, cut.inputs, tuple(value for value in node.outputs if value.name))

    def with_unused_as_outputs(self, cut: Cut) -> Cut:
        """Returns `cut` with its unconsumed results as outputs, so that TensorRT cannot drop any node as unused."""
        read = {value for node in cut.nodes if node.op_type not in SHAPE_READERS for value in self.reads[node]}
        results = (value for node in cut.nodes for value in node.outputs)
        outputs = tuple(it for it in results if it.is_graph_output() or (it.uses() and it not in read))
        return Cut(cut.nodes, cut.weights, cut.inputs, outputs)

    def proto(self, cut: Cut, facts: Facts) -> onnx.ModelProto:
        """Serialises a cut as an ONNX model. Large weights stay in their external-data files."""
        proto = onnx.ModelProto(ir_version=self.model.ir_version, producer_name="trtcache")
        graph = proto.graph
        graph.name = "graph"
        outputs, domains = set(cut.outputs), {""}
        for node in cut.nodes:
            graph.node.append(self._node(node))
            domains.update(it.domain for it in (node, *inner_nodes(node)))
            declared = (value for value in node.outputs if value.type is not None and value not in outputs)
            graph.value_info.extend(ir.serde.serialize_value(it) for it in declared if not it.is_graph_output())
        for value in cut.weights:
            assert value.const_value is not None
            ir.serde.serialize_tensor_into(graph.initializer.add(), value.const_value)
            graph.initializer[-1].name = value.name or ""
        for values, field in ((cut.inputs, graph.input), (cut.outputs, graph.output)):
            for value in values:
                fact = facts.get(value, Fact())
                field.add(name=value.name, type=fact.type_proto() if fact.is_typed else None)
        for domain, version in sorted(self.model.opset_imports.items()):
            if domain in domains:
                proto.opset_import.add(domain=domain, version=version)
        return proto

    def _node(self, node: ir.Node) -> onnx.NodeProto:
        if node not in self._protos:
            self._protos[node] = ir.serde.serialize_node(node)
        return self._protos[node]


def inner_nodes(node: ir.Node) -> list[ir.Node]:
    return [inner for graph in subgraphs(node) for inner in graph.all_nodes()]


def _reads(node: ir.Node) -> list[ir.Value]:
    """Returns the tensors that a node reads: its inputs, and the outer tensors that its subgraphs use."""
    values = [value for value in node.inputs if value is not None]
    for graph in subgraphs(node):
        used = [*(value for inner in graph for value in _reads(inner)), *graph.outputs]
        own = {*graph.inputs, *graph.initializers.values(), *(value for inner in graph for value in inner.outputs)}
        values += [value for value in used if value not in own]
    return list(dict.fromkeys(values))


def _tensor(value: ir.Value, facts: Facts) -> Tensor:
    fact = facts.get(value, Fact())
    return Tensor(name=value.name or "", dtype=fact.type_name, shape=None if fact.shape is None else list(fact.shape))

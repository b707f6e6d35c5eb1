"""Orders a graph's nodes into as few stages as possible, which alternate between TensorRT and ONNX Runtime."""

from collections.abc import Collection, Container
from dataclasses import dataclass

import onnx_ir as ir

from trtcache.graph.quantization import QDQ
from trtcache_calibration.graph.facts import SIZE_TYPES, Fact, Facts, Type
from trtcache_calibration.graph.operators import SHAPE_READERS
from trtcache_calibration.graph.single_nodes import is_computable
from trtcache_service.build.partition.cutting import Cut, Cutter

# TensorRT accepts these types as engine inputs and outputs without converting them.
BOUNDARY_TYPES = {*SIZE_TYPES, Type.FLOAT, Type.FLOAT16, Type.BFLOAT16, Type.INT8, Type.UINT8, Type.BOOL}


@dataclass(frozen=True)
class Stage:
    """A group of nodes that becomes one part of a split model, either an engine or an ONNX model."""

    is_engine: bool
    cut: Cut


def copied_nodes(cutter: Cutter, facts: Facts, excluded: Container[ir.Node]) -> set[ir.Node]:
    """Returns the nodes that are duplicated into every stage that uses their results.

    They are constant expressions, shape arithmetic and Q/DQ nodes. Duplicating them keeps constants constant, keeps
    shape tensors from becoming engine inputs, and keeps Q/DQ next to its layer.
    """
    copied: set[ir.Node] = set()
    constants = {value for graph in cutter.model.graphs() for value in graph.initializers.values()}
    sizes: set[ir.Value] = set()
    for node in cutter.positions:
        if node in excluded:
            continue
        reads, is_qdq = cutter.reads[node], node.op_type in QDQ
        if (is_computable(node) or is_qdq) and constants.issuperset(reads):
            constants.update(node.outputs)
        elif is_qdq:
            if not constants.issuperset(reads[1:]):
                continue
        elif is_computable(node) and (
            node.op_type in SHAPE_READERS
            or (
                all(value in sizes or value in constants for value in reads)
                and all(facts.get(value, Fact()).is_small for value in node.outputs)
            )
        ):
            sizes.update(node.outputs)
        else:
            continue
        copied.add(node)
    return copied


def arrange(cutter: Cutter, copied: Collection[ir.Node], excluded: Container[ir.Node], min_nodes: int) -> list[Stage]:
    """Returns the stages in execution order. `excluded` nodes, and groups under `min_nodes`, go to ONNX stages."""
    graph = cutter.model.graph
    # A copied node that produces a model output also needs one stage that is responsible for that output.
    own = [node for node in graph if node not in copied or any(value.is_graph_output() for value in node.outputs)]
    orders = [_GreedyScheduler(cutter, own, copied, excluded, min_nodes).run(is_engine) for is_engine in (True, False)]
    order = min(orders, key=lambda it: (len(it), -sum(len(nodes) for is_engine, nodes in it if is_engine)))
    stored = [value for value in dict.fromkeys(graph.outputs) if value.is_initializer()]
    if stored and all(is_engine for is_engine, _ in order):
        order.append((False, []))
    last_onnx = max((index for index, (is_engine, _) in enumerate(order) if not is_engine), default=None)

    cuts = [cutter.gather(nodes, copied) for _, nodes in order]
    wanted = {*graph.outputs, *(value for cut in cuts for value in cut.inputs)}
    stages = []
    for index, ((is_engine, nodes), cut) in enumerate(zip(order, cuts, strict=True)):
        extra = stored if index == last_onnx else []
        made = (value for node in sorted(nodes, key=cutter.positions.__getitem__) for value in node.outputs)
        outputs = (*(value for value in made if value in wanted), *extra)
        stages.append(
            Stage(is_engine, Cut(cut.nodes, tuple(dict.fromkeys([*cut.weights, *extra])), cut.inputs, outputs))
        )
    return stages


class _GreedyScheduler:
    """Schedules nodes greedily: all engine nodes that are ready, then all ONNX nodes that are ready, and so on.

    For a given kind of first stage, this gives the fewest stages.
    """

    def __init__(
        self,
        cutter: Cutter,
        own: list[ir.Node],
        copied: Collection[ir.Node],
        excluded: Container[ir.Node],
        min_nodes: int,
    ) -> None:
        self._cutter = cutter
        self._own = set(own)
        self._copied = copied
        self._excluded = excluded
        self._min_nodes = min_nodes
        self._waiting = {
            node: sum(it.producer() is not None for it in cutter.reads[node]) for node in cutter.model.graph
        }
        self._ready: dict[bool, list[ir.Node]] = {True: [], False: []}
        self._passed: list[ir.Node] = []
        for node, count in self._waiting.items():
            if not count:
                self._mark_ready(node)

    def run(self, is_engine: bool) -> list[tuple[bool, list[ir.Node]]]:
        order: list[tuple[bool, list[ir.Node]]] = []
        while self._passed or any(self._ready.values()):
            nodes = self._take(is_engine)
            stays_engine = is_engine and sum(node not in self._copied for node in nodes) >= self._min_nodes
            if nodes and order and order[-1][0] == stays_engine:
                order[-1][1].extend(nodes)
            elif nodes:
                order.append((stays_engine, nodes))
            is_engine = not is_engine
        for index, (is_engine, nodes) in enumerate(order[:-1]):
            if not is_engine:
                self._defer(nodes, order[index + 1][1])
        return [(is_engine, nodes) for is_engine, nodes in order if nodes]

    def _mark_ready(self, node: ir.Node) -> None:
        (self._ready[node not in self._excluded] if node in self._own else self._passed).append(node)

    def _take(self, is_engine: bool) -> list[ir.Node]:
        taken = []
        while source := self._passed or self._ready[is_engine]:
            node = source.pop()
            if node in self._own:
                taken.append(node)
            for reader in self._readers(node):
                self._waiting[reader] -= 1
                if not self._waiting[reader]:
                    self._mark_ready(reader)
        return taken

    def _defer(self, nodes: list[ir.Node], engine: list[ir.Node]) -> None:
        """Moves supported nodes from an ONNX stage into the next engine, unless an unsupported node there needs them.

        They are in the ONNX stage only because they were too few to form an engine.
        """
        stay = {node for node in nodes if node in self._excluded}
        if len(stay) < len(nodes):
            stay.update(self._cutter.gather(stay, set(nodes), self._copied).nodes)
        engine.extend(node for node in nodes if node not in stay)
        nodes[:] = [node for node in nodes if node in stay]

    def _readers(self, node: ir.Node) -> list[ir.Node]:
        return [reader for value in node.outputs for reader in self._cutter.readers.get(value, ())]

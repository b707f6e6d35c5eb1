"""Infers every tensor's type and shape, node by node, and the values of small tensors that do not depend on data.

Given real input shapes, the only unknown sizes are those that depend on data or on an unknown operator.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial

import onnx_ir as ir

from trtcache.graph.summary import Dim
from trtcache_calibration.graph.facts import PLAIN_TYPES, Fact, Facts
from trtcache_calibration.graph.shape_arithmetic import with_shapes, with_sizes
from trtcache_calibration.graph.single_nodes import (
    Operands,
    SingleNodes,
    anonymous,
    is_computable,
    is_standard,
    subgraphs,
)

# A fallback that infers the outputs of a node which ONNX does not know. `Facts` includes the node's inputs.
Oracle = Callable[[ir.Node, Facts], list[Fact] | None]

Axis = tuple[ir.Value, int]
SELECTORS = {"Compress", "NonZero", "Unique"}  # The output size depends on data, but the input size bounds it.
_UNKNOWN = Fact()


class Inference:
    """The model is not changed. With `use_declared`, its declared types and shapes fill the gaps in inference."""

    def __init__(self, model: ir.Model, *, use_declared: bool, oracle: Oracle | None = None) -> None:
        self.nodes = SingleNodes(model.opset_imports)
        self.inputs = _input_facts(model.graph)
        self.failures: dict[ir.Node, str] = {}  # The nodes that had invalid inputs in the last run, with the error.
        self.graph = model.graph
        self._use_declared = use_declared
        self._oracle = oracle
        self._anonymous: dict[ir.Node, bytes] = {}
        self._answers: dict[tuple[bytes, tuple[Fact | None, ...]], tuple[list[Fact], str | None]] = {}
        self._facts: Facts = {}
        self._symbols: dict[Dim, Dim] = {}
        self._sizes: Mapping[Axis, int] = {}

    def run(self, given: Mapping[ir.Value, Fact] | None = None, sizes: Mapping[Axis, int] | None = None) -> Facts:
        """`given` overrides the declared types and shapes of some of the model's inputs.

        `sizes` fills in axes of other tensors that inference cannot know, because they depend on data.
        """
        self._sizes = sizes or {}
        self._facts, self.failures = self.inputs | dict(given or {}), {}
        self._symbols = {
            name: size
            for value, fact in self.inputs.items()
            for name, size in zip(fact.shape or (), self._facts[value].shape or (), strict=False)
            if isinstance(name, str)
        }
        self._visit(self.graph, [])
        return self._facts

    def _visit(self, graph: ir.Graph, arguments: list[Fact]) -> list[Fact]:
        facts = self._facts
        facts.update(zip(graph.inputs, arguments, strict=False))
        for value in graph.initializers.values():
            facts[value] = _UNKNOWN if value.const_value is None else Fact.of_tensor(value.const_value)
        for node in graph:
            operands = tuple(None if value is None else facts.get(value, _UNKNOWN) for value in node.inputs)
            results = self._control_flow(node, operands) if subgraphs(node) else self._operator(node, operands)
            for index, value in enumerate(node.outputs):
                fact = results[index] if index < len(results) else _UNKNOWN
                fact = self._or_declared(fact, value) if self._use_declared else fact
                if self._sizes and fact.shape and fact.volume is None:
                    axes = enumerate(fact.shape)
                    shape = (it if isinstance(it, int) else self._sizes.get((value, axis), it) for axis, it in axes)
                    fact = fact._replace(shape=tuple(shape))
                facts[value] = fact
        return [facts.get(value, _UNKNOWN) for value in graph.outputs]

    def _or_declared(self, fact: Fact, value: ir.Value) -> Fact:
        node = value.producer()
        if fact.shape is not None or value.type is None or node is None or (fact.is_typed and is_standard(node)):
            return fact
        declared = Fact.declared(value)
        if declared.shape is None:
            return fact if fact.is_typed else declared
        return declared._replace(
            shape=tuple(it if isinstance(it, int) else self._symbols.get(it) for it in declared.shape)
        )

    def _operator(self, node: ir.Node, operands: tuple[Fact | None, ...]) -> list[Fact]:
        if not all(fact is None or fact.is_typed for fact in operands):
            return []
        if node not in self._anonymous:
            self._anonymous[node] = anonymous(node)
        if (question := (self._anonymous[node], operands)) not in self._answers:
            try:
                self._answers[question] = self._answer(node, *question), None
            except ValueError as error:
                self._answers[question] = self._types_alone(*question), str(error)
        results, failure = self._answers[question]
        if failure:
            self.failures[node] = failure
        return results

    def _answer(self, node: ir.Node, proto: bytes, operands: Operands) -> list[Fact]:
        given = [fact for fact in operands if fact is not None]
        results = self.nodes.infer(proto, operands)
        if is_standard(node):
            results = with_shapes(node, operands, results)
        if _lacks_shapes(node, results) and all(fact.shape is not None for fact in given):
            results = _filled(results, self._oracle(node, self._facts) if self._oracle else None)
            if _lacks_shapes(node, results):
                results = _filled(results, self.nodes.infer_with_runtime(proto, operands))
        if not is_computable(node):
            return results
        is_bounded = all(it.is_small or (node.op_type in SELECTORS and it.dtype in PLAIN_TYPES) for it in results)
        if is_bounded and all(fact.data is not None for fact in given):
            arrays = self.nodes.compute(proto, [None if fact is None else fact.array() for fact in operands])
            return list(map(Fact.of_array, arrays)) if arrays and len(arrays) == len(results) else results
        return with_sizes(node, operands, results, partial(self.nodes.compute, proto))

    def _types_alone(self, proto: bytes, operands: Operands) -> list[Fact]:
        try:
            return self.nodes.infer(proto, [it and Fact(it.dtype, container=it.container) for it in operands])
        except ValueError:
            return []

    def _control_flow(self, node: ir.Node, operands: Operands) -> list[Fact]:
        given, bodies = [fact or _UNKNOWN for fact in operands], subgraphs(node)
        kind = "" if node.domain else node.op_type
        if kind == "If" and given and {"then_branch", "else_branch"} <= set(node.attributes):
            then, other = (self._visit(node.attributes[it].as_graph(), []) for it in ("then_branch", "else_branch"))
            if given[0].data is not None:
                return then if given[0].array().any() else other
            return [one.either(two) for one, two in zip(then, other, strict=False)]
        if kind == "Loop":
            counters = [Fact(ir.DataType.INT64, ()), Fact(ir.DataType.BOOL, ())]
            states, rows = self._iterate(bodies[0], counters, given[2:], [], first_state=1)
            return states + [_stacked(fact, None, 0) for fact in rows]
        if kind == "Scan" and (scanned := node.attributes.get_int("num_scan_inputs")):
            return self._scan(node, given[:-scanned], given[-scanned:])
        for body in bodies:
            self._visit(body, [])
        return []

    def _scan(self, node: ir.Node, states: list[Fact], scanned: list[Fact]) -> list[Fact]:
        in_axes, out_axes = (
            dict(enumerate(node.attributes.get_ints(f"scan_{it}put_axes") or ())) for it in ("in", "out")
        )
        slices, length = [], None
        for index, fact in enumerate(scanned):
            shape = list(fact.shape or ())
            length = shape.pop(in_axes.get(index, 0) % len(shape)) if shape else length
            slices.append(Fact(fact.dtype, tuple(shape) if fact.shape else None))
        states, rows = self._iterate(subgraphs(node)[0], [], states, slices, first_state=0)
        return states + [_stacked(fact, length, out_axes.get(index, 0)) for index, fact in enumerate(rows)]

    def _iterate(
        self, body: ir.Graph, before: list[Fact], states: list[Fact], after: list[Fact], first_state: int
    ) -> tuple[list[Fact], list[Fact]]:
        """Return what holds in every iteration: for the loop-carried values, and for the body's other outputs."""
        states = [Fact(fact.dtype, fact.shape, container=fact.container) for fact in states]
        while True:
            results = self._visit(body, before + states + after)[first_state:]
            widened = [old.either(new) for old, new in zip(states, results, strict=False)]
            if widened == states:
                return states, results[len(states) :]
            states = widened


def _input_facts(graph: ir.Graph) -> Facts:
    """Name every dynamic axis. A name that one input has twice is replaced, as some exporters call all axes "?"."""
    facts = {value: Fact.declared(value) for value in graph.inputs if not value.is_initializer()}
    vague = {None, *(dim for it in facts.values() for dim, count in Counter(it.shape or ()).items() if count > 1)}
    for value, fact in facts.items():
        if fact.shape is not None:
            axes = enumerate(fact.shape)
            named = (
                f"{value.name}[{axis}]" if dim in vague and not isinstance(dim, int) else dim for axis, dim in axes
            )
            facts[value] = fact._replace(shape=tuple(named))
    return facts


def _lacks_shapes(node: ir.Node, results: list[Fact]) -> bool:
    pairs = zip(node.outputs, results, strict=True)
    return any(value.name and fact.shape is None and not fact.container for value, fact in pairs)


def _filled(results: list[Fact], others: list[Fact] | None) -> list[Fact]:
    pairs = zip(results, others or results, strict=True)
    return [
        Fact(it.dtype or other.dtype, other.shape, container=it.container) if it.shape is None else it
        for it, other in pairs
    ]


def _stacked(fact: Fact, length: Dim, axis: int) -> Fact:
    if fact.shape is None:
        return Fact(fact.dtype)
    axis %= len(fact.shape) + 1
    return Fact(fact.dtype, (*fact.shape[:axis], length, *fact.shape[axis:]))

"""Finds the nodes that would overflow, or lose their meaning, in a 16-bit float.

One walk in graph order follows two kinds of value until they are ordinary again: those that a large constant made
huge, and delicate ones, whose size is unknown but may be extreme (squares, sums, epsilons and their reciprocals).
"""

import enum
import math
from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from trtcache_calibration.cast import operators
from trtcache_calibration.cast.extremes import SMALLEST_PRECISE_FLOAT16, Extremes
from trtcache_calibration.cast.operators import operator, subgraphs
from trtcache_calibration.cast.tensor_types import Types
from trtcache_calibration.graph.constants import read_constant

LARGE_CONSTANT = "a constant is too large"
AFTER_LARGE_CONSTANT = "it reads a value that a large constant put out of range"
TINY_CONSTANT = "a constant is too close to zero"
LARGE_RANGE = "its values in the data come near the limit"
TINY_RANGE = "its values in the data are too close to zero"
LARGE_SUM = "it sums many values"
NORM = "it normalises"
GROWS = "its result may be far larger than its input"
BEFORE_LOG = "the logarithm of its result is taken"
AFTER_EXTREME = "it reads a square, sum, exponential or epsilon"

_HEADROOM = 4  # other inputs may reach further than the data did
_LONGEST_SAFE_SUM = 256
_ADDITIVE = {"Add", "Sub", "Sum"}


class _Delicate(enum.Enum):
    DIRECT = enum.auto()  # ordinary again once something is divided by it
    INVERSE = enum.auto()  # ordinary again once something is multiplied by it


@dataclass(frozen=True)
class _Reach:
    """How far below and above zero constants may push a value."""

    below: float = 1.0
    above: float = 1.0

    @property
    def largest(self) -> float:
        return max(self.below, self.above)


def find_overflows(
    model: ir.Model,
    dtype: ir.DataType,
    types: Types,
    extremes: Mapping[ir.Value, Extremes],
    ranges: Mapping[str, float],
) -> dict[ir.Node, str]:
    """Why each such node must stay in FP32."""
    walk = _Walk(dtype, types, extremes, ranges, _before_logarithms(model))
    walk.visit(model.graph)
    return walk.reasons


class _Walk:
    def __init__(
        self,
        dtype: ir.DataType,
        types: Types,
        extremes: Mapping[ir.Value, Extremes],
        ranges: Mapping[str, float],
        before_logarithms: set[ir.Node],
    ) -> None:
        self._limit = float(dtype.max) / _HEADROOM
        self._tiny = float(dtype.tiny)
        self._has_float32_range = dtype == ir.DataType.BFLOAT16
        self._types = types
        self._extremes = extremes
        self._ranges = ranges
        self._before_logarithms = before_logarithms
        self._huge: dict[ir.Value, _Reach] = {}
        self._delicate: dict[ir.Value, _Delicate] = {}
        self.reasons: dict[ir.Node, str] = {}

    def visit(self, graph: ir.Graph) -> None:
        for node in graph:
            for body in subgraphs(node):
                # Loop and Scan have extra values at the front, so the lists line up from the end.
                for outer, inner in zip(reversed(node.inputs), reversed(body.inputs), strict=False):
                    self._hand_on(outer, inner)
                self.visit(body)
                for inner, outer in zip(reversed(body.outputs), reversed(node.outputs), strict=False):
                    self._hand_on(inner, outer)
            if not subgraphs(node) and operator(node) not in operators.SHAPE_READERS:
                self._visit_node(node)

    def _hand_on(self, source: ir.Value | None, target: ir.Value) -> None:
        if source is None or self._types.dtype(source) != ir.DataType.FLOAT:
            return
        if self._reach(source).largest > self._limit:
            self._huge[target] = _widest([self._reach(source), self._reach(target)])
        if source in self._delicate:
            self._delicate[target] = self._delicate[source]

    def _visit_node(self, node: ir.Node) -> None:
        operands = self._types.float_operands(node)
        if operator(node) in operators.CASTS | {"QuantizeLinear"}:
            operands = {0: node.inputs[0]} if node.inputs[0] is not None else {}
        elif operator(node) == "DequantizeLinear":
            operands = {}  # scales have rules of their own
        results = self._types.float_results(node)

        reach = self._result_reach(node, operands)
        is_huge = any(self._reach(value).largest > self._limit for value in operands.values())
        has_epsilon = self._has_tiny_constant(node, operands)
        reads_delicate = any(
            value in self._delicate and not self._is_proven(node, value) for value in operands.values()
        )
        own_reason = self._own_reason(node)
        seen = [self._seen(value) for value in [*operands.values(), *results]]
        candidates = {
            AFTER_LARGE_CONSTANT if self._huge.keys() & operands.values() else LARGE_CONSTANT: (
                is_huge or any(self._limit < abs(each) < math.inf for each in _float_attributes(node))
            ),
            TINY_CONSTANT: has_epsilon,
            own_reason: bool(own_reason),
            AFTER_EXTREME: reads_delicate,
            LARGE_RANGE: any(each is not None and not each <= self._limit for each in seen),
            TINY_RANGE: any(each is not None and 0 < each < self._tiny for each in seen),
        }
        if reason := next((reason for reason, applies in candidates.items() if applies), None):
            self.reasons[node] = reason

        for result in results:
            if result in self._extremes:
                continue
            if reach.largest > self._limit and not self._came_back(node, operands, result):
                self._huge[result] = reach
                self.reasons.setdefault(node, LARGE_CONSTANT)
            if own_reason == BEFORE_LOG or (has_epsilon and operator(node) in operators.WEIGHTED):
                self._delicate[result] = _Delicate.DIRECT
            elif has_epsilon or reads_delicate or own_reason in (GROWS, LARGE_SUM):
                kind = self._result_delicacy(node, operands, result, has_epsilon or reads_delicate)
                if kind is not None:
                    self._delicate[result] = kind

    def _seen(self, value: ir.Value) -> float | None:
        return self._ranges.get(value.name or "")

    def _reach(self, value: ir.Value) -> _Reach:
        if (extremes := self._extremes.get(value)) is not None:
            return _Reach(max(-extremes.least, 0.0), max(extremes.greatest, 0.0))
        return self._huge.get(value, _Reach())

    def _result_reach(self, node: ir.Node, operands: dict[int, ir.Value]) -> _Reach:
        name = operator(node)
        reaches = {index: self._reach(value) for index, value in operands.items()}
        if name == "Pad" and (fill := node.attributes.get_float("value")):
            reaches[-1] = _Reach(max(-fill, 0.0), max(fill, 0.0))
        if not reaches or name in operators.BOUNDED or name == "BatchNormalization":
            return _Reach()
        widest, first, second = _widest(list(reaches.values())), reaches.get(0, _Reach()), reaches.get(1, _Reach())
        if name == "Div":
            divisor = self._extremes.get(operands[1]) if 1 in operands else None
            size = first.largest / ((divisor.smallest or 1.0) if divisor else second.largest)
            return _Reach(size, size)
        if name == "Mul" or name in operators.WEIGHTED:
            size = max([first.largest * second.largest, *(reaches[i].largest for i in reaches if i > 1)])
            return _Reach(size, size)
        if name in ("Sub", "Neg"):
            kept, negated = (first, second) if name == "Sub" else (_Reach(), first)
            return _widest([kept, _Reach(negated.above, negated.below)])
        if name == "Clip":
            has_low, has_high = (i in reaches or key in node.attributes for i, key in ((1, "min"), (2, "max")))
            low = reaches.get(1, _Reach(-(node.attributes.get_float("min") or 0.0), 0.0))
            high = reaches.get(2, _Reach(0.0, node.attributes.get_float("max") or 0.0))
            below = min(first.below, low.below) if has_low else first.below
            above = min(first.above, high.above) if has_high else first.above
            return _Reach(max(below, high.below), max(above, low.above))
        if name in operators.MAXIMA | {"Relu", "Exp"}:
            return _Reach(min(each.below for each in reaches.values()) if name == "Max" else 1.0, widest.above)
        if name in operators.MINIMA:
            return _Reach(widest.below, min(each.above for each in reaches.values()) if name == "Min" else 1.0)
        if name in operators.MOVERS | operators.CASTS | operators.SUMS | _ADDITIVE:
            return widest
        size = math.sqrt(widest.largest) if name == "Sqrt" else widest.largest
        return _Reach(size, size)

    def _came_back(self, node: ir.Node, operands: dict[int, ir.Value], result: ir.Value) -> bool:
        """A small result proves little by itself: the data may never have switched a mask on."""
        if (seen := self._seen(result)) is None or not seen <= self._limit:
            return False
        was_exercised = any((self._seen(value) or 0.0) > self._limit for value in operands.values())
        return was_exercised or operator(node) in operators.WEIGHTED

    def _has_tiny_constant(self, node: ir.Node, operands: dict[int, ir.Value]) -> bool:
        name = operator(node)
        if name in ("Clip", "Gemm", "Pad") and any(0 < abs(each) < self._tiny for each in _float_attributes(node)):
            return True
        for index, value in operands.items():
            if (extremes := self._extremes.get(value)) is None:
                continue
            if name == "BatchNormalization":
                epsilon = node.attributes.get_float("epsilon", 1e-5)
                is_tiny = index == 4 and extremes.least + epsilon < min(self._tiny, SMALLEST_PRECISE_FLOAT16)
            elif name == "Div" and index == 1:
                is_tiny = 0 < extremes.smallest < self._tiny
            elif name in _ADDITIVE:  # an epsilon is one number; a bias of rounding noise may as well be zero
                is_tiny = 0 < extremes.largest < self._tiny and extremes.least == extremes.greatest
            else:
                is_bias = index > 1 and name in operators.WEIGHTED | {"GRU", "LSTM"}
                is_tiny = 0 < extremes.largest < self._tiny and not is_bias
            if is_tiny:
                return True
        return False

    def _is_proven(self, node: ir.Node, value: ir.Value) -> bool:
        """Layers with weights are where the time goes, so they take a delicate value if its range is known to fit."""
        return operator(node) in operators.WEIGHTED and (self._has_float32_range or self._seen(value) is not None)

    def _own_reason(self, node: ir.Node) -> str:
        name = operator(node)
        if (
            name in operators.NORMS
            or _centres(node)
            or (name in operators.SUMS and any(map(_centres, node.successors())))
        ):
            return NORM
        if name in operators.SUMS:
            return "" if self._is_short_sum(node) else LARGE_SUM
        if name in ("Sigmoid", "Softmax") and node in self._before_logarithms:
            return BEFORE_LOG
        is_square = name == "Mul" and node.inputs[0] is node.inputs[1]
        return GROWS if name in operators.GROWING or is_square else ""

    def _is_short_sum(self, node: ir.Node) -> bool:
        operand = node.inputs[0]
        if operand is None or (shape := self._types.shape(operand)) is None:
            return False
        axes = list(node.attributes.get_ints("axes") or range(2 * (node.op_type == "GlobalAveragePool"), len(shape)))
        if len(node.inputs) > 1 and node.inputs[1] is not None:
            if (stored := read_constant(node.inputs[1])) is None:
                return False
            axes = stored.reshape(-1).tolist() or axes
        sizes = [shape[axis] if -len(shape) <= axis < len(shape) else None for axis in axes]
        count = math.prod(size if isinstance(size, int) and size >= 0 else math.inf for size in sizes)
        return count <= _LONGEST_SAFE_SUM and count * (self._seen(operand) or 0.0) <= self._limit

    def _result_delicacy(
        self, node: ir.Node, operands: dict[int, ir.Value], result: ir.Value, inherits: bool
    ) -> _Delicate | None:
        name = operator(node)
        if name in operators.BOUNDED | operators.WEIGHTED | {"BatchNormalization"}:
            return None
        if name in ("GlobalAveragePool", "ReduceMean") and not inherits:
            return None  # no larger than what was averaged
        kinds = {index: self._delicate.get(value) for index, value in operands.items() if value not in self._extremes}
        kind = _Delicate.INVERSE if _Delicate.INVERSE in kinds.values() else _Delicate.DIRECT
        if name == "Div" and kinds.get(1) is not None:
            return None if 0 in kinds else _Delicate.INVERSE
        exponent = self._extremes.get(operands[1]) if name == "Pow" and 1 in operands else None
        if name == "Reciprocal" or (exponent is not None and exponent.greatest < 0):
            return _Delicate.INVERSE
        if name == "Mul" and kind == _Delicate.INVERSE and len(kinds) > 1:
            return None
        joins_ordinary = len(set(kinds.values())) > 1 and None in kinds.values()
        # Otherwise one square on a residual path would hold the rest of the network in FP32.
        return None if joins_ordinary and len(result.consumers()) > 1 and name in _ADDITIVE else kind


def _widest(reaches: list[_Reach]) -> _Reach:
    return _Reach(max(each.below for each in reaches), max(each.above for each in reaches))


def _float_attributes(node: ir.Node) -> list[float]:
    return [each.as_float() for each in node.attributes.values() if each.type == ir.AttributeType.FLOAT]


def _before_logarithms(model: ir.Model) -> set[ir.Node]:
    """A probability that rounds to 0 or 1 is harmless until its logarithm, or that of its complement, is taken."""
    passing = operators.ARITHMETIC | operators.MOVERS | operators.SUMS
    found: set[ir.Node] = set()
    for node in reversed(list(model.graph.all_nodes())):
        if operator(node) == "Log" or (node in found and operator(node) in passing):
            found.update(node.predecessors())
    return found


def _centres(node: ir.Node) -> bool:
    """Whether it takes a mean off, as a hand-written norm begins by doing."""
    mean = node.inputs[1].producer() if operator(node) == "Sub" and node.inputs[1] is not None else None
    return mean is not None and operator(mean) in operators.SUMS

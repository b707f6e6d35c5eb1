"""Finds the nodes that would overflow, or lose their meaning, in a 16-bit float.

One pass in graph order follows two kinds of tensor until their values are back in the normal range. A huge tensor was
put out of range by a large constant, such as an attention mask. An unbounded tensor has values of unknown and possibly
extreme size: a square, a sum, an epsilon, or the reciprocal of one of these.
"""

import enum
import math
from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from trtcache_calibration.cast.extremes import SMALLEST_PRECISE_FLOAT16, Extremes
from trtcache_calibration.graph import operators
from trtcache_calibration.graph.constants import read_constant
from trtcache_calibration.graph.operators import operator
from trtcache_calibration.graph.single_nodes import subgraphs
from trtcache_calibration.graph.tensor_types import Types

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

_HEADROOM = 4  # Real inputs may give larger values than the samples did.
_LONGEST_SAFE_SUM = 256
_ADDITIVE = {"Add", "Sub", "Sum"}


class _Unbounded(enum.Enum):
    DIRECT = enum.auto()  # Dividing by such a tensor gives normal values, as in x / sqrt(variance).
    INVERSE = enum.auto()  # Multiplying by such a tensor gives normal values, as in x * rsqrt(variance).


@dataclass(frozen=True)
class _Bounds:
    """The largest negative and positive magnitudes that constants can give a tensor's values."""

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
    """Return the nodes that must stay in FP32, each with the reason."""
    search = _OverflowSearch(dtype, types, extremes, ranges, _before_logarithms(model))
    search.visit(model.graph)
    return search.reasons


class _OverflowSearch:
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
        self._huge: dict[ir.Value, _Bounds] = {}
        self._unbounded: dict[ir.Value, _Unbounded] = {}
        self.reasons: dict[ir.Node, str] = {}

    def visit(self, graph: ir.Graph) -> None:
        for node in graph:
            for body in subgraphs(node):
                # Loop and Scan have extra values at the front, so the lists line up from the end.
                for outer, inner in zip(reversed(node.inputs), reversed(body.inputs), strict=False):
                    self._propagate(outer, inner)
                self.visit(body)
                for inner, outer in zip(reversed(body.outputs), reversed(node.outputs), strict=False):
                    self._propagate(inner, outer)
            if not subgraphs(node) and operator(node) not in operators.SHAPE_READERS:
                self._visit_node(node)

    def _propagate(self, source: ir.Value | None, target: ir.Value) -> None:
        if source is None or self._types.dtype(source) != ir.DataType.FLOAT:
            return
        if self._bounds(source).largest > self._limit:
            self._huge[target] = _widest([self._bounds(source), self._bounds(target)])
        if source in self._unbounded:
            self._unbounded[target] = self._unbounded[source]

    def _visit_node(self, node: ir.Node) -> None:
        operands = self._types.float_operands(node)
        if operator(node) in operators.CASTS | {"QuantizeLinear"}:
            operands = {0: node.inputs[0]} if node.inputs[0] is not None else {}
        elif operator(node) == "DequantizeLinear":
            operands = {}  # Quantization scales are checked in placement.py.
        results = self._types.float_results(node)

        bounds = self._result_bounds(node, operands)
        is_huge = any(self._bounds(value).largest > self._limit for value in operands.values())
        has_epsilon = self._has_tiny_constant(node, operands)
        reads_unbounded = any(
            value in self._unbounded and not self._is_known_to_fit(node, value) for value in operands.values()
        )
        own_reason = self._own_reason(node)
        seen = [self._measured_range(value) for value in [*operands.values(), *results]]
        candidates = {
            AFTER_LARGE_CONSTANT if self._huge.keys() & operands.values() else LARGE_CONSTANT: (
                is_huge or any(self._limit < abs(each) < math.inf for each in _float_attributes(node))
            ),
            TINY_CONSTANT: has_epsilon,
            own_reason: bool(own_reason),
            AFTER_EXTREME: reads_unbounded,
            LARGE_RANGE: any(each is not None and not each <= self._limit for each in seen),
            TINY_RANGE: any(each is not None and 0 < each < self._tiny for each in seen),
        }
        if reason := next((reason for reason, applies in candidates.items() if applies), None):
            self.reasons[node] = reason

        for result in results:
            if result in self._extremes:
                continue
            if bounds.largest > self._limit and not self._is_back_in_range(node, operands, result):
                self._huge[result] = bounds
                self.reasons.setdefault(node, LARGE_CONSTANT)
            if own_reason == BEFORE_LOG or (has_epsilon and operator(node) in operators.WEIGHTED):
                self._unbounded[result] = _Unbounded.DIRECT
            elif has_epsilon or reads_unbounded or own_reason in (GROWS, LARGE_SUM):
                kind = self._unbounded_kind(node, operands, result, has_epsilon or reads_unbounded)
                if kind is not None:
                    self._unbounded[result] = kind

    def _measured_range(self, value: ir.Value) -> float | None:
        if value.name not in self._ranges and [operator(it) for it in value.consumers()] == ["Add"]:
            # Where the quantizer corrects a layer's bias, the corrected tensor has taken over the measured name.
            value = value.consumers()[0].outputs[0]
        return self._ranges.get(value.name or "")

    def _bounds(self, value: ir.Value) -> _Bounds:
        if (extremes := self._extremes.get(value)) is not None:
            return _Bounds(max(-extremes.least, 0.0), max(extremes.greatest, 0.0))
        return self._huge.get(value, _Bounds())

    def _result_bounds(self, node: ir.Node, operands: dict[int, ir.Value]) -> _Bounds:
        name = operator(node)
        operand_bounds = {index: self._bounds(value) for index, value in operands.items()}
        if name == "Pad" and (fill := node.attributes.get_float("value")):
            operand_bounds[-1] = _Bounds(max(-fill, 0.0), max(fill, 0.0))
        if not operand_bounds or name in operators.BOUNDED or name == "BatchNormalization":
            return _Bounds()
        widest, first, second = (
            _widest(list(operand_bounds.values())),
            operand_bounds.get(0, _Bounds()),
            operand_bounds.get(1, _Bounds()),
        )
        if name == "Div":
            divisor = self._extremes.get(operands[1]) if 1 in operands else None
            size = first.largest / ((divisor.smallest or 1.0) if divisor else second.largest)
            return _Bounds(size, size)
        if name == "Mul" or name in operators.WEIGHTED:
            size = max([first.largest * second.largest, *(operand_bounds[i].largest for i in operand_bounds if i > 1)])
            return _Bounds(size, size)
        if name in ("Sub", "Neg"):
            kept, negated = (first, second) if name == "Sub" else (_Bounds(), first)
            return _widest([kept, _Bounds(negated.above, negated.below)])
        if name == "Clip":
            has_low, has_high = (i in operand_bounds or key in node.attributes for i, key in ((1, "min"), (2, "max")))
            low = operand_bounds.get(1, _Bounds(-(node.attributes.get_float("min") or 0.0), 0.0))
            high = operand_bounds.get(2, _Bounds(0.0, node.attributes.get_float("max") or 0.0))
            below = min(first.below, low.below) if has_low else first.below
            above = min(first.above, high.above) if has_high else first.above
            return _Bounds(max(below, high.below), max(above, low.above))
        if name in operators.MAXIMA | {"Relu", "Exp"}:
            return _Bounds(min(each.below for each in operand_bounds.values()) if name == "Max" else 1.0, widest.above)
        if name in operators.MINIMA:
            return _Bounds(widest.below, min(each.above for each in operand_bounds.values()) if name == "Min" else 1.0)
        if name in operators.MOVERS | operators.CASTS | operators.SUMS | _ADDITIVE:
            return widest
        size = math.sqrt(widest.largest) if name == "Sqrt" else widest.largest
        return _Bounds(size, size)

    def _is_back_in_range(self, node: ir.Node, operands: dict[int, ir.Value], result: ir.Value) -> bool:
        """A small measured range is not proof enough, because the samples may never have switched a mask on."""
        if (seen := self._measured_range(result)) is None or not seen <= self._limit:
            return False
        was_exercised = any((self._measured_range(value) or 0.0) > self._limit for value in operands.values())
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
            elif name in _ADDITIVE:  # An epsilon is one repeated number. Any other tiny bias can safely become zero.
                is_tiny = 0 < extremes.largest < self._tiny and extremes.least == extremes.greatest
            else:
                is_bias = index > 1 and name in operators.WEIGHTED | {"GRU", "LSTM"}
                is_tiny = 0 < extremes.largest < self._tiny and not is_bias
            if is_tiny:
                return True
        return False

    def _is_known_to_fit(self, node: ir.Node, value: ir.Value) -> bool:
        """Weighted layers take most of the run time, so they read an unbounded tensor in 16 bits if its range fits."""
        return operator(node) in operators.WEIGHTED and (
            self._has_float32_range or self._measured_range(value) is not None
        )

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
        return count <= _LONGEST_SAFE_SUM and count * (self._measured_range(operand) or 0.0) <= self._limit

    def _unbounded_kind(
        self, node: ir.Node, operands: dict[int, ir.Value], result: ir.Value, inherits: bool
    ) -> _Unbounded | None:
        name = operator(node)
        if name in operators.BOUNDED | operators.WEIGHTED | {"BatchNormalization"}:
            return None
        if name in ("GlobalAveragePool", "ReduceMean") and not inherits:
            return None  # A mean is no larger than its input.
        kinds = {index: self._unbounded.get(value) for index, value in operands.items() if value not in self._extremes}
        kind = _Unbounded.INVERSE if _Unbounded.INVERSE in kinds.values() else _Unbounded.DIRECT
        if name == "Div" and kinds.get(1) is not None:
            return None if 0 in kinds else _Unbounded.INVERSE
        exponent = self._extremes.get(operands[1]) if name == "Pow" and 1 in operands else None
        if name == "Reciprocal" or (exponent is not None and exponent.greatest < 0):
            return _Unbounded.INVERSE
        if name == "Mul" and kind == _Unbounded.INVERSE and len(kinds) > 1:
            return None
        joins_ordinary = len(set(kinds.values())) > 1 and None in kinds.values()
        # Otherwise one square on a residual path would hold the rest of the network in FP32.
        return None if joins_ordinary and len(result.consumers()) > 1 and name in _ADDITIVE else kind


def _widest(operand_bounds: list[_Bounds]) -> _Bounds:
    return _Bounds(max(each.below for each in operand_bounds), max(each.above for each in operand_bounds))


def _float_attributes(node: ir.Node) -> list[float]:
    return [each.as_float() for each in node.attributes.values() if each.type == ir.AttributeType.FLOAT]


def _before_logarithms(model: ir.Model) -> set[ir.Node]:
    """Find the nodes that feed a Log. A probability that rounds to 0 or 1 makes log(p) or log(1 - p) infinite."""
    passing = operators.ARITHMETIC | operators.MOVERS | operators.SUMS
    found: set[ir.Node] = set()
    for node in reversed(list(model.graph.all_nodes())):
        if operator(node) == "Log" or (node in found and operator(node) in passing):
            found.update(node.predecessors())
    return found


def _centres(node: ir.Node) -> bool:
    """Return whether the node subtracts a mean, which is the first step of a normalization written as plain nodes."""
    mean = node.inputs[1].producer() if operator(node) == "Sub" and node.inputs[1] is not None else None
    return mean is not None and operator(mean) in operators.SUMS

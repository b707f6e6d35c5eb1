"""Axes that a model names by a formula of other axes, such as `past + sequence` or `(height - 1)//2 + 1`.

A formula is text from the model, so it is parsed and walked here, and never run as Python.
"""

import ast
import itertools
import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache, reduce
from typing import Any

from trtcache.options import DimRange

_Bounds = tuple[int | Fraction, int | Fraction]  # a lower and an upper bound
_Box = tuple[tuple[int, int], ...]  # the lowest and the highest size of each operand
_Operation = Callable[..., _Bounds]

_MAX_LENGTH = 200
_MAX_OPERANDS = 6
_MAX_STEPS = 50_000  # the syntax nodes that one search for a range may visit
_LARGEST = 2**63 - 1


def _monotonic(function: Callable[..., Any]) -> _Operation:
    """Bound a function that is monotonic in each argument on either side of 0. A divisor that may be 0 raises."""

    def bounds(*arguments: _Bounds) -> _Bounds:
        ends = ({low, high, min(max(low, 0), high)} for low, high in arguments)
        values = [function(*point) for point in itertools.product(*ends)]
        return min(values), max(values)

    return bounds


def _pairwise(function: Callable[..., Any]) -> _Operation:
    """Bound min or max, whose many arguments would have too many combinations."""
    return lambda *arguments: reduce(_monotonic(function), arguments)


def _remainder(dividend: _Bounds, divisor: _Bounds) -> _Bounds:
    (low, high), (least, most) = dividend, divisor
    if least <= 0:
        raise ArithmeticError
    if least == most and low // most == high // most:
        return low % most, high % most
    is_whole = all(isinstance(it, int) for it in (*dividend, *divisor))
    return 0, most - 1 if is_whole else most


_DIVIDE = _monotonic(lambda dividend, divisor: Fraction(dividend) / divisor)
_FLOOR_DIVIDE = _monotonic(operator.floordiv)
_NEGATE = _monotonic(operator.neg)
_OPERATORS: dict[type, _Operation] = {
    ast.Add: _monotonic(operator.add),
    ast.Sub: _monotonic(operator.sub),
    ast.Mult: _monotonic(operator.mul),
    ast.Div: _DIVIDE,
    ast.FloorDiv: _FLOOR_DIVIDE,
    ast.Mod: _remainder,
    ast.Pow: _monotonic(operator.pow),
}
# The functions that SymPy, PyTorch and ONNX Runtime write, in lower case.
_FUNCTIONS: dict[str, _Operation] = {
    "min": _pairwise(min),
    "max": _pairwise(max),
    **dict.fromkeys(("floordiv", "cleandiv"), _FLOOR_DIVIDE),
    **dict.fromkeys(("inttruediv", "floattruediv"), _DIVIDE),
    **dict.fromkeys(("mod", "pythonmod"), _remainder),
    **dict.fromkeys(("floor", "floortoint"), _monotonic(math.floor)),
    **dict.fromkeys(("ceil", "ceiling", "ceiltoint"), _monotonic(math.ceil)),
    "trunctoint": _monotonic(math.trunc),
    "tofloat": _monotonic(operator.pos),
    "abs": _monotonic(abs),
}
_SYNTAX = (ast.BinOp, ast.UnaryOp, ast.Call, ast.Name, ast.Constant, ast.Load, ast.USub, *_OPERATORS)


@dataclass(frozen=True)
class AxisExpression:
    tree: ast.expr
    operands: tuple[str, ...]  # the names of the dimensions that the formula reads

    def range(self, known: Mapping[str, DimRange]) -> DimRange | None:
        """The range of all the formula's values.

        It is None if an operand is unknown, if the result is no size, or if finding the range would take too long.
        """
        if not known.keys() >= set(self.operands):
            return None
        return _range(self, tuple(known[name] for name in self.operands))

    def bounds(self, box: _Box) -> _Bounds:
        """Bounds that hold for all the sizes in a box. They are exact if the box is a single point."""
        return _bounds(self.tree, dict(zip(self.operands, box, strict=True)))


@lru_cache(maxsize=1024)
def _range(expression: AxisExpression, ranges: tuple[DimRange, ...]) -> DimRange | None:
    points = [[it.opt for it in ranges], *itertools.product(*((it.min, it.max) for it in ranges))]
    try:
        values = [expression.bounds(tuple((size, size) for size in point))[0] for point in points]
        if values[0] < 0 or any(value.denominator != 1 for value in values):
            return None
        found = _extremes(expression, tuple((it.min, it.max) for it in ranges), (min(values), max(values)))
    except (ArithmeticError, TypeError):
        return None
    return found and DimRange(max(math.floor(found[0]), 0), int(values[0]), math.ceil(found[1]))


def _extremes(expression: AxisExpression, whole: _Box, seen: _Bounds) -> _Bounds | None:
    """Widen the values already `seen` to the formula's lowest and highest, or return None if that takes too long.

    A formula such as `Mod(n, 4)` has its extremes between its operands' ends. So each box that may hold a new extreme
    is halved, down to single points.
    """
    (lowest, highest), pending = seen, [whole]
    for _ in range(_MAX_STEPS // len(list(ast.walk(expression.tree)))):
        low, high = expression.bounds(box := pending.pop())
        if low == high:
            lowest, highest = min(lowest, low), max(highest, high)
        elif max(low, 0) < lowest or high > highest:
            widths = [last - first for first, last in box]
            first, last = box[at := widths.index(max(widths))]
            middle = (first + last) // 2
            pending += [(*box[:at], half, *box[at + 1 :]) for half in ((middle + 1, last), (first, middle))]
        if not pending:
            return lowest, highest
    return None


@lru_cache(maxsize=1024)
def axis_expression(name: str) -> AxisExpression | None:
    """Parse the name of an axis. The result is None for a plain name, and for a formula that is not understood."""
    if len(name) > _MAX_LENGTH or name.isidentifier() or any(quote in name for quote in "'\"#"):
        return None
    try:
        tree = ast.parse(name.strip(), mode="eval").body
    except (SyntaxError, ValueError):
        return None
    nodes = list(ast.walk(tree))
    if not all(map(_is_understood, nodes)):
        return None
    functions = [node.func for node in nodes if isinstance(node, ast.Call)]
    operands = dict.fromkeys(node.id for node in nodes if isinstance(node, ast.Name) and node not in functions)
    return AxisExpression(tree, tuple(operands)) if 0 < len(operands) <= _MAX_OPERANDS else None


def _is_understood(node: ast.AST) -> bool:
    match node:
        case ast.Constant(value=value):
            # A number such as 0.333 may have been rounded for printing, so only those such as 0.5 are trusted.
            return type(value) is int or (type(value) is float and (value * 1024).is_integer())
        case ast.Call(func=function, args=arguments):
            name = function.id.lower() if isinstance(function, ast.Name) else ""
            return name in _FUNCTIONS and (name in ("min", "max") or len(arguments) <= 2)
        case ast.BinOp(op=ast.Pow(), right=exponent):
            return isinstance(exponent, ast.Constant) and exponent.value in (2, 3)
    return isinstance(node, _SYNTAX)


def _bounds(node: ast.expr, sizes: Mapping[str, _Bounds]) -> _Bounds:
    match node:
        case ast.Name(id=name):
            result = sizes[name]
        case ast.UnaryOp(operand=operand):
            result = _NEGATE(_bounds(operand, sizes))
        case ast.BinOp(left=left, op=op, right=right):
            result = _OPERATORS[type(op)](_bounds(left, sizes), _bounds(right, sizes))
        case ast.Call(func=ast.Name(id=name), args=arguments):
            result = _FUNCTIONS[name.lower()](*(_bounds(argument, sizes) for argument in arguments))
        case _:
            assert isinstance(node, ast.Constant)
            assert isinstance(node.value, int | float)
            value = node.value if isinstance(node.value, int) else Fraction(node.value)
            result = value, value
    if any(max(abs(it.numerator), it.denominator) > _LARGEST for it in result):
        raise OverflowError
    return result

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
from functools import lru_cache
from typing import Any

from trtcache.options import DimRange

_MAX_LENGTH = 200
_MAX_OPERANDS = 6
_LARGEST = 2**63 - 1
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: operator.pow,
}
# The functions that SymPy, PyTorch and ONNX Runtime write, in lower case.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "min": min,
    "max": max,
    "floordiv": operator.floordiv,
    "inttruediv": operator.truediv,
    **dict.fromkeys(("floor", "floortoint"), math.floor),
    **dict.fromkeys(("ceil", "ceiling", "ceiltoint"), math.ceil),
}
_SYNTAX = (ast.BinOp, ast.UnaryOp, ast.Call, ast.Name, ast.Constant, ast.Load, ast.USub, *_OPERATORS)


@dataclass(frozen=True)
class AxisExpression:
    tree: ast.expr
    operands: tuple[str, ...]  # the names of the dimensions that the formula reads

    def range(self, known: Mapping[str, DimRange]) -> DimRange | None:
        """The formula's range, or None if an operand is unknown or the result is no size."""
        if not known.keys() >= set(self.operands):
            return None
        ranges = [known[name] for name in self.operands]
        # A formula may fall as an operand grows, so every combination of the operands' ends is tried.
        points = [[it.opt for it in ranges], *itertools.product(*((it.min, it.max) for it in ranges))]
        try:
            values = [_evaluate(self.tree, dict(zip(self.operands, point, strict=True))) for point in points]
        except (ArithmeticError, TypeError):
            return None
        if values[0] < 0 or any(value.denominator != 1 for value in values):
            return None
        return DimRange(max(int(min(values)), 0), int(values[0]), int(max(values)))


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
            return type(value) is int
        case ast.Call(func=function):
            return isinstance(function, ast.Name) and function.id.lower() in _FUNCTIONS
        case ast.BinOp(op=ast.Pow(), right=exponent):
            return isinstance(exponent, ast.Constant) and exponent.value in (2, 3)
    return isinstance(node, _SYNTAX)


def _evaluate(node: ast.expr, sizes: Mapping[str, int]) -> Fraction:
    result: Any
    match node:
        case ast.Name(id=name):
            result = sizes[name]
        case ast.UnaryOp(operand=operand):
            result = -_evaluate(operand, sizes)
        case ast.BinOp(left=left, op=op, right=right):
            result = _OPERATORS[type(op)](_evaluate(left, sizes), _evaluate(right, sizes))
        case ast.Call(func=ast.Name(id=name), args=arguments):
            result = _FUNCTIONS[name.lower()](*(_evaluate(argument, sizes) for argument in arguments))
        case _:
            assert isinstance(node, ast.Constant)
            result = node.value
    value = Fraction(result)
    if max(abs(value.numerator), value.denominator) > _LARGEST:
        raise OverflowError
    return value

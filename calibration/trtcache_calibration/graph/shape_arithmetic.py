"""Follows shapes of which only some axes are known, from `Shape` to the node that uses them.

ONNX's own data propagation works only on whole graphs, and only from opset 13.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from trtcache.graph.summary import Dim
from trtcache_calibration.graph.facts import SIZE_TYPES, Fact
from trtcache_calibration.graph.single_nodes import Operands

Compute = Callable[[Sequence[NDArray[Any] | None]], list[NDArray[Any]] | None]
Shape = tuple[Dim, ...]

_MOVERS = {"Concat", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Unsqueeze"}
_KEEP_RANK = {"Pad", "Resize", "Slice", "Split", "Tile", "TopK", "Upsample"}


def with_sizes(node: ir.Node, operands: Operands, results: list[Fact], compute: Compute) -> list[Fact]:
    """Add to `results` the element values that follow from shapes alone, as in Shape followed by Gather."""
    first = operands[0] if operands else None
    if first is None or not all(fact.dtype in SIZE_TYPES and fact.is_small for fact in results):
        return results
    if node.op_type == "Shape" and first.shape is not None:
        return [results[0].holding(first.shape[node.attributes.get_int("start") : node.attributes.get_int("end")])]
    if node.op_type == "Size":
        return [results[0].holding((first.volume,))]
    if node.op_type == "Cast" and first.sizes:
        return [results[0].holding(tuple(None if _overflows(size) else size for size in first.sizes))]
    return _moved(node, operands, results, compute) if node.op_type in _MOVERS else results


def with_shapes(node: ir.Node, operands: Operands, results: list[Fact]) -> list[Fact]:
    """Add to `results` the axis lengths that follow from partly known operands."""
    first = operands[0] if operands else None
    if first is not None and node.op_type in ("Resize", "Upsample") and (scaled := _scaled(node, first, operands)):
        return [results[0]._replace(shape=scaled)]
    if first is None or all(fact.volume is not None for fact in results):
        return results
    if (shape := _shape_of(node, first, operands)) is not None:
        return [results[0]._replace(shape=shape), *results[1:]]
    reduces_in_place = node.op_type.startswith("Reduce") and node.attributes.get_int("keepdims") != 0
    if (node.op_type in _KEEP_RANK or reduces_in_place) and first.shape is not None:
        return [fact._replace(shape=(None,) * len(first.shape)) if fact.shape is None else fact for fact in results]
    return results


def _overflows(size: Dim) -> bool:
    return isinstance(size, int) and abs(size) >= 2**31


def _moved(node: ir.Node, operands: Operands, results: list[Fact], compute: Compute) -> list[Fact]:
    """Run a data movement node on element indices instead of values, to see where each element ends up."""
    if not any(fact is not None and (fact.sizes or fact.data) for fact in operands):
        return results
    pool: list[Dim] = []
    arrays: list[NDArray[Any] | None] = []
    for index, fact in enumerate(operands):
        is_moved = index == 0 or node.op_type == "Concat"
        if fact is None:
            arrays.append(None)
        elif is_moved and (elements := fact.elements()) is not None:
            arrays.append(fact.holding(tuple(range(len(pool), len(pool) + len(elements)))).array())
            pool += elements
        elif not is_moved and fact.data is not None:
            arrays.append(fact.array())
        else:
            return results
    if (moved := compute(arrays)) is None or len(moved) != len(results):
        return results
    return [fact.holding(tuple(pool[at] for at in np.ravel(to))) for fact, to in zip(results, moved, strict=True)]


def _shape_of(node: ir.Node, first: Fact, operands: Operands) -> Shape | None:
    def elements(index: int) -> Shape | None:
        return fact.elements() if index < len(operands) and (fact := operands[index]) is not None else None

    if node.op_type == "ConstantOfShape":
        return elements(0)
    if node.op_type == "Reshape" and (target := elements(1)) is not None:
        return _reshaped(first.shape, target, bool(node.attributes.get_int("allowzero")))
    if first.shape is None:
        return None
    if node.op_type == "Expand" and (target := elements(1)) is not None:
        pairs = zip_longest(reversed(first.shape), reversed(target), fillvalue=1)
        return tuple(_broadcast(*pair) for pair in pairs)[::-1]
    if node.op_type == "Resize" and not {"axes", "keep_aspect_ratio_policy"}.intersection(node.attributes):
        return elements(3) or None
    if node.op_type == "Slice" and any(fact is not None and fact.data is None for fact in operands[1:]):
        axes = [axis % len(first.shape) for axis in elements(3) or () if isinstance(axis, int) and first.shape]
        if axes and len(axes) == len(elements(3) or ()):
            return tuple(None if axis in axes else dim for axis, dim in enumerate(first.shape))
    return None


def _scaled(node: ir.Node, source: Fact, operands: Operands) -> Shape | None:
    """Runtimes multiply in float32, where 10 times 0.7 is 7. ONNX's inference makes it 6."""
    given = operands[min(2, len(operands) - 1)] if len(operands) > 1 else None
    scales = given.array().ravel().tolist() if given and given.data else node.attributes.get_floats("scales")
    if not scales or not source.shape or not all(0 < scale < 2**31 for scale in scales):
        return None
    shape = list(source.shape)
    for axis, scale in zip(node.attributes.get_ints("axes") or range(len(shape)), scales, strict=False):
        if scale != 1:
            dim = shape[axis]
            shape[axis] = int(np.float32(dim) * np.float32(scale)) if isinstance(dim, int) else None
    return tuple(shape)


def _broadcast(one: Dim, other: Dim) -> Dim:
    if one == 1 or one == other:
        return other
    if other == 1 or isinstance(one, int):
        return one
    return other if isinstance(other, int) else None


def _reshaped(source: Shape | None, target: Shape, allow_zero: bool) -> Shape:
    copied = dict(enumerate(source or ()))
    shape = [copied.get(axis) if dim == 0 and not allow_zero else dim for axis, dim in enumerate(target)]
    rest = _quotient(source, [dim for dim in shape if dim != -1]) if source is not None else None
    return tuple((rest if dim == -1 else None) if isinstance(dim, int) and dim < 0 else dim for dim in shape)


def _quotient(whole: Sequence[Dim], part: Sequence[Dim]) -> Dim:
    """Divide one shape's volume by another's. Return None unless the result is a number or one named axis."""
    above, below = (math.prod(dim for dim in dims if isinstance(dim, int)) for dims in (whole, part))
    names, cancelled = (Counter(dim for dim in dims if isinstance(dim, str)) for dims in (whole, part))
    if None in (*whole, *part) or not below or above % below or cancelled - names:
        return None
    left = list((names - cancelled).elements())
    if not left:
        return above // below
    return left[0] if len(left) == 1 and above == below else None

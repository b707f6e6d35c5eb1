"""Finds the least, greatest and nearest-to-zero element of every constant, whether stored or computed."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from trtcache_calibration.graph.operators import CASTS, MOVERS, operator
from trtcache_calibration.graph.tensor_types import Types
from trtcache_calibration.graph.weights import pieces

SMALLEST_FLOAT16 = 2.0**-24
SMALLEST_PRECISE_FLOAT16 = 2.0**-17  # This number is subnormal, but still has 7 significant bits.

_NOT_REAL = {ir.DataType.STRING, ir.DataType.COMPLEX64, ir.DataType.COMPLEX128}
_FUNCTIONS: dict[str, np.ufunc] = {
    "Abs": np.abs,
    "Add": np.add,
    "Div": np.divide,
    "Exp": np.exp,
    "Max": np.maximum,
    "Min": np.minimum,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Pow": np.power,
    "Reciprocal": np.reciprocal,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
}


@dataclass(frozen=True)
class Extremes:
    """Only finite elements count, because infinity and NaN are the same in every float type."""

    least: float
    greatest: float
    smallest: float  # the least magnitude above 0, or 0 if all are 0

    @property
    def largest(self) -> float:
        return max(-self.least, self.greatest)

    def samples(self) -> NDArray[np.float64]:
        return np.array([self.least, self.greatest, self.smallest if self.greatest > 0 else -self.smallest])


def measure(arrays: Iterable[NDArray[Any]]) -> Extremes:
    least, greatest, smallest = np.inf, -np.inf, np.inf
    for array in arrays:
        if array.dtype != np.float32:
            array = array.astype(np.float64)
        if not (finite := np.isfinite(array)).all():
            array = array[finite]
        if array.size:
            least, greatest = min(least, float(array.min())), max(greatest, float(array.max()))
            magnitudes = np.abs(array)
            smallest = min(smallest, float(magnitudes.min() or magnitudes[magnitudes > 0].min(initial=np.inf)))
    return Extremes(*(each if np.isfinite(each) else 0.0 for each in (least, greatest, smallest)))


def find_extremes(model: ir.Model, types: Types, weights_dir: Path) -> dict[ir.Value, Extremes]:
    """A tensor that only repeats or selects constants counts as a constant here, even if its shape is dynamic."""
    found: dict[ir.Value, Extremes] = {}

    def add_stored(value: ir.Value, tensor: ir.TensorProtocol | None) -> None:
        if tensor is not None and tensor.dtype not in _NOT_REAL and tensor.dtype.bitwidth >= 8:
            found[value] = measure(pieces(tensor, weights_dir))

    for graph in model.graphs():
        for value in graph.initializers.values():
            add_stored(value, value.const_value)
    for node in model.graph.all_nodes():
        name = operator(node)
        if name == "Constant":
            add_stored(node.outputs[0], ir.convenience.get_const_tensor(node.outputs[0]))
        elif name == "ConstantOfShape":
            add_stored(node.outputs[0], node.attributes.get_tensor("value", ir.tensor([0.0])))
        elif (computed := _computed(node, types, found)) is not None:
            found.update(dict.fromkeys(node.outputs, computed))
    return found


def _computed(node: ir.Node, types: Types, found: dict[ir.Value, Extremes]) -> Extremes | None:
    name = operator(node)
    if name in CASTS:
        operands = list(node.inputs[:1])
    elif name in MOVERS:
        operands = [*types.float_operands(node).values()] or list(node.inputs[1:] if name == "Where" else node.inputs)
    else:
        operands = list(node.inputs)
    samples = [found[value].samples() for value in operands if value in found]
    if not samples or len(samples) < len(operands):
        return None
    if name in CASTS or name in MOVERS:
        return measure(samples)
    function = _FUNCTIONS.get(name)
    if function is None or len(samples) != function.nin:
        return None
    with np.errstate(all="ignore"):
        return measure([function(*np.meshgrid(*samples))])

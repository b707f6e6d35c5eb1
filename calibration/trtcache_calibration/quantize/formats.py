"""What is particular to each quantized precision: how it rounds, and which layers TensorRT runs in it.

A new quantized precision needs a row in trtcache.precisions and an entry in FORMATS.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from trtcache.precisions import PRECISIONS, NumberType

Floats = NDArray[np.float32]


@dataclass(frozen=True, kw_only=True)
class Format:
    number_type: NumberType
    lowest: float
    round_in_place: Callable[[Floats], object]  # Takes values that are divided by their scale, and within range.
    operators: frozenset[str]
    has_grouped_convolutions: bool = False
    quantizes_skip_connections: bool = False
    # The input ranges that smoothing tries, as multiples of the range in the data. None of them clips the data, because
    # the rare large values that clipping sacrifices are often the values that a model depends on.
    range_factors: tuple[float, ...] = (1.0,)
    is_uniform: bool = True  # Whether all steps between neighbouring values are equal.

    @property
    def label(self) -> str:
        return self.number_type.name.upper()

    @property
    def dtype(self) -> ir.DataType:
        return ir.DataType(self.number_type.onnx_type)

    @property
    def largest(self) -> float:
        return self.number_type.largest

    @property
    def is_weights_only(self) -> bool:
        return self.number_type.is_weights_only

    def quantize(self, values: NDArray[Any], scales: NDArray[Any] | float) -> Floats:
        """Compute what QuantizeLinear does, but return the result as float32."""
        scaled: Floats = np.divide(values, scales, dtype=np.float32)
        np.minimum(scaled, self.largest, out=scaled)
        np.maximum(scaled, self.lowest, out=scaled)
        self.round_in_place(scaled)
        return scaled


def _round_to_integer(values: Floats) -> None:
    np.rint(values, out=values)


def _round_to_e4m3(values: Floats) -> None:
    """Round to 3 bits of mantissa. This is ten times as fast as a cast to ml_dtypes' float8_e4m3fn and back."""
    step = (values.view(np.uint32) & np.uint32(0x7F800000)).view(np.float32)  # the power of two at or below |value|
    np.maximum(step, 2.0**-6, out=step)  # Subnormal numbers are evenly spaced.
    step *= 2.0**-3
    values /= step
    np.rint(values, out=values)
    values *= step


FORMATS = {
    "int8": Format(
        number_type=PRECISIONS["int8"],
        lowest=-128,
        round_in_place=_round_to_integer,
        operators=frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul"}),
        has_grouped_convolutions=True,
        quantizes_skip_connections=True,
        range_factors=(1.0, 1.4, 2.0),
    ),
    "fp8": Format(
        number_type=PRECISIONS["fp8"],
        lowest=-448,
        round_in_place=_round_to_e4m3,
        operators=frozenset({"Conv", "Gemm", "MatMul"}),
        range_factors=(2.0, 4.0),  # In a floating-point format, room for larger inputs costs almost no precision.
        is_uniform=False,
    ),
    "int4": Format(
        number_type=PRECISIONS["int4"],
        lowest=-8,
        round_in_place=_round_to_integer,
        operators=frozenset({"Gemm", "MatMul"}),
    ),
}

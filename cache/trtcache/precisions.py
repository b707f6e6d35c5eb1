"""The number types that an engine can hold, and the GPUs that each needs."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from trtcache.capabilities import CLASSIC, RTX, numbers

EnginePrecision = Literal["fp32", "fp16", "bf16", "int8", "fp8", "int4", "fp4"]


@dataclass(frozen=True)
class NumberType:
    name: str
    onnx_type: int  # its number in ONNX's TensorProto.DataType
    inspector_name: str  # how TensorRT's inspector begins its name
    is_quantized: bool
    lowest_capability: dict[str, str] = field(default_factory=dict)  # by backend


# The narrowest comes first. Classic TensorRT emulates FP4 on GPUs that have FP8, and has no stated limit for INT4.
NUMBER_TYPES = {
    it.name: it
    for it in (
        NumberType("fp4", 23, "FP4", True, {CLASSIC: "8.9", RTX: "12.0"}),
        NumberType("int4", 22, "Int4", True, {RTX: "8.0"}),
        NumberType("fp8", 17, "FP8", True, {CLASSIC: "8.9", RTX: "8.9"}),
        NumberType("bf16", 16, "BFloat16", False, {CLASSIC: "8.0", RTX: "8.0"}),
    )
}


def in_table_order(types: Iterable[str | None]) -> tuple[str, ...]:
    """Names that have no row are dropped."""
    return tuple(filter(set(types).__contains__, NUMBER_TYPES))


def engine_precision(requested: str, types: Iterable[str]) -> str:
    """The narrowest quantized type that the model came with, or else the precision of the request."""
    return next((name for name in in_table_order(types) if NUMBER_TYPES[name].is_quantized), requested)


def most_demanding(backend: str, types: Iterable[str]) -> tuple[str, str] | None:
    """The type that needs the newest GPU, with the compute capability that it needs. None if any GPU will do."""
    needs = [(name, NUMBER_TYPES[name].lowest_capability.get(backend)) for name in in_table_order(types)]
    return max(((name, need) for name, need in needs if need), key=lambda it: numbers(it[1]), default=None)


def min_compute_capability(backend: str, types: Iterable[str]) -> str | None:
    return need[1] if (need := most_demanding(backend, types)) else None

"""The table of precisions. Options, keys, command-line flags, trtexec's flags and listings all read it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from trtcache.capabilities import BACKENDS, CLASSIC, RTX, Need, Requirement, numbers

DEFAULT_MIN_COSINE = 0.99


@dataclass(frozen=True, kw_only=True)
class NumberType:
    """One row of the table."""

    name: str
    onnx_type: int  # its number in ONNX's TensorProto.DataType
    inspector_name: str  # the start of its name in TensorRT's engine inspector
    largest: float  # the largest finite value
    opset: int  # the first ONNX opset that can cast to it, or quantize to it per channel or per block
    lowest_capability: dict[str, str] = field(default_factory=dict)  # by backend; left out if any GPU will do
    min_cosine: float = DEFAULT_MIN_COSINE  # the default of accuracy.min_cosine
    remainder: str = "fp32"  # the default of the option `remainder`
    is_quantized: bool = False  # Q/DQ nodes hold it, and the other layers have the precision `remainder`.
    can_be_requested: bool = False  # Otherwise an engine has it only if the model came with it.
    needs_calibration: bool = False  # Its activations need scales, from data or from a table.
    trtexec_flag: str | None = None

    @property
    def is_weights_only(self) -> bool:
        """Whether activations stay unquantized. The weights then have a scale for each block."""
        return self.is_quantized and not self.needs_calibration

    @property
    def can_overflow(self) -> bool:
        """Whether a cast from FP32 can overflow. BF16 has fewer digits than FP32, but the same range."""
        return not self.is_quantized and self.largest < 1e38

    @property
    def requirement(self) -> Requirement:
        """What a builder needs for this precision. A backend that builds with no GPU checks the target instead."""
        gpus = {name: self.lowest_capability.get(name) if it.needs_gpu else None for name, it in BACKENDS.items()}
        return Requirement(f"precision {self.name}", {name: Need(gpu=gpus[name]) for name in sorted(gpus)})


# The widest type comes first.
_ROWS = (
    NumberType(
        name="fp32", onnx_type=1, inspector_name="Float", largest=(2 - 2**-23) * 2**127, opset=1, can_be_requested=True
    ),
    NumberType(
        name="fp16",
        onnx_type=10,
        inspector_name="Half",
        largest=65504,
        opset=1,
        can_be_requested=True,
        trtexec_flag="--fp16",
    ),
    NumberType(
        name="bf16",
        onnx_type=16,
        inspector_name="BFloat16",
        largest=(2 - 2**-7) * 2**127,
        opset=13,
        lowest_capability={CLASSIC: "8.0", RTX: "8.0"},
        can_be_requested=True,
        trtexec_flag="--bf16",
    ),
    NumberType(
        name="int8",
        onnx_type=3,
        inspector_name="Int8",
        largest=127,
        opset=13,
        is_quantized=True,
        can_be_requested=True,
        needs_calibration=True,
        trtexec_flag="--int8",
    ),
    NumberType(
        name="fp8",
        onnx_type=17,
        inspector_name="FP8",
        largest=448,
        opset=19,
        lowest_capability={CLASSIC: "8.9", RTX: "8.9"},
        remainder="auto",
        is_quantized=True,
        can_be_requested=True,
        needs_calibration=True,
        trtexec_flag="--fp8",
    ),
    NumberType(
        name="int4",
        onnx_type=22,
        inspector_name="Int4",
        largest=7,
        opset=21,
        lowest_capability={RTX: "8.0"},  # NVIDIA states no limit for classic TensorRT.
        min_cosine=0.95,
        remainder="auto",
        is_quantized=True,
        can_be_requested=True,
        trtexec_flag="--int4",
    ),
    NumberType(
        name="fp4",
        onnx_type=23,
        inspector_name="FP4",
        largest=6,
        opset=23,
        lowest_capability={CLASSIC: "8.9", RTX: "12.0"},  # Classic TensorRT emulates it on GPUs that have FP8.
        is_quantized=True,
        needs_calibration=True,
    ),
)

PRECISIONS = {it.name: it for it in _ROWS}
REQUESTABLE = tuple(it.name for it in _ROWS if it.can_be_requested)
# The types that some GPUs lack, narrowest first. Only these are listed in a model's or an engine's `number_types`.
NUMBER_TYPES = {it.name: it for it in reversed(_ROWS) if it.lowest_capability}

# pydantic and typer read these as sets of choices. mypy cannot follow a Literal that is computed, hence Any.
EnginePrecision: Any = Literal[tuple(PRECISIONS)]
RequestedPrecision: Any = Literal[REQUESTABLE]


def in_table_order(types: Iterable[str | None]) -> tuple[str, ...]:
    """Keep the names that are in NUMBER_TYPES, narrowest first."""
    return tuple(filter(set(types).__contains__, NUMBER_TYPES))


def engine_precision(requested: str, types: Iterable[str]) -> str:
    """The narrowest quantized type among an engine's `number_types`, or else the precision of its request."""
    return next((name for name in in_table_order(types) if PRECISIONS[name].is_quantized), requested)


def most_demanding(backend: str, types: Iterable[str]) -> tuple[str, str] | None:
    """The type that needs the newest GPU, and the compute capability that it needs. None if any GPU will do."""
    needs = [(name, PRECISIONS[name].lowest_capability.get(backend)) for name in in_table_order(types)]
    return max(((name, need) for name, need in needs if need), key=lambda it: numbers(it[1]), default=None)


def min_compute_capability(backend: str, types: Iterable[str]) -> str | None:
    return need[1] if (need := most_demanding(backend, types)) else None

"""Chooses the layers that run in INT8, and says why others cannot."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from trtcache.errors import InvalidCalibrationError, listed
from trtcache_calibration.calibrate.scales import INT8_MAX
from trtcache_calibration.graph.constants import find_constants, read_constant
from trtcache_calibration.tables.text import table_name

CONVOLUTIONS = {"Conv", "ConvTranspose"}
KEEP_FLOAT = "keep_float"

WEIGHTED_OPERATORS = CONVOLUTIONS | {"Gemm", "MatMul"}
_MIN_CHANNELS = 16  # INT8 kernels pad channels, so below this they cost accuracy and gain no speed
_SMALLEST_SCALE = {"float32": 2.0**-126, "float16": 2.0**-24}


@dataclass(frozen=True)
class Layer:
    """A node whose first input is an activation and whose second is its weights. Scales are of the weights' type."""

    node: ir.Node
    input_scale: NDArray[Any]
    weight_scales: NDArray[Any]
    channel_axis: int
    is_small: bool

    @property
    def name(self) -> str:
        return self.node.name or ""


@dataclass(frozen=True)
class Choice:
    layers: list[Layer]  # to quantize, in graph order
    kept: dict[str, str]  # the other layers with weights: a short reason by node name
    warnings: list[str]


class _StaysFloatError(Exception):
    """Its message completes "stays in float because"."""

    def __init__(self, message: str, reason: str = "unsupported weights") -> None:
        super().__init__(message)
        self.reason = reason


def choose_layers(model: ir.Model, table: Mapping[str, float], keep_float: Collection[str]) -> Choice:
    constants, asked = find_constants(model), set(keep_float)
    layers = []
    kept: dict[str, str] = {}
    left_out: dict[str, list[str]] = defaultdict(list)
    for node in model.graph.all_nodes():
        if not has_weights(node, constants):
            continue
        if node.name in asked:
            kept[node.name] = KEEP_FLOAT
            continue
        try:
            if node.graph is not model.graph:
                raise _StaysFloatError("calibration cannot see inside If, Loop and Scan", "subgraph")
            layers.append(_describe(node, constants, table))
        except _StaysFloatError as error:
            kept[node.name or ""] = error.reason
            left_out[str(error)].append(repr(node.name))
    if not all(layer.is_small for layer in layers):
        kept |= {layer.name: "small" for layer in layers if layer.is_small}
        layers = [layer for layer in layers if not layer.is_small]
    return Choice(layers, kept, [stays_float(names, cause) for cause, names in left_out.items()])


def stays_float(names: Collection[str], cause: str) -> str:
    subject = "1 layer stays" if len(names) == 1 else f"Each of {len(names)} layers stays"
    return f"{subject} in float because {cause}: {listed(names)}."


def activation_scale(value: ir.Value, table: Mapping[str, float], dtype: np.dtype[Any]) -> NDArray[Any] | None:
    """The table's scale for a tensor as `dtype`, or None unless that is finite and above 0."""
    scale = table.get(table_name(value.name or ""), 0.0)
    if math.isnan(scale) or scale < 0:
        raise InvalidCalibrationError(
            f"The calibration table gives tensor {value.name!r} the scale {scale}; expected a positive number. "
            "Calibrate again.",
            tensor=value.name,
        )
    with np.errstate(over="ignore"):
        typed = np.array(scale).astype(dtype)
    return typed if 0 < typed < np.inf else None


def has_weights(node: ir.Node, constants: set[ir.Value]) -> bool:
    """A product of two activations, as in attention, has none. One of two constants is folded away."""
    if node.domain or node.op_type not in WEIGHTED_OPERATORS:
        return False
    return sum(value in constants for value in node.inputs[:2]) == 1


def _describe(node: ir.Node, constants: set[ir.Value], table: Mapping[str, float]) -> Layer:
    activation = node.inputs[0]
    if activation is None or activation in constants:
        raise _StaysFloatError("the constant is the first operand, not the second")
    weights = read_constant(node.inputs[1])
    if weights is None:
        raise _StaysFloatError("the weights are computed rather than stored")
    if weights.dtype.name not in _SMALLEST_SCALE:
        raise _StaysFloatError(f"the weights are {weights.dtype.name}, not float32 or float16")
    if weights.ndim < 2 or weights.size == 0:
        raise _StaysFloatError("the weights have no output channels")
    input_scale = activation_scale(activation, table, weights.dtype)
    if input_scale is None:
        scale = table.get(table_name(activation.name or ""))
        raise _StaysFloatError(
            "the calibration table has no scale for the input"
            if scale is None
            else f"the input's scale is {'0' if scale < 1 else 'infinite'} in {weights.dtype.name}",
            "no scale",
        )
    axis = _channel_axis(node, weights.ndim)
    return Layer(node, input_scale, _weight_scales(weights, axis), axis, _is_small(node, weights.shape))


def _channel_axis(node: ir.Node, rank: int) -> int:
    """The axis of the weights along which output channels lie."""
    match node.op_type:
        case "Conv":
            return 0
        case "ConvTranspose":
            return 1
        case "Gemm":
            return 0 if node.attributes.get_int("transB") else 1
    return rank - 1


def _weight_scales(weights: NDArray[Any], channel_axis: int) -> NDArray[Any]:
    other_axes = tuple(axis for axis in range(weights.ndim) if axis != channel_axis)
    amax = np.maximum(weights.max(axis=other_axes), -weights.min(axis=other_axes)).astype(np.float64)
    if not np.isfinite(amax).all():
        raise _StaysFloatError("the weights hold NaN or infinity")
    # TensorRT needs scales above 0, and a channel of zeros is exact at any.
    scales = np.where(amax > 0, np.maximum(amax / INT8_MAX, _SMALLEST_SCALE[weights.dtype.name]), 1.0)
    return scales.astype(weights.dtype)


def _is_small(node: ir.Node, shape: tuple[int, ...]) -> bool:
    if node.op_type in CONVOLUTIONS:
        return min(shape[0], shape[1] * (node.attributes.get_int("group") or 1)) < _MIN_CHANNELS
    return 1 in shape[-2:]


@dataclass(frozen=True)
class Residual:
    add: ir.Node
    skip_index: int  # which of its inputs bypasses the convolution
    convolution: Layer


def find_residuals(model: ir.Model, layers: Sequence[Layer]) -> Iterator[Residual]:
    """Find the skip inputs of residual Adds. With such an input in INT8, TensorRT can fuse the Add."""
    constants = find_constants(model)
    depths = _depths(model.graph)
    convolutions = {layer.node: layer for layer in layers if layer.node.op_type in CONVOLUTIONS}
    for node in model.graph:
        if node.domain or node.op_type != "Add" or any(value in constants for value in node.inputs):
            continue
        # Where both inputs come from convolutions, the shallower is the projection on the skip path.
        for index in sorted((0, 1), key=lambda index: -depths.get(node.inputs[index], 0)):
            source = _source(node.inputs[index], constants)
            if source in convolutions:
                yield Residual(node, 1 - index, convolutions[source])
                break


def _depths(graph: ir.Graph) -> dict[ir.Value | None, int]:
    depths: dict[ir.Value | None, int] = {}
    for node in graph:
        depth = 1 + max((depths.get(value, 0) for value in node.inputs), default=0)
        depths.update(dict.fromkeys(node.outputs, depth))
    return depths


def _source(value: ir.Value | None, constants: set[ir.Value]) -> ir.Node | None:
    """The node that makes `value` for one consumer only, looking past the biases and batch norms fused into it."""
    while value is not None and len(value.uses()) == 1 and (node := value.producer()) is not None:
        activations = [operand for operand in node.inputs if operand not in constants]
        if node.op_type not in {"Add", "BatchNormalization", "Identity", "Mul"} or len(activations) != 1:
            return node
        value = activations[0]
    return None

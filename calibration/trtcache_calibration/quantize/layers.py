"""Chooses the layers to quantize, says why the others cannot be, and finds the skip connections around them."""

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
from trtcache_calibration.graph.branches import branch_owners
from trtcache_calibration.graph.constants import find_constants, read_constant
from trtcache_calibration.quantize.formats import Floats, Format
from trtcache_calibration.tables.text import table_name

CONVOLUTIONS = {"Conv", "ConvTranspose"}
WEIGHTED_OPERATORS = CONVOLUTIONS | {"Gemm", "MatMul"}
KEEP_FLOAT = "keep_float"
SMALLEST_SCALE = {"float32": 2.0**-126, "float16": 2.0**-24}

_MIN_CHANNELS = 16  # Kernels pad channels, so with fewer, quantizing costs accuracy and gains no speed.
_PASS_THROUGH = {"Cast", "Identity", "Reshape", "Transpose"}


@dataclass(frozen=True, eq=False)
class Layer:
    """A node whose first input is an activation and whose second input is its weights.

    Smoothing and rounding see every layer as one matrix product per group: [rows, inputs] times [inputs, outputs].
    The inputs of a convolution are all positions of its kernel, channel after channel.
    """

    node: ir.Node
    shape: tuple[int, ...]  # of the weights
    dtype: np.dtype[Any]  # of the weights, and so of all scales
    channel_axis: int  # The axis of the weights that has the output channels.
    channel_maxima: NDArray[np.float64]  # The largest magnitude of each output channel's weights.
    table_scale: float | None  # The scale of the input by the calibration table. None in a weights-only format.

    @property
    def name(self) -> str:
        return self.node.name or ""

    @property
    def input(self) -> ir.Value:
        assert self.node.inputs[0] is not None
        return self.node.inputs[0]

    @property
    def is_convolution(self) -> bool:
        return self.node.op_type in CONVOLUTIONS

    @property
    def groups(self) -> int:
        return self.node.attributes.get_int("group") or 1

    @property
    def is_matrix_product(self) -> bool:
        """Whether the layer can be seen as matrices. Other layers use the table's scales and plain rounding."""
        if self.is_convolution:
            return self.node.op_type == "Conv"
        return len(self.shape) == 2 and not self.node.attributes.get_int("transA")

    @property
    def pads(self) -> bool:
        attributes = self.node.attributes
        is_automatic = (attributes.get_string("auto_pad") or "").startswith("SAME") and max(self.shape[2:]) > 1
        return is_automatic or any(attributes.get_ints("pads") or ())

    @property
    def input_count(self) -> int:
        """The number of inputs of one group's matrix."""
        return math.prod(self.shape) // self.shape[self.channel_axis]

    def matrices(self) -> Floats:
        """Read the weights as [groups, inputs, outputs]."""
        weights = read_constant(self.node.inputs[1])
        assert weights is not None
        weights = weights.astype(np.float32, copy=False)
        if self.channel_axis:
            return weights[np.newaxis]
        return weights.reshape(self.groups, -1, self.input_count).transpose(0, 2, 1)

    def from_matrices(self, matrices: NDArray[Any]) -> NDArray[Any]:
        return (matrices if self.channel_axis else matrices.transpose(0, 2, 1)).reshape(self.shape)

    def per_input(self, per_channel: Floats) -> Floats:
        """Spread one value for each input channel to [groups, inputs]."""
        return np.repeat(per_channel.reshape(self.groups, -1), math.prod(self.shape[2:]), axis=1)


@dataclass(frozen=True)
class Choice:
    layers: list[Layer]  # The layers to quantize, in graph order.
    kept: dict[str, str]  # The other layers with weights: a short reason by node name.
    warnings: list[str]


class _NotQuantizableError(Exception):
    """The message completes "is not quantized because". `reason` is the short form for the record."""

    def __init__(self, message: str, reason: str = "unsupported weights") -> None:
        super().__init__(message)
        self.reason = reason


def choose_layers(
    model: ir.Model, number_format: Format, table: Mapping[str, float], keep_float: Collection[str], block_size: int
) -> Choice:
    """A weights-only format ignores `table`, and the other formats ignore `block_size`."""
    constants, asked = find_constants(model), set(keep_float)
    visible = {model.graph, *branch_owners(model.graph)}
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
            if node.graph not in visible:
                raise _NotQuantizableError("calibration cannot see inside Loop and Scan", "subgraph")
            layer = _describe(node, constants, number_format, table)
            _check_supported(layer, number_format, block_size)
            layers.append(layer)
        except _NotQuantizableError as error:
            kept[node.name or ""] = error.reason
            left_out[str(error)].append(repr(node.name))
    rules = {"small": _is_small} | ({"output layer": _is_output_layer} if number_format.is_weights_only else {})
    for reason, applies in rules.items():
        if others := [layer for layer in layers if not applies(layer)]:
            kept |= {layer.name: reason for layer in layers if applies(layer)}
            layers = others
    return Choice(layers, kept, [not_quantized(names, cause) for cause, names in left_out.items()])


def not_quantized(names: Collection[str], cause: str) -> str:
    subject = "1 layer is" if len(names) == 1 else f"{len(names)} layers are"
    return f"{subject} not quantized because {cause}: {listed(names)}."


def table_scale(
    value: ir.Value, table: Mapping[str, float], number_format: Format, dtype: np.dtype[Any]
) -> float | None:
    """Return the scale that gives a tensor the table's range, or None unless it is finite and above 0 in `dtype`."""
    scale = table.get(table_name(value.name or ""), 0.0)
    if math.isnan(scale) or scale < 0:
        raise InvalidCalibrationError(
            f"The calibration table gives tensor {value.name!r} the scale {scale}; expected a positive number. "
            "Calibrate again.",
            tensor=value.name,
        )
    with np.errstate(over="ignore"):
        typed = float(np.array(scale * (INT8_MAX / number_format.largest)).astype(dtype))
    return typed if 0 < typed < math.inf else None


def has_weights(node: ir.Node, constants: set[ir.Value]) -> bool:
    """A product of two activations, as in attention, has no weights. A product of two constants is folded away."""
    if node.domain or node.op_type not in WEIGHTED_OPERATORS:
        return False
    return sum(value in constants for value in node.inputs[:2]) == 1


def _describe(node: ir.Node, constants: set[ir.Value], number_format: Format, table: Mapping[str, float]) -> Layer:
    activation = node.inputs[0]
    if activation is None or activation in constants:
        raise _NotQuantizableError("the constant is the first operand, not the second")
    weights = read_constant(node.inputs[1])
    if weights is None:
        raise _NotQuantizableError("the weights are computed rather than stored")
    if weights.dtype.name not in SMALLEST_SCALE:
        raise _NotQuantizableError(f"the weights are {weights.dtype.name}, not float32 or float16")
    if weights.ndim < 2 or weights.size == 0:
        raise _NotQuantizableError("the weights have no output channels")
    scale = None if number_format.is_weights_only else table_scale(activation, table, number_format, weights.dtype)
    if scale is None and not number_format.is_weights_only:
        listed_scale = table.get(table_name(activation.name or ""))
        raise _NotQuantizableError(
            "the calibration table has no scale for the input"
            if listed_scale is None
            else f"the input's scale is {'0' if listed_scale < 1 else 'infinite'} in {weights.dtype.name}",
            "no scale",
        )
    axis = _channel_axis(node, weights.ndim)
    other_axes = tuple(each for each in range(weights.ndim) if each != axis)
    maxima = np.maximum(weights.max(axis=other_axes), -weights.min(axis=other_axes)).astype(np.float64)
    if not np.isfinite(maxima).all():
        raise _NotQuantizableError("the weights hold NaN or infinity")
    return Layer(node, weights.shape, weights.dtype, axis, maxima, scale)


def _check_supported(layer: Layer, number_format: Format, block_size: int) -> None:
    kind, label = layer.node.op_type, number_format.label
    if kind not in number_format.operators:
        raise _NotQuantizableError(f"trtcache has no {label} {kind}", "unsupported operator")
    if layer.groups > 1 and not number_format.has_grouped_convolutions:
        raise _NotQuantizableError(f"trtcache has no grouped {kind} in {label}", "unsupported operator")
    if number_format.is_weights_only and not layer.is_matrix_product:
        raise _NotQuantizableError(f"{label} needs a matrix of weights and an input that is not transposed")
    if number_format.is_weights_only and layer.input_count % block_size:
        raise _NotQuantizableError(
            f"{layer.input_count} input channels are not a multiple of quantization.block_size {block_size}",
            "block size",
        )


def _channel_axis(node: ir.Node, rank: int) -> int:
    match node.op_type:
        case "Conv":
            return 0
        case "ConvTranspose":
            return 1
        case "Gemm":
            return 0 if node.attributes.get_int("transB") else 1
    return rank - 1


def _is_small(layer: Layer) -> bool:
    if layer.is_convolution:
        return min(layer.shape[0], layer.shape[1] * layer.groups) < _MIN_CHANNELS
    return 1 in layer.shape[-2:]


def _is_output_layer(layer: Layer) -> bool:
    """Whether a layer's result is an output of its graph, so that no later layer can average out its error."""
    value = layer.node.outputs[0]
    while not value.is_graph_output() and len(readers := value.consumers()) == 1:
        adds_bias = readers[0].op_type == "Add" and any(it and it.is_initializer() for it in readers[0].inputs)
        if readers[0].op_type not in _PASS_THROUGH and not adds_bias:
            break
        value = readers[0].outputs[0]
    return value.is_graph_output()


@dataclass(frozen=True)
class Residual:
    add: ir.Node
    skip_index: int  # The Add's input that bypasses the convolution.
    convolution: Layer


def find_residuals(model: ir.Model, layers: Sequence[Layer]) -> Iterator[Residual]:
    """Find the skip inputs of residual Adds. With such an input in INT8, TensorRT can fuse the Add."""
    constants = find_constants(model)
    depths = _depths(model.graph)
    convolutions = {layer.node: layer for layer in layers if layer.is_convolution}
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
    """Return the node that computes `value` for a single reader, skipping biases and batch normalizations."""
    while value is not None and len(value.uses()) == 1 and (node := value.producer()) is not None:
        activations = [operand for operand in node.inputs if operand not in constants]
        if node.op_type not in {"Add", "BatchNormalization", "Identity", "Mul"} or len(activations) != 1:
            return node
        value = activations[0]
    return None

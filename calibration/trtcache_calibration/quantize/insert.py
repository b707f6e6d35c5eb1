"""Turns a float model and its calibration table into a model with the Q/DQ nodes that TensorRT builds as INT8."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from trtcache.errors import InvalidOptionsError
from trtcache_calibration.graph.opsets import with_opset
from trtcache_calibration.quantize.layers import (
    KEEP_FLOAT,
    Choice,
    Layer,
    activation_scale,
    choose_layers,
    find_residuals,
    stays_float,
)

_PER_CHANNEL_OPSET = 13
_FLOAT16_SCALES_OPSET = 19


@dataclass(frozen=True)
class _Quantization:
    layer: str  # whose precision it follows
    scale: NDArray[Any]
    axis: int | None = None  # None for one scale over the whole tensor


_Plan = dict[ir.Node, dict[int, _Quantization]]  # by consumer and the index of its input


class Quantizer:
    """Reads the weights once, and can then quantize any choice of layers. `table` is as `parse_table` returns it."""

    def __init__(self, model: ir.Model, table: Mapping[str, float], keep_float: Collection[str] = ()) -> None:
        choice = choose_layers(model, table, keep_float)
        if not choice.layers:
            raise _nothing_to_quantize(choice)
        has_float16 = any(layer.input_scale.dtype == np.float16 for layer in choice.layers)
        self._model = with_opset(model, _FLOAT16_SCALES_OPSET if has_float16 else _PER_CHANNEL_OPSET)
        if self._model is not model:
            choice = choose_layers(self._model, table, keep_float)
        self._plan = _plan(self._model, choice.layers, table, keep_float)
        self.layers = [layer.name for layer in choice.layers]
        self.kept = choice.kept
        self.warnings = choice.warnings

    def quantize(self, layers: Collection[str]) -> ir.Model:
        """A copy of the model with those of `self.layers` in INT8. Its float weights stay where they are."""
        model, wanted = self._model.clone(), set(layers)
        pairs = _Pairs(model)
        # In graph order, so that a shared pair precedes all its consumers.
        for original, node in zip(self._model.graph, list(model.graph), strict=True):
            for index, quantization in self._plan.get(original, {}).items():
                if quantization.layer in wanted:
                    pairs.insert(node, index, quantization)
        return model


def _nothing_to_quantize(choice: Choice) -> InvalidOptionsError:
    reasons = list(choice.warnings)
    if asked := [repr(name) for name, reason in choice.kept.items() if reason == KEEP_FLOAT]:
        reasons.append(stays_float(asked, "keep_float says so"))
    why = " ".join(reasons) or "It has no Conv, ConvTranspose, Gemm or MatMul with constant weights."
    return InvalidOptionsError(f"Nothing in this model can be quantized to INT8. {why} Use fp32 or fp16.")


def _plan(model: ir.Model, layers: list[Layer], table: Mapping[str, float], keep_float: Collection[str]) -> _Plan:
    plan: _Plan = {
        layer.node: {
            0: _Quantization(layer.name, layer.input_scale),
            1: _Quantization(layer.name, layer.weight_scales, layer.channel_axis),
        }
        for layer in layers
    }
    for residual in find_residuals(model, layers):
        skip = residual.add.inputs[residual.skip_index]
        assert skip is not None
        scale = activation_scale(skip, table, residual.convolution.input_scale.dtype)
        if scale is not None and residual.add.name not in keep_float:
            plan[residual.add] = {residual.skip_index: _Quantization(residual.convolution.name, scale)}
    return plan


class _Pairs:
    """Puts QuantizeLinear and DequantizeLinear pairs into the main graph, one for all consumers of a tensor."""

    def __init__(self, model: ir.Model) -> None:
        self._graph = model.graph
        self._dequantized: dict[tuple[ir.Value, int | None], ir.Value] = {}
        self._names = {node.name for node in model.graph.all_nodes()}
        for graph in model.graphs():
            self._names.update(graph.initializers, (value.name for value in graph.inputs))
            self._names.update(value.name for node in graph for value in node.outputs)

    def insert(self, consumer: ir.Node, index: int, quantization: _Quantization) -> None:
        value = consumer.inputs[index]
        assert value is not None
        key = (value, quantization.axis)  # tied weights may be read along different axes
        if key not in self._dequantized:
            self._dequantized[key] = self._add_pair(value, quantization, consumer)
        consumer.replace_input_with(index, self._dequantized[key])

    def _add_pair(self, value: ir.Value, quantization: _Quantization, before: ir.Node) -> ir.Value:
        stem = value.name
        scale = self._add_initializer(f"{stem}_scale", quantization.scale)
        zero_point = self._add_initializer(f"{stem}_zero_point", np.zeros(quantization.scale.shape, np.int8))
        for operator, suffix in (("QuantizeLinear", "quantized"), ("DequantizeLinear", "dequantized")):
            node = ir.node(
                operator,
                [value, scale, zero_point],
                {} if quantization.axis is None else {"axis": quantization.axis},
                outputs=[ir.Value(name=self._unique(f"{stem}_{suffix}"))],
                name=self._unique(f"{stem}_{operator}"),
            )
            self._graph.insert_before(before, node)
            value = node.outputs[0]
        return value

    def _add_initializer(self, name: str, array: NDArray[Any]) -> ir.Value:
        tensor = ir.tensor(array, name=self._unique(name))
        value = ir.val(tensor.name, tensor.dtype, array.shape, const_value=tensor)
        self._graph.register_initializer(value)
        return value

    def _unique(self, name: str) -> str:
        while name in self._names:
            name += "_"
        self._names.add(name)
        return name

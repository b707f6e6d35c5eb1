"""Writes quantized layers into a graph as Q/DQ nodes, in the forms that TensorRT builds."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from trtcache_calibration.graph.constants import read_constant
from trtcache_calibration.graph.editor import Editor
from trtcache_calibration.graph.weights import renamed
from trtcache_calibration.quantize.formats import Floats, Format
from trtcache_calibration.quantize.layers import Layer
from trtcache_calibration.quantize.smoothing import InputScaling


@dataclass(frozen=True, eq=False)
class QuantizedWeights:
    scales: ir.TensorProtocol
    axis: int
    block_size: int | None = None
    levels: ir.TensorProtocol | None = None  # None if a QuantizeLinear node is to round the model's own weights.
    bias_correction: Floats | None = None  # To be added to each output channel.


class QdqWriter:
    """Edits one model. Layers must be written in graph order, so that a shared node comes before all its readers."""

    def __init__(self, model: ir.Model, number_format: Format) -> None:
        self._format = number_format
        self._editor = Editor(model)
        self._shared: dict[tuple[object, ...], ir.Value] = {}

    def quantize_input(self, node: ir.Node, index: int, scaling: InputScaling, layer: Layer) -> None:
        """`node` is the model's copy of `layer`, or the Add of a skip connection around it."""
        value = node.inputs[index]
        assert value is not None
        key = (node.graph, value, scaling.scale if scaling.factors is None else scaling)
        if key not in self._shared:
            stem = value.name or ""
            if scaling.factors is not None:
                factors = self._per_channel(node, f"{stem}_smoothing", 1 / scaling.factors, layer)
                value = self._add(node, "Mul", [value, factors], f"{stem}_smoothed")
                if scaling.shift is not None:
                    shift = self._per_channel(node, f"{stem}_shift", -scaling.shift / scaling.factors, layer)
                    value = self._add(node, "Add", [value, shift], f"{stem}_shifted")
            if scaling.scale is not None:
                value = self._add_pair(node, value, stem, ir.tensor(np.array(scaling.scale, layer.dtype)), {})
            self._shared[key] = value
        node.replace_input_with(index, self._shared[key])

    def quantize_weights(self, node: ir.Node, weights: QuantizedWeights, layer: Layer) -> None:
        original = node.inputs[1]
        assert original is not None
        stem = original.name or ""
        # Tied weights share their nodes, unless they are read along different axes or were fitted to one layer.
        key = (node.graph, original, weights.axis if weights.levels is None else weights)
        if key not in self._shared:
            attributes = {"axis": weights.axis} | ({"block_size": weights.block_size} if weights.block_size else {})
            self._shared[key] = self._add_pair(node, original, stem, weights.scales, attributes, weights.levels)
        node.replace_input_with(1, self._shared[key])
        self._editor.drop_if_unused(original)
        if weights.bias_correction is not None:
            self._add_to_bias(node, weights.bias_correction, layer)

    def _add_pair(
        self,
        reader: ir.Node,
        value: ir.Value,
        stem: str,
        scales: ir.TensorProtocol,
        attributes: dict[str, int],
        levels: ir.TensorProtocol | None = None,
    ) -> ir.Value:
        operands = [self._constant(reader, f"{stem}_scale", scales)]
        if not self._format.is_weights_only:
            zeros = np.zeros(scales.shape.numpy(), self._format.dtype.numpy())
            operands.append(self._constant(reader, f"{stem}_zero_point", ir.tensor(zeros)))
        if levels is None:
            value = self._add(reader, "QuantizeLinear", [value, *operands], f"{stem}_quantized", attributes, stem)
        else:
            value = self._constant(reader, f"{stem}_quantized", levels)
        return self._add(reader, "DequantizeLinear", [value, *operands], f"{stem}_dequantized", attributes, stem)

    def _add_to_bias(self, node: ir.Node, correction: Floats, layer: Layer) -> None:
        """A Conv or Gemm gets a new bias input if it can. Otherwise an Add takes over the layer's output."""
        result = node.outputs[0]
        correction = correction * node.attributes.get_float("alpha", 1.0)
        old = node.inputs[2] if len(node.inputs) > 2 else None
        bias = np.zeros(1) if old is None else read_constant(old)
        if node.op_type != "MatMul" and bias is not None and node.attributes.get_float("beta", 1.0) == 1:
            node.resize_inputs(3)
            corrected = ir.tensor((bias + correction).astype(layer.dtype))
            node.replace_input_with(2, self._constant(node, f"{result.name}_bias", corrected))
            if old is not None:
                self._editor.drop_if_unused(old)
            return
        readers = list(result.uses())
        addend = self._per_channel(node, f"{result.name}_bias", correction, layer)
        total = self._editor.apply("Add", [result, addend], "corrected")
        for reader, index in readers:
            reader.replace_input_with(index, total)
        self._editor.move_output(result, total)

    def _per_channel(self, reader: ir.Node, name: str, values: NDArray[Any], layer: Layer) -> ir.Value:
        spatial = [1] * (len(layer.shape) - 2)
        return self._constant(reader, name, ir.tensor(values.astype(layer.dtype).reshape(-1, *spatial)))

    def _constant(self, reader: ir.Node, name: str, tensor: ir.TensorProtocol) -> ir.Value:
        return self._editor.add_constant(renamed(tensor, self._editor.unique(name)), reader.outputs[0])

    def _add(
        self,
        reader: ir.Node,
        op_type: str,
        inputs: list[ir.Value],
        name: str,
        attributes: dict[str, int] | None = None,
        stem: str | None = None,
    ) -> ir.Value:
        """Add a node just before its reader. TensorRT fuses Q/DQ with a layer only within the same If branch."""
        result = ir.Value(name=self._editor.unique(name))
        node_name = self._editor.unique(f"{stem or name}_{op_type}")
        assert reader.graph is not None
        reader.graph.insert_before(reader, ir.node(op_type, inputs, attributes, outputs=[result], name=node_name))
        return result

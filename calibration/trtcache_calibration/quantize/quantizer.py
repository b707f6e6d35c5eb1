"""Quantizes a float model: chooses the layers, fits their scales and weights, and writes the Q/DQ graph."""

from collections import defaultdict
from collections.abc import Callable, Collection, Container, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from trtcache.accuracy import ScaleChange
from trtcache.errors import InvalidOptionsError
from trtcache_calibration.data.datasets import Dataset
from trtcache_calibration.graph.opsets import with_opset
from trtcache_calibration.graph.weights import WeightFile
from trtcache_calibration.quantize.formats import FORMATS, Floats, Format
from trtcache_calibration.quantize.insert import QdqWriter, QuantizedWeights
from trtcache_calibration.quantize.layers import (
    KEEP_FLOAT,
    SMALLEST_SCALE,
    Choice,
    Layer,
    Residual,
    choose_layers,
    find_residuals,
    not_quantized,
    table_scale,
)
from trtcache_calibration.quantize.rounding import ErrorFeedback, Rounder, column_slices
from trtcache_calibration.quantize.samples import LayerInputs, sharing_key
from trtcache_calibration.quantize.smoothing import InputScaling, choose_scaling

_FLOAT16_SCALES_OPSET = 19

OnProgress = Callable[[float], None]


@dataclass(frozen=True)
class Fit:
    """All that smoothing and refining have decided."""

    scalings: dict[Layer, InputScaling]
    weights: dict[Layer, QuantizedWeights]
    refined: set[str]


class Quantizer:
    """Starts with the table's scales and weights rounded to nearest. `smooth` and `refine` improve on that.

    `table` is as `parse_table` returns it. New weights go into `scratch`, a folder inside `weights_dir`.
    """

    def __init__(
        self,
        model: ir.Model,
        precision: str,
        table: Mapping[str, float],
        *,
        keep_float: Collection[str],
        block_size: int,
        weights_dir: Path,
        scratch: Path,
    ) -> None:
        self.format = number_format = FORMATS[precision]
        choice = choose_layers(model, number_format, table, keep_float, block_size)
        if not choice.layers:
            raise _nothing_to_quantize(choice, number_format)
        has_float16 = any(layer.dtype == np.float16 for layer in choice.layers)
        self._model = with_opset(model, max(number_format.number_type.opset, _FLOAT16_SCALES_OPSET * has_float16))
        if self._model is not model:
            choice = choose_layers(self._model, number_format, table, keep_float, block_size)
        self.layers = [layer.name for layer in choice.layers]
        self.kept = choice.kept
        self.warnings = choice.warnings
        self.refined: set[str] = set()

        self._layers = choice.layers
        self._table = table
        self._weights_dir = weights_dir
        self._samples_file = scratch / "layer-inputs"
        self._file = WeightFile(scratch / "quantized.data", weights_dir)
        self._rounder = Rounder(number_format, block_size)
        self._inputs: LayerInputs | None = None
        self._scalings = {layer: InputScaling(layer.table_scale) for layer in choice.layers}
        self._weights: dict[Layer, QuantizedWeights] = {}
        residuals = find_residuals(self._model, choice.layers) if number_format.quantizes_skip_connections else ()
        self._residuals = {it.add: it for it in residuals if it.add.name not in keep_float}

    @property
    def has_samples(self) -> bool:
        return self._inputs is not None

    def sample(self, dataset: Dataset, held_out: Container[int], on_progress: OnProgress) -> None:
        """Record the inputs of the layers, on all batches but `held_out`. `smooth` and `refine` fit to these."""
        layers = [layer for layer in self._layers if layer.is_matrix_product]
        self._inputs = LayerInputs(
            self._model, layers, dataset, held_out, self._weights_dir, self._samples_file, on_progress
        )

    def smooth(self, on_progress: OnProgress) -> None:
        """Give each layer's input the scaling that measures best."""
        inputs = self._inputs
        assert inputs is not None
        readers: dict[tuple[ir.Value, int], list[Layer]] = defaultdict(list)
        for layer in filter(inputs.covers, self._layers):
            readers[layer.input, len(layer.shape)].append(layer)
        for done, layers in enumerate(readers.values(), start=1):
            with np.errstate(all="ignore"):  # A candidate that overflows has an error of NaN, and is not chosen.
                self._scalings |= dict.fromkeys(layers, choose_scaling(layers, inputs, self._rounder))
            on_progress(done / len(readers))
        self._weights.clear()

    def refine(self, on_progress: OnProgress) -> None:
        """Round the weights so that their errors cancel, and correct the biases. The inputs' scales do not change."""
        inputs = self._inputs
        assert inputs is not None
        sharing = defaultdict(list)
        for layer in filter(inputs.covers, self._layers):
            sharing[sharing_key(layer)].append(layer)
        for done, layers in enumerate(sharing.values(), start=1):
            rows = inputs.rows(layers[0])
            received = self._scalings[layers[0]].apply(layers[0], rows, self.format)
            feedback = ErrorFeedback(received)
            for layer in layers:
                self._weights[layer] = self._round(layer, (rows.mean(axis=1), received.mean(axis=1)), feedback)
            on_progress(done / len(sharing))
        self.refined = {layer.name for layers in sharing.values() for layer in layers}

    def save(self) -> Fit:
        return Fit(dict(self._scalings), dict(self._weights), self.refined)

    def restore(self, fit: Fit) -> None:
        self._scalings, self._weights, self.refined = dict(fit.scalings), dict(fit.weights), fit.refined

    def reset(self) -> None:
        """Go back to the table's scales, and to weights that are rounded to nearest."""
        self.restore(Fit({layer: InputScaling(layer.table_scale) for layer in self._layers}, {}, set()))

    def quantize(self, layers: Collection[str]) -> ir.Model:
        """Return a copy of the model in which the named layers are quantized."""
        model, wanted = self._model.clone(), set(layers)
        by_node = {layer.node: layer for layer in self._layers if layer.name in wanted}
        smoothed = {layer.input for layer in by_node.values() if self._scalings[layer].factors is not None}
        writer = QdqWriter(model, self.format)
        for original, node in zip(self._model.graph.all_nodes(), list(model.graph.all_nodes()), strict=True):
            if layer := by_node.get(original):
                writer.quantize_input(node, 0, self._scalings[layer], layer)
                writer.quantize_weights(node, self._weights_of(layer), layer)
            elif (residual := self._residuals.get(original)) and residual.convolution.name in wanted:
                self._quantize_skip(writer, node, residual, smoothed)
        return model

    def changed_scales(self, layers: Collection[str]) -> dict[str, ScaleChange]:
        """Describe each input of the named layers that is not quantized with the table's scale, by tensor name."""
        wanted = set(layers)
        return {
            layer.input.name or "": ScaleChange(
                table_scale=layer.table_scale,
                scale=scaling.scale,
                smoothed=scaling.factors is not None,
                shifted=scaling.shift is not None,
            )
            for layer, scaling in self._scalings.items()
            if layer.name in wanted and (scaling.factors is not None or scaling.scale != layer.table_scale)
        }

    def close(self) -> None:
        self._samples_file.unlink(missing_ok=True)

    def _quantize_skip(self, writer: QdqWriter, add: ir.Node, residual: Residual, smoothed: set[ir.Value]) -> None:
        """An INT8 skip input lets TensorRT pass INT8 between blocks. Next to smoothing, it would only add error."""
        skip, total = residual.add.inputs[residual.skip_index], residual.add.outputs[0]
        assert skip is not None
        if not smoothed.isdisjoint([skip, total, *(node.outputs[0] for node in total.consumers())]):
            return
        shared = (
            scaling.scale
            for layer, scaling in self._scalings.items()
            if layer.input is skip and scaling.factors is None
        )
        if scale := next(shared, None) or table_scale(skip, self._table, self.format, residual.convolution.dtype):
            writer.quantize_input(add, residual.skip_index, InputScaling(scale), residual.convolution)

    def _weights_of(self, layer: Layer) -> QuantizedWeights:
        if layer not in self._weights:
            scaling = self._scalings[layer]
            if scaling.shift is not None:
                assert self._inputs is not None
                rows = self._inputs.rows(layer)
                means = rows.mean(axis=1), scaling.apply(layer, rows, self.format).mean(axis=1)
                self._weights[layer] = self._round(layer, means, None)
            elif scaling.factors is not None or self.format.is_weights_only:
                self._weights[layer] = self._round(layer, None, None)
            else:
                # TensorRT needs scales above 0, and a channel of zeros is exact at any scale.
                scales = np.maximum(layer.channel_maxima / self.format.largest, SMALLEST_SCALE[layer.dtype.name])
                scales = np.where(layer.channel_maxima > 0, scales, 1.0).astype(layer.dtype)
                self._weights[layer] = QuantizedWeights(ir.tensor(scales), layer.channel_axis)
        return self._weights[layer]

    def _round(
        self, layer: Layer, means: tuple[Floats, Floats] | None, feedback: ErrorFeedback | None
    ) -> QuantizedWeights:
        """`means` are the mean rows that the float layer and the quantized layer receive. They correct the bias."""
        rounder, matrices = self._rounder, layer.matrices()
        levels = np.empty(matrices.shape, self.format.dtype.numpy())
        all_scales, corrections = [], []
        for columns in column_slices(matrices):
            original = np.ascontiguousarray(matrices[:, :, columns])
            weights = self._scalings[layer].apply_to_weights(layer, original)
            scales = rounder.scales(weights, feedback.variances if feedback else None)
            scales = np.maximum(scales, SMALLEST_SCALE[layer.dtype.name])
            rounded = rounder.compensated(weights, scales, feedback) if feedback else rounder.nearest(weights, scales)
            levels[:, :, columns] = rounded
            all_scales.append(scales.astype(layer.dtype))
            if means:
                found = means[1][:, np.newaxis] @ rounder.dequantize(rounded, scales)
                corrections.append(means[0][:, np.newaxis] @ original - found)
        stored = self._file.add(layer.from_matrices(levels))
        correction = np.concatenate(corrections, axis=2).reshape(-1) if corrections else None
        joined = np.concatenate(all_scales, axis=2)
        if not self.format.is_weights_only:
            return QuantizedWeights(ir.tensor(joined.reshape(-1)), layer.channel_axis, None, stored, correction)
        by_block = self._file.add(joined[0] if layer.channel_axis else joined[0].T)
        return QuantizedWeights(by_block, 1 - layer.channel_axis, rounder.block_size, stored, correction)


def _nothing_to_quantize(choice: Choice, number_format: Format) -> InvalidOptionsError:
    reasons = list(choice.warnings)
    if asked := [repr(name) for name, reason in choice.kept.items() if reason == KEEP_FLOAT]:
        reasons.append(not_quantized(asked, "keep_float says so"))
    why = " ".join(reasons) or "It has no Conv, ConvTranspose, Gemm or MatMul with constant weights."
    other = "another quantization.block_size, " if "block size" in choice.kept.values() else ""
    return InvalidOptionsError(
        f"Nothing in this model can be quantized to {number_format.label}. {why} Use {other}fp32 or fp16."
    )

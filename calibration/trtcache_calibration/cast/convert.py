"""Converts a float32 model to FP16 or BF16 by writing casts into its graph, for a strongly typed TensorRT network."""

import contextlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from trtcache.errors import InvalidModelError, InvalidOptionsError
from trtcache.precisions import PRECISIONS
from trtcache_calibration.cast.extremes import SMALLEST_FLOAT16
from trtcache_calibration.cast.placement import place_nodes
from trtcache_calibration.graph import operators
from trtcache_calibration.graph.editor import Editor
from trtcache_calibration.graph.operators import operator, opset_of
from trtcache_calibration.graph.opsets import with_opset
from trtcache_calibration.graph.tensor_types import Types
from trtcache_calibration.graph.weights import convert, pieces

_DTYPES = {name: ir.DataType(PRECISIONS[name].onnx_type) for name in ("fp16", "bf16")}


@dataclass(frozen=True)
class Cast:
    model: ir.Model
    kept: dict[str, str]  # By node name. Each reason completes the phrase "stays in FP32 because".
    layers: int  # The nodes that compute in float32, without nodes that only move data or fold into constants.
    layers_lowered: int


def cast(
    model: ir.Model,
    precision: str,
    *,
    ranges: Mapping[str, float] | None,
    keep_float: Collection[str],
    weights_dir: Path,
    scratch: Path,
) -> Cast:
    """Return a 16-bit copy of `model` with the same inputs and outputs, in a newer opset if the type needs one.

    `ranges` has the largest magnitude that each activation reached in FP32, if there was data. `keep_float` has
    exact node names. Large converted weights go into `scratch`, a folder inside `weights_dir`.
    """
    dtype = _DTYPES[precision]
    model = _with_opset_for(model, dtype).clone()
    types = Types(model)
    placement = place_nodes(model, dtype, types, ranges or {}, keep_float, weights_dir)
    if placement.lowered:
        _Rewriter(model, dtype, types, weights_dir, scratch).lower(placement.lowered)
    kept = {node.name or "": reason for node, reason in placement.kept.items()}
    return Cast(model, kept, len(placement.layers), len(placement.lowered.intersection(placement.layers)))


def _with_opset_for(model: ir.Model, dtype: ir.DataType) -> ir.Model:
    """Raise the opset until all operators accept `dtype`, or as far as ONNX can convert the model."""
    opsets = range(opset_of(model), onnx.defs.onnx_opset_version() + 1)
    names = {operator(node) for node in model.graph.all_nodes()} & operators.LOWERABLE
    if dtype == ir.DataType.BFLOAT16:
        names -= operators.NO_BF16_IN_TENSORRT | operators.QUANTIZERS
    needed = {next((each for each in opsets if operators.takes(name, each, dtype)), 0) for name in names | {"Cast"}}
    for opset in sorted(needed, reverse=True) if names else ():
        with contextlib.suppress(InvalidModelError):  # Operators that need this opset then stay in FP32.
            converted = with_opset(model, opset)
            _restore_node_names(model, converted)
            return converted
    return model


def _restore_node_names(original: ir.Model, converted: ir.Model) -> None:
    """When ONNX's converter replaces a node, such as Upsample with Resize, it keeps only the name of the output."""
    present = {node.name for node in converted.graph.all_nodes()}
    lost = {node.outputs[0].name: node.name for node in original.graph.all_nodes() if node.name not in present}
    for node in converted.graph.all_nodes() if lost else ():
        node.name = lost.get(node.outputs[0].name, node.name)


class _Rewriter:
    """Inserts the casts. Each tensor is converted at most once, and its readers share the converted copy."""

    def __init__(self, model: ir.Model, dtype: ir.DataType, types: Types, weights_dir: Path, scratch: Path) -> None:
        self._model = model
        self._dtype = dtype
        self._types = types
        self._weights_dir = weights_dir
        self._scratch = scratch
        self._editor = Editor(model)
        self._narrow: set[ir.Value] = set()
        self._copies: dict[ir.Value, ir.Value] = {}

    def lower(self, lowered: set[ir.Node]) -> None:
        for node in list(self._model.graph.all_nodes()):
            wanted_narrow = self._types.float_operands(node) if node in lowered else {}
            takes_any = operator(node) in operators.SHAPE_READERS | {"Cast"}
            for index, value in enumerate(node.inputs):
                if value is not None and not takes_any and (index in wanted_narrow) != (value in self._narrow):
                    node.replace_input_with(index, self._converted(value))
            if node in lowered:
                self._narrow.update(self._types.float_results(node))

        for graph in self._model.graphs():
            for value in dict.fromkeys(graph.outputs):
                if value in self._narrow:
                    self._editor.move_output(value, self._converted(value))
        for value in self._narrow:
            value.type = ir.TensorType(self._dtype)
        for value in self._copies.keys() - self._narrow:
            self._editor.drop_if_unused(value)

    def _converted(self, value: ir.Value) -> ir.Value:
        if value not in self._copies:
            self._copies[value] = self._convert(value)
        return self._copies[value]

    def _convert(self, value: ir.Value) -> ir.Value:
        if value in self._narrow:
            return self._editor.cast(value, ir.DataType.FLOAT)
        tensor = ir.convenience.get_const_tensor(value)
        if tensor is None:
            return self._editor.cast(value, self._dtype)
        if any(operator(use.node) in operators.QUANTIZERS and use.idx == 1 for use in value.uses()):
            # The scale of a nearly dead channel would round to 0, which TensorRT refuses.
            scales = np.concatenate(list(pieces(tensor, self._weights_dir))).reshape(tensor.shape.numpy())
            tensor = ir.tensor(np.asarray(np.copysign(np.maximum(np.abs(scales), SMALLEST_FLOAT16), scales + 0.0)))
        name = self._editor.unique(f"{value.name}_{self._dtype.short_name()}")
        return self._editor.add_constant(convert(tensor, self._dtype, name, self._weights_dir, self._scratch), value)


def require_own_precision(model: ir.Model, precision: str) -> None:
    """Refuse a model that has no float32 layers to convert, unless its own types already match `precision`."""
    values = [*model.graph.inputs, *(value for graph in model.graphs() for value in graph.initializers.values())]
    types: set[int | None] = {value.const_value.dtype if value.const_value else value.dtype for value in values}
    types |= {node.attributes.get_int("to") for node in model.graph.all_nodes() if node.op_type == "Cast"}
    if types & {*_DTYPES.values(), ir.DataType.DOUBLE} != {_DTYPES[precision]}:
        raise InvalidOptionsError(
            f"Nothing in this model can be cast to {precision.upper()}: it has no layer that computes in float32. "
            "Use fp32, which keeps the model's own types, or export the model in float32."
        )

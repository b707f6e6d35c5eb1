"""Lowers a float32 model to FP16 or BF16 by writing casts into its graph, for a strongly typed TensorRT network."""

import contextlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import onnx
import onnx_ir as ir

from trtcache.errors import InvalidModelError
from trtcache_calibration.cast import operators
from trtcache_calibration.cast.editor import Editor
from trtcache_calibration.cast.extremes import SMALLEST_FLOAT16
from trtcache_calibration.cast.operators import operator, opset_of
from trtcache_calibration.cast.placement import make_plan
from trtcache_calibration.cast.simulation import simulate
from trtcache_calibration.cast.tensor_types import Types
from trtcache_calibration.cast.weights import convert, pieces
from trtcache_calibration.graph.opsets import with_opset

__all__ = ["Cast", "cast", "simulate"]

_DTYPES = {"fp16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16}


@dataclass(frozen=True)
class Cast:
    model: ir.Model
    kept: dict[str, str]  # by node name; each reason completes "stays in FP32 because"
    layers: int  # nodes that computed in float32; not those that only move data or fold into constants
    layers_lowered: int


def cast(
    model: ir.Model,
    precision: Literal["fp16", "bf16"],
    *,
    ranges: Mapping[str, float] | None,
    keep_float: Collection[str],
    weights_dir: Path,
    scratch: Path,
) -> Cast:
    """A lowered copy of `model`, with the same inputs and outputs. Its opset is raised if the type needs that.

    `ranges` has the largest magnitude that each activation reached in FP32, if there was data. `keep_float` has
    exact node names. Large converted weights go into `scratch`, a folder inside `weights_dir`.
    """
    dtype = _DTYPES[precision]
    model = _with_opset_for(model, dtype).clone()
    types = Types(model)
    plan = make_plan(model, dtype, types, ranges or {}, keep_float, weights_dir)
    if plan.lowered:
        _Rewriter(model, dtype, types, weights_dir, scratch).lower(plan.lowered)
    kept = {node.name or "": reason for node, reason in plan.kept.items()}
    return Cast(model, kept, len(plan.layers), len(plan.lowered.intersection(plan.layers)))


def _with_opset_for(model: ir.Model, dtype: ir.DataType) -> ir.Model:
    """The model in the oldest opset where its operators take `dtype`, or as near to that as it converts."""
    opsets = range(opset_of(model), onnx.defs.onnx_opset_version() + 1)
    names = {operator(node) for node in model.graph.all_nodes()} & operators.LOWERABLE
    if dtype == ir.DataType.BFLOAT16:
        names -= operators.NO_BF16_IN_TENSORRT | operators.QUANTIZERS
    needed = {next((each for each in opsets if operators.takes(name, each, dtype)), 0) for name in names | {"Cast"}}
    for opset in sorted(needed, reverse=True) if names else ():
        with contextlib.suppress(InvalidModelError):  # the operators that needed it are then reported as kept
            converted = with_opset(model, opset)
            _restore_node_names(model, converted)
            return converted
    return model


def _restore_node_names(original: ir.Model, converted: ir.Model) -> None:
    """Where the converter replaces a node, as Upsample with Resize, only the name of its result survives."""
    present = {node.name for node in converted.graph.all_nodes()}
    lost = {node.outputs[0].name: node.name for node in original.graph.all_nodes() if node.name not in present}
    for node in converted.graph.all_nodes() if lost else ():
        node.name = lost.get(node.outputs[0].name, node.name)


class _Rewriter:
    """Gives each float32 tensor at most one twin of the other type, which all who need that type share."""

    def __init__(self, model: ir.Model, dtype: ir.DataType, types: Types, weights_dir: Path, scratch: Path) -> None:
        self._model = model
        self._dtype = dtype
        self._types = types
        self._weights_dir = weights_dir
        self._scratch = scratch
        self._editor = Editor(model)
        self._low: set[ir.Value] = set()
        self._twins: dict[ir.Value, ir.Value] = {}

    def lower(self, lowered: set[ir.Node]) -> None:
        for node in list(self._model.graph.all_nodes()):
            wanted_low = self._types.float_operands(node) if node in lowered else {}
            takes_any = operator(node) in operators.SHAPE_READERS | {"Cast"}
            for index, value in enumerate(node.inputs):
                if value is not None and not takes_any and (index in wanted_low) != (value in self._low):
                    node.replace_input_with(index, self._twin(value))
            if node in lowered:
                self._low.update(self._types.float_results(node))

        for graph in self._model.graphs():
            for value in dict.fromkeys(graph.outputs):
                if value in self._low:
                    self._editor.move_output(value, self._twin(value))
        for value in self._low:
            value.type = ir.TensorType(self._dtype)
        for value in self._twins.keys() - self._low:
            self._editor.drop_if_unused(value)

    def _twin(self, value: ir.Value) -> ir.Value:
        if value not in self._twins:
            self._twins[value] = self._make_twin(value)
        return self._twins[value]

    def _make_twin(self, value: ir.Value) -> ir.Value:
        if value in self._low:
            return self._editor.cast(value, ir.DataType.FLOAT)
        tensor = ir.convenience.get_const_tensor(value)
        if tensor is None:
            return self._editor.cast(value, self._dtype)
        if any(operator(use.node) in operators.QUANTIZERS and use.idx == 1 for use in value.uses()):
            # The scale of a nearly dead channel would round to 0, which TensorRT refuses.
            scales = np.concatenate(list(pieces(tensor, self._weights_dir))).reshape(tensor.shape.numpy())
            tensor = ir.tensor(np.asarray(np.maximum(scales, SMALLEST_FLOAT16)))
        name = self._editor.unique(f"{value.name}_{self._dtype.short_name()}")
        return self._editor.add_constant(convert(tensor, self._dtype, name, self._weights_dir, self._scratch), value)

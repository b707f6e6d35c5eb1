"""Finds the element type, and where possible the shape, of every tensor of a model."""

import uuid
from collections.abc import Iterator, Sequence

import onnx
import onnx_ir as ir

from trtcache_calibration.graph.editor import all_values
from trtcache_calibration.graph.operators import is_exact_operand, operator, opset_of, schema

_LARGEST_SHAPE_TENSOR = 64  # In elements. Shape inference reads small tensors such as axes, and never weights.


class Types:
    """The types and shapes of a model's tensors. The model is not changed."""

    def __init__(self, model: ir.Model) -> None:
        self._dtypes: dict[ir.Value, ir.DataType] = {}
        self._shapes: dict[ir.Value, ir.Shape] = {}
        inferred = _infer(model)
        for position, value in enumerate(all_values(model)):
            stored = value.const_value
            for source in (inferred.get(str(position)), value):
                if source is not None and isinstance(source.type, ir.TensorType) and source.dtype:
                    self._dtypes[value] = source.dtype
                    if source.shape is not None:
                        self._shapes.setdefault(value, source.shape)
            if stored is not None:
                self._dtypes[value] = stored.dtype
        nodes, known = list(model.graph.all_nodes()), -1
        while known < len(self._dtypes):
            known = len(self._dtypes)
            for node in [*nodes, *reversed(nodes)]:
                self._share_types(node, opset_of(model))

    def dtype(self, value: ir.Value) -> ir.DataType | None:
        """Return None for a sequence, and for a custom operator's output whose type cannot be deduced."""
        return self._dtypes.get(value)

    def declare(self, value: ir.Value, dtype: ir.DataType) -> None:
        self._dtypes[value] = dtype

    def shape(self, value: ir.Value) -> ir.Shape | None:
        return self._shapes.get(value)

    def float_operands(self, node: ir.Node) -> dict[int, ir.Value]:
        """Return the float32 inputs, by index, that change type when the node is converted to 16 bits."""
        return {
            index: value
            for index, value in enumerate(node.inputs)
            if value is not None and self.dtype(value) == ir.DataType.FLOAT and not is_exact_operand(node, index)
        }

    def float_results(self, node: ir.Node) -> list[ir.Value]:
        return [value for value in node.outputs if self.dtype(value) == ir.DataType.FLOAT]

    def _share_types(self, node: ir.Node, opset: int) -> None:
        """Deduce types from the operator's schema, because ONNX's inference stops at the first custom operator."""
        found = schema(operator(node), opset)
        if found is None or all(value is None or value in self._dtypes for value in [*node.inputs, *node.outputs]):
            return
        groups: dict[str, list[ir.Value]] = {}
        for formals, values in ((found.inputs, node.inputs), (found.outputs, node.outputs)):
            for variable, value in _by_type_variable(formals, values):
                groups.setdefault(variable, []).append(value)
        for group in groups.values():
            if known := next(filter(None, map(self.dtype, group)), None):
                for value in group:
                    self._dtypes.setdefault(value, known)
        if node.op_type == "Cast":
            self._dtypes.setdefault(node.outputs[0], ir.DataType(node.attributes["to"].as_int()))


def _by_type_variable(
    formals: Sequence[onnx.defs.OpSchema.FormalParameter], values: Sequence[ir.Value | None]
) -> Iterator[tuple[str, ir.Value]]:
    for index, value in enumerate(values if formals else ()):
        formal = formals[min(index, len(formals) - 1)]
        if value is not None and formal.is_homogeneous:
            yield formal.type_str, value


def _infer(model: ir.Model) -> dict[str | None, ir.Value]:
    """Return typed copies of the values. They are named by position, because two branches may share names."""
    light = model.clone()
    values = list(all_values(light))
    for prefix in (uuid.uuid4().hex, ""):  # in two steps, since an initializer may not take another's name
        for position, value in enumerate(values):
            value.name = value.name and f"{prefix}{position}"
    for graph in light.graphs():
        for value in graph.initializers.values():
            tensor = value.const_value
            if tensor is not None and tensor.size > _LARGEST_SHAPE_TENSOR:  # Avoid copying the weights.
                value.const_value = ir.ExternalTensor(
                    "absent", 0, 0, tensor.dtype, shape=ir.Shape(tensor.shape.numpy()), name=value.name or ""
                )
    light.ir_version = max(light.ir_version, 4)  # In older versions, an initializer must also be an input.
    for node in light.graph.all_nodes():
        light.opset_imports.setdefault(node.domain, 1)
    try:
        inferred = onnx.shape_inference.infer_shapes(ir.to_proto(light), data_prop=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return {}  # TensorRT takes some models that ONNX refuses; the operators' schemas still give most types
    return {value.name: value for value in all_values(ir.from_proto(inferred))}

"""Rewrites a BF16 model in float32, which is exact. The cast to FP16 then has its usual checks for overflow."""

from pathlib import Path

import onnx_ir as ir

from trtcache_calibration.graph.editor import Editor, all_values
from trtcache_calibration.graph.single_nodes import is_standard
from trtcache_calibration.graph.weights import convert

_BF16, _FP32 = ir.DataType.BFLOAT16, ir.DataType.FLOAT
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "precision", "softmax_precision", "stash_type")


def widen_bf16(model: ir.Model, weights_dir: Path, scratch: Path) -> ir.Model:
    """Return a copy that computes in float32 wherever `model` computes in BF16. Inputs and outputs keep their types.

    A model with a custom operator is returned unchanged, because the operator may need BF16.
    """
    if not all(map(is_standard, model.graph.all_nodes())):
        return model
    model = model.clone()
    graph, editor = model.graph, Editor(model)
    inputs, outputs = (
        [it for it in dict.fromkeys(values) if it.dtype == _BF16] for values in (graph.inputs, graph.outputs)
    )
    for value in all_values(model):
        if (tensor := value.const_value) is not None and tensor.dtype == _BF16:
            value.const_value = convert(tensor, _FP32, value.name or "", weights_dir, scratch)
        if isinstance(value.type, ir.TensorType) and value.dtype == _BF16 and value not in inputs:
            value.type = ir.TensorType(_FP32)
    for node in graph.all_nodes():
        for name, attribute in list(node.attributes.items()):
            if name in _TYPE_ATTRIBUTES and attribute.value == _BF16:
                node.attributes[name] = ir.AttrInt64(name, _FP32)
            elif attribute.type == ir.AttributeType.TENSOR and attribute.as_tensor().dtype == _BF16:
                node.attributes[name] = ir.AttrTensor(
                    name, convert(attribute.as_tensor(), _FP32, "", weights_dir, scratch)
                )
    for value in inputs:
        readers, wide = list(value.uses()), editor.cast(value, _FP32)
        for reader, index in readers:
            reader.replace_input_with(index, wide)
    for value in (value for value in outputs if value not in inputs):
        editor.move_output(value, narrow := editor.cast(value, _BF16))
        narrow.type = ir.TensorType(_BF16)
    return model

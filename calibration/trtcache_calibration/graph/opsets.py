"""Raises a model's opset without renaming its tensors or moving its weights."""

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from trtcache.errors import InvalidModelError

_FIRST_HALF_PIXEL_RESIZE = 11


def with_opset(model: ir.Model, minimum: int) -> ir.Model:
    """Return `model` itself if its opset is `minimum` or newer, and otherwise a converted copy."""
    current = model.opset_imports.get("") or model.opset_imports.get("ai.onnx", minimum)
    if current >= minimum:
        return model
    converted = ir.from_proto(_convert(ir.to_proto(model), current, minimum))
    converted.ir_version = max(model.ir_version, onnx.helper.find_min_ir_version_for([_opset_id(minimum)]))
    _reattach_weights(model, converted)
    _forget_inferred_shapes(model, converted)
    if current < _FIRST_HALF_PIXEL_RESIZE:
        _keep_asymmetric_resizing(converted)
    NameFixPass()(converted)  # the converter's own nodes have no names
    return converted


def _opset_id(version: int) -> onnx.OperatorSetIdProto:
    return onnx.helper.make_opsetid("", version)


def _convert(proto: onnx.ModelProto, current: int, target: int) -> onnx.ModelProto:
    # Where the converter replaces a node, it keeps the name of the node's output only if it is a graph output.
    output_count = len(proto.graph.output)
    outputs = {output.name for output in proto.graph.output}
    for name in (name for node in proto.graph.node for name in node.output if name and name not in outputs):
        proto.graph.output.add(name=name)
    try:
        converted = onnx.version_converter.convert_version(proto, target)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise InvalidModelError(
            f"This precision needs opset {target}, and the model cannot be converted from opset {current}. "
            f"Export it with opset {target} or newer, or use fp32. The converter says: {error}"
        ) from error
    del converted.graph.output[output_count:]
    return converted


def _reattach_weights(original: ir.Model, converted: ir.Model) -> None:
    """A serialized reference to external data does not say which folder it is relative to."""
    tensors = {name: value.const_value for graph in original.graphs() for name, value in graph.initializers.items()}
    for graph in converted.graphs():
        for name, value in graph.initializers.items():
            if isinstance(tensors.get(name), ir.ExternalTensor):
                value.const_value = tensors[name]


def _forget_inferred_shapes(original: ir.Model, converted: ir.Model) -> None:
    """The converter's shape inference makes up names for dimensions, also those of the model's own outputs."""
    for node in converted.graph.all_nodes():
        for value in node.outputs:
            if not value.is_graph_output():
                value.shape = value.type = None
    for before, after in zip(original.graph.outputs, converted.graph.outputs, strict=True):
        after.shape = before.shape


def _keep_asymmetric_resizing(model: ir.Model) -> None:
    """Opset 11 changed where Resize samples by default, and ONNX's converter ignores the change."""
    for node in model.graph.all_nodes():
        if node.op_type == "Resize" and not node.domain:
            for name, value in (("coordinate_transformation_mode", "asymmetric"), ("nearest_mode", "floor")):
                node.attributes.setdefault(name, ir.AttrString(name, value))

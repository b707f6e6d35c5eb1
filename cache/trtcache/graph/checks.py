"""Rejects models that TensorRT cannot build, or would silently build into an engine that computes something else."""

import onnx
from onnx import AttributeProto, TensorProto

from trtcache.errors import InvalidModelError, UnsupportedOperatorError, listed
from trtcache.graph.live import describe_node, domain_of
from trtcache.graph.model import Model, function_defaults, function_id
from trtcache.graph.quantization import QDQ

IO_TYPES = frozenset(
    TensorProto.DataType.Value(name)
    for name in (
        *("FLOAT", "FLOAT16", "BFLOAT16", "DOUBLE", "FLOAT8E4M3FN", "FLOAT8E8M0", "FLOAT4E2M1"),
        *("INT4", "INT8", "UINT8", "INT32", "INT64", "BOOL"),
    )
)
# These ONNX Runtime operators behave exactly like the standard operators of the same name.
SAME_AS_STANDARD = {("com.microsoft", name) for name in (*QDQ, "Gelu", "GridSample", "Trilu")}


def check_interface(model: Model) -> list[str]:
    """Rejects input and output types that TensorRT lacks, and returns warnings about any that it changes."""
    inputs = set(model.main.graph.inputs)
    declared = [("input", value) for value in model.proto.graph.input if value.name in inputs]
    declared += [("output", value) for value in model.proto.graph.output if value.type.WhichOneof("value")]
    warnings, refused = [], []
    for role, value in declared:
        element = value.type.tensor_type.elem_type
        if not value.type.HasField("tensor_type"):
            kind = (value.type.WhichOneof("value") or "undefined").removesuffix("_type")
            refused.append(f"{role} {value.name!r} ({kind})")
        elif element == TensorProto.DOUBLE:
            warnings.append(f"TensorRT has no double: the engine's {role} {value.name!r} is float32.")
        elif element not in IO_TYPES and (element or role == "input"):
            known = element in TensorProto.DataType.values()
            refused.append(
                f"{role} {value.name!r} ({TensorProto.DataType.Name(element).lower() if known else element})"
            )
    if refused:
        raise InvalidModelError(
            f"TensorRT cannot take the type of {listed(refused)}. Export the model with tensors of float32, float16, "
            "bfloat16, int8, uint8, int32, int64 or bool there, and convert outside it."
        )
    return warnings + [
        f"The input {name!r} is also an output, so TensorRT calls the input '__{name}'."
        for name in model.main.graph.outputs
        if name in inputs
    ]


def check_references(model: Model) -> None:
    """Rejects attribute references (`ref_attr_name`) anywhere but on a node inside a function.

    Elsewhere there is no caller to supply the value, and the attribute would be read as zero.
    """
    for graph in model.main.graph.walk():
        for node in graph.nodes:
            if reference := _first_reference(node.attributes):
                raise _misplaced_reference(reference, describe_node(node.proto))
    for (_, name, _), body in model.functions.items():
        if reference := _first_reference(function_defaults(body)):
            raise _misplaced_reference(reference, f"function {name!r}")


def _first_reference(attributes: list[AttributeProto]) -> AttributeProto | None:
    return next((attribute for attribute in attributes if attribute.ref_attr_name), None)


def _misplaced_reference(reference: AttributeProto, owner: str) -> InvalidModelError:
    return InvalidModelError(
        f"The attribute {reference.name!r} of the {owner} refers to {reference.ref_attr_name!r}, which ONNX allows "
        "only for a node in a function. Export the model again."
    )


def check_domains(model: Model) -> None:
    """Rejects custom operators that have the name of a standard ONNX operator.

    TensorRT's parser ignores operator domains, so it would build the standard operator instead.
    """
    nodes = [
        node.proto
        for body in model.bodies
        for graph in body.graph.walk()
        for node in graph.nodes
        if domain_of(node.proto.domain) not in ("", "trt")
        and function_id(node.proto) not in model.functions
        and (node.proto.domain, node.proto.op_type) not in SAME_AS_STANDARD
        and onnx.defs.has(node.proto.op_type)
    ]
    if nodes:
        raise UnsupportedOperatorError(
            f"TensorRT would take the {listed(map(describe_node, nodes))} for the standard operator of the same "
            "name. Export the model with standard ONNX operators only."
        )

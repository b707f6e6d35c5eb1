"""The entry points of this package, which return a model's graph hash or its validated summary."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from trtcache.errors import InvalidModelError, UnsupportedOperatorError
from trtcache.graph.checks import check_domains, check_interface, check_references
from trtcache.graph.digest import digest_model
from trtcache.graph.inputs import input_specs
from trtcache.graph.locations import files_beside
from trtcache.graph.model import Model, function_id
from trtcache.graph.number_types import fp16_removes_bf16, number_types
from trtcache.graph.quantization import check_quantization
from trtcache.graph.sizes import check_sizes
from trtcache.graph.summary import ModelSummary


def graph_hash(path: Path, external_data: Mapping[str, Path] | None = None) -> str:
    """Returns the graph hash of an ONNX model. By default, external data is read from the model's folder."""
    model = Model(path)
    files = files_beside(path, model.locations) if external_data is None else external_data
    return digest_model(model, model.weights(files)).graph_hash


def summarise(model: Model, external_data: Mapping[str, Path], *, lenient: bool = False) -> ModelSummary:
    """Validates a model and returns everything about it that cache keys need.

    With `lenient`, types and operators that TensorRT cannot build are accepted, because the model will be partitioned.
    """
    check_sizes(model)
    check_references(model)
    weights = model.weights(external_data)
    digests = digest_model(model, weights)
    warnings: list[str] = []
    with suppress(*((InvalidModelError, UnsupportedOperatorError) if lenient else ())):
        warnings = check_interface(model)
        check_domains(model)
    quantization = check_quantization(model, weights, lenient=lenient)
    return ModelSummary(
        graph_hash=digests.graph_hash,
        tensor_names=digests.tensor_names,
        node_names=digests.node_names,
        structure=digests.structure,
        inputs=input_specs(model),
        has_int8_qdq=quantization.has_int8,
        external_files=model.match_files(external_data),
        warnings=tuple(warnings),
        number_types=(types := number_types(model)),
        fp16_removes_bf16="bf16" in types and fp16_removes_bf16(model),
        has_layers_in_branches=_has_layers_in_branches(model),
        has_negative_int4_scales=quantization.has_negative_int4_scales,
    )


def _has_layers_in_branches(model: Model) -> bool:
    """Whether an If branch may hold a layer with weights. A call of a function counts, because the function may."""
    nodes = (node for body in model.bodies for graph in body.graph.walk() for node in graph.nodes)
    branches = (it for node in nodes if node.proto.op_type == "If" for each in node.subgraphs.values() for it in each)
    return any(
        node.proto.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul") or function_id(node.proto) in model.functions
        for branch in branches
        for node in branch.nodes
    )

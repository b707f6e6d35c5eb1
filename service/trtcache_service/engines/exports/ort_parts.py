"""A partitioned model as one ONNX model: an EPContext node for each engine, and the other parts' own nodes."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx
import onnx_ir as ir
from onnx import helper

from trtcache.capabilities import BACKENDS, title
from trtcache.parts import Part, Tensor
from trtcache_service.build.model.saved_model import stored_tensors
from trtcache_service.engines.exports.engine_description import EngineDescription
from trtcache_service.engines.exports.ort import context_node, context_notes


@dataclass(frozen=True)
class EnginePart:
    part: Part
    engine: EngineDescription
    file: str


@dataclass(frozen=True)
class OnnxPart:
    part: Part
    model: bytes
    weights_file: str  # If the part has external weights, the export holds them under this name.


def joined_model(
    name: str, parts: Sequence[EnginePart | OnnxPart], inputs: list[Tensor], outputs: list[Tensor]
) -> tuple[bytes, list[str]]:
    """Return the serialized model, and what a program must know before it runs that model."""
    model = helper.make_model(helper.make_graph([], name, [], []), opset_imports=[], producer_name="trtcache")
    graph, opsets, model.ir_version = model.graph, {}, 8
    boundary: dict[str, onnx.ValueInfoProto] = {}
    taken = {tensor.name for it in parts for tensor in (*it.part.inputs, *it.part.outputs)}
    notes: list[str] = []
    for it in parts:
        if isinstance(it, EnginePart):
            node, *ends = context_node(it.engine, f"trtcache_{it.engine.key}_{it.part.index}", it.file)
            graph.node.append(node)
            opsets[node.domain] = 1
            boundary |= {value.name: value for values in ends for value in values}
            notes += [f"Part {it.part.index}: {note}" for note in context_notes(it.engine)]
        else:
            own = _with_own_names(it, taken)
            graph.node.extend(own.graph.node)
            graph.initializer.extend(own.graph.initializer)
            opsets |= {opset.domain: opset.version for opset in own.opset_import}
            model.ir_version = max(model.ir_version, own.ir_version)
            boundary = {value.name: value for value in (*own.graph.input, *own.graph.output)} | boundary
    graph.input.extend(boundary[tensor.name] for tensor in inputs if tensor.name in boundary)
    graph.output.extend(boundary[tensor.name] for tensor in outputs)
    # ONNX Runtime cannot infer the types of an EPContext node's outputs.
    ends_of_model = {tensor.name for tensor in (*inputs, *outputs)}
    graph.value_info.extend(value for value in boundary.values() if value.name not in ends_of_model)
    model.opset_import.extend(helper.make_opsetid(*opset) for opset in sorted(({"": 17} | opsets).items()))
    target = next(it.engine.target for it in parts if isinstance(it, EnginePart))
    purpose = f"For {BACKENDS[target.backend].ort_provider} with {title(target.backend, target.version)}."
    model.doc_string = " ".join([purpose, *notes])
    return model.SerializeToString(deterministic=True), notes


def _with_own_names(it: OnnxPart, taken: set[str]) -> onnx.ModelProto:
    """Prefix a part's inner names, because constants and shape arithmetic are copied into several parts."""
    model = ir.from_proto(onnx.ModelProto.FromString(it.model))
    graph, prefix = model.graph, f"part{it.part.index}/"
    while any(name.startswith(prefix) for name in taken):
        prefix = f"_{prefix}"
    ends = {*graph.inputs, *graph.outputs}
    for scope in list(model.graphs()):
        for value in list(
            dict.fromkeys(
                [*scope.inputs, *scope.initializers.values(), *(out for node in scope for out in node.outputs)]
            )
        ):
            if value.name and value not in ends:
                value.name = prefix + value.name
        for node in scope:
            node.name = node.name and prefix + node.name
    proto = ir.to_proto(model)
    for tensor in stored_tensors(proto):
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = it.weights_file
    return proto

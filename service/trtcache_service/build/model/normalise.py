"""Bringing a graph to the form that every later step assumes: no functions, and unique names."""

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from trtcache.errors import InvalidModelError
from trtcache_service.build.model.inlining import inline_functions

Aliases = dict[ir.Node, set[str]]

_MARK = "trtcache.node:"


def normalised(proto: onnx.ModelProto) -> tuple[ir.Model, Aliases]:
    """Return the model, and the names by which `keep_float` can select each node: its new and original names, and the
    names of the nodes and function calls that contain it.
    """
    try:
        model = ir.serde.deserialize_model(proto)
        for body in (model.graph, *(function.graph for function in model.functions.values())):
            for node in body.all_nodes():
                node.metadata_props[f"{_MARK}{node.name}"] = ""  # the inliner hands a call's marks to what replaces it
        if model.functions:
            inline_functions(model)
            passes.RemoveUnusedNodesPass()(model)  # what only a function's unused output needed
            passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
        passes.NameFixPass()(model)
    except (RuntimeError, TypeError, ValueError) as error:  # The errors of onnx-ir's passes are RuntimeErrors.
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise InvalidModelError(
            f"The model cannot be prepared for TensorRT: {cause!s:.500}. Export it again, with any functions inlined."
        ) from error
    _separate_subgraph_names(model)
    aliases: Aliases = {}
    _take_marks(model.graph, set(), aliases)
    return model, aliases


def _separate_subgraph_names(model: ir.Model) -> None:
    """NameFixPass lets nodes of different graphs share a name."""
    taken = {node.name for node in model.graph.all_nodes()}
    seen = {node.name for node in model.graph}
    for place, node in enumerate(model.graph.all_nodes()):
        if node.graph is not model.graph and node.name in seen:
            while node.name in taken:
                node.name = f"{node.name}_{place}"
            taken.add(node.name)
        seen.add(node.name)


def _take_marks(graph: ir.Graph, around: set[str], aliases: Aliases) -> None:
    for node in graph:
        aliases[node] = around | {node.name or ""} | {mark.removeprefix(_MARK) for mark in node.metadata_props}
        node.metadata_props.clear()
        for attribute in node.attributes.values():
            if attribute.type == ir.AttributeType.GRAPH:
                _take_marks(attribute.as_graph(), aliases[node], aliases)

"""Bringing a graph to the form that every later step assumes: no functions, and unique names."""

from collections.abc import Iterable

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnx_ir.passes.common import inliner

from trtcache.errors import InvalidModelError

Aliases = dict[ir.Node, set[str]]

_MARK = "trtcache.node:"


class _UsedNames(set[str]):
    def __init__(self) -> None:
        super().__init__()
        self.last_numbers: dict[str, int] = {}


class _InlinePass(passes.InlinePass):
    """onnx-ir looks for a free name from 2 upwards each time, which takes minutes for some thousand calls."""

    def _reset(self, model: ir.Model) -> None:
        super()._reset(model)
        self._used_value_names, self._used_node_names = _UsedNames(), _UsedNames()


def _make_unique_name(name: str, callstack: list[str], used_names: set[str]) -> str:
    """The name that onnx-ir would choose, and that stored tables hold, found from where the last search ended."""
    last_numbers = used_names.last_numbers if isinstance(used_names, _UsedNames) else {}
    candidate, number = name, last_numbers.get(name, 1)
    while candidate in used_names:
        number += 1
        candidate = f"{name}_{number}"
    last_numbers[name] = number
    used_names.add(candidate)
    return candidate


def _abbreviate(function_ids: Iterable[ir.OperatorIdentifier]) -> dict[ir.OperatorIdentifier, str]:
    """onnx-ir compares every function with every other, for labels that reach no name."""
    return {identifier: "_".join(identifier) for identifier in function_ids}


inliner._make_unique_name = _make_unique_name
inliner._abbreviate = _abbreviate


def normalised(proto: onnx.ModelProto) -> tuple[ir.Model, Aliases]:
    """The model, and all that each node answers to: its name now and in the file, and those of the nodes around it."""
    try:
        model = ir.serde.deserialize_model(proto)
        for body in (model.graph, *(function.graph for function in model.functions.values())):
            for node in body.all_nodes():
                node.metadata_props[f"{_MARK}{node.name}"] = ""  # the inliner hands a call's marks to what replaces it
        if model.functions:
            _InlinePass()(model)
            passes.RemoveUnusedNodesPass()(model)  # what only a function's unused output needed
            passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
        passes.NameFixPass()(model)
    except (RuntimeError, TypeError, ValueError) as error:  # its own are RuntimeErrors, as is a failure to copy a node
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

"""Opens an ONNX model and finds its live graph, the local functions that it calls, and its external-data files."""

import graphlib
from collections import ChainMap
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, SparseTensorProto, TensorProto

from trtcache.errors import InvalidModelError, listed
from trtcache.graph.live import LiveGraph, Weight, describe_node, domain_of, live_function, live_graph
from trtcache.graph.locations import match_locations, normalise_location
from trtcache.graph.skeleton import MODEL_FILE, read_skeleton
from trtcache.graph.weights import Weights, external_span, map_file

FunctionId = tuple[str, str, str]  # domain, name, overload


@dataclass(frozen=True)
class Body:
    """The main graph or a local function, together with the opset versions that apply inside it."""

    graph: LiveGraph
    opsets: Mapping[str, int]


class Model:
    """An ONNX file that is parsed and structurally checked, while its large weights stay on disk."""

    def __init__(self, path: Path) -> None:
        self._bytes = map_file(path)
        self.proto = read_skeleton(self._bytes)
        self._all_locations = _all_locations(self.proto)
        self._opsets = _opsets(self.proto)
        self.main = Body(live_graph(self.proto.graph, is_main=True), self._opsets)
        if not self.main.graph.outputs or "" in self.main.graph.inputs + self.main.graph.outputs:
            raise InvalidModelError("The graph has no outputs, or an unnamed input or output. Export it again.")
        if not self.main.opsets:
            raise InvalidModelError("The model names no opset version. Export it again with a current exporter.")
        self.functions: dict[FunctionId, Body] = {}
        self.callers_first = self._trace_functions()

    @property
    def bodies(self) -> list[Body]:
        """The main graph and every local function that it calls."""
        return [self.main, *self.functions.values()]

    @cached_property
    def locations(self) -> list[str]:
        """The external-data locations of the weights that the outputs depend on."""
        spans = (external_span(tensor) for tensor in self.tensors() if tensor.data_location == TensorProto.EXTERNAL)
        return sorted({location for location, _, _ in spans} - {MODEL_FILE})

    def match_files(self, names: Collection[str]) -> dict[str, str]:
        """Maps each external-data location of the model to the matching file name in `names`."""
        return match_locations(self.locations, names, self._all_locations.difference(self.locations))

    def weights(self, files: Mapping[str, Path]) -> Weights:
        """Returns a reader for the model's weights. `files` maps uploaded file names to their paths."""
        names = self.match_files(files)
        return Weights(self._bytes, {location: files[name] for location, name in names.items()})

    def is_custom(self, body: Body, node: NodeProto) -> bool:
        """Whether the node's operator is neither a standard one nor a local function."""
        domain, operator, _ = identity = function_id(node)
        return identity not in self.functions and not onnx.defs.has(operator, body.opsets.get(domain, 0), domain)

    def tensors(self) -> Iterator[TensorProto]:
        """Yields the tensors of all live weights. A sparse weight gives its values and its indices."""
        return (part for weight in self.stored_weights for part in _parts(weight))

    @cached_property
    def stored_weights(self) -> list[Weight]:
        """All weights that the outputs depend on, including those in subgraphs, functions and node attributes."""
        weights: list[Weight] = []
        for body in self.bodies:
            attributes = list(function_defaults(body))
            for graph in body.graph.walk():
                weights += graph.weights.values()
                attributes += [attribute for node in graph.nodes for attribute in node.attributes]
            for attribute in attributes:
                weights += weights_in(attribute)
        return weights

    def _trace_functions(self) -> list[FunctionId]:
        """Fills `self.functions` with the local functions in use, and returns their ids with callers before callees."""
        defined: dict[FunctionId, list[FunctionProto]] = {}
        for function in self.proto.functions:
            defined.setdefault((domain_of(function.domain), function.name, function.overload), []).append(function)
        callees: dict[FunctionId | None, list[FunctionId]] = {}
        pending: list[tuple[FunctionId | None, Body]] = [(None, self.main)]
        for caller, body in pending:
            _check_all_defined(body.graph)
            nodes = [node.proto for graph in body.graph.walk() for node in graph.nodes] if defined else []
            for callee in filter(defined.__contains__, map(function_id, nodes)):
                callees.setdefault(caller, []).append(callee)
                if callee not in self.functions:
                    self.functions[callee] = self._function_body(defined[callee])
                    pending.append((callee, self.functions[callee]))
        try:
            callees_first = list(graphlib.TopologicalSorter(callees).static_order())
        except graphlib.CycleError as error:
            names = listed(repr(name) for _, name, _ in error.args[1])
            raise InvalidModelError(f"The local functions {names} call themselves; ONNX forbids that.") from None
        return list(filter(None, reversed(callees_first)))

    def _function_body(self, definitions: list[FunctionProto]) -> Body:
        function, *others = definitions
        if others:
            raise InvalidModelError(f"The model defines the function {function.name!r} twice. Export it again.")
        if any(default.HasField("g") or default.graphs for default in function.attribute_proto):
            raise InvalidModelError(
                f"The function {function.name!r} has a graph as an attribute's default, which is not supported. "
                "Inline the function with onnx.inliner."
            )
        return Body(live_function(function), ChainMap(_opsets(function), self._opsets))


def function_id(node: NodeProto) -> FunctionId:
    return domain_of(node.domain), node.op_type, node.overload


def function_defaults(body: Body) -> list[AttributeProto]:
    """Returns the default values of a function's attributes, sorted by name. The main graph has none."""
    proto = body.graph.proto
    return sorted(proto.attribute_proto, key=lambda item: str(item.name)) if isinstance(proto, FunctionProto) else []


def weights_in(attribute: AttributeProto) -> list[Weight]:
    weights: list[Weight] = [*attribute.tensors, *attribute.sparse_tensors]
    if attribute.HasField("t"):
        weights.append(attribute.t)
    if attribute.HasField("sparse_tensor"):
        weights.append(attribute.sparse_tensor)
    return weights


def _parts(weight: Weight) -> tuple[TensorProto, ...]:
    return (weight.values, weight.indices) if isinstance(weight, SparseTensorProto) else (weight,)


def _all_locations(model: onnx.ModelProto) -> set[str]:
    """Returns every external-data location in the model, including the locations of unused weights.

    A model that points outside its upload is rejected even if the weight would never be read.
    """
    weights: list[Weight] = []
    pending: list[GraphProto | FunctionProto] = [model.graph, *model.functions]
    pending += [graph for info in model.training_info for graph in (info.initialization, info.algorithm)]
    for graph in pending:
        attributes = [attribute for node in graph.node for attribute in node.attribute]
        if isinstance(graph, GraphProto):
            weights += [*graph.initializer, *graph.sparse_initializer]
        else:
            attributes += graph.attribute_proto
        for attribute in attributes:
            weights += weights_in(attribute)
            pending += [attribute.g, *attribute.graphs] if attribute.HasField("g") else attribute.graphs
    external = (part for weight in weights for part in _parts(weight) if part.data_location == TensorProto.EXTERNAL)
    named = dict.fromkeys(entry.value for part in external for entry in part.external_data if entry.key == "location")
    return {normalise_location(location) for location in named if location not in ("", MODEL_FILE)}


def _opsets(proto: onnx.ModelProto | FunctionProto) -> dict[str, int]:
    opsets: dict[str, int] = {}
    for opset in proto.opset_import:
        if not 0 <= opset.version < 2**31:
            raise InvalidModelError(f"The model names the opset version {opset.version}. Export it again.")
        domain = domain_of(opset.domain)
        # ONNX uses the highest version if a domain is imported twice.
        opsets[domain] = max(opset.version, opsets.get(domain, 0))
    return opsets


def _check_all_defined(graph: LiveGraph) -> None:
    """Raises if the main graph or a function reads a tensor that nothing defines."""
    if graph.captures:
        name = graph.captures[0]
        user = next((node for inner in graph.walk() for node in inner.nodes if name in node.inputs), None)
        subject = f"The {describe_node(user.proto)}" if user else "An output of the graph"
        raise InvalidModelError(f"{subject} needs the tensor {name!r}, which nothing makes. Export the model again.")

"""Finds a graph's live nodes and weights, which are the ones that its outputs depend on.

They are put in canonical order, which depends neither on their names nor on their order in the file.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, SparseTensorProto, TensorProto

from trtcache.errors import InvalidModelError

Weight = TensorProto | SparseTensorProto

# Maps each non-tensor attribute of a Constant node to (AttributeProto field, element type, TensorProto field).
_CONSTANT_FORMS = {
    "value_float": ("f", TensorProto.FLOAT, "float_data"),
    "value_floats": ("floats", TensorProto.FLOAT, "float_data"),
    "value_int": ("i", TensorProto.INT64, "int64_data"),
    "value_ints": ("ints", TensorProto.INT64, "int64_data"),
    "value_string": ("s", TensorProto.STRING, "string_data"),
    "value_strings": ("strings", TensorProto.STRING, "string_data"),
}


@dataclass(slots=True)
class LiveNode:
    """A node that the graph's outputs depend on, with its subgraphs reduced to their live nodes too."""

    proto: NodeProto
    inputs: list[str]
    outputs: list[str]
    attributes: list[AttributeProto]  # sorted by name
    subgraphs: dict[str, list["LiveGraph"]]  # by attribute name


@dataclass(slots=True)
class LiveGraph:
    """A graph or function reduced to the nodes and weights that its outputs depend on."""

    proto: GraphProto | FunctionProto
    inputs: list[str]
    outputs: list[str]
    nodes: list[LiveNode] = field(default_factory=list)  # in topological order
    weights: dict[str, Weight] = field(default_factory=dict)  # both initializers and Constant nodes
    captures: list[str] = field(default_factory=list)  # tensors that this graph reads from an enclosing graph

    def walk(self) -> Iterator["LiveGraph"]:
        """Yields this graph and all its subgraphs, recursively."""
        yield self
        for node in self.nodes:
            for subgraphs in node.subgraphs.values():
                for subgraph in subgraphs:
                    yield from subgraph.walk()


def domain_of(name: str) -> str:
    """Normalises an operator domain: "ai.onnx" and "" both mean standard ONNX, and both give ""."""
    return "" if name == "ai.onnx" else name


def describe_node(node: NodeProto) -> str:
    """Returns a node's description for error messages, naming its first output if the node has no name."""
    operator = f"{node.domain}::{node.op_type}" if domain_of(node.domain) else node.op_type
    if node.name:
        return f"{operator} node {node.name!r}"
    return f"{operator} node with output {next(iter(node.output), '')!r}"


def live_graph(graph: GraphProto, *, is_main: bool = False) -> LiveGraph:
    """Returns `graph` reduced to what its outputs depend on. Initializers do not count as inputs."""
    weights: list[tuple[str, Weight]] = [(tensor.name, tensor) for tensor in graph.initializer]
    weights += [(sparse.values.name, sparse) for sparse in graph.sparse_initializer]
    inputs = [value.name for value in graph.input]
    constants = {name for name, _ in weights}
    if is_main:
        inputs = [name for name in inputs if name not in constants]
    else:
        # A subgraph's inputs are bound by position; old IR versions list its initializers after them.
        while inputs and inputs[-1] in constants:
            inputs.pop()
    return _trace(LiveGraph(graph, inputs, [value.name for value in graph.output]), graph.node, weights)


def live_function(function: FunctionProto) -> LiveGraph:
    return _trace(LiveGraph(function, list(function.input), list(function.output)), function.node, [])


def _trace(live: LiveGraph, nodes: Sequence[NodeProto], weights: list[tuple[str, Weight]]) -> LiveGraph:
    """Fills `live` with the nodes and weights that are reachable backwards from its outputs, and returns it."""
    definitions: list[tuple[str, Weight | NodeProto | None]] = [(name, None) for name in live.inputs]
    definitions += weights
    definitions += [(name, node) for node in nodes for name in node.output if name]
    sources: dict[str, Weight | NodeProto | None] = {}
    ambiguous = set()
    for name, source in definitions:
        if name in sources:
            ambiguous.add(name)
        sources[name] = source

    # The depth-first search uses an explicit stack, because a graph can be deeper than Python's recursion limit.
    done = {""}
    entered: set[int] = set()
    stack: list[str | LiveNode] = [*reversed(live.outputs), *live.inputs]
    while stack:
        item = stack.pop()
        if isinstance(item, LiveNode):
            live.nodes.append(item)
            done.update(item.outputs)
            if clashes := ambiguous.intersection(item.outputs):
                raise _defined_twice(min(clashes, key=str))
        elif item in done:
            continue
        elif item in ambiguous:
            raise _defined_twice(item)
        elif item not in sources:
            live.captures.append(item)
            done.add(item)
        elif isinstance(source := _as_weight(sources[item]), NodeProto):
            if id(source) in entered:
                raise InvalidModelError(f"The graph has a cycle through the {describe_node(source)}. Export it again.")
            entered.add(id(source))
            node = _live_node(source)
            stack.append(node)
            captured = [name for group in node.subgraphs.values() for graph in group for name in graph.captures]
            stack += reversed(node.inputs + captured)
        else:
            if source is not None:
                live.weights[item] = source
            done.add(item)
    return live


def _live_node(node: NodeProto) -> LiveNode:
    if not node.op_type:
        raise InvalidModelError(f"The{describe_node(node)} has no operator. The file is damaged; export it again.")
    attributes = list(node.attribute)
    if len(attributes) > 1:
        attributes.sort(key=lambda attribute: str(attribute.name))
        if len({attribute.name for attribute in attributes}) < len(attributes):
            raise InvalidModelError(f"The {describe_node(node)} has an attribute twice. Export the model again.")
    subgraphs = {attribute.name: graphs for attribute in attributes if (graphs := _subgraphs_of(attribute))}
    return LiveNode(node, list(node.input), list(node.output), attributes, subgraphs)


def _subgraphs_of(attribute: AttributeProto) -> list[LiveGraph]:
    graphs = [attribute.g] if attribute.HasField("g") else attribute.graphs
    return [live_graph(graph) for graph in graphs]


def _as_weight(source: Weight | NodeProto | None) -> Weight | NodeProto | None:
    """Returns the tensor of a Constant node, and any other argument unchanged."""
    if not isinstance(source, NodeProto) or source.op_type != "Constant" or domain_of(source.domain):
        return source
    if len(source.attribute) != 1 or len(source.output) != 1 or source.attribute[0].ref_attr_name:
        return source
    attribute = source.attribute[0]
    if attribute.name == "value" and attribute.HasField("t"):
        return attribute.t
    if attribute.name == "sparse_value" and attribute.HasField("sparse_tensor"):
        return attribute.sparse_tensor
    if attribute.name not in _CONSTANT_FORMS:
        return source
    member, data_type, tensor_member = _CONSTANT_FORMS[attribute.name]
    value, is_list = getattr(attribute, member), attribute.name.endswith("s")
    tensor = TensorProto(data_type=data_type, dims=[len(value)] if is_list else [])
    getattr(tensor, tensor_member).extend(value if is_list else [value])
    return tensor


def _defined_twice(name: str) -> InvalidModelError:
    return InvalidModelError(f"The graph defines the tensor {name!r} more than once. Give each tensor its own name.")

"""Replacing each call of a model's local functions with the function's body.

The result has the names that the InlinePass of onnx-ir 1.2 gives, because stored calibration tables hold those names.
That pass is not used, because its search for free names takes minutes for a few thousand calls.
"""

from collections.abc import Iterable, Mapping

import onnx_ir as ir

from trtcache.errors import UnsupportedOperatorError

_GRAPH_TYPES = (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS)


def inline_functions(model: ir.Model) -> None:
    """No function may call itself, which reading the model has checked. A call's metadata goes to its new nodes."""
    _Inliner(model).inline_calls(model.graph)
    model.functions.clear()


class _Names:
    def __init__(self) -> None:
        self._used: set[str | None] = set()
        self._last_numbers: dict[str, int] = {}

    def reserve(self, names: Iterable[str | None]) -> None:
        self._used.update(names)

    def unique(self, name: str) -> str:
        """The first free one of `name`, `name_2`, `name_3` and so on. Each search goes on where the last one ended."""
        candidate, number = name, self._last_numbers.get(name, 1)
        while candidate in self._used:
            number += 1
            candidate = f"{name}_{number}"
        self._last_numbers[name] = number
        self._used.add(candidate)
        return candidate


class _Inliner:
    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._node_names, self._value_names = _Names(), _Names()

    def inline_calls(self, graph: ir.Graph) -> None:
        values = [*graph.inputs, *graph.initializers.values(), *(value for node in graph for value in node.outputs)]
        self._value_names.reserve(value.name for value in values)
        self._node_names.reserve(node.name for node in graph)
        for node in graph:  # The loop also reaches the nodes that it inserts, which may be calls themselves.
            if (function := self._model.functions.get(node.op_identifier())) is None:
                for attribute in (it for it in node.attributes.values() if it.type in _GRAPH_TYPES):
                    is_one = attribute.type == ir.AttributeType.GRAPH
                    for subgraph in [attribute.as_graph()] if is_one else attribute.as_graphs():
                        self.inline_calls(subgraph)
                continue
            self._import_opsets(function)
            body = _BodyCopy(node, function, self._node_names, self._value_names)
            nodes = [body.node(each) for each in function]
            results = [body.result(value) for value in function.outputs]
            ir.convenience.replace_nodes_and_values(graph, node, [node], nodes, node.outputs, results)

    def _import_opsets(self, function: ir.Function) -> None:
        for domain, version in function.opset_imports.items():
            if (own := self._model.opset_imports.setdefault(domain, version)) != version:
                raise UnsupportedOperatorError(
                    f"The function {function.name!r} uses opset {version} of {domain or 'ai.onnx'!r} and the model "
                    f"uses opset {own}, but an engine is built from one opset. Export the model with its functions "
                    "inlined."
                )


class _BodyCopy:
    """Copies a function's nodes for one call, with the call's operands and attributes in place of the parameters."""

    def __init__(self, call: ir.Node, function: ir.Function, node_names: _Names, value_names: _Names) -> None:
        defaults = {name: it for name, it in function.attributes.items() if it.value is not None}
        self._arguments: Mapping[str, ir.Attr] = defaults | dict(call.attributes)
        if any(it.type in _GRAPH_TYPES for it in self._arguments.values()):
            raise UnsupportedOperatorError(
                f"The node {call.name!r} passes a graph to the function {function.name!r}, which trtcache cannot "
                "inline for TensorRT. Export the model with its functions inlined."
            )
        if len(call.inputs) > len(function.inputs):
            raise ValueError(f"node {call.name!r} has more inputs than the function {function.name!r} takes")
        self._call = call
        self._node_names, self._value_names = node_names, value_names
        self._values: dict[ir.Value, ir.Value | None] = dict.fromkeys(function.inputs)
        self._values.update(zip(function.inputs, call.inputs, strict=False))

    def node(self, original: ir.Node) -> ir.Node:
        inputs = [None if value is None else self._operand(value) for value in original.inputs]
        attributes = [it for it in map(self._attribute, original.attributes.values()) if it is not None]
        return ir.Node(
            original.domain,
            original.op_type,
            inputs,
            attributes,
            overload=original.overload,
            outputs=[self._define(it, self._value_names.unique(it.name or "val")) for it in original.outputs],
            version=original.version,
            name=self._node_names.unique(original.name or "node"),
            metadata_props=self._call.metadata_props | original.metadata_props,
        )

    def result(self, original: ir.Value) -> ir.Value:
        if (value := self._operand(original)) is None:
            raise ValueError(f"node {self._call.name!r} leaves out {original.name!r}, which its function returns")
        return value

    def _operand(self, original: ir.Value) -> ir.Value | None:
        """None for an optional operand that the call leaves out."""
        if original not in self._values:
            raise ValueError(f"the function {self._call.op_type!r} does not define {original.name!r}")
        return self._values[original]

    def _define(self, original: ir.Value, name: str | None) -> ir.Value:
        shape = None if original.shape is None else original.shape.copy()
        value = ir.Value(name=name, type=original.type, shape=shape, const_value=original.const_value)
        self._values[original] = value
        return value

    def _attribute(self, original: ir.Attr) -> ir.Attr | None:
        """None where it refers to an attribute that the call does not give, so that the operator's default holds."""
        if original.ref_attr_name is not None:
            given = self._arguments.get(original.ref_attr_name)
            return None if given is None else ir.Attr(original.name, given.type, given.value)
        if original.type == ir.AttributeType.GRAPH:
            return ir.AttrGraph(original.name, self._graph(original.as_graph()))
        if original.type == ir.AttributeType.GRAPHS:
            return ir.AttrGraphs(original.name, [self._graph(graph) for graph in original.as_graphs()])
        return original

    def _graph(self, original: ir.Graph) -> ir.Graph:
        given = dict.fromkeys([*original.inputs, *original.initializers.values()])
        own = {value: self._define(value, value.name) for value in given}
        nodes = [self.node(node) for node in original]
        return ir.Graph(
            [own[value] for value in original.inputs],
            [self.result(value) for value in original.outputs],
            nodes=nodes,
            initializers=[own[value] for value in original.initializers.values()],
            opset_imports=dict(original.opset_imports),
            name=original.name,
        )

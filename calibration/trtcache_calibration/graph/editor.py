"""Adds named nodes and constants to a model, each in the graph of the tensor that it is computed from."""

from collections.abc import Iterator

import onnx_ir as ir

_CONSTANT_SOURCES = {"Cast", "Constant", "Identity", "Reshape", "Transpose"}
_FREE_INITIALIZERS_IR_VERSION = 4  # In older versions, every initializer must also be a graph input.


class Editor:
    def __init__(self, model: ir.Model) -> None:
        model.ir_version = max(model.ir_version, _FREE_INITIALIZERS_IR_VERSION)
        self._names = {value.name for value in all_values(model)} | {node.name for node in model.graph.all_nodes()}

    def unique(self, name: str) -> str:
        while name in self._names:
            name += "_"
        self._names.add(name)
        return name

    def apply(self, op_type: str, inputs: list[ir.Value], suffix: str, **attributes: int) -> ir.Value:
        """Add a node and return its output. It goes right after its first input, so all readers can share it."""
        source = inputs[0]
        result = ir.Value(name=self.unique(f"{source.name}_{suffix}"))
        node = ir.node(op_type, inputs, attributes, outputs=[result], name=self.unique(f"{result.name}_{op_type}"))
        graph = _graph_of(source)
        if (producer := source.producer()) is not None:
            graph.insert_after(producer, node)
        elif len(graph):
            graph.insert_before(graph[0], node)
        else:
            graph.append(node)
        return result

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        return self.apply("Cast", [value], dtype.short_name(), to=int(dtype))

    def add_constant(self, tensor: ir.TensorProtocol, beside: ir.Value) -> ir.Value:
        value = ir.val(tensor.name, tensor.dtype, ir.Shape(tensor.shape.numpy()), const_value=tensor)
        _graph_of(beside).register_initializer(value)
        return value

    def move_output(self, old: ir.Value, new: ir.Value) -> None:
        """Makes `new` the graph's output in place of `old`, with its name, type and shape."""
        outputs = _graph_of(old).outputs
        for index in [index for index, value in enumerate(outputs) if value is old]:
            outputs[index] = new
        name = old.name
        old.name = self.unique(f"{name}_inner")
        new.name, new.type, new.shape = name, old.type, old.shape
        old.type = old.shape = None

    def drop_if_unused(self, constant: ir.Value) -> None:
        if constant.uses() or constant.is_graph_output() or constant.is_graph_input():
            return
        graph, producer = _graph_of(constant), constant.producer()
        if producer is None:
            del graph.initializers[constant.name or ""]
        elif producer.op_type in _CONSTANT_SOURCES and not producer.domain:
            operands = list(filter(None, producer.inputs))
            graph.remove(producer, safe=True)
            for operand in dict.fromkeys(operands):
                self.drop_if_unused(operand)


def _graph_of(value: ir.Value) -> ir.Graph:
    assert isinstance(value.graph, ir.Graph)
    return value.graph


def all_values(model: ir.Model) -> Iterator[ir.Value]:
    for graph in model.graphs():
        yield from graph.inputs
        yield from graph.initializers.values()
        for node in graph:
            yield from node.outputs

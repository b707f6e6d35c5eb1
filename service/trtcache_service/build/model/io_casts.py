"""Giving a model's inputs and outputs the formats asked for. A strongly typed network takes types from the graph."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from trtcache.errors import InvalidOptionsError
from trtcache.io_formats import LINEAR, IoFormat, resolve_formats
from trtcache.options import BuilderOptions

_TYPES = {
    "fp32": ir.DataType.FLOAT,
    "fp16": ir.DataType.FLOAT16,
    "bf16": ir.DataType.BFLOAT16,
    "int32": ir.DataType.INT32,
    "int64": ir.DataType.INT64,
}


@dataclass(frozen=True)
class IoCasts:
    """The formats that differ from the model's own, by the tensor's index among its inputs or outputs."""

    inputs: dict[int, IoFormat]
    outputs: dict[int, IoFormat]

    @classmethod
    def of(cls, model: ir.Model, options: BuilderOptions) -> "IoCasts":
        graph = model.graph
        casts = cls(
            _by_place(graph.inputs, options.input_formats, "builder.input_formats"),
            _by_place(graph.outputs, options.output_formats, "builder.output_formats"),
        )
        for values, formats in ((graph.inputs, casts.inputs), (graph.outputs, casts.outputs)):
            for value in (values[place] for place in formats):
                if value.is_graph_output() and value.producer() is None:
                    raise InvalidOptionsError(
                        f"The output {value.name!r} is itself an input or a weight, so it cannot have a format of its "
                        "own. Leave it out of the formats, or export the model with an Identity node there."
                    )
        return casts

    def layouts(self) -> tuple[dict[int, str], dict[int, str]]:
        inputs, outputs = (
            {place: it.layout for place, it in formats.items() if it.layout != LINEAR}
            for formats in (self.inputs, self.outputs)
        )
        return inputs, outputs

    def retyped(self, model: ir.Model) -> ir.Model:
        """Return the model with casts at its inputs and outputs. The given model is not changed."""
        if not any(it.dtype for it in (*self.inputs.values(), *self.outputs.values())):
            return model
        model = model.clone()
        graph = model.graph
        for place, it in self.inputs.items():
            if it.dtype:
                _retype_input(graph, graph.inputs[place], _TYPES[it.dtype])
        for place, it in self.outputs.items():
            if it.dtype and graph.outputs[place].dtype != _TYPES[it.dtype]:
                _retype_output(graph, graph.outputs[place], _TYPES[it.dtype])
        return model


def _by_place(values: Sequence[ir.Value], given: Mapping[str, str], option: str) -> dict[int, IoFormat]:
    if not given:
        return {}
    dtypes = {value.name or "": value.dtype.numpy().name if value.dtype else None for value in values}
    formats = resolve_formats(given, dtypes, option)
    return {place: formats[value.name] for place, value in enumerate(values) if value.name in formats}


def _retype_input(graph: ir.Graph, value: ir.Value, dtype: ir.DataType) -> None:
    assert value.dtype is not None
    uses = list(value.uses())
    cast = _cast(graph, value, value.dtype)
    value.type = ir.TensorType(dtype)
    # A consumer that casts to the new type anyway reads the input directly, which saves a round trip.
    for node, index in uses:
        if _casts_to(node) != dtype:
            node.replace_input_with(index, cast.outputs[0])
    if cast.outputs[0].uses():
        graph.insert_before(graph[0], cast)
    else:
        cast.replace_input_with(0, None)


def _retype_output(graph: ir.Graph, value: ir.Value, dtype: ir.DataType) -> None:
    producer = value.producer()
    assert producer is not None
    # A converted graph ends in such a cast, which can be retargeted without loss.
    if _casts_to(producer) == ir.DataType.FLOAT and not value.uses():
        source = producer.inputs[0]
        if source is not None and source.dtype == dtype:
            producer.attributes["to"] = ir.AttrInt64("to", dtype)
            value.type = ir.TensorType(dtype)
            return
    graph.append(cast := _cast(graph, value, dtype))
    result = cast.outputs[0]
    value.name, result.name = result.name, value.name
    for place, output in enumerate(graph.outputs):
        if output is value:
            graph.outputs[place] = result


def _casts_to(node: ir.Node) -> int | None:
    return node.attributes.get_int("to") if (node.domain, node.op_type) == ("", "Cast") else None


def _cast(graph: ir.Graph, value: ir.Value, dtype: ir.DataType) -> ir.Node:
    nodes = list(graph.all_nodes())
    values = [*graph.inputs, *graph.initializers.values(), *(output for node in nodes for output in node.outputs)]
    taken = {it.name for it in values} | {node.name for node in nodes}
    name = next(name for number in itertools.count() if (name := f"{value.name}_io_cast_{number}") not in taken)
    result = ir.Value(name=name, type=ir.TensorType(dtype), shape=value.shape)
    return ir.node("Cast", [value], {"to": int(dtype)}, outputs=[result], name=name)

"""Checks that an already quantized model uses the symmetric Q/DQ form that TensorRT can build."""

from collections import ChainMap
from dataclasses import dataclass

from onnx import AttributeProto, GraphProto, NodeProto, SparseTensorProto, TensorProto

from trtcache.errors import UnsupportedOperatorError, listed
from trtcache.graph.live import LiveGraph, LiveNode, Weight, describe_node
from trtcache.graph.model import FunctionId, Model, function_defaults, function_id, weights_in
from trtcache.graph.weights import Weights

QDQ = ("QuantizeLinear", "DequantizeLinear")
INTEGER_OPERATORS = ("QLinearConv", "QLinearMatMul", "ConvInteger", "MatMulInteger", "DynamicQuantizeLinear")
_ATTRIBUTE = "\0"  # This prefix keeps a function's attribute names apart from tensor names in a scope.


@dataclass(frozen=True, eq=False)
class _Origin:
    """What is statically known about a tensor: its element type and, for a constant, the weight that it comes from."""

    element: int | None
    weight: TensorProto | None = None


_Origins = list[_Origin]  # Empty if nothing is known. A function's parameter has one entry for each different argument.
_Scope = ChainMap[str, _Origins]


@dataclass(frozen=True)
class OwnQuantization:
    has_int8: bool  # whether the model quantizes an activation to INT8
    has_negative_int4_scales: bool


def check_quantization(model: Model, weights: Weights, *, lenient: bool = False) -> OwnQuantization:
    """Describes the model's own Q/DQ nodes.

    Unless `lenient` is set, it raises for quantization that is not symmetric Q/DQ.
    """
    check = _QuantizationCheck(model, weights)
    check.visit(model.main.graph, ChainMap(), {})
    for identity in model.callers_first:
        arguments = {name: list(origins) for name, origins in check.arguments[identity].items()}
        check.visit(model.functions[identity].graph, ChainMap(), arguments)
    if check.faults and not lenient:
        raise UnsupportedOperatorError(
            f"TensorRT needs symmetric Q/DQ: QuantizeLinear and DequantizeLinear with an int8 zero point of 0. "
            f"It cannot build the {listed(check.faults, '; ')}. Send the float model with precision int8 and "
            "calibration data, or quantize it again symmetrically."
        )
    return OwnQuantization(check.has_int8, check.has_negative_int4_scales)


class _QuantizationCheck:
    """Walks a model and collects the quantization nodes that TensorRT cannot build."""

    def __init__(self, model: Model, weights: Weights) -> None:
        self._functions = model.functions
        self._weights = weights
        self.arguments: dict[FunctionId, dict[str, dict[_Origin, None]]] = {it: {} for it in model.functions}
        self.faults: list[str] = []
        self.has_int8 = self.has_negative_int4_scales = False
        self._searched_scales: set[_Origin] = set()
        # Keyed by id(weight). The weight is stored too, so that Python cannot reuse its id.
        self._zero_points: dict[int, tuple[TensorProto, object]] = {}

    def visit(self, graph: LiveGraph, outer: _Scope, arguments: dict[str, _Origins]) -> None:
        known: dict[str, _Origins] = {name: [] for name in graph.inputs}
        known |= arguments
        if isinstance(graph.proto, GraphProto):
            known |= {value.name: [_Origin(value.type.tensor_type.elem_type)] for value in graph.proto.input}
        known |= {name: [_origin_of(weight)] for name, weight in graph.weights.items()}
        scope = outer.new_child(known)
        for node in graph.nodes:
            operator = node.proto.op_type
            made: _Origins = []
            if self._functions and (identity := function_id(node.proto)) in self._functions:
                self._note_call(identity, node, scope)
            elif operator in INTEGER_OPERATORS:
                self.faults.append(describe_node(node.proto))
            elif operator in QDQ and node.inputs:
                self._check(node.proto, scope)
            elif node.inputs:
                made = _forwarded_origins(node, operator, scope)
            for subgraphs in node.subgraphs.values():
                for subgraph in subgraphs:
                    self.visit(subgraph, scope, {})
            for name in filter(None, node.outputs):
                known[name] = made

    def _note_call(self, identity: FunctionId, node: LiveNode, scope: _Scope) -> None:
        function = self._functions[identity]
        passed = {
            parameter: scope.get(name, []) for parameter, name in zip(function.graph.inputs, node.inputs, strict=False)
        }
        for attribute in (*function_defaults(function), *node.attributes):
            passed[_ATTRIBUTE + attribute.name] = _types_named_by(attribute, scope)
        for name, origins in passed.items():
            self.arguments[identity].setdefault(name, {}).update(dict.fromkeys(origins))

    def _check(self, node: NodeProto, scope: _Scope) -> None:
        if len(node.input) > 2 and node.input[2]:
            origins = scope.get(node.input[2], [])
            for origin in origins:
                if origin.weight is not None and (value := self._first_not_zero(origin.weight)):
                    self.faults.append(f"{describe_node(node)} (zero point {value})")
                    return
        elif node.op_type == "QuantizeLinear":
            named = [
                it for each in node.attribute if each.name == "output_dtype" for it in _types_named_by(each, scope)
            ]
            origins = [it if it.element else _Origin(TensorProto.UINT8) for it in named or [_Origin(None)]]
        else:
            origins = scope.get(node.input[0], [])
        elements = {origin.element for origin in origins}
        # TensorRT treats uint8 as int8 with only a warning, which halves the range and lets negative values through.
        if TensorProto.UINT8 in elements:
            self.faults.append(f"{describe_node(node)} (uint8)")
        # A model that quantizes only its weights still computes in floating point, so it does not count as INT8.
        sources = scope.get(node.input[0], [])
        is_stored = any(source.weight is not None for source in sources)
        takes_activation = not is_stored and (node.op_type == "QuantizeLinear" or bool(sources))
        self.has_int8 |= TensorProto.INT8 in elements and takes_activation
        if TensorProto.INT4 in elements and len(node.input) > 1 and not self.has_negative_int4_scales:
            scales = set(scope.get(node.input[1], [])) - self._searched_scales
            self._searched_scales |= scales
            self.has_negative_int4_scales = any(it.weight and self._weights.has_negative(it.weight) for it in scales)

    def _first_not_zero(self, weight: TensorProto) -> object:
        """Returns a zero point's first non-zero element, or None.

        It is cached, as many nodes can share a zero point.
        """
        if id(weight) not in self._zero_points:
            self._zero_points[id(weight)] = (weight, self._weights.first_not_zero(weight))
        return self._zero_points[id(weight)][1]


def _forwarded_origins(node: LiveNode, operator: str, scope: _Scope) -> _Origins:
    """Follows a constant through nodes like Cast and Reshape, which exporters put between a zero point and its use."""
    if operator in ("Identity", "Reshape", "Squeeze", "Unsqueeze", "Transpose", "Expand"):
        return scope.get(node.inputs[0], [])
    if operator == "Cast":
        element = _int_attribute(node.proto, "to")
        return [_Origin(element, origin.weight) for origin in scope.get(node.inputs[0], [])] or [_Origin(element)]
    if operator == "ConstantOfShape":
        return [_origin_of(weight) for attribute in node.attributes for weight in weights_in(attribute)][:1]
    return []


def _types_named_by(attribute: AttributeProto, scope: _Scope) -> _Origins:
    """Returns the element types that an attribute can hold, following a reference to the function's callers."""
    return scope.get(_ATTRIBUTE + attribute.ref_attr_name, []) if attribute.ref_attr_name else [_Origin(attribute.i)]


def _origin_of(weight: Weight) -> _Origin:
    values = weight.values if isinstance(weight, SparseTensorProto) else weight
    return _Origin(values.data_type, values)


def _int_attribute(node: NodeProto, name: str) -> int | None:
    return next((attribute.i for attribute in node.attribute if attribute.name == name), None)

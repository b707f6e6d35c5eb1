"""Decides which nodes of a model run in 16 bits."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from trtcache_calibration.cast.extremes import SMALLEST_FLOAT16, SMALLEST_PRECISE_FLOAT16, Extremes, find_extremes
from trtcache_calibration.cast.overflow import find_overflows
from trtcache_calibration.graph import operators
from trtcache_calibration.graph.constants import find_constants
from trtcache_calibration.graph.operators import is_exact_operand, operator, opset_of
from trtcache_calibration.graph.single_nodes import subgraphs
from trtcache_calibration.graph.tensor_types import Types

ASKED = "keep_float names it"
IN_LOOP = "it is inside a Loop or Scan"
EXACT = "it computes with sizes, positions or thresholds"
BESIDE_QUANTIZED = "it shares Q/DQ nodes that must stay in FP32"
SCALE = "its quantization scales need float32"

_INDEX_TYPES = {ir.DataType.INT16, ir.DataType.INT32, ir.DataType.INT64}
_INDEX_TYPES |= {ir.DataType.UINT16, ir.DataType.UINT32, ir.DataType.UINT64}
_NOT_LAYERS = operators.MOVERS | operators.QUANTIZERS | operators.SHAPE_READERS | operators.CASTS | operators.SOURCES


@dataclass(frozen=True)
class Placement:
    lowered: set[ir.Node]
    layers: list[ir.Node]  # The nodes of the original that compute in float32 at run time.
    kept: dict[ir.Node, str]


def place_nodes(
    model: ir.Model,
    dtype: ir.DataType,
    types: Types,
    ranges: Mapping[str, float],
    keep_float: Collection[str],
    weights_dir: Path,
) -> Placement:
    constants = find_constants(model)
    extremes = find_extremes(model, types, weights_dir)
    nodes = [node for node in model.graph.all_nodes() if types.float_operands(node) or types.float_results(node)]
    looped = _inside_loops(model.graph)
    asked = set(keep_float)

    reasons = dict.fromkeys(_exact_nodes(nodes, types, constants), EXACT)
    reasons |= find_overflows(model, dtype, types, extremes, ranges)
    for node in nodes:
        if node.name in asked:
            reasons[node] = ASKED
        elif node in looped:
            reasons[node] = IN_LOOP
        elif node not in reasons and (reason := _unsupported(node, dtype, opset_of(model), types, extremes)):
            reasons[node] = reason
    _keep_quantized_layers_whole(reasons)

    layers = [node for node in nodes if _is_layer(node, types, constants)]
    lowered = {node for node in layers if node not in reasons}
    if lowered:
        _lower_the_rest([node for node in nodes if node not in reasons], lowered, types, constants)
    reported = {*layers, *(node for node in nodes if node.name in asked)}
    return Placement(lowered, layers, {node: reasons[node] for node in nodes if node in reasons and node in reported})


def _is_layer(node: ir.Node, types: Types, constants: set[ir.Value]) -> bool:
    if subgraphs(node) or all(value in constants for value in node.outputs):
        return False
    is_embedding = operator(node) == "Gather" and node.inputs[0] in constants
    return is_embedding or operator(node) not in _NOT_LAYERS


def _inside_loops(graph: ir.Graph) -> set[ir.Node]:
    """Find the nodes in Loop and Scan bodies, where rounding errors add up over an unknown number of iterations."""
    inside: set[ir.Node] = set()
    for node in graph:
        for body in subgraphs(node):
            inside.update(_inside_loops(body) if operator(node) == "If" else body.all_nodes())
    return inside


def _unsupported(
    node: ir.Node, dtype: ir.DataType, opset: int, types: Types, extremes: Mapping[ir.Value, Extremes]
) -> str | None:
    name = operator(node)
    label = "BF16" if dtype == ir.DataType.BFLOAT16 else "FP16"
    if name not in operators.LOWERABLE:
        return f"{name} is not known to be safe in {label}"
    if dtype == ir.DataType.BFLOAT16 and name in operators.NO_BF16_IN_TENSORRT:
        return f"TensorRT has no BF16 {name}"
    if name in ("GRU", "LSTM") and any(value is not None for value in node.inputs[4:5]):
        return f"TensorRT has no {label} {name} with sequence lengths"
    if name in operators.QUANTIZERS and (dtype == ir.DataType.BFLOAT16 or not _scale_fits(node, types, extremes)):
        return SCALE
    if not operators.takes(name, opset, dtype) or not operators.takes("Cast", opset, dtype):
        return f"opset {opset} has no {label} {name}"
    data = node.inputs[1 if name in ("Where", "DequantizeLinear") else 0]
    return None if data is not None and types.dtype(data) == ir.DataType.FLOAT else "its input is not float32"


def _scale_fits(node: ir.Node, types: Types, extremes: Mapping[ir.Value, Extremes]) -> bool:
    """Return whether a Q or DQ node still gives the same values when its scale is in FP16."""
    scale, quantized = node.inputs[1], node.outputs[0] if node.op_type == "QuantizeLinear" else node.inputs[0]
    if scale is None or scale not in extremes or quantized is None or (dtype := types.dtype(quantized)) is None:
        return False
    if ir.DataType.FLOAT in (node.attributes.get_int("output_dtype"), node.attributes.get_int("precision")):
        return False
    is_stored = ir.convenience.get_const_tensor(scale) is not None  # Stored scales that would round to 0 are raised.
    least, greatest = extremes[scale].least, extremes[scale].greatest
    if dtype == ir.DataType.INT4 and least < 0:  # ONNX Runtime's quantizer uses the sign to reach the level -8.
        least, greatest = extremes[scale].smallest, extremes[scale].largest
    return (
        least >= (0 if is_stored else SMALLEST_FLOAT16)
        and greatest >= SMALLEST_PRECISE_FLOAT16
        and greatest * float(dtype.max) <= float(ir.DataType.FLOAT16.max) / 2
    )


def _exact_nodes(nodes: list[ir.Node], types: Types, constants: set[ir.Value]) -> set[ir.Node]:
    """Find float arithmetic on sizes and indices. FP16 holds integers exactly only up to 2048, and BF16 up to 256."""
    exact = {node for node in nodes if operator(node) in operators.STEPS}
    counts: set[ir.Value] = set()
    for node in nodes:
        name = operator(node)
        operands = [value for value in types.float_operands(node).values() if value not in constants]
        source = node.inputs[0] if name in operators.CASTS else None
        if name == "Range" or (source is not None and types.dtype(source) in _INDEX_TYPES):
            counts.update(value for value in node.outputs if value not in constants)
        elif counts.intersection(operands) and not (name in operators.WEIGHTED and _meets_data(node, operands, counts)):
            exact.add(node)
            if counts.issuperset(operands) and name not in operators.BOUNDED:
                counts.update(node.outputs)

    feeding: set[ir.Node] = set()
    for node in reversed(nodes):
        if operator(node) not in operators.ARITHMETIC | operators.MOVERS | operators.STEPS | operators.CASTS:
            continue
        uses = [use for value in types.float_results(node) for use in value.uses()]
        if uses and all(use.node in feeding or _needs_exact(use.node, use.idx, types) for use in uses):
            feeding.add(node)
    return exact | feeding


def _meets_data(node: ir.Node, operands: list[ir.Value], counts: set[ir.Value]) -> bool:
    """Return False for a product whose second operand holds positions, as in the angles of rotary embeddings."""
    return node.inputs[1] not in counts or not counts.issuperset(operands)


def _needs_exact(node: ir.Node, index: int, types: Types) -> bool:
    name = operator(node)
    to_integer = name in operators.CASTS and types.dtype(node.outputs[0]) in _INDEX_TYPES
    return to_integer or is_exact_operand(node, index) or name in ("Ceil", "Cos", "Floor", "Round", "Sin")


def _keep_quantized_layers_whole(reasons: dict[ir.Node, str]) -> None:
    """TensorRT fuses Q, DQ and the layer that they feed only when no Cast lies between them."""
    pending = list(reasons)
    while pending:
        node = pending.pop()
        producers = [value.producer() for value in node.inputs[:3] if value is not None]
        links = [(producer, node) for producer in producers if producer is not None]
        links += [(node, consumer) for consumer in node.successors()]
        for producer, consumer in links:
            pair = operator(producer), operator(consumer)
            if pair == ("QuantizeLinear", "DequantizeLinear") or (
                pair[0] == "DequantizeLinear" and pair[1] in operators.WEIGHTED
            ):
                other = consumer if producer is node else producer
                if other not in reasons:
                    reasons[other] = SCALE if reasons[node] == SCALE else BESIDE_QUANTIZED
                    pending.append(other)


def _lower_the_rest(free: list[ir.Node], lowered: set[ir.Node], types: Types, constants: set[ir.Value]) -> None:
    """Nodes that only move data take the type of their neighbours. Arithmetic on constants is folded in FP32."""
    lowered.update(node for node in free if operator(node) in operators.QUANTIZERS)
    movers = [node for node in free if operator(node) in operators.MOVERS]
    for node in movers:
        sources = [value.producer() for value in types.float_operands(node).values() if value not in constants]
        if sources and all(source in lowered for source in sources):
            lowered.add(node)
    for node in reversed(movers):
        results = types.float_results(node)
        readers = [
            use for value in results for use in value.uses() if operator(use.node) not in operators.SHAPE_READERS
        ]
        is_wanted = all(use.node in lowered and not is_exact_operand(use.node, use.idx) for use in readers)
        if readers and is_wanted and not any(value.is_graph_output() for value in results):
            lowered.add(node)

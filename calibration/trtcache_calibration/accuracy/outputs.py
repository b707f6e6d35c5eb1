"""Reads from a model's graph what kind of values each output holds, which decides how the output is compared."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from trtcache_calibration.graph import operators
from trtcache_calibration.graph.constants import read_constant
from trtcache_calibration.graph.operators import operator
from trtcache_calibration.graph.single_nodes import subgraphs

# These operators turn measured values into other measured values. Any other operator may produce labels.
_CONTINUOUS = operators.LOWERABLE | operators.NORMS | operators.GROWING | operators.CASTS | {"Ceil", "Floor", "Round"}


@dataclass(frozen=True)
class OutputKind:
    selected_rows: float = 0  # The most rows that a TopK or NMS before the output selects. Their order is no error.
    holds_scores: bool = False  # True for class scores, and False for an embedding.
    is_quantity: bool = False  # Whether integers are rounded amounts, such as pixel values, rather than labels.


def output_kinds(model: ir.Model) -> dict[str, OutputKind]:
    selected, quantities = _selected_rows(model), _quantities(model)
    return {
        value.name or "": OutputKind(selected.get(value, 0), _holds_scores(value), value in quantities)
        for value in model.graph.outputs
    }


def _selected_rows(model: ir.Model) -> dict[ir.Value | None, float]:
    selected: dict[ir.Value | None, float] = {}
    for node in model.graph:
        nodes = [node, *(inner for graph in subgraphs(node) for inner in graph.all_nodes())]
        readers = (it for it in nodes if operator(it) not in operators.SHAPE_READERS)
        counts = [selected.get(value, 0) for it in readers for value in it.inputs]
        if most := max([*counts, *map(_rows_selected_by, nodes)]):
            selected.update(dict.fromkeys(node.outputs, most))
    return selected


def _rows_selected_by(node: ir.Node) -> float:
    if node.op_type == "TopK":
        count = read_constant(node.inputs[1]) if len(node.inputs) > 1 else node.attributes.get_int("k")
        return math.inf if count is None else float(np.max(count))
    return math.inf if node.op_type == "NonMaxSuppression" or "NMS" in node.op_type else 0


def _holds_scores(output: ir.Value) -> bool:
    """An embedding ends with a normalization, and scores end with a weighted layer."""
    node = output.producer()
    while node is not None and (name := operator(node)) not in operators.WEIGHTED:
        if name in operators.NORMS or (name == "Div" and not any(it and it.is_initializer() for it in node.inputs)):
            return False
        node = next(iter(node.predecessors()), None)
    return True


def _quantities(model: ir.Model) -> set[ir.Value | None]:
    """Find the results of weighted layers, and all that follows from them without a comparison or a choice of index."""
    quantities: set[ir.Value | None] = set()
    labels: set[ir.Value | None] = set()
    for node in model.graph:
        name, reads_quantity = operator(node), not quantities.isdisjoint(node.inputs)
        if name in operators.WEIGHTED:
            quantities.update(node.outputs)
        elif name in operators.SHAPE_READERS:
            continue
        elif not labels.isdisjoint(node.inputs) or (reads_quantity and name not in _CONTINUOUS):
            labels.update(node.outputs)
        elif reads_quantity:
            quantities.update(node.outputs)
    return quantities

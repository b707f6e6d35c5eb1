"""Makes the tensors inside If branches visible to calibration. ONNX Runtime returns only tensors of the main graph."""

from collections.abc import Iterable, Iterator

import numpy as np
import onnx_ir as ir

from trtcache_calibration.graph.constants import find_constants
from trtcache_calibration.graph.editor import Editor, all_values
from trtcache_calibration.graph.operators import WEIGHTED, operator
from trtcache_calibration.graph.single_nodes import subgraphs
from trtcache_calibration.graph.tensor_types import Types

_FLOAT_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16)


def branch_owners(graph: ir.Graph) -> dict[ir.Graph, ir.Node]:
    """Map each If branch, nested ones included, to its If node. Branches inside a Loop or Scan are left out."""
    owners: dict[ir.Graph, ir.Node] = {}
    for node in graph:
        for branch in subgraphs(node) if operator(node) == "If" else ():
            owners |= {branch: node} | branch_owners(branch)
    return owners


def branch_activations(model: ir.Model) -> list[ir.Value]:
    """Return the float tensors that If branches compute. The list is empty unless a branch holds a weighted layer."""
    nodes = [node for branch in branch_owners(model.graph) for node in branch]
    if not any(operator(node) in WEIGHTED - {"Einsum"} for node in nodes):
        return []
    constants, types = find_constants(model), Types(model)
    values = (value for node in nodes for value in node.outputs)
    return [value for value in values if value.name and value not in constants and types.dtype(value) in _FLOAT_TYPES]


def with_visible(model: ir.Model, values: Iterable[ir.Value]) -> tuple[ir.Model, dict[ir.Value, str]]:
    """Return a model whose main graph has each of the float `values`, and the name that each has there.

    A tensor of an If branch becomes an extra float32 output of the If. It is empty when the other branch runs.
    """
    names = {value: value.name or "" for value in values}
    inner = [value for value in names if value.graph is not model.graph]
    if not inner:
        return model, names
    copy = model.clone()
    copies = dict(zip(all_values(model), all_values(copy), strict=True))
    editor, owners = Editor(copy), branch_owners(copy.graph)
    for value in inner:
        visible = copies[value]
        for branch, node in _enclosing(visible, owners):
            visible = _add_output(node, branch, editor.cast(visible, ir.DataType.FLOAT), editor)
        names[value] = visible.name or ""
    return copy, names


def _enclosing(value: ir.Value, owners: dict[ir.Graph, ir.Node]) -> Iterator[tuple[ir.Graph, ir.Node]]:
    graph = value.graph
    while isinstance(graph, ir.Graph) and graph in owners:
        yield graph, owners[graph]
        graph = owners[graph].graph


def _add_output(node: ir.Node, source: ir.Graph, value: ir.Value, editor: Editor) -> ir.Value:
    for branch in subgraphs(node):
        result = value
        if branch is not source:
            result = ir.Value(name=editor.unique(f"{value.name}_absent"))
            empty = {"value": ir.tensor(np.zeros(0, np.float32))}
            branch.append(ir.node("Constant", [], empty, outputs=[result], name=editor.unique(f"{result.name}_node")))
        result.type = ir.TensorType(ir.DataType.FLOAT)
        branch.outputs.append(result)
    node.resize_outputs(len(node.outputs) + 1)
    node.outputs[-1].name = editor.unique(f"{value.name}_outside")
    return node.outputs[-1]

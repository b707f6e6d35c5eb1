"""Constant folding: replaces nodes that depend only on constants and fixed shapes with their results.

ONNX infers the shapes and ONNX Runtime computes the values. A node is either removed or left unchanged.
"""

from pathlib import Path
from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes.common import RemoveUnusedNodesPass

from trtcache_calibration.graph.constants import read_constant
from trtcache_calibration.graph.facts import PLAIN_TYPES, Fact, Facts
from trtcache_calibration.graph.inference import SELECTORS, Inference
from trtcache_calibration.graph.single_nodes import SingleNodes, anonymous, is_computable
from trtcache_calibration.graph.weights import WeightFile

# These limits are numbers of elements.
MAX_NEW_TENSOR = 1 << 18  # For a result that is larger than its operands.
MAX_GROWTH = 1 << 26  # For the growth of all the model's weights together.
MAX_OPERANDS = 1 << 28  # For the operands of one node, which are in memory together with its results.

_MAX_PASSES = 8


def fold_constants(model: ir.Model, weights_dir: Path, scratch: Path) -> ir.Model:
    """Return a folded copy of `model`. Its inputs, outputs and remaining nodes keep their names.

    Large results go into `scratch`, a folder inside `weights_dir`: keep it until the engine is built.
    """
    folded = model.clone()
    inference = Inference(folded, use_declared=False)
    folder = _ConstantFolder(inference.nodes, weights_dir, scratch)
    # A small result of large operands, such as a row of a table, can settle shapes that were open before.
    for _ in range(_MAX_PASSES):
        if not folder.fold(folded, inference.run()):
            break
    RemoveUnusedNodesPass()(folded)
    for graph in folded.graphs():
        for name, value in list(graph.initializers.items()):
            if not (value.uses() or value.is_graph_output() or value.is_graph_input()):
                del graph.initializers[name]
    return folded


class _ConstantFolder:
    def __init__(self, nodes: SingleNodes, weights_dir: Path, scratch: Path) -> None:
        self._nodes = nodes
        self._file = WeightFile(scratch / "folded.data", weights_dir)
        self._growth = 0

    def fold(self, model: ir.Model, facts: Facts) -> bool:
        """Fold once. Return whether that produced values which shape inference did not know."""
        learned = False
        for node in list(model.graph.all_nodes()):
            values = [value for value in node.outputs if value.name]
            # TensorRT requires each graph output to come from a layer.
            if not is_computable(node) or any(value.is_graph_output() for value in values):
                continue
            results = [facts[value] for value in values]
            if all(fact.data is not None for fact in results):
                self._replace(node, values, [fact.array() for fact in results])
            elif arrays := self._compute(node, results):
                learned |= any(Fact.of_array(array) != fact for array, fact in zip(arrays, results, strict=True))
                self._replace(node, values, arrays)
        return learned

    def _compute(self, node: ir.Node, results: list[Fact]) -> list[NDArray[Any]] | None:
        operands = {value: value.const_value for value in node.inputs if value is not None}
        sizes = {value: it.size for value, it in operands.items() if it is not None and it.dtype in PLAIN_TYPES}
        if len(sizes) < len(operands) or any(fact.dtype not in PLAIN_TYPES for fact in results):
            return None
        read = sum(sizes.values())
        volumes = [fact.volume for fact in results]
        is_bounded = node.op_type in SELECTORS or None not in volumes
        freed = sum(size for value, size in sizes.items() if len(value.consumers()) == 1)
        if not is_bounded or read > MAX_OPERANDS or not self._has_room(sum(filter(None, volumes)), read, freed):
            return None
        arrays = self._nodes.compute(anonymous(node), [read_constant(value) for value in node.inputs])
        if arrays is None or not self._has_room(made := sum(array.size for array in arrays), read, freed):
            return None
        self._growth += made - freed
        return arrays

    def _has_room(self, made: int, read: int, freed: int) -> bool:
        return made <= max(read, MAX_NEW_TENSOR) and self._growth + made - freed <= MAX_GROWTH

    def _replace(self, node: ir.Node, values: list[ir.Value], arrays: list[NDArray[Any]]) -> None:
        graph = node.graph
        assert graph is not None
        for value, array in zip(values, arrays, strict=True):
            tensor = self._file.add(array, value.name or "")
            constant = ir.Value(name=value.name, const_value=tensor)
            value.replace_all_uses_with(constant)
            graph.register_initializer(constant)
        graph.remove(node, safe=True)

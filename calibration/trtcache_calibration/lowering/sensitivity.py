"""Ranks layers by how much the model's outputs change when only that layer is in lower precision.

A layer's own error says little about its effect, so each trial runs the model to its outputs. Three things keep trials
cheap. They use a few samples. They start from the original's activations just before the layer. And neighbouring
layers are tried as a group, which is split only if it does harm.
"""

import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from trtcache_calibration.accuracy.comparison import Comparison
from trtcache_calibration.accuracy.evaluation import row_count
from trtcache_calibration.accuracy.outputs import output_kinds
from trtcache_calibration.graph.constants import find_constants
from trtcache_calibration.graph.runtime import Session, Tensors
from trtcache_calibration.lowering.variants import Variants

_LARGEST_GROUP_TRIED_SINGLY = 8  # A larger group is first split into smaller groups.
_MOST_TRIALS = 150  # After this many, the layers of a group are taken to be equally harmful.


@dataclass(order=True)
class _Group:
    negated_loss: float  # heapq pops the least
    start: int
    layers: Sequence[str] = field(compare=False)
    entry: list[str] = field(compare=False)  # The activations from which the group's trials start.


class Ranking:
    """Runs only the trials that are needed to answer each call. `on_trial` is called after every trial."""

    def __init__(
        self,
        model: ir.Model,
        variants: Variants,
        feeds: Sequence[Tensors],
        outputs: Sequence[str],
        weights_dir: Path,
        on_trial: Callable[[], None],
    ) -> None:
        self._variants = variants
        self._weights_dir = weights_dir
        self._on_trial = on_trial
        self._feeds = feeds
        self._kinds = output_kinds(model)
        self._trials = 0
        groups = _split(variants.layers, math.isqrt(len(variants.layers) - 1) + 1)
        entries = _entries(model, [layers[0] for _, layers in groups])
        last = _last_computed(model, variants.layers[-1])

        session = Session(model, weights_dir, exposed={last, *itertools.chain(*entries)})
        floats, numeric = session.float_tensors(), session.numeric_tensors()
        # Labels change too rarely to rank layers on a few samples.
        self._watched = [name for name in outputs if name in floats] or [name for name in [last] if name in floats]
        entries = [[name for name in entry if name in numeric] for entry in entries]
        names = list({*self._watched, *itertools.chain(*entries)})
        self._originals = [session.run(names, feed, "a trial sample") for feed in feeds]
        del session

        self._ranked: list[_Group] = []
        self._open = [self._try(start, layers, entry) for (start, layers), entry in zip(groups, entries, strict=True)]
        heapq.heapify(self._open)

    def worst(self, count: int) -> list[str]:
        while self._open and len(self._ranked) < count:
            self._resolve_worst_group()
        return [group.layers[0] for group in self._ranked[:count]]

    def loss_without(self, count: int) -> float:
        """Return the sum of the losses of all layers but the worst `count`."""
        self.worst(count)
        return -sum(group.negated_loss for group in [*self._ranked[count:], *self._open])

    def _resolve_worst_group(self) -> None:
        group = heapq.heappop(self._open)
        size = len(group.layers)
        if size == 1:
            self._ranked.append(group)
            return
        if self._trials >= _MOST_TRIALS:
            for offset, layers in _split(group.layers, 1):
                heapq.heappush(self._open, _Group(group.negated_loss / size, group.start + offset, layers, group.entry))
            return
        for offset, layers in _split(group.layers, 1 if size <= _LARGEST_GROUP_TRIED_SINGLY else math.isqrt(size)):
            heapq.heappush(self._open, self._try(group.start + offset, layers, group.entry))

    def _try(self, start: int, layers: Sequence[str], entry: list[str]) -> _Group:
        model = self._variants.only(layers)
        given = _start_from(model, {name: self._originals[0][name] for name in entry}, self._watched)
        session = Session(model, self._weights_dir, optimize="constants")
        comparison = Comparison(self._watched, self._kinds)
        for feed, original in zip(self._feeds, self._originals, strict=True):
            found = session.run(self._watched, {**feed, **{name: original[name] for name in given}}, "a trial sample")
            comparison.add(original, found, row_count(feed), row_count(feed))
        self._trials += 1
        self._on_trial()
        return _Group(-comparison.loss, start, layers, entry)


def _split(layers: Sequence[str], size: int) -> list[tuple[int, Sequence[str]]]:
    return [(start, layers[start : start + size]) for start in range(0, len(layers), size)]


def _with_inner_nodes(node: ir.Node) -> Iterable[ir.Node]:
    return ir.traversal.RecursiveGraphIterator([node])  # type: ignore[arg-type]


def _positions(model: ir.Model) -> dict[str | None, int]:
    """Return each node's index in the main graph, by name. A node in a subgraph has the index of its outer node."""
    return {inner.name: index for index, node in enumerate(model.graph) for inner in _with_inner_nodes(node)}


def _last_computed(model: ir.Model, layer: str) -> str:
    return model.graph[_positions(model)[layer]].outputs[0].name or ""


def _entries(model: ir.Model, first_layers: list[str]) -> list[list[str]]:
    """For each layer, return the activations that are computed before the layer and read at or after it."""
    constants, positions = find_constants(model), _positions(model)
    spans = [
        (value.name, index, max(positions.get(use.node.name, 0) for use in value.uses()))
        for index, node in enumerate(model.graph)
        for value in node.outputs
        if value.name and value.uses() and value not in constants and not value.is_graph_output()
    ]
    cuts = [positions[layer] for layer in first_layers]
    return [[name for name, made, last_read in spans if made < cut <= last_read] for cut in cuts]


def _start_from(model: ir.Model, activations: Tensors, outputs: Sequence[str]) -> list[str]:
    """Turn the activations into graph inputs, drop the nodes that computed them, and return the inputs' names."""
    graph = model.graph
    values = {value.name: value for node in graph for value in node.outputs}
    kept_outputs = {value.name: value for value in graph.outputs}
    graph.outputs.clear()
    graph.outputs.extend(kept_outputs.get(name) or values[name] for name in outputs)
    given = [name for name in activations if name in values and name not in outputs]
    for name in given:
        entry = ir.Value(name=name, type=ir.TensorType(ir.DataType.from_numpy(activations[name].dtype)))
        values[name].name = f"{name} (not computed)"
        values[name].replace_all_uses_with(entry)
        graph.inputs.append(entry)
    RemoveUnusedNodesPass()(model)
    return given

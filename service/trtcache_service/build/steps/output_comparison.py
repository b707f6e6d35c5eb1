"""The job that compares two engines: it converts each model as its build did, and runs both on the same samples."""

from datetime import UTC, datetime
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from trtcache.keys.specs import ComparedGraph
from trtcache.lifecycle import ComparisonRecord, describe_constant_outputs
from trtcache.links import comparison_links
from trtcache.record import Progress
from trtcache.store.job import AlreadyStored
from trtcache_calibration.accuracy.comparison import Comparison
from trtcache_calibration.accuracy.evaluation import row_count
from trtcache_calibration.accuracy.outputs import output_kinds
from trtcache_calibration.cast.simulation import simulate
from trtcache_calibration.graph.runtime import Session, Tensors
from trtcache_service.build.model.load import load_model
from trtcache_service.build.steps.context import BuildContext
from trtcache_service.build.steps.precision import PrecisionSteps


class _Runnable:
    """The graphs of one entry in ONNX Runtime. A partitioned model has several, which are wired by name."""

    def __init__(self, context: BuildContext, key: str, graphs: list[ComparedGraph], side: int) -> None:
        self.warnings: list[str] = []
        self.numeric: set[str] = set()
        self._stages: list[tuple[ir.Graph, Session]] = []
        for index, graph in enumerate(graphs):
            model = self._convert(context, key, graph, f"graph-{side}-{index}")
            self._stages.append((model.graph, session := Session(model, context.store.root, optimize="all")))
            self.numeric |= session.numeric_tensors()

    def run(self, feed: Tensors, batch: str) -> Tensors:
        tensors = dict(feed)
        for graph, session in self._stages:
            inputs = {
                it.name: _as_type_of(it, tensors[it.name]) for it in graph.inputs if it.name and it.name in tensors
            }
            tensors |= session.run(list(dict.fromkeys(it.name for it in graph.outputs if it.name)), inputs, batch)
        return tensors

    def _convert(self, context: BuildContext, key: str, graph: ComparedGraph, name: str) -> ir.Model:
        store, spec = context.store, graph.spec
        store.uploads.verify(graph.request.digests())
        if spec is None:
            return load_model(graph.request, store.uploads.paths(graph.request.digests()), store.root).model
        own = context.for_graph(graph.request, spec, name)
        own.fold()
        if spec.lowering is None:
            return own.loaded.model
        steps = PrecisionSteps(own)
        if spec.calibration:
            steps.publish_table(spec.calibration)
        lowered = steps.lower(spec.lowering, own.new_scratch("lowered"))
        if graph.kept_float is not None and set(graph.kept_float) != set(lowered.accuracy.kept_float):
            self.warnings.append(
                f"Converting the model of {key[:12]} again left other nodes in float than its build did, so the "
                "figures may differ from the engine's."
            )
        return simulate(lowered.model)


class _Variation:
    """Notices whether any output ever holds two different values."""

    def __init__(self, names: list[str]) -> None:
        self.is_constant = bool(names)
        self._names = names
        self._first: dict[str, Any] = {}

    def add(self, outputs: Tensors, rows: int, real_rows: int) -> None:
        for name in self._names:
            values = outputs[name]
            values = values[:real_rows] if values.shape[:1] == (rows,) else values
            if self.is_constant and values.size:
                first = np.broadcast_to(self._first.setdefault(name, values.flat[0]), values.shape)
                self.is_constant = np.array_equal(values, first, equal_nan=True)


def compare_outputs(context: BuildContext) -> AlreadyStored:
    spec = context.job.spec
    assert spec.comparison is not None
    assert spec.check is not None
    keys, dataset = spec.comparison.keys, context.dataset(spec.check)
    first, second = (_Runnable(context, keys[side], spec.comparison.graphs[side], side) for side in (0, 1))
    outputs = [it.name for it in context.loaded.model.graph.outputs if it.name]
    compared = [name for name in outputs if name in first.numeric & second.numeric]
    comparison = Comparison(compared, output_kinds(context.loaded.model))
    variation = _Variation(compared)
    left, count = dataset.samples, dataset.batch_count
    for index, feed in enumerate(dataset.batches(), start=1):
        batch, rows = f"batch {index} of {count} of validation_data", row_count(feed)
        real_rows = min(rows, left) if dataset.samples > count and left > 0 else rows  # The last may be padded.
        left -= real_rows
        variation.add(expected := first.run(feed, batch), rows, real_rows)
        comparison.add(expected, second.run(feed, batch), rows, real_rows)
        context.log.report(Progress(step="check", phase="comparing the outputs", fraction=round(index / count, 4)))
    warnings = spec.warnings + first.warnings + second.warnings
    if variation.is_constant:
        warnings.append(f"{describe_constant_outputs(keys[0])} Compare on samples of real inputs.")
    record = ComparisonRecord(
        key=spec.key,
        status="ready",
        graph_hash=spec.graph_hash,
        key_parts=spec.key_parts,
        created_at=datetime.now(UTC),
        warnings=warnings,
        links=comparison_links(spec.key),
        keys=keys,
        samples=dataset.samples,
        cosine=comparison.cosine,
        top1_agreement=comparison.top1_agreement,
        outputs=comparison.report(),
        is_constant=variation.is_constant,
    )
    context.store.statistics.put(spec.key, record.model_dump_json().encode())
    return AlreadyStored()


def _as_type_of(value: ir.Value, array: NDArray[Any]) -> NDArray[Any]:
    """The samples have the first model's types, and the second model may take another float type."""
    if isinstance(array, np.ndarray) and array.dtype.kind == "f" and value.dtype:
        return array.astype(value.dtype.numpy(), copy=False)
    return array

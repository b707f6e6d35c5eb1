"""Runs a model over calibration data, and gathers the magnitudes that each activation takes."""

import math
import os
from collections.abc import Callable, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path

import onnx_ir as ir

from trtcache.errors import InvalidCalibrationError
from trtcache_calibration.calibrate.statistics import Magnitudes, Statistics
from trtcache_calibration.data.datasets import Dataset
from trtcache_calibration.graph.branches import branch_activations, with_visible
from trtcache_calibration.graph.constants import find_constants
from trtcache_calibration.graph.runtime import Session, Tensors

_MAX_THREADS = 8
_WORTH_A_THREAD = 1 << 16  # values in a tensor


def collect(
    model: ir.Model,
    weights_dir: Path,
    dataset: Dataset,
    on_progress: Callable[[float], None],
    *,
    histograms: bool = True,
) -> Statistics:
    """Collect statistics of each float activation, in graph order, in one pass over the data.

    The tensors of If branches come last. Tensors that have the same name in two branches share their statistics.

    `on_progress` is given the fraction of the data done, after each batch. Without `histograms` the pass is cheaper,
    and gives only ranges and minmax scales.
    """
    computed = _computed_activations(model)
    visible, in_branches = with_visible(model, branch_activations(model))
    session = Session(visible, weights_dir, exposed=[*computed, *in_branches.values()])
    floats = session.float_tensors()
    fed = [value.name for value in model.graph.inputs if value.name and value.name in floats]
    fed = [name for name in fed if name not in model.graph.initializers]
    fetched = [name for name in computed if name in floats]
    seen = {name: Magnitudes.empty(histogram=histograms) for name in fed + fetched}
    direct = dict(seen)
    seen |= {value.name or "": Magnitudes.empty(histogram=histograms) for value in in_branches}

    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as threads:
        for number, feed in enumerate(dataset.batches(), start=1):
            batch = f"calibration batch {number} of {dataset.batch_count}"
            tensors = feed | session.run([*fetched, *in_branches.values()], feed, batch)
            _observe(direct, tensors, threads)
            for value, name in in_branches.items():
                seen[value.name or ""].observe(tensors[name])
            del tensors  # Otherwise two batches of activations would be in memory at once.
            if histograms:  # a scale cannot be made from NaN, but a cast can keep such a tensor in float32
                _refuse_nan(seen, batch)
            on_progress(number / dataset.batch_count)
    return Statistics(dataset.samples, seen)


def _computed_activations(model: ir.Model) -> list[str]:
    constants = find_constants(model)
    return [value.name for node in model.graph for value in node.outputs if value.name and value not in constants]


def _observe(seen: Mapping[str, Magnitudes], tensors: Tensors, threads: Executor) -> None:
    large = {name for name in seen if tensors[name].size >= _WORTH_A_THREAD}
    for name in seen.keys() - large:
        seen[name].observe(tensors[name])
    list(threads.map(lambda name: seen[name].observe(tensors[name]), large))


def _refuse_nan(seen: Mapping[str, Magnitudes], batch: str) -> None:
    for name, magnitudes in seen.items():  # in graph order, so the tensor named is where the NaN began
        if math.isnan(magnitudes.largest):
            raise InvalidCalibrationError(
                f"Tensor {name!r} became NaN on {batch}. Check that the samples are preprocessed as for inference.",
                tensor=name,
            )

"""Measures lowered graphs against the original on a dataset, and judges the result by the caller's limits."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from trtcache.accuracy import DataName
from trtcache.options import AccuracyOptions
from trtcache_calibration.accuracy.comparison import Comparison, Mean
from trtcache_calibration.data.datasets import Dataset
from trtcache_calibration.graph.runtime import Session, Tensors

# A repair is fitted to the samples at hand, so it aims above the limit: by twice the uncertainty of the difference
# between two such sets of samples, within bounds.
_STANDARD_ERRORS = 2 * 2**0.5
_MARGINS = (1.1, 2.0)  # as factors on the loss

_MOST_REMEMBERED = 1024  # samples
_TRIAL_SAMPLES = (3, 16)
_TRIAL_VALUES = 1 << 19  # in the inputs of all trial samples together, unless the fewest have more


@dataclass(frozen=True, order=True)
class _Sample:
    loss: float
    batch: int
    row: int | None  # None where the batch cannot be split
    values: int


@dataclass(frozen=True)
class Measurement:
    comparison: Comparison
    samples: list[_Sample]  # worst first


class Checker:
    """Runs the original once, and keeps its outputs in a file so that memory does not grow with the data."""

    def __init__(
        self,
        model: ir.Model,
        dataset: Dataset,
        data_name: DataName,
        weights_dir: Path,
        spill: Path,
        on_progress: Callable[[float], None],
    ) -> None:
        self._dataset = dataset
        self._data_name = data_name
        self._weights_dir = weights_dir
        self._spill = spill
        # Then the dataset itself joined samples along the first axis, and they may be taken apart again.
        self._is_batched = dataset.samples > dataset.batch_count
        inputs = [value for value in model.graph.inputs if value.name not in model.graph.initializers]
        self._may_split = self._is_batched and all(value.shape and value.shape.is_dynamic(0) for value in inputs)

        session = Session(model, weights_dir, optimize="all")
        numeric = session.numeric_tensors()
        self.outputs = list(dict.fromkeys(it.name for it in model.graph.outputs if it.name and it.name in numeric))
        with spill.open("wb") as file:
            for _, feed, batch in self._batches(on_progress):
                for array in session.run(self.outputs, feed, batch).values():
                    np.save(file, array, allow_pickle=False)

    def measure(self, runnable: ir.Model, on_progress: Callable[[float], None]) -> Measurement:
        session = Session(runnable, self._weights_dir, optimize="all")
        comparison = Comparison(self.outputs)
        samples: list[_Sample] = []
        left = self._dataset.samples
        with self._spill.open("rb") as file:
            for index, feed, batch in self._batches(on_progress):
                expected = {name: np.load(file, allow_pickle=False) for name in self.outputs}
                rows = row_count(feed)
                real_rows = min(rows, left) if self._is_batched and left > 0 else rows  # the last may be filled up
                left -= real_rows
                losses = comparison.add(expected, session.run(self.outputs, feed, batch), rows, real_rows)
                samples += self._describe(index, feed, losses.tolist())
                if len(samples) > _MOST_REMEMBERED:
                    samples = sorted(samples, reverse=True)[::2]
        return Measurement(comparison, sorted(samples, reverse=True))

    def trial_feeds(self, measurement: Measurement) -> list[Tensors]:
        """A few samples to rank layers on: the one that came out worst, and others from there to the better ones."""
        samples = measurement.samples
        affordable = _TRIAL_VALUES * len(samples) // max(sum(sample.values for sample in samples), 1)
        count = min(max(affordable, _TRIAL_SAMPLES[0]), _TRIAL_SAMPLES[1], len(samples))
        chosen = [samples[len(samples) * place // count] for place in range(count)]
        feeds: list[Tensors] = []
        for index, feed in enumerate(self._dataset.batches()):
            for row in (sample.row for sample in chosen if sample.batch == index):
                feeds.append(feed if row is None else {name: it[row : row + 1].copy() for name, it in feed.items()})
            if len(feeds) == count:
                break
        return feeds

    def _describe(self, index: int, feed: Tensors, losses: list[float]) -> list[_Sample]:
        values = sum(array.size for array in feed.values())
        if self._may_split and all(array.shape[:1] == (len(losses),) for array in feed.values()):
            return [_Sample(loss, index, row, values // len(losses)) for row, loss in enumerate(losses)]
        return [_Sample(max(losses), index, None, values)]

    def _batches(self, on_progress: Callable[[float], None]) -> Iterator[tuple[int, Tensors, str]]:
        count = self._dataset.batch_count
        for index, feed in enumerate(self._dataset.batches()):
            yield index, feed, f"batch {index + 1} of {count} of {self._data_name}"
            on_progress((index + 1) / count)


def row_count(feed: Tensors) -> int:
    return next((len(array) for array in feed.values() if array.ndim and len(array)), 1)


def misses(comparison: Comparison, limits: AccuracyOptions) -> list[str] | None:
    """A phrase for each limit that an output misses. None where no limit applies to any output."""
    tests = list(_tests(comparison, limits))
    missed = [
        f"{test.measure} of output {test.output!r} is {test.value:.6g}, below {test.option} {test.limit:g}"
        for test in tests
        if test.value < test.limit
    ]
    return missed if tests else None


def excess(comparison: Comparison, limits: AccuracyOptions) -> float:
    """The worst loss, with a margin for unseen samples, as a multiple of what its limit allows."""
    return max((test.excess() for test in _tests(comparison, limits)), default=0.0)


@dataclass(frozen=True)
class _Test:
    output: str
    measure: str
    value: float
    spread: Mean
    option: str
    limit: float
    is_of_scores: bool = False

    def excess(self) -> float:
        loss, (least, most) = 1 - self.value, _MARGINS
        if self.is_of_scores:  # between classes, near ties flip well before the cosine shows it
            least = most
        guarded = min(max(loss + _STANDARD_ERRORS * self.spread.standard_error, loss * least), loss * most)
        return guarded / max(1 - self.limit, np.finfo(float).tiny ** 0.5)


def _tests(comparison: Comparison, limits: AccuracyOptions) -> Iterator[_Test]:
    option, agreement = "min_top1_agreement", limits.min_top1_agreement
    if agreement is None and comparison.cosine is None:  # a model that gives only labels must not go unjudged
        option, agreement = "min_cosine", limits.min_cosine
    for name, output in comparison.outputs.items():
        if limits.min_cosine is not None and output.cosine is not None:
            has_scores = output.top1_agreement is not None
            yield _Test(name, "the cosine", output.cosine, output.losses, "min_cosine", limits.min_cosine, has_scores)
        if agreement is not None and output.top1_agreement is not None:
            yield _Test(name, "the top-1 agreement", output.top1_agreement, output.misses, option, agreement)

"""Measures converted models against the original on a dataset, and judges the result by the request's limits."""

from collections.abc import Callable, Collection, Container, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from trtcache.accuracy import DataName
from trtcache.options import AccuracyOptions
from trtcache_calibration.accuracy.comparison import Comparison, Mean
from trtcache_calibration.accuracy.outputs import output_kinds
from trtcache_calibration.data.datasets import Dataset
from trtcache_calibration.graph.runtime import Session, Tensors

# A repair is fitted to the checked samples, so it aims above the limit. The margin is twice the standard error of the
# difference between two sets of samples, and is kept within _MARGINS.
_STANDARD_ERRORS = 2 * 2**0.5
_MARGINS = (1.1, 2.0)  # As factors on the loss.
_RUINED_LABELS = 0.5  # An integer output that agrees less than this misses min_cosine, whatever the other outputs do.

_MOST_REMEMBERED = 1024  # samples
_TRIAL_SAMPLES = (3, 16)
_TRIAL_VALUES = 1 << 19  # The number of input values in all trial samples together, if the samples are small enough.


@dataclass(frozen=True, order=True)
class _Sample:
    loss: float
    batch: int
    row: int | None  # None if the batch cannot be split.
    values: int


@dataclass(frozen=True)
class Measurement:
    comparison: Comparison
    held_out: Comparison | None  # Of the batches to which the model was not fitted.
    samples: list[_Sample]  # The worst comes first.
    score_outputs: Container[str]

    def misses(self, limits: AccuracyOptions) -> list[str] | None:
        missed = misses(self.comparison, limits)
        if missed == [] and self.held_out:
            return [f"{it} on the held-out samples" for it in misses(self.held_out, _cosine_only(limits)) or []]
        return missed

    def excess(self, limits: AccuracyOptions) -> float:
        """Return the worst loss, with a margin for unseen samples, as a multiple of the loss that its limit allows."""
        tests = [
            *_tests(self.comparison, limits),
            *(_tests(self.held_out, _cosine_only(limits)) if self.held_out else ()),
        ]
        return max((test.excess(test.output in self.score_outputs) for test in tests), default=0.0)


class Checker:
    """Runs the original once, and keeps its outputs in a file so that memory does not grow with the data."""

    def __init__(
        self,
        model: ir.Model,
        reference: ir.Model,
        dataset: Dataset,
        data_name: DataName,
        weights_dir: Path,
        spill: Path,
        on_progress: Callable[[float], None],
    ) -> None:
        """`reference` gives the expected outputs. It is `model` itself, or the float model that `model` came from."""
        self._dataset = dataset
        self._data_name = data_name
        self._weights_dir = weights_dir
        self._spill = spill
        # If the dataset joined samples into batches, the batches can be split into samples again.
        self._is_batched = dataset.samples > dataset.batch_count
        inputs = [value for value in model.graph.inputs if value.name not in model.graph.initializers]
        self._may_split = self._is_batched and all(value.shape and value.shape.is_dynamic(0) for value in inputs)

        session = Session(reference, weights_dir, optimize="all")
        numeric = session.numeric_tensors()
        self.outputs = list(dict.fromkeys(it.name for it in model.graph.outputs if it.name and it.name in numeric))
        self._kinds = output_kinds(model)
        types = {it.name: it.dtype.numpy() for it in reference.graph.inputs if it.dtype and reference is not model}
        with spill.open("wb") as file:
            for _, feed, batch in self._batches(on_progress):
                feed = {name: it.astype(types.get(name, it.dtype), copy=False) for name, it in feed.items()}
                for array in session.run(self.outputs, feed, batch).values():
                    np.save(file, array, allow_pickle=False)

    def measure(
        self, runnable: ir.Model, held_out: Collection[int], on_progress: Callable[[float], None]
    ) -> Measurement:
        """The batches with the indices `held_out` are also compared on their own."""
        session = Session(runnable, self._weights_dir, optimize="all")
        comparison, unseen = (Comparison(self.outputs, self._kinds) for _ in range(2))
        samples: list[_Sample] = []
        left = self._dataset.samples
        with self._spill.open("rb") as file:
            for index, feed, batch in self._batches(on_progress):
                expected = {name: np.load(file, allow_pickle=False) for name in self.outputs}
                rows = row_count(feed)
                real_rows = min(rows, left) if self._is_batched and left > 0 else rows  # The last may be padded.
                left -= real_rows
                found = session.run(self.outputs, feed, batch)
                losses = comparison.add(expected, found, rows, real_rows)
                if index in held_out:
                    unseen.add(expected, found, rows, real_rows)
                samples += self._describe(index, feed, losses.tolist())
                if len(samples) > _MOST_REMEMBERED:
                    samples = sorted(samples, reverse=True)[::2]
        return Measurement(
            comparison,
            unseen if held_out and unseen.cosine is not None else None,
            sorted(samples, reverse=True),
            {name for name, kind in self._kinds.items() if kind.holds_scores},
        )

    def trial_feeds(self, measurement: Measurement) -> list[Tensors]:
        """Choose a few samples to rank layers on: the worst sample, and others spread evenly by their error."""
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
    """Return a phrase for each limit that an output misses, or None if no limit applies to any output."""
    tests = list(_tests(comparison, limits))
    missed = [
        f"{test.measure} of output {test.output!r}{f' ({test.part})' if test.part else ''} is {test.value:.6g}, "
        f"below {test.option} {test.limit:g}"
        for test in tests
        if test.value < test.limit
    ]
    return missed if tests else None


def _cosine_only(limits: AccuracyOptions) -> AccuracyOptions:
    """On a few held-out samples, one changed label would decide the agreement."""
    return limits.model_copy(update={"min_top1_agreement": None})


@dataclass(frozen=True)
class _Test:
    output: str
    measure: str
    value: float
    spread: Mean
    option: str
    limit: float
    is_of_vector: bool = False
    part: str | None = None

    def excess(self, holds_scores: bool) -> float:
        loss, (least, most) = 1 - self.value, _MARGINS
        if holds_scores and self.is_of_vector:  # Nearly tied classes change places well before the cosine shows it.
            least = most
        guarded = min(max(loss + _STANDARD_ERRORS * self.spread.standard_error, loss * least), loss * most)
        return guarded / max(1 - self.limit, np.finfo(float).tiny ** 0.5)


def _tests(comparison: Comparison, limits: AccuracyOptions) -> Iterator[_Test]:
    option, agreement = "min_top1_agreement", limits.min_top1_agreement
    if agreement is None and comparison.cosine is None:  # A model that gives only labels must be judged too.
        option, agreement = "min_cosine", limits.min_cosine
    for name, output in comparison.outputs.items():
        cosine, agreed = output.cosine, output.top1_agreement
        if limits.min_cosine is not None and cosine is not None:
            details = output.is_vector, output.cosine_of
            yield _Test(name, "the cosine", cosine, output.spread, "min_cosine", limits.min_cosine, *details)
        if agreed is None:
            continue
        if agreement is not None:
            yield _Test(name, "the top-1 agreement", agreed, output.misses, option, agreement)
        elif limits.min_cosine is not None and cosine is None and agreed < _RUINED_LABELS:
            yield _Test(name, "the top-1 agreement", agreed, output.misses, "min_cosine", limits.min_cosine)

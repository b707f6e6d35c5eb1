"""Compares the outputs of a lowered graph with the original's, batch by batch, in constant memory."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtcache.accuracy import OutputAccuracy
from trtcache_calibration.graph.runtime import Tensors

_FEWEST_TO_CENTRE = 3  # one value less its mean is 0, and two give a cosine of 1 or -1
_FLAT = 1e-6  # values that vary by less than this share of their size differ only by float32 rounding

_Floats = NDArray[np.float64]


@dataclass
class Mean:
    count: int = 0
    total: float = 0.0
    squares: float = 0.0

    def add(self, values: NDArray[Any]) -> None:
        self.count += values.size
        self.total += float(values.sum())
        self.squares += float(np.square(values, dtype=np.float64).sum())

    @property
    def value(self) -> float:
        return self.total / max(self.count, 1)

    @property
    def standard_error(self) -> float:
        return math.sqrt(max(self.squares / max(self.count, 1) - self.value**2, 0) / max(self.count - 1, 1))


class Comparison:
    def __init__(self, names: Iterable[str]) -> None:
        self.outputs = {name: OutputComparison() for name in names}

    def add(self, expected: Tensors, found: Tensors, rows: int, real_rows: int) -> _Floats:
        """Takes a batch of `rows` samples, of which the first `real_rows` count. Returns how far each is off."""
        losses = np.zeros(real_rows)
        for name, output in self.outputs.items():
            want, got = _same_shape(expected[name], found[name])
            if want.ndim and len(want) == rows:
                losses += output.add(want[:real_rows], got[:real_rows])
            else:  # it has no batch axis, so the run is the sample
                losses += output.add(want[np.newaxis], got[np.newaxis])
        return losses

    @property
    def cosine(self) -> float | None:
        return min((cosine for each in self.outputs.values() if (cosine := each.cosine) is not None), default=None)

    @property
    def top1_agreement(self) -> float | None:
        shares = (output.top1_agreement for output in self.outputs.values())
        return min((share for share in shares if share is not None), default=None)

    @property
    def loss(self) -> float:
        """1 - cosine, summed over outputs. Small errors from different layers add up in it."""
        return sum(1 - cosine for output in self.outputs.values() if (cosine := output.cosine) is not None)

    def report(self) -> list[OutputAccuracy]:
        return [
            OutputAccuracy(
                name=name,
                cosine=output.cosine,
                max_error=output.max_error if math.isfinite(output.max_error) else None,
                top1_agreement=output.top1_agreement,
            )
            for name, output in self.outputs.items()
        ]


class OutputComparison:
    def __init__(self) -> None:
        self.max_error = 0.0
        self.losses = Mean()  # 1 - cosine, by sample
        self.misses = Mean()  # 1 - agreement, by sample
        self._pooled = _Pooled()
        self._has_top1 = True

    @property
    def cosine(self) -> float | None:
        count = self.losses.count + self._pooled.count
        return (
            (self.losses.count - self.losses.total + self._pooled.count * self._pooled.cosine()) / count
            if count
            else None
        )

    @property
    def top1_agreement(self) -> float | None:
        return 1 - self.misses.value if self._has_top1 and self.misses.count else None

    def add(self, expected: NDArray[Any], found: NDArray[Any]) -> _Floats:
        """Samples lie along the first axis."""
        rows = len(expected)
        if not expected.size:
            return np.zeros(rows)
        want, got = (array.reshape(rows, -1).astype(np.float64) for array in (expected, found))
        if expected.dtype.kind != "f":
            self.max_error = max(self.max_error, float(np.abs(got - want).max()))
            misses: _Floats = (expected != found).reshape(rows, -1).mean(axis=1)
            self.misses.add(misses)
            return misses

        self._has_top1 &= 1 < want.shape[1] == max(expected.shape[1:], default=0)
        if self._has_top1:
            self.misses.add(want.argmax(axis=1) != got.argmax(axis=1))
        masked = ~np.isfinite(want)  # as the original has it, so there is nothing to be close to
        want[masked] = got[masked] = 0
        broken = ~np.isfinite(got).all(axis=1)
        got[broken] = want[broken]
        self.max_error = math.inf if broken.any() else max(self.max_error, float(np.abs(got - want).max()))
        if want.shape[1] < _FEWEST_TO_CENTRE:
            self._pooled.add(want[~broken], got[~broken])
            self.losses.add(np.ones(int(broken.sum())))
            return np.where(broken, 1, 1 - _closeness(_dot(want, want), _dot(got - want, got - want)))
        losses = np.where(broken, 1, 1 - _cosines(want, got))
        self.losses.add(losses)
        return losses


class _Pooled:
    """One cosine over all samples. Both sides lose the original's mean, so that an offset counts as an error."""

    def __init__(self) -> None:
        self.count = 0
        self._origin = 0.0  # sums are taken from here, so that a large mean does not drown the variation
        self._want, self._got = Mean(), Mean()
        self._products = self._errors = 0.0

    def add(self, want: _Floats, got: _Floats) -> None:
        if want.size and not self.count:
            self._origin = float(want.flat[0])
        self.count += len(want)
        self._errors += float(np.square(got - want).sum())
        want, got = want - self._origin, got - self._origin
        self._want.add(want)
        self._got.add(got)
        self._products += float((want * got).sum())

    def cosine(self) -> float:
        want, got, mean = self._want, self._got, self._want.value
        want_squares = want.squares - mean * want.total
        size = want_squares + want.count * (mean + self._origin) ** 2
        if want.count < _FEWEST_TO_CENTRE or want_squares <= _FLAT**2 * size:
            return float(_closeness(np.array(size), np.array(self._errors)))
        got_squares = got.squares - 2 * mean * got.total + mean * want.total
        norms = math.sqrt(want_squares * max(got_squares, 0))
        return min(max((self._products - mean * got.total) / norms, -1.0), 1.0) if norms else 0.0


def _cosines(want: _Floats, got: _Floats) -> _Floats:
    size, errors = _dot(want, want), _dot(got - want, got - want)
    want, got = (array - array.mean(axis=1, keepdims=True) for array in (want, got))
    want_squares = _dot(want, want)
    norms = np.sqrt(want_squares) * np.sqrt(_dot(got, got))
    cosines = np.clip(_dot(want, got) / np.where(norms > 0, norms, 1), -1, 1)
    return np.where(want_squares <= _FLAT**2 * size, _closeness(size, errors), cosines)


def _closeness(size: _Floats, errors: _Floats) -> _Floats:
    """For constant values, which have no direction: the cosine that so large a squared error would otherwise give."""
    return np.where(errors == 0, 1.0, np.sqrt(size / np.where(errors == 0, 1, size + errors)))


def _dot(left: _Floats, right: _Floats) -> _Floats:
    products: _Floats = np.einsum("ij,ij->i", left, right)
    return products


def _same_shape(expected: NDArray[Any], found: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Where the data decides a shape, as after NonMaxSuppression, what one side lacks counts as zeros."""
    if expected.shape == found.shape:
        return expected, found
    if expected.ndim != found.ndim:
        expected, found = expected.reshape(-1), found.reshape(-1)
    shape = np.maximum(expected.shape, found.shape)
    want, got = (np.pad(array, [(0, lack) for lack in shape - array.shape]) for array in (expected, found))
    return want, got

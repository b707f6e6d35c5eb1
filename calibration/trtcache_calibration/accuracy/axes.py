"""Finds errors that large values hide from a plain cosine, using running sums along each axis of an output.

Large values hide errors in two ways. An output may join parts of different scales, such as boxes in pixels and scores
below 1. Or each channel may have a large offset that is the same for every input.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Doubles = NDArray[np.float64]
_Indices = NDArray[np.intp]

_FEWEST_VALUES = 8  # With fewer values for each index, its scale and its mean are mostly chance.
_SCALE_RATIO = 6  # Indices belong to different parts if their root mean squares differ by this factor.
_FEW_LARGE = 8  # Up to this many large indices are a part even if no gap separates them from the rest.
_SMALLEST_PART = 0.1  # As a share of the axis. A few nearly silent channels are not a part.
_SHORT_AXIS = 64  # On such an axis, even one index of probabilities is a part, like a detection's score.
_MOST_PARTS = 4
# An index of probabilities is ruined if its similarity falls by over 0.1, plus what losing 8 values of 1 would cost.
_RUINED_LOSS, _CONFIDENT_VALUES_SPARED = 0.1, 8


class AxisSums:
    """Sums over all values that have the same index on one axis, for the original (`want`) and the result (`got`)."""

    def __init__(self, length: int) -> None:
        self.length = length
        self._count = 0
        self._want, self._got, self._want_squares, self._got_squares, self._products = np.zeros((5, length))
        self._lowest, self._highest = np.full(length, np.inf), np.full(length, -np.inf)

    def add(self, want: Doubles, got: Doubles, axis: int) -> None:
        after = math.prod(want.shape[axis:][1:])
        want, got = (array.reshape(-1, self.length, after) for array in (want, got))
        self._count += len(want) * after
        self._want += np.einsum("aib->i", want)
        self._got += np.einsum("aib->i", got)
        self._want_squares += np.einsum("aib,aib->i", want, want)
        self._got_squares += np.einsum("aib,aib->i", got, got)
        self._products += np.einsum("aib,aib->i", want, got)
        np.minimum(self._lowest, want.min(axis=(0, 2)), out=self._lowest)
        np.maximum(self._highest, want.max(axis=(0, 2)), out=self._highest)

    def variation_cosine(self, least_variation: float) -> float | None:
        """Return the cosine after each index has lost its mean over all samples.

        Return None if the original varies by less than the share `least_variation` of its size.
        """
        if self._count < _FEWEST_VALUES:
            return None
        size = self._want_squares.sum()
        want = size - self._want @ self._want / self._count
        got = self._got_squares.sum() - self._got @ self._got / self._count
        if want <= least_variation**2 * size:
            return None
        products = self._products.sum() - self._want @ self._got / self._count
        return float(np.clip(products / math.sqrt(want * got), -1, 1)) if got > 1e-12 * size else 0.0

    def probabilities(self) -> _Indices | None:
        """Return the indices whose values all lie between 0 and 1, if they are neighbours and form a part."""
        is_inside = (self._lowest >= 0) & (self._highest <= 1)
        inside, outside = np.flatnonzero(is_inside), np.flatnonzero(~is_inside)
        if self._count < _FEWEST_VALUES or not _is_one_run(inside) or not len(outside):
            return None
        is_wide_enough = self.length <= _SHORT_AXIS or len(inside) >= _SMALLEST_PART * self.length
        return inside if is_wide_enough and self._holds_signal(inside, outside) else None

    def smaller_parts(self) -> Iterator[tuple[_Indices, float]]:
        """Yield the indices of each part that larger values would hide, with its similarity to the original."""
        if self._count < _FEWEST_VALUES:
            return
        if (probabilities := self.probabilities()) is not None:
            yield probabilities, self._similarity(probabilities)
        rest = np.argsort(-self._want_squares, kind="stable")
        for _ in range(_MOST_PARTS - 1):
            large, rest = np.split(rest, [_count_large(self._want_squares[rest])])
            if not len(large) or len(rest) < _SMALLEST_PART * self.length or not self._holds_signal(rest, large):
                return
            yield np.sort(rest), self._similarity(rest)

    def ruined_probability(self) -> Iterator[tuple[_Indices, float]]:
        """Yield the worst index of probabilities if it is ruined, because the many sound indices would hide it."""
        squares = self._want_squares
        indices = np.flatnonzero((self._lowest >= 0) & (self._highest <= 1) & (squares > 0))
        losses = 1 - 2 * self._products[indices] / (squares[indices] + self._got_squares[indices])
        # Losing one value of 1 lowers the similarity by about 1 / (2 * squares).
        excess = losses - _RUINED_LOSS - _CONFIDENT_VALUES_SPARED / (2 * squares[indices])
        if (excess > 0).any():
            worst = indices[[excess.argmax()]]
            yield worst, self._similarity(worst)

    def _holds_signal(self, indices: _Indices, others: _Indices) -> bool:
        """Tell real values from a background of near zeros, such as the scores of classes that never appear."""
        peak, large = self._peak(indices), self._peak(others)
        is_always_large = self._want_squares[others].max() / self._count > (large / 8) ** 2
        return peak >= min(large * (1e-6 if large > 1 and is_always_large else 0.05), 0.1) and peak > 0

    def _peak(self, indices: _Indices) -> float:
        return float(max(self._highest[indices].max(), -self._lowest[indices].min()))

    def _similarity(self, indices: _Indices) -> float:
        return concordance(*(it[indices].sum() for it in (self._products, self._want_squares, self._got_squares)))


def concordance(products: float, want_squares: float, got_squares: float) -> float:
    """Like a cosine, but it also falls if the result is a multiple of the original, as when all scores shrink."""
    total = want_squares + got_squares
    return float(np.clip(2 * products / total, -1, 1)) if total else 1.0


def describe(indices: NDArray[Any], axis: int) -> str:
    if len(indices) == 1:
        return f"index {indices[0]} of axis {axis}"
    if _is_one_run(indices):
        return f"indices {indices[0]} to {indices[-1]} of axis {axis}"
    return f"the {len(indices)} indices of axis {axis} with smaller values"


def _is_one_run(indices: _Indices) -> bool:
    return len(indices) > 0 and int(indices[-1] - indices[0]) == len(indices) - 1


def _count_large(squares: Doubles) -> int:
    """Return how many of the leading `squares`, which are sorted from the largest, form a part of their own."""
    if len(squares) < 2:
        return 0
    counts, totals = np.arange(1, len(squares)), np.cumsum(squares)
    rest = np.cumsum(squares[::-1])[-2::-1] / counts[::-1]
    has_gap = squares[:-1] > _SCALE_RATIO**2 * squares[1:]
    stands_out = (counts <= _FEW_LARGE) & (totals[:-1] / counts > _SCALE_RATIO**2 * rest)
    found = counts[has_gap | stands_out]
    return int(found[0]) if len(found) else 0

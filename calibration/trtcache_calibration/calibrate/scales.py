"""The calibration methods. Each says how many bins of a histogram of magnitudes to keep; the rest are clipped."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

METHODS = ("minmax", "entropy", "percentile", "mse")
INT8_MAX = 127
BINS = 2048
LEVELS = 128

_TIE = 1e-12  # divergences closer than this differ only by rounding


def percentile_bins(histogram: NDArray[np.int64], percentile: float) -> int:
    """Return the fewest bins that hold `percentile` percent of the values. Zeros are left out if they fill it all."""
    for first in (0, 1):
        below = np.cumsum(histogram[first:])
        kept = first + 1 + int(np.searchsorted(below, below[-1] * (percentile / 100)))
        if kept > 1:
            break
    return kept


def mse_bins(histogram: NDArray[np.int64]) -> int:
    """Return the number of bins with the least squared error from rounding and clipping together."""
    return 1 + int(_squared_errors(histogram)[1:].argmin())


def entropy_bins(histogram: NDArray[np.int64]) -> int:
    """Return the number of bins i with the least KL(P || Q), among the numbers that `_may_keep` allows.

    P is the first i bins, with the clipped rest added to the last. Q merges those bins, without the rest, into LEVELS
    levels and spreads each level evenly over its non-empty bins. Q is constant within a level, so both halves of
    sum(P log P) - sum(P log Q) come from running totals, for every i at once.
    """
    counts = histogram.astype(np.float64)
    counts[0] = counts[1]  # zeros are exact at any scale, and after a ReLU they would outweigh everything else
    edges = _level_edges()[_may_keep(histogram)[LEVELS:]]
    kept = edges[:, -1]
    count_below = _running_total(counts)
    total = count_below[-1]
    rest = total - count_below[kept]
    last_bin = counts[kept - 1]

    level_counts = np.diff(count_below[edges])
    level_bins = np.diff(_running_total(counts > 0)[edges])
    level_bins[:, -1] += (last_bin == 0) & (rest > 0)
    log_q = _log_or_zero(level_counts / np.maximum(level_bins, 1))

    p_log_p = _running_total(counts * _log_or_zero(counts))[kept - 1]
    p_log_p += (last_bin + rest) * _log_or_zero(last_bin + rest)
    p_log_q = (level_counts * log_q).sum(axis=1) + rest * log_q[:, -1]
    divergence = (p_log_p - p_log_q) / max(total, 1)
    divergence[(rest > 0) & (level_counts[:, -1] == 0)] = np.inf  # P has mass where Q has none
    return int(kept[divergence <= divergence.min() + _TIE][-1])


def _may_keep(histogram: NDArray[np.int64]) -> NDArray[np.bool_]:
    """For each number of bins, whether keeping so many clips nothing, or gives no more squared error than minmax.

    The divergence is blind to how far clipped values lie. Without this limit, it would clip the few large
    features that transformers depend on, and whole channels if nearly constant channels put spikes in the histogram.
    """
    errors = _squared_errors(histogram)
    used = max(len(np.trim_zeros(histogram, "b")), LEVELS)
    allowed: NDArray[np.bool_] = errors <= errors[used]
    allowed[used:] = True
    return allowed


def _squared_errors(histogram: NDArray[np.int64]) -> NDArray[np.float64]:
    """The error from rounding and clipping, in bins squared, for each number of bins kept from 0 to BINS."""
    centres, kept = np.arange(BINS) + 0.5, np.arange(BINS + 1)
    count, first, second = (_running_total(histogram * centres**power) for power in range(3))
    step = kept / INT8_MAX
    zeroed = np.ceil(step / 2).astype(np.intp)  # these bins round to 0, so their error is their value
    rounding = second[zeroed] - second[np.minimum(zeroed, 1)] + (count - count[zeroed]) * step**2 / 12
    clipping = (second[-1] - second) - 2 * kept * (first[-1] - first) + kept**2 * (count[-1] - count)
    return np.asarray(rounding + clipping, np.float64)


@functools.cache
def _level_edges() -> NDArray[np.intp]:
    """For each i, the first bin of every level and then i itself. Bin j is in level floor(LEVELS * j / i)."""
    return -(-np.outer(np.arange(LEVELS, BINS + 1), np.arange(LEVELS + 1)) // LEVELS)


def _running_total(values: NDArray[Any]) -> NDArray[np.float64]:
    return np.concatenate([[0.0], np.cumsum(values, dtype=np.float64)])


def _log_or_zero(values: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.log(np.where(values > 0, values, 1.0))

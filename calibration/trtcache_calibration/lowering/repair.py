"""Searches for the fewest layers that must stay in higher precision for the accuracy limits to hold."""

from collections.abc import Callable
from dataclasses import dataclass

from trtcache.options import AccuracyOptions
from trtcache_calibration.accuracy.evaluation import Measurement
from trtcache_calibration.lowering.sensitivity import Ranking
from trtcache_calibration.lowering.variants import Variant

_PREDICTIONS = 4  # After this many attempts, the search stops trusting the ranking's losses and bisects.
_PROGRESS = 0.9  # An attempt makes progress if it leaves less than this share of the smallest loss so far.
_ATTEMPTS_WITHOUT_PROGRESS = 3


@dataclass(frozen=True)
class Attempt:
    variant: Variant
    measurement: Measurement


@dataclass(frozen=True)
class Repair:
    best: Attempt
    stopped_at: int | None = None  # If the search gave up: the most layers that it tried in higher precision.


def repair(
    first: Attempt, attempt: Callable[[tuple[str, ...]], Attempt], ranking: Ranking, most: int, limits: AccuracyOptions
) -> Repair:
    """Find the attempt that leaves out the fewest of the worst layers and meets the limits, with a margin if possible.

    If no attempt meets them, the result is the closest attempt. No more than `most` layers are left out. Every
    attempt runs all the data, so the ranking's losses are used to predict how many layers to try next.
    """
    attempts = {0: first}
    excesses = {0: first.measurement.excess(limits)}
    too_few, enough, stalled = 0, most + 1, 0
    while enough - too_few > 1 and stalled < _ATTEMPTS_WITHOUT_PROGRESS:
        if stalled == _ATTEMPTS_WITHOUT_PROGRESS - 1:  # Before giving up, see whether a drastic step helps.
            count = max(too_few + 1, (most + 1) // 2)
        elif len(attempts) <= _PREDICTIONS:
            count = _predict(ranking, excesses, too_few, enough)
            if count == enough:
                break
        else:
            count = (too_few + enough) // 2 if enough in attempts else min(2 * too_few + 1, most)
        attempts[count] = attempt(tuple(ranking.worst(count)))
        excess = attempts[count].measurement.excess(limits)
        too_few, enough = (too_few, count) if excess <= 1 else (count, enough)
        stalled = 0 if enough in attempts or excess < _PROGRESS * min(excesses.values()) else stalled + 1
        excesses[count] = excess
    if enough in attempts:
        return Repair(attempts[enough])
    met = [count for count, each in attempts.items() if not each.measurement.misses(limits)]
    # If the limits were met from the start, the search was only for a margin, and the widest margin is best.
    best = attempts[min(met) if met and 0 not in met else min(met or excesses, key=excesses.__getitem__)]
    return Repair(best, too_few if stalled == _ATTEMPTS_WITHOUT_PROGRESS else None)


def _predict(ranking: Ranking, excesses: dict[int, float], too_few: int, enough: int) -> int:
    """Predict the fewest layers that are enough, assuming that the excess falls in step with the ranking's losses."""
    anchor = min(excesses.keys() & {too_few, enough}, key=lambda count: abs(excesses[count] - 1))
    most = enough if enough in excesses else enough - 1
    for count in range(too_few + 1, most):
        remaining, at_anchor = ranking.loss_without(count), ranking.loss_without(anchor)
        predicted = excesses[anchor] * remaining / at_anchor if at_anchor else 0
        if predicted <= 1:
            return count
    return most

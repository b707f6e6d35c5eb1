"""Searches for the fewest layers that must stay in float for the accuracy limits to hold."""

from collections.abc import Callable
from dataclasses import dataclass

from trtcache.options import AccuracyOptions
from trtcache_calibration.accuracy.comparison import Comparison
from trtcache_calibration.accuracy.evaluation import excess, misses
from trtcache_calibration.lowering.sensitivity import Ranking
from trtcache_calibration.lowering.variants import Variant

_GUESSES = 4  # after so many, the predictions are plainly poor, and the search doubles or halves its steps


@dataclass(frozen=True)
class Attempt:
    variant: Variant
    comparison: Comparison


def repair(
    first: Attempt, attempt: Callable[[list[str]], Attempt], ranking: Ranking, layers: int, limits: AccuracyOptions
) -> Attempt:
    """The attempt with the fewest of the worst layers in float that meets the limits, with a margin if one can be had.

    If none does, the closest. At least one of the `layers` always stays lowered. Every attempt runs all the data, so
    the ranking's losses predict where to try next.
    """
    attempts = {0: first}
    excesses = {0: excess(first.comparison, limits)}
    too_few, enough = 0, layers
    while enough - too_few > 1:
        if len(attempts) <= _GUESSES:
            count = _predict(ranking, excesses, too_few, enough)
            if count == enough:
                break
        else:
            count = min(2 * too_few + 1, (too_few + enough) // 2)
        attempts[count] = attempt(ranking.worst(count))
        excesses[count] = excess(attempts[count].comparison, limits)
        too_few, enough = (too_few, count) if excesses[count] <= 1 else (count, enough)
    if enough in attempts:
        return attempts[enough]
    met = [count for count, each in attempts.items() if not misses(each.comparison, limits)]
    return attempts[min(met) if met else min(excesses, key=excesses.__getitem__)]


def _predict(ranking: Ranking, excesses: dict[int, float], too_few: int, enough: int) -> int:
    """The fewest layers that should do, if the excess falls as the ranking's losses do. `enough` only if tried."""
    anchor = min(excesses.keys() & {too_few, enough}, key=lambda count: abs(excesses[count] - 1))
    most = enough if enough in excesses else enough - 1
    for count in range(too_few + 1, most):
        remaining, at_anchor = ranking.loss_without(count), ranking.loss_without(anchor)
        predicted = excesses[anchor] * remaining / at_anchor if at_anchor else 0
        if predicted <= 1:
            return count
    return most

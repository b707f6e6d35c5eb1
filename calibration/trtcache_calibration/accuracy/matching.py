"""Pairs the rows of outputs that come from TopK or non-maximum suppression, because their order is no error.

Two detections with nearly equal scores change places at the slightest rounding. Near the end of the list, one may also
drop out and make room for another.
"""

from collections import defaultdict
from collections.abc import Mapping
from itertools import zip_longest
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtcache_calibration.accuracy.axes import Doubles

Pair = tuple[NDArray[Any], NDArray[Any]]  # The original's output, and the output to compare with it.

_MOST_ROWS = 3000  # Matching compares all rows with all rows.
_MOST_COLUMNS = 256
_NARROW = 16  # In an output with at most this many columns, each column may have its own unit.
_LABEL_WEIGHT = 0.01  # Beside real numbers, integers only break ties, so that a wrong label still counts as an error.
# A row matches only if its squared distance is below this share of the distance between neighbouring rows of the
# original. Otherwise even random rows would find close partners.
_NEAR = 0.5
_REPLACEABLE = 0.1  # This share of the rows may be replaced by others, if all lie in the second half of the list.


def row_axis(want: NDArray[Any], got: NDArray[Any], most_rows: float) -> int | None:
    """Return the axis along which one sample's rows lie. More rows than were selected are no list of selections."""
    if want.ndim != got.ndim:
        return None
    lengths = np.maximum(want.shape, got.shape)
    differing = np.flatnonzero(np.not_equal(want.shape, got.shape))
    if len(differing) == 1:  # Only the number of rows can depend on the data.
        axis = int(differing[0])
    elif len(differing) > 1 or (lengths == 1).all():
        return None
    elif lengths.max() == most_rows:  # Some exports put the rows last, as in boxes of shape [4, 300].
        axis = int(lengths.argmax())
    else:
        axis = int(np.flatnonzero(lengths != 1)[0])
    return axis if lengths[axis] <= min(most_rows, _MOST_ROWS) else None


def match_rows(pairs: Mapping[str, Pair], most_rows: Mapping[str, float]) -> dict[str, Pair]:
    """Reorder one sample's rows. Outputs with equal row counts, such as boxes and labels, are reordered together."""
    groups: dict[tuple[int, int], dict[str, int]] = defaultdict(dict)
    for name, (want, got) in pairs.items():
        if (axis := row_axis(want, got, most_rows[name])) is not None:
            groups[want.shape[axis], got.shape[axis]][name] = axis
    matched = dict(pairs)
    for axes in groups.values():
        lists = [
            (np.moveaxis(pairs[name][0], axis, 0), np.moveaxis(pairs[name][1], axis, 0)) for name, axis in axes.items()
        ]
        if not all(
            want.size and got.size and np.isfinite(want).all() and np.isfinite(got).all() for want, got in lists
        ):
            continue
        wanted, found = _pair_up(lists)
        for (name, axis), (want, got) in zip(axes.items(), lists, strict=True):
            rows = np.concatenate([want, got.astype(want.dtype), np.zeros_like(want[:1])])
            matched[name] = np.moveaxis(rows[wanted], 0, axis), np.moveaxis(rows[found], 0, axis)
    return matched


def _pair_up(lists: list[Pair]) -> tuple[list[int], list[int]]:
    """Return pairs as indices into the original's rows followed by the other rows. -1 stands for a missing row."""
    count, other_count = map(len, lists[0])
    distances = _distances(lists)
    within, across = distances[:, :count], distances[:, count:]
    np.fill_diagonal(within, np.inf)
    neighbours = within.min(axis=1)
    limits = _NEAR * np.maximum(neighbours, np.median(neighbours)) + 1e-9

    partners: dict[int, int] = {}
    free = np.ones(other_count, bool)
    for row in np.argsort(across.min(axis=1), kind="stable").tolist():
        nearest = int(np.where(free, across[row], np.inf).argmin())
        if free[nearest] and across[row, nearest] <= limits[row]:
            partners[row], free[nearest] = nearest, False
    lost, new = [row for row in range(count) if row not in partners], np.flatnonzero(free).tolist()

    leftovers = list(zip(lost, new, strict=False))
    total = sum(across[row, other] for row, other in [*partners.items(), *leftovers])
    pairs = [(row, count + other) for row, other in partners.items()]
    for _ in range(int(_REPLACEABLE * count)):
        if lost and 2 * lost[-1] >= count:
            pairs.append((row := lost.pop(), row))
        if new and 2 * new[-1] >= other_count:
            new.pop()
    if count == other_count and len(pairs) < count and np.trace(across) < total:
        return list(range(count)), list(range(count, 2 * count))  # The rows are noisy, but they have not moved.
    pairs += zip_longest(lost, (count + other for other in new), fillvalue=-1)
    pairs.sort(key=lambda pair: (pair[0] < 0, pair[0]))
    return [row for row, _ in pairs], [other for _, other in pairs]


def _distances(lists: list[Pair]) -> Doubles:
    """Return the squared distance from each row of the original to each row of both sides, over all outputs."""
    count, has_floats = len(lists[0][0]), any(want.dtype.kind == "f" for want, _ in lists)
    distances = np.zeros((count, count + len(lists[0][1])))
    for want, got in lists:
        rows = np.concatenate([want, got]).reshape(distances.shape[1], -1)
        rows = rows[:, :: -(-rows.shape[1] // _MOST_COLUMNS)]
        if want.dtype.kind != "f":
            for column in rows.T[:_NARROW]:
                distances += (column[:count, np.newaxis] != column) * (_LABEL_WEIGHT if has_floats else 1.0)
            continue
        rows = rows.astype(np.float64)
        spread = np.maximum(rows[:count].std(axis=0), 0.05 * np.abs(rows[:count]).max(axis=0))
        unit = spread * min(rows.shape[1], 4) ** 0.5 if rows.shape[1] <= _NARROW else np.linalg.norm(spread)
        rows = (rows - rows[:count].mean(axis=0)) / np.where(unit > 0, unit, 1)
        squares = np.einsum("ij,ij->i", rows, rows)
        distances += np.maximum(squares[:count, np.newaxis] + squares - 2 * rows[:count] @ rows.T, 0)
    return distances

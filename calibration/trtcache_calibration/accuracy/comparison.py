"""Compares a converted model's outputs with the original's, batch by batch, in constant memory.

Each output is looked at in several ways, because any single cosine can be fooled. The worst result counts.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtcache.accuracy import OutputAccuracy
from trtcache_calibration.accuracy.axes import AxisSums, Doubles, concordance, describe
from trtcache_calibration.accuracy.matching import Pair, match_rows, row_axis
from trtcache_calibration.accuracy.outputs import OutputKind
from trtcache_calibration.graph.runtime import Tensors

_FEWEST_TO_CENTRE = 3  # After subtracting their mean, one value is 0 and two have a cosine of 1 or -1.
_FLAT = 1e-6  # Values that vary by less than this share of their size differ only by float32 rounding.
_SHORTEST_TOKEN = 16  # Shorter rows, such as boxes, are not compared one by one.
_VOCABULARY_RATIO = 8  # A row that is this many times as long as the sequence is taken for logits over a vocabulary.
_MASK = -1e8
_LONGEST_AXIS = 1 << 20

# The following measures are too strict for a limit such as 0.99, so each counts only beyond its own threshold.
_RUINED_VARIATION = 0.7  # For the cosine of what differs between inputs.
_RUINED_FOREGROUND = 0.7  # For the agreement of labels other than the most common label.
_FEWEST_FOREGROUND = 16
_WRONG_GAIN = 1.25
_WRONG_OFFSET = 0.25  # In standard deviations.
# An output that varies by less than these shares of its size is taken as constant.
_LEAST_VARIATION, _LEAST_VARIATION_IN_A_MAP = 1e-3, 0.03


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
    def __init__(self, names: Iterable[str], kinds: Mapping[str, OutputKind]) -> None:
        """`kinds` describes the outputs of the original model."""
        self.outputs = {name: OutputComparison() for name in names}
        self._unordered = {name: kind.selected_rows for name, kind in kinds.items() if kind.selected_rows}
        self._quantities = {name for name, kind in kinds.items() if kind.is_quantity}

    def add(self, expected: Tensors, found: Tensors, rows: int, real_rows: int) -> Doubles:
        """Take a batch of `rows` samples, of which the first `real_rows` count. Return the error of each sample."""
        losses = np.zeros(real_rows)
        by_sample: dict[int, dict[str, Pair]] = defaultdict(dict)
        for name, output in self.outputs.items():
            want, got = expected[name], found[name]
            if name in self._quantities and want.dtype.kind in "iu":
                want, got = want.astype(np.float64), got.astype(np.float64)
            has_batch_axis = want.ndim and got.ndim and len(want) == len(got) == rows
            want, got = (want[:real_rows], got[:real_rows]) if has_batch_axis else (want[np.newaxis], got[np.newaxis])
            if name in self._unordered and row_axis(want[0], got[0], self._unordered[name]) is not None:
                for sample, pair in enumerate(zip(want, got, strict=True)):
                    by_sample[sample][name] = pair
            else:
                losses += output.add(*_same_shape(want, got))
        for sample, pairs in by_sample.items():
            for name, (want, got) in match_rows(pairs, self._unordered).items():
                same_shape = _same_shape(want[np.newaxis], got[np.newaxis])
                losses[sample] += self.outputs[name].add(*same_shape, is_ranking=True)[0]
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
        """1 - cosine, summed over the outputs. For small errors, the losses that single layers cause add up."""
        return sum(1 - cosine for output in self.outputs.values() if (cosine := output.cosine) is not None)

    def report(self) -> list[OutputAccuracy]:
        return [
            OutputAccuracy(
                name=name,
                cosine=output.cosine,
                cosine_of=output.cosine_of,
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
        self._token_losses = Mean()  # As `losses`, but each token has its own mean subtracted.
        self._pooled = _Pooled()
        self._size = _Size()
        self._foreground = _Foreground()
        self._axes: dict[int, AxisSums | None] = {}  # By axis from the end. None if the axis changes its length.
        self._shape: tuple[int, ...] = ()  # Of the last sample.
        self._is_vector = self._is_sequence = True
        self._is_ranking = self._has_negatives = False

    @property
    def cosine(self) -> float | None:
        return min((cosine for cosine, _ in self._cosines()), default=None)

    @property
    def cosine_of(self) -> str | None:
        """Say what `cosine` was measured on, unless it is the whole output."""
        return min(self._cosines(), key=lambda it: round(it[0], 5), default=(0, None))[1]

    @property
    def is_vector(self) -> bool:
        return self._is_vector and self.losses.count + self._pooled.count > 0 and self.top1_agreement is not None

    @property
    def top1_agreement(self) -> float | None:
        if not self.misses.count:
            return None
        if not self.losses.count + self._pooled.count:  # integers
            foreground = self._foreground.agreement
            return min(1 - self.misses.value, foreground if foreground < _RUINED_FOREGROUND else 1)
        # In a row that joins boxes and scores, the largest value means nothing.
        has_scores = self._is_vector or (self._is_sequence and not self._is_joined)
        return 1 - self.misses.value if has_scores else None

    def add(self, expected: NDArray[Any], found: NDArray[Any], *, is_ranking: bool = False) -> Doubles:
        """Samples lie along the first axis. `is_ranking` says that each sample is a list from TopK or NMS."""
        rows = len(expected)
        if not expected.size:
            return np.zeros(rows)
        want, got = (array.reshape(rows, -1).astype(np.float64, order="C") for array in (expected, found))
        if expected.dtype.kind != "f":
            self.max_error = max(self.max_error, float(np.abs(got - want).max()))
            self._foreground.add(want, got)
            misses: Doubles = (expected != found).reshape(rows, -1).mean(axis=1)
            self.misses.add(misses)
            return misses

        self._shape = shape = expected.shape[1:]
        self._is_ranking |= is_ranking
        self._is_vector &= 1 < want.shape[1] == max(shape, default=0) and not is_ranking
        self._is_sequence &= len(shape) == 2 and shape[1] > 1 and not is_ranking
        if self._is_vector or self._is_sequence:
            tokens = (rows, 1 if self._is_vector else shape[0], -1)
            self.misses.add((want.reshape(tokens).argmax(axis=2) != got.reshape(tokens).argmax(axis=2)).mean(axis=1))
        self._has_negatives |= bool(want.min() < 0)
        _neutralise_masks(want, got)
        broken = ~np.isfinite(got).all(axis=1)
        got[broken] = want[broken]
        errors = got - want
        self.max_error = math.inf if broken.any() else max(self.max_error, float(errors.max()), -float(errors.min()))
        squared_errors = _dot(errors, errors)
        del errors
        self._add_to_axes(want.reshape(expected.shape), got.reshape(expected.shape))
        if want.shape[1] < _FEWEST_TO_CENTRE:
            self._pooled.add(want[~broken], got[~broken])
            self.losses.add(np.ones(int(broken.sum())))
            return np.where(broken, 1, 1 - _closeness(_dot(want, want), squared_errors))

        size = _dot(want, want)
        self._size.add_offset(want, got)
        losses = np.where(broken, 1, 1 - _centred_cosines(want, got, want.shape[1], size, squared_errors))
        self.losses.add(losses)
        if self._is_sequence and shape[1] >= _SHORTEST_TOKEN:
            # Each token's logits have an offset that softmax ignores, and these offsets can outweigh all else.
            by_token = np.where(broken, 1, 1 - _centred_cosines(want, got, shape[1], size, squared_errors))
            self._token_losses.add(by_token)
            losses = by_token if self._has_vocabulary else np.maximum(losses, by_token)
        if (_dot(want, want) > _FLAT**2 * size).any():
            self._size.add_centred(want, got)
        return losses

    @property
    def spread(self) -> Mean:
        """The losses by sample, from which the uncertainty of `cosine` is estimated."""
        return self._token_losses if self._has_vocabulary else self.losses

    @property
    def _has_vocabulary(self) -> bool:
        has_tokens = self._is_sequence and self._token_losses.count == self.losses.count > 0
        return has_tokens and self._shape[1] >= _VOCABULARY_RATIO * self._shape[0]

    @property
    def _is_joined(self) -> bool:
        """Whether the output has a part of probabilities beside other values, as a detector's output may."""
        return any(sums.probabilities() is not None for sums in self._axes.values() if sums)

    def _add_to_axes(self, want: Doubles, got: Doubles) -> None:
        for axis in range(1 - want.ndim, 0):
            length = want.shape[axis]
            if axis not in self._axes and 1 < length <= _LONGEST_AXIS:
                self._axes[axis] = AxisSums(length)
            if (sums := self._axes.get(axis)) and sums.length == length:
                sums.add(want, got, axis)
            elif sums:
                self._axes[axis] = None

    def _cosines(self) -> Iterator[tuple[float, str | None]]:
        """Yield each measure that applies, with a phrase that says what it was measured on."""
        if not (count := self.losses.count + self._pooled.count):
            return
        whole = (self.losses.count - self.losses.total + self._pooled.count * self._pooled.cosine()) / count
        cosines = [1 - self._token_losses.value] if self._token_losses.count else []
        if not self._has_vocabulary or self._is_joined:
            cosines.append(whole)
        yield (cosine := min(cosines)), None
        may_be_logits = self._has_negatives and (self._is_vector or self._has_vocabulary)  # Softmax ignores an offset.
        if factor := self._size.penalty(cosine, counts_offset=not may_be_logits):
            yield cosine * factor, "the values, whose size or offset has changed"
        for axis, sums in self._axes.items():
            for indices, similarity in (*sums.smaller_parts(), *sums.ruined_probability()) if sums else ():
                yield similarity, describe(indices, axis)
        # In a feature map or a mask, the channels come first or last.
        long_axes = [axis for axis in range(-len(self._shape), 0) if self._shape[axis] > 1]
        channel_axes = (long_axes[0], long_axes[-1]) if len(long_axes) > 2 else ()
        for axis, sums in self._axes.items():
            if sums is None or self._is_ranking:
                continue
            variation = sums.variation_cosine(_LEAST_VARIATION_IN_A_MAP) if axis in channel_axes else None
            if variation is None:
                variation = sums.variation_cosine(_LEAST_VARIATION)
                if variation is None or not variation < _RUINED_VARIATION <= cosine:
                    continue
            yield variation, f"the values without the mean of each index of axis {axis}"


class _Size:
    """Notices when all values have grown, shrunk or moved together, which a centred cosine cannot see."""

    def __init__(self) -> None:
        self._count = 0
        self._offset = self._want_squares = self._got_squares = 0.0

    def add_offset(self, want: Doubles, got: Doubles) -> None:
        self._count += want.size
        self._offset += float(got.sum() - want.sum())

    def add_centred(self, want: Doubles, got: Doubles) -> None:
        self._want_squares += float(_dot(want, want).sum())
        self._got_squares += float(_dot(got, got).sum())

    def penalty(self, cosine: float, *, counts_offset: bool) -> float | None:
        """Return a factor for the cosine, or None if the change is no more than its noise explains."""
        want, got = self._want_squares, self._got_squares
        if not want or not got or cosine <= 0:
            return None
        offset = self._offset**2 / self._count * counts_offset
        has_wrong_gain = max(want / got, got / want) > (_WRONG_GAIN / cosine) ** 2
        has_wrong_offset = offset * cosine**8 > _WRONG_OFFSET**2 * want
        return concordance(math.sqrt(want * got), want, got + offset) if has_wrong_gain or has_wrong_offset else None


class _Foreground:
    """In a mask or a padded list, nearly all labels are background, and they agree even if all others are lost."""

    def __init__(self) -> None:
        self._same = self._total = 0

    @property
    def agreement(self) -> float:
        return self._same / self._total if self._total >= _FEWEST_FOREGROUND else 1.0

    def add(self, want: Doubles, got: Doubles) -> None:
        is_background = want == (background := np.median(want, axis=1, keepdims=True))
        has_background = 2 * is_background.sum(axis=1, keepdims=True) > max(want.shape[1], 2)
        counted = has_background & ~(is_background & (got == background))
        self._total += int(counted.sum())
        self._same += int((counted & (want == got)).sum())


class _Pooled:
    """One cosine over all samples. The original's mean is subtracted from both sides, so an offset is an error."""

    def __init__(self) -> None:
        self.count = 0
        self._origin = 0.0  # sums are taken from here, so that a large mean does not drown the variation
        self._want, self._got = Mean(), Mean()
        self._products = self._errors = 0.0

    def add(self, want: Doubles, got: Doubles) -> None:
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


def _neutralise_masks(want: Doubles, got: Doubles) -> None:
    """Replace the values that the original masks, with infinity or a huge negative number, by the sample's mean."""
    if np.isfinite(want.max()) and want.min() > _MASK:
        return
    masked = ~np.isfinite(want) | ((want <= _MASK) & (got <= -1e4) & (want.max(axis=1, keepdims=True) > -1e4))
    want[masked] = 0
    means = want.sum(axis=1, keepdims=True) / np.maximum((~masked).sum(axis=1, keepdims=True), 1)
    for array in (want, got):
        np.copyto(array, means, where=masked)


def _centred_cosines(want: Doubles, got: Doubles, width: int, size: Doubles, errors: Doubles) -> Doubles:
    """Subtract the mean from every `width` values, in place, and return each sample's cosine."""
    for array in (want, got):
        rows = array.reshape(-1, width)
        rows -= rows.mean(axis=1, keepdims=True)
    want_squares = _dot(want, want)
    norms = np.sqrt(want_squares) * np.sqrt(_dot(got, got))
    cosines = np.clip(_dot(want, got) / np.where(norms > 0, norms, 1), -1, 1)
    return np.where(want_squares <= _FLAT**2 * size, _closeness(size, errors), cosines)


def _closeness(size: Doubles, errors: Doubles) -> Doubles:
    """Constant values have no direction. Return the cosine that noise with the same squared error would give."""
    return np.where(errors == 0, 1.0, np.sqrt(size / np.where(errors == 0, 1, size + errors)))


def _dot(left: Doubles, right: Doubles) -> Doubles:
    products: Doubles = np.einsum("ij,ij->i", left, right)
    return products


def _same_shape(expected: NDArray[Any], found: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Pad both with zeros to one shape. Shapes can differ if they depend on data, as after NonMaxSuppression."""
    if expected.shape == found.shape:
        return expected, found
    if expected.ndim != found.ndim:
        expected, found = expected.reshape(len(expected), -1), found.reshape(len(found), -1)
    shape = np.maximum(expected.shape, found.shape)
    want, got = (np.pad(array, [(0, lack) for lack in shape - array.shape]) for array in (expected, found))
    return want, got

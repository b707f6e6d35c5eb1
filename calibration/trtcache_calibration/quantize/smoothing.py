"""Chooses how a layer's input is quantized, by measuring the error of the layer's output on sampled inputs.

TensorRT gives an activation one scale, so a few channels with large values leave the others very few levels. Smoothing
divides each channel by a factor and multiplies its weights by the same factor, as in SmoothQuant. Shifting subtracts
an offset from each channel, so that its values use both signs, and makes up for the offset in the bias.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from trtcache_calibration.quantize.formats import Floats, Format
from trtcache_calibration.quantize.layers import Layer
from trtcache_calibration.quantize.rounding import Rounder, exact_in_float16
from trtcache_calibration.quantize.samples import LayerInputs, sharing_key

# A channel's factor is activation**a / weight**b. These are the pairs (a, b) that are tried.
_EXPONENTS = ((0.5, 0.5), (0.75, 0.25), (0.9, 0.1))
_WEIGHTS_ONLY_EXPONENTS = ((0.25, 0.25), (0.5, 0.5), (0.25, 0.0))
# Each change must cut the squared error by its factor, to pay for its extra node and to rule out chance. Before a
# convolution, an extra node can keep TensorRT from fusing layers.
_REQUIRED_GAIN, _REQUIRED_GAIN_BEFORE_CONVOLUTION = 1.1, 1.4
_NEGLIGIBLE_ERROR = 1e-4  # As a share of the variance of the layer's output.
# A channel that is nearly silent in the samples may not be so on other inputs, so its range counts as at least this
# share of the median channel's range, and of the largest channel's range.
_FLOOR_OF_MEDIAN, _FLOOR_OF_LARGEST = 0.2, 1e-4

# The error is measured on a part of each matrix product.
_PROBE_VALUES, _PROBE_ROWS, _PROBE_OUTPUTS = 120_000, (48, 192), 32
_EXTREMES = 16  # The rows and columns with the largest values are always included, as a few of them can decide.


@dataclass(frozen=True, eq=False)
class InputScaling:
    """The layer reads quantize((input - shift) / factors, scale). `shift` and `factors` have a value per channel."""

    scale: float | None  # None in a weights-only format.
    factors: Floats | None = None
    shift: Floats | None = None

    def apply(self, layer: Layer, rows: Floats, number_format: Format) -> Floats:
        """Return what the layer receives in place of `rows`, which are [groups, rows, inputs]."""
        if self.shift is not None:
            rows = rows - layer.per_input(self.shift)[:, np.newaxis]
        factors = np.ones(1, np.float32) if self.factors is None else layer.per_input(self.factors)[:, np.newaxis]
        if self.scale is None:
            return rows / factors
        levels = number_format.quantize(rows, factors * np.float32(self.scale))
        levels *= self.scale
        return levels

    def apply_to_weights(self, layer: Layer, matrices: Floats) -> Floats:
        return matrices if self.factors is None else matrices * layer.per_input(self.factors)[:, :, np.newaxis]


@dataclass(frozen=True)
class _Recipe:
    """How to compute a scaling from the ranges of the channels."""

    exponents: tuple[float, float] | None  # None for no smoothing.
    shifts: bool = False
    range_factor: float = 1.0


def choose_scaling(layers: Sequence[Layer], inputs: LayerInputs, rounder: Rounder) -> InputScaling:
    """Choose one scaling for `layers`, which read the same tensor. The table's scale stays unless another is better."""
    search = _Search(layers, inputs, rounder)
    best, least = None, search.error(None)
    node_cost = _REQUIRED_GAIN_BEFORE_CONVOLUTION if layers[0].is_convolution else _REQUIRED_GAIN
    for recipe, error in search.candidates() if least > _NEGLIGIBLE_ERROR else ():
        nodes = (recipe.exponents is not None) + recipe.shifts
        if (cost := error * max(node_cost**nodes, _REQUIRED_GAIN)) < least:
            best, least = recipe, cost
    return search.balanced(search.scaling(best, inputs.ranges(layers[0])))


class _Search:
    """Cross-validates recipes: the ranges come from one half of the data, and the error from the other half.

    On the samples that the ranges came from, nothing would ever be clipped, and tight ranges would look too good.
    """

    def __init__(self, layers: Sequence[Layer], inputs: LayerInputs, rounder: Rounder) -> None:
        self._format = rounder.number_format
        self._table_scale = layers[0].table_scale
        self._ranges = [inputs.ranges(layers[0], half) for half in (0, 1)]
        channels = self._ranges[0].shape[1]
        self._probes: list[list[_Probe]] = [[], []]  # By the half whose ranges they test.
        weight_maxima = np.zeros(channels, np.float32)
        for key in dict.fromkeys(map(sharing_key, layers)):
            sharing, columns = [layer for layer in layers if sharing_key(layer) == key], []
            for matrices in map(Layer.matrices, sharing):
                maxima = np.maximum(matrices.max(axis=2), -matrices.min(axis=2)).reshape(channels, -1).max(axis=1)
                np.maximum(weight_maxima, maxima, out=weight_maxima)
                peaks = np.maximum(matrices.max(axis=(0, 1)), -matrices.min(axis=(0, 1)))
                chosen, shares = _representatives(peaks, _PROBE_OUTPUTS)
                columns.append(matrices[:, :, chosen] * np.sqrt(shares))
            halves = [inputs.rows(sharing[0], 1 - half) for half in (0, 1)]
            for probes, rows in zip(self._probes, halves, strict=True):
                probes.append(_Probe(sharing[0], rows, columns, rounder))
        self._weight_maxima = _floored(weight_maxima)
        self._mean = np.mean([rows.mean(axis=1) for rows in halves], axis=0).reshape(channels, -1).mean(axis=1)
        powers = [np.einsum("gri,gri->gi", rows, rows) / rows.shape[1] for rows in halves]
        self._root_mean_square = np.sqrt(np.mean(powers, axis=0).reshape(channels, -1).mean(axis=1))
        # A convolution pads with zeros after the shift, and those zeros would no longer stand for an input of zero.
        self._may_shift = not any(layer.pads for layer in layers)

    def error(self, recipe: _Recipe | None) -> float:
        scalings = [self.scaling(recipe, ranges) for ranges in self._ranges]
        pairs = zip(scalings, self._probes, strict=True)
        return float(np.mean([probe.error(scaling) for scaling, probes in pairs for probe in probes]))

    def candidates(self) -> Iterator[tuple[_Recipe, float]]:
        if self._format.is_weights_only:
            yield from ((recipe, self.error(recipe)) for recipe in map(_Recipe, _WEIGHTS_ONLY_EXPONENTS))
            return
        recipes = [_Recipe(it, shifts) for shifts in (False, True)[: 1 + self._may_shift] for it in _EXPONENTS]
        for recipe in [_Recipe(None), *recipes]:
            least, best = math.inf, recipe
            for candidate in (replace(recipe, range_factor=it) for it in self._format.range_factors):
                if not (error := self.error(candidate)) < least:
                    break
                least, best = error, candidate
            yield best, least

    def scaling(self, recipe: _Recipe | None, ranges: Floats) -> InputScaling:
        """None stands for the table's scale."""
        if recipe is None:
            return InputScaling(self._table_scale)
        lowest, highest = ranges
        reach = _floored((highest - lowest) / 2 if recipe.shifts else np.maximum(highest, -lowest))
        if recipe.exponents is None:
            return InputScaling(float(reach.max()) * recipe.range_factor / self._format.largest)
        a, b = recipe.exponents
        if self._format.is_weights_only:
            return InputScaling(None, _floored(self._root_mean_square) ** a / self._weight_maxima**b)
        factors = reach**a / self._weight_maxima**b
        scale = float((reach / factors).max()) * recipe.range_factor / self._format.largest
        return InputScaling(scale, factors, self._shift(ranges, factors * np.float32(scale)) if recipe.shifts else None)

    def balanced(self, scaling: InputScaling) -> InputScaling:
        """Multiply all factors by one number, so that neither input nor weights get scales too small for FP16."""
        if scaling.factors is None:
            return scaling
        if scaling.scale is None:
            return replace(scaling, factors=scaling.factors / np.median(scaling.factors))
        weight_scale = float((self._weight_maxima * scaling.factors).max()) / self._format.largest
        scale = float(exact_in_float16(np.sqrt(np.array(scaling.scale * weight_scale))))
        return replace(scaling, scale=scale, factors=scaling.factors * np.float32(scaling.scale / scale))

    def _shift(self, ranges: Floats, steps: Floats) -> Floats:
        """Return an offset near each channel's mean that clips the channel as little as possible."""
        lowest, highest = ranges
        bounds = highest - steps * self._format.largest, lowest + steps * self._format.largest
        shift = np.clip(self._mean, np.minimum(*bounds), np.maximum(*bounds))
        if self._format.is_uniform:
            # Room that is left over goes to the side that reaches farther from the mean.
            share = (self._mean - lowest) / np.maximum(highest - lowest, 1e-30)
            shift = np.where(bounds[0] < bounds[1], bounds[1] - share * (bounds[1] - bounds[0]), shift)
        # A whole number of steps keeps zero exact, which is by far the most common value after a ReLU.
        return np.asarray(np.rint(shift / steps) * steps)


class _Probe:
    """Some rows and columns of the matrix products that read the same rows."""

    def __init__(self, layer: Layer, rows: Floats, columns: list[Floats], rounder: Rounder) -> None:
        self._layer, self._rounder = layer, rounder
        groups, _, inputs = rows.shape
        peaks = np.maximum(rows.max(axis=(0, 2)), -rows.min(axis=(0, 2)))
        chosen, self._row_shares = _representatives(
            peaks, int(np.clip(_PROBE_VALUES // (groups * inputs), *_PROBE_ROWS))
        )
        self._rows = np.ascontiguousarray(rows[:, chosen])
        self._weights = np.concatenate(columns, axis=2)
        self._expected = self._rows @ self._weights
        self._starts = np.cumsum([0, *(it.shape[2] for it in columns[:-1])])
        self._variances = np.maximum(self._squares(self._centred(self._expected)), 1e-6 * self._squares(self._expected))

    def error(self, scaling: InputScaling) -> float:
        """Return the squared error of each layer's output as a share of its variance, averaged over the layers."""
        rounder, weights = self._rounder, scaling.apply_to_weights(self._layer, self._weights)
        scales = rounder.scales(weights)
        weights = rounder.dequantize(rounder.nearest(weights, scales), scales)
        errors = scaling.apply(self._layer, self._rows, rounder.number_format) @ weights - self._expected
        if scaling.shift is not None or scaling.scale is None:  # The bias of such a layer is always corrected.
            errors = self._centred(errors)
        return float(np.mean(self._squares(errors) / np.maximum(self._variances, np.finfo(np.float32).tiny)))

    def _centred(self, outputs: Floats) -> Floats:
        return outputs - (self._row_shares @ outputs)[:, np.newaxis]

    def _squares(self, outputs: Floats) -> Floats:
        return np.add.reduceat((self._row_shares @ np.square(outputs)).sum(axis=0), self._starts)


def _representatives(peaks: Floats, count: int) -> tuple[NDArray[np.intp], Floats]:
    """Choose the items with the largest peaks and `count` random others, with the share that each stands for."""
    extreme, others = np.split(np.argsort(-peaks, kind="stable"), [_EXTREMES])
    usual = np.random.default_rng(0).permutation(others)[:count]
    shares = [1.0] * len(extreme) + [len(others) / max(len(usual), 1)] * len(usual)
    return np.concatenate([extreme, usual]), np.divide(shares, len(peaks), dtype=np.float32)


def _floored(magnitudes: Floats) -> Floats:
    floor = max(_FLOOR_OF_MEDIAN * float(np.median(magnitudes)), _FLOOR_OF_LARGEST * float(magnitudes.max()))
    return np.maximum(magnitudes, np.float32(floor or 1))

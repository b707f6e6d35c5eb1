"""Rounds a layer's weights: to the nearest value, or so that rounding errors cancel on the sampled inputs (GPTQ)."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtcache_calibration.quantize.formats import Floats, Format

_BLOCK_CLIPS = (1.0, 0.94, 0.88, 0.82)  # With so few levels, clipping a block's largest weight often pays.
_VALUES_AT_ONCE = 1 << 22  # Larger matrices are rounded a few columns at a time, to bound the memory.
_INPUTS_AT_ONCE = 1536  # Errors are compensated within sets of this many inputs, as the cost grows with its cube.
_STRIPE = 64  # The errors of this many inputs are passed on in one matrix product.
_INPUTS_PER_ROW = 4  # Correlations are halved when there are this many times as many inputs as rows.
_DAMPING = 0.01
_FLOAT16_RANGE = (2.0**-24, 2.0**15)


@dataclass(frozen=True)
class Rounder:
    """All matrices are [groups, inputs, outputs]."""

    number_format: Format
    block_size: int

    def scales(self, weights: Floats, importance: Floats | None = None) -> Floats:
        """Return a scale for each output, or for each block of inputs of each output, as [groups, blocks, outputs].

        `importance` is the variance of each input. It weights the errors when a block's scale is chosen.
        """
        number_format = self.number_format
        if not number_format.is_weights_only:
            return exact_in_float16(np.abs(weights).max(axis=1, keepdims=True) / np.float32(number_format.largest))
        blocks = self._blocks(weights)
        full = np.maximum(blocks.max(axis=2) / number_format.largest, blocks.min(axis=2) / number_format.lowest)
        if importance is None:
            return exact_in_float16(full)
        candidates = np.stack([exact_in_float16(full * clip) for clip in _BLOCK_CLIPS])
        errors = []
        for scales in candidates[:, :, :, np.newaxis]:
            difference = number_format.quantize(blocks, scales) * scales - blocks
            errors.append((importance.reshape(*blocks.shape[:2], 1, -1) @ np.square(difference))[:, :, 0])
        return np.take_along_axis(candidates, np.argmin(errors, axis=0)[np.newaxis], axis=0)[0]  # type: ignore[no-any-return]

    def nearest(self, weights: Floats, scales: Floats) -> Floats:
        return self.number_format.quantize(self._blocks(weights), scales[:, :, np.newaxis]).reshape(weights.shape)

    def dequantize(self, levels: Floats, scales: Floats) -> Floats:
        return (self._blocks(levels) * scales[:, :, np.newaxis]).reshape(levels.shape)

    def compensated(self, weights: Floats, scales: Floats, feedback: "ErrorFeedback") -> Floats:
        """Round one input after the other, and let the weights of later inputs make up for each error."""
        levels = np.empty(weights.shape, np.float32)
        block_size = weights.shape[1] // scales.shape[1]
        for inputs, shares in feedback.sets:
            original = np.ascontiguousarray(weights[:, inputs])
            errors = np.empty_like(original)
            for start in range(0, len(inputs), _STRIPE):
                stop = min(start + _STRIPE, len(inputs))
                targets = original[:, start:stop] + shares[:, start:stop, :start] @ errors[:, :start]
                for step, index in enumerate(inputs[start:stop].tolist(), start):
                    target = (
                        targets[:, step - start] + (shares[:, step, None, start:step] @ errors[:, start:step])[:, 0]
                    )
                    scale = scales[:, index // block_size]
                    levels[:, index] = level = self.number_format.quantize(target, scale)
                    errors[:, step] = original[:, step] - level * scale
        return levels

    def _blocks(self, matrices: Floats) -> Floats:
        size = self.block_size if self.number_format.is_weights_only else matrices.shape[1]
        return matrices.reshape(len(matrices), -1, size, matrices.shape[2])


class ErrorFeedback:
    """How much of each input's rounding error the later inputs take over, given how the inputs are correlated.

    The shares are the triangular factor of the inputs' covariance. That gives GPTQ's result without a matrix inverse.
    """

    def __init__(self, rows: Floats) -> None:
        """`rows` is [groups, rows, inputs]. The mean is left out, because bias correction takes care of it."""
        centred = rows - rows.mean(axis=1, keepdims=True)
        self.variances: Floats = np.einsum("gri,gri->gi", centred, centred) / rows.shape[1]
        # The inputs that vary most are rounded first, while many others can still make up for them.
        order = np.argsort(-self.variances.sum(axis=0), kind="stable")
        parts = np.array_split(order, -(-len(order) // _INPUTS_AT_ONCE))
        self.sets = [(inputs, _shares(np.take(centred, inputs[::-1], axis=2))) for inputs in parts]


def column_slices(matrices: Floats) -> list[slice]:
    width = max(_VALUES_AT_ONCE // (matrices.shape[0] * matrices.shape[1]), 256)
    return [slice(start, start + width) for start in range(0, matrices.shape[2], width)]


def exact_in_float16(scales: NDArray[Any]) -> Floats:
    """Round scales up to FP16 values, so that weights mean the same when the rest of the model is cast to FP16."""
    scales = np.where(scales > 0, np.maximum(scales, np.finfo(np.float32).tiny), 1).astype(np.float32)
    narrow = np.clip(scales, *_FLOAT16_RANGE).astype(np.float16)
    narrow = np.where(narrow < scales, np.nextafter(narrow, np.float16(np.inf)), narrow)
    return np.where((scales >= _FLOAT16_RANGE[0]) & (scales <= _FLOAT16_RANGE[1]), narrow, scales).astype(np.float32)


def _shares(reversed_rows: Floats) -> Floats:
    _, row_count, input_count = reversed_rows.shape
    covariance = (reversed_rows.transpose(0, 2, 1) @ reversed_rows).astype(np.float64)
    diagonal = np.einsum("gii->gi", covariance)  # a writable view
    # With few rows for so many inputs, much of the correlation is chance, and trusting it would overfit.
    diagonal *= 1 + input_count / (_INPUTS_PER_ROW * row_count)
    diagonal += _DAMPING * np.median(diagonal, axis=1, keepdims=True) + 1e-6 * diagonal + np.finfo(np.float32).tiny
    factor = np.linalg.cholesky(covariance)
    factor /= np.einsum("gii->gi", factor).copy()[:, np.newaxis]
    return np.ascontiguousarray(factor[:, ::-1, ::-1].transpose(0, 2, 1), np.float32)

"""The statistics of each activation. Every method computes its scales from them, without running the model again."""

import io
import json
import math
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from trtcache.errors import InvalidCalibrationError, InvalidOptionsError, listed
from trtcache_calibration.calibrate.scales import BINS, INT8_MAX, METHODS, entropy_bins, mse_bins, percentile_bins

_CHUNK = 1 << 16  # values binned at a time, so that the temporaries stay in the CPU's cache
_FLOAT32_WIDTHS = (2.0**-100, 2.0**100)  # Narrower or wider bins are computed in float64.


@dataclass(eq=False)
class Magnitudes:
    """The largest |x| of one tensor, and a histogram of |x| over [0, limit]."""

    largest: float  # NaN if any value was NaN.
    limit: float
    counts: NDArray[np.int64] | None

    @classmethod
    def empty(cls, *, histogram: bool = True) -> Self:
        return cls(0.0, 0.0, np.zeros(BINS, np.int64) if histogram else None)

    def observe(self, values: NDArray[Any]) -> None:
        if not values.size:
            return
        largest = max(abs(float(values.max())), abs(float(values.min())))
        if math.isnan(largest) or largest > self.largest:
            self.largest = largest
        if self.counts is None or not math.isfinite(self.largest):
            return
        self.limit = self.limit or self.largest
        while self.limit < self.largest:
            self.limit *= 2
            self.counts = np.pad(self.counts.reshape(-1, 2).sum(axis=1), (0, BINS // 2))
        self.counts += _histogram(values.reshape(-1), self.limit / BINS)

    def amax(self, method: str, percentile: float) -> float:
        """Return the magnitude that is quantized to 127."""
        if method == "minmax" or not 0 < self.largest < math.inf:
            return self.largest
        if self.counts is None:
            raise ValueError(f"the {method} method needs statistics that were collected with histograms")
        width = self.limit / BINS
        if method == "entropy":
            return (entropy_bins(self.counts) + 0.5) * width
        bins = mse_bins(self.counts) if method == "mse" else percentile_bins(self.counts, percentile)
        return min(bins * width, self.largest)

    def scale(self, method: str, percentile: float = 100) -> float:
        with np.errstate(over="ignore"):  # a float64 tensor may lie beyond float32
            return float(np.float32(self.amax(method, percentile) / INT8_MAX))


@dataclass(frozen=True)
class Statistics:
    samples: int
    tensors: Mapping[str, Magnitudes]

    def ranges(self) -> dict[str, float]:
        """The largest |x| of each tensor. It counts as infinite if the tensor held a NaN."""
        return {name: math.inf if math.isnan(seen.largest) else seen.largest for name, seen in self.tensors.items()}

    def scales(self, method: str, percentile: float = 99.99) -> dict[str, float]:
        """The scale (amax / 127) of each tensor. Only the percentile method reads `percentile`."""
        if method not in METHODS:
            raise InvalidOptionsError(f"There is no calibration method {method!r}. Use one of {listed(METHODS)}.")
        return {name: seen.scale(method, percentile) for name, seen in self.tensors.items()}

    def to_bytes(self) -> bytes:
        """Serialize the statistics as an .npz file that needs no pickle."""
        header = json.dumps({"samples": self.samples, "names": list(self.tensors)})
        file = io.BytesIO()
        np.savez_compressed(
            file,
            header=np.frombuffer(header.encode(), np.uint8),
            bounds=np.array([(seen.largest, seen.limit) for seen in self.tensors.values()], np.float64),
            counts=np.array([seen.counts for seen in self.tensors.values() if seen.counts is not None], np.int64),
        )
        return file.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        try:
            with np.load(io.BytesIO(data), allow_pickle=False) as file:
                header, bounds, counts = json.loads(file["header"].tobytes()), file["bounds"].tolist(), file["counts"]
            rows = zip(header["names"], bounds, list(counts) or [None] * len(bounds), strict=True)
            tensors = {name: Magnitudes(largest, limit, histogram) for name, (largest, limit), histogram in rows}
            return cls(header["samples"], tensors)
        except (EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile, zlib.error) as error:
            raise InvalidCalibrationError("The stored calibration statistics are damaged. Calibrate again.") from error


def _histogram(values: NDArray[Any], width: float) -> NDArray[np.int64]:
    counts = np.zeros(BINS + 1, np.int64)
    if width == 0:
        counts[0] = values.size
        return counts[:BINS]
    fits_float32 = values.dtype != np.float64 and _FLOAT32_WIDTHS[0] < width < _FLOAT32_WIDTHS[1]
    dtype = np.float32 if fits_float32 else np.float64
    for start in range(0, values.size, _CHUNK):
        positions = np.abs(values[start : start + _CHUNK], dtype=dtype)
        positions /= width
        counts += np.bincount(positions.astype(np.int32), minlength=BINS + 1)
    counts[BINS - 1] += counts[BINS]  # Values equal to the limit belong in the last bin.
    return counts[:BINS]

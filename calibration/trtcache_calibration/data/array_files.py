"""Reads a .npy stream a few items at a time, without loading it whole and without pickle."""

import io
import math
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from trtcache.errors import InvalidCalibrationError
from trtcache_calibration.data.archives import DataFile
from trtcache_calibration.data.batching import MAX_BATCH_BYTES

_SAVE_AGAIN = "Save it again with numpy.save or numpy.savez."
_MAX_HEADER_BYTES = 1 << 14
_MAX_HEADER_TEXT = 1024  # Without padding. This is enough for 64 axes.
_READ_BYTES = 1 << 20
_FORTRAN_WINDOW_BYTES = 64 << 20
_FORTRAN_PASSES = 16  # If more passes would be needed, the window grows, up to the size of a batch.
_MAX_FORTRAN_LENGTH = 1 << 23  # one value of every item is read at once


@dataclass(frozen=True)
class StoredArray:
    file: DataFile
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    fortran_order: bool
    header_bytes: int

    def slices(self, step: int) -> Generator[NDArray[Any]]:
        """Yield the array, `step` items of its first axis at a time. The last slice may be shorter."""
        return self._fortran_slices(step) if self.fortran_order else self._c_slices(step)

    def _c_slices(self, step: int) -> Generator[NDArray[Any]]:
        with self._open_data() as stream:
            for start in range(0, self.shape[0], step):
                yield self._read(stream, (min(step, self.shape[0] - start), *self.shape[1:]))

    def _fortran_slices(self, step: int) -> Generator[NDArray[Any]]:
        # Every item is scattered over the whole file, so each pass over it gathers as many as fit in a window.
        step_bytes = step * math.prod(self.shape[1:]) * self.dtype.itemsize
        window_bytes = max(_FORTRAN_WINDOW_BYTES, min(self.file.size // _FORTRAN_PASSES, MAX_BATCH_BYTES))
        window = step * max(1, window_bytes // max(1, step_bytes))
        for first in range(0, self.shape[0], window):
            items = self._gather(first, min(first + window, self.shape[0]))
            for start in range(0, len(items), step):
                yield items[start : start + step].copy()
            del items

    def _gather(self, first: int, stop: int) -> NDArray[Any]:
        length, item_size = self.shape[0], math.prod(self.shape[1:])
        rows_per_read = max(1, _READ_BYTES // (length * self.dtype.itemsize))
        transposed = np.empty((item_size, stop - first), self.dtype)
        with self._open_data() as stream:
            for row in range(0, item_size, rows_per_read):
                rows = self._read(stream, (min(rows_per_read, item_size - row), length))
                transposed[row : row + len(rows)] = rows[:, first:stop]
        return transposed.reshape(*self.shape[:0:-1], stop - first).T

    @contextmanager
    def _open_data(self) -> Iterator[IO[bytes]]:
        with self.file.open() as stream:
            stream.read(self.header_bytes)  # seeking would switch off a zip member's checksum
            yield stream

    def _read(self, stream: IO[bytes], shape: tuple[int, ...]) -> NDArray[Any]:
        size = math.prod(shape) * self.dtype.itemsize
        data = stream.read(size)
        if len(data) < size:
            raise EOFError("it ends before its last sample")
        return np.frombuffer(data, self.dtype).reshape(shape)


@lru_cache(maxsize=64)  # the files of a data set mostly have one header
def _parse_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    if len(header.rstrip()) > _MAX_HEADER_TEXT:  # it is parsed as Python, which is slow
        raise ValueError("its header is longer than that of any array of plain numbers")
    head = io.BytesIO(header)
    try:
        major, _ = np.lib.format.read_magic(head)
        read = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
        shape, fortran_order, dtype = read(head)
    except (ValueError, SyntaxError, TokenError, TypeError, LookupError) as error:
        raise ValueError("its header is not a .npy header") from error
    if any(size < 0 for size in shape):
        raise ValueError(f"its header gives the shape {list(shape)}")
    return shape, fortran_order, dtype


def read_header(file: DataFile) -> StoredArray:
    with file.open() as stream:
        head = stream.read(_MAX_HEADER_BYTES)  # numpy would read any length that the header claims
        text_start = 10 if head[6:7] == b"\1" else 12  # after the magic, the version and the length
        header_bytes = text_start + int.from_bytes(head[8:text_start], "little")
        if not head.startswith(b"\x93NUMPY") or header_bytes > len(head):
            raise ValueError("its header is not a .npy header")
        shape, fortran_order, dtype = _parse_header(head[:header_bytes])

    if dtype.hasobject:
        raise InvalidCalibrationError(
            f"{file.subject} holds pickled Python objects, which are never loaded. Save plain numeric arrays: "
            "numpy.stack a list of equal shapes, and pass a dict as numpy.savez(file, **arrays)."
        )
    expected, found = math.prod(shape) * dtype.itemsize, file.size - header_bytes
    if found != expected:
        problem = "is truncated" if found < expected else "goes on after its array"
        raise InvalidCalibrationError(
            f"{file.subject} {problem}: {dtype.name} {list(shape)} takes {expected} bytes, but there are {found}. "
            f"{_SAVE_AGAIN}"
        )
    if fortran_order and shape and shape[0] > _MAX_FORTRAN_LENGTH:
        raise InvalidCalibrationError(
            f"{file.subject} has {shape[0]} rows in Fortran order; the limit is {_MAX_FORTRAN_LENGTH}. "
            "Save numpy.ascontiguousarray of it."
        )
    return StoredArray(file, shape, dtype, fortran_order and expected > 0, header_bytes)  # An empty array has no order.

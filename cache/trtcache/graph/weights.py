"""Reads a tensor's data, whether it is stored as raw bytes, in typed fields or in an external file."""

import math
import mmap
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import cast

import numpy as np
from blake3 import blake3
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from trtcache.errors import ExternalDataMissingError, InvalidModelError
from trtcache.graph.limits import RANK, Limit
from trtcache.graph.locations import normalise_location
from trtcache.graph.skeleton import MODEL_FILE, TYPED_FIELDS, VARINTS
from trtcache.graph.wire import DELIMITED, encode_varint, read_varint

_SUB_BYTE_BITS = {"INT2": 2, "UINT2": 2, "INT4": 4, "UINT4": 4, "FLOAT4E2M1": 4, "FLOAT6E2M3": 6, "FLOAT6E3M2": 6}
BITS = {
    number: _SUB_BYTE_BITS.get(name, helper.tensor_dtype_to_np_dtype(number).itemsize * 8)
    for name, number in TensorProto.DataType.items()
    if number not in (TensorProto.UNDEFINED, TensorProto.STRING)
}
_THREADED_BYTES = 1 << 20  # Below this size, multithreaded hashing is slower than one thread.
_SLICE_BYTES = 3 << 16  # A slice of this size holds whole elements of every type, including the 6-bit types.
# Weights may overlap in their files. Without a limit, a small upload could make trtcache read petabytes.
_MAX_OVERLAP = 4
_OVERLAP_ALLOWANCE = 256 << 20


def map_file(path: Path) -> memoryview:
    """Memory-maps a file for reading. The mapping is released when the last view of it is dropped."""
    with path.open("rb") as file:
        if os.fstat(file.fileno()).st_size == 0:
            return memoryview(b"")
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def byte_size(tensor: TensorProto) -> int:
    if len(tensor.dims) > RANK.maximum:
        raise _damaged(tensor, f"it has {len(tensor.dims)} axes")
    if tensor.data_type not in BITS or any(dim < 0 for dim in tensor.dims):
        raise _damaged(tensor, f"it has type {tensor.data_type} and shape {list(tensor.dims)}")
    return (math.prod(tensor.dims) * BITS[tensor.data_type] + 7) // 8


def holds_varints(tensor: TensorProto) -> bool:
    """Returns whether the tensor refers to packed varints in the model file, which ONNX libraries cannot read there."""
    return tensor.data_location == TensorProto.EXTERNAL and any(entry.key == VARINTS for entry in tensor.external_data)


def external_span(tensor: TensorProto) -> tuple[str, int, int]:
    """Returns the validated location, offset and length of a tensor's external data."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    size = byte_size(tensor)
    try:
        # Some exporters write a length of 0 for "as much as the shape needs".
        offset, length = int(entries.get("offset") or 0), int(entries.get("length") or 0) or size
    except ValueError:
        raise _damaged(tensor, "its offset or length is not a number") from None
    location = entries.get("location", "")
    if not 0 <= offset < 2**63:
        raise _damaged(tensor, "its offset is out of range")
    if VARINTS in entries:
        if location != MODEL_FILE or not 0 <= length < 2**63 or BITS[tensor.data_type] not in (2, 4, 8, 16, 32, 64):
            raise _damaged(tensor, "its place in the file is not valid")
    elif length != size:
        raise _wrong_size(tensor, length)
    return (location if location == MODEL_FILE else normalise_location(location)), offset, length


class Weights:
    """Reads and hashes the weights of one model, from the model file or its external-data files."""

    def __init__(self, model_bytes: memoryview, files: Mapping[str, Path]) -> None:
        self._model_bytes = model_bytes
        self._files = files
        # Only one file is mapped at a time: a mapping holds a file descriptor, and some models have a file per weight.
        self._mapped = (MODEL_FILE, model_bytes)
        self._digests: dict[tuple[str, int, int], bytes] = {}
        self._reads = Counter[str]()  # bytes read so far, by purpose

    def digest_of(self, tensor: TensorProto) -> bytes:
        """Returns the BLAKE3 hash of a tensor's raw bytes. Tied weights that share a file range are read only once."""
        if tensor.data_location != TensorProto.EXTERNAL or holds_varints(tensor):
            return _digest(self._pieces(tensor, "hash"))
        span = external_span(tensor)
        if span not in self._digests:
            self._digests[span] = _digest([self._external_bytes(tensor, span, "hash")])
        return self._digests[span]

    def bytes_of(self, tensor: TensorProto) -> bytes:
        """Returns a tensor's data in the layout of ONNX's `raw_data`, however it is stored."""
        return b"".join(self._pieces(tensor, "copy"))

    def array_of(self, tensor: TensorProto) -> NDArray[np.generic]:
        return _array(tensor, tensor.dims, self.bytes_of(tensor))

    def first_not_zero(self, tensor: TensorProto) -> np.generic | None:
        """Returns a tensor's first non-zero element, or None. It reads in slices to limit memory use."""
        return next((cast(np.generic, it[it != 0][0]) for it in self._slices(tensor) if it.any()), None)

    def has_negative(self, tensor: TensorProto) -> bool:
        return any((values < 0).any() for values in self._slices(tensor))

    def _slices(self, tensor: TensorProto) -> Iterator[np.ndarray]:
        byte_size(tensor)
        left, bits = math.prod(tensor.dims), BITS[tensor.data_type]
        if not left:
            self.array_of(tensor)  # This raises if the empty tensor's shape is invalid.
        for piece in self._pieces(tensor, "search"):
            for start in range(0, len(piece), _SLICE_BYTES):
                data = bytes(piece[start : start + _SLICE_BYTES])
                values = _array(tensor, [min(left, len(data) * 8 // bits)], data)
                left -= values.size
                yield values

    def _pieces(self, tensor: TensorProto, purpose: str) -> Iterable[bytes | memoryview]:
        """Returns a tensor's raw bytes as one or more chunks. Reads are counted by `purpose` for the overlap limit."""
        if tensor.data_location == TensorProto.EXTERNAL:
            stored = self._external_bytes(tensor, external_span(tensor), purpose)
            return _from_varints(tensor, stored) if holds_varints(tensor) else [stored]
        size = byte_size(tensor)
        if tensor.HasField("raw_data"):
            data = tensor.raw_data
            if any(getattr(tensor, field) for field in TYPED_FIELDS):
                raise _damaged(tensor, "it holds its values twice")
        else:
            data = _from_typed_fields(tensor, size)
        if len(data) != size:
            raise _wrong_size(tensor, len(data))
        return [data]

    def _external_bytes(self, tensor: TensorProto, span: tuple[str, int, int], purpose: str) -> memoryview:
        location, offset, length = span
        if location != MODEL_FILE and self._mapped[0] != location:
            self._mapped = (location, map_file(self._files[location]))
        data = self._model_bytes if location == MODEL_FILE else self._mapped[1]
        if offset + length > len(data):
            raise ExternalDataMissingError(
                f"The external data {location!r} has {len(data)} bytes, but weight {tensor.name!r} ends at byte "
                f"{offset + length}. The file is cut short or belongs to another model; copy it again.",
                missing=[location],
            )
        self._reads[purpose] += length
        self._overlap.check(self._reads[purpose])
        return data[offset : offset + length]

    @cached_property
    def _overlap(self) -> Limit:
        """The limit on bytes read, which is a small multiple of the files' real size."""
        stored = len(self._model_bytes) + sum(path.stat().st_size for path in set(self._files.values()))
        return Limit(
            _OVERLAP_ALLOWANCE + _MAX_OVERLAP * stored,
            f"bytes of weights that overlap in files of {stored:,} bytes",
            "Give each weight its own place, or let the nodes share one initializer.",
        )


def _digest(pieces: Iterable[bytes | memoryview]) -> bytes:
    hasher = None
    for piece in pieces:
        hasher = hasher or blake3(max_threads=blake3.AUTO if len(piece) >= _THREADED_BYTES else 1)
        hasher.update(piece)
    return (hasher or blake3()).digest()


def _array(tensor: TensorProto, dims: Sequence[int], data: bytes) -> NDArray[np.generic]:
    try:
        return numpy_helper.to_array(TensorProto(data_type=tensor.data_type, dims=dims, raw_data=data))
    except (ValueError, OverflowError) as error:  # An empty tensor's other axes can be too large for NumPy.
        raise _damaged(tensor, f"it has the shape {list(tensor.dims)}") from error


def _from_varints(tensor: TensorProto, packed: memoryview) -> Iterator[bytes]:
    """Yields the raw bytes of a tensor that is stored as packed varints.

    It decodes in slices, because decoding everything at once would take many times the tensor's size in memory.
    """
    size, bits = byte_size(tensor), BITS[tensor.data_type]
    stored_type = f"<u{max(1, bits // 8)}"
    tag = bytes([TensorProto.UINT64_DATA_FIELD_NUMBER << 3 | DELIMITED])
    start = made = 0
    while start < len(packed):
        try:
            # End the slice at the end of a varint.
            _, end = read_varint(packed, min(start + _SLICE_BYTES, len(packed)) - 1)
            values = TensorProto.FromString(tag + encode_varint(end - start) + packed[start:end]).uint64_data
        except (DecodeError, IndexError) as error:
            raise _damaged(tensor, "its values cannot be decoded") from error
        piece = np.asarray(values, np.uint64).astype(stored_type)
        start, made = end, made + piece.nbytes
        if made >= size and (padding := size * 8 - math.prod(tensor.dims) * bits):
            piece[-1] &= 0xFF >> padding
        if made > size:
            break
        yield piece.tobytes()
    if made != size:
        raise _wrong_value_count(tensor)


def _from_typed_fields(tensor: TensorProto, size: int) -> bytes:
    # Check before allocating an array of the declared shape.
    if size > 8 * sum(len(getattr(tensor, field)) for field in TYPED_FIELDS):
        raise _wrong_value_count(tensor)
    try:
        return numpy_helper.from_array(numpy_helper.to_array(tensor)).raw_data
    except (ValueError, TypeError, OverflowError) as error:
        raise _wrong_value_count(tensor) from error


def _wrong_value_count(tensor: TensorProto) -> InvalidModelError:
    return _damaged(tensor, f"its values do not fill its shape {list(tensor.dims)}")


def _wrong_size(tensor: TensorProto, length: int) -> InvalidModelError:
    return _damaged(tensor, f"its shape {list(tensor.dims)} needs {byte_size(tensor)} bytes and it has {length}")


def _damaged(tensor: TensorProto, reason: str) -> InvalidModelError:
    return InvalidModelError(f"The weight {tensor.name!r} is damaged: {reason}. Export the model again.")

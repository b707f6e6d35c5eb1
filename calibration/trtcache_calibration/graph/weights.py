"""Reads, converts and writes weights through files, so that memory does not grow with the model."""

import hashlib
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from trtcache.graph.skeleton import INLINE_BYTES

_ALIGNMENT = 64
_PIECE = 1 << 18  # elements
_LARGEST_INLINE = 1 << 14  # elements


def pieces(tensor: ir.TensorProtocol, weights_dir: Path) -> Iterator[NDArray[Any]]:
    """Yield the tensor's elements in order, as small flat arrays."""
    if not isinstance(tensor, ir.ExternalTensor):
        flat = tensor.numpy().reshape(-1)
        yield from (flat[start : start + _PIECE] for start in range(0, flat.size, _PIECE))
        return
    with (weights_dir / tensor.location).open("rb") as file:
        file.seek(tensor.offset or 0)
        for start in range(0, tensor.size, _PIECE):
            count = min(_PIECE, tensor.size - start)
            yield np.frombuffer(file.read(count * tensor.dtype.bitwidth // 8), tensor.dtype.numpy(), count)


def convert(
    tensor: ir.TensorProtocol, dtype: ir.DataType, name: str, weights_dir: Path, scratch: Path
) -> ir.TensorProtocol:
    """Convert a tensor to `dtype`. A large result is written to a file in `scratch`, which later calls reuse."""
    shape = ir.Shape(tensor.shape.numpy())
    if tensor.size <= _LARGEST_INLINE:
        flat = np.concatenate([np.empty(0, np.float32), *pieces(tensor, weights_dir)])
        return ir.Tensor(flat.astype(dtype.numpy()).reshape(shape.numpy()), dtype, name=name)

    path = scratch / f"{_identity(tensor, weights_dir)}.{dtype.short_name()}"
    if not path.exists():
        scratch.mkdir(parents=True, exist_ok=True)
        partial = scratch / f"{uuid.uuid4().hex}.partial"
        with partial.open("wb") as file:
            for piece in pieces(tensor, weights_dir):
                file.write(piece.astype(dtype.numpy()).tobytes())
        partial.replace(path)
    location = path.resolve().relative_to(weights_dir.resolve()).as_posix()
    length = tensor.size * dtype.bitwidth // 8
    return ir.ExternalTensor(location, 0, length, dtype, shape=shape, name=name, base_dir=weights_dir)


def _identity(tensor: ir.TensorProtocol, weights_dir: Path) -> str:
    digest = hashlib.sha256()
    if isinstance(tensor, ir.ExternalTensor):
        modified = (weights_dir / tensor.location).stat().st_mtime_ns
        digest.update(repr((str(tensor.location), tensor.offset, tensor.size, modified)).encode())
    else:
        for piece in pieces(tensor, weights_dir):
            digest.update(piece.tobytes())
    return digest.hexdigest()[:32]


class WeightFile:
    """A scratch file to which new tensors are appended, so that they take no memory."""

    def __init__(self, path: Path, weights_dir: Path) -> None:
        """`path` must lie inside `weights_dir`."""
        self._path = path
        self._weights_dir = weights_dir

    def add(self, array: NDArray[Any], name: str = "") -> ir.TensorProtocol:
        tensor = ir.Tensor(array, name=name)
        if tensor.nbytes <= INLINE_BYTES:
            return tensor
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("ab") as file:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            offset = file.tell()
            file.write(tensor.tobytes())
        location = self._path.resolve().relative_to(self._weights_dir.resolve()).as_posix()
        return ir.ExternalTensor(
            location, offset, tensor.nbytes, tensor.dtype, shape=tensor.shape, name=name, base_dir=self._weights_dir
        )


def renamed(tensor: ir.TensorProtocol, name: str) -> ir.TensorProtocol:
    """Return a tensor with the same data, without copying the data."""
    if not isinstance(tensor, ir.ExternalTensor):
        return ir.Tensor(tensor.numpy(), name=name)
    return ir.ExternalTensor(
        tensor.location,
        tensor.offset,
        tensor.length,
        tensor.dtype,
        shape=tensor.shape,
        name=name,
        base_dir=tensor.base_dir,
    )

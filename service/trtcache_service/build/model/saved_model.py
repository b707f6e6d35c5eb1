"""Writing a model to a folder with all its weights, which are copied a piece at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import onnx
import onnx_ir as ir

from trtcache.errors import ExternalDataMissingError
from trtcache.graph.skeleton import set_external_data
from trtcache.graph.weights import byte_size, external_span
from trtcache.graph.wire import DELIMITED, encode_varint
from trtcache.store.names import DATA_NAME, MODEL_NAME

MAX_MODEL_BYTES = 2**31 - 2**20  # protobuf reads no more than 2 GiB

_COPY_BYTES = 1 << 20
_ALIGNMENT = 64
# The fields that lead to tensors. Loading has inlined any functions, and made sparse tensors dense.
_CHILDREN = {
    "ModelProto": ("graph",),
    "GraphProto": ("node", "initializer"),
    "NodeProto": ("attribute",),
    "AttributeProto": ("t", "g", "tensors", "graphs"),
}


@dataclass(frozen=True)
class _Span:
    location: str
    offset: int
    length: int

    def __len__(self) -> int:
        return self.length


def save_model(model: ir.Model, weights_dir: Path, folder: Path) -> list[Path]:
    """Writes `model.onnx`, and `model.onnx.data` where one file would pass 2 GB. Returns them in that order."""
    return save_proto(ir.to_proto(model), weights_dir, folder)


def save_proto(proto: onnx.ModelProto, weights_dir: Path, folder: Path) -> list[Path]:
    """Like `save_model`, but for a proto, which is destroyed in the process."""
    folder.mkdir(parents=True, exist_ok=True)
    files = [folder / MODEL_NAME]
    stored = list(stored_tensors(proto))
    if proto.ByteSize() + sum(map(byte_size, stored)) <= MAX_MODEL_BYTES:
        pieces = _pieces(proto)
    else:
        files.append(folder / DATA_NAME)
        with files[1].open("wb") as file:
            for tensor in stored:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                span = _span(tensor)
                set_external_data(tensor, DATA_NAME, file.tell(), span.length)
                _copy(span, weights_dir, file)
        pieces = [proto.SerializeToString(deterministic=True)]
    with files[0].open("wb") as file:
        for piece in pieces:
            if isinstance(piece, _Span):
                _copy(piece, weights_dir, file)
            else:
                file.write(piece)
    return files


def _children(message: Any) -> list[tuple[str, int, list[Any]]]:
    """The name, number and members of each field that is set and can lead to a tensor."""
    wanted = _CHILDREN.get(message.DESCRIPTOR.name, ())
    fields = ((field, value) for field, value in message.ListFields() if field.name in wanted)
    return [(field.name, field.number, list(value) if field.is_repeated else [value]) for field, value in fields]


def _is_stored(message: Any) -> bool:
    return isinstance(message, onnx.TensorProto) and message.data_location == onnx.TensorProto.EXTERNAL


def stored_tensors(message: Any) -> Iterator[onnx.TensorProto]:
    if _is_stored(message):
        yield message
    elif not isinstance(message, onnx.TensorProto):
        for _, _, members in _children(message):
            for member in members:
                yield from stored_tensors(member)


def _pieces(message: Any) -> list[bytes | _Span]:
    """The message's wire format with every tensor inline. Protobuf allows any field order, so tensors come last."""
    tail: list[bytes | _Span] = []
    if _is_stored(message):
        span = _span(message)
        tail = [_field_head(onnx.TensorProto.RAW_DATA_FIELD_NUMBER, span.length), span]
        message.ClearField("external_data")
        message.ClearField("data_location")
    for name, number, members in _children(message):
        for member in members:
            body = _pieces(member)
            tail += [_field_head(number, sum(map(len, body))), *body]
        message.ClearField(name)
    return [message.SerializeToString(deterministic=True), *tail]


def _field_head(number: int, length: int) -> bytes:
    return encode_varint(number << 3 | DELIMITED) + encode_varint(length)


def _span(tensor: onnx.TensorProto) -> _Span:
    location, offset, _ = external_span(tensor)
    return _Span(location, offset, byte_size(tensor))


def _copy(span: _Span, weights_dir: Path, file: BinaryIO) -> None:
    with (weights_dir / span.location).open("rb") as source:
        source.seek(span.offset)
        for done in range(0, span.length, _COPY_BYTES):
            wanted = min(_COPY_BYTES, span.length - done)
            if file.write(source.read(wanted)) < wanted:
                raise ExternalDataMissingError(f"The weights in {span.location!r} end early. Upload the model again.")

"""Parses an ONNX file without loading its large weights.

One pass over the protobuf wire format checks the size limits, since two bytes in the file can take hundreds once
parsed, and finds the large tensors. Each tensor's data is replaced by an external-data reference to its offset in the
model file. Protobuf then parses what remains, which is called the skeleton.
"""

from collections import defaultdict
from typing import NamedTuple

from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto

from trtcache.errors import InvalidModelError
from trtcache.graph import limits, wire
from trtcache.graph.sniff import describe_non_model
from trtcache.graph.wire import DELIMITED, FIXED32, FIXED64, VARINT, encode_varint, read_varint

# The external-data location that means the model file itself. The NUL keeps it from matching a real file name.
MODEL_FILE = "\0model"
# An external-data key which says that the referenced bytes are packed varints and not raw data.
VARINTS = "\0varints"
# Smaller tensors stay inline: shape inference must be able to read axes, pads and shapes.
INLINE_BYTES = 1024
_MAX_DEPTH = 100  # protobuf's own limit on nested messages

# Small messages are scanned only if the file could hold more fields than this. Most models cannot reach any limit, and
# skipping their small messages makes hashing faster.
_FEW_FIELDS = limits.GRAPHS.maximum

_UNKNOWN = wire.Field()
_RAW_DATA = TensorProto.RAW_DATA_FIELD_NUMBER
# Packed float_data and double_data are byte for byte what raw_data would hold.
_FLOAT_FIELDS = {
    TensorProto.FLOAT_DATA_FIELD_NUMBER: ("FLOAT", "COMPLEX64"),
    TensorProto.DOUBLE_DATA_FIELD_NUMBER: ("DOUBLE", "COMPLEX128"),
}
# In these fields each varint holds one element, or one byte of elements for types narrower than a byte.
_VARINT_FIELDS = {
    TensorProto.INT32_DATA_FIELD_NUMBER: (
        *("INT32", "INT16", "UINT16", "INT8", "UINT8", "BOOL", "FLOAT16", "BFLOAT16", "INT4", "UINT4", "INT2", "UINT2"),
        *("FLOAT8E4M3FN", "FLOAT8E4M3FNUZ", "FLOAT8E5M2", "FLOAT8E5M2FNUZ", "FLOAT8E8M0", "FLOAT4E2M1"),
    ),
    TensorProto.INT64_DATA_FIELD_NUMBER: ("INT64",),
    TensorProto.UINT64_DATA_FIELD_NUMBER: ("UINT32", "UINT64"),
}
_FIELD_OF_TYPE = {
    TensorProto.DataType.Value(name): number
    for number, names in (_FLOAT_FIELDS | _VARINT_FIELDS).items()
    for name in names
}
_PAYLOAD_FIELDS = {_RAW_DATA, *_FIELD_OF_TYPE.values()}
TYPED_FIELDS = ("float_data", "int32_data", "int64_data", "double_data", "uint64_data")


def read_skeleton(data: memoryview) -> ModelProto:
    """Parses an ONNX file, with each large tensor replaced by a reference to its place in the file."""
    if what := describe_non_model(bytes(data[:256])):
        raise InvalidModelError(f"The model file is not ONNX: it is {what}")
    try:
        model = ModelProto.FromString(_Scan(data).skeleton())
    except (DecodeError, IndexError) as error:
        raise InvalidModelError(
            f"The model file ({len(data)} bytes) cannot be parsed as ONNX: it is cut short, damaged, nested too "
            "deeply or another kind of file. Download or export it again."
        ) from error
    if not model.HasField("graph"):
        raise InvalidModelError("The model file is not ONNX: it holds no graph. Export the model to ONNX again.")
    return model


def set_external_data(tensor: TensorProto, location: str, offset: int, length: int) -> None:
    """Makes `tensor` refer to `length` bytes at `offset` in the external-data file `location`."""
    tensor.data_location = TensorProto.EXTERNAL
    del tensor.external_data[:]
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))


class _Payload(NamedTuple):
    """The position in the file of the protobuf field that holds a large tensor's data."""

    number: int
    field_start: int
    start: int
    end: int
    values: int  # upper bound on the number of packed values


class _Scan:
    """One pass over a model's bytes, which enforces the size limits and cuts out large tensor data."""

    def __init__(self, data: memoryview) -> None:
        self._data = data
        self._counts: defaultdict[limits.Limit, int] = defaultdict(int)
        self._fields = 0
        self._edits: list[tuple[int, int, bytes]] = []  # start, end, replacement
        self._removed_bytes = 0
        # Small messages that have not been scanned yet. None once the file has proved large enough to need a full scan.
        self._postponed: list[tuple[int, int, wire.Schema, int]] | None = []
        self._postponed_bytes = 0

    def skeleton(self) -> bytes:
        data = self._data
        self._message(0, len(data), wire.MODEL, 0)
        self._scan_postponed_if_large()
        limits.FIELDS.check(self._fields)
        limits.GRAPH_BYTES.check(len(data) - self._removed_bytes)
        pieces: list[bytes | memoryview] = []
        copied_to = 0
        for start, end, replacement in sorted(self._edits):
            pieces += (data[copied_to:start], replacement)
            copied_to = end
        return b"".join([*pieces, data[copied_to:]])

    def _message(self, start: int, end: int, schema: wire.Schema, depth: int) -> None:
        """Scans the protobuf message between two offsets, counting its fields against the limits.

        The loop runs for every field of the file, so it decodes one-byte varints inline for speed.
        """
        if depth > _MAX_DEPTH:
            raise DecodeError("nested too deeply")
        data, counts, max_fields = self._data, self._counts, limits.FIELDS.maximum
        payload = None
        position = start
        while position < end:
            self._fields += 1
            if self._fields > max_fields:
                raise limits.FIELDS.refusal(self._fields)
            field_start = position
            tag = data[position]
            position += 1
            if tag >= 0x80:
                tag, position = read_varint(data, field_start)
            if tag < 8:
                raise DecodeError("field number 0")
            wire_type = tag & 7
            if wire_type == VARINT:
                position = position + 1 if data[position] < 0x80 else read_varint(data, position)[1]
                continue
            if wire_type != DELIMITED:
                if wire_type not in (FIXED32, FIXED64):
                    raise DecodeError("unknown wire type")
                position += 4 if wire_type == FIXED32 else 8
                continue

            length_start, length, body = position, data[position], position + 1
            if length >= 0x80:
                length, body = read_varint(data, position)
            position = body + length
            if position > end:
                break
            members, limit, packed_width, is_name, is_flat = schema.get(tag, _UNKNOWN)
            if limit is not None:
                # A tensor name is looked up in every enclosing graph, and a graph level is three messages deep.
                counts[limit] = count = counts[limit] + (1 + depth // 3 if limit is limits.LINKS else 1)
                if count > limit.maximum:
                    raise limit.refusal(count)
            if members is not None:
                if length <= INLINE_BYTES and (is_flat or self._postpone(body, position, members, depth + 1)):
                    continue
                removed_before = self._removed_bytes
                self._message(body, position, members, depth + 1)
                if self._removed_bytes != removed_before:
                    self._replace(length_start, body, encode_varint(length - self._removed_bytes + removed_before))
            elif length > INLINE_BYTES and schema is wire.TENSOR and tag >> 3 in _PAYLOAD_FIELDS and not payload:
                payload = _Payload(tag >> 3, field_start, body, position, packed_width and length // packed_width)
            elif packed_width:
                self._fields += length // packed_width
            elif length > INLINE_BYTES and is_name:
                limits.NAME_BYTES.check(length)
        if position != end:
            raise DecodeError("a field runs past its message")
        if payload and not self._leave_on_disk(start, end, payload):
            self._fields += payload.values

    def _postpone(self, start: int, end: int, schema: wire.Schema, depth: int) -> bool:
        """Postpones the scan of a small message. Returns False if the caller must scan it now."""
        if self._postponed is None:
            return False
        self._postponed.append((start, end, schema, depth))
        self._postponed_bytes += end - start
        self._scan_postponed_if_large()
        return True

    def _scan_postponed_if_large(self) -> None:
        if self._postponed is not None and self._fields + self._postponed_bytes // 2 > _FEW_FIELDS:
            postponed, self._postponed = self._postponed, None
            for message in postponed:
                self._message(*message)

    def _leave_on_disk(self, start: int, end: int, payload: _Payload) -> bool:
        """Replaces a tensor's data with a reference into the model file. Returns False if the data must stay inline."""
        limits.FIELDS.check(self._fields)
        limits.GRAPH_BYTES.check(end - self._removed_bytes - (payload.end - payload.field_start))
        tensor = TensorProto.FromString(
            b"".join((self._data[start : payload.field_start], self._data[payload.end : end]))
        )
        has_other_payload = tensor.HasField("raw_data") or any(getattr(tensor, field) for field in TYPED_FIELDS)
        fits_type = payload.number in (_RAW_DATA, _FIELD_OF_TYPE.get(tensor.data_type))
        if has_other_payload or not fits_type or tensor.data_location == TensorProto.EXTERNAL:
            return False
        set_external_data(tensor, MODEL_FILE, payload.start, payload.end - payload.start)
        if payload.number in _VARINT_FIELDS:
            tensor.external_data.add(key=VARINTS)
        self._replace(start, end, tensor.SerializeToString())
        return True

    def _replace(self, start: int, end: int, replacement: bytes) -> None:
        self._edits.append((start, end, replacement))
        self._removed_bytes += end - start - len(replacement)

"""Protobuf wire-format helpers, and a table of ONNX's fields for the scan in `skeleton.py`."""

from typing import NamedTuple, cast

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto

from trtcache.graph import limits
from trtcache.graph.limits import Limit

VARINT, FIXED64, DELIMITED, FIXED32 = 0, 1, 2, 5

_BY_MESSAGE = {
    "NodeProto": limits.NODES,
    "AttributeProto": limits.ATTRIBUTES,
    "TensorProto": limits.TENSORS,
    "GraphProto": limits.GRAPHS,
    "FunctionProto": limits.FUNCTIONS,
    "ValueInfoProto": limits.DECLARATIONS,
    "Dimension": limits.AXES,
    "StringStringEntryProto": limits.METADATA,
    "OperatorSetIdProto": limits.OPSETS,
}
_UNCOUNTED_FIELDS = ("onnx.ValueInfoProto.type", "onnx.TypeProto.tensor_type", "onnx.TypeProto.Tensor.shape")
_FREE_TEXT_FIELDS = ("doc_string", "value")
_PACKED_WIDTHS = {FieldDescriptor.TYPE_FLOAT: 4, FieldDescriptor.TYPE_DOUBLE: 8}


class Field(NamedTuple):
    """Describes how the scan treats one length-delimited protobuf field."""

    members: "Schema | None" = None  # the nested schema, if the field is a message
    limit: Limit | None = None  # the limit that each occurrence counts towards
    packed_width: int = 0  # for a packed list of numbers, the minimum bytes per number
    is_name: bool = False
    is_flat: bool = False  # True for a message with only scalar fields, which the scan can skip.


Schema = dict[int, Field]  # by tag

_schemas: dict[str, Schema] = {}


def _schema(message: Descriptor) -> Schema:
    if message.full_name not in _schemas:
        schema = _schemas[message.full_name] = {}  # Register the schema first, because ONNX's messages are recursive.
        schema.update((field.number << 3 | DELIMITED, _field(field)) for field in message.fields)
    return _schemas[message.full_name]


def _field(field: FieldDescriptor) -> Field:
    if (message := field.message_type) is not None:
        is_free = field.full_name in _UNCOUNTED_FIELDS
        limit = None if is_free else _BY_MESSAGE.get(message.name, limits.OTHER_MESSAGES)
        is_flat = not any(member.is_repeated or member.message_type for member in message.fields)
        return Field(_schema(message), limit, is_flat=is_flat)
    if field.type == FieldDescriptor.TYPE_STRING:
        return Field(limit=limits.LINKS if field.is_repeated else None, is_name=field.name not in _FREE_TEXT_FIELDS)
    is_list = field.is_repeated and field.type != FieldDescriptor.TYPE_BYTES
    return Field(packed_width=_PACKED_WIDTHS.get(field.type, 1) if is_list else 0)


MODEL = _schema(cast(Descriptor, ModelProto.DESCRIPTOR))
TENSOR = _schema(cast(Descriptor, TensorProto.DESCRIPTOR))


def read_varint(data: memoryview, position: int) -> tuple[int, int]:
    """Decodes the varint at `position`, and returns its value and the position after it."""
    value = 0
    for index in range(10):
        byte = data[position + index]
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    raise DecodeError("varint too long")


def encode_varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)

"""Reads and writes ONNX Runtime's FlatBuffers table, `TrtTable{dict: [KeyValue{key, value}]}`."""

import struct
from collections.abc import Iterator, Mapping

import flatbuffers

from trtcache.errors import InvalidCalibrationError

_OFFSET_BYTES = 4
_MAX_SHARING = 4  # entries may share strings, which would let a small file stand for a vast table


def is_flatbuffers(data: bytes) -> bool:
    """The format has no magic number, but it begins with a small 32-bit offset, which no text file does."""
    return data[1:4] == bytes(3)


def write_pairs(pairs: Mapping[str, str]) -> bytes:
    builder = flatbuffers.Builder()
    entries = []
    for pair in sorted(pairs.items()):  # the schema marks `key` as the one that readers search by
        key, value = map(builder.CreateString, pair)
        builder.StartObject(2)
        builder.PrependUOffsetTRelativeSlot(0, key, 0)
        builder.PrependUOffsetTRelativeSlot(1, value, 0)
        entries.append(builder.EndObject())
    builder.StartVector(_OFFSET_BYTES, len(entries), _OFFSET_BYTES)
    for entry in reversed(entries):
        builder.PrependUOffsetTRelative(entry)
    vector = builder.EndVector()
    builder.StartObject(1)
    builder.PrependUOffsetTRelativeSlot(0, vector, 0)
    builder.Finish(builder.EndObject())
    return bytes(builder.Output())


def read_pairs(data: bytes) -> Iterator[tuple[str, str]]:
    """The flatbuffers library is not used here: it checks no bounds, and returns cut strings from a truncated file."""
    try:
        vector = _field(data, _follow(data, 0), 0)
        allowance = _MAX_SHARING * len(data)
        for index in range(_integer(data, "<I", vector)):
            entry = _follow(data, vector + _OFFSET_BYTES * (index + 1))
            key, value = (_string(data, _field(data, entry, slot)) for slot in (0, 1))
            allowance -= len(key) + len(value)
            if allowance < 0:
                raise ValueError("its entries overlap")
            yield key, value
    except ValueError as error:
        raise InvalidCalibrationError(
            f"The calibration table begins like ONNX Runtime's flatbuffers but is truncated or corrupt: {error}. "
            "Copy it again, as a binary file."
        ) from error


def _integer(data: bytes, layout: str, position: int) -> int:
    if not 0 <= position <= len(data) - struct.calcsize(layout):
        raise ValueError(f"it points to byte {position} of {len(data)}")
    return int(struct.unpack_from(layout, data, position)[0])


def _follow(data: bytes, position: int) -> int:
    return position + _integer(data, "<I", position)


def _field(data: bytes, table: int, slot: int) -> int:
    vtable = table - _integer(data, "<i", table)
    place = 4 + 2 * slot  # after the sizes of the vtable and the table
    offset = _integer(data, "<H", vtable + place) if place < _integer(data, "<H", vtable) else 0
    if not offset:
        raise ValueError("a field is missing")
    return _follow(data, table + offset)


def _string(data: bytes, position: int) -> str:
    start = position + _OFFSET_BYTES
    end = start + _integer(data, "<I", position)
    if _integer(data, "B", end) != 0:
        raise ValueError(f"the string at byte {position} has no end")
    return data[start:end].decode()

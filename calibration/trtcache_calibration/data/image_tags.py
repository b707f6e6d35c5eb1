"""Refusing TIFF and Exif tags that stand for far more than their file holds.

Pillow copies the value of every tag on opening an image, and any number of tags may point at the same bytes.
"""

import re
import struct

from trtcache.errors import TooLargeError

MAX_TAGS = 65_535
MAX_TAG_BYTES = 64 << 20

_TYPE_BYTES = {1: 1, 2: 1, 3: 2, 4: 4, 5: 8, 6: 1, 7: 1, 8: 2, 9: 4, 10: 8, 11: 4, 12: 8, 13: 4, 16: 8}
_EXIF_SEGMENT = re.compile(rb"\xff\xe1(..)Exif\0\0", re.DOTALL)
_MAX_EXIF_SEGMENTS = 4096


def check_tags(data: bytes, subject: str) -> None:
    tags, size = _first_directory(_joined_exif(data) if data.startswith(b"\xff\xd8") else data)
    if tags > MAX_TAGS or size > MAX_TAG_BYTES:
        raise TooLargeError(
            f"{subject} has {tags:,} tags of metadata with {size:,} bytes; the limits are {MAX_TAGS:,} and "
            f"{MAX_TAG_BYTES:,}. Save it without its metadata, or remove it."
        )


def _joined_exif(jpeg: bytes) -> bytes:
    pieces: list[bytes] = []
    position = 0
    while len(pieces) < _MAX_EXIF_SEGMENTS and (segment := _EXIF_SEGMENT.search(jpeg, position)):
        position = max(segment.end(), segment.start(1) + int.from_bytes(segment[1]))
        pieces.append(jpeg[segment.end() : position])
    return b"".join(pieces)


def _first_directory(tiff: bytes) -> tuple[int, int]:
    """The number of its tags, and the bytes of those that lie within the file. What is damaged is left to Pillow."""
    order = {b"II": "<", b"MM": ">"}.get(tiff[:2])
    if order is None:
        return 0, 0
    offset_at, offset, count, entry = (8, "Q", "Q", "HHQ8x") if b"+" in tiff[2:4] else (4, "I", "H", "HHI4x")
    try:
        (start,) = struct.unpack_from(order + offset, tiff, offset_at)
        (tags,) = struct.unpack_from(order + count, tiff, start)
    except (struct.error, OverflowError):
        return 0, 0
    start += struct.calcsize(order + count)
    entry_bytes = struct.calcsize(order + entry)
    tags = min(tags, (len(tiff) - start) // entry_bytes)
    entries = struct.iter_unpack(order + entry, tiff[start : start + min(tags, MAX_TAGS) * entry_bytes])
    sizes = (_TYPE_BYTES.get(kind, 0) * values for _, kind, values in entries)
    return tags, sum(size for size in sizes if size <= len(tiff))

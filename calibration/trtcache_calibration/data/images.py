"""Decodes an image file within size limits, and resizes it as the preprocessing recipe says."""

import io
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from trtcache.errors import InvalidCalibrationError, TooLargeError
from trtcache.preprocess import Preprocess
from trtcache_calibration.data.archives import DataFile

MAX_IMAGE_PIXELS = 80_000_000
MAX_IMAGE_SIDE = 32_768
MAX_IMAGE_BYTES = 256 << 20
MAX_TAGS = 65_535
MAX_TAG_BYTES = 64 << 20

_TYPE_BYTES = {1: 1, 2: 1, 3: 2, 4: 4, 5: 8, 6: 1, 7: 1, 8: 2, 9: 4, 10: 8, 11: 4, 12: 8, 13: 4, 16: 8}
_EXIF_SEGMENT = re.compile(rb"\xff\xe1(..)Exif\0\0", re.DOTALL)
_MAX_EXIF_SEGMENTS = 4096

# The formats are listed because some of Pillow's other readers start outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
_DECODE_ERRORS = (OSError, ValueError, SyntaxError, EOFError, RuntimeError, TypeError, LookupError, struct.error)
_FILTERS = {
    "nearest": Image.Resampling.NEAREST,
    "bilinear": Image.Resampling.BILINEAR,
    "bicubic": Image.Resampling.BICUBIC,
    "lanczos": Image.Resampling.LANCZOS,
    "area": Image.Resampling.BOX,
}
# ImageOps.exif_transpose also rewrites the metadata, which can fail on a valid image.
_TURN_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def check_image(file: DataFile) -> None:
    """Refuse a file whose header shows that it is not an image, or is too large."""
    with _open_image(file, _read(file)):
        pass


def load_pixels(file: DataFile, recipe: Preprocess, height: int, width: int, channels: int) -> NDArray[np.float32]:
    """Return an array of [height, width, channels] in RGB order, with values of 0 to 255."""
    image = _decode(file, channels)
    resample = _FILTERS[recipe.interpolation]
    if recipe.resize == "letterbox":
        ratio = min(height / image.height, width / image.width)
        size = (max(1, round(image.width * ratio)), max(1, round(image.height * ratio)))
        image = image.resize(size, resample)
    else:
        box = _centre(image, recipe.shorter_side, height, width) if recipe.resize == "crop" else None
        image = image.resize((width, height), resample, box)
    pixels = np.full((height, width, channels), recipe.pad_value, np.float32)
    top, left = (height - image.height) // 2, (width - image.width) // 2
    pixels[top : top + image.height, left : left + image.width] = np.atleast_3d(np.asarray(image))
    return pixels.clip(0, 255, out=pixels)  # sharp filters overshoot on 16-bit images


def _centre(image: Image.Image, shorter_side: int | None, height: int, width: int) -> tuple[float, float, float, float]:
    """Return the box that resizing and then cropping would keep. Resizing only this box is cheap for any image."""
    if shorter_side is not None:
        new, old = shorter_side, min(image.size)
    elif height * image.width >= width * image.height:
        new, old = height, image.height
    else:
        new, old = width, image.width
    full_width, full_height = image.width * new // old, image.height * new // old
    left, top = round((full_width - width) / 2), round((full_height - height) / 2)
    return (
        left * image.width / full_width,
        top * image.height / full_height,
        (left + width) * image.width / full_width,
        (top + height) * image.height / full_height,
    )


def _decode(file: DataFile, channels: int) -> Image.Image:
    data = _read(file)
    with _open_image(file, data) as unread:
        unread.verify()  # decoding alone passes over a PNG's checksums
    with _open_image(file, data) as image:
        image.load()
        turn = _TURN_UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
        plain = _plain_colours(file, image, channels)
    return plain if turn is None else plain.transpose(turn)


def _plain_colours(file: DataFile, image: Image.Image, channels: int) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        if image.mode == "F" or values.min() < 0 or values.max() > 0xFFFF:
            raise InvalidCalibrationError(
                f"{file.subject} has signed, 32-bit or floating-point pixels, whose range is unknown. "
                "Preprocess such images yourself and give .npy arrays."
            )
        return Image.fromarray(np.divide(values, 0xFFFF / 0xFF, dtype=np.float32))
    image.info.pop("transparency", None)  # alpha is dropped, as torchvision's and OpenCV's loaders do
    return image.convert("RGB" if channels == 3 else "L")


def _read(file: DataFile) -> bytes:
    if file.size > MAX_IMAGE_BYTES:
        raise InvalidCalibrationError(
            f"{file.subject} is over {MAX_IMAGE_BYTES >> 20} MiB, the limit for an image. Shrink or remove it."
        )
    with file.open() as stream:
        return stream.read(file.size + 1)  # unbounded, a member that understates its size would be inflated whole


@contextmanager
def _open_image(file: DataFile, data: bytes) -> Iterator[Image.Image]:
    check_tags(data, file.subject)
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            if image.width * image.height > MAX_IMAGE_PIXELS or max(image.size) > MAX_IMAGE_SIDE:
                raise Image.DecompressionBombError
            yield image
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise InvalidCalibrationError(
            f"{file.subject} is too large: an image may have {MAX_IMAGE_PIXELS:,} pixels, and {MAX_IMAGE_SIDE:,} "
            "on a side. Shrink or remove it."
        ) from error
    except UnidentifiedImageError as error:
        raise InvalidCalibrationError(
            f"{file.subject} is damaged, or is none of {', '.join(_FORMATS)}. Save it as PNG or JPEG, or remove it."
        ) from error
    except _DECODE_ERRORS as error:
        raise InvalidCalibrationError(f"{file.subject} is a damaged image: {error}. Replace or remove it.") from error


def check_tags(data: bytes, subject: str) -> None:
    """Limit TIFF and Exif tags. Pillow copies the value of every tag, and many tags may point at the same bytes."""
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
    """Count the tags of the first directory and their bytes. Reporting a damaged file is left to Pillow."""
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

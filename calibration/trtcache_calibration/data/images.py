"""Decodes an image file and brings it to a size, as a recipe says."""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from trtcache.errors import InvalidCalibrationError
from trtcache.preprocess import Preprocess
from trtcache_calibration.data.archives import DataFile
from trtcache_calibration.data.image_tags import check_tags

MAX_IMAGE_PIXELS = 80_000_000
MAX_IMAGE_SIDE = 32_768
MAX_IMAGE_BYTES = 256 << 20

# Named, because some of Pillow's other readers start outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
_DECODE_ERRORS = (OSError, ValueError, SyntaxError, EOFError, RuntimeError, TypeError, LookupError, struct.error)
_FILTERS = {
    "nearest": Image.Resampling.NEAREST,
    "bilinear": Image.Resampling.BILINEAR,
    "bicubic": Image.Resampling.BICUBIC,
    "lanczos": Image.Resampling.LANCZOS,
    "area": Image.Resampling.BOX,
}
# ImageOps.exif_transpose also rewrites the metadata, which can fail on a sound picture.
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
    """Refuse what the header shows to be no image, or too large."""
    with _open_image(file, _read(file)):
        pass


def load_pixels(file: DataFile, recipe: Preprocess, height: int, width: int, channels: int) -> NDArray[np.float32]:
    """[height, width, channels] in RGB order, with values of 0 to 255."""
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
    """The part that resizing and then cropping would keep. Resizing only that bounds the cost of a long image."""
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

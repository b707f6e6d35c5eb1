"""The recipe that turns an image into a model's input.

The recipe is part of cache keys, so each value is normalised to one spelling, and the defaults must never change.
"""

import re
import struct
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from trtcache.section import AnyCase, Section, lower_case

MAX_SIDE = 8192
_DEFAULT_PAD_VALUE = 114
_LARGEST_NUMBER = 1e30
_SYNONYMS = {
    "center_crop": "crop",
    "centre_crop": "crop",
    "linear": "bilinear",
    "cubic": "bicubic",
    "chw": "nchw",
    "hwc": "nhwc",
}


def _choice(value: object) -> object:
    value = lower_case(value)
    return _SYNONYMS.get(re.sub("[- ]", "_", value), value) if isinstance(value, str) else value


def _height_and_width(value: object) -> object:
    if value is None:
        return None
    sides = re.split("[xX,]", value) if isinstance(value, str) else value
    sides = list(sides) if isinstance(sides, list | tuple) else [sides]
    if len(sides) not in (1, 2) or any(isinstance(side, bool) for side in sides):
        raise ValueError("give one number for a square, or [height, width]")
    return sides[0], sides[-1]


def _number(value: object) -> float:
    """The shortest decimal with the same float32 value, so that 1/255 and 0.003921569 are one number."""
    numerator, slash, denominator = str(value).partition("/")
    try:
        number = float(numerator) / float(denominator if slash else 1)
    except (ValueError, ZeroDivisionError):
        raise ValueError(f'{value!r} is not a number; write it as 0.5 or "1/255"') from None
    if not abs(number) <= _LARGEST_NUMBER:
        raise ValueError(f"{value!r} is out of range; give a finite number of at most {_LARGEST_NUMBER:g}")
    bits = struct.pack("f", number)
    (single,) = struct.unpack("f", bits)
    decimals = (float(f"{single:.{digits}g}") for digits in range(1, 10))
    return next(decimal for decimal in decimals if struct.pack("f", decimal) == bits) or 0.0  # never -0.0


def _per_channel(value: object) -> object:
    if value is None:
        return None
    items = value.split(",") if isinstance(value, str) else value if isinstance(value, list | tuple) else [value]
    if len(items) not in (1, 3):
        raise ValueError("give one number, or three: one for each channel")
    numbers = tuple(map(_number, items))
    return numbers[0] if len(set(numbers)) == 1 else numbers


def _each(numbers: float | tuple[float, ...] | None) -> tuple[float, ...]:
    return () if numbers is None else numbers if isinstance(numbers, tuple) else (numbers,)


_Choice = BeforeValidator(_choice)
_Side = Annotated[int, Field(ge=1, le=MAX_SIDE)]
_Size = BeforeValidator(_height_and_width, json_schema_input_type=int | list[int] | str | None)
_Numbers = float | tuple[float, float, float]
_PerChannel = BeforeValidator(_per_channel, json_schema_input_type=float | str | list[float | str])


class Preprocess(Section):
    """Each image is turned upright, resized, and its values of 0 to 255 become (value * scale - mean) / std."""

    size: Annotated[tuple[_Side, _Side] | None, _Size] = Field(
        None, description="`[height, width]`, or one number for a square. Default: from the model's input."
    )
    resize: Annotated[Literal["stretch", "crop", "letterbox"], _Choice] = Field(
        "stretch",
        description="`stretch` ignores the aspect ratio, `crop` resizes the shorter side and takes the centre, "
        "`letterbox` fits the whole image and pads it evenly.",
    )
    shorter_side: _Side | None = Field(
        None, description="For `crop`: the shorter side before cropping, such as 256. Default: just enough for `size`."
    )
    pad_value: int = Field(
        _DEFAULT_PAD_VALUE, ge=0, le=255, description="For `letterbox`: the grey of the border, before scaling."
    )
    interpolation: Annotated[Literal["nearest", "bilinear", "bicubic", "lanczos", "area"], _Choice] = Field(
        "bilinear", description="Pillow's filter of that name, which smooths when it shrinks (but for `nearest`)."
    )
    channel_order: Annotated[Literal["rgb", "bgr"], AnyCase] = Field(
        "rgb", description="The order that the model takes. Numbers per channel are given in this order too."
    )
    layout: Annotated[Literal["nchw", "nhwc"] | None, _Choice] = Field(
        None, description="Default: from the model's input, where only one layout fits it."
    )
    scale: Annotated[_Numbers | None, _PerChannel] = Field(
        None, description='Multiplies the values of 0 to 255: usually `"1/255"` or 1. Required for a float input.'
    )
    mean: Annotated[_Numbers, _PerChannel] = Field(0.0, description="Subtracted after scaling. One number or three.")
    std: Annotated[_Numbers, _PerChannel] = Field(
        1.0, description="The divisor, applied after subtracting `mean`. One number or three."
    )

    def __bool__(self) -> bool:
        """Whether a recipe was given."""
        return self != Preprocess()

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.shorter_side is not None and self.resize != "crop":
            raise ValueError("shorter_side has no effect unless resize is crop; set that, or leave it out")
        if self.pad_value != _DEFAULT_PAD_VALUE and self.resize != "letterbox":
            raise ValueError("pad_value has no effect unless resize is letterbox; set that, or leave it out")
        if min(_each(self.scale) + _each(self.std)) <= 0:
            raise ValueError("scale and std must be above 0")
        if self.scale == 255:
            raise ValueError('scale multiplies values of 0 to 255; to divide by 255, write "1/255"')
        return self

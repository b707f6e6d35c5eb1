"""TensorRT's calibration table: a header, then `<tensor>: <float32 bits of its scale, in hex>` on each line."""

import math
import re
import struct
from collections.abc import Iterable, Mapping

from trtcache.errors import InvalidCalibrationError

_TENSORRT_VERSION = 101601  # 10.16.1; TensorRT 11 no longer reads tables
_HEADER = re.compile(r"TRT-[^\s:]+|1", re.IGNORECASE)  # the oldest tables begin with a bare 1
_ENTRY = re.compile(r"(.+):\s*(?:0[xX])?([0-9a-fA-F]{1,8})")  # greedy, because names hold colons
# A real scale lies within these bounds. Outside them, its square would not fit a float32.
_LEAST_SCALE, _GREATEST_SCALE = 2.0**-64, 2.0**64
_LEAST_OF_SEVEN_DIGITS = 2.0**-125  # A short decimal number that is read as hex gives less than this.
_ESCAPES = {
    code: chr(code).encode("unicode_escape").decode()
    for code in (*range(0x20), *range(0x7F, 0xA0), 0x2028, 0x2029, *range(0xD800, 0xE000))
}


def table_name(tensor_name: str) -> str:
    """Return a tensor's name as a table lists it, with control characters and line breaks escaped."""
    return tensor_name if tensor_name.isprintable() else tensor_name.translate(_ESCAPES)


def format_table(scales: Mapping[str, float], method: str) -> str:
    algorithm = "MinMaxCalibration" if method == "minmax" else "EntropyCalibration2"
    return f"TRT-{_TENSORRT_VERSION}-{algorithm}\n{format_entries(scales)}"


def format_entries(scales: Mapping[str, float]) -> str:
    entries = listed_scales(scales).items()
    return "".join(f"{name}: {_bits(scale)}\n" for name, scale in entries)


def listed_scales(scales: Mapping[str, float]) -> dict[str, float]:
    return _largest_by_name((table_name(name), scale) for name, scale in scales.items())


def is_header(line: str) -> bool:
    return _HEADER.fullmatch(line.strip()) is not None


def parse_table(text: str) -> dict[str, float]:
    numbered = enumerate(text.removeprefix("\ufeff").split("\n"), start=1)
    lines = [(number, line.rstrip()) for number, line in numbered if line.strip()]
    if not lines or not is_header(lines[0][1]):
        raise InvalidCalibrationError(
            "The calibration table does not begin with a header such as TRT-101601-EntropyCalibration2. "
            "Give a table in TensorRT's text form."
        )
    return _largest_by_name(parse_entry(number, line) for number, line in lines[1:])


def parse_entry(number: int, line: str) -> tuple[str, float]:
    match = _ENTRY.fullmatch(line)
    if match is None:
        raise InvalidCalibrationError(
            f"Line {number} of the calibration table is {line[:80]!r}; expected '<tensor>: <up to 8 hex digits>'. "
            "Give a table in TensorRT's text form."
        )
    (scale,) = struct.unpack(">f", int(match[2], 16).to_bytes(4))
    return table_name(match[1]), scale


def check_magnitude(tensor: str, scale: float, *, is_quantized: bool) -> None:
    """Refuse an implausibly small or large scale. A tensor that is not quantized, such as a mask, may be huge."""
    least, greatest = (_LEAST_SCALE, _GREATEST_SCALE) if is_quantized else (_LEAST_OF_SEVEN_DIGITS, math.inf)
    if not (0 < scale < least or greatest < scale < math.inf):
        return
    effect = "clip every value to almost 0" if scale < least else "round every value to 0"
    remedy = "Calibrate again, or take the tensor out of the table."
    if (written := _bits(scale)).isdecimal():
        remedy = (
            f"If the table has {written} for it, that was read as the hex digits of a float32, as TensorRT reads it. "
            f"Write {_bits(int(written) / 127)} for values up to {written}, or {_bits(int(written))} for a scale of "
            f"{written}. Otherwise calibrate again."
        )
    raise InvalidCalibrationError(
        f"The calibration table gives tensor {tensor!r:.200} the scale {scale:.3g}, for values up to "
        f"{scale * 127:.3g}. That would {effect}. {remedy}",
        tensor=tensor,
    )


def _bits(scale: float) -> str:
    return f"{int.from_bytes(struct.pack('>f', scale)):x}"


def _largest_by_name(entries: Iterable[tuple[str, float]]) -> dict[str, float]:
    """If two tensors share a name, keep the larger scale, because it clips neither tensor."""
    scales: dict[str, float] = {}
    for name, scale in entries:
        if name not in scales or scale > scales[name]:
            scales[name] = scale
    return scales

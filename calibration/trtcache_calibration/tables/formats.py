"""Calibration tables as other tools write and read them: TensorRT's text, and ONNX Runtime's three forms."""

import codecs
import json
import math
import re
import struct
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from trtcache.errors import InvalidCalibrationError, InvalidOptionsError, TooLargeError
from trtcache_calibration.tables.ort_flatbuffers import is_flatbuffers, read_pairs, write_pairs
from trtcache_calibration.tables.text import format_entries, is_header, listed_scales, parse_entry, table_name

MAX_TABLE_BYTES = 32 << 20
MAX_ENTRIES = 500_000
_MAX_LINES = 4 * MAX_ENTRIES  # Blank lines count, and so do both characters of a CRLF.
_MAX_JSON_VALUES = 8 * MAX_ENTRIES

Method = Literal["entropy", "minmax"]
_Entry = tuple[str, str, float]  # Its position in the file, the tensor name and the scale.

_INT8_MAX = 127
_WRITABLE_HEADER = re.compile(r"TRT-[0-9][0-9X]{0,8}-[A-Za-z][A-Za-z0-9]{0,63}")
_DECIMAL = re.compile(r"[-+]?(?:(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:e[-+]?[0-9]+)?|inf|infinity|nan)")
_COMMENT_OR_FENCE = re.compile(r"^[ \t]*(?://|```)[^\r\n]*", re.MULTILINE)  # Pasted JSON often has these.
_GIVE_A_TABLE = "Give a TensorRT calibration cache, or ONNX Runtime's calibration.json, .cache or .flatbuffers."


@dataclass(frozen=True)
class SuppliedTable:
    scales: dict[str, float]  # amax / 127 as float32, by `table_name`; may be 0, inf or NaN
    form: str  # "tensorrt", "json", "ort" (flatbuffers) or "ort-text"
    method: Method | None  # None unless the file names the method.


def read_table(data: bytes) -> SuppliedTable:
    if len(data) > MAX_TABLE_BYTES:
        raise InvalidCalibrationError(
            f"The calibration table is over {MAX_TABLE_BYTES >> 20} MiB, the limit for a table. {_GIVE_A_TABLE}"
        )
    if is_flatbuffers(data):
        return SuppliedTable(_collect(_flatbuffers_entries(data)), "ort", None)
    text = _decode(data)
    _check_count(text.count("//") + text.count("```"), MAX_ENTRIES, "comments")
    if re.match(r'\s*\{\s*(["\'}]|$)', bare := _COMMENT_OR_FENCE.sub("", text)):
        _check_count(sum(map(bare.count, ",[{")), _MAX_JSON_VALUES, "JSON values")
        return _read_json(bare)
    _check_count(text.count("\n") + text.count("\r"), _MAX_LINES, "line ends")
    numbered = enumerate(re.split(r"\r\n|\r|\n", text), start=1)
    lines = [(number, line.rstrip()) for number, line in numbered if line.strip()]
    _check_count(len(lines) - 1, MAX_ENTRIES, "entries")
    if lines and is_header(lines[0][1]):
        if text == text.rstrip():
            _check_last_line(*lines[-1])
        entries = ((f"line {number}", *parse_entry(number, line)) for number, line in lines[1:])
        return SuppliedTable(_collect(entries), "tensorrt", _method(lines[0][1]))
    return SuppliedTable(_collect(_ort_text_entry(*line) for line in lines), "ort-text", None)


def write_table(scales: Mapping[str, float], form: Literal["tensorrt", "json", "ort"], header: str) -> bytes:
    """`header` is the first line of TensorRT's form. The other forms have none and ignore it."""
    scales = {name: _float32(scale) for name, scale in scales.items()}
    if form == "tensorrt":
        if not _WRITABLE_HEADER.fullmatch(header):
            raise InvalidOptionsError(
                f"{header[:80]!r} is not a table header. Write TRT-<version>-<Algorithm>, "
                "such as TRT-8601-EntropyCalibration2 for TensorRT 8.6.1."
            )
        return f"{header}\n{format_entries(scales)}".encode()
    ranges = {name: scale * _INT8_MAX for name, scale in listed_scales(scales).items()}
    if form == "ort":
        return write_pairs({name: repr(amax) for name, amax in ranges.items()})
    if form == "json":
        rows = (f"  {json.dumps(name)}: [{_json_number(-amax)}, {_json_number(amax)}]" for name, amax in ranges.items())
        return ("{\n" + ",\n".join(rows) + "\n}\n").encode()
    raise InvalidOptionsError(f"{form!r} is not a form of table. Choose tensorrt, json or ort.")


def _check_count(count: int, limit: int, what: str) -> None:
    """Limit the number of items, because an item of a few bytes in the file can take a hundred in memory."""
    if count > limit:
        raise TooLargeError(
            f"The calibration table has at least {count:,} {what}; the limit is {limit:,}. "
            "Give a table with only the ranges of this model's tensors."
        )


def _json_number(value: float) -> str:
    """JSON has no NaN or infinity. NaN becomes null, and infinity a number too large for a double."""
    return "null" if math.isnan(value) else repr(value).replace("inf", "1e999")


def _decode(data: bytes) -> str:
    try:
        text = data.decode(json.detect_encoding(data))  # tells UTF-8, -16 and -32 apart, with or without a BOM
    except UnicodeDecodeError:
        text = data.removeprefix(codecs.BOM_UTF8).decode("cp1252", errors="replace")
    return text.lstrip("\ufeff").rstrip("\0\x1a")  # C programs write the terminator too


def _method(text: str) -> Method | None:
    return "entropy" if "entropy" in text.lower() else "minmax" if "minmax" in text.lower() else None


def _check_last_line(number: int, line: str) -> None:
    """Detect a truncated file. Hex numbers are not padded, so half a number would be read as a tiny scale."""
    if re.search(r":\s*[1-9a-fA-F][0-9a-fA-F]{0,6}$", line):
        raise InvalidCalibrationError(
            f"Line {number} of the calibration table, {line[-80:]!r}, ends in the middle of a scale. "
            "The file is truncated; copy it again."
        )


def _ort_text_entry(number: int, line: str) -> _Entry:
    *name, value = line.rsplit(maxsplit=1)
    if name and name[0].endswith(":") and re.fullmatch("[0-9a-fA-F]{1,8}", value):
        raise InvalidCalibrationError(
            f"Line {number} of the calibration table is in TensorRT's form, but the table has no header. "
            "Begin it with a line such as TRT-101601-EntropyCalibration2."
        )
    if not name or (amax := _decimal(value)) is None:
        raise InvalidCalibrationError(
            f"Line {number} of the calibration table is {line[:80]!r}; expected '<tensor> <largest value>', or a "
            f"first line such as TRT-101601-EntropyCalibration2. {_GIVE_A_TABLE}"
        )
    return f"line {number}", name[0], _scale(amax)


def _flatbuffers_entries(data: bytes) -> Iterator[_Entry]:
    for number, (name, value) in enumerate(read_pairs(data), start=1):
        if (amax := _decimal(value)) is None:
            raise InvalidCalibrationError(
                f"The calibration table gives {value[:80]!r} for tensor {name[:200]!r}; expected a number. "
                f"{_GIVE_A_TABLE}"
            )
        yield f"entry {number}", name, _scale(amax)


def _read_json(text: str) -> SuppliedTable:
    try:
        # Objects are kept as tuples of pairs, since a dict would hide a tensor that is listed twice.
        pairs = json.loads(text, object_pairs_hook=tuple, parse_int=float)
        method = None
        if (fields := dict(pairs)).get("CLS") == "TensorsData":
            pairs, method = fields.get("data"), _method(str(fields.get("calibration_method")))
        pairs = pairs if isinstance(pairs, tuple) else ()
        _check_count(len(pairs), MAX_ENTRIES, "entries")
        entries = [
            (f"entry {number}", name, _json_scale(name, value)) for number, (name, value) in enumerate(pairs, start=1)
        ]
    except json.JSONDecodeError as error:
        raise InvalidCalibrationError(
            f"Line {error.lineno}, column {error.colno} of the calibration table is not valid JSON: {error.msg}. "
            "Correct it, or copy the file again."
        ) from error
    except RecursionError as error:
        raise InvalidCalibrationError(f"The calibration table is nested too deeply. {_GIVE_A_TABLE}") from error
    return SuppliedTable(_collect(entries), "json", method)


def _json_scale(name: str, value: Any) -> float:
    bounds = [dict(value).get(end, ()) for end in ("lowest", "highest")] if isinstance(value, tuple) else value
    numbers = [_json_bound(bound) for bound in bounds] if isinstance(bounds, list) else []
    if len(numbers) != 2 or None in numbers:
        raise InvalidCalibrationError(
            f'The calibration table has no range for {name[:200]!r}; expected {{"<tensor>": [min, max], ...}}. '
            f"{_GIVE_A_TABLE}"
        )
    sizes = [abs(number) for number in numbers if number is not None]
    return math.nan if any(map(math.isnan, sizes)) else _scale(max(sizes))


def _json_bound(value: Any) -> float | None:
    if isinstance(value, tuple):  # how ONNX Runtime writes a NumPy array
        value = dict(value).get("data", ())
    while isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, str):
        return _decimal(value)
    return math.nan if value is None else value if isinstance(value, float) else None


def _decimal(text: str) -> float | None:
    found = _DECIMAL.fullmatch(text.strip().lower())
    return float(found[0]) if found else None


def _scale(amax: float) -> float:
    return _float32(abs(amax) / _INT8_MAX)  # ONNX Runtime writes a tensor's highest value, which may be negative


def _float32(value: float) -> float:
    try:
        return float(struct.unpack(">f", struct.pack(">f", value))[0])
    except OverflowError:
        return math.copysign(math.inf, value)


def _collect(entries: Iterable[_Entry]) -> dict[str, float]:
    found: dict[str, tuple[str, float]] = {}
    for count, (place, tensor, scale) in enumerate(entries, start=1):
        _check_count(count, MAX_ENTRIES, "entries")
        if not tensor:  # ONNX's name for an input that is left out, which TensorRT's form cannot write
            continue
        first_place, first = found.setdefault(table_name(tensor), (place, scale))
        if first != scale and not (math.isnan(first) and math.isnan(scale)):
            raise InvalidCalibrationError(
                f"The calibration table gives tensor {tensor[:200]!r} two scales: {first:.9g} at {first_place} and "
                f"{scale:.9g} at {place}. Remove one of them."
            )
    if not found:
        raise InvalidCalibrationError(f"The calibration table lists no tensors. {_GIVE_A_TABLE}")
    return {name: scale for name, (_, scale) in found.items()}

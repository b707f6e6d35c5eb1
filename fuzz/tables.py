"""Fuzzes the calibration table reader: any input must raise a trtcache error, or round-trip through every format."""

import contextlib
import json

from harness import fuzz, instrumented

with instrumented("trtcache_calibration"):
    from trtcache.errors import TrtcacheError
    from trtcache_calibration.tables.formats import read_table, write_table
    from trtcache_calibration.tables.text import parse_table

HEADER = "TRT-8601-EntropyCalibration2"
FORMS = ("tensorrt", "json", "ort")
WORDS = [
    "\r\n",
    "\ufeff",
    "//",
    "```",
    "nan",
    "inf",
    "1e999",
    "null",
    "NaN",
    "0x",
    ": ",
    "\\ud800",
    "7f800000",
    "[[1]]",
]


def seeds():
    tables = [write_table({"x": 0.5, "a:0": 1e-3, "é\n": 0}, form, HEADER) for form in FORMS]
    ranges = {"x": {"lowest": {"data": [-1.0], "CLS": "numpy.array"}, "highest": "2"}}
    wrapped = json.dumps({"CLS": "TensorsData", "data": ranges, "calibration_method": "MinMax"})
    return [*tables, tables[0].decode().encode("utf-16"), wrapped.encode(), b"x 1.5\ny -2e3\n"]


def target(data):
    with contextlib.suppress(TrtcacheError):
        parse_table(data.decode(errors="replace"))
    try:
        scales = read_table(data).scales
    except TrtcacheError:
        return
    for form in FORMS:
        assert read_table(write_table(scales, form, HEADER)).scales.keys() == scales.keys(), form


if __name__ == "__main__":
    fuzz(target, seeds(), words=WORDS)

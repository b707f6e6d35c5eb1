import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.models import sample
from trtcache.errors import InvalidCalibrationError
from trtcache_calibration.tables.text import format_table, parse_table, table_name


@pytest.mark.parametrize(("method", "algorithm"), [("minmax", "MinMaxCalibration"), ("entropy", "EntropyCalibration2")])
def test_writes_tensorrts_text_form(method, algorithm):
    text = format_table({"input:0": 1 / 127, "dead": 0.0, "mask": math.inf}, method)
    assert text == f"TRT-101601-{algorithm}\ninput:0: 3c010204\ndead: 0\nmask: 7f800000\n"


@pytest.mark.parametrize("header", ["TRT-8XXX-EntropyCalibration2 ", "1"])
def test_reads_tables_from_other_tools(header):
    text = f"\ufeff{header}\r\n\r\na::b: c #1: 3F800000 \r\nzero: 0\r\n\r\n"
    assert parse_table(text) == {"a::b: c #1": 1.0, "zero": 0.0}


@settings(derandomize=True, database=None, deadline=None)
@given(st.text(min_size=1), st.floats(min_value=0, width=32))
def test_any_name_and_scale_survive_a_round_trip(name, scale):
    text = format_table({name: scale}, "entropy")
    assert len(text.splitlines()) == 2
    assert parse_table(text) == {table_name(name): scale}


@pytest.mark.parametrize("scales", [(1.0, 2.0), (2.0, 1.0)])
def test_the_larger_scale_wins_where_escaped_names_collide(scales):
    text = format_table(dict(zip(["a\nb", "a\\nb"], scales, strict=True)), "minmax")
    assert parse_table(text) == {"a\\nb": 2.0}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "header"),
        ("x: 3f800000\n", "header"),
        ("1\n\nx: 0.5\n", "Line 3 .*'x: 0.5'"),
        ("1\nx: 3f8000000\n", "Line 2"),
        ("1\nx 3f800000\n", "Line 2"),
    ],
)
def test_refuses_what_is_not_a_table(text, message):
    with pytest.raises(InvalidCalibrationError, match=message):
        parse_table(text)


def test_rewrites_the_entries_of_a_real_table_unchanged():
    text = sample("pairs/conv3x3_trt7000/tensorrt.cache").read_text()
    assert format_table(parse_table(text), "entropy").splitlines()[1:] == text.splitlines()[1:]

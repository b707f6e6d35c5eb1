import shlex

import pytest

from trtcache.errors import InvalidOptionsError
from trtcache_service.cli.flags.options import dim_flags, parse_dims, parse_labels, parse_profiles, shape_flags


@pytest.mark.parametrize(
    ("flag", "name", "bounds"),
    [
        ("x=1x3", "x", ([1, 3], [1, 3], [1, 3])),
        ("onnx::Conv_1=0X3, 8X3", "onnx::Conv_1", ([0, 3], [8, 3], [8, 3])),
        ("a=b,c:0=1,2,3", "a=b,c:0", ([1], [2], [3])),
        ("it's $(x)=-1x4", "it's $(x)", ([-1, 4], [-1, 4], [-1, 4])),
    ],
)
def test_shapes_and_the_way_back(flag, name, bounds):
    profile = {name: dict(zip(("min", "opt", "max"), bounds, strict=True))}
    assert parse_profiles([flag], []) == [profile]
    assert parse_profiles(shlex.split(shape_flags(profile))[1:], []) == [profile]


def test_each_profile_flag_adds_a_profile():
    assert parse_profiles([], ['{"x": [1]}', '{"x": [2]}']) == [{"x": [1]}, {"x": [2]}]
    assert parse_profiles([], []) is None


@pytest.mark.parametrize("flags", [["x:1x3"], ["=1"], ["x="], ["x=1,2,3,4"], ["x=1.5"], ["x=1", "x=2"]])
def test_bad_shapes_are_refused(flags):
    with pytest.raises(InvalidOptionsError, match="--shape"):
        parse_profiles(flags, [])


def test_dims_and_the_way_back():
    dims = {"batch": [1, 1, 4], "past + $(x)": [0, 9], "a=b": [7]}
    assert parse_dims(shlex.split(dim_flags(dims))[1::2]) == dims


@pytest.mark.parametrize("flags", [["batch"], ["=1"], ["b=1x2"], ["b=1,2,3,4"], ["b=MIN,MAX"], ["b=1", "b=2"]])
def test_bad_dims_are_refused(flags):
    with pytest.raises(InvalidOptionsError, match="--dim"):
        parse_dims(flags)


def test_a_label_needs_a_value():
    with pytest.raises(InvalidOptionsError, match="NAME=VALUE"):
        parse_labels(["team"])

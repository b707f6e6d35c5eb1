"""Profiles against a model's inputs."""

import json
import re

import pytest

from tests.cache.graph.models import parse, summary_of
from tests.cache.keys.specs import dense, spec
from trtcache.errors import InvalidOptionsError, ProfileRequiredError, TooLargeError

ROWS = dense()
PAIR = summary_of(parse("g (float[n, 4] a, float[n, ?] b) => (y) { y = Add(a, b) }"))
RESHAPE = summary_of(parse("g (float[12] x, int64[2] shape) => (y) { y = Reshape(x, shape) }"))
UNRANKED = summary_of(parse("g (float[] x) => (y) { y = Neg(x) }"))


def normalised(summary, *profiles):
    return spec(summary, {"profiles": profiles}).key_parts["options"].get("profiles")


@pytest.mark.parametrize(
    ("summary", "profiles", "missing", "message"),
    [
        (PAIR, [], ["a", "b"], "'n' (axis 0 of 'a' and axis 0 of 'b'); input 'b' [n, ?] (dynamic: axis 0, axis 1)"),
        (PAIR, [{"a": [32, 4]}], ["b"], "profiles[0] gives no range for input 'b'"),
        (ROWS, [{"x": [1, 4]}, {}], ["x"], "profiles[1] gives no range for the dimension 'batch'"),
        (RESHAPE, [], ["shape"], "the values of input 'shape', which is used as a shape"),
        (UNRANKED, [], ["x"], "the profile sets its rank too"),
    ],
)
def test_a_missing_range_is_named_with_options_to_fill_in(summary, profiles, missing, message):
    with pytest.raises(ProfileRequiredError, match=re.escape(message)) as caught:
        normalised(summary, *profiles)
    assert caught.value.extra["inputs"] == missing
    for template in (caught.value.detail.partition("numbers: ")[2], json.dumps(caught.value.extra["example"])):
        filled = json.loads(re.sub(r'"(MIN|OPT|MAX)\w*"', "4", template))
        if len(profiles) == 1:
            filled["profiles"][0] |= profiles[0]
        assert spec(summary, filled).profiles[0].keys() >= set(missing)


def test_input_names_are_taken_exactly():
    names = ["input:0", "onnx::Conv_1", "X", "x"]
    declared = ", ".join(f'float[?] "{name}"' for name in names)
    summary = summary_of(parse(f"g ({declared}) => (y) {{ y = Neg(x) }}"))
    profile = {name: [size] for size, name in enumerate(names)}
    assert {name: it["max"] for name, it in normalised(summary, profile)[0].items()} == profile


def test_a_shape_input_takes_value_ranges():
    values = {"min": [-1, 2], "opt": [3, 4], "max": [6, 12]}
    assert normalised(RESHAPE, {"shape": values, "x": [12]}) == [{"shape": values}]


def test_numbers_that_may_be_values_count():
    summary = summary_of(parse("g (float[9] x, int64[1] k) => (y) { y, at = TopK(x, k) }"))
    assert normalised(summary, {"k": [3]}) == [{"k": {"min": [3], "opt": [3], "max": [3]}}]


def test_opt_defaults_to_max_and_a_min_of_zero_is_kept():
    assert normalised(ROWS, {"x": {"min": [0, 4], "max": [8, 4]}}) == [
        {"x": {"min": [0, 4], "opt": [8, 4], "max": [8, 4]}}
    ]
    assert normalised(ROWS, {"x": {"min": [0, 4], "opt": [0, 4], "max": [8, 4]}})[0]["x"]["opt"] == [0, 4]


def test_spellings_of_one_profile_give_one_key():
    spelled = {"min": [2, 4], "opt": [2, 4], "max": [2, 4]}
    profiles = [{"a": [2, 4], "b": [2, 4]}, {"b": spelled, "a": {"MIN": [2, 4], "max": [2, 4]}}]
    assert len({spec(PAIR, {"profiles": [profile]}).key for profile in profiles}) == 1


def test_a_profile_that_repeats_fixed_shapes_has_no_effect():
    assert spec(dense(1), {"profiles": [{"x": [1, 4]}]}).key == spec(dense(1)).key


@pytest.mark.parametrize(
    ("summary", "profiles", "message"),
    [
        (ROWS, [{"x": {"min": [1, 4], "opt": [9, 4], "max": [8, 4]}}], "axis 0 has min 1, opt 9 and max 8"),
        (ROWS, [{"x": {"min": [1], "max": [8, 4]}}], "differ in length"),
        (ROWS, [{"x": [4]}], "it has 1 axes. Give 2 numbers"),
        (ROWS, [{"x": [1, 5]}], "axis 1 is fixed at 4"),
        (ROWS, [{"x": [-1, 4]}], "axis 0 is -1"),
        (ROWS, [{"x:0": [1, 4]}], "names 'x:0', which is no input of the model. Its inputs are 'x'"),
        (RESHAPE, [{"shap": [3, 4]}], "Did you mean 'shape'?"),
        (RESHAPE, [{"shape": [2]}], "it needs 2 numbers and has 1"),
        (PAIR, [{"a": [2, 4], "b": [3, 4]}], "axis 0 of 'a' and axis 0 of 'b' both 'n'"),
        (UNRANKED, [{"x": [1]}, {"x": [1, 1]}], "different ranks"),
    ],
)
def test_a_range_that_does_not_fit_is_refused(summary, profiles, message):
    with pytest.raises(InvalidOptionsError, match=re.escape(message)):
        normalised(summary, *profiles)


def test_a_max_shape_may_be_a_tebibyte_and_no_more():
    assert normalised(ROWS, {"x": {"min": [1, 4], "max": [2**36, 4]}})
    with pytest.raises(TooLargeError, match=r"max in profiles\[0\], input 'x' has at least 1,099,511,627,792 bytes"):
        normalised(ROWS, {"x": {"min": [1, 4], "max": [2**36 + 1, 4]}})
    with pytest.raises(TooLargeError, match="65 axes; the limit is 64"):
        normalised(UNRANKED, {"x": [1] * 65})

"""Profiles by dimension name and by glob, and the error that asks for them."""

import re

import pytest
from onnx import TensorProto, helper

from tests.cache.graph.models import summary_of
from tests.cache.keys.specs import dense, spec
from trtcache.errors import InvalidOptionsError, ProfileRequiredError
from trtcache.io_formats import resolve_formats
from trtcache.keys.axis_expressions import axis_expression
from trtcache.options import DimRange


def with_inputs(shapes):
    inputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in shapes.items()]
    output = helper.make_tensor_value_info("y", TensorProto.FLOAT, None)
    graph = helper.make_graph([helper.make_node("Sum", list(shapes), ["y"])], "g", inputs, [output])
    return summary_of(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=10))


CACHE = [f"past.{layer}.{kind}" for layer in range(30) for kind in ("key", "value")]
DECODER = with_inputs(
    {"ids": ["batch", "sequence"], "mask": ["batch", "past + sequence"], "flag": [1]}
    | dict.fromkeys(CACHE, ("batch", 3, "past", 64))
)
DIMS = {"batch": [1, 1, 4], "past": [0, 256, 1536], "sequence": 128}
PAST = {"min": [1, 3, 0, 64], "opt": [1, 3, 256, 64], "max": [4, 3, 1536, 64]}
IDS = {"min": [1, 128], "opt": [1, 128], "max": [4, 128]}
LONG = {"ids": IDS, "mask": {"min": [1, 128], "opt": [1, 384], "max": [4, 1664]}} | dict.fromkeys(CACHE, PAST)


@pytest.mark.parametrize(
    "options",
    [
        {"dims": DIMS},
        {"profiles": [{"ids": IDS, "mask": LONG["mask"], "past.*": PAST}]},
        {"profiles": [{"ids": IDS, "*": PAST, "m?sk": LONG["mask"]}]},
        {"profiles": [{"past.*": PAST}], "dims": {"sequence": [128, 128]}},
    ],
)
def test_shorthand_has_the_key_of_the_long_form(options):
    assert spec(DECODER, options).key == spec(DECODER, {"profiles": [LONG]}).key


def test_an_entry_wins_over_dims_and_an_exact_name_over_a_glob():
    narrow, wide = (PAST | {"max": [4, 3, size, 64]} for size in (512, 2048))
    first, second = spec(DECODER, {"dims": DIMS, "profiles": [{"past.1.*": narrow, "past.1.key": wide}, {}]}).profiles
    assert [first[name].max[2] for name in ("past.0.key", "past.1.value", "past.1.key")] == [1536, 512, 2048]
    assert second["past.1.key"].max[2] == 1536


def test_two_sizes_are_min_and_max_and_a_formula_can_be_overridden():
    (profile,) = spec(DECODER, {"dims": DIMS | {"past + sequence": [128, 600]}}).profiles
    assert profile["mask"].model_dump() == {"min": [1, 128], "opt": [1, 600], "max": [4, 600]}


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("a+b", (5, 10, 24)),
        ("2*a + 1", (9, 17, 33)),
        ("((a - 1)//2) + 1", (2, 4, 8)),
        ("a - b", (0, 6, 15)),
        ("a / 2", (2, 4, 8)),
        ("Max(6, floor(a/3)*4)", (6, 8, 20)),
        ("CeilToInt(IntTrueDiv(a, 3))", (2, 3, 6)),
        ("-b + a**2", (8, 62, 255)),
        ("8*((a + 7)//8) - a + 1", (1, 1, 8)),
        ("Mod(a, 4) + 1", (1, 1, 4)),
        ("PythonMod(-a, b)", (0, 0, 7)),
        ("(a - b) % 7", (0, 6, 6)),
        ("Abs(a - 2*b - 1)", (0, 3, 13)),
        ("a*(20 - a)", (64, 96, 100)),
        ("TruncToInt(1.50000000000000*ToFloat(a))", (6, 12, 24)),
        ("CleanDiv(a*b, b)", (4, 8, 16)),
        ("a // (b - 3)**2", None),
        *((it, None) for it in ("a / 3", "a // (b - 1)", "b - a", "a + c", "floor(a, b)", "((a**3)**3)**3")),
    ],
)
def test_a_formula_is_worked_out(formula, expected):
    assert axis_expression(formula).range({"a": DimRange(4, 8, 16), "b": DimRange(1, 2, 8)}) == expected


@pytest.mark.parametrize(
    ("formula", "expected"),
    [("Mod(a, 4) + 1", (1, 1, 4)), ("a - a//2", (2, 4, 500_000)), ("a - b", (0, 6, 999_999)), ("a*b//b - a + 1", None)],
)
def test_a_wide_range_is_worked_out_in_few_steps_or_else_asked_for(formula, expected):
    model = with_inputs({"x": ["a", "b"], "z": [formula]})
    options = {"dims": {"a": [4, 8, 1_000_000], "b": [1, 2, 400]}}
    if expected:
        given = spec(model, options).profiles[0]["z"]
        assert (*given.min, *given.opt, *given.max) == expected
    else:
        with pytest.raises(ProfileRequiredError) as caught:
            spec(model, options)
        assert [it["name"] for it in caught.value.extra["dimensions"]] == [formula]


@pytest.mark.parametrize(
    "name",
    [
        "a",
        "p2o.DynamicDimension.0",
        "a b",
        "exit()",
        "__import__('os')",
        "a**b",
        "TruncToInt(0.333333333333333*a)",
        "9**9**9",
        "a[0]",
        "a\0",
        "(" * 150 + "a",
    ],
)
def test_other_text_is_a_plain_name(name):
    assert axis_expression(name) is None
    assert spec(with_inputs({"x": [name]}), {"dims": {name: 3}}).profiles[0]["x"].max == [3]


def test_the_error_asks_for_each_dimension_once_and_suggests_only_the_batch():
    with pytest.raises(ProfileRequiredError) as caught:
        spec(DECODER)
    error = caught.value
    assert len(error.detail) < 600
    assert not re.search(r"\d", error.detail.partition("numbers: ")[2].replace('"batch": [1, 1, 8]', ""))
    assert [(it["name"], it["is_batch"], it["suggested"], len(it["axes"])) for it in error.extra["dimensions"]] == [
        ("batch", True, [1, 1, 8], 62),
        ("sequence", False, None, 1),
        ("past", False, None, 60),
    ]
    assert error.extra["derived"] == [{"name": "past + sequence", "from": ["past", "sequence"]}]
    assert error.extra["example"]["profiles"][0]["ids"]["max"] == [8, "MAX_SEQUENCE"]


@pytest.mark.parametrize(
    ("shapes", "dims", "asked"),
    [
        ({"x": ["s0", 3, "s1", "s2"]}, {}, {"s0": True, "s1": False, "s2": False}),
        ({"x": ["frames", 80]}, {}, {"frames": False}),
        ({"x": ["time", "Batch"]}, {"time": 4}, {"Batch": True}),
        ({"x": [1, "length / 2"]}, {}, {"length / 2": False}),
        ({"x": [1, "a"], "z": [1, "a / 2"]}, {"a": 3}, {"a / 2": False}),
    ],
)
def test_what_is_asked_for_and_which_is_the_batch(shapes, dims, asked):
    with pytest.raises(ProfileRequiredError) as caught:
        spec(with_inputs(shapes), {"dims": dims})
    assert {it["name"]: it["is_batch"] for it in caught.value.extra["dimensions"]} == asked


def test_many_inputs_with_unnamed_axes_fit_on_a_screen():
    with pytest.raises(ProfileRequiredError, match=r"input 'past.\*.key' \[\?, 3, \?\]") as caught:
        spec(with_inputs(dict.fromkeys(CACHE, (None, 3, None))))
    assert len(caught.value.detail) < 600
    assert caught.value.extra["needs_profile"][0] == {"input": "past.0.key", "shape": [None, 3, None], "values": False}


@pytest.mark.parametrize(
    ("summary", "options", "message"),
    [
        (DECODER, {"dims": {"Batch": 1}}, "Did you mean 'batch'?"),
        (dense(1), {"dims": {"batch": 1}}, "fixed shapes, so leave dims out"),
        (with_inputs({"x": ["?"]}), {"dims": {"?": 1}}, "have no names"),
        *((DECODER, {"dims": {"batch": it}}, "dims.batch") for it in ([], [4, 1], -1, [1, 2, 3, 4], True, 1.5, None)),
        (DECODER, {"dims": DIMS, "profiles": [{"ids": [2, 128]}]}, "'mask' has its range from dims"),
        (DECODER, {"dims": DIMS, "profiles": [{"cache.*": PAST}]}, "matches no input of the model"),
        (DECODER, {"dims": DIMS, "profiles": [{"f*": [2]}]}, "axis 0 is fixed at 1"),
        (DECODER, {"dims": DIMS, "profiles": [{"past*": PAST, "*.key": [1, 3, 256, 64]}]}, "Make one glob narrower"),
        (with_inputs({"x": ["side", "side"]}), {"profiles": [{"x": [16, 32]}]}, "both 'side'"),
    ],
)
def test_shorthand_that_does_not_fit_is_refused(summary, options, message):
    with pytest.raises(InvalidOptionsError, match=re.escape(message)):
        spec(summary, options)


def test_a_placeholder_changes_the_key_only_where_a_tie_would_change_the_engine():
    def keys(shapes, entry):
        return len({spec(with_inputs({"x": shape}), {"profiles": [{"x": entry}]}).key for shape in shapes})

    ranged = {"min": [1, 1, 1, 1], "max": [8, 8, 8, 8]}
    assert keys([["?", "?", "n", "n"], ["n", "n", "?", "?"], ["m", "m", "n", "n"]], ranged) == 3
    assert keys([["?", "?", "n", "n"], ["m", "m", "n", "n"]], [8, 8, 4, 4]) == 1
    assert keys([["?", "a", "b", "c"], ["n", "a", "b", "c"]], ranged) == 1


def test_globs_in_formats():
    def key(**builder):
        return spec(DECODER, {"dims": DIMS, "builder": builder}).key

    assert key(input_formats={"past.*": "fp16"}) == key(input_formats=dict.fromkeys(CACHE, "fp16"))
    assert key(output_formats={"p.*": "fp16", "y": "linear"}) == key(output_formats={"p.*": "fp16"})
    assert key(output_formats={"p.*": "fp16", "p.0": "linear"}) != key(output_formats={"p.*": "fp16"})
    assert key(output_formats={"y[0]": "fp16", "y[1]": "linear"}) == key(output_formats={"y[0]": "fp16"})
    given = {"*": "bf16", "p.*": "fp16", "p.0": "linear"}
    formats = resolve_formats(given, dict.fromkeys(["y", "p.0", "p.1"], "float32"), "builder.output_formats")
    assert {name: it.dtype for name, it in formats.items()} == {"y": "bf16", "p.1": "fp16"}

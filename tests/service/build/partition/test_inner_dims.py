"""Sizes that depend on data, and nodes that build only at fixed sizes."""

import numpy as np
import onnx_ir as ir
import pytest

from tests.service.build.partition.helpers import assert_same_outputs, floats, layout, loaded, parsed, run, support_of
from tests.support.server import problem
from trtcache.options import DimRange, ShapeRange
from trtcache_service.build.partition.inner_dims import without_added_zeros
from trtcache_service.build.partition.split import split
from trtcache_service.build.tensorrt.trial_process import BuildFault

# As in a speech model, the first half decides how many frames the second half gets.
SPEECH = """(float[n,8] x) => (float[frames,64] y) {
    a = MatMul(x, w1)  b = Abs(a)  d = Ceil(b)  r = NonZero(d)
    c = Cast<to=1>(r)  rows = Transpose(c)  e = MatMul(rows, w2)  y = MatMul(e, w3)
}"""
OPTIONS = {"partition": True, "dims": {"n": [1, 4]}}


def speech():
    return parsed(SPEECH, w1=(8, 8), w2=(2, 64), w3=(64, 64))


def test_the_warning_names_the_axis_whose_range_puts_the_rest_in_an_engine(server):
    model = speech()
    without = server.build(model, OPTIONS)
    assert [it["kind"] for it in without["parts"]] == ["engine", "onnx"]
    assert [it["weight_bytes"] // 256 for it in without["parts"]] == [1, 66]
    (warning,) = without["warnings"]
    assert warning.startswith("99% of the weights stay ONNX, because the NonZero node 'R'")
    assert warning.endswith("as 'r[1]'.")

    ranged = server.build(model, OPTIONS | {"dims": {"n": [1, 4], "r[1]": [1, 20, 500]}})
    assert ([it["kind"] for it in ranged["parts"]], ranged["warnings"]) == (["engine", "onnx", "engine"], [])
    assert ranged["parts"][2]["profiles"] == [{"r": {"min": [2, 1], "opt": [2, 20], "max": [2, 500]}}]
    assert ranged["miss"]["changed"] == ["dims.r[1]"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dims": {"n": 1, "a[0]": 5}}, "no axis whose size depends on data"),
        ({"dims": {"n": 1, "r[1]": 5}, "partition": False}, "only with `partition`"),
    ],
)
def test_a_range_for_another_axis_is_refused(server, changes, message):
    assert message in problem(server.post(speech(), OPTIONS | changes), 422, "invalid_options")


def test_the_parts_give_the_models_outputs(tmp_path):
    model, profile = speech(), {"x": ShapeRange(min=[1, 8], max=[4, 8])}
    inner = {"r[1]": DimRange(1, 20, 500)}
    with support_of(loaded(model, tmp_path), tmp_path, profile=profile, inner_dims=inner) as support:
        parts = split(support, tmp_path, tmp_path / "parts", profiles=[profile])
    assert layout(parts) == "A B D | (R) | C E ROWS Y"
    assert_same_outputs(model, parts, x=floats(3, 8))


def test_only_a_sum_with_zeros_of_its_own_shape_is_dropped(tmp_path):
    text = """(float[n,1] x, float[n,4] wide) => (float[n,4] y) {
        s = Shape(x)  zeros = ConstantOfShape(s)  a = Add(zeros, x)
        t = Shape(a)  ones = ConstantOfShape<value = float[1] {1}>(t)  b = Add(a, ones)
        u = Shape(wide)  more = ConstantOfShape(u)  y = Add(b, more)
    }"""
    model = without_added_zeros(loaded(proto := parsed(text), tmp_path))
    assert [node.name for node in model.graph if node.op_type in ("Add", "Shape")] == ["T", "B", "U", "Y"]
    feed = {"x": floats(2, 1), "wide": floats(2, 4)}
    np.testing.assert_array_equal(run(ir.to_proto(model), feed)["y"], run(proto, feed)["y"], strict=True)


def test_a_node_that_builds_only_at_fixed_sizes_stays_onnx(tmp_path, monkeypatch):
    model = parsed("(float[n,4,4] x) => (float[n] y) { a = Abs(x) b = Tanh(a) c = Neg(b) d = Tanh(c) y = Det(d) }")
    profile = {"x": ShapeRange(min=[1, 4, 4], max=[4, 4, 4])}
    with support_of(loaded(model, tmp_path), tmp_path, profile=profile) as support:
        really_build = support.trials.build

        def build(proto, settings):
            """Real cases depend on the TensorRT release, so this one makes Tanh refuse a range."""
            has_range = any(it.min != it.max for each in settings.profiles for it in each.values())
            is_refused = has_range and any(node.op_type == "Tanh" for node in proto.graph.node)
            return BuildFault("no range") if is_refused else really_build(proto, settings)

        monkeypatch.setattr(support.trials, "build", build)
        parts = split(support, tmp_path, tmp_path / "parts", profiles=[profile], min_nodes=1)
    assert layout(parts) == "A | (B) | C | (D Y)"
    assert "at fixed sizes" in parts[1].part.reasons[0].reason

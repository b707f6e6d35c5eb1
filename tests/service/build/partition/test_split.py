from itertools import pairwise

import numpy as np
import onnx
import pytest

from tests.service.build.partition.helpers import assert_same_outputs, floats, layout, parsed, saved_parts
from tests.support import models
from trtcache.errors import InvalidOptionsError, UnsupportedOperatorError

MIDDLE = """(float[n,20,20] x) => (float[n] y) {
    a = MatMul(x, w)  b = Tanh(a)  c = Mul(b, k)  d = Det(c)  e = Mul(d, k)  f = Atan(e)  y = Neg(f) }"""
BATCH = [{"x": {"min": [1, 20, 20], "opt": [4, 20, 20], "max": [8, 20, 20]}}]


def _ranges(saved):
    return [{name: (it.min, it.opt, it.max) for name, it in profile.items()} for profile in saved.part.profiles]


def test_det_in_the_middle(tmp_path):
    proto = parsed(MIDDLE, w=(20, 20), k=np.float32(0.5))
    parts = saved_parts(proto, tmp_path, [*BATCH, {"x": [16, 20, 20]}])
    assert layout(parts) == "A B C | (D) | E F Y"
    assert _ranges(parts[2]) == [{"d": ([1], [4], [8])}, {"d": ([16], [16], [16])}]
    assert [it.reason for it in parts[1].part.reasons] == ["TensorRT has no such operator"]
    for saved in parts:
        onnx.checker.check_model(saved.model, full_check=True)
    (tmp_path / "whole.onnx").unlink()
    assert_same_outputs(proto, parts, x=floats(3, 20, 20))


def test_the_same_model_gives_the_same_bytes(tmp_path):
    proto = parsed(MIDDLE, w=(20, 20), k=np.float32(0.5))
    first = saved_parts(proto, tmp_path / "first", BATCH)
    proto.producer_name = "another"
    proto.graph.initializer.reverse()
    second = saved_parts(proto, tmp_path / "second", BATCH)
    assert [it.model.read_bytes() for it in first] == [it.model.read_bytes() for it in second]


def test_a_supported_model_has_no_parts_and_one_with_no_engine_is_refused(tmp_path):
    assert saved_parts(models.dense(), tmp_path) == []
    proto = parsed("(float[2,2] x) => (float y) {a = Relu(x)  y = Det(a)}")
    with pytest.raises(UnsupportedOperatorError, match=r"'A' \(its group has fewer than 3 nodes.*Det node 'Y'"):
        saved_parts(proto, tmp_path)
    assert layout(saved_parts(proto, tmp_path, min_nodes=1)) == "A | (Y)"


def test_branches_and_skips_across_the_cut_make_no_more_parts(tmp_path):
    proto = parsed("""(float[3,3] x) => (float[3,3] y, float[3,3] b) {
        a = Relu(x)  b = Neg(a)  c = Exp(a)  d = Det(b)  e = Det(c)  f = Add(d, e)  g = Mul(f, a)  y = Add(g, x) }""")
    parts = saved_parts(proto, tmp_path)
    assert layout(parts) == "A B C | (D E) | F G Y"
    assert {it.name for it in parts[2].part.inputs} == {"d", "e", "a", "x"}
    assert_same_outputs(proto, parts, x=floats(3, 3))


def test_of_a_small_group_only_what_must_stays_onnx(tmp_path):
    proto = parsed("""(float[3,3] x) => (float[3,3] y) {
        a = Relu(x)  side = Exp(x)  d = Det(a)  e = Mul(d, side)  f = Neg(e)  y = Abs(f) }""")
    parts = saved_parts(proto, tmp_path)
    assert layout(parts) == "(A D) | E F SIDE Y"
    assert_same_outputs(proto, parts, x=floats(3, 3))


def test_constants_and_qdq_go_with_their_readers_and_do_not_count(tmp_path):
    text = """(float[4,4] x) => (float[4,4] y) {
        t = Transpose(w)  q = QuantizeLinear(x, s, z)  dq = DequantizeLinear(q, s, z)
        a = MatMul(dq, t)  b = Relu(a)  d = Det(b)  e = Mul(t, d)  y = MatMul(dq, e) }"""
    proto = parsed(text, w=(4, 4), s=np.float32(0.1), z=np.int8(0))
    parts = saved_parts(proto, tmp_path, min_nodes=2)
    assert layout(parts) == "A B DQ Q T | (D) | DQ E Q T Y"
    assert [it.part.node_count for it in parts] == [2, 1, 2]
    assert_same_outputs(proto, parts, x=floats(4, 4))


@pytest.mark.parametrize(("inner", "expected"), [("Det(b)", "A B | (I) | Y"), ("Neg(m)", "A B | (D) | I Y")])
def test_subgraphs_get_what_they_capture(tmp_path, inner, expected):
    text = f"""(bool c, float[3,3] x) => (float y) {{
        a = Relu(x)  b = Add(a, w)  d = Det(b)
        i = If(c) <then_branch = t () => (float o) {{ m = {"Neg(d)" if "Neg" in inner else "Neg(k)"}  o = {inner} }},
                   else_branch = e () => (float p) {{ s = Mul(a, w)  p = ReduceSum<keepdims=0>(s) }}>
        y = Abs(i) }}"""
    proto = parsed(text, w=(3, 3), k=np.float32(1))
    parts = saved_parts(proto, tmp_path, min_nodes=1)
    assert layout(parts) == expected
    for condition in (True, False):
        assert_same_outputs(proto, parts, c=np.array(condition), x=floats(3, 3))


def test_a_loops_results_have_shapes_where_they_do_not_change(tmp_path):
    text = """(float[3,3] x) => (float[3,3] y, float[?] z) {
        same, rows = Loop(count, "", x) <body = b (int64 i, bool go, float[3,3] s) => (bool on, float[3,3] t, float d) {
            on = Identity(go)  d = Det(s)  t = Tanh(s) }>
        y = Relu(same)  z = Relu(rows) }"""
    proto = parsed(text, count=np.int64(2))
    parts = saved_parts(proto, tmp_path, min_nodes=1)
    assert layout(parts) == "(SAME Z) | Y"
    assert_same_outputs(proto, parts, x=floats(3, 3))


def test_outputs_that_are_inputs_weights_or_listed_twice(tmp_path):
    text = """(float[3,3] x, float[2] unused) => (float[3,3] x, float y, float y, float[3,3] w, float[3,3] t) {
        t = Neg(w)  a = Add(x, t)  y = Det(a) }"""
    proto = parsed(text, w=(3, 3))
    parts = saved_parts(proto, tmp_path, min_nodes=1)
    assert [sorted(it.name for it in saved.part.outputs) for saved in parts] == [["a", "t"], ["w", "y"]]
    assert_same_outputs(proto, parts, x=floats(3, 3), unused=floats(2))


def test_the_boundary_moves_away_from_a_double(tmp_path):
    proto = parsed("""(float[3,3] x) => (float[?] y) {
        a = Relu(x)  b = Cast<to=11>(a)  c = Neg(b)  u = Unique(c)  s = ReduceSum(u)
        f = Cast<to=1>(s)  y = Neg(f) }""")
    parts = saved_parts(proto, tmp_path, min_nodes=1)
    assert layout(parts) == "A | (B C F S U) | Y"
    assert "'c' is float64" in {it.node: it.reason for it in parts[1].part.reasons}["C"]
    assert_same_outputs(proto, parts, x=floats(3, 3))


def test_shape_arithmetic_is_done_again_in_the_part_that_needs_it(tmp_path):
    text = """(float[n,m,2,2] x) => (float[?,?,?] y) {
        s = Shape(x)  n = Gather(s, zero)  u = Unsqueeze<axes=[0]>(n)  t = Concat<axis=0>(u, rest)
        r = Reshape(x, t)  d = Det(x)  e = Reshape(d, t)  y = Concat<axis=1>(e, r) }"""
    proto = parsed(text, opset=11, zero=np.int64(0), rest=np.int64([-1, 1]))
    parts = saved_parts(proto, tmp_path, [{"x": {"min": [1, 2, 2, 2], "max": [4, 6, 2, 2]}}], min_nodes=1)
    assert layout(parts) == "(D) | E N R S T U Y"
    assert [(it.name, it.shape) for it in parts[1].part.outputs] == [("y", ["n", None, 1])]
    assert _ranges(parts[1])[0]["d"] == ([1, 2], [4, 6], [4, 6])
    assert_same_outputs(proto, parts, x=floats(3, 5, 2, 2))


def test_an_input_that_is_a_shape_keeps_its_range_of_values(tmp_path):
    proto = parsed("(float[2,2] x, int64[2] s) => (float[?,?] y) {d = Det(x)  e = Expand(d, s)  y = Relu(e)}")
    parts = saved_parts(proto, tmp_path, [{"s": {"min": [1, 2], "max": [3, 9]}}], min_nodes=1)
    assert _ranges(parts[1]) == [{"s": ([1, 2], [3, 9], [3, 9])}]
    assert_same_outputs(proto, parts, x=floats(2, 2), s=np.int64([2, 4]))


@pytest.mark.parametrize(
    ("nodes", "expected", "words"),
    [
        ("u = Unique(x)  a = Relu(u)  s = ReduceSum(a)", "(A S U) | Y", "sizes of 'u' do not follow"),
        (
            "u = Unique(x)  n = Shape(u)  m = Add(n, n)  e = Expand(one, m)  s = ReduceSum(e)",
            "(E M N S U) | Y",
            "values of 'n', which decide a shape,",
        ),
    ],
)
def test_shapes_that_depend_on_data_are_never_guessed(tmp_path, nodes, expected, words):
    proto = parsed(f"(float[n] x) => (float[1] y) {{ {nodes}  y = Neg(s) }}", one=np.float32([1]))
    parts = saved_parts(proto, tmp_path, [{"x": {"min": [1], "max": [9]}}], min_nodes=1)
    assert layout(parts) == expected
    assert any(words in it.reason for it in parts[0].part.reasons)
    assert_same_outputs(proto, parts, x=np.float32([1, 2, 2, 5]))


def test_a_size_that_leaves_the_range_between_the_bounds_gets_no_profile(tmp_path):
    text = """(float[n,2,2] x) => (float[1] y) {
        n = Shape<end=1>(x)  m = Mod(n, four)  c = Slice(x, zero, m, zero)
        d = Det(c)  s = ReduceSum(d)  y = Neg(s) }"""
    proto = parsed(text, four=np.int64([4]), zero=np.int64([0]))
    parts = saved_parts(proto, tmp_path, [{"x": {"min": [1, 2, 2], "max": [9, 2, 2]}}], min_nodes=1)
    assert layout(parts) == "C M N | (D S) | Y"
    assert "do not grow with" in parts[1].part.reasons[1].reason


def test_a_profile_that_the_model_cannot_run_at_is_refused(tmp_path):
    proto = parsed("(float[n,2,2] x) => (float[3] y) {d = Det(x)  y = Add(d, w)}", w=(3,))
    with pytest.raises(InvalidOptionsError, match=r"the opt of profiles\[0\]: Add node 'Y'"):
        saved_parts(proto, tmp_path, [{"x": {"min": [1, 2, 2], "max": [5, 2, 2]}}], min_nodes=1)


def test_a_tensor_of_unknown_type_never_passes_between_parts(tmp_path):
    text = """(float[2,2] x) => (float[2,2] y) <float[2,2] typed> {
        a = Relu(x)  typed, untyped = custom.Two(a)  b = Neg(typed)  y = custom.Join(b, untyped) }"""
    assert layout(saved_parts(parsed(text), tmp_path, min_nodes=1)) == "A | (B TYPED Y)"


def test_what_only_tensorrt_knows_gets_its_shapes_from_tensorrt(tmp_path):
    """As for a plugin: opset 17 has no Gelu, so neither ONNX nor ONNX Runtime can say what it gives."""
    proto = parsed("(float16[n,2,2] x) => (float16[?] y) {a = Gelu(x)  d = Det(a)  y = Neg(d)}")
    parts = saved_parts(proto, tmp_path, [{"x": {"min": [1, 2, 2], "max": [5, 2, 2]}}], min_nodes=1)
    assert (layout(parts), _ranges(parts[2])) == ("A | (D) | Y", [{"d": ([1], [5], [5])}])
    assert parts[0].part.outputs[0].dtype == "float16"


def _generated(seed):
    """Tensors are [n, 3, 3] throughout, so any can feed any node."""
    random = np.random.default_rng(seed)
    steps = [
        "{o} = Tanh({a})",
        "{o} = Sub({a}, {b})",
        "{o} = MatMul({a}, w)",
        "{o}t = Transpose(w)  {o} = Mul({a}, {o}t)",
        "{o}d = Det({a})  {o}u = Unsqueeze({o}d, axes)  {o} = Add({o}u, {b})",
        "{o}d = Det(w)  {o} = Mul({a}, {o}d)",
        "{o}s = Shape({a})  {o}f = Flatten({b})  {o} = Reshape({o}f, {o}s)",
        "{o}q = QuantizeLinear({a}, s, z)  {o} = DequantizeLinear({o}q, s, z)",
        "{o}q = QuantizeLinear({a}, s)  {o} = DequantizeLinear({o}q, s)",
        "{o}c = Cast<to=11>({a})  {o}u = Unique({o}c)  {o}m = ReduceMax({o}u)  {o}f = Cast<to=1>({o}m)"
        "  {o} = Min({o}f, {b})",
        "{o} = If(c) <then_branch = t () => (float[n,3,3] {o}t) {{ {o}t = Neg({a}) }},"
        " else_branch = e () => (float[n,3,3] {o}e) {{ {o}e = Add({b}, w) }}>",
    ]
    names, nodes = ["x", "first"], ["zero = Neg(x)  one = Exp(zero)  two = Sin(one)  first = Cos(two)"]
    for index in range(random.integers(4, 20)):
        a, b = random.choice(names[-5:], 2)
        nodes.append(steps[random.integers(len(steps))].format(o=f"v{index}", a=a, b=b))
        names.append(f"v{index}")
    outputs = ", ".join(f"float[n,3,3] {name}" for name in dict.fromkeys(["first", *random.choice(names, 3)]))
    text = f"(float[n,3,3] x, bool c) => (float[n] y, {outputs}) {{ {' '.join(nodes)}  y = Det({names[-1]}) }}"
    weights = {"w": floats(3, 3, seed=seed), "axes": np.int64([1, 2]), "s": np.float32(0.05), "z": np.int8(0)}
    return parsed(text, **weights), int(random.integers(1, 5))


@pytest.mark.parametrize("seed", range(25))
def test_generated_graphs(tmp_path, seed):
    proto, min_nodes = _generated(seed)
    parts = saved_parts(proto, tmp_path, [{"x": {"min": [1, 3, 3], "max": [4, 3, 3]}}], min_nodes=min_nodes)
    kinds = [it.part.kind for it in parts]
    assert all(one != other for one, other in pairwise(kinds))
    for saved in parts:
        if saved.part.kind == "engine":
            assert saved.part.node_count >= min_nodes
            assert not {"Det", "Unique"} & {node.op_type for node in onnx.load(saved.model).graph.node}
            assert "float64" not in {it.dtype for it in (*saved.part.inputs, *saved.part.outputs)}
    assert_same_outputs(proto, parts, x=floats(1 + seed % 4, 3, 3), c=np.array(seed % 3 == 0))

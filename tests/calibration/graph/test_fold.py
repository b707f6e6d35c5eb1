import numpy as np
import onnx
import onnx_ir as ir
import pytest

from tests.service.build.partition.helpers import analysed, floats, loaded, parsed, run, support_of
from tests.support import models
from trtcache.graph.summarise import graph_hash
from trtcache_calibration.graph import fold
from trtcache_calibration.graph.fold import fold_constants
from trtcache_service.build.model.saved_model import save_model
from trtcache_service.build.partition.analysis import analysis_of

CHAIN = """(float[n,20] x) => (float[n,20] y) {
    c = Cast<to=1>(stored)  s = Mul(c, scale)  t = Add(s, shift)  w = Transpose(t)
    same = Identity(x)  cast = Cast<to=1>(same)  y = MatMul(cast, w) }"""


def _chain():
    return parsed(CHAIN, stored=(floats(20, 20) * 20).astype(np.int8), scale=(20, 1), shift=(20,))


def _folded(proto, folder, **feed):
    """The folded model, which must give the same outputs on `feed`."""
    model = loaded(proto, folder)
    before = ir.to_proto(model)
    result = fold_constants(model, folder, folder / "scratch")
    after = ir.to_proto(result)
    assert ir.to_proto(model) == before
    assert (after.graph.input, after.graph.output) == (before.graph.input, before.graph.output)
    (path,) = save_model(result, folder, folder / "saved")
    for name, expected in run(proto, feed).items() if feed else ():
        # ONNX Runtime packs a stored weight, and then sums in another order.
        np.testing.assert_allclose(run(path, feed)[name], expected, rtol=1e-5, atol=1e-5, strict=True)
    return result


def _names(model):
    return " ".join(sorted(node.name for node in model.graph.all_nodes()))


def test_a_scale_and_shift_chain_becomes_one_weight_and_the_rest_keeps_its_names(tmp_path):
    result = _folded(_chain(), tmp_path, x=floats(3, 20))
    assert [(node.name, node.outputs[0].name) for node in result.graph] == [
        ("SAME", "same"),
        ("CAST", "cast"),
        ("Y", "y"),
    ]
    (weight,) = result.graph.initializers.values()
    assert (weight.name, weight.const_value.location) == ("w", "scratch/folded.data")


def test_names_and_value_info_make_no_difference(tmp_path):
    proto = _chain()
    other = models.renamed(proto)
    other.graph.value_info.append(models.tensor("other_t", [7]))
    for name, each in (("one", proto), ("again", proto), ("other", other)):
        _folded(each, tmp_path / name)
    one, again, other = (tmp_path / name / "saved" / "model.onnx" for name in ("one", "again", "other"))
    assert (one.read_bytes(), graph_hash(one)) == (again.read_bytes(), graph_hash(other))


@pytest.mark.parametrize(("batch", "left"), [(3, "Y"), ("n", "N S T U Y")])
def test_shape_arithmetic_is_folded_as_far_as_the_axes_are_fixed(tmp_path, batch, left):
    text = f"""(float[{batch},8] x) => (float[?,?,?] y) {{
        s = Shape(x)  n = Gather(s, zero)  c = Gather(s, one)  h = Div(c, two)
        u = Unsqueeze<axes=[0]>(n)  v = Unsqueeze<axes=[0]>(h)  t = Concat<axis=0>(u, v, rest)  y = Reshape(x, t) }}"""
    proto = parsed(text, opset=11, zero=np.int64(0), one=np.int64(1), two=np.int64(2), rest=np.int64([-1]))
    assert _names(_folded(proto, tmp_path, x=floats(3, 8))) == left


def test_the_amounts_of_a_pad_as_pytorch_exports_them(tmp_path):
    text = """(float[n,4] x) => (float[?,?] y) {
        z = ConstantOfShape<value=int64[1] {0}>(two)  c = Concat<axis=0>(given, z)  r = Reshape(c, pairs)
        s = Slice(r, last, first, zero, last)  t = Transpose(s)  p = Reshape(t, last)  y = Pad(x, p) }"""
    numbers = {"two": [2], "given": [1, 2], "pairs": [-1, 2], "last": [-1], "first": [-(2**63) + 1], "zero": [0]}
    result = _folded(parsed(text, **{name: np.int64(it) for name, it in numbers.items()}), tmp_path, x=floats(2, 4))
    assert (_names(result), result.graph.initializers["p"].const_value.numpy().tolist()) == ("Y", [0, 1, 0, 2])


@pytest.mark.parametrize("nodes", ["axes = Add(zero, one)  y = ReduceSum(x, axes)", "d = Det(w)  y = Mul(x, d)"])
def test_tensorrt_refuses_these_until_they_are_folded(tmp_path, nodes):
    proto = parsed(f"(float[2,3] x) => (float[?,?] y) {{{nodes}}}", zero=np.int64([0]), one=np.int64([1]), w=(2, 2))
    assert not analysed(proto, tmp_path).supported
    with support_of(_folded(proto, tmp_path, x=floats(2, 3)), tmp_path) as support:
        assert analysis_of(support).supported


def test_qdq_random_numbers_plugins_and_outputs_stay(tmp_path):
    text = """(float[4,4] x) => (float[4,4] y, float[4,4] n) <float[4,4] p> {
        t = Transpose(w)  q = QuantizeLinear(t, s, z)  dq = DequantizeLinear(q, s, z)  u = Transpose(dq)
        r = RandomNormalLike(w)  b = Bernoulli(w)  p = custom.Relu(w)  e = Plugin_TRT(w)  n = Neg(w)
        h = Shape(p)  k = Reshape(x, h)  y = Sum(k, u, r, b, p, e) }"""
    result = _folded(parsed(text, w=(4, 4), s=np.float32(0.1), z=np.int8(0)), tmp_path)
    assert _names(result) == "B DQ E H K N P Q R U Y"


def test_operators_mean_what_their_opset_says(tmp_path):
    text = "(float[2,2,2] x) => (float[2,2,2] y) {s = Softmax<axis=1>(w)  y = Add(x, s)}"
    assert _names(_folded(parsed(text, opset=11, w=(2, 2, 2)), tmp_path, x=floats(2, 2, 2))) == "Y"


def test_subgraphs_are_folded_but_what_a_loop_carries_is_no_constant(tmp_path):
    text = """(float[2] x) => (float[?] y) {
        g = Loop(count, "", w) <body = b (int64 i, bool go, float[?] s) => (bool on, float[?] t) {
            on = Identity(go)  k = Neg(w)  n = Size(s)  f = Cast<to=1>(n)  m = Mul(k, f)  t = Concat<axis=0>(s, m) }>
        r = ReduceSum(g)  y = Add(x, r) }"""
    assert _names(_folded(parsed(text, count=np.int64(3), w=(2,)), tmp_path, x=floats(2))) == "F G M N ON R T Y"


def test_a_row_of_a_large_table_can_settle_a_shape(tmp_path):
    text = """(float[6] x) => (int64[2] y) {
        g = Gather(table, row)  r = Reshape(x, g)  s = Shape(r)  y = Neg(s) }"""
    proto = parsed(text, table=np.tile(np.int64([2, 3]), (200, 1)), row=np.int64(7))
    assert _names(_folded(proto, tmp_path, x=floats(6))) == "Y"


def test_nothing_grows_without_bound(tmp_path, monkeypatch):
    text = """(float[1] x) => (float[?,?] y) {
        e = Expand(w, huge)  c = ConstantOfShape(huge)  a = Expand(w, fair)  b = Tile(w, fair)
        y = Concat<axis=0>(x, e, c, a, b) }"""
    proto = parsed(text, w=(1,), huge=np.int64([2**40]), fair=np.int64([1000]))
    assert _names(_folded(proto, tmp_path)) == "C E Y"
    monkeypatch.setattr(fold, "MAX_GROWTH", 1500)
    assert _names(_folded(proto, tmp_path)) == "B C E Y"


def test_a_node_that_cannot_be_computed_is_left_for_tensorrt_to_judge(tmp_path):
    text = "(float[1] x) => (float[1] y) {g = Gather(w, far)  y = Add(x, g)}"
    assert _names(_folded(parsed(text, w=(2,), far=np.int64([9])), tmp_path)) == "G Y"


@pytest.mark.parametrize(
    ("name", "shape", "most"),
    [("paddle2onnx_ppocr_cls", (1, 3, 32, 960), 0.95), ("cntk_mnist_op8_init_inputs", (1, 1, 28, 28), 0.95)],
)
def test_exported_models(tmp_path, name, shape, most):
    proto = onnx.load(models.sample(f"onnx/{name}.onnx"))
    model = loaded(proto, tmp_path)
    result = _folded(proto, tmp_path, **{model.graph.inputs[0].name: floats(*shape)})
    assert len(result.graph) < most * len(model.graph)

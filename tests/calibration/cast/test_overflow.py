import numpy as np
import pytest

from tests.calibration.cast_helpers import kept_results, lower, run
from tests.calibration.helpers import make_model, normal
from trtcache_calibration.cast import overflow
from trtcache_calibration.cast.simulation import simulate

LOWEST = np.finfo(np.float32).min
X = normal(4, 8)


def between_layers(nodes, opset=17, **constants):
    """`nodes` make `b` from `a`. `a` is the input `x`, through one layer, and another layer reads `b`."""
    arrays = {name: np.asarray(value, getattr(value, "dtype", np.float32)) for name, value in constants.items()}
    graph = f"(float[4, 8] x, bool[4, 8] on) => (float[4, 8] y) {{ a = MatMul(x, eye)  {nodes}  y = MatMul(b, w) }}"
    return make_model(graph, opset, eye=np.eye(8, dtype=np.float32), w=normal(8, 8, seed=1), **arrays)


def kept_and_checked(model, x=X, precision="fp16", **options):
    """Also asserts that the lowered model gives the original's answer."""
    result = lower(model, precision, **options)
    feed = {"x": x, "on": np.arange(32).reshape(4, 8) % 3 == 0}
    (expected,), (actual,) = run(model, feed), run(simulate(result.model), feed)
    assert np.isfinite(expected).all()
    assert np.abs(actual - expected).max() <= (0.005 if precision == "fp16" else 0.04) * np.abs(expected).max()
    return kept_results(result)


@pytest.mark.parametrize(("precision", "fill"), [("fp16", -1e12), ("fp16", LOWEST), ("bf16", LOWEST)])
def test_a_mask_stays_in_fp32_through_its_softmax(precision, fill):
    nodes = "f = Cast<to = 1>(on)  m = Mul(f, fill)  t = Identity(m)  s = Add(a, t)  b = Softmax(s)"
    assert kept_and_checked(between_layers(nodes, fill=fill), precision=precision) == {
        "m": overflow.LARGE_CONSTANT,
        "s": overflow.AFTER_LARGE_CONSTANT,
        "b": overflow.AFTER_LARGE_CONSTANT,
    }


def test_bf16_holds_a_constant_that_fp16_cannot():
    model = between_layers("s = Where(on, fill, a)  b = Softmax(s)", fill=-1e12)
    assert kept_and_checked(model, precision="bf16") == {}


def test_data_that_never_switched_the_mask_on_does_not_clear_it():
    model = between_layers("f = Cast<to = 1>(on)  m = Mul(f, fill)  s = Add(a, m)  b = Softmax(s)", fill=LOWEST)
    assert set(kept_and_checked(model, ranges={"a": 3, "f": 0, "m": 0, "s": 3, "b": 1})) == {"m", "s", "b"}


@pytest.mark.parametrize(
    "nodes",
    [
        "c = Mul(million, million)  fill = Neg(c)",
        "fill = Cast<to = 1>(double)",
        "fill = Cast<to = 1>(integer)",
        "fill = Constant<value = float {-1e12}>()",
        "size = Shape(a)  fill = ConstantOfShape<value = float[1] {-1e12}>(size)",
        "fill = Mul(thousand, minus_thousand)",
    ],
)
def test_large_constants_are_found_however_they_are_written(nodes):
    constants = {"million": 1e6, "thousand": 1e3, "minus_thousand": -1e3}
    model = between_layers(
        f"{nodes}  s = Where(on, fill, a)  b = Softmax(s)",
        double=np.float64(-1e12),
        integer=np.int64(-(10**12)),
        **constants,
    )
    assert set(kept_and_checked(model)) == {"b"}


@pytest.mark.parametrize(
    ("nodes", "kept"),
    [
        ("s = Mul(a, big)  b = Div(s, big)", {"s", "b"}),
        ("b = Clip(a, zero, big)", {"b"}),
        ("b = Min(a, big)", {"b"}),
        ("s = Sub(a, big)  t = Where(on, s, a)  b = Relu(t)", {"s", "b"}),
        ("s = Mul(a, big)  b = Clip(s, zero, one)", {"s", "b"}),
        ("s = Mul(a, big)  b = Relu(s)", {"s", "b", "y"}),
        ("s = Add(a, big)  b = Max(s, zero)", {"s", "b", "y"}),
    ],
)
def test_fp32_ends_where_the_value_is_back_in_range(nodes, kept):
    assert set(kept_and_checked(between_layers(nodes, big=1e9, zero=0, one=1))) == kept


def test_infinity_is_the_same_in_fp16():
    assert kept_and_checked(between_layers("s = Where(on, fill, a)  b = Softmax(s)", fill=-np.inf)) == {}


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("size", [1e-3, 1, 1000])
@pytest.mark.parametrize(
    ("nodes", "kept"),
    [
        (
            """m = ReduceMean<axes = [1]>(a)  c = Sub(a, m)  p = Pow(c, two)  v = ReduceMean<axes = [1]>(p)
               e = Add(v, eps)  d = Sqrt(e)  n = Div(c, d)""",
            "mcpvedn",
        ),
        (
            "p = Mul(a, a)  v = ReduceMean<axes = [1]>(p)  e = Add(v, eps)  d = Sqrt(e)"
            "  r = Div(one, d)  n = Mul(a, r)",
            "pvedrn",
        ),
        ("p = Mul(a, a)  v = ReduceMean<axes = [1]>(p)  e = Add(v, eps)  r = Pow(e, root)  n = Mul(a, r)", "pvern"),
        ("l = ReduceL2<axes = [1]>(a)  c = Clip(l, eps)  s = Shape(a)  e = Expand(c, s)  n = Div(a, e)", "lcn"),
        ("n = LayerNormalization(a, gain)", "n"),
    ],
)
def test_norms_stay_in_fp32_and_what_follows_does_not(nodes, kept, size, precision):
    model = between_layers(f"{nodes}  b = Mul(n, gain)", two=2, one=1, root=-0.5, eps=1e-12, gain=normal(8))
    assert set(kept_and_checked(model, X * size, precision)) == set(kept)


def test_an_epsilon_still_guards_against_zero():
    model = between_layers("r = Relu(a)  e = Add(r, eps)  b = Div(r, e)", eps=1e-9)
    assert kept_and_checked(model) == {"e": overflow.TINY_CONSTANT, "b": overflow.AFTER_EXTREME}


def test_a_bias_of_rounding_noise_is_not_an_epsilon():
    assert kept_and_checked(between_layers("b = Add(a, bias)", bias=normal(8) * 1e-9)) == {}


def test_tiny_weights_stay_with_what_scales_their_result_up():
    nodes = "t = MatMul(a, tiny)  b = BatchNormalization(t, gain, zeros, zeros, ones)"
    model = between_layers(nodes, tiny=normal(8, 8) * 1e-8, gain=[1e4] * 8, zeros=[0] * 8, ones=[1] * 8)
    assert set(kept_and_checked(model)) == {"t", "b"}


def test_a_hand_written_softmax():
    model = between_layers("e = Exp(a)  s = ReduceSum(e, axes)  b = Div(e, s)", axes=np.int64([1]))
    assert set(kept_and_checked(model, np.round(X * 15))) == {"e", "s", "b"}


def test_the_logarithm_of_a_probability():
    kept = kept_and_checked(between_layers("p = Softmax(a)  b = Log(p)"), np.round(X * 10))
    assert kept["p"] == overflow.BEFORE_LOG


def test_a_square_on_a_residual_path_does_not_hold_the_rest():
    model = between_layers("p = Mul(a, a)  r = Add(a, p)  m = MatMul(r, w)  b = Add(r, m)")
    assert set(kept_and_checked(model)) == {"p", "r"}


def test_a_layer_takes_a_square_only_where_data_shows_that_it_fits():
    model = between_layers("b = Mul(a, a)")
    assert set(kept_and_checked(model)) == {"b", "y"}
    assert set(kept_and_checked(model, ranges={"b": 9.0})) == {"b"}


@pytest.mark.parametrize(
    ("length", "ranges", "is_kept"), [(49, None, False), (49, {"x": 1e3}, True), (5000, None, True), ("n", None, True)]
)
def test_long_sums_stay_in_fp32(length, ranges, is_kept):
    model = make_model(f"(float[n, 2, {length}] x) => (float[n, 2, 1] y) {{ y = GlobalAveragePool(x) }}")
    assert list(lower(model, ranges=ranges).kept.values()) == [overflow.LARGE_SUM] * is_kept


@pytest.mark.parametrize("seen", [3e4, 1e5, np.inf, np.nan])
def test_a_range_near_the_limit_keeps_its_producer_and_its_readers(seen):
    model = between_layers("s = Mul(a, k)  b = Div(s, k)", k=1000)
    assert kept_and_checked(model, X * 100, ranges={"s": seen}) == dict.fromkeys("sb", overflow.LARGE_RANGE)
    assert lower(model, ranges={"s": 1e3}).kept == {}


def test_a_range_near_zero():
    model = between_layers("s = Div(a, k)  b = Mul(s, k)", k=1e4)
    assert kept_and_checked(model, X / 100, ranges={"s": 3e-6}) == dict.fromkeys("sb", overflow.TINY_RANGE)
    assert lower(model, ranges={"s": 0.0}).kept == {}


def test_a_large_value_is_followed_out_of_a_branch():
    nodes = """flag = Constant<value = bool {1}>()
               s = If(flag) <then_branch = t () => (float[4, 8] p) { p = Where(on, fill, a) },
                             else_branch = e () => (float[4, 8] q) { q = Relu(a) }>
               b = Softmax(s)"""
    assert set(kept_and_checked(between_layers(nodes, fill=-1e12))) == {"b"}

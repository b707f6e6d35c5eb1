"""Smoothing, better rounding, FP8 and INT4, judged on samples that they were not fitted to."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from tests.calibration.helpers import make_dataset, make_model, normal, run_model
from trtcache.errors import InvalidOptionsError
from trtcache_calibration.cast.simulation import simulate
from trtcache_calibration.quantize.prequantized import count_layers, read_scales

WARN = {"on_miss": "warn"}
GAINS = np.where(np.arange(32) % 16 == 3, 200, 1).astype(np.float32)  # Two channels are outliers.
LAYERS = {  # The operator, the shape of its weights, their axis of input channels, and the shape of a sample.
    "matmul": ("MatMul(x, w)", (32, 24), 0, (6, 32)),
    "gemm": ("Gemm<transB = 1>(x, w, b)", (24, 32), 1, (32,)),
    "scaled gemm": ("Gemm<alpha = 2.0, beta = 0.5>(x, w, b)", (32, 24), 0, (32,)),
    "pointwise": ("Conv(x, w, b)", (24, 32, 1, 1), 1, (32, 5, 5)),
    "padded": ("Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x, w)", (24, 32, 3, 3), 1, (32, 5, 5)),
    "dilated 1d": ("Conv<dilations = [2]>(x, w)", (24, 32, 3), 1, (32, 9)),
    "grouped": ("Conv<group = 2>(x, w)", (24, 16, 2, 2), 1, (32, 4, 4)),
}


def with_outliers(kind):
    """One layer, its samples and unseen samples. The outlier channels have small weights, and all have an offset."""
    operator, shape, axis, sample = LAYERS[kind]
    weights = normal(*shape, seed=1) / GAINS[: shape[axis]].reshape(-1, *[1] * (len(shape) - axis - 1))
    dims, free = ", ".join(map(str, sample)), ", ?" * len(sample)
    model = make_model(f"(float[N, {dims}] x) => (float[N{free}] y) {{ y = {operator} }}", w=weights, b=normal(24))
    gains = GAINS.reshape(-1, *[1] * (len(sample) - 1)) if "Conv" in operator else GAINS
    return model, *((normal(128, *sample, seed=seed) + 1) * gains for seed in (2, 3))


def error(original, result, x):
    want, got = (run_model(it, x=x).astype(float) for it in (original, simulate(result.model)))
    return np.linalg.norm(got - want) / np.linalg.norm(want - want.mean())


def network(width=64, opset=17, dtype=np.float32):
    """Three layers and an output layer, with inputs whose channels are strongly correlated."""
    weights = {name: (normal(width, width, seed=seed) / 8).astype(dtype) for seed, name in enumerate("abcd")}
    nodes = """[first] p = MatMul(x, a)  q = Relu(p)  [second] r = Gemm<transB = 1>(q, b)  s = Tanh(r)
               [third] t = Gemm(s, c)  u = Add(t, p)  [head] y = MatMul(u, d)"""
    kind = "float" if dtype == np.float32 else "float16"
    model = make_model(f"({kind}[N, {width}] x) => ({kind}[N, {width}] y) {{ {nodes} }}", opset, **weights)
    samples = (normal(512, 6, seed=seed) @ normal(6, width) + 0.05 * normal(512, width, seed=seed) for seed in (7, 8))
    return model, *(it.astype(dtype) for it in samples)


@pytest.mark.parametrize("kind", LAYERS)
def test_smoothing_removes_most_of_the_error_of_outliers(lowered, kind):
    model, x, unseen = with_outliers(kind)
    plain, smooth = (lowered(model, x=x, fits=True, smoothing=it, limits=WARN) for it in (False, True))
    onnx.checker.check_model(ir.to_proto(smooth.model), full_check=True)
    assert error(model, smooth, unseen) < min(0.05, error(model, plain, unseen) / 10)
    change = smooth.accuracy.changed_scales["x"]
    assert change.smoothed
    assert not (change.shifted and kind == "padded")
    assert change.table_scale == pytest.approx(np.abs(x).max() / 127)
    assert list(read_scales(smooth.model).values()) == [pytest.approx(change.scale)]
    assert (plain.accuracy.changed_scales, read_scales(plain.model)) == ({}, {"x": change.table_scale})


def test_a_layer_without_outliers_keeps_the_scale_of_the_table(lowered):
    model = make_model("(float[N, 32, 5, 5] x) => (float[N, ?, ?, ?] y) { y = Conv(x, w) }", w=normal(24, 32, 1, 1))
    x = np.random.default_rng(0).uniform(-1, 1, (64, 32, 5, 5)).astype(np.float32)
    result = lowered(model, x=x, fits=True, smoothing=True)
    assert (result.accuracy.changed_scales, result.accuracy.held_out_cosine) == ({}, None)
    assert "Mul" not in {node.op_type for node in result.model.graph}


def test_layers_that_share_an_input_share_its_smoothing(lowered):
    nodes = "a = MatMul(x, v)  b = MatMul(x, w)  y = Sum(a, b)"
    weights = {name: normal(32, 24, seed=seed) / GAINS[:, np.newaxis] for seed, name in enumerate("vw")}
    model = make_model(f"(float[N, 32] x) => (float[N, 24] y) {{ {nodes} }}", **weights)
    result = lowered(model, x=normal(128, 32) * GAINS, fits=True, smoothing=True, remainder="fp16")
    operators = [node.op_type for node in result.model.graph]
    assert (operators.count("Mul"), operators.count("QuantizeLinear")) == (1, 1)
    assert (result.accuracy.layers_lowered, result.accuracy.kept_float) == (2, [])
    assert error(model, result, normal(64, 32, seed=5) * GAINS) < 0.05


def test_the_repair_tries_better_weights_before_it_gives_up_a_layer(lowered):
    """One large weight in each column leaves the others few levels, and the inputs make the errors add up."""
    weights = normal(64, 32)
    weights[0] = 100
    model = make_model("(float[N, 64] x) => (float[N, 32] y) { y = MatMul(x, w) }", w=weights)
    x, unseen = (normal(256, 4, seed=seed) @ normal(4, 64) * (np.arange(64, dtype=np.float32) > 0) for seed in (1, 2))
    result = lowered(model, x=x, fits=True)
    accuracy = result.accuracy
    assert (accuracy.layers_lowered, accuracy.layers_refined, accuracy.changed_scales) == (1, 1, {})
    assert accuracy.cosine_before_repair < 0.99 < accuracy.held_out_cosine
    assert error(model, result, unseen) < 0.1
    assert read_scales(result.model) == {"x": pytest.approx(np.abs(x).max() / 127)}


def test_weights_that_fit_only_their_own_samples_do_not_pass(lowered):
    """Every fourth batch is unlike the others. It is held out, and its poor result is not averaged away."""
    model, x, _ = network()
    x = x.reshape(16, 4, 8, 64)
    x[:, 3] = normal(16, 8, 64) * 1.5
    result = lowered(model, "int4", x=x.reshape(-1, 64), fits=True, limits=WARN | {"min_cosine": 0.994})
    assert result.accuracy.held_out_cosine < 0.994 < result.accuracy.cosine
    assert result.accuracy.met is False
    assert "on the held-out samples" in result.warnings[0]


@pytest.mark.parametrize(("remainder", "dtype"), [("fp32", np.float32), ("fp16", np.float32), ("fp32", np.float16)])
@pytest.mark.parametrize(("precision", "layers", "bound"), [("int8", 4, 0.04), ("fp8", 4, 0.12), ("int4", 3, 0.06)])
def test_each_format_gives_a_valid_model_that_is_close(lowered, precision, layers, bound, remainder, dtype):
    model, x, unseen = network(dtype=dtype)
    result = lowered(model, precision, x=x, fits=True, smoothing=True, remainder=remainder, limits=WARN)
    onnx.shape_inference.infer_shapes(ir.to_proto(result.model), check_type=True, strict_mode=True)
    assert count_layers(result.model) == (4, layers) == (result.accuracy.layers, result.accuracy.layers_lowered)
    assert 0 < error(model, result, unseen) < bound
    assert str(result.model.graph.outputs[0]).startswith('%"y"')


def test_fp8_without_smoothing_has_the_ranges_of_the_table(lowered):
    model, x, _ = network()
    quantized = lowered(model, "fp8", x=x, fits=True, limits=WARN).model
    (node,) = (node for node in quantized.graph.inputs[0].consumers())
    assert node.inputs[1].const_value.numpy() == pytest.approx(np.abs(x).max() / 448)
    assert node.inputs[2].dtype == ir.DataType.FLOAT8E4M3FN


@pytest.mark.parametrize("block_size", [16, 64])
def test_int4_needs_no_data_but_gains_from_it(lowered, block_size):
    model, x, unseen = network()
    blind = lowered(model, "int4", x=x, checks=False, block_size=block_size)
    fitted = lowered(model, "int4", x=x, fits=True, block_size=block_size)
    assert (blind.accuracy.checked, blind.accuracy.kept_float_reasons) == (False, {"head": "output layer"})
    assert "unchecked" in blind.warnings[0]
    assert 2 * error(model, fitted, unseen) < error(model, blind, unseen) < 0.25
    nodes = [node for node in blind.model.graph if node.op_type == "DequantizeLinear"]
    assert [(it.attributes.get_int("axis"), it.attributes.get_int("block_size")) for it in nodes] == [
        (axis, block_size) for axis in (0, 1, 0)
    ]
    assert {node.inputs[0].dtype for node in nodes} == {ir.DataType.INT4}


def test_int4_names_a_block_size_that_does_not_fit(lowered):
    model, x, _ = network(width=48)
    with pytest.raises(InvalidOptionsError, match=r"48 input channels .* Use another quantization\.block_size"):
        lowered(model, "int4", x=x)


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_layers_in_nested_branches_are_fitted_to_the_samples_that_reach_them(lowered, precision):
    def branch(name, weights):
        return (
            f"{name} () => (float[N, 64] {name}y) {{ h = Abs(x)  [{name}] m = MatMul(h, {weights})  {name}y = Neg(m) }}"
        )

    choice = f"If(always) <then_branch = {branch('b', 'w')}, else_branch = {branch('c', 'w')}>"
    inner = f"inner () => (float[N, 64] z) {{ z = {choice} }}"
    nodes = f"""total = ReduceSum<keepdims = 0>(x)  flag = Greater(total, zero)
                y = If(flag) <then_branch = {branch("a", "v")}, else_branch = {inner}>"""
    gains = np.tile(GAINS, 2)
    weights = {name: normal(64, 64, seed=seed) / gains[:, np.newaxis] for seed, name in enumerate("vw")}
    constants = {"zero": np.array(0, np.float32), "always": np.array(True)}
    model = make_model(f"(float[N, 64] x) => (float[N, 64] y) {{ {nodes} }}", **weights, **constants)
    result = lowered(
        model, precision, x=normal(256, 64) * gains, fits=True, smoothing=True, limits={"min_cosine": 0.95}
    )
    assert result.accuracy.met
    assert {"a", "b"}.isdisjoint(result.accuracy.kept_float)
    for sign in (1, -1):
        assert 0 < error(model, result, sign * np.abs(normal(8, 64, seed=9)) * gains) < 0.15


def test_a_build_that_would_gain_from_an_fp16_remainder_says_so(lowered):
    nodes = "ids = ArgMax<axis = 1, keepdims = 0>(x)  e = Gather(table, ids)  y = MatMul(e, w)"
    model = make_model(
        f"(float[N, 16] x) => (float[N, 16] y) {{ {nodes} }}", table=normal(20_000, 16), w=normal(16, 16)
    )
    (warning,) = lowered(model).warnings
    assert warning.startswith("1 MB of weights stay in FP32. With remainder auto")
    assert not any("remainder" in it for it in lowered(model, remainder="fp16").warnings)


def test_smoothing_is_undone_if_the_calibration_data_was_unusual(lowered, tmp_path):
    model, x, _ = with_outliers("gemm")
    (tmp_path / "other").mkdir()
    unusual = make_dataset(tmp_path / "other", model, x=x * np.float32([1, 0.02] * 16))
    table = {"x": float(np.abs(x).max()) / 127}
    x = np.where(GAINS > 1, 0, x * 50).astype(np.float32)
    accuracy = lowered(model, x=x, fit_data=unusual, table=table, smoothing=True).accuracy
    assert (accuracy.met, accuracy.layers_lowered, accuracy.changed_scales) == (True, 1, {})
    assert accuracy.cosine_before_repair < 0.9


def test_a_layer_with_a_corrected_bias_stays_out_of_fp16_if_its_result_would_overflow(lowered):
    """T5's feed-forward layers reach values of over 100,000."""
    weights = 5000 * normal(32, 24, seed=1) / GAINS[:, np.newaxis]
    model = make_model("(float[N, 32] x) => (float[N, 24] y) { y = MatMul(x, w) }", w=weights)
    x = (normal(128, 32) + 1) * GAINS
    assert np.abs(x @ weights).max() > np.finfo(np.float16).max
    result = lowered(model, x=x, fits=True, smoothing=True, remainder="fp16", limits=WARN)
    assert result.accuracy.changed_scales["x"].shifted
    assert result.accuracy.cosine > 0.999

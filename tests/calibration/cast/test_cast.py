import tracemalloc

import ml_dtypes
import numpy as np
import onnx_ir as ir
import pytest

from tests.calibration.cast_helpers import kept_results, lower, operators_of, run
from tests.calibration.helpers import make_model, normal, with_external_weights
from tests.support.models import sample
from trtcache_calibration.cast import placement as cast_plan
from trtcache_calibration.cast.simulation import simulate

both_precisions = pytest.mark.parametrize("precision", ["fp16", "bf16"])
TYPES = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16}


def signature(model):
    return [(value.name, value.type, value.shape) for value in [*model.graph.inputs, *model.graph.outputs]]


def assert_same_answers(model, result, feed, tolerance=0.03, folder=None):
    assert signature(result.model) == signature(simulate(result.model)) == signature(model)
    for expected, actual in zip(run(model, feed, folder), run(simulate(result.model), feed, folder), strict=True):
        assert actual.dtype == expected.dtype
        np.testing.assert_allclose(actual, expected, atol=tolerance * np.abs(expected).max())


def two_layers(size=8):
    graph = f"(float[n, {size}] x) => (float[n, {size}] y) {{ [one] a = MatMul(x, w)  [two] y = MatMul(a, w) }}"
    return make_model(graph, w=normal(size, size))


@both_precisions
@pytest.mark.parametrize("opset", [7, 11, 17, 21])
def test_a_convolutional_model_needs_two_casts(precision, opset):
    graph = """(float[n, 2, 4, 4] x) => (float[n, 3] y) {
        c = Conv(x, w)  b = BatchNormalization(c, v, v, v, v)  r = Relu(b)  p = GlobalAveragePool(r)
        f = Flatten(p)  y = Gemm(f, m, v) }"""
    model = make_model(graph, opset, w=normal(3, 2, 3, 3), v=np.float32([1, 2, 3]), m=normal(3, 3))
    before = ir.to_proto(model)
    result = lower(model, precision)
    assert (result.layers, result.layers_lowered, result.kept) == (5, 5, {})
    assert operators_of(result.model) == ["Cast", *operators_of(model), "Cast"]
    assert [node.name for node in result.model.graph][1:-1] == [node.name for node in model.graph]
    assert {value.dtype.numpy() for value in result.model.graph.initializers.values()} == {np.dtype(TYPES[precision])}
    assert_same_answers(model, result, {"x": normal(2, 2, 4, 4)})
    assert ir.to_proto(model) == before


def test_keep_float_is_obeyed_and_a_shared_weight_is_held_in_both_types():
    result = lower(two_layers(), keep_float={"two", "absent"})
    assert (result.layers, result.layers_lowered, result.kept) == (2, 1, {"two": cast_plan.ASKED})
    assert [node.inputs[1].dtype.name for node in result.model.graph if node.op_type == "MatMul"] == [
        "FLOAT16",
        "FLOAT",
    ]


def test_with_nothing_to_lower_the_graph_is_as_it_was():
    result = lower(two_layers(), keep_float={"one", "two"})
    assert (result.layers_lowered, operators_of(result.model)) == (0, ["MatMul", "MatMul"])
    integers = lower(make_model("(int64[2] x) => (int64[2] y) { y = Add(x, x) }"), "bf16")
    assert (integers.layers, integers.layers_lowered) == (0, 0)


def test_casts_are_shared_and_outputs_may_be_read_repeated_or_passed_through():
    graph = """(float[3] x, float[3] x_f16) => (float[3] a, float[3] b, float[3] c, float[3] x_f16, float[3] k) {
        a = Relu(x)  t = Add(a, x)  b = Sin(a)  u = Mul(t, k)  c = Cos(a) }"""
    model = make_model(graph, k=normal(3))
    model.graph.outputs.append(model.graph.outputs[0])
    result = lower(model)
    assert operators_of(result.model).count("Cast") == 2
    assert_same_answers(model, result, {"x": normal(3), "x_f16": normal(3, seed=1)})


@both_precisions
def test_sizes_computed_in_float_stay_exact(precision):
    graph = """(float[1, 1, n] x, float[3] factor) => (float[1, 1, m] y, float[1, 1, k] z) {
        r = Relu(x)  s = Shape(r)  f = Cast<to = 1>(s)  g = Mul(f, one)  sizes = Cast<to = 7>(g)
        y = Resize(r, "", "", sizes)  scales = Mul(factor, one)  z = Resize(r, "", scales) }"""
    model = make_model(graph, one=np.float32([1, 1, 1]))
    result = lower(model, precision)
    assert kept_results(result) == {"g": cast_plan.EXACT, "scales": cast_plan.EXACT}
    assert_same_answers(model, result, {"x": normal(1, 1, 4099), "factor": np.float32([1, 1, 1.0003])})


@both_precisions
def test_positions_stay_exact_until_their_sine(precision):
    graph = """(float[1, n] x, int64[1, n] positions) => (float[1, n] y) {
        p = Cast<to = 1>(positions)  angles = MatMul(frequency, p)  s = Sin(angles)  y = Mul(x, s) }"""
    model = make_model(graph, frequency=np.float32([[0.7]]))
    result = lower(model, precision)
    assert set(kept_results(result)) == {"angles", "s"}
    assert_same_answers(model, result, {"x": normal(1, 3), "positions": np.int64([[4097, 9001, 70001]])})


@both_precisions
def test_operators_that_name_or_fix_their_type(precision):
    graph = """(float[4] x, float limit) => (float[4] y, bool[4] above) {
        s = Shape(x)  ones = ConstantOfShape<value = float[1] {1}>(s)  steps = Range(zero, limit, one)
        noise = RandomNormal<shape = [4], scale = 1e-9>()  r = Relu(x)  same = Cast<to = 1>(r)  like = CastLike(s, r)
        a = Sum(same, ones, noise)  d, mask = Dropout(a, zero)  y = Sum(d, steps, like)  above = Greater(x, one) }"""
    model = make_model(graph, zero=np.float32(0), one=np.float32(1))
    result = lower(model, precision)
    assert result.layers_lowered == 2
    feed = {"x": np.float32([-1, 1, 1.0001, 2]), "limit": np.array(4, np.float32)}
    y, above = run(simulate(result.model), feed)
    assert (y.round().tolist(), above.tolist()) == ([5, 7, 8, 10], [False, False, True, True])


@both_precisions
def test_parts_in_other_float_types_are_left_alone(precision):
    graph = """(float16[3] h, double[3] d) => (float[3] y, float16[3] g) {
        g = Add(h, h)  e = Add(d, d)  a = Cast<to = 1>(g)  b = Cast<to = 1>(e)  y = Mul(a, b) }"""
    model = make_model(graph)
    result = lower(model, precision)
    assert (result.layers, result.layers_lowered) == (1, 1)
    assert_same_answers(model, result, {"h": normal(3, dtype=np.float16), "d": normal(3, dtype=np.float64)})


@pytest.mark.parametrize("domain", ["", "vendor."])
def test_a_custom_operator_gets_float32_and_layers_after_it_are_lowered(domain):
    graph = f"""(float[2, 2] x) => (float[4, 2] y, float[2, 2] z) {{
        a = Relu(x)  [custom] b, c = {domain}Plugin(a, w)  j = Concat<axis = 0>(b, c)
        y = Relu(j)  z = MatMul(b, w) }}"""
    result = lower(make_model(graph, w=normal(2, 2)), check=False)
    assert (list(result.kept), result.layers_lowered) == (["custom"], 3)
    nodes = {node.op_type: node for node in result.model.graph}
    assert nodes["Plugin"].inputs[0].producer().attributes["to"].value == ir.DataType.FLOAT
    assert nodes["Plugin"].inputs[1].dtype == ir.DataType.FLOAT
    assert [value.producer().op_type for value in nodes["Concat"].inputs] == ["Cast", "Cast"]


def test_bf16_leaves_what_tensorrt_or_an_unconvertible_opset_lacks():
    graph = "(float[1, 1, 4] x) => (float[1, 1, 4] y) { a = ConvTranspose(x, w)  b = Conv(a, w)  y = %s(b) }"
    assert kept_results(lower(make_model(graph % "Relu", w=normal(1, 1, 1)), "bf16")) == {
        "a": "TensorRT has no BF16 ConvTranspose"
    }
    model = make_model(graph % "Plugin", 18, w=normal(1, 1, 1))
    assert kept_results(lower(model, "bf16", check=False))["b"] == "opset 18 has no BF16 Conv"


@pytest.mark.parametrize(("lengths", "lowered"), [('""', 1), ("lengths", 0)])
def test_an_lstm_is_lowered_unless_it_has_sequence_lengths(lengths, lowered):
    graph = f"""(float[3, 1, 2] x, int32[1] lengths) => (float[1, 1, 2] y) {{
        steps, y = LSTM<hidden_size = 2>(x, w, w, "", {lengths}) }}"""
    model = make_model(graph, w=normal(1, 8, 2))
    model.graph[0].outputs[0].name = ""  # an optional result that is left out
    result = lower(model)
    assert result.layers_lowered == lowered
    assert_same_answers(model, result, {"x": normal(3, 1, 2), "lengths": np.int32([2])})


def test_a_node_that_a_newer_opset_replaces_keeps_its_name():
    graph = "(float[1, 1, 2, 2] x) => (float[1, 1, 4, 4] y) { r = Relu(x)  [up] y = Upsample(r, scales) }"
    model = make_model(graph, 9, scales=np.float32([1, 1, 2, 2]))
    result = lower(model, "bf16", keep_float={"up"})
    assert result.kept == {"up": cast_plan.ASKED}
    assert_same_answers(model, result, {"x": normal(1, 1, 2, 2)})


@both_precisions
def test_branches_are_lowered_and_loops_are_reported(precision):
    graph = """(float[2, 2] x, bool flag) => (float[2, 2] y) {
        a = MatMul(x, w)
        b = If(flag) <then_branch = t () => (float[2, 2] p) { [p] p = MatMul(a, w) },
                      else_branch = e () => (float[2, 2] q) { q = Identity(a) }>
        c = Loop(three, "", b) <body = l (int64 i, bool go, float[2, 2] s) => (bool on, float[2, 2] next) {
            on = Identity(go)  [next] next = Add(s, a) }>
        d = Scan<num_scan_inputs = 1, body = s (float[2] row) => (float[2] out) { [out] out = Neg(row) }>(c)
        y = Relu(d) }"""
    model = make_model(graph, w=normal(2, 2), three=np.int64(3))
    result = lower(model, precision)
    assert (result.layers, result.layers_lowered) == (5, 3)
    assert kept_results(result) == {"next": cast_plan.IN_LOOP, "out": cast_plan.IN_LOOP}
    for flag in (True, False):
        assert_same_answers(model, result, {"x": normal(2, 2, seed=3), "flag": np.array(flag)})


def test_branches_may_use_one_name_for_different_types():
    graph = """(float[2] x, bool flag) => (float[2] y) {
        y = If(flag) <then_branch = t () => (float[2] p) { inner = Relu(x)  p = Add(inner, inner) },
            else_branch = e () => (float[2] q) { inner = Shape(x)  q = Reshape(x, inner) }> }"""
    model = make_model(graph)
    for node in model.graph[0].attributes["else_branch"].value:
        if node.op_type == "Shape":
            node.outputs[0].name = "inner"
    result = lower(model)
    assert result.layers_lowered == 2
    assert_same_answers(model, result, {"x": normal(2), "flag": np.array(False)})


@both_precisions
def test_large_weights_are_streamed_to_scratch_once(tmp_path, precision):
    model = with_external_weights(two_layers(2500), tmp_path)
    tracemalloc.start()
    result = lower(model, precision, folder=tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2500 * 2500 * 2
    (file,) = (tmp_path / "low").iterdir()
    assert file.read_bytes() == normal(2500, 2500).astype(TYPES[precision]).tobytes()
    written = file.stat().st_ino
    lower(model, precision, keep_float={"one"}, folder=tmp_path)
    assert [each.stat().st_ino for each in (tmp_path / "low").iterdir()] == [written]
    assert_same_answers(model, result, {"x": normal(1, 2500) / 10}, folder=tmp_path)


def test_one_scratch_folder_serves_different_weights_of_one_name(tmp_path):
    models = [
        make_model("(float[200] x) => (float[200] y) { y = MatMul(x, w) }", w=normal(200, 200, seed=n)) for n in (0, 1)
    ]
    results = [lower(model, folder=tmp_path) for model in models]
    for model, result in zip(models, results, strict=True):
        assert_same_answers(model, result, {"x": normal(200)}, folder=tmp_path)


def quantized_layer(input_scale=0.05, weight_scales=(0.02, 1e-12)):
    graph = """(float[2, 2] x) => (float[2, 2] y) {
        r = Relu(x)  q = QuantizeLinear(r, s, z)  d = DequantizeLinear(q, s, z)
        dw = DequantizeLinear<axis = 1>(w, ws, wz)  [layer] m = MatMul(d, dw)  y = Neg(m) }"""
    weights = {"w": np.int8([[100, 3], [-7, 5]]), "ws": np.float32(weight_scales), "wz": np.int8([0, 0])}
    return make_model(graph, 13, s=np.float32(input_scale), z=np.int8(0), **weights)


def test_quantized_layers_get_fp16_scales_and_no_casts_between():
    model = quantized_layer()
    result = lower(model)
    assert operators_of(result.model) == ["Cast", *operators_of(model), "Cast"]
    scales = [node.inputs[1].const_value.numpy() for node in result.model.graph if "Linear" in node.op_type]
    assert all(scale.dtype == np.float16 and (scale > 0).all() for scale in scales)
    assert_same_answers(model, result, {"x": np.float32([[1, 2], [0.5, 3]])}, tolerance=0.002)


@pytest.mark.parametrize(
    ("scales", "options"),
    [
        ({}, {"keep_float": {"layer"}}),
        ({}, {"precision": "bf16"}),
        ({}, {"ranges": {"m": 1e5}}),
        ({"input_scale": 1000}, {}),
        ({"weight_scales": (1e-7, 1e-8)}, {}),
    ],
)
def test_a_quantized_layer_stays_in_fp32_together_with_its_q_and_dq(scales, options):
    result = lower(quantized_layer(**scales), **options)
    assert "layer" in result.kept
    assert "QuantizeLinear DequantizeLinear DequantizeLinear MatMul" in " ".join(operators_of(result.model))
    assert {node.inputs[1].dtype.name for node in result.model.graph if "Linear" in node.op_type} == {"FLOAT"}


@both_precisions
@pytest.mark.parametrize("optimise", [False, True])
def test_the_simulation_rounds_and_overflows_after_every_node(precision, optimise):
    graph = "(float[n] x) => (float[n] y) { a = Mul(x, k)  t = Identity(a)  b = Add(t, x)  y = Div(b, k) }"
    x = np.concatenate([normal(200), np.float32([100, -100, 1e-9, 3e-7, 1e5, 1e37])])
    lowered = lower(make_model(graph, k=np.float32(1000.3)), precision).model
    before = ir.to_proto(lowered)
    with np.errstate(over="ignore"):
        low, k = x.astype(TYPES[precision]), TYPES[precision](1000.3)
        expected = ((low * k + low) / k).astype(np.float32)
    assert np.isinf(expected).sum() == (4 if precision == "fp16" else 1)
    np.testing.assert_array_equal(run(simulate(lowered), {"x": x}, optimise=optimise)[0], expected)
    assert ir.to_proto(lowered) == before


@both_precisions
@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("keras2onnx_dense_op9", [(2, 100)]),
        ("paddle2onnx_ppocr_cls", [(1, 3, 32, 960)]),
        ("pytorch_silero_vad_if_lstm", [(1, 512), (2, 1, 64), (2, 1, 64)]),
    ],
)
def test_exported_models(tmp_path, name, shapes, precision):
    model = ir.load(sample(f"onnx/{name}.onnx"))
    result = lower(model, precision, folder=tmp_path)
    assert result.layers_lowered > result.layers / 2
    feed = {value.name: normal(*shape) / 10 for value, shape in zip(model.graph.inputs, shapes, strict=True)}
    assert_same_answers(model, result, feed, 0.01 if precision == "fp16" else 0.1, tmp_path)


def test_negative_int4_scales_are_cast_with_their_signs():
    scales = np.float32([[0.1, -0.2], [-1e-9, 0.3]])
    nodes = "w = DequantizeLinear<axis = 0, block_size = 16>(q, s)  y = MatMul(x, w)"
    model = make_model(
        f"(float[1, 32] x) => (float[1, 2] y) {{ {nodes} }}",
        opset=21,
        q=np.ones((32, 2), ir.DataType.INT4.numpy()),
        s=scales,
    )
    result = lower(model)
    (converted,) = (
        it.const_value.numpy() for it in result.model.graph.initializers.values() if it.dtype == ir.DataType.FLOAT16
    )
    assert (result.kept, result.layers_lowered) == ({}, 1)
    np.testing.assert_array_equal(np.sign(converted), np.sign(scales))

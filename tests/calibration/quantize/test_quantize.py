import math
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import pytest

from tests.calibration.helpers import make_dataset, make_model, normal, run_model, with_external_weights
from trtcache.errors import InvalidCalibrationError, InvalidModelError, InvalidOptionsError
from trtcache.precisions import PRECISIONS, REQUESTABLE
from trtcache_calibration.calibrate.collect import collect
from trtcache_calibration.quantize.formats import FORMATS
from trtcache_calibration.quantize.prequantized import read_scales
from trtcache_calibration.quantize.quantizer import Quantizer
from trtcache_calibration.tables.text import format_table, parse_table

SQUARE = normal(16, 16)
KERNEL = normal(16, 16, 1, 1)


def int8_quantizer(model, table, keep_float=()):
    unused = Path("no_new_weights")
    return Quantizer(model, "int8", table, keep_float=keep_float, block_size=64, weights_dir=unused, scratch=unused)


def quantize(model, table, keep_float=()):
    quantizer = int8_quantizer(model, table, keep_float)
    return SimpleNamespace(model=quantizer.quantize(quantizer.layers), warnings=quantizer.warnings)


def dense(nodes, dtype="float", **options):
    return make_model(f"({dtype}[N, 16] x) => ({dtype}[N, ?] y) {{ {nodes} }}", **options)


def convolutional(nodes, **options):
    return make_model(f"(float[1, 16, 4, 4] x) => (float[1, ?, ?, ?] y) {{ {nodes} }}", **options)


def quantized_inputs(model):
    """For each node that reads dequantized tensors, by the name of its output: the tensors before quantizing."""
    found = {}
    for node in model.graph:
        for value in node.inputs:
            if value is not None and value.producer() and value.producer().op_type == "DequantizeLinear":
                found.setdefault(node.outputs[0].name, []).append(value.producer().inputs[0].producer().inputs[0].name)
    return found


def quantizers(model, name):
    return [node for node in model.graph if node.op_type == "QuantizeLinear" and node.inputs[0].name == name]


def calibrated_and_quantized(model, folder, x):
    """The quantized model, once it has proved valid and close to the original."""
    expected, signature = run_model(model, x=x), [str(value) for value in [*model.graph.inputs, *model.graph.outputs]]
    scales = collect(model, folder, make_dataset(folder, model, x=x), lambda _: None).scales("minmax")
    result = quantize(model, parse_table(format_table(scales, "minmax")))
    onnx.checker.check_model(ir.to_proto(result.model), full_check=True)
    assert result.warnings == []
    assert [str(value) for value in [*result.model.graph.inputs, *result.model.graph.outputs]] == signature
    assert 0 < np.abs(run_model(result.model, x=x) - expected).max() < 0.03 * np.abs(expected).max()
    return result.model


@pytest.mark.parametrize(
    ("make", "operator", "shape", "axis"),
    [
        (convolutional, "Conv", (24, 16, 3, 3), 0),
        (convolutional, "Conv<group = 16>", (16, 1, 3, 3), 0),
        (convolutional, "ConvTranspose", (16, 24, 2, 2), 1),
        (dense, "MatMul", (16, 24), 1),
        (dense, "Gemm", (16, 24), 1),
        (dense, "Gemm<transB = 1>", (24, 16), 0),
    ],
)
def test_weights_get_a_scale_for_each_output_channel(tmp_path, make, operator, shape, axis):
    weights, x = normal(*shape), normal(4, 16) if make is dense else normal(1, 16, 4, 4)
    model = calibrated_and_quantized(make(f"y = {operator}(x, w)", w=weights), tmp_path, x)
    (node,) = quantizers(model, "w")
    stored, scale, zero_point = (value.const_value.numpy() for value in node.inputs)
    assert node.attributes.get_int("axis") == axis
    np.testing.assert_array_equal(stored, weights)
    np.testing.assert_allclose(scale, [np.abs(channel).max() / 127 for channel in weights.swapaxes(0, axis)], 1e-6)
    np.testing.assert_array_equal(zero_point, np.zeros(shape[axis], np.int8), strict=True)
    assert read_scales(model) == {"x": pytest.approx(np.abs(x).max() / 127)}


def test_weights_are_found_behind_data_movement(tmp_path):
    nodes = "a = Identity(w)  b = Reshape(a, shape)  c = Transpose(b)  y = MatMul(x, c)"
    weights = normal(24, 4, 4)
    model = calibrated_and_quantized(dense(nodes, w=weights, shape=np.int64([0, -1])), tmp_path, normal(4, 16))
    (node,) = quantizers(model, "c")
    np.testing.assert_allclose(node.inputs[1].const_value.numpy(), np.abs(weights).max(axis=(1, 2)) / 127, 1e-6)


def test_consumers_share_a_pair_and_the_rest_stays_float(tmp_path):
    nodes = "a = Gemm(x, w, x_scale)  b = MatMul(x, w)  c = Gemm<transB = 1>(x, w)  y = Sum(a, b, c, x)"
    model = calibrated_and_quantized(dense(nodes, w=SQUARE, x_scale=normal(16)), tmp_path, normal(4, 16))
    assert quantized_inputs(model) == {"a": ["x", "w"], "b": ["x", "w"], "c": ["x", "w"]}
    assert len(quantizers(model, "x")) == 1
    assert [node.attributes.get_int("axis") for node in quantizers(model, "w")] == [1, 0]


@pytest.mark.parametrize(
    ("nodes", "skip"),
    [
        ("a = Conv(x, w)  y = Add(a, x)", ["x"]),
        ("a = Conv(x, w)  b = BatchNormalization(a, one, one, one, one)  y = Add(x, b)", ["x"]),
        ("p = Conv(x, w)  a = Conv(x, w)  r = Relu(a)  b = Conv(r, w)  y = Add(p, b)", ["p"]),
        ("a = Conv(x, w)  r = Relu(a)  y = Add(r, x)", None),
    ],
)
def test_only_the_skip_input_of_a_residual_add_is_quantized(tmp_path, nodes, skip):
    model = convolutional(nodes, w=KERNEL, one=np.ones(16, np.float32))
    assert quantized_inputs(calibrated_and_quantized(model, tmp_path, normal(1, 16, 4, 4))).get("y") == skip


def test_small_convolutions_stay_float_unless_there_are_no_others():
    weights, table = {"small": normal(8, 16, 1, 1), "w": KERNEL}, {"x": 1.0, "a": 1.0}
    mixed = quantize(convolutional("a = Conv(x, w)  y = Conv(a, small)", **weights), table)
    assert (quantized_inputs(mixed.model), mixed.warnings) == ({"a": ["x", "w"]}, [])
    alone = quantize(convolutional("y = Conv(x, small)", **weights), table)
    assert quantized_inputs(alone.model) == {"y": ["x", "small"]}


@pytest.mark.parametrize(
    ("nodes", "scale", "reason"),
    [
        ("y = MatMul(a, w)", None, "no scale for the input"),
        ("y = MatMul(a, w)", 0.0, "scale is 0"),
        ("y = MatMul(a, w)", math.inf, "scale is infinite"),
        ("y = MatMul(w, a)", 1.0, "first operand"),
        ("v = Neg(w)  y = MatMul(a, v)", 1.0, "computed"),
        ("y = MatMul(a, broken)", 1.0, "NaN or infinity"),
        (
            """y = Scan<num_scan_inputs = 1, body = t (float[16] row) => (float[16] b) { b = MatMul(row, w) }>(a)""",
            1.0,
            "inside Loop and Scan",
        ),
    ],
)
def test_a_layer_that_cannot_be_quantized_is_reported(nodes, scale, reason):
    model = dense(f"a = MatMul(x, w)  {nodes}", w=SQUARE, broken=SQUARE * np.inf, flag=np.array(True))
    left_out = [node.name for node in model.graph.all_nodes() if node.op_type == "MatMul"][-1]
    result = quantize(model, {"x": 1.0} | ({} if scale is None else {"a": scale}))
    assert quantized_inputs(result.model) == {"a": ["x", "w"]}
    (warning,) = result.warnings
    assert reason in warning
    assert repr(left_out) in warning


@pytest.mark.parametrize(
    ("nodes", "reason"), [("y = MatMul(x, x)", "no Conv, ConvTranspose"), ("y = MatMul(x, w)", "scale is 0")]
)
def test_a_model_with_nothing_to_quantize_is_refused(nodes, reason):
    with pytest.raises(InvalidOptionsError, match=f"{reason}.*Use fp32"):
        quantize(dense(nodes, w=SQUARE), {"x": 0.0})


@pytest.mark.parametrize("scale", [math.nan, -1.0])
def test_a_nonsensical_scale_in_use_is_refused(scale):
    with pytest.raises(InvalidCalibrationError, match="tensor 'x'"):
        quantize(dense("y = MatMul(x, w)", w=SQUARE), {"x": scale})


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_dead_channels_get_scales_above_zero(dtype):
    weights = SQUARE.astype(dtype)
    weights[:, :2] = [0, np.finfo(dtype).smallest_subnormal]
    model = quantize(dense("y = MatMul(x, w)", dtype.removesuffix("32"), w=weights), {"x": 1.0}).model
    assert quantizers(model, "w")[0].inputs[1].const_value.numpy().min() > 0


def test_scales_are_looked_up_by_their_escaped_name():
    model = dense("y = MatMul(x, w)", w=SQUARE)
    model.graph.inputs[0].name = "two\nlines"
    table = parse_table(format_table({"two\nlines": 0.5}, "minmax"))
    assert read_scales(quantize(model, table).model) == {"two\nlines": 0.5}


def test_float16_gets_float16_scales_and_opset_19(tmp_path):
    model = dense("y = MatMul(x, w)", "float16", w=SQUARE.astype(np.float16))
    model = calibrated_and_quantized(model, tmp_path, normal(4, 16, dtype=np.float16))
    assert model.opset_imports[""] == 19
    assert quantizers(model, "x")[0].inputs[1].dtype == ir.DataType.FLOAT16


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_an_old_opset_is_converted_with_its_names_and_meaning(tmp_path, mode):
    nodes = f"""large = Upsample<mode = "{mode}", scales = [1.0, 1.0, 2.5, 2.5]>(x)  a = Conv(large, w)
                soft = Softmax(x)  b = Conv(soft, w)  c = GlobalMaxPool(b)  y = Sub(a, c)"""
    model = calibrated_and_quantized(convolutional(nodes, opset=7, w=KERNEL), tmp_path, normal(1, 16, 4, 4))
    assert model.opset_imports[""] == 13
    assert quantized_inputs(model) == {"a": ["large", "w"], "b": ["soft", "w"]}


@pytest.mark.parametrize("opset", [9, 17])
def test_external_weights_stay_where_they_are(tmp_path, opset):
    weights = normal(16, 64)
    model = with_external_weights(dense("y = MatMul(x, w)", opset=opset, w=weights), tmp_path)
    tensor = quantize(model, {"x": 1.0}).model.graph.initializers["w"].const_value
    assert (tensor.location, str(tensor.base_dir)) == ("weights.bin", str(tmp_path))
    np.testing.assert_array_equal(tensor.numpy(), weights)


def test_an_opset_that_cannot_be_converted_says_what_to_export():
    with pytest.raises(InvalidModelError, match="Export it with opset 13"):
        quantize(dense("a = MatMul(x, w)  y = Mystery(a)", opset=9, w=SQUARE), {"x": 1.0})


def test_the_default_domain_may_go_by_its_long_name():
    model = dense("y = MatMul(x, w)", w=SQUARE)
    model.opset_imports.clear()
    model.opset_imports["ai.onnx"] = 11
    assert list(quantize(model, {"x": 1.0}).model.opset_imports.values()) == [13]


def test_a_skip_input_is_quantized_only_along_with_its_own_convolution():
    model = convolutional("p = Conv(x, w)  a = Conv(x, w)  r = Relu(a)  b = Conv(r, w)  y = Add(p, b)", w=KERNEL)
    table, before = dict.fromkeys("xparb", 1.0), ir.to_proto(model)
    quantizer = int8_quantizer(model, table)
    assert quantized_inputs(quantizer.quantize(quantizer.layers[:2])) == {"p": ["x", "w"], "a": ["x", "w"]}
    assert quantized_inputs(quantizer.quantize(quantizer.layers[2:])) == {"b": ["r", "w"], "y": ["p"]}
    assert "y" not in quantized_inputs(quantize(model, table, [model.graph[-1].name]).model)
    assert ir.to_proto(model) == before


def test_fp8_rounds_as_the_type_itself_does():
    values = np.concatenate([normal(5000) * scale for scale in (1e-3, 1e-1, 10, 300)] + [np.arange(-500, 500) / 16])
    expected = values.astype(np.float32).clip(-448, 448).astype(ml_dtypes.float8_e4m3fn).astype(np.float32)
    np.testing.assert_array_equal(FORMATS["fp8"].quantize(values.astype(np.float32), 1.0), expected)


def test_every_quantized_precision_that_can_be_requested_has_a_format():
    assert set(FORMATS) == {name for name in REQUESTABLE if PRECISIONS[name].is_quantized}

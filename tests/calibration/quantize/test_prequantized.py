import numpy as np

from tests.calibration.helpers import make_model, normal
from trtcache_calibration.quantize.prequantized import read_scales


def scales_of(nodes):
    model = make_model(
        f"(float[2, 2] x, int8[2, 2] pixels, bool flag) => (float[2, 2] y) {{ {nodes} }}",
        opset=21,
        half=np.array(0.5, np.float32),
        quarter=np.array(0.25, np.float16),
        per_channel=np.float32([1, 2]),
        zero=np.array(0, np.int8),
        unsigned_zero=np.array(0, np.uint8),
        w=normal(2, 2),
    )
    return read_scales(model)


def test_activations_are_listed_and_weights_are_not():
    nodes = """q = QuantizeLinear(x, half, zero)  d = DequantizeLinear(q, half, zero)
               t = Transpose(w)  qw = QuantizeLinear(t, half, zero)  dw = DequantizeLinear(qw, half, zero)
               y = MatMul(d, dw)"""
    assert scales_of(nodes) == {"x": 0.5}


def test_scales_and_zero_points_may_come_through_identity_and_cast():
    nodes = "a = Identity(quarter)  s = Cast<to = 1>(a)  z = Cast<to = 3>(unsigned_zero)  y = QuantizeLinear(x, s, z)"
    assert scales_of(nodes) == {"x": 0.25}


def test_int8_without_a_zero_point():
    nodes = "q = QuantizeLinear<output_dtype = 3>(x, half)  y = DequantizeLinear(pixels, quarter)"
    assert scales_of(nodes) == {"x": 0.5, "pixels": 0.25}


def test_only_constant_per_tensor_int8_scales_count():
    nodes = """a = QuantizeLinear(x, half, unsigned_zero)  b = QuantizeLinear(x, half)
               c = QuantizeLinear<output_dtype = 3>(x, per_channel)
               s = ReduceMax<keepdims = 0>(x)  y = QuantizeLinear(x, s, zero)"""
    assert scales_of(nodes) == {}


def test_subgraphs_are_searched():
    nodes = """y = If(flag) <
                 then_branch = a () => (int8[2, 2] q) { inner = Relu(x)  q = QuantizeLinear(inner, half, zero) },
                 else_branch = b () => (int8[2, 2] r) { r = QuantizeLinear(w, half, zero) }>"""
    assert scales_of(nodes) == {"inner": 0.5}

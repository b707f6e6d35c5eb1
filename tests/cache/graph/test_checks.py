"""Well-formed models that TensorRT cannot build, or would build into something else."""

import numpy as np
import pytest

from tests.cache.graph.models import FUNCTION, affine, parse, quantized, ramp, sparse, summary_at, summary_of
from tests.support.models import sample
from trtcache.errors import InvalidModelError, UnsupportedOperatorError
from trtcache.graph.summary import InputSpec

ONE = "g (float[4] x) => (float[4] y)"
PAIR = "q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)"
SCALE = np.array(0.5, np.float32)


def test_symmetric_qdq_is_recognised():
    assert summary_of(quantized()).has_int8_qdq
    assert not summary_of(affine()).has_int8_qdq


@pytest.mark.parametrize(
    ("zero_point", "fault"),
    [(np.uint8(128), "zero point 128"), (np.int8([0, -3]), "zero point -3"), (np.uint8(0), "uint8")],
)
def test_asymmetric_qdq_names_each_node(zero_point, fault):
    with pytest.raises(UnsupportedOperatorError, match="needs symmetric Q/DQ") as caught:
        summary_of(quantized(zero_point))
    assert f"QuantizeLinear node 'quantize' ({fault}); DequantizeLinear node 'restore' ({fault})" in str(caught.value)


PLACES = {
    "behind Identity": f"{ONE} {{ z = Identity(zero) {PAIR} }}",
    "behind Cast": f"{ONE} {{ wide = Cast <to = 6> (zero) z = Cast <to = 3> (wide) {PAIR} }}",
    "captured": f"{ONE} {{ z = Identity(zero) y = If(x) <then_branch = t () => (y) {{ {PAIR} }}> }}",
    "given to a function": (
        f"{ONE} {{ y = local.F(x, s, zero) }} {FUNCTION} G (x, s, z) => (y) {{ {PAIR} }}"
        f"{FUNCTION} F (a, b, c) => (d) {{ d = local.G(a, b, c) }}"
    ),
    "in ONNX Runtime's domain": f"{ONE} {{ y = com.microsoft.DequantizeLinear(x, s, zero) }}",
}


@pytest.mark.parametrize("place", PLACES)
def test_a_zero_point_is_found(place):
    assert summary_of(parse(PLACES[place], s=SCALE, zero=np.array(0, np.int8))).has_int8_qdq
    with pytest.raises(UnsupportedOperatorError, match="zero point 5"):
        summary_of(parse(PLACES[place], s=SCALE, zero=np.array(5, np.int8)))


def test_a_sparse_zero_point_is_read():
    model = parse(f"{ONE} {{ {PAIR} }}", s=SCALE)
    model.graph.sparse_initializer.append(sparse("z", [5], [1], [4]))
    with pytest.raises(UnsupportedOperatorError, match="zero point 5"):
        summary_of(model)


@pytest.mark.parametrize(
    "text",
    [
        f"{ONE} {{ q = QuantizeLinear(x, s) y = DequantizeLinear(q, s) }}",
        f"{ONE} {{ y = DequantizeLinear(w, s) }}",
        "g (uint8[4] x) => (float[4] y) { y = DequantizeLinear(x, s) }",
    ],
)
def test_uint8_with_no_zero_point_is_refused(text):
    with pytest.raises(UnsupportedOperatorError, match=r"\(uint8\)"):
        summary_of(parse(text, s=SCALE, w=np.uint8([1, 2, 3, 200])))


def test_int8_with_no_zero_point_is_symmetric():
    text = f"{ONE} {{ q = QuantizeLinear <output_dtype = 3> (x, s) y = DequantizeLinear(q, s) }}"
    assert summary_of(parse(text, s=SCALE)).has_int8_qdq


def test_dynamic_quantization_names_each_node():
    text = f"{ONE} {{ [dyn] q, s, z = DynamicQuantizeLinear(x) [mul] y = MatMulInteger(q, q) }}"
    with pytest.raises(UnsupportedOperatorError, match="DynamicQuantizeLinear node 'dyn'; MatMulInteger node 'mul'"):
        summary_of(parse(text))


def test_dead_nodes_are_not_checked():
    text = f"{ONE} {{ q, s, z = DynamicQuantizeLinear(x) r = acme.Relu(x) y = Add(x, w) }}"
    assert summary_of(parse(text, w=ramp(4))) == summary_of(affine())


@pytest.mark.parametrize(
    ("declared", "name"), [("string[2]", "string"), ("uint16[2]", "uint16"), ("seq(float[2])", "sequence")]
)
def test_a_type_that_tensorrt_lacks_is_named(declared, name):
    with pytest.raises(InvalidModelError, match=rf"input 'x' \({name}\), output 'y' \({name}\)"):
        summary_of(parse(f"g ({declared} x) => ({declared} y) {{ y = Identity(x) }}"))


def test_double_is_accepted_with_a_warning():
    summary = summary_of(parse("g (double[2] x) => (float[2] y) { y = Cast <to = 1> (x) }"))
    assert summary.warnings == ("TensorRT has no double: the engine's input 'x' is float32.",)


def test_a_foreign_operator_with_a_standard_name_is_refused():
    text = (
        f"{ONE} {{ [outer] a = acme.Relu(x) y = If(a) <then_branch = t () => (r) {{ [inner] r = acme.Add(a, a) }}> }}"
    )
    with pytest.raises(UnsupportedOperatorError, match="acme::Relu node 'outer', acme::Add node 'inner'"):
        summary_of(parse(text))


@pytest.mark.parametrize(
    "rest",
    [
        "{ y = com.microsoft.Gelu(x) }",
        "{ y = acme.Blur(x) }",
        f"{{ y = local.Relu(x) }} {FUNCTION} Relu (p) => (q) {{ q = Neg(p) }}",
    ],
)
def test_other_foreign_operators_are_left_to_tensorrt(rest):
    assert summary_of(parse(ONE + rest)).warnings == ()


def test_the_input_signature():
    text = """g (uint8[n, ?, 3] image, int64[1] rows, float[4] w, bool flag, int64[2] ids) => (y) {
        shape = Concat <axis = 0> (rows, w)
        a = Reshape(image, shape)
        y = Gather(a, ids)
    }"""
    model = parse(text, w=ramp(4))
    model.graph.input[3].type.tensor_type.ClearField("shape")
    assert summary_of(model).inputs == (
        InputSpec("image", "uint8", ("n", None, 3)),
        InputSpec("rows", "int64", (1,), sets_a_shape=True),
        InputSpec("flag", "bool", None),
        InputSpec("ids", "int64", (2,)),
    )


def test_models_of_real_exporters():
    for path in sample("onnx").glob("*.onnx"):
        if "qlinearconv" in path.name:
            with pytest.raises(UnsupportedOperatorError, match="QLinearConv node"):
                summary_at(path)
        else:
            assert summary_at(path).inputs

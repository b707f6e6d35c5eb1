"""A BF16 export, converted to FP16."""

import io

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto

from tests.service.build.partition.helpers import floats, parsed

BF16 = ml_dtypes.bfloat16
BODY = """
    h = MatMul(n, w)  big = Mul(h, huge)  back = Div(big, huge)  shape = Shape(h)
    ones = ConstantOfShape<value = bfloat16[1] {16256}>(shape)  s = Add(back, ones)  t = MatMul(s, w)
"""


@pytest.mark.parametrize(
    ("text", "boundary"),
    [
        (f"(bfloat16[2,32] n) => (bfloat16[2,32] t) {{ {BODY} }}", TensorProto.BFLOAT16),
        (f"(float[2,32] x) => (float[2,32] y) {{ n = Cast<to=16>(x) {BODY} y = Cast<to=1>(t) }}", TensorProto.FLOAT),
    ],
)
def test_it_runs_in_fp16_and_keeps_what_would_overflow_in_fp32(server, text, boundary):
    weights = np.random.default_rng().normal(size=(32, 32)).astype(BF16)
    model = parsed(text, opset=21, w=weights, huge=np.array(1e8, BF16))
    np.save(data := io.BytesIO(), floats(8, 32))
    record = server.build(model, {"precision": "fp16", "debug": {"save_model": True}}, validation_data=data.getvalue())
    accuracy = record["accuracy"]
    assert (record["precision"], accuracy["met"]) == ("fp16", True)
    assert "BIG" in accuracy["kept_float"]
    assert not {"H", "T"} & set(accuracy["kept_float"])
    graph = onnx.load_from_string(server.get(record, "model").content).graph
    assert {it.type.tensor_type.elem_type for it in (*graph.input, *graph.output)} == {boundary}
    assert [it.data_type for it in graph.initializer if it.dims == [32, 32]] == [TensorProto.FLOAT16]

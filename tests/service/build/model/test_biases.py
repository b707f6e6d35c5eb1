"""The int32 biases of ONNX Runtime's quantizer."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

from tests.support import models
from trtcache_service.build.model.biases import fold_int32_biases

FEED = {"x": np.random.default_rng(0).normal(size=(1, 32, 8, 8)).astype(np.float32)}


def quantized(folder, per_channel):
    class Reader(CalibrationDataReader):
        feeds = iter([FEED])

        def get_next(self):
            return next(self.feeds, None)

    nodes = [onnx.helper.make_node("Conv", ["x", "w", "b"], ["y"], name="conv")]
    tensors = [[models.tensor(name, [1, 32, 8, 8])] for name in "xy"]
    model = models.model(nodes, *tensors, [models.weight("w", 32, 32, 1, 1), models.weight("b", 32)])
    symmetric = {"activation_type": QuantType.QInt8, "extra_options": {"ActivationSymmetric": True}}
    quantize_static(model, folder / "q.onnx", Reader(), per_channel=per_channel, **symmetric)
    return onnx.load(folder / "q.onnx")


def run(model):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(model.SerializeToString(), options).run(None, FEED)[0]


@pytest.mark.parametrize("per_channel", [False, True])
def test_folding_keeps_the_results(tmp_path, per_channel):
    original = quantized(tmp_path, per_channel)
    expected = run(original)
    fold_int32_biases(model := ir.from_proto(original))
    assert ir.DataType.INT32 not in {it.dtype for it in model.graph.initializers.values()}
    np.testing.assert_array_equal(run(ir.to_proto(model)), expected)


@pytest.mark.parametrize("options", [{}, {"precision": "fp16"}])
def test_such_a_model_builds_in_int8(server, tmp_path, options):
    record = server.build(quantized(tmp_path, per_channel=True), options)
    assert (record["precision"], record["accuracy"]["layers"] > 0) == ("int8", True)

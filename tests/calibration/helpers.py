"""Small models and datasets for the calibration tests."""

import os

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from trtcache.graph.summary import InputSpec
from trtcache_calibration.data.datasets import Dataset


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def make_model(graph_text, opset=17, **initializers):
    """A model from a graph in ONNX's text syntax. Its unnamed nodes are given names."""
    proto = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> main {graph_text}')
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in initializers.items())
    model = ir.from_proto(proto)
    NameFixPass()(model)
    return model


def with_external_weights(model, folder):
    ir.save(model, folder / "model.onnx", external_data="weights.bin", size_threshold_bytes=1024)
    return ir.load(folder / "model.onnx")


def input_specs(model):
    return [
        InputSpec(value.name, value.dtype.numpy().name, tuple(getattr(dim, "value", dim) for dim in value.shape))
        for value in model.graph.inputs
    ]


def make_dataset(folder, model, batch_size=4, **arrays):
    np.savez(folder / "data.npz", **arrays)
    return Dataset(folder / "data.npz", input_specs(model), batch_size)


def run_model(model, **feed):
    """The first output, with every node run as written."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString(), options).run(None, feed)[0]

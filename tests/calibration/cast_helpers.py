"""Casts small models, checks their types as a strongly typed network would, and runs the simulation."""

import os
from pathlib import Path

import onnx
import onnx_ir as ir

from trtcache_calibration.cast.convert import cast


def lower(model, precision="fp16", *, ranges=None, keep_float=(), folder=Path("no_weights"), check=True):
    result = cast(model, precision, ranges=ranges, keep_float=keep_float, weights_dir=folder, scratch=folder / "low")
    if check:
        onnx.shape_inference.infer_shapes(ir.to_proto(result.model), check_type=True, strict_mode=True)
    return result


def kept_results(result):
    """The reasons, by the name of each kept node's result."""
    nodes = result.model.graph.all_nodes()
    return {node.outputs[0].name: result.kept[node.name] for node in nodes if node.name in result.kept}


def operators_of(model):
    return [node.op_type for node in model.graph.all_nodes()]


def run(model, feed, folder=None, optimise=True):
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if folder:
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
    return onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString(), options).run(None, feed)

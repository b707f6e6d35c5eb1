"""Models written as text, loaded as a worker loads them, and parts run as a caller runs them."""

from contextlib import closing, contextmanager

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime

from tests.support import models
from trtcache.graph.canonical import canonical_proto
from trtcache.graph.inputs import input_specs
from trtcache.graph.model import Model
from trtcache.graph.skeleton import MODEL_FILE
from trtcache.keys.profiles import normalise_profiles
from trtcache.options import Options
from trtcache.target import Target
from trtcache_service.build.model.normalise import normalised
from trtcache_service.build.partition.analysis import analysis_of
from trtcache_service.build.partition.build_check import CheckOptions
from trtcache_service.build.partition.split import split
from trtcache_service.build.partition.support import SupportChecker
from trtcache_service.build.tensorrt.trial_process import TrialSetup
from trtcache_service.build.tensorrt.trials import Trials

TARGET = Target(backend="tensorrt-rtx", version="1", compute_capability=[], platform="linux-x86_64")


def parsed(text, opset=17, **weights):
    """Each node is named as its first output, in capitals. A weight is an array, or the shape of a random one."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "custom": 1, "com.microsoft": 1]>'
    model = onnx.parser.parse_model(f"{header} graph {text}")
    _name_nodes(model.graph)
    for name, it in weights.items():
        is_shape = isinstance(it, tuple)
        model.graph.initializer.append(models.weight(name, *it) if is_shape else onnx.numpy_helper.from_array(it, name))
    return model


def _name_nodes(graph):
    for node in graph.node:
        node.name = node.output[0].upper()
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _name_nodes(attribute.g)


def loaded(proto, folder):
    """Its large weights stay in `folder/whole.onnx`."""
    folder.mkdir(exist_ok=True)
    (path := folder / "whole.onnx").write_bytes(proto.SerializeToString())
    source = Model(path)
    model, _ = normalised(canonical_proto(source, source.weights({}), {MODEL_FILE: path.name}))
    ir.external_data.set_base_dir(model.graph, folder)
    return model


@contextmanager
def support_of(model, folder, **options):
    with closing(Trials(TrialSetup(TARGET, folder))) as trials:
        yield SupportChecker(trials, model, CheckOptions(TARGET, folder, **options))


def analysed(proto, folder, **options):
    with support_of(loaded(proto, folder), folder, **options) as support:
        return analysis_of(support)


def parts_of(model, folder, profiles, **options):
    with support_of(model, folder, profile=next(iter(profiles), None)) as support:
        return split(support, folder, folder / "parts", profiles=profiles, **options)


def saved_parts(proto, folder, profiles=(), **options):
    model = loaded(proto, folder)
    if profiles:
        profiles = normalise_profiles(Options(profiles=profiles).profiles, input_specs(Model(folder / "whole.onnx")))
    return parts_of(model, folder, profiles, **options)


def layout(parts):
    """Such as "A B | (D) | Y": ONNX parts are in brackets."""
    names = ((it.part.kind, " ".join(sorted(it.part.nodes))) for it in parts)
    return " | ".join(nodes if kind == "engine" else f"({nodes})" for kind, nodes in names)


def run(model, feed):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    session = onnxruntime.InferenceSession(source, options)
    results = session.run(None, {it.name: feed[it.name] for it in session.get_inputs()})
    return dict(zip((it.name for it in session.get_outputs()), results, strict=True))


def run_parts(parts, feed):
    """By the record alone. Every tensor must be as the record says, and within the first profile."""
    tensors = dict(feed)
    for saved in parts:
        given = {it.name: tensors[it.name] for it in saved.part.inputs}
        for name, bounds in (saved.part.profiles or [{}])[0].items():
            is_shape = all(isinstance(dim, int) for it in saved.part.inputs if it.name == name for dim in it.shape)
            numbers = given[name].reshape(-1) if is_shape else given[name].shape
            assert all(low <= it <= high for low, it, high in zip(bounds.min, numbers, bounds.max, strict=True)), name
        results = run(saved.model, given)
        assert list(results) == [it.name for it in saved.part.outputs]
        tensors |= results
        for it in (*saved.part.inputs, *saved.part.outputs):
            if it.shape is not None and it.dtype != "string":
                array = tensors[it.name]
                assert (it.dtype, len(it.shape)) == (array.dtype.name, array.ndim)
                assert all(dim == size for dim, size in zip(it.shape, array.shape, strict=True) if isinstance(dim, int))
    return tensors


def assert_same_outputs(proto, parts, **feed):
    tensors = run_parts(parts, feed)
    for name, expected in run(proto, feed).items():
        np.testing.assert_array_equal(tensors[name], expected, strict=True)


def floats(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)

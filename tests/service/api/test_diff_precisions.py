"""Which nodes `diff` lists, and how the info counts layers, on real builds."""

from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from onnx import helper, numpy_helper

from tests.support import models
from trtcache.store.manifests import EngineManifest
from trtcache_service.engines.diff import diff_engines

UNCHECKED = {"accuracy": {"on_miss": "warn"}}
INT8 = {"precision": "int8", "quantization": {"smoothing": False}} | UNCHECKED
PRODUCTS = {"conv1", "conv2", "gemm", "matmul"}
OTHER_ARITHMETIC = {"relu", "skip", "deconv", "mean", "bias", "softmax"}


def node(operator, inputs, name, **attributes):
    """It is named after its output."""
    return helper.make_node(operator, inputs.split(), [name], name=name, **attributes)


def mixed():
    nodes = [
        node("Conv", "x w1 b1", "conv1", pads=[1] * 4),
        node("Relu", "conv1", "relu"),
        node("Conv", "relu w2 b2", "conv2", pads=[1] * 4),
        node("Add", "conv2 relu", "skip"),
        node("ConvTranspose", "skip w3 b3", "deconv", strides=[2, 2]),
        node("ReduceMean", "deconv", "mean", axes=[2, 3]),
        node("Flatten", "mean", "flatten"),
        node("Gemm", "flatten w4 b4", "gemm", transB=1),
        node("MatMul", "gemm w5", "matmul"),
        node("Add", "matmul b5", "bias"),
        node("Softmax", "bias", "softmax"),
    ]
    shapes = [(32, 32, 3, 3), (32, 32, 3, 3), (32, 32, 2, 2), (32, 32), (32, 32)]
    weights = [models.weight(f"w{n}", *shape) for n, shape in enumerate(shapes, start=1)]
    weights += [models.weight(f"b{n}", 32) for n in range(1, 6)]
    return models.model(nodes, [models.tensor("x", [4, 32, 8, 8])], [models.tensor("softmax", None)], weights)


def as_changes(diff):
    return {it["name"]: (it["was"], it["now"]) for it in diff["layers"]}


def changes(server, first, second):
    return as_changes(server.get(first, f"diff/{second['key']}").json())


def changes_as_released(server, *records):
    """The same for entries whose infos lack what the first release did not write."""

    def manifest(key):
        (path,) = server.cache.glob(f"v1/engines/*/{key}/manifest.json")
        return EngineManifest.load(path.read_bytes())

    def layers(of):
        info = server.get({"key": of.spec.key}, "info").json()
        return info | {"trtcache": {"layers_by_precision": {}}}

    files = SimpleNamespace(manifest=manifest, layers=layers)
    return as_changes(diff_engines(files, *(it["key"] for it in records)).model_dump())


@pytest.fixture(scope="module")
def built(server):
    model, data = mixed(), models.images(4)
    return SimpleNamespace(
        fp32=server.build(model),
        fp16=server.build(model, {"precision": "fp16", "keep_float": ["softmax"]}),
        bf16=server.build(model, {"precision": "bf16"}),
        int8=server.build(model, INT8, calibration_data=data),
        both=server.build(model, INT8 | {"remainder": "fp16"}, calibration_data=data),
    )


@pytest.mark.parametrize("listed", [changes, changes_as_released])
def test_only_nodes_whose_arithmetic_changed_are_listed(server, built, listed):
    # TensorRT-RTX dequantizes the operands of a ConvTranspose, and runs it in float.
    assert listed(server, built.fp32, built.int8) == dict.fromkeys(PRODUCTS, ("Float", "Int8"))
    assert listed(server, built.int8, built.fp32) == dict.fromkeys(PRODUCTS, ("Int8", "Float"))
    for record, now in ((built.fp16, "Half"), (built.bf16, "BFloat16")):
        # It also runs a ConvTranspose in the type of its neighbours, whatever the graph says.
        kept = set(record["accuracy"]["kept_float"]) - {"deconv"}
        assert listed(server, built.fp32, record) == dict.fromkeys((PRODUCTS | OTHER_ARITHMETIC) - kept, ("Float", now))
    remainder = OTHER_ARITHMETIC - set(built.both["accuracy"]["kept_float"])
    assert listed(server, built.int8, built.both) == dict.fromkeys(remainder, ("Float", "Half"))


def test_a_layer_that_only_dequantizes_is_not_counted_as_int8(server, built):
    info = server.get(built.int8, "info").json()
    stated = zip(info["Layers"], info["trtcache"]["layer_precisions"], strict=True)
    assert [layer["LayerType"] for layer, precision in stated if precision == "Int8"] == [
        *["correlation"] * 2,
        *["gemm"] * 2,
    ]
    assert info["trtcache"]["layers_by_precision"] == {"Int8": 4, "Float": len(info["Layers"]) - 4}


def test_nodes_are_matched_whatever_they_were_called_in_each_build(server):
    model = models.conv()
    for it in model.graph.node:
        it.name = ""
    plain = server.build(model)
    named = server.build(models.renamed(with_names(model)), {"precision": "fp16"})
    assert list(changes(server, plain, named)) == ["other_n0", "other_n1", "other_n2"]
    int8 = server.build(model, INT8, calibration_data=models.images())
    expected = dict.fromkeys(("node_of_c1", "node_of_c2"), ("Float", "Int8"))
    assert changes(server, plain, int8) == changes_as_released(server, plain, int8) == expected


def test_between_different_models_a_node_may_be_in_only_one(server):
    plain, longer = server.build(models.conv()), server.build(models.conv(last="Tanh"))
    assert changes(server, plain, longer) == {"last": (None, "Float")}


def with_names(model):
    copy = type(model).FromString(model.SerializeToString())
    for place, it in enumerate(copy.graph.node):
        it.name = f"n{place}"
    return copy


def constant(name, value, dtype=np.float32):
    return numpy_helper.from_array(np.asarray(value).astype(dtype), name)


def product_in(precision, rows):
    """A MatMul and a Relu, as an exporter would quantize them."""
    values, fp8 = numpy_helper.to_array(models.weight("w", 64, 64)).clip(-2, 2) * 3, ml_dtypes.float8_e4m3fn
    nodes, operands, weights = [], "x w", [constant("w", values)]
    if precision in ("Int8", "FP8"):
        dtype, operands = np.int8 if precision == "Int8" else fp8, "a b"
        nodes = [node("QuantizeLinear", "x s z", "q"), node("DequantizeLinear", "q s z", "a")]
        nodes.append(node("DequantizeLinear", "w s z", "b"))
        weights = [constant("w", values, dtype), constant("s", 0.1), constant("z", 0, dtype)]
    elif precision == "Int4":
        nodes, operands = [node("DequantizeLinear", "w s", "b", axis=0, block_size=32)], "x b"
        weights = [constant("w", values, ml_dtypes.int4), constant("s", np.full((2, 64), 0.1))]
    elif precision == "FP4":
        how = {"domain": "trt", "axis": -1, "block_size": 16, "scale_type": 17}
        nodes = [
            helper.make_node("TRT_FP4DynamicQuantize", ["x", "g"], ["q", "qs"], name="q", **how),
            node("DequantizeLinear", "qs g", "as"),
            node("DequantizeLinear", "q as", "a", axis=-1, block_size=16),
            node("DequantizeLinear", "ws g", "bs"),
            node("DequantizeLinear", "w bs", "b", axis=0, block_size=16),
        ]
        operands = "a b"
        weights = [constant("w", values, ml_dtypes.float4_e2m1fn), constant("ws", np.ones((4, 64)), fp8)]
        weights.append(constant("g", 0.1))
    nodes += [node("MatMul", operands, "fc"), node("Relu", "fc", "y")]
    model = models.model(nodes, *([models.tensor(it, [rows, 64])] for it in "xy"), weights, domains=["trt"])
    model.opset_import[0].version, model.ir_version = 23, 11
    return model


@pytest.mark.parametrize(("precision", "rows"), [("Int8", 32), ("FP8", 32), ("Int4", 32), ("Int4", 1), ("FP4", 32)])
def test_a_model_that_came_quantized(server, precision, rows):
    plain, record = server.build(product_in("Float", rows)), server.build(product_in(precision, rows))
    assert changes(server, plain, record) == changes_as_released(server, plain, record) == {"fc": ("Float", precision)}
    own = server.get(record, "info").json()["trtcache"]
    assert (own["layers_by_precision"][precision], own["node_precisions"]) == (1, {"fc": precision, "y": "Float"})

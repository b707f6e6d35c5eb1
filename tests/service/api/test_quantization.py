"""Smoothing, FP8, INT4 and `reference_model`, through a server and real TensorRT."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from tests.support import models
from tests.support.server import problem

DATA = np.random.default_rng(0).standard_normal((64, 64)).astype(np.float32)
SAVED = {"debug": {"save_model": True}}


def layers():
    nodes = [
        helper.make_node("MatMul", ["x", "w1"], ["a"], name="first"),
        helper.make_node("Relu", ["a"], ["b"], name="relu"),
        helper.make_node("Gemm", ["b", "w2"], ["c"], name="second", transB=1),
        helper.make_node("Tanh", ["c"], ["y"], name="tanh"),
    ]
    weights = [
        numpy_helper.from_array(np.random.default_rng(seed).normal(0, 0.1, shape).astype(np.float32), f"w{seed}")
        for seed, shape in ((1, (64, 128)), (2, (32, 128)))
    ]
    return models.model(nodes, [models.tensor("x", [4, 64])], [models.tensor("y", [4, 32])], weights)


def node_types(server, record):
    return server.get(record, "info").json()["trtcache"]["node_precisions"]


def test_smoothing_keeps_a_layer_with_outliers_in_int8_and_leaves_the_table_alone(server):
    model, data = models.fragile()
    plain, record = server.build(model), server.build(model, {"precision": "int8"}, calibration_data=data)
    accuracy = record["accuracy"]
    assert (accuracy["met"], accuracy["layers_lowered"], accuracy["compared_with"]) == (True, 3, "float_model")
    table = models.table_scales(server.get(record, "calibration").text)
    assert accuracy["changed_scales"]["a"]["smoothed"]
    assert accuracy["changed_scales"]["a"]["table_scale"] == table["a"]
    assert node_types(server, record) == dict.fromkeys(node_types(server, plain), "Int8")

    supplied = server.get(record, "calibration").content
    exact = server.build(model, {"precision": "int8"}, calibration_data=data, calibration_table=supplied)
    assert (exact["accuracy"]["changed_scales"], exact["accuracy"]["kept_float"]) == ({}, ["second"])


@pytest.mark.parametrize(("precision", "name", "capability"), [("fp8", "FP8", "8.9"), ("int4", "Int4", "8.0")])
def test_tensorrt_really_uses_the_narrow_type(server, precision, name, capability):
    options = {"precision": precision} | ({"quantization": {"block_size": 32}} if precision == "int4" else {})
    record = server.build(layers(), options, calibration_data=DATA)
    assert (record["precision"], record["min_compute_capability"]) == (precision, capability)
    assert (record["accuracy"]["met"], record["accuracy"]["layers_lowered"]) == (True, 2)
    assert (record["calibration"] is None) == (precision == "int4")
    assert node_types(server, record) == {"first": name, "relu": "Half", "second": name, "tanh": "Half"}
    assert record["warnings"] == []


def test_int4_needs_no_data_and_fp8_does(server):
    record = server.build(layers(), {"precision": "int4", "quantization": {"block_size": 32}})
    assert (record["accuracy"]["checked"], node_types(server, record)["first"]) == (False, "Int4")
    assert "unchecked" in record["warnings"][0]
    assert "FP8 needs scales" in problem(server.post(layers(), {"precision": "fp8"}), 422, "calibration_required")


@pytest.mark.parametrize(("precision", "gpu", "needed"), [("fp8", "8.6", "8.9"), ("int4", "7.5", "8.0")])
def test_a_target_that_lacks_the_format_is_refused_with_what_it_needs(server, precision, gpu, needed):
    options = {"precision": precision, "target": {"compute_capability": gpu}}
    assert needed in problem(server.post(layers(), options, calibration_data=DATA), 422, "invalid_options")


def test_an_int8_model_is_not_quantized_again(server):
    assert "already has INT8" in problem(
        server.post(models.prequantized(), {"precision": "int4"}), 422, "invalid_options"
    )


@pytest.fixture(scope="module")
def int4_upload(server):
    """An INT4 model whose scales are negative, as some quantizers write them."""
    model = onnx.load_from_string(server.get(server.build(layers(), {"precision": "int4"} | SAVED), "model").content)
    for tensor in model.graph.initializer:
        values = numpy_helper.to_array(tensor)
        negated = -values if values.dtype == np.float32 else np.minimum(-values.astype(int), 7).astype(values.dtype)
        tensor.CopyFrom(numpy_helper.from_array(negated, tensor.name))
    return model


def test_a_quantized_upload_gets_its_true_figure_from_a_reference(server, int4_upload):
    itself = server.build(int4_upload, {"precision": "fp16"}, validation_data=DATA)
    assert (itself["accuracy"]["compared_with"], itself["accuracy"]["kept_float"]) == ("quantized_model", [])
    assert itself["accuracy"]["cosine"] > 0.9999
    assert "reference_model" in itself["warnings"][0]

    for precision in ("int4", "fp32"):
        options = {"precision": precision, "accuracy": {"min_cosine": 0.9}}
        true = server.build(int4_upload, options, validation_data=DATA, reference_model=layers())
        assert (true["precision"], true["accuracy"]["compared_with"], true["warnings"]) == (
            "int4",
            "reference_model",
            [],
        )
        assert 0.9 < true["accuracy"]["cosine"] < 0.999
    strict = {"accuracy": {"min_cosine": 0.999}}
    failed = server.post(int4_upload, strict, validation_data=DATA, reference_model=layers())
    assert "In INT4, on validation_data" in problem(failed, 422, "accuracy_not_met")


def test_negative_int4_scales_run_in_fp16_under_a_new_key(server, int4_upload):
    record = server.build(int4_upload, {"precision": "fp16"}, reference_model=layers())
    assert (record["accuracy"]["kept_float"], record["key_parts"]["lowering"]) == ([], {"version": 2})
    assert any("reference_model was not used" in it for it in record["warnings"])


def test_a_reference_that_is_no_model_is_named(server, int4_upload):
    failed = server.post(int4_upload, validation_data=DATA, reference_model=b"not a model")
    assert "reference_model" in problem(failed, 422, "invalid_model")

"""What needs a GPU. `pytest -m gpu` runs these on the real one; a plain run has them on the test doubles.

They assume nothing about the GPU's model or TensorRT's version, and skip what this pair cannot do.
"""

import numpy as np
import pytest
from onnx import TensorProto, helper

from tests.support import models
from tests.support.machine import Machine, doctor
from tests.support.server import Server, problem
from trtcache.capabilities import Feature
from trtcache.options import BuilderOptions
from trtcache.target import AvailableTarget


@pytest.fixture(scope="module", params=[pytest.param("real", marks=pytest.mark.gpu), "test-double"])
def environment(request, tmp_path_factory):
    own = Machine(tmp_path_factory.mktemp("machine")).environment if request.param == "test-double" else {}
    return own | {"TRTCACHE_BACKEND": "tensorrt", "TRTCACHE_GPUS": "0"}


@pytest.fixture(scope="module")
def server(environment, tmp_path_factory):
    with Server(tmp_path_factory.mktemp("gpu"), **environment) as running:
        ready = running.client.get("/readyz")
        assert ready.status_code == 200, ready.text
        yield running


def target_of(server, *features):
    target = AvailableTarget(**server.client.get("/targets").json()["items"][0])
    if lacking := [feature.subject for feature in features if not target.has(feature)]:
        pytest.skip(f"{target.describe()} lacks {lacking}")
    return target


def assert_follows_the_model(record, data="random", least=0.999):
    on_gpu = record["accuracy"]["gpu"]
    assert (on_gpu["data"], on_gpu["cosine"] > least) == (data, True), record
    assert all(it["median_ms"] > 0 for it in on_gpu["latency"])
    return on_gpu


def test_an_engine_is_keyed_by_its_gpu_and_inspected_and_run_before_it_is_published(server):
    target, model = target_of(server), models.conv()
    record = server.build(model)
    assert record["target"] == record["key_parts"]["target"] == target.own().model_dump()
    assert {"gpu", "sm_count", "cuda"} <= record["target"].keys()
    assert server.get(record, "blob").content.startswith(b"ftrt")
    on_gpu = assert_follows_the_model(record)
    assert (on_gpu["name"], len(on_gpu["latency"]), record["warnings"]) == (target.gpu, 1, [])

    info = server.get(record, "info").json()
    assert (info["trtcache"]["source"], info["trtcache"]["gpu"], info["Bindings"]) == ("inspector", on_gpu, ["x", "y"])
    assert any("conv1" in layer["Metadata"] for layer in info["Layers"])
    assert info["trtcache"]["layers_by_precision"]["Float"] > 0
    x = info["I/O Tensors"][0]
    assert (x["IOMode"], x["DataType"], x["ProfileInfo"][0]["MaxShape"]) == ("Input", "Float", [1, 32, 8, 8])
    assert server.post(model, {"target": {"gpu": target.gpu}}).json()["cached"]


def test_each_profile_is_timed_and_the_data_finds_one(server):
    profiles = [{"x": {"min": [low, 32, 8, 8], "max": [high, 32, 8, 8]}} for low, high in ((8, 16), (3, 4))]
    options = {"precision": "fp16", "profiles": profiles, "calibration": {"batch_size": 4}}
    record = server.build(models.conv("batch"), options, validation_data=models.images(9))
    on_gpu = assert_follows_the_model(record, "validation_data")
    assert (on_gpu["samples"], on_gpu["met"], [it["profile"] for it in on_gpu["latency"]]) == (9, True, [0, 1])


def test_a_shape_input_is_read_on_the_host(server):
    inputs = [models.tensor("x", [4, 8]), models.tensor("shape", [2], TensorProto.INT64)]
    nodes = [helper.make_node("Mul", ["x", "w"], ["m"]), helper.make_node("Reshape", ["m", "shape"], ["y"])]
    model = models.model(nodes, inputs, [models.tensor("y", None)], [models.weight("w", 4, 8)])
    assert_follows_the_model(server.build(model, {"profiles": [{"shape": [2, 16]}]}))


def test_an_output_whose_size_the_data_decides(server):
    nodes = [helper.make_node("Greater", ["x", "w"], ["mask"]), helper.make_node("NonZero", ["mask"], ["y"])]
    outputs = [models.tensor("y", None, TensorProto.INT64)]
    model = models.model(nodes, [models.tensor("x", [4, 8])], outputs, [models.weight("w", 4, 8)])
    (y,) = server.build(model)["accuracy"]["gpu"]["outputs"]
    assert (y["max_error"], y["top1_agreement"]) == (0, 1)


def test_formats_reach_the_engine_and_its_data_is_laid_out_for_them(server):
    formats = {"input_formats": "fp16:hwc8", "output_formats": {"y": "fp16:chw2"}}
    record = server.build(models.picture_model(), {"precision": "fp16", "builder": formats})
    assert_follows_the_model(record)
    x, y = server.get(record, "info").json()["I/O Tensors"]
    assert (x["DataType"], y["DataType"]) == ("Half", "Half")
    assert "8" in x["ProfileInfo"][0]["Format"]
    assert "Two wide" in y["ProfileInfo"][0]["Format"]


def test_a_stripped_engine_is_refitted_before_it_is_run(server):
    model = models.conv()
    whole, stripped = (server.build(model, {"builder": {name: True}}) for name in ("refit", "strip_weights"))
    assert stripped["engine"]["size"] < whole["engine"]["size"]
    assert "holds no weights" in stripped["warnings"][0]
    assert_follows_the_model(whole)
    assert_follows_the_model(stripped)


def test_hardware_compatibility_and_weight_streaming(server):
    target_of(server, Feature.AMPERE_PLUS, BuilderOptions.requirements()["weight_streaming"])
    options = {"target": {"hardware_compatibility": "ampere_plus"}, "builder": {"weight_streaming": True}}
    record = server.build(models.dense(), options)
    assert (record["target"]["hardware_compatibility"], "gpu" in record["target"]) == ("ampere_plus", False)
    assert_follows_the_model(record)


def test_an_engine_for_windows_has_its_layers_from_the_log(server):
    target_of(server, Feature.WINDOWS)
    response = server.post(models.conv(), {"target": {"platform": "windows-x86_64"}})
    if response.json().get("code") == "target_unavailable":
        pytest.skip(response.json()["detail"])
    record = response.json()
    assert (record["target"]["platform"], record["accuracy"]) == ("windows-x86_64", None)
    assert record["warnings"] == ["This engine is for windows-x86_64, so it has not been loaded or run."]
    info = server.get(record, "info").json()
    assert (info["trtcache"]["source"], info["Bindings"]) == ("build_log", ["x", "y"])
    assert info["trtcache"]["layers_by_precision"]["Float"] > 0


def test_native_calibration_publishes_tensorrts_table_and_lowers_by_it(server):
    target = target_of(server, Feature.NATIVE_CALIBRATION)
    options = {"precision": "int8", "calibration": {"method": "native", "batch_size": 4}}
    options |= {"accuracy": {"min_cosine": 0.9}} | models.batches("x", 1, 4, 32, 8, 8)
    data = models.images(10)  # the last batch is short
    record = server.build(models.conv("batch"), options, calibration_data=data)
    assert (record["calibration"]["method"], record["calibration"]["samples"]) == ("native", 10)
    assert record["key_parts"]["calibration"]["calibrator"] == target.own().model_dump()
    table = server.get(record, "calibration").text
    assert table.startswith("TRT-{}{:02}{:02}-EntropyCalibration2\n".format(*map(int, target.version.split("."))))
    assert 0.3 < models.table_scales(table)["x"] * 127 / np.abs(data).max() < 2
    assert server.get(record, "info").json()["trtcache"]["layers_by_precision"]["Int8"] > 0
    assert_follows_the_model(record, "calibration_data", least=0.9)


def test_native_calibration_whose_data_breaks_off_publishes_nothing(server):
    target_of(server, Feature.NATIVE_CALIBRATION)
    data = models.images(10)
    data[2, 0, 0, 0] = np.nan
    before = server.files("calibration", "engines")
    options = {"precision": "int8", "calibration": {"method": "native"}}
    assert "'x'" in problem(server.post(models.conv(), options, calibration_data=data), 422, "invalid_calibration")
    assert server.files("calibration", "engines") == before


def test_doctor_proves_the_whole_path(environment, tmp_path):
    status, findings = doctor("--build", "--cache-dir", tmp_path, **environment)
    assert status == 0, findings
    assert {"driver", "GPU 0", "TensorRT", "cache directory", "build fp32", "build int8"} <= findings.keys()
    assert "ms in profile 0" in findings["build int8"]["detail"]
    assert not any((tmp_path / "v1" / "engines").iterdir())

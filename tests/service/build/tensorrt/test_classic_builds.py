"""Classic TensorRT behind a real server: what reaches the builder, and what happens when the GPU or a build fails."""

import json
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, helper

from tests.support import models
from tests.support.machine import ELEVEN, H100, L4, L40S, OLDEST, ORIN, built
from tests.support.server import eventually, problem, run

NATIVE = {"precision": "int8", "calibration": {"method": "native"}}


def test_classic_is_the_default_and_stays_out_of_the_server(classic, machine):
    machine.become()
    (target,) = classic.client.get("/targets").json()["items"]
    assert (target["backend"], target["gpu"], target["sm_count"], target["cuda"]) == ("tensorrt", "NVIDIA L4", 58, 12)
    refused = classic.post(models.dense(), {"target": {"backend": "tensorrt-rtx"}})
    assert "It has tensorrt 10.16.1.11" in problem(refused, 422, "target_unavailable")
    mapped = Path(f"/proc/{classic.process.pid}/maps").read_text()
    assert [name for name in ("libnvinfer", "libtensorrt_rtx") if name in mapped] == []


def test_a_gpu_that_has_gone_refuses_builds_with_no_fallback(classic, machine):
    machine.become()
    record = classic.build(models.dense())
    machine.become(gpus=[], noticed=False)
    assert "no CUDA-capable device" in problem(classic.post(models.dense()), 503, "unavailable")
    assert "nvidia-smi" in problem(classic.client.get("/readyz"), 503, "unavailable")
    problem(classic.post(models.dense(), {"target": {"backend": "tensorrt-rtx"}}), 503, "unavailable")
    assert classic.get(record, "blob").status_code == 200
    machine.become()
    eventually(lambda: classic.client.get("/readyz").status_code == 200)


def test_a_gpu_swapped_under_the_server_never_builds_under_the_old_key(classic, machine):
    machine.become()
    model = models.dense()
    on_l4 = classic.post(model, dry_run=True).json()
    machine.become(gpus=[L40S], noticed=False)
    detail = problem(classic.post(model), 503, "unavailable")
    assert ("NVIDIA L4'" in detail, "NVIDIA L40S'" in detail) == (True, True)
    on_l40s = classic.build(model)
    assert (on_l40s["target"]["gpu"], on_l40s["key"] != on_l4["key"]) == ("NVIDIA L40S", True)
    machine.become(gpus=[L40S])


def test_options_reach_the_builder(classic, machine):
    machine.become()
    builder = dict.fromkeys(("sparsity", "version_compatible", "refit", "strip_weights", "weight_streaming"), True)
    options = {"builder": builder | {"tf32": False}, "target": {"hardware_compatibility": "same_compute_capability"}}
    engine = built(classic, classic.build(models.dense(), options))
    assert engine["flags"] == ["REFIT", "SPARSE_WEIGHTS", "STRIP_PLAN", "VERSION_COMPATIBLE", "WEIGHT_STREAMING"]
    assert (engine["hardware_compatibility_level"], engine["runtime_platform"]) == ("SAME_COMPUTE_CAPABILITY", None)

    options = {"builder": {"version_compatible": True}, "target": {"platform": "Windows-AMD64"}}
    engine = built(classic, classic.build(models.dense(), options))
    assert engine["flags"] == ["EXCLUDE_LEAN_RUNTIME", "TF32", "VERSION_COMPATIBLE"]
    assert (engine["hardware_compatibility_level"], engine["runtime_platform"]) == (None, "WINDOWS_AMD64")

    options = {"builder": {"version_compatible": True, "exclude_lean_runtime": True}}
    engine = built(classic, classic.build(models.dense(), options))
    assert engine["flags"] == ["EXCLUDE_LEAN_RUNTIME", "TF32", "VERSION_COMPATIBLE"]


@pytest.mark.parametrize(
    ("fault", "options", "code", "message"),
    [
        ("does not load", {}, "build_failed", "does not load: IRuntime::deserializeCudaEngine"),
        ("illegal access", {}, "build_failed", "illegal memory access"),
        ("no memory", {}, "out_of_memory", "memory of GPU 0, NVIDIA L4"),
        ("refused flag", {}, "invalid_options", "TensorRT refuses the options"),
        ("no lean runtime", {"builder": {"version_compatible": True}}, "target_unavailable", "tensorrt-lean"),
        ("calibration stops", NATIVE, "invalid_calibration", "after 2 of 8 batches"),
        ("wrong outputs", {}, "accuracy_not_met", "On NVIDIA L4, on validation_data, the cosine of output 'y' is -1"),
    ],
)
def test_nothing_is_published_after_a_fault(classic, machine, fault, options, code, message):
    machine.become(fault=fault)
    before, data = classic.files("engines", "calibration"), models.images()
    response = classic.post(models.conv(), options, calibration_data=data, validation_data=data)
    assert message in problem(response, 422, code)
    assert classic.files("engines", "calibration") == before


def test_wrong_outputs_only_warn_where_that_is_asked_for_or_the_data_is_random(classic, machine):
    machine.become(fault="wrong outputs")
    record = classic.build(models.conv(), {"accuracy": {"on_miss": "warn"}}, validation_data=models.images(2))
    assert (record["accuracy"]["gpu"]["met"], len(record["warnings"])) == (False, 1)
    record = classic.build(models.conv())
    assert (record["accuracy"]["gpu"]["met"], "with random inputs" in record["warnings"][0]) == (None, True)


def test_data_that_fits_no_profile_is_reported(classic, machine):
    machine.become()
    options = {"calibration": {"batch_size": 4}} | models.batches("x", 1, 2, 32, 8, 8)
    record = classic.build(models.conv("batch"), options, validation_data=models.images(5))
    assert record["accuracy"]["gpu"]["samples"] == 1
    assert "4 of the 5 samples of validation_data fit no profile" in record["warnings"][0]


@pytest.mark.parametrize(
    ("node", "element", "timed", "warning"),
    [
        (("RandomNormalLike", ["x"]), TensorProto.FLOAT, 1, "node 'node' makes random numbers"),
        (("Gather", ["w", "x"]), TensorProto.INT64, 0, "the model does not run on random inputs"),
    ],
)
def test_a_model_that_cannot_be_compared_is_published_with_the_reason(classic, machine, node, element, timed, warning):
    machine.become()
    nodes, inputs = [helper.make_node(*node, ["y"], name="node")], [models.tensor("x", [4], element)]
    record = classic.build(models.model(nodes, inputs, [models.tensor("y", None)], [models.weight("w", 1, 8)]))
    on_gpu = record["accuracy"]["gpu"]
    assert (on_gpu["data"], len(on_gpu["latency"]), warning in record["warnings"][0]) == (None, timed, True)


def test_an_unreadable_inspector_gives_way_to_the_log(classic, machine):
    machine.become(fault="broken inspector")
    record = classic.build(models.conv())
    info = classic.get(record, "info").json()
    assert (info["trtcache"]["source"], "cannot be read" in record["warnings"][0]) == ("build_log", True)
    assert any("conv1" in layer["Metadata"] for layer in info["Layers"])


def test_a_native_table_made_alone_serves_the_engine(classic, machine):
    machine.become()
    model, data = models.conv(), models.images(2)
    table = classic.build(model, NATIVE, route="/calibrations", calibration_data=data)
    assert (table["method"], table["key_parts"]["calibrator"]["gpu"]) == ("native", "NVIDIA L4")
    used = classic.build(model, NATIVE, calibration_data=data)["calibration"]
    assert (used["key"], used["cached"]) == (table["key"], True)


def test_native_calibration_refuses_samples_of_several_shapes(classic, machine):
    machine.become()
    model = models.picture_model()
    model.graph.input[0].type.tensor_type.shape.dim[3].dim_param = "width"
    data = models.zipped({f"{width}.npy": np.ones((1, 3, 8, width), np.float32) for width in (8, 9)})
    options = NATIVE | {"profiles": [{"x": {"min": [1, 3, 8, 8], "max": [1, 3, 8, 9]}}]}
    detail = problem(classic.post(model, options, calibration_data=data), 422, "invalid_calibration")
    assert "[1, 3, 8, 8] in batch 1 and [1, 3, 8, 9] in batch 2" in detail


def test_builds_take_turns_on_each_gpu_and_merge_their_timings(classic, machine, tmp_path):
    machine.become(gpus=[H100, H100], gate=tmp_path)
    records = [classic.post(models.dense(), wait=0).json() for _ in range(3)]
    eventually(lambda: any("Waiting for a GPU" in classic.get(record, "log").text for record in records))
    eventually(lambda: len(list(tmp_path.iterdir())) == 2)
    assert sorted(path.name[:4] for path in tmp_path.iterdir()) == ["gpu0", "gpu1"]
    (tmp_path / "open").touch()
    engines = [built(classic, classic.get(record, params={"wait": 100}).json()) for record in records]
    assert built(classic, classic.build(models.dense()))["timings_given"] == sorted(it["timed"] for it in engines)

    # The same target under another driver, whose TensorRT refuses those timings.
    machine.become(gpus=[H100, H100], driver=13000, noticed=False)
    first, second = (built(classic, classic.build(models.dense())) for _ in range(2))
    assert (first["timings_given"], second["timings_given"]) == ([], [first["timed"]])


def test_a_request_chooses_among_unlike_gpus(classic, machine):
    machine.become(gpus=[L4, H100])
    assert "fits several targets" in problem(classic.post(models.dense()), 422, "target_unavailable")
    record = classic.build(models.dense(), {"target": {"compute_capability": 90}})
    assert (record["target"]["gpu"], built(classic, record)["gpu"]) == (H100["name"], 1)


def test_the_oldest_tensorrt_builds_and_calibrates(classic, machine):
    machine.become(OLDEST)
    record = classic.build(models.conv(), NATIVE, calibration_data=models.images())
    assert (record["target"]["version"], record["accuracy"]["gpu"]["met"]) == (OLDEST, True)


def test_tensorrt_11_builds_int8_and_for_the_dla(classic, machine):
    machine.become(ELEVEN, [ORIN])
    record = classic.build(models.conv(), {"precision": "int8"}, calibration_data=models.images())
    info = classic.get(record, "info").json()
    assert (info["trtcache"]["source"], info["Bindings"]) == ("inspector", ["x", "y"])
    assert (record["accuracy"]["gpu"]["met"], info["trtcache"]["layers_by_precision"]["Int8"] > 0) == (True, True)

    refused = classic.post(models.dense(), {"builder": {"dla_core": 1}})
    assert "set builder.gpu_fallback" in problem(refused, 422, "invalid_options")
    record = classic.build(models.dense(), {"builder": {"dla_core": 1, "gpu_fallback": True}})
    engine = built(classic, record)
    assert (engine["default_device_type"], engine["dla_core"], "GPU_FALLBACK" in engine["flags"]) == ("DLA", 1, True)
    assert record["warnings"] == ["No layer of this engine runs on the DLA: all fell back to the GPU."]


def test_the_command_takes_the_new_flags(machine, tmp_path):
    machine.become(gpus=[L4, H100, H100])
    (path := tmp_path / "model.onnx").write_bytes(models.as_bytes(models.conv()))
    flags = ["--gpus=0,2", "--gpu=h100 80gb hbm3", "--refit", "--input-format=x=fp16", "--output-format=hwc"]
    result = run(
        "build", path, "--json", "-o", tmp_path / "out", "--cache-dir", tmp_path, *flags, **machine.environment
    )
    assert "On NVIDIA H100 80GB HBM3: cosine 1.0000 with random inputs, 0.25 ms in profile 0" in result.stderr
    builder = json.loads(result.stdout)["key_parts"]["options"]["builder"]
    assert builder == {"refit": True, "input_formats": {"x": "fp16:linear"}, "output_formats": {"*": "hwc"}}
    assert json.loads((tmp_path / "out").read_bytes()[4:])["gpu"] == 2

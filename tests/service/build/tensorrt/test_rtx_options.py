"""The options of classic TensorRT that TensorRT-RTX has too, in real builds."""

import pytest
import tensorrt_rtx as trt
from onnx import TensorProto, helper

from tests.support import models
from tests.support.machine import H100, L4
from tests.support.server import Server, problem
from trtcache.options import BuilderOptions
from trtcache.target import Target
from trtcache_service.build.tensorrt.config import create_config


def io_tensors(server, record):
    tensors = server.get(record, "info").json()["I/O Tensors"]
    return {it["Name"]: (it["DataType"], it["ProfileInfo"][0]["Format"]) for it in tensors}


def test_a_lowered_engine_can_take_and_give_fp16_with_no_detour(server):
    options = {"precision": "fp16", "builder": {"input_formats": "fp16:hwc8", "output_formats": "FP16:chw"}}
    record = server.build(models.conv(), options)
    tensors = io_tensors(server, record)
    assert [dtype for dtype, _ in tensors.values()] == ["Half", "Half"]
    assert ("kHWC8" in tensors["x"][1], "kLINEAR" in tensors["y"][1]) == (True, True)
    assert "Float" not in server.get(record, "info").json()["trtcache"]["layers_by_precision"]


def test_tensors_keep_their_names_and_take_their_own_types(server):
    nodes = [helper.make_node("Gather", ["table", "ids"], ["a"]), helper.make_node("Relu", ["a"], ["b"])]
    outputs = [models.tensor(name, [4, 8]) for name in "ab"]
    model = models.model(nodes, [models.tensor("ids", [4], TensorProto.INT64)], outputs, [models.weight("table", 9, 8)])
    builder = {"input_formats": "int32", "output_formats": {"*": "bf16", "b": "linear"}, "weight_streaming": True}
    tensors = io_tensors(server, server.build(model, {"builder": builder}))
    assert {name: dtype for name, (dtype, _) in tensors.items()} == {"ids": "Int32", "a": "BFloat16", "b": "Float"}


@pytest.mark.parametrize(
    ("builder", "message"),
    [
        ({"input_formats": "hwc8"}, "A format does not fit its tensor"),
        (
            {"output_formats": {"yy": "hwc"}},
            "names 'yy', which is no output of the model. Its outputs are 'y'. Did you mean 'y'?",
        ),
        ({"output_formats": "int8"}, "asks for 'y' in int8, but the model has it in float32"),
    ],
)
def test_a_format_that_cannot_be_had_is_refused(server, builder, message):
    assert message in problem(server.post(models.conv(), {"builder": builder}), 422, "invalid_options")


def test_with_a_gpu_an_rtx_engine_must_load_unless_it_is_for_another(machine, tmp_path):
    """The GPU is a test double's, so the real TensorRT-RTX finds no driver."""
    machine.become(gpus=[H100, L4], driver=13040)
    with Server(tmp_path, "--backend", "tensorrt-rtx", **machine.environment) as server:
        assert "The new engine does not load" in problem(server.post(models.dense()), 422, "build_failed")
        record = server.build(models.dense(), {"target": {"compute_capability": 86}})
        assert server.get(record, "info").json()["trtcache"]["source"] == "build_log"


def test_tuning_settings_are_applied_or_left_out_with_a_warning(server):
    model = models.dense()
    applied = {"max_aux_streams": 0, "tactic_sources": "-jit_convolutions", "runtime_activation_resize": True}
    applied |= {"direct_io": True, "distributive_independence": True, "aliased_plugin_io": True}
    record = server.build(
        model, {"builder": applied | {"tactic_sources": "+CUBLAS,-jit_convolutions", "max_tactics": 2}}
    )
    assert record["key_parts"]["options"]["builder"] == applied
    unused = [it.partition(" was not used")[0] for it in record["warnings"]]
    assert unused == ["builder.max_tactics", "builder.tactic_sources +cublas"]

    options = BuilderOptions(**applied, tiling_optimization_level=2, max_tactics=2)
    config = create_config(trt, trt.Builder(trt.Logger()), options, Target(**record["target"]))
    assert (config.max_aux_streams, config.max_num_tactics) == (0, 2)
    assert config.get_tactic_sources() == 1 << int(trt.TacticSource.EDGE_MASK_CONVOLUTIONS)
    assert config.tiling_optimization_level == trt.TilingOptimizationLevel.MODERATE
    assert config.get_preview_feature(trt.PreviewFeature.RUNTIME_ACTIVATION_RESIZE_10_10)


def test_the_limit_on_shared_memory_reaches_the_builder(server):
    options = {"tactic_shared_memory": 48 << 10}
    target = Target(**server.build(models.conv(), {"builder": options})["target"])
    builder = trt.Builder(trt.Logger(trt.Logger.INTERNAL_ERROR))
    config = create_config(trt, builder, BuilderOptions(**options), target)
    assert config.get_memory_pool_limit(trt.MemoryPoolType.TACTIC_SHARED_MEMORY) == 48 << 10

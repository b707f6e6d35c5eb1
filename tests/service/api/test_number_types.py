"""Where an engine loads follows from the number types in it."""

import json
import os
import shutil

import ml_dtypes
import pytest

from tests.cache.graph.models import summary_of
from tests.cache.keys.machines import H100, T4, classic
from tests.cache.keys.specs import spec
from tests.service.build.partition.helpers import floats, parsed
from tests.support import models, narrow_models
from tests.support.paths import FIXTURES
from tests.support.server import Server, problem
from trtcache.errors import InvalidOptionsError
from trtcache.options import TargetOptions
from trtcache.target import choose

_RELEASED = FIXTURES / "v1-number-types"
_GPUS = ("8.0", "8.6", "8.9", "12.0")


def _loads_on(server, alias):
    return [it for it in _GPUS if server.client.get(f"/aliases/{alias}?compute_capability={it}").status_code == 200]


def _listed(server, precision):
    return {it["key"] for it in server.client.get("/engines", params={"precision": precision}).json()["items"]}


@pytest.mark.parametrize(
    ("make", "precision", "lowest"),
    [
        (narrow_models.fp8, "fp8", "8.9"),
        (narrow_models.fp8_within_one_kernel, "fp8", "8.9"),
        (narrow_models.fp8_by_tensorrts_operators, "fp8", "8.9"),
        (narrow_models.fp8_in_a_function, "fp8", "8.9"),
        (narrow_models.fp8_in_a_dead_branch, "fp32", None),
        (narrow_models.int4, "int4", "8.0"),
        (narrow_models.fp4, "fp4", "12.0"),
        (narrow_models.bf16, "fp32", "8.0"),
    ],
)
def test_the_record_and_the_alias_agree_with_what_tensorrt_compiled_for(server, make, precision, lowest):
    record = server.build(make())
    assert (record["precision"], record["min_compute_capability"]) == (precision, lowest)
    assert f"accelerators={{sm{(lowest or '8.0').replace('.', '')} }}".encode() in server.get(record, "blob").content
    server.client.put(f"/aliases/{make.__name__}", json={"keys": [record["key"]]})
    assert _loads_on(server, make.__name__) == list(_GPUS[_GPUS.index(lowest or "8.0") :])
    assert record["key"] in _listed(server, precision)


@pytest.mark.parametrize(
    ("make", "options", "asked", "needs"),
    [
        (narrow_models.fp8, {}, ["8.6", "8.9"], "FP8, which needs a GPU of compute capability 8.9"),
        (narrow_models.fp4, {"partition": True}, "8.9", "FP4, which needs a GPU of compute capability 12.0"),
        (narrow_models.int4, {}, "7.5", "INT4, which needs a GPU of compute capability 8.0"),
        (models.dense, {"precision": "bf16"}, "7.5", "BF16, which needs"),
        (models.dense, {"builder": {"output_formats": "bf16"}}, "7.5", "BF16, which needs"),
    ],
)
def test_a_gpu_that_is_too_old_is_refused_before_the_build(server, make, options, asked, needs):
    jobs = server.files("jobs")
    response = server.post(make(), options | {"target": {"compute_capability": asked}})
    assert needs in problem(response, 422, "invalid_options")
    assert server.files("jobs") <= jobs


def _bf16_inside(result="float", last="Cast<to=1>"):
    text = f"(float[32,64] x) => ({result}[32,64] y) {{h = Cast<to=16>(x)  m = MatMul(h, w)  y = {last}(m)}}"
    return parsed(text, w=floats(64, 64).astype(ml_dtypes.bfloat16))


@pytest.mark.parametrize(
    ("model", "options", "lowest"),
    [
        ({}, {}, None),
        ({}, {"builder": {"output_formats": "bf16"}}, "8.0"),
        ({"result": "bfloat16", "last": "Relu"}, {}, "8.0"),
    ],
)
def test_a_bf16_model_in_fp16_needs_bf16_only_if_its_engine_has_some(server, model, options, lowest):
    model, options = _bf16_inside(**model), options | {"precision": "fp16"}
    record = server.build(model, options)
    assert record["min_compute_capability"] == lowest
    assert ("BFloat16" in json.dumps(server.get(record, "info").json()["Layers"])) == bool(lowest)
    response = server.post(model, options | {"target": {"compute_capability": "7.5"}})
    assert response.is_success == (lowest is None)


def test_a_custom_operator_may_need_the_bf16_that_it_is_given():
    model = _bf16_inside(last="custom.Widen")
    model.opset_import.add(domain="custom", version=1)
    assert spec(summary_of(model), {"precision": "fp16"}).number_types == ("bf16",)


@pytest.mark.parametrize(
    ("weight", "precision", "lowest"), [("Cast<to=1>(w)", "fp32", None), ("DequantizeLinear(w, s)", "fp8", "8.9")]
)
def test_a_partitioned_model_has_only_the_types_of_its_engines(server, weight, precision, lowest):
    text = f"(float[32,32] x) => (float[] y) {{b = {weight}  m = MatMul(x, b)  y = Det(m)}}"
    model = parsed(text, opset=21, w=floats(32, 32).astype(ml_dtypes.float8_e4m3fn), s=floats(1)[0] ** 2)
    record = server.build(model, {"partition": True, "partition_min_nodes": 1})
    assert (record["precision"], record["min_compute_capability"]) == (precision, lowest)
    assert record["key"] in _listed(server, precision)
    server.client.put(f"/aliases/parts-{precision}", json={"keys": [record["key"]]})
    assert _loads_on(server, f"parts-{precision}") == list(_GPUS[_GPUS.index(lowest or "8.0") :])


def test_classic_tensorrt_is_held_to_its_own_gpu_and_its_own_limits():
    choose([classic(H100)], TargetOptions(), ["fp4", "fp8"]).require_number_types()
    with pytest.raises(InvalidOptionsError, match=r"FP8.*8\.9 or higher, and the target has 7\.5"):
        choose([classic(T4)], TargetOptions(), ["fp8"]).require_number_types()


def test_an_alias_gives_fp8_to_the_gpus_that_have_it_and_another_engine_to_the_rest(server):
    fp8, plain = (server.build(it)["key"] for it in (narrow_models.fp8(), models.dense()))
    assert server.client.put("/aliases/both", json={"keys": [fp8, plain]}).status_code == 201
    chosen = [server.client.get(f"/aliases/both?compute_capability={it}").json()["key"] for it in _GPUS]
    assert chosen == [plain, plain, fp8, fp8]


def test_entries_and_aliases_of_the_release_are_held_to_their_types_too(tmp_path):
    cache = shutil.copytree(_RELEASED / "directory", tmp_path / "cache")
    for path in cache.rglob("*"):
        os.utime(path)  # or an old checkout would be cleaned up as unused
    stored = json.loads((_RELEASED / "entries.json").read_text())
    with Server(tmp_path) as server:
        assert _listed(server, "fp8") == {stored["fp8"]["key"], stored["fp8_within_one_kernel"]["key"]}
        assert _listed(server, "fp32") == set()
        records = {name: server.get(it).json() for name, it in stored.items()}
        assert {name: (it["precision"], it["min_compute_capability"]) for name, it in records.items()} == {
            "fp8": ("fp8", "8.9"),
            "fp8_within_one_kernel": ("fp8", "8.9"),
            "int4": ("int4", "8.0"),
            "keep_float": ("fp16", None),
        }
        assert _loads_on(server, "fp8") == _loads_on(server, "fp8_within_one_kernel") == ["8.9", "12.0"]
        assert server.client.put("/aliases/fp8", json={"keys": [stored["fp8"]["key"]]}).json()["revision"] == 1

        too_old = {"model": stored["fp8"]["model"], "options": {"target": {"compute_capability": "8.0"}}}
        assert "FP8" in problem(server.client.post("/engines", json=too_old), 422, "invalid_options")
        other = {"model": stored["keep_float"]["model"], "options": {"precision": "fp16", "keep_float": ["third"]}}
        miss = server.client.post("/engines?dry_run=true", json=other).json()["miss"]
        assert {"what": "keep_float", "was": ["second"], "now": ["third"]} in miss["differences"]

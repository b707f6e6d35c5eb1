"""`Client.load`. Each call runs in a process of its own, as TensorRT cannot be unloaded."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

from tests.support import models, signing
from tests.support.machine import DRIVER, ELEVEN, H100, L4, TEN, Machine
from tests.support.server import Server
from trtcache import Client, errors

_PROGRAM = """
import json, os, sys, trtcache
if "TEST_DOUBLE_MACHINE" in os.environ:  # Unlike TensorRT, its test double does not make a CUDA context by itself.
    import pycuda.driver as cuda
    cuda.init()
    cuda.Device(int(os.environ.get("CURRENT_GPU", 0))).retain_primary_context().push()
results = []
for name in sys.argv[1:]:
    try:
        engine = trtcache.Client(retry_for=0).load(name)
        results.append({"gpu": engine._plan["gpu"], "tensors": engine.num_io_tensors})
    except trtcache.TrtcacheError as error:
        results.append({"code": error.code, "detail": error.detail})
print(json.dumps(results))
"""

pytestmark = pytest.mark.skipif(bool(find_spec("tensorrt") or find_spec("pycuda")), reason="real ones are installed")


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    return Machine(tmp_path_factory.mktemp("machine"))


@pytest.fixture
def driver(machine, tmp_path):
    """The variables of a node with two GPUs. `machine` skips the test if there is no C compiler."""
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(command, input=DRIVER.encode(), check=True)
    return {"LD_LIBRARY_PATH": str(tmp_path), "GPUS": "2"}


@pytest.fixture
def load(tmp_path):
    def run(url, *names, **variables):
        own = {"TRTCACHE_SERVER": str(url), "TRTCACHE_CACHE_DIR": str(tmp_path / "node")}
        command = [sys.executable, "-c", _PROGRAM, *names]
        return json.loads(subprocess.check_output(command, env=os.environ | own | variables).splitlines()[-1])

    return run


def test_only_a_signed_engine_reaches_tensorrt(machine, load, tmp_path):
    machine.become(TEN, (L4,))
    node = machine.environment | {"TRTCACHE_VERIFY_KEY": str(signing.key_pair().public)}
    with Server(tmp_path, f"--signing-key={signing.key_pair().private}", **machine.environment) as server:
        url, (good, swapped) = server.client.base_url, (server.build(models.dense())["key"] for _ in range(2))
        for name, key in (("good", good), ("swapped", swapped)):
            server.client.put(f"/aliases/{name}", json={"keys": [key]}).raise_for_status()
        signing.swap_engine(server.cache, swapped)
        loaded, *refused = load(url, "good", "swapped", swapped, **node)
    assert (loaded, [it["code"] for it in refused]) == ({"gpu": 0, "tensors": 2}, ["signature_invalid"] * 2)


def test_an_alias_gives_the_engine_of_the_current_gpu(machine, driver, load, tmp_path):
    machine.become(TEN, (L4, H100))
    with Server(tmp_path, **machine.environment) as server:
        url, model = server.client.base_url, models.dense()
        l4 = server.build(model, {"target": {"gpu": "L4"}, "builder": {"version_compatible": True}})["key"]
        h100 = server.build(model, {"target": {"gpu": H100["name"]}})["key"]
        server.client.put("/aliases/model:prod", json={"keys": [l4, h100]}).raise_for_status()

        # Without libcuda, pycuda finds the GPUs. The L4's engine loads only if host code is allowed.
        by_alias, by_key, wrong, absent = load(url, "Model:Prod", l4, h100, "other", **machine.environment)
        assert by_alias == by_key == {"gpu": 0, "tensors": 2}
        assert (wrong["code"], absent["code"]) == ("target_unavailable", "not_found")
        assert all(words in wrong["detail"] for words in (H100["name"], "The node has", L4["name"]))
        second = machine.environment | driver | {"CURRENT_GPU": "1"}
        assert load(url, "model:prod", **second) == [{"gpu": 1, "tensors": 2}]

    assert load(url, "model:prod", **second) == [{"gpu": 1, "tensors": 2}]  # The server is down.
    machine.become(ELEVEN, (L4, H100))
    assert f"version {ELEVEN}" in load(url, h100, **second)[0]["detail"]


def test_real_tensorrt_rtx_gets_the_engine_and_says_that_it_needs_a_gpu(server, driver, load, tmp_path):
    record = server.build(models.dense())
    url, copy = server.client.base_url, tmp_path / "node/copies/engines" / record["engine"]["sha256"]
    (refusal,) = load(url, record["key"], CUDA_VISIBLE_DEVICES="")
    assert refusal["detail"].startswith(f"TensorRT-RTX {record['target']['version']} is installed, but CUDA finds no")
    assert not copy.exists()

    # The driver's test double lists GPUs, but has none of the calls that TensorRT needs.
    (failure,) = load(url, record["key"], **driver)
    assert (failure["code"], "could not load the engine" in failure["detail"]) == ("target_unavailable", True)
    assert copy.read_bytes() == server.get(record, "blob").content


def test_a_missing_or_unknown_tensorrt_is_refused(server, tmp_path):
    with Client(str(server.client.base_url), cache_dir=tmp_path, retry_for=0) as client:
        with pytest.raises(errors.TargetUnavailableError, match="none of the packages tensorrt, tensorrt_lean"):
            client.load("model", backend=" TensorRT ")
        with pytest.raises(errors.InvalidOptionsError, match="Give one of"):
            client.load("model", backend="onnx")

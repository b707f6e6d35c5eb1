"""What `pull` finds on a node that has libraries alone: no Python bindings of classic TensorRT, and no pycuda."""

import shutil
import subprocess
from importlib.util import find_spec

import pytest

from tests.support import models
from tests.support.machine import DRIVER
from trtcache.aliases import Node

_RUNTIME = """
const char compiler[] = "Cuda compilation tools, release 12.9, V12.9.86";
int getInferLibMajorVersion(void) { return 10; }
int getInferLibMinorVersion(void) { return 16; }
int getInferLibPatchVersion(void) { return 1; }
int getInferLibBuildVersion(void) { return 11; }
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    if shutil.which("cc") is None:
        pytest.skip("the test doubles for the libraries need a C compiler")
    if find_spec("tensorrt") or find_spec("pycuda"):
        pytest.skip("this machine has the real ones")
    monkeypatch.delenv("TRTCACHE_BACKEND")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))

    def compile_library(name, source):
        subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / name], input=source.encode(), check=True)

    compile_library("libcuda.so.1", DRIVER)
    return compile_library


@pytest.fixture(scope="module")
def record(server):
    record = server.build(models.dense())
    server.client.put("/aliases/node", json={"keys": [record["key"]]})
    yield record
    server.client.delete("/aliases/node")


def test_the_gpu_is_found_through_the_driver(remote, install, record, monkeypatch):
    for flags in ([], ["--gpu=H100", "--no-detect"]):  # a model's name says nothing about a TensorRT-RTX engine
        assert "not checked against the node's GPU" in remote("pull", "node", *flags)
    monkeypatch.setenv("GPUS", "2")
    assert "0 (NVIDIA L4), 1 (NVIDIA H100 80GB HBM3). Choose one with --device" in remote("pull", "node", status=1)
    assert "warning" not in remote("pull", "node", "--device=0")
    has = Node(**record["target"] | {"compute_capability": "9.0", "gpu": "NVIDIA H100 80GB HBM3", "sm_count": 132})
    assert f"The node has: {has.describe()}." in remote("pull", "node", "--device=1", status=1)
    assert remote("pull", "node", "--compute-capability=8.6", "--json")["key"] == record["key"]


def test_a_classic_runtime_is_never_given_an_rtx_engine(remote, install, record, monkeypatch):
    install("libnvinfer.so.10", _RUNTIME)
    monkeypatch.setenv("GPUS", "1")
    refusal = remote("pull", "node", status=1)
    assert all(part in refusal for part in ("backend tensorrt, version 10.16.1.11", "cuda 12", "has: TensorRT-RTX"))
    assert remote("pull", "node", "--backend=tensorrt-rtx", "--json")["key"] == record["key"]


def test_a_lean_runtime_needs_a_version_compatible_engine(remote, install, record, monkeypatch):
    install("libnvinfer_lean.so.10", _RUNTIME)
    # The shared server has no classic engine to resolve to.
    monkeypatch.setattr("trtcache.Client.resolve", lambda client, *_, **__: client.record(record["key"]))
    assert "--version-compatible" in remote("pull", "node", status=1)

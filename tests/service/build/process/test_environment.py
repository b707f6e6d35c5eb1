"""What the processes that load TensorRT inherit from the server, whose own environment stays as it is."""

import os
import shutil
import subprocess
import sys

import psutil
import pytest

from tests.support import models
from tests.support.processes import is_gone
from tests.support.server import Server, eventually, run
from trtcache_service.build.process.environment import is_withheld

WITHHELD = {
    "NVIDIA_TF32_OVERRIDE": "0",
    "__LUNOWUD": "-peep:fc_h_fusion=off",
    "TRT_INTERNAL_OPTIONS": "x",
    "CUDNN_FORCE_JIT_DBG": "1",
    "CUDA_LAUNCH_BLOCKING": "1",
    "CUBLAS_WORKSPACE_CONFIG": ":16:8",
    "ORT_LOAD_CONFIG_FROM_MODEL": "1",
    "HF_TOKEN": "secret",
    "https_proxy": "http://user:secret@127.0.0.1:1",
}
PASSED = {
    "CUDA_VISIBLE_DEVICES": "1",
    "CUDA_CACHE_PATH": "kernels",
    "LD_LIBRARY_PATH": "/opt/plugins/lib",
    "SCALE_PLUGIN_CONFIG": "scale.json",
}

# Every Python process notes the variables that it started with, and each change that it makes to them.
_SPY = """
import os, sys

def note(kind, text):
    with open(os.path.join(os.path.dirname(__file__), f"{os.getpid()}.{kind}"), "a") as file:
        print(text, file=file)

note("start", " ".join([*sys.orig_argv, *os.environ]))
sys.addaudithook(lambda event, arguments: event in ("os.putenv", "os.unsetenv") and note("changes", arguments[0]))
"""

_GETENV = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
char *getenv(const char *name) {
    Dl_info caller;
    if (dladdr(__builtin_return_address(0), &caller) && strstr(caller.dli_fname, "tensorrt")) {
        FILE *log = fopen(LOG, "a");
        fprintf(log, "%s\n", name);
        fclose(log);
    }
    return ((char *(*)(const char *))dlsym(RTLD_NEXT, "getenv"))(name);
}
"""


@pytest.fixture(scope="module")
def spied(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    (folder / "sitecustomize.py").write_text(_SPY)
    (folder / "plugins").mkdir()
    (folder / "plugins" / "empty.py").touch()
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("ORT_DISABLE_TELEMETRY")
        server = Server(folder, "--plugin-dir", folder / "plugins", PYTHONPATH=path, **WITHHELD, **PASSED)
    with server:
        yield server


def _worker_and_its_environment(server):
    with server.held_build() as post:
        post(wait=0)
        worker = server.worker()
        parent, environment = worker.parent(), worker.environ()
    assert post().status_code in (200, 201)
    return parent, environment


def test_tf32_stays_on_under_the_key_that_says_so(spied):
    log = spied.get(spied.build(models.dense()), "log").text
    assert "[TensorRT]" in log
    assert "Disabling TF32" not in log


def test_workers_get_their_own_environment_also_from_a_new_fork_server(spied):
    fork_server, first = _worker_and_its_environment(spied)
    fork_server.kill()
    eventually(lambda: is_gone(fork_server))
    successor, second = _worker_and_its_environment(spied)
    assert successor.pid != fork_server.pid
    assert not psutil.pid_exists(fork_server.pid)
    for environment in (first, second):
        assert not WITHHELD.keys() & environment.keys()
        assert (PASSED | {"TMPDIR": str(spied.folder), "PYTHONSAFEPATH": "1"}).items() <= environment.items()
        assert "glibc.malloc.hugetlb" in environment["GLIBC_TUNABLES"]
    spied.build(models.conv(), {"precision": "fp16", "keep_float": ["conv1"]})  # The server loads this model too.
    changed = (spied.folder / f"{spied.process.pid}.changes").read_text().split()
    # `serve` hands its settings on in the first two. Typer and NumPy set and unset the others as they load.
    expected = ("TRTCACHE_", "PROMETHEUS_", "PYDANTIC_DISABLE_PLUGINS", "OPENBLAS_MAIN_FREE")
    assert [name for name in changed if not any(start in name for start in expected)] == []


@pytest.mark.parametrize(
    "module", ["trtcache_service.build.host.survey", "trtcache_service.build.plugins.probe_process"]
)
def test_probes_see_what_workers_see(spied, module):
    spied.client.get("/plugins")
    probes = [words for path in spied.folder.glob("*.start") if module in (words := set(path.read_text().split()))]
    assert probes
    assert all(PASSED.keys() <= words and not WITHHELD.keys() & words for words in probes)


def test_a_build_outlives_the_fork_server(spied):
    with spied.held_build() as post:
        record = post(wait=0).json()
        spied.worker().parent().kill()
    assert spied.get(record, params={"wait": 150}).json()["status"] == "ready"


def test_a_module_in_the_current_folder_is_not_imported(tmp_path):
    (tmp_path / "onnx.py").write_text("raise SystemExit('the wrong onnx')")
    (tmp_path / "model.onnx").write_bytes(models.as_bytes(models.dense()))
    result = run("build", "model.onnx", "--cache-dir", "cache", cwd=tmp_path)
    assert result.returncode == 0, result.stderr


@pytest.mark.skipif(not shutil.which("cc") or sys.platform != "linux", reason="the trace needs a C compiler")
def test_every_variable_that_the_installed_tensorrt_reads_is_withheld(tmp_path):
    """After an upgrade of TensorRT, this shows the variables that are new."""
    log, library = tmp_path / "read", tmp_path / "getenv.so"
    command = ["cc", "-shared", "-fPIC", f'-DLOG="{log}"', "-xc", "-", "-o", library, "-ldl"]
    subprocess.run(command, input=_GETENV.encode(), check=True)
    (tmp_path / "model.onnx").write_bytes(models.as_bytes(models.conv()))
    assert run("build", "model.onnx", "--cache-dir", "cache", cwd=tmp_path, LD_PRELOAD=str(library)).returncode == 0
    names = set(log.read_text().split())
    assert "NVIDIA_TF32_OVERRIDE" in names
    # LLVM reads "bar" only to keep the linker from dropping code, and ignores its value.
    assert {name for name in names if not is_withheld(name)} <= {"bar"}

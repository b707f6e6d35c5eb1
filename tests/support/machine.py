"""A machine with classic TensorRT and GPUs, made of the test doubles, for real servers and commands to run on."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.server import run

TEST_DOUBLES = Path(__file__).with_name("test_doubles")

L4 = {"name": "NVIDIA L4", "capability": [8, 9], "sm_count": 58}
L40S = {"name": "NVIDIA L40S", "capability": [8, 9], "sm_count": 142}
H100 = {"name": "NVIDIA H100 80GB HBM3", "capability": [9, 0], "sm_count": 132}
V100 = {"name": "Tesla V100-SXM2-16GB", "capability": [7, 0], "sm_count": 80}
ORIN = {"name": "Orin", "capability": [8, 7], "sm_count": 16, "dla_cores": 2}

OLDEST, TEN, ELEVEN = "10.0.1.6", "10.16.1.11", "11.4.1.2"

_LIBRARY = """
int version[4];
const char compiler[] = "Cuda compilation tools, release 12.9, V12.9.86";
int getInferLibMajorVersion(void) { return version[0]; }
int getInferLibMinorVersion(void) { return version[1]; }
int getInferLibPatchVersion(void) { return version[2]; }
int getInferLibBuildVersion(void) { return version[3]; }
"""
# A test double for libcuda. It has GPUS GPUs, an L4 and then an H100, and the current one is CURRENT_GPU.
DRIVER = """
#include <stdlib.h>
#include <string.h>
int cuInit(int flags) { return getenv("GPUS") ? 0 : 100; }
int cuDeviceGetCount(int *count) { *count = atoi(getenv("GPUS")); return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceGetName(char *name, int size, int device) {
    strcpy(name, device ? "NVIDIA H100 80GB HBM3" : "NVIDIA L4");
    return 0;
}
int cuCtxGetDevice(int *device) { return getenv("CURRENT_GPU") ? (*device = atoi(getenv("CURRENT_GPU")), 0) : 201; }
int cuDeviceGetAttribute(int *value, int attribute, int device) {
    int known[2][77] = {{[16] = 58, [75] = 8, [76] = 9}, {[16] = 132, [75] = 9, [76] = 0}};
    *value = known[device][attribute];
    return 0;
}
"""


class Machine:
    def __init__(self, folder):
        if shutil.which("cc") is None:
            pytest.skip("the test double for libnvinfer needs a C compiler")
        self._file, self._library = folder / "machine.json", folder / "libnvinfer.so.10"
        subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", self._library], input=_LIBRARY.encode(), check=True)
        self._installed = None
        self.become()
        self.environment = {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(TEST_DOUBLES), os.environ.get("PYTHONPATH")])),
            "TEST_DOUBLE_MACHINE": str(self._file),
            "TRTCACHE_BACKEND": "",
        }

    def become(self, version=TEN, gpus=(L4,), driver=12090, *, fault=None, gate=None, noticed=True):
        """Every process started from now on sees this. A running server notices a change of hardware or version."""
        members = {"version": version, "gpus": gpus, "driver": driver, "fault": fault, "gate": gate and str(gate)}
        self._file.write_text(json.dumps(members | {"library": str(self._library)}))
        installed = (version, tuple(gpus), driver, fault if fault in ("no driver", "driver crash") else None)
        if noticed and installed != self._installed:
            self._installed = installed
            self._library.touch()


def doctor(*flags, **environment):
    """Its exit status, and its findings by check."""
    result = run("doctor", "--json", *flags, **environment)
    assert result.stdout, result.stderr
    return result.returncode, {finding["check"]: finding for finding in json.loads(result.stdout)}


def built(server, record):
    """What the test double was asked to build."""
    engine = server.get(record, "blob").content
    assert engine.startswith(b"ftrt")
    return json.loads(engine[4:])

"""What a node can load, even if it has a runtime alone and no pycuda. Run as a module, it prints that as JSON."""

import ctypes
import json
import os
import re
import sys
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

from trtcache.capabilities import BACKENDS, CLASSIC, Gpu
from trtcache_service.build.host.survey import survey
from trtcache_service.build.tensorrt import library

# The package that brings each, and its file. The lean and dispatch runtimes load only version-compatible engines.
_RUNTIMES = (
    ("tensorrt_libs", "libnvinfer"),
    ("tensorrt_lean", "libnvinfer_lean"),
    ("tensorrt_dispatch", "libnvinfer_dispatch"),
)
_MAJOR_VERSIONS = (11, 10)
_MULTIPROCESSOR_COUNT, _CAPABILITY_MAJOR, _CAPABILITY_MINOR = 16, 75, 76  # of CUdevice_attribute


@dataclass
class Runtime:
    backend: str | None
    version: str | None
    platform: str
    cuda: int | None = None
    is_lean: bool = False
    gpus: list[Gpu] = field(default_factory=list)


def find_runtime(backend: str | None) -> Runtime:
    """Classic TensorRT wherever there is any of it, as TensorRT-RTX comes with trtcache itself."""
    found = survey(backend, [])
    node = Runtime(found.backend, found.version, found.platform, gpus=found.gpus or _ask_the_driver())
    path = Path(found.library) if found.library else None
    may_be_classic = backend is None or not BACKENDS[backend].is_bundled
    if may_be_classic and (found.traits.is_bundled or found.version is None) and (bare := _bare_library()):
        node.backend, node.version, path = CLASSIC, library.library_version(bare), bare
        node.is_lean = not bare.name.startswith("libnvinfer.")
    traits = BACKENDS[node.backend or found.backend]
    if traits.depends_on_cuda_version and path:
        node.cuda = library.cuda_major(path)
    if traits.is_bundled and node.version is None:  # No TensorRT loads here, so only the caller can name the backend.
        node.backend = backend
    return node


def _bare_library() -> Path | None:
    for package, name in _RUNTIMES:
        with suppress(ImportError, OSError):
            import_module(package)
        for major in _MAJOR_VERSIONS:
            if path := _loaded(name):
                return path
            with suppress(OSError):
                ctypes.CDLL(f"{name}.so.{major}")
        if path := _loaded(name):
            return path
    return None


def _loaded(name: str) -> Path | None:
    with suppress(OSError):
        match = re.search(rf"(/.*/{name}\.so[.\d]*)$", Path("/proc/self/maps").read_text(), re.MULTILINE)
        return Path(match[1]) if match else None
    return None


def _ask_the_driver() -> list[Gpu]:
    def number(function: Any, *arguments: int) -> int:
        _check(function(ctypes.byref(result := ctypes.c_int()), *arguments))
        return result.value

    gpus = []
    try:
        cuda = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
        _check(cuda.cuInit(0))
        for index in range(number(cuda.cuDeviceGetCount)):
            device = number(cuda.cuDeviceGet, index)
            _check(cuda.cuDeviceGetName(name := ctypes.create_string_buffer(256), len(name), device))
            count, major, minor = (
                number(cuda.cuDeviceGetAttribute, attribute, device)
                for attribute in (_MULTIPROCESSOR_COUNT, _CAPABILITY_MAJOR, _CAPABILITY_MINOR)
            )
            model, capability = name.value.decode(errors="replace"), f"{major}.{minor}"
            gpus.append(Gpu(index, model, capability, count, memory_mib=0, pci_bus_id=""))
    except OSError:
        return []
    return gpus


def _check(status: int) -> None:
    if status != 0:
        raise OSError(f"CUDA gave the error {status}")


if __name__ == "__main__":
    print(f"\n{json.dumps(asdict(find_runtime(sys.argv[1] or None)))}")

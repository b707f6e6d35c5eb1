"""Finding the TensorRT runtime and the GPUs of a machine that loads engines. Run as a module, it prints them as JSON.

Unlike a builder, such a machine may have no Python bindings, only a reduced runtime, and no pycuda.
"""

import ctypes
import json
import os
import platform
import sys
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from trtcache.capabilities import BACKENDS, CLASSIC, RTX
from trtcache.errors import TargetUnavailableError
from trtcache.node.library import cuda_major, library_version, loaded_library

_MAJOR_VERSIONS = (11, 10)
_MULTIPROCESSOR_COUNT, _CAPABILITY_MAJOR, _CAPABILITY_MINOR = 16, 75, 76  # These are values of CUdevice_attribute.


@dataclass(frozen=True)
class RuntimeKind:
    backend: str
    module: str  # The Python bindings.
    library: str  # The shared library, without ".so".
    library_package: str | None = None  # The pip package that loads the library when it is imported.
    is_lean: bool = False  # The lean and dispatch runtimes load only version-compatible engines.


# In order of preference. TensorRT-RTX comes with the full install, so its presence says least about the machine.
RUNTIME_KINDS = (
    RuntimeKind(CLASSIC, BACKENDS[CLASSIC].module, BACKENDS[CLASSIC].library, "tensorrt_libs"),
    RuntimeKind(CLASSIC, "tensorrt_lean", "libnvinfer_lean", "tensorrt_lean", is_lean=True),
    RuntimeKind(CLASSIC, "tensorrt_dispatch", "libnvinfer_dispatch", "tensorrt_dispatch", is_lean=True),
    RuntimeKind(RTX, BACKENDS[RTX].module, BACKENDS[RTX].library),
)


def runtime_kinds(backend: str | None) -> list[RuntimeKind]:
    return [kind for kind in RUNTIME_KINDS if backend in (None, kind.backend)]


def has_bindings(kind: RuntimeKind) -> bool:
    spec = find_spec(kind.module)
    return bool(spec and spec.origin)  # A mere folder of that name has no origin.


def describe_runtime(kind: RuntimeKind, bindings: Any = None) -> dict[str, Any]:
    """Return the `Node` fields of a runtime that this process has loaded, or nothing if it is not loaded."""
    if path := loaded_library(kind.library):
        cuda = cuda_major(path) if BACKENDS[kind.backend].depends_on_cuda_version else None
        return {"backend": kind.backend, "version": library_version(path), "cuda": cuda}
    # Only Linux lists the loaded libraries. Elsewhere the version of the bindings has to do.
    return {"backend": kind.backend, "version": bindings.__version__} if bindings else {}


def find_runtime(backend: str | None) -> dict[str, Any]:
    """Load the first runtime that works, with or without bindings, and return its `Node` fields and `is_lean`."""
    for kind in runtime_kinds(backend):
        if backend not in (None, kind.backend):
            break
        if found := describe_runtime(kind, _try_to_load(kind)):
            return found | {"is_lean": kind.is_lean}
        if has_bindings(kind) and not BACKENDS[kind.backend].is_bundled:
            backend = kind.backend  # A node whose classic TensorRT is broken must not get a TensorRT-RTX engine.
    return {"backend": backend}


def _try_to_load(kind: RuntimeKind) -> Any:
    """Return the bindings if they load. Otherwise try to load the library alone, and return None."""
    if has_bindings(kind):
        with suppress(ImportError, OSError):
            return import_module(kind.module)
    if kind.library_package:
        with suppress(ImportError, OSError):
            import_module(kind.library_package)
        for major in _MAJOR_VERSIONS:
            with suppress(OSError):
                if not loaded_library(kind.library):
                    ctypes.CDLL(f"{kind.library}.so.{major}")
    return None


def this_platform() -> str:
    return f"{platform.system().lower()}-{platform.machine()}"


def find_gpus() -> list[dict[str, Any]]:
    """Return the `Node` fields of each GPU, in the order of CUDA's device numbers."""
    with suppress(OSError):
        return _gpus_from_driver()
    return _gpus_from_pycuda()


def current_gpu() -> int:
    """Return the number of the GPU on which TensorRT would load an engine in this thread."""
    with suppress(OSError):
        return _driver_number(_driver().cuCtxGetDevice)
    return 0  # The thread has no CUDA context yet, and CUDA then uses the first GPU.


def check_lean_runtime(name: str, key_parts: dict[str, Any]) -> None:
    """Refuse an engine that the lean and dispatch runtimes cannot load."""
    if not key_parts["options"].get("builder", {}).get("version_compatible"):
        raise TargetUnavailableError(
            f"The node has only TensorRT's lean or dispatch runtime, and the engine of {name} was not built with "
            "--version-compatible, which those need. Build it so, or install the full runtime. If another runtime will "
            "load the engine, give pull its --target-version."
        )


def _gpus_from_driver() -> list[dict[str, Any]]:
    cuda, gpus = _driver(), []
    for index in range(_driver_number(cuda.cuDeviceGetCount)):
        device = _driver_number(cuda.cuDeviceGet, index)
        _check(cuda.cuDeviceGetName(name := ctypes.create_string_buffer(256), len(name), device))
        count, major, minor = (
            _driver_number(cuda.cuDeviceGetAttribute, attribute, device)
            for attribute in (_MULTIPROCESSOR_COUNT, _CAPABILITY_MAJOR, _CAPABILITY_MINOR)
        )
        gpus.append(_gpu(name.value.decode(errors="replace"), major, minor, count))
    return gpus


def _gpus_from_pycuda() -> list[dict[str, Any]]:
    """pycuda may be linked to a driver that is not on the loader's search path."""
    try:
        import pycuda.driver as cuda
    except (ImportError, OSError):
        return []
    gpus = []
    with suppress(cuda.Error):
        cuda.init()
        for device in map(cuda.Device, range(cuda.Device.count())):
            major, minor = device.compute_capability()
            gpus.append(
                _gpu(device.name(), major, minor, device.get_attribute(cuda.device_attribute.MULTIPROCESSOR_COUNT))
            )
    return gpus


def _gpu(name: str, major: int, minor: int, sm_count: int) -> dict[str, Any]:
    return {"gpu": name, "compute_capability": f"{major}.{minor}", "sm_count": sm_count}


def _driver() -> ctypes.CDLL:
    cuda = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    _check(cuda.cuInit(0))
    return cuda


def _driver_number(function: Any, *arguments: int) -> int:
    _check(function(ctypes.byref(result := ctypes.c_int()), *arguments))
    return result.value


def _check(status: int) -> None:
    if status != 0:
        raise OSError(f"CUDA gave the error {status}")


if __name__ == "__main__":
    if "CUDA_VISIBLE_DEVICES" not in os.environ:  # Another order would change the meaning of its numbers.
        os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # nvidia-smi numbers the GPUs in this order.
    print(f"\n{json.dumps(find_runtime(sys.argv[1] or None) | {'platform': this_platform(), 'gpus': find_gpus()})}")

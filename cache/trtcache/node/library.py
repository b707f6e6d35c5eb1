"""Importing TensorRT, and finding out which library the import loaded.

A server or a command does this only in a child process, because TensorRT can crash and a fork cannot inherit CUDA.
`Client.load` does it in the caller's process.
"""

import ctypes
import mmap
import re
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from trtcache.capabilities import BACKENDS, CLASSIC, RTX
from trtcache.errors import UnavailableError

_COMPILER_STAMP = re.compile(rb"Cuda compilation tools, release (\d+)\.")


def default_backend() -> str:
    """Return classic TensorRT if it is installed, even if it is broken, and otherwise TensorRT-RTX."""
    spec = find_spec(BACKENDS[CLASSIC].module)
    return CLASSIC if spec and spec.origin else RTX  # A mere folder of that name has no origin.


def load_tensorrt(backend: str) -> Any:
    """Import and return the module `tensorrt` or `tensorrt_rtx`."""
    try:
        return import_module(BACKENDS[backend].module)
    except (ImportError, OSError) as error:
        raise UnavailableError(
            f"The backend {backend} does not load: {error}. {BACKENDS[backend].install_advice}"
        ) from error


def load_lean_runtime() -> None:
    """Load pip's copy of the lean runtime. The builder embeds that library, but cannot find it by itself."""
    with suppress(ImportError):
        import_module("tensorrt_lean_libs")


def compute_capabilities(trt: Any) -> dict[str, Any]:
    """Map each compute capability that TensorRT-RTX builds for, such as 8.9, to its enum member."""
    members = trt.ComputeCapability.__members__
    numbers = sorted(int(name[2:]) for name in members if re.fullmatch(r"SM\d+", name))
    return {f"{number // 10}.{number % 10}": members[f"SM{number}"] for number in numbers}


def loaded_library(name: str) -> Path | None:
    """Return the path of a shared library that this process has loaded, given its name without ".so"."""
    with suppress(OSError):
        pattern = rf"(/.*/{name}\.so[.\d]*)(?: \(deleted\))?$"
        if match := re.search(pattern, Path("/proc/self/maps").read_text(), re.MULTILINE):
            return Path(match[1])
    return None


def library_path(backend: str) -> Path:
    """Return the path of the backend's library. `load_tensorrt` must have been called."""
    name = BACKENDS[backend].library
    if (path := loaded_library(name)) is None:
        raise UnavailableError(f"The backend {backend} did not load {name}. {BACKENDS[backend].install_advice}")
    return path


def library_version(path: Path) -> str:
    # The package's __version__ is only the bindings'; the loader may have found another library.
    library = ctypes.CDLL(str(path))
    if hasattr(library, "getInferLibBuildVersion"):
        numbers = [getattr(library, f"getInferLib{part}Version")() for part in ("Major", "Minor", "Patch", "Build")]
    else:
        whole = library.getInferLibVersion()
        major, rest = divmod(whole, 10_000 if whole >= 100_000 else 1000)
        numbers = [major, *divmod(rest, 100)]
    return ".".join(map(str, numbers))


def cuda_major(path: Path) -> int | None:
    """Return the CUDA major version of a TensorRT library. No call reports it, so it is read from the files."""
    if path.parent.name == "tensorrt_libs":
        wheels = [it.name for it in path.parent.parent.glob("tensorrt_cu*_libs-*.dist-info")]
        if len(wheels) == 1 and (match := re.match(r"tensorrt_cu(\d+)_", wheels[0])):
            return int(match[1])
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return max(map(int, _COMPILER_STAMP.findall(content)), default=None)

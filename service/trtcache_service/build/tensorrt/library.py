"""Loading TensorRT, and telling which one was loaded. Only a child process may call these."""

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
    """Classic TensorRT wherever it is installed, whether or not it works."""
    spec = find_spec(BACKENDS[CLASSIC].module)
    return CLASSIC if spec and spec.origin else RTX  # a mere folder of that name has no origin


def load_tensorrt(backend: str) -> Any:
    """The module `tensorrt` or `tensorrt_rtx`."""
    try:
        return import_module(BACKENDS[backend].module)
    except (ImportError, OSError) as error:
        raise UnavailableError(
            f"The backend {backend} does not load: {error}. {BACKENDS[backend].install_advice}"
        ) from error


def load_lean_runtime() -> None:
    """The builder opens it by name to embed it, and finds the one from pip only if that is loaded already."""
    with suppress(ImportError):
        import_module("tensorrt_lean_libs")


def compute_capabilities(trt: Any) -> dict[str, Any]:
    """Those that TensorRT-RTX builds for."""
    members = trt.ComputeCapability.__members__
    numbers = sorted(int(name[2:]) for name in members if re.fullmatch(r"SM\d+", name))
    return {f"{number // 10}.{number % 10}": members[f"SM{number}"] for number in numbers}


def library_path(backend: str) -> Path:
    """Call it once the backend is loaded."""
    name = BACKENDS[backend].library
    pattern = rf"(/.*/{name}\.so[.\d]*)(?: \(deleted\))?$"
    if (match := re.search(pattern, Path("/proc/self/maps").read_text(), re.MULTILINE)) is None:
        raise UnavailableError(f"The backend {backend} did not load {name}. {BACKENDS[backend].install_advice}")
    return Path(match[1])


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
    """Which CUDA a library was made for. It links the runtime statically, and has no call that tells."""
    if path.parent.name == "tensorrt_libs":
        wheels = [it.name for it in path.parent.parent.glob("tensorrt_cu*_libs-*.dist-info")]
        if len(wheels) == 1 and (match := re.match(r"tensorrt_cu(\d+)_", wheels[0])):
            return int(match[1])
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return max(map(int, _COMPILER_STAMP.findall(content)), default=None)

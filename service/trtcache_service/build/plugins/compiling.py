"""Compiles a plugin library for the installed TensorRT with g++ and nvcc."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from trtcache.errors import InvalidOptionsError, PluginError, listed
from trtcache_service.build.plugins.elf import read_library
from trtcache_service.build.plugins.installed import Release

_CXX_SUFFIXES = (".cpp", ".cc", ".cxx", ".c++")
_COMMON_FLAGS = ("-std=c++17", "-O2")
_CAPABILITY = re.compile(r"(?:sm_?)?(\d{1,2})\.?(\d[af]?)", re.IGNORECASE)
_NVCC_FOLDER = re.compile(r'"-([IL])([^"]+)"')
_MISSING_HEADER = re.compile(r"fatal error: '?([^\s:']+)'?(?:: No such file| file not found)")
_HEADER_MAJOR = re.compile(r"^#define\s+(?:NV_TENSORRT_MAJOR|TRT_MAJOR_\w+)\s+(\d+)", re.MULTILINE)


@dataclass(frozen=True)
class Toolchain:
    """The compiler settings that the user can choose. Anything left unset is detected."""

    cxx: str = "g++"
    nvcc: str | None = None
    include_dirs: Sequence[Path] = ()
    library_dirs: Sequence[Path] = ()
    libraries: Sequence[str] = ()
    defines: Sequence[str] = ()
    compute_capabilities: Sequence[str] = ()
    cxx11_abi: bool | None = None
    cxx_flags: Sequence[str] = ()
    nvcc_flags: Sequence[str] = ()


@dataclass(frozen=True)
class _Cuda:
    nvcc: str | None = None
    include_dirs: list[Path] = field(default_factory=list)
    library_dirs: list[Path] = field(default_factory=list)


def compile_plugin(
    sources: Sequence[Path],
    folder: Path,
    tools: Toolchain,
    release: Release,
    tensorrt: Path,
    say: Callable[[str], None],
) -> Path:
    """Compiles and links `sources` in the empty `folder`, and returns the library's path.

    `say` is called with each command and its output.
    """
    for source in sources:
        if source.suffix.lower() not in (*_CXX_SUFFIXES, ".cu"):
            raise InvalidOptionsError(f"{str(source)!r} is not a source. Give {listed(_CXX_SUFFIXES)} and .cu files.")
        if not source.is_file():
            raise InvalidOptionsError(f"There is no file {str(source)!r}. Check the path.")
    for given in (*tools.include_dirs, *tools.library_dirs):
        if not given.is_dir():
            raise InvalidOptionsError(f"There is no folder {str(given)!r}. Check --include-dir and --library-dir.")
    gpu_flags = _gpu_flags(tools.compute_capabilities)
    cxx = shutil.which(tools.cxx)
    if cxx is None:
        raise PluginError(f"There is no C++ compiler {tools.cxx!r}. Install g++, or set --cxx or TRTCACHE_CXX.")
    cuda = _find_cuda(tools.nvcc, cxx)
    if cuda.nvcc is None and (tools.nvcc or any(source.suffix.lower() == ".cu" for source in sources)):
        raise PluginError(
            f"There is no CUDA compiler {tools.nvcc or 'nvcc'!r}, which .cu files need. Install the CUDA toolkit, or "
            "set --nvcc, TRTCACHE_NVCC or CUDA_HOME."
        )

    includes = [*tools.include_dirs, *_tensorrt_headers(tools.include_dirs, release, tensorrt), *cuda.include_dirs]
    cxx11_abi = _uses_cxx11_abi(tensorrt) if tools.cxx11_abi is None else tools.cxx11_abi
    flags = [*_COMMON_FLAGS, f"-D_GLIBCXX_USE_CXX11_ABI={cxx11_abi:d}"]
    flags += [f"-D{define}" for define in tools.defines] + [f"-I{path.absolute()}" for path in includes]
    objects = [str(folder / f"{index}.o") for index in range(len(sources))]
    for source, result in zip(sources, objects, strict=True):
        if source.suffix.lower() == ".cu":
            own = ["-x", "cu", "-ccbin", cxx, "-Xcompiler", "-fPIC", *gpu_flags, *tools.nvcc_flags]
            command = [str(cuda.nvcc), *flags, *own]
        else:
            command = [cxx, *flags, "-x", "c++", "-fPIC", *tools.cxx_flags]
        _run([*command, "-c", str(source.absolute()), "-o", result], f"Compiling {str(source)!r}", release, say)

    library = folder / "plugin.so"
    link = [cxx, "-shared", *objects, *tools.cxx_flags, *_link_flags(tools, cuda, tensorrt), "-o", str(library)]
    _run(link, "Linking", release, say)
    return library


def _link_flags(tools: Toolchain, cuda: _Cuda, tensorrt: Path) -> list[str]:
    # With -z defs, an undefined symbol fails the link instead of failing when an engine runs.
    flags = ["-Wl,-z,defs", "-Wl,-rpath,$ORIGIN"]
    flags += [f"-L{path.absolute()}" for path in (*tools.library_dirs, *cuda.library_dirs)]
    # Link TensorRT even if none of its symbols is used, so that the library records which TensorRT it is for.
    flags += ["-Wl,--no-as-needed", str(tensorrt), "-Wl,--as-needed", *(f"-l{name}" for name in tools.libraries)]
    if any((path / "libcudart_static.a").is_file() for path in (*tools.library_dirs, *cuda.library_dirs)):
        flags += ["-lcudart_static", "-ldl", "-lrt", "-lpthread"]
    return flags


def _gpu_flags(capabilities: Sequence[str]) -> list[str]:
    flags = []
    for capability in (part.strip() for given in capabilities for part in given.split(",")):
        match = _CAPABILITY.fullmatch(capability)
        if match is None:
            raise InvalidOptionsError(f"--compute-capability is {capability!r}. Give one such as 8.9, 89 or sm_89.")
        number = f"{match[1]}{match[2].lower()}"
        flags.append(f"-gencode=arch=compute_{number},code=[sm_{number},compute_{number}]")
    return flags or ["-arch=all-major"]


def _find_cuda(given: str | None, cxx: str) -> _Cuda:
    homes = [home for name in ("CUDA_HOME", "CUDA_PATH") if (home := os.environ.get(name))]
    names = [given] if given else [*(f"{home}/bin/nvcc" for home in homes), "nvcc", "/usr/local/cuda/bin/nvcc"]
    nvcc = next(filter(None, map(shutil.which, names)), None)
    if nvcc is None:
        return _Cuda()
    # nvcc may be a wrapper script outside the CUDA toolkit, so a dry run is used to find the toolkit's folders.
    command = [nvcc, "--dryrun", "-ccbin", cxx, "-c", "-x", "cu", os.devnull]
    settings = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False).stderr
    folders = dict.fromkeys(_NVCC_FOLDER.findall(settings))
    return _Cuda(nvcc, *([Path(path) for kind, path in folders if kind == wanted] for wanted in "IL"))


def _tensorrt_headers(given: Sequence[Path], release: Release, tensorrt: Path) -> list[Path]:
    """Returns the include folder with the installed TensorRT's headers, as a list of at most one path.

    The list is empty if `given` already has the headers, or if none are found. TensorRT's wheels contain no headers.
    """
    for folder in given:
        if majors := _header_majors(folder):
            if release.major not in majors:
                raise PluginError(
                    f"The headers in {str(folder)!r} are of TensorRT {majors[0]}, and {release} is installed. Give "
                    "that release's headers."
                )
            return []
    system = Path("/usr/include", f"{platform.machine()}-linux-gnu")
    places = [tensorrt.parent.parent / "include", Path(sys.prefix, "include"), system, system.parent]
    return [folder for folder in places if release.major in _header_majors(folder)][:1]


def _header_majors(folder: Path) -> list[int]:
    header = folder / "NvInferVersion.h"
    return list(map(int, _HEADER_MAJOR.findall(header.read_text(errors="replace")))) if header.is_file() else []


def _uses_cxx11_abi(tensorrt: Path) -> bool:
    """Returns whether the TensorRT library uses libstdc++'s C++11 ABI, which a plugin must match."""
    library = read_library(tensorrt)
    linked_dynamically = any(name.startswith("libstdc++") for name in library.needed)
    return not linked_dynamically or any("__cxx11" in symbol for symbol in library.imports)


def _run(command: list[str], step: str, release: Release, say: Callable[[str], None]) -> None:
    say(shlex.join(command))
    environment = os.environ | {"LC_ALL": "C"}  # The compiler's messages are parsed below, so they must be in English.
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=environment, check=False)
    output = result.stdout.decode(errors="replace").strip()
    if output:
        say(output)
    if result.returncode == 0:
        return
    remedy = f"{Path(command[0]).name} says why above."
    if header := _MISSING_HEADER.search(output):
        source = "Find it"
        if Path(header[1]).name.startswith(("NvInfer", "NvOnnx")):
            source = f"TensorRT's wheels hold no headers: unpack NVIDIA's SDK archive of {release}"
        elif header[1].startswith("cuda"):
            source = "Install the CUDA toolkit"
        remedy = f"The header {header[1]} is missing. {source}, and give its folder in -I or TRTCACHE_INCLUDE_DIRS."
    elif "undefined reference" in output:
        remedy += " Add the source that defines the symbol, or its library with -l."
    raise PluginError(f"{step} failed. {remedy}")

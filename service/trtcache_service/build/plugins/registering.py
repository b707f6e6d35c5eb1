"""Loads a plugin into this process. Plugin code can crash or hang, so probe it in a child process first."""

import ctypes
import importlib.util
import sys
import traceback
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

from trtcache.errors import PluginError
from trtcache_service.build.plugins.elf import read_library
from trtcache_service.build.plugins.files import PluginFile
from trtcache_service.build.plugins.operators import Operator


def registered(trt: Any) -> set[Operator]:
    """Returns the operators that are now in TensorRT's global plugin registry."""
    creators = trt.get_plugin_registry().all_creators or []
    return {Operator(creator.name, creator.plugin_version, creator.plugin_namespace) for creator in creators}


def already_registered(name: str, operator: Operator) -> PluginError:
    return PluginError(
        f"{name!r} provides {operator}, which TensorRT has already. Leave the plugin out, or give its operator "
        "another version or namespace."
    )


def register(trt: Any, folder: Path, file: PluginFile) -> tuple[list[Operator], bool]:
    """Loads a plugin file into TensorRT's global registry, which every builder searches.

    It returns the operators that were added, and whether the library registered them by itself when it was opened.
    """
    before, is_self_registering = registered(trt), False
    path = folder / file.name
    if file.style == "python":
        _import(path, file)
    else:
        _open(path)
        is_self_registering = registered(trt) != before
        # load_library fails on a library that has just registered itself, and can leave the registry broken.
        if file.style == "dynamic" and not is_self_registering:
            _load_library(trt, path)
    return sorted(registered(trt) - before), is_self_registering


def _open(path: Path) -> None:
    try:
        ctypes.CDLL(str(path))  # RTLD_GLOBAL is not used, so that one plugin's symbols cannot override another's.
    except OSError as error:
        reason = str(error).removeprefix(f"{path}: ")
        remedy = "Link it with everything that it uses, as `trtcache plugin build` does."
        if "failed to map segment" in reason:
            remedy = "The plugin and cache directories must not be mounted noexec."
        raise PluginError(f"{path.name!r} does not load: {reason}. {remedy}") from error


def _load_library(trt: Any, path: Path) -> None:
    if "setLoggerFinder" not in read_library(path).exports:
        raise PluginError(
            f"{path.name!r} exports getCreators but not setLoggerFinder, and TensorRT needs both. Define "
            '`extern "C" void setLoggerFinder(nvinfer1::ILoggerFinder*)`, which may do nothing.'
        )
    if trt.get_plugin_registry().load_library(str(path)) is None:
        raise PluginError(
            f"TensorRT refuses {path.name!r}. Its getCreators must give at least one creator, and each only once."
        )


def _import(path: Path, file: PluginFile) -> None:
    name = f"trtcache_plugin_{file.digest[:16]}"
    loader = SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    # Storing the module in sys.modules keeps its plugin creators alive.
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        # exec_module is not used, because it would cache bytecode beside the file and could later run a stale copy.
        exec(loader.source_to_code(path.read_bytes(), str(path)), vars(module))
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        raise PluginError(
            f"{path.name!r} raised {type(error).__name__}{f' at line {lines[-1]}' if lines else ''}: {error!s:.500}. "
            "Mend it, or install what it imports where the service runs."
        ) from error

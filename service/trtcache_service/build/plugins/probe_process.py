"""The child process of a plugin probe. It checks and loads one plugin, and reports the results as JSON lines."""

import ctypes
import importlib
import json
import os
import resource
import signal
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from trtcache.errors import PluginError
from trtcache_service.build.plugins.dynamic_loader import loaded_path
from trtcache_service.build.plugins.files import PluginFile
from trtcache_service.build.plugins.installed import MODULES, Release, prepare_for_plugins
from trtcache_service.build.plugins.linking import check_links
from trtcache_service.build.plugins.registering import already_registered, register, registered


def main(request: dict[str, Any], answers: int) -> None:
    def report(**facts: Any) -> None:
        os.write(answers, json.dumps(facts).encode() + b"\n")

    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    trt = importlib.import_module(MODULES[request["backend"]])
    release = Release.of_module(trt)
    library = loaded_path(release.library_name)
    prepare_for_plugins(trt)
    report(major=release.major, library=library and str(library))

    folder, files = Path(request["folder"]), [PluginFile(**file) for file in request["files"]]
    built_in = registered(trt)
    # Empty the registry first, or TensorRT would silently ignore a plugin that has a built-in plugin's name.
    for creator in trt.get_plugin_registry().all_creators or []:
        trt.get_plugin_registry().deregister_creator(creator)
    try:
        for file in files:
            if file.style != "python":
                report(name=file.name, dependencies=check_links(folder / file.name, release))
        for file in files:
            report(loading=file.name)
            signal.alarm(request["seconds"])  # The alarm ends a hang even if the parent has been killed.
            operators, _ = register(trt, folder, file)
            if taken := sorted(built_in.intersection(operators)):
                raise already_registered(file.name, taken[0])
            if file.for_onnxruntime:
                _register_with_onnxruntime(folder / file.name)
            report(name=file.name, operators=list(map(asdict, operators)))
    except PluginError as error:
        report(fault=error.detail)
    else:
        report(done=True)


def _register_with_onnxruntime(path: Path) -> None:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    try:
        onnxruntime.SessionOptions().register_custom_ops_library(str(path))
    except Exception as error:  # ONNX Runtime's exceptions have no more specific base class.
        raise PluginError(
            f"ONNX Runtime refuses {path.name!r}: {error!s:.500}. Compile it for {onnxruntime.__version__} or older."
        ) from error


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), int(sys.argv[2]))
    ctypes.CDLL(None).fflush(None)
    os._exit(0)  # Skip destructors, because a plugin's may run after TensorRT's and crash.

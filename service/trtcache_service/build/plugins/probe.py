"""Test-loads a plugin in a child process, so that a crash or a hang cannot affect the caller."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from trtcache.errors import UnavailableError
from trtcache_service.build.plugins.files import PluginFile
from trtcache_service.build.plugins.installed import MODULES, Release
from trtcache_service.build.plugins.operators import Operator
from trtcache_service.build.process.environment import build_environment

PROBE_SECONDS = 60  # time limit for loading one file
_PROCESS_SECONDS = 180  # time limit for the whole child process, in case a plugin cancels the alarm
_CHILD_COMMAND = (sys.executable, "-P", "-m", "trtcache_service.build.plugins.probe_process")
_OUTPUT_BYTES = 400


@dataclass
class ProbeResult:
    """What a child process found out by loading a plugin."""

    release: Release
    library: Path | None  # path of TensorRT's main library
    operators: dict[str, list[Operator]] = field(default_factory=dict)  # by plugin file name
    dependencies: dict[str, dict[str, str]] = field(default_factory=dict)  # plugin file name -> dependency name -> path
    fault: str | None = None


def probe(backend: str, folder: Path, files: Sequence[PluginFile]) -> ProbeResult:
    """Loads a plugin in a child process, and returns its operators and dependencies, or the reason that it fails.

    `files` lists the plugin's dependencies in `folder` and then the plugin. If it is empty, only TensorRT is located.
    """
    loadable = files if all(file.fault is None for file in files) else []
    request = {"backend": backend, "folder": str(folder), "files": list(map(asdict, loadable))}
    answers, status, output = _run(request | {"seconds": PROBE_SECONDS})
    if not answers:
        raise UnavailableError(
            f"Plugins need TensorRT, and `import {MODULES[backend]}` {_describe_exit(status)}.{output} "
            f"Install {backend}."
        )
    library = answers[0]["library"]
    probed = ProbeResult(Release(backend, answers[0]["major"]), library and Path(library))
    for answer in answers:
        if "operators" in answer:
            probed.operators[answer["name"]] = [Operator(**operator) for operator in answer["operators"]]
        elif "dependencies" in answer:
            probed.dependencies[answer["name"]] = answer["dependencies"]
    last = answers[-1]
    if not files:
        return probed
    if not loadable:
        probed.fault = next(file.fault for file in files if file.fault)
    elif "fault" in last:
        probed.fault = last["fault"] + output
    elif "done" not in last:
        probed.fault = (
            f"{last.get('loading', files[-1].name)!r} {_describe_exit(status)} while it was loading.{output} "
            f"Mend the code that runs when it loads, and check that it was made for {probed.release}."
        )
    elif not (probed.operators[files[-1].name] or files[-1].for_onnxruntime):
        probed.fault = no_creators(files[-1], backend) + output
    return probed


def no_creators(file: PluginFile, backend: str | None = None) -> str:
    """Returns the error message for a file that registers no plugin creators, with a remedy for its style."""
    if file.style == "python":
        module = MODULES.get(backend or "", "trt")
        remedy = f"When imported, it must call {module}.get_plugin_registry().register_creator."
    elif file.style:
        remedy = "It must register them as it loads, not in a function that is to be called later."
    else:
        remedy = (
            'It must export `extern "C"` getCreators and setLoggerFinder, use REGISTER_TENSORRT_PLUGIN, or export '
            "RegisterCustomOps for ONNX Runtime."
        )
    return f"{file.name!r} gives no plugin creators. {remedy}"


def _run(request: dict[str, Any]) -> tuple[list[dict[str, Any]], int | None, str]:
    """Runs the child process. Returns its JSON messages, its exit status (None on timeout) and its last output."""
    # Use files and not pipes, because a process that the plugin starts could keep a pipe open.
    with tempfile.TemporaryFile() as answers, tempfile.TemporaryFile() as output:
        try:
            status: int | None = subprocess.run(
                [*_CHILD_COMMAND, json.dumps(request), str(answers.fileno())],
                env=build_environment(),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[answers.fileno()],
                timeout=_PROCESS_SECONDS,
                check=False,
            ).returncode
        except subprocess.TimeoutExpired:
            status = None
        output.seek(max(0, output.seek(0, os.SEEK_END) - _OUTPUT_BYTES))
        printed = " ".join(output.read(_OUTPUT_BYTES).decode(errors="replace").split())
        answers.seek(0)
        lines = [json.loads(line) for line in answers if line.endswith(b"\n")]
    return lines, status, f" It printed {printed!r}." if printed else ""


def _describe_exit(status: int | None) -> str:
    if status in (None, -signal.SIGALRM):
        return f"hung for {PROBE_SECONDS if status else _PROCESS_SECONDS} seconds"
    names = {-number.value: number.name for number in signal.Signals}
    return f"crashed with {names[status]}" if status in names else f"ended the process with status {status}"

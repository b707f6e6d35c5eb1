"""Trying a plugin in a child process, where a crash or a hang costs nothing."""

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

PROBE_SECONDS = 60  # for loading one file
_LAST_RESORT_SECONDS = 180  # for the whole child, in case a plugin turns its alarm off
_TRIAL = (sys.executable, "-P", "-m", "trtcache_service.build.plugins.trial")
_OUTPUT_BYTES = 400


@dataclass
class Findings:
    release: Release
    library: Path | None  # TensorRT's own
    operators: dict[str, list[Operator]] = field(default_factory=dict)  # by file
    dependencies: dict[str, dict[str, str]] = field(default_factory=dict)  # by file: where each is found
    fault: str | None = None


def probe(backend: str, folder: Path, files: Sequence[PluginFile]) -> Findings:
    """`files` are one plugin, last, and the libraries of `folder` that it needs. With none, this finds TensorRT."""
    loadable = files if all(file.fault is None for file in files) else []
    request = {"backend": backend, "folder": str(folder), "files": list(map(asdict, loadable))}
    answers, status, output = _run(request | {"seconds": PROBE_SECONDS})
    if not answers:
        raise UnavailableError(
            f"Plugins need TensorRT, and `import {MODULES[backend]}` {_ending(status)}.{output} Install {backend}."
        )
    library = answers[0]["library"]
    findings = Findings(Release(backend, answers[0]["major"]), library and Path(library))
    for answer in answers:
        if "operators" in answer:
            findings.operators[answer["name"]] = [Operator(**operator) for operator in answer["operators"]]
        elif "dependencies" in answer:
            findings.dependencies[answer["name"]] = answer["dependencies"]
    last = answers[-1]
    if not files:
        return findings
    if not loadable:
        findings.fault = next(file.fault for file in files if file.fault)
    elif "fault" in last:
        findings.fault = last["fault"] + output
    elif "done" not in last:
        findings.fault = (
            f"{last.get('loading', files[-1].name)!r} {_ending(status)} while it was loading.{output} Mend the code "
            f"that runs when it loads, and check that it was made for {findings.release}."
        )
    elif not (findings.operators[files[-1].name] or files[-1].for_onnxruntime):
        findings.fault = no_creators(files[-1], backend) + output
    return findings


def no_creators(file: PluginFile, backend: str | None = None) -> str:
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
    """The child's answers, its exit status (None if it hung), and a sentence with the end of what it printed."""
    # Files, not pipes, which a process that the plugin started could hold open.
    with tempfile.TemporaryFile() as answers, tempfile.TemporaryFile() as output:
        try:
            status: int | None = subprocess.run(
                [*_TRIAL, json.dumps(request), str(answers.fileno())],
                env=build_environment(),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[answers.fileno()],
                timeout=_LAST_RESORT_SECONDS,
                check=False,
            ).returncode
        except subprocess.TimeoutExpired:
            status = None
        output.seek(max(0, output.seek(0, os.SEEK_END) - _OUTPUT_BYTES))
        printed = " ".join(output.read(_OUTPUT_BYTES).decode(errors="replace").split())
        answers.seek(0)
        lines = [json.loads(line) for line in answers if line.endswith(b"\n")]
    return lines, status, f" It printed {printed!r}." if printed else ""


def _ending(status: int | None) -> str:
    if status in (None, -signal.SIGALRM):
        return f"hung for {PROBE_SECONDS if status else _LAST_RESORT_SECONDS} seconds"
    names = {-number.value: number.name for number in signal.Signals}
    return f"crashed with {names[status]}" if status in names else f"ended the process with status {status}"

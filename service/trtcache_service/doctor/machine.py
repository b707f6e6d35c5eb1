"""The checks of this machine. To add one, write a function and list it in `CHECKS`."""

import platform
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from trtcache.capabilities import Feature, is_chosen_or_default, title
from trtcache.errors import TrtcacheError, UnavailableError, listed
from trtcache.options import BuilderOptions
from trtcache.precisions import PRECISIONS, REQUESTABLE
from trtcache.store.store import Store
from trtcache_service.build.host.survey import Survey
from trtcache_service.build.host.targets import Host, available_targets
from trtcache_service.doctor.builds import check_builds
from trtcache_service.doctor.findings import Finding, plugin_finding
from trtcache_service.settings import Settings

_PACKAGES = ("trtcache", "onnx", "onnxruntime", "numpy", "pycuda")
_LOW_SPACE_BYTES = 5 * 10**9
_REQUIREMENTS = [  # what a request can ask for
    *(PRECISIONS[name].requirement for name in REQUESTABLE),
    *(Feature.NATIVE_CALIBRATION, Feature.AMPERE_PLUS, Feature.SAME_COMPUTE_CAPABILITY, Feature.WINDOWS),
    *BuilderOptions.requirements().values(),
]


class Machine:
    """The settings, and the TensorRT and GPUs that were found, which all checks share."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.survey: Survey | None = None
        self.survey_fault = ""
        try:
            self.survey = Host(settings.backend, settings.gpus).survey()
        except UnavailableError as error:
            self.survey_fault = error.detail


def check_versions(machine: Machine) -> Iterator[Finding]:
    found = [f"Python {platform.python_version()}"]
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            found.append(f"{package} {version(package)}")
    yield Finding("versions", "ok", listed(found))


def check_tensorrt(machine: Machine) -> Iterator[Finding]:
    survey = machine.survey
    if survey is None or survey.tensorrt_fault or survey.version is None:
        yield Finding("TensorRT", "problem", (survey and survey.tensorrt_fault) or machine.survey_fault)
        return
    cuda = f" for CUDA {survey.cuda}" if survey.cuda else ""
    yield Finding("TensorRT", "ok", f"{title(survey.backend, survey.version)}{cuda}, from {survey.library}")
    if survey.traits.is_bundled:
        yield Finding(
            "backend",
            "note",
            "These engines load only in the same release of TensorRT-RTX. For classic TensorRT or Triton, run "
            "`pip install tensorrt pycuda` on a machine with the GPU, and leave TRTCACHE_BACKEND unset.",
        )


def check_gpus(machine: Machine) -> Iterator[Finding]:
    if (survey := machine.survey) is None:
        return
    release = _driver_release()
    if facts := [*filter(None, [release, survey.driver_cuda and f"runs CUDA up to {survey.driver_cuda}"])]:
        yield Finding("driver", "ok", listed(facts))
    if survey.gpu_fault and survey.needs_gpu:
        remedy = " TRTCACHE_BACKEND=tensorrt-rtx needs no GPU, but is another runtime." * survey.traits.needs_gpu
        yield Finding("GPU", "problem", survey.gpu_fault + remedy)
    elif survey.gpu_fault:
        yield Finding("GPU", "note", f"None is used, so engines are built but not loaded or run. {survey.gpu_fault}")
    for gpu in [] if survey.gpu_fault else survey.gpus:
        detail = f"{gpu.name}, compute capability {gpu.compute_capability}, {gpu.sm_count} SMs, {gpu.memory_mib:,} MiB"
        detail += f", {gpu.dla_cores} DLA cores" if gpu.dla_cores else ""
        if gpu not in survey.usable_gpus():
            yield Finding(f"GPU {gpu.index}", "note", f"{detail}. It is too old for this TensorRT, and is not used.")
        elif survey.traits.has_default_gpus and not is_chosen_or_default(gpu.compute_capability):
            yield Finding(f"GPU {gpu.index}", "note", f"{detail}. TensorRT-RTX's default engine does not run on it.")
        else:
            yield Finding(f"GPU {gpu.index}", "ok", detail)


def check_options(machine: Machine) -> Iterator[Finding]:
    if machine.survey is None or machine.survey.fault:
        return
    for target in available_targets(machine.survey):
        lacking = [it.subject for it in _REQUIREMENTS if not target.has(it)]
        if target.has(Feature.DLA) and not any(gpu.dla_cores for gpu in target.devices):
            lacking.append(Feature.DLA.subject)
        yield Finding("options", "ok", f"{target.gpu or target.backend} has all but {listed(lacking)}")


def check_cache_dir(machine: Machine) -> Iterator[Finding]:
    folder = machine.settings.cache_dir
    try:
        Store(folder).check_writable()
    except UnavailableError as error:
        yield Finding("cache directory", "problem", error.detail)
        return
    free = shutil.disk_usage(folder).free
    detail = f"{folder} can be written, with {free / 10**9:,.1f} GB free"
    if free < _LOW_SPACE_BYTES:
        yield Finding("cache directory", "note", f"{detail}. Free some space, or choose another with --cache-dir.")
    else:
        yield Finding("cache directory", "ok", detail)


def check_plugins(machine: Machine) -> Iterator[Finding]:
    from trtcache_service.build.plugins.catalogue import Catalogue

    if (folder := machine.settings.plugin_dir) is None or machine.survey is None or machine.survey.fault:
        return
    try:
        items = Catalogue(folder).items(available_targets(machine.survey)[0].own())
    except TrtcacheError as error:
        yield Finding("plugins", "problem", error.detail)
        return
    if not items:
        yield Finding("plugins", "note", f"{folder} holds no plugins. `trtcache plugin build` makes one.")
    yield from (plugin_finding(item.model_dump()) for item in items)


def _driver_release() -> str | None:
    try:
        match = re.search(r"\b\d{3}\.\d+(?:\.\d+)?", Path("/proc/driver/nvidia/version").read_text())
    except OSError:
        return None
    return match[0] if match else None


CHECKS: list[Callable[[Machine], Iterator[Finding]]] = [
    check_versions,
    check_tensorrt,
    check_gpus,
    check_options,
    check_cache_dir,
    check_plugins,
]


def check_machine(settings: Settings, *, build: bool) -> Iterator[Finding]:
    """Run every check. With `build`, also build small engines."""
    machine = Machine(settings)
    for check in CHECKS:
        yield from check(machine)
    if build:
        yield from check_builds(settings, machine.survey)

"""Carrying out a trtexec command line: building its engine through the cache, and writing the files that it names."""

import json
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trtcache.client.files import OnProgress, check_output, file_sha256, replacing
from trtcache.errors import InvalidOptionsError, TargetUnavailableError, TrtcacheError, listed
from trtcache.record import Record
from trtcache.request import read_options
from trtcache_service.build.plugins.files import PluginDirectory
from trtcache_service.sources import submission_of
from trtcache_service.trtexec.line import Line, home_path
from trtcache_service.trtexec.model import ModelFacts
from trtcache_service.trtexec.options import in_trtexec_terms, translate
from trtcache_service.trtexec.plugins import local_plugin_dir, set_plugins
from trtcache_service.trtexec.precision import layer_warnings

if TYPE_CHECKING:
    from trtcache_service.local_cache import Cache

_OUTPUTS = ("--saveEngine", "--exportLayerInfo")


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What `trtcache trtexec` is given beside trtexec's own flags."""

    open_cache: Callable[[Path | None], AbstractContextManager["Cache"]]  # It takes the plugin directory.
    is_local: bool
    plugin_dir: Path | None
    options_file: Path | None
    data: Mapping[str, Path | None]  # the data sets, by their field names in a request
    on_note: Callable[[str], None]  # called before the build for each flag that is ignored or adjusted
    on_progress: OnProgress | None


@dataclass(frozen=True)
class Outcome:
    record: Record
    engine_file: Path | None
    dumped_layers: list[dict[str, Any]]  # empty without --dumpLayerInfo
    warnings: list[str]


def run_line(arguments: list[str], setup: Setup) -> Outcome:
    line = Line(arguments)
    try:
        return _run(line, setup)
    except TrtcacheError as error:
        raise in_trtexec_terms(error, line) from None


def _run(line: Line, setup: Setup) -> Outcome:
    if (model := line.value("--onnx")) is None:
        raise InvalidOptionsError("The line names no model. Add --onnx=model.onnx.")
    model = str(home_path(model)) if model.startswith("~") else model
    table = translate(line, ModelFacts(model), has_calibration_data=bool(setup.data.get("calibration_data")))
    if wants_layers := line.first_of("--exportLayerInfo", "--dumpLayerInfo"):
        line.set("inspector_serialize", True, wants_layers)
    own_plugins = local_plugin_dir(line, lambda: _plugin_dir(setup.plugin_dir)) if setup.is_local else nullcontext()
    with own_plugins as own, setup.open_cache(plugin_dir := own or setup.plugin_dir) as cache:
        where = "the plugin directory" if setup.is_local else "the service's plugin directory"
        set_plugins(line, lambda: _installed_plugins(cache, plugin_dir), where)
        _choose_device(line, cache, is_local=setup.is_local)
        for note in line.notes:
            setup.on_note(note)
        options = read_options(setup.options_file, line.options)
        if options.partition:
            raise InvalidOptionsError("A trtexec line makes one engine. For partition, use `trtcache build`.")
        with submission_of(model, options, calibration_table=table, **setup.data) as submission:
            _check_outputs(line, [*submission.paths, *filter(None, [setup.options_file])])
            record = cache.build(submission, progress=setup.on_progress)
        if engine_file := line.path("--saveEngine"):
            cache.fetch(record, engine_file, progress=setup.on_progress)
        info = cache.info(record.key) if wants_layers else {}
    if path := line.path("--exportLayerInfo"):
        with replacing(path) as file:
            file.write(json.dumps(info, indent=1).encode() + b"\n")
    layers = info["Layers"] if line.first_of("--dumpLayerInfo") else []
    return Outcome(record, engine_file, layers, record.warnings + layer_warnings(line, record.accuracy))


def _installed_plugins(cache: "Cache", plugin_dir: Path | None) -> Mapping[str, str | None]:
    from trtcache.client.client import Client

    if isinstance(cache, Client):
        return {it["name"]: it["sha256"] for it in cache.plugins()}

    # The plugin catalogue is not used, because it would first load each plugin in a process of its own.
    if (folder := _plugin_dir(plugin_dir)) is None:
        return {}
    return {name: file_sha256(folder / name) for name in PluginDirectory(folder).names()}


def _plugin_dir(flag: Path | None) -> Path | None:
    from trtcache_service.settings import Settings

    return Settings.from_flags(plugin_dir=flag).plugin_dir


def _choose_device(line: Line, cache: "Cache", *, is_local: bool) -> None:
    """--device selects a GPU model, not one card, because every card of a model builds the same engine."""
    if (index := line.number("--device")) is None:
        return
    gpus = {gpu.index: it.gpu for it in cache.targets() if it.gpu for gpu in it.devices} if is_local else {}
    if not gpus:
        reason = "TensorRT-RTX builds with no GPU" if is_local else "the service has its own GPUs"
        line.notes.append(f"--device ignored: {reason}.")
    elif index in gpus:
        line.set("target.gpu", gpus[index], "--device")
    else:
        here = listed(f"{number} ({name})" for number, name in sorted(gpus.items()))
        raise TargetUnavailableError(f"--device is {index}, but the GPUs here are {here}. Give one of those.")


def _check_outputs(line: Line, inputs: list[Path]) -> None:
    paths = {flag: path for flag in _OUTPUTS if (path := line.path(flag))}
    if len({path.resolve() for path in paths.values()}) < len(paths):
        raise InvalidOptionsError(f"{listed(_OUTPUTS, ' and ')} name one file. Give each its own.")
    for flag, path in paths.items():
        is_written_as_folder = (line.value(flag) or "").endswith("/")  # A Path has lost that slash.
        check_output(f"{path}/" if is_written_as_folder else path, inputs, flag)

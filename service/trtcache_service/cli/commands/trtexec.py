"""`trtcache trtexec`."""

import json
import sys
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING, Annotated, Any

import typer

from trtcache.cli.flag_groups import with_flag_groups
from trtcache.cli.output import print_warnings, reported_failures
from trtcache.errors import InvalidOptionsError, PluginError, TargetUnavailableError, TrtcacheError, listed
from trtcache_service.cli.connection import CacheLocation
from trtcache_service.cli.flags import common

if TYPE_CHECKING:
    from trtcache.record import Record
    from trtcache_service.local_cache import Cache
    from trtcache_service.trtexec.line import Line

# The context_settings that the command must be registered with, so that trtexec's flags reach it as they were typed.
CONTEXT: dict[str, Any] = {"ignore_unknown_options": True}

_PROGRAMS = ("trtexec", "tensorrt_rtx")
_OUTPUTS = ("--saveEngine", "--exportLayerInfo")


def with_trtexec_as_a_command(arguments: list[str]) -> list[str]:
    """Lets `trtcache` stand before a line that names the program by its path. That program is never run."""
    if arguments and PureWindowsPath(arguments[0]).name.lower().removesuffix(".exe") in _PROGRAMS:  # either slash
        return ["trtexec", *arguments[1:]]
    return arguments


@with_flag_groups
def trtexec(
    context: typer.Context,
    location: CacheLocation,
    flags: Annotated[list[str] | None, typer.Argument(metavar="--onnx=MODEL [trtexec's flags]...")] = None,
    options: common.OptionsFile = None,
    calibration_data: common.CalibrationData = None,
    validation_data: Annotated[
        Path | None, typer.Option(help="Check the accuracy of a lower precision on this.")
    ] = None,
    as_json: common.AsJson = False,
    plugin_dir: common.PluginDir = None,
    backend: common.Backend = None,
) -> None:
    """Build as a trtexec command line asks, through the cache, and print the key.

    Flags that only time the engine are ignored with a note. One that cannot be honoured is refused by name.
    """
    from trtcache_service.trtexec.line import Line
    from trtcache_service.trtexec.options import in_trtexec_terms

    if not flags or "-h" in flags:
        print(context.get_help())
        raise typer.Exit(0 if flags else 2)
    with reported_failures(as_json=as_json):
        line = Line(flags)
        data = {"calibration_data": calibration_data, "validation_data": validation_data}
        try:
            record = _run(line, location, options, data, {"plugin_dir": plugin_dir, "backend": backend})
        except TrtcacheError as error:
            raise in_trtexec_terms(error, line) from None
    _report(line, record)
    print(record.model_dump_json(indent=2) if as_json else record.key)


def _run(
    line: "Line", location: CacheLocation, file: Path | None, data: dict[str, Path | None], settings: dict[str, Any]
) -> "Record":
    from trtcache.cli.output import progress_display
    from trtcache_service.cli.flags.options import read_options
    from trtcache_service.sources import submission_of
    from trtcache_service.trtexec.line import home_path
    from trtcache_service.trtexec.model import ModelFacts
    from trtcache_service.trtexec.options import translate
    from trtcache_service.trtexec.plugins import set_plugins

    if (model := line.value("--onnx")) is None:
        raise InvalidOptionsError("The line names no model. Add --onnx=model.onnx.")
    model = str(home_path(model)) if model.startswith("~") else model
    table = translate(line, ModelFacts(model))
    if wants_layers := line.first_of("--exportLayerInfo", "--dumpLayerInfo"):
        line.set("inspector_serialize", True, wants_layers)
    with location.open(**settings) as cache, progress_display() as show:
        where = "the plugin directory" if location.address is None else "the service's plugin directory"
        set_plugins(line, lambda: _installed_plugins(cache, settings["plugin_dir"]), where)
        _choose_device(line, cache, is_local=location.address is None)
        for note in line.notes:
            print(f"note: {note}", file=sys.stderr)
        options = read_options(file, line.options)
        if options.partition:
            raise InvalidOptionsError("A trtexec line makes one engine. For partition, use `trtcache build`.")
        with submission_of(model, options, calibration_table=table, **data) as submission:
            _check_outputs(line, [*submission.paths, *filter(None, [file])])
            record = cache.build(submission, progress=show)
        if engine := line.path("--saveEngine"):
            cache.fetch(record, engine, progress=show)
        if wants_layers:
            _write_layers(line, cache.info(record.key))
    return record


def _installed_plugins(cache: "Cache", plugin_dir: Path | None) -> Mapping[str, str | None]:
    from trtcache.client.client import Client

    if isinstance(cache, Client):
        return {it["name"]: it["sha256"] for it in cache.plugins()}

    from trtcache.client.files import file_sha256
    from trtcache_service.build.plugins.files import PluginDirectory
    from trtcache_service.settings import Settings

    # Not as GET /plugins does, which first tries each in a process of its own.
    if (folder := Settings.from_flags(plugin_dir=plugin_dir).plugin_dir) is None:
        raise PluginError("Plugins are loaded from the plugin directory alone. Give their folder in --plugin-dir.")
    return {name: file_sha256(folder / name) for name in PluginDirectory(folder).names()}


def _choose_device(line: "Line", cache: "Cache", *, is_local: bool) -> None:
    """An engine is for a kind of GPU, so any card of the kind that is named may build it."""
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


def _check_outputs(line: "Line", inputs: list[Path]) -> None:
    from trtcache.client.files import check_output

    paths = {flag: path for flag in _OUTPUTS if (path := line.path(flag))}
    if len({path.resolve() for path in paths.values()}) < len(paths):
        raise InvalidOptionsError(f"{listed(_OUTPUTS, ' and ')} name one file. Give each its own.")
    for flag, path in paths.items():
        check_output(path, inputs, flag)


def _write_layers(line: "Line", info: dict[str, Any]) -> None:
    from trtcache.client.files import replacing

    if path := line.path("--exportLayerInfo"):
        with replacing(path) as file:
            file.write(json.dumps(info, indent=1).encode() + b"\n")
    if line.first_of("--dumpLayerInfo"):
        for layer in info["Layers"]:
            print(json.dumps(layer), file=sys.stderr)


def _report(line: "Line", record: "Record") -> None:
    from trtcache_service.trtexec.precision import has_layer_constraints

    assert record.engine is not None
    print_warnings(record.warnings)
    reasons = record.accuracy.kept_float_reasons if record.accuracy else {}
    chooses_layers = line.first_of("--layerPrecisions") and has_layer_constraints(line)
    if chooses_layers and (kept := [it for it, why in reasons.items() if why != "keep_float"]):
        print_warnings([f"Beyond --layerPrecisions, these layers stay in float: {listed(map(repr, kept))}."])
    how = "Cache hit" if record.cached else f"Built in {record.build_seconds:.1f} s"
    where = line.path("--saveEngine") or "in the cache alone, as there is no --saveEngine"
    print(f"{how}: {record.engine.size:,} bytes, {where}", file=sys.stderr)

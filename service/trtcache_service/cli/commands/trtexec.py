"""`trtcache trtexec`."""

import json
import sys
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any

import typer

from trtcache.cli.flag_groups import with_flag_groups
from trtcache.cli.output import print_warnings, progress_display, reported_failures
from trtcache_service.cli.connection import CacheLocation
from trtcache_service.cli.flags import common

# The context_settings that the command must be registered with, so that trtexec's flags reach it as they were typed.
CONTEXT: dict[str, Any] = {"ignore_unknown_options": True}

_PROGRAMS = ("trtexec", "tensorrt_rtx")


def with_trtexec_as_a_command(arguments: list[str]) -> list[str]:
    """Read `trtcache /path/to/trtexec ...` as `trtcache trtexec ...`. The program at the path is never run."""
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
        Path | None, typer.Option(help="Samples on which to check the accuracy of a lower precision.")
    ] = None,
    as_json: common.AsJson = False,
    plugin_dir: common.PluginDir = None,
    backend: common.Backend = None,
) -> None:
    """Build the engine of a trtexec command line through the cache, and print its key.

    Benchmarking flags are ignored, with a note. A flag that trtcache cannot honour is refused by name.
    """
    from trtcache_service.trtexec.run import Setup, run_line

    if not flags or "-h" in flags:
        print(context.get_help())
        raise typer.Exit(0 if flags else 2)
    with reported_failures(as_json=as_json), progress_display() as show:
        setup = Setup(
            open_cache=lambda folder: location.open(plugin_dir=folder, backend=backend),
            is_local=location.address is None,
            plugin_dir=plugin_dir,
            options_file=options,
            data={"calibration_data": calibration_data, "validation_data": validation_data},
            on_note=lambda note: print(f"note: {note}", file=sys.stderr),
            on_progress=show,
        )
        outcome = run_line(flags, setup)
    record = outcome.record
    assert record.engine is not None
    for layer in outcome.dumped_layers:
        print(json.dumps(layer), file=sys.stderr)
    print_warnings(outcome.warnings)
    how = "Cache hit" if record.cached else f"Built in {record.build_seconds:.1f} s"
    where = outcome.engine_file or "in the cache alone, as there is no --saveEngine"
    print(f"{how}: {record.engine.size:,} bytes, {where}", file=sys.stderr)
    print(record.model_dump_json(indent=2) if as_json else record.key)

"""`trtcache build`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from trtcache_service.cli import common
from trtcache_service.cli.connection import CacheLocation
from trtcache_service.cli.flags.groups import with_flag_groups
from trtcache_service.cli.flags.request import EngineFlags, LocalSettings

_OUTPUT_HELP = "Write the engine to this file, or a partitioned model's parts to this folder."


@with_flag_groups
def build(
    *,
    output: Annotated[Path | None, Option("--output", "-o", help=_OUTPUT_HELP)] = None,
    flags: EngineFlags,
    as_json: common.AsJson = False,
    location: CacheLocation,
    settings: LocalSettings,
) -> None:
    """Find or build an engine, and print its key."""
    from trtcache_service.cli.building import find_or_build

    with common.reported_failures(as_json=as_json):
        report = find_or_build(flags, output, location, settings)
    report.show(output, as_json=as_json)

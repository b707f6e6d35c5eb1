"""`trtcache doctor`."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

from trtcache_service.cli import common
from trtcache_service.cli.connection import CacheLocation
from trtcache_service.cli.flags.groups import with_flag_groups
from trtcache_service.cli.report import printable

if TYPE_CHECKING:
    from trtcache_service.doctor.checks import Finding


@with_flag_groups
def doctor(
    *,
    build: Annotated[bool, Option("--build", help="Also build small engines, and run them if there is a GPU.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print the findings as JSON.")] = False,
    location: CacheLocation,
    backend: common.Backend = None,
    gpus: common.GpuNumbers = None,
    plugin_dir: common.PluginDir = None,
) -> None:
    """Check the driver, the GPUs, TensorRT, the cache directory and the plugins, or else a server.

    Each problem comes with its remedy.
    """
    findings = []
    with common.reported_failures(as_json=as_json):
        for finding in _findings(location, {"backend": backend, "gpus": gpus, "plugin_dir": plugin_dir}, build=build):
            findings.append(finding)
            if not as_json:
                print(printable(f"{finding.status:<8}{finding.check:<17} {finding.detail}"), flush=True)
    if as_json:
        print(json.dumps(list(map(asdict, findings)), indent=2))
    if any(finding.status == "problem" for finding in findings):
        raise Exit(common.Status.FAILED)


def _findings(location: CacheLocation, flags: dict[str, Any], *, build: bool) -> Iterator["Finding"]:
    if location.address:
        from trtcache_service.doctor.server import check_server

        yield from check_server(location, flags, build=build)
        return

    from trtcache_service.doctor.builds import check_builds
    from trtcache_service.doctor.checks import CHECKS, Patient
    from trtcache_service.settings import Settings

    patient = Patient(Settings.from_flags(cache_dir=location.cache_dir, **flags))
    for check in [*CHECKS, *([check_builds] if build else [])]:
        yield from check(patient)

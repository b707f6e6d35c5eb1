"""`trtcache doctor`."""

import json
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

from trtcache.cli.flag_groups import with_flag_groups
from trtcache.cli.output import ExitStatus, printable, reported_failures
from trtcache_service.cli.connection import CacheLocation
from trtcache_service.cli.flags import common

if TYPE_CHECKING:
    from trtcache_service.doctor.findings import Finding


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
    """Check the driver, the GPUs, TensorRT, the cache directory and the plugins. With --server, check that server.

    Each problem comes with its remedy.
    """
    findings = []
    with reported_failures(as_json=as_json):
        for finding in _findings(location, {"backend": backend, "gpus": gpus, "plugin_dir": plugin_dir}, build=build):
            findings.append(finding)
            if not as_json:
                print(printable(f"{finding.status:<8}{finding.check:<17} {finding.detail}"), flush=True)
    if as_json:
        print(json.dumps(list(map(asdict, findings)), indent=2))
    if any(finding.status == "problem" for finding in findings):
        raise Exit(ExitStatus.FAILED)


def _findings(location: CacheLocation, flags: dict[str, Any], *, build: bool) -> Iterator["Finding"]:
    if location.address:
        from trtcache_service.doctor.server import check_server

        location.refuse_local_settings(flags)
        # Retries and local copies are off, as they would hide a server that is down.
        with replace(location, retry_for=location.retry_for or 0, max_copies="0").connect() as client:
            yield from check_server(client, build=build)
    else:
        from trtcache_service.doctor.machine import check_machine
        from trtcache_service.settings import Settings

        yield from check_machine(Settings.from_flags(cache_dir=location.cache_dir, **flags), build=build)

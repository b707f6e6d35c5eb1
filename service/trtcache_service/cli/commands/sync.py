"""`trtcache sync`."""

import json
import sys
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from trtcache.cli.flag_groups import with_flag_groups
from trtcache.cli.output import print_warnings, printable, progress_display, reported_failures, say
from trtcache_service.cli.connection import CacheLocation
from trtcache_service.cli.flags import common
from trtcache_service.sync.run import SyncRequest, run_sync
from trtcache_service.sync.steps import Outcome

_FILE_HELP = "The TOML file that lists the engines. Its lock file has the same name, ending in .lock."


@with_flag_groups
def sync(
    location: CacheLocation,
    file: Annotated[Path, Argument(help=_FILE_HELP)] = Path("engines.toml"),
    check: Annotated[bool, Option("--check", help="Build nothing, and fail if the lock file is out of date.")] = False,
    locked: Annotated[
        bool, Option("--locked", help="Build nothing, and fetch exactly the engines in the lock file. Needs no models.")
    ] = False,
    output: Annotated[Path | None, Option("--output", "-o", help="Write the engines into this folder.")] = None,
    only: Annotated[
        list[str] | None,
        Option(help="With --locked, fetch only engines that match this name or glob, such as '*/ada'."),
    ] = None,
    unpin: Annotated[bool, Option("--unpin", help="Unpin the engines that are removed from the lock file.")] = False,
    as_json: common.AsJson = False,
    plugin_dir: common.PluginDir = None,
    backend: common.Backend = None,
    max_builds: Annotated[int | None, Option(help="Builds to run at once in the local cache. Default: 2.")] = None,
) -> None:
    """Build and pin the engines that a file lists, and write their keys and digests to a lock file."""
    clashes = {
        "--check changes nothing. Leave out --locked, -o and --unpin.": check and (locked or output or unpin),
        "--locked leaves the lock file as it is, so --unpin has nothing to do.": locked and unpin,
        "--only needs --locked, as a lock file is always of the whole matrix.": only and not locked,
    }
    if clash := next((text for text, applies in clashes.items() if applies), None):
        raise BadParameter(clash)
    with reported_failures(as_json=as_json), progress_display() as show:
        result = run_sync(
            SyncRequest(file=file, check=check, locked=locked, output=output, only=only, unpin=unpin),
            location.open(plugin_dir=plugin_dir, backend=backend, max_builds=max_builds),
            is_server=location.address is not None,
            on_outcome=partial(_print, as_json=as_json),
            on_message=say,
            progress=show,
        )
    if as_json:
        print(json.dumps(result, indent=2))


def _print(outcome: Outcome, *, as_json: bool) -> None:
    print_warnings([f"{outcome.name}: {warning}" for warning in outcome.warnings])
    if error := outcome.error:
        print(f"{outcome.state:8} {outcome.name} ({error.code}): {printable(error.detail)}", file=sys.stderr)
    else:
        words = [f"{outcome.state:8}", (outcome.key or "")[:12], outcome.name, outcome.path or outcome.detail]
        print(*map(printable, filter(None, words)), file=sys.stderr if as_json else sys.stdout, flush=True)

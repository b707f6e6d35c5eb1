"""`trtcache log` and `wait`, which follow a build that is under way."""

import json
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

from typer import Option

from trtcache.cli.flag_groups import with_flag_groups
from trtcache.cli.output import print_warnings, printable, progress_display, reported_failures
from trtcache.errors import NotFoundError, NotReadyError
from trtcache_service.cli.alias_flags import AliasFlags, KeyOrAlias
from trtcache_service.cli.connection import CacheLocation, expand_key
from trtcache_service.cli.flags import common
from trtcache_service.cli.flags.request import LocalSettings

if TYPE_CHECKING:
    from trtcache_service.local_cache import Cache

_POLL_SECONDS = 0.5


@with_flag_groups
def log(
    *,
    engine: KeyOrAlias,
    follow: Annotated[
        bool, Option("--follow", "-f", help="Print new lines until the build ends. Exit with status 1 if it fails.")
    ] = False,
    alias: AliasFlags,
    as_json: common.AsJson = False,
    location: CacheLocation,
) -> None:
    """Print the log of a build, also while it runs and after it has failed."""
    with reported_failures(as_json=as_json), location.open(must_exist=True) as cache:
        key = alias.key_of(cache, engine)
        pieces = _followed(cache, key) if follow else [cache.log(key)]
        if as_json:
            print(json.dumps({"key": key, "log": "".join(pieces)}))
            return
        for text in filter(None, pieces):
            lines = text.removesuffix("\n").split("\n")
            print("\n".join(printable(line.expandtabs()) for line in lines), flush=True)


@with_flag_groups
def wait(*, key: common.Key, as_json: common.AsJson = False, location: CacheLocation, settings: LocalSettings) -> None:
    """Wait until a build has ended, and print its key or its error."""
    with (
        reported_failures(as_json=as_json),
        location.open(must_exist=True, **vars(settings)) as cache,
        progress_display() as show,
    ):
        record = cache.wait(expand_key(cache, key), progress=show)
    print_warnings(record.warnings)
    print(record.model_dump_json(indent=2) if as_json else record.key)


def _followed(cache: "Cache", key: str) -> Iterator[str]:
    """Yield the new lines of a log until its build ends, and then raise the build's error, if any."""
    shown = ""
    while True:
        record, text = cache.record(key), shown  # The record is read first, so that no last lines are missed.
        with suppress(NotReadyError, NotFoundError):  # A job that has not started has no log.
            text = cache.log(key)
        if record.is_active:
            text = text[: text.rfind("\n") + 1]
        # A job that runs again starts a new log, which is then printed from its beginning.
        yield text.removeprefix(shown)
        shown = text
        if not record.is_active:
            record.raise_if_failed()
            return
        time.sleep(_POLL_SECONDS)

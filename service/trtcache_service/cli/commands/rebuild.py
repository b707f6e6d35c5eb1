"""`trtcache rebuild`."""

import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Exit, Option

from trtcache.cli.flag_groups import with_flag_groups
from trtcache.cli.output import ExitStatus, print_warnings, printable, progress_display, reported_failures, say
from trtcache.errors import InvalidOptionsError
from trtcache.request import read_options
from trtcache_service.cli.connection import CacheLocation, expand_key
from trtcache_service.cli.flags import common
from trtcache_service.cli.flags.request import LocalSettings, TargetFlags

if TYPE_CHECKING:
    from trtcache.lifecycle import AliasRebuild
    from trtcache.record import Record
    from trtcache_service.local_cache import Cache

_OUTCOMES = {
    "current": "is up to date",
    "covered": "is covered by {new}",
    "absent": "would be built as {new}",
    "building": "is being built as {new}",
    "ready": "is built as {new}, and would be added",
    "added": "is rebuilt as {new}",
}


@with_flag_groups
def rebuild(
    *,
    names: Annotated[
        list[str] | None, Argument(metavar="KEY|ALIAS...", help="One engine's key or its first digits, or aliases.")
    ] = None,
    all_aliases: Annotated[bool, Option("--all-aliases", help="Rebuild the engines of every alias.")] = False,
    target: TargetFlags,
    options: Annotated[
        Path | None, Option(help="For a key: a JSON file of build options that override the first request's.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Say what would be built, but change nothing.")] = False,
    message: Annotated[str | None, Option("--message", "-m", help="The message of the aliases' new revisions.")] = None,
    as_json: common.AsJson = False,
    location: CacheLocation,
    settings: LocalSettings,
) -> None:
    """Build engines again from their kept sources, for the present TensorRT or for another GPU.

    Each alias gains the new engines beside its old ones, in one revision. If the command is interrupted, run it again.
    The exit status is 1 if an engine could not be rebuilt.
    """
    if bool(names) == all_aliases:
        raise BadParameter("Give a key, some aliases, or --all-aliases.")
    with (
        reported_failures(as_json=as_json),
        location.open(must_exist=True, **vars(settings)) as cache,
        progress_display() as show,
    ):
        overrides = read_options(options, target.as_options()).model_dump(mode="json", exclude_unset=True)
        keys = [key for name in names or [] if (key := _as_key(cache, name))]
        if keys and len(names or []) > 1:
            raise InvalidOptionsError("A key is rebuilt on its own. Give one key, or only aliases.")
        if keys:
            _print_record(cache.rebuild(keys[0], overrides, dry_run=dry_run, progress=show), as_json=as_json)
            return
        if overrides.keys() - {"target"}:
            raise InvalidOptionsError(
                "An alias has one engine for each target, so only the target can change. Rebuild the engine by its "
                "key, and promote the result."
            )
        on_end = None if as_json else _print_alias
        results = cache.rebuild_aliases(
            names or None, overrides.get("target"), dry_run=dry_run, message=message, progress=show, on_end=on_end
        )
    if as_json:
        print(json.dumps({"items": [it.model_dump(mode="json") for it in results]}, indent=2))
    moved, failed = sum(it.status == "moved" for it in results), sum(it.has_failures for it in results)
    say(f"Aliases: {len(results):,} checked, {moved:,} moved, {failed:,} with failures" + " (dry run)" * dry_run)
    raise Exit(ExitStatus.FAILED if failed else 0)


def _as_key(cache: "Cache", name: str) -> str | None:
    """A name that begins a key means that key. Any other is an alias."""
    start = name.strip().lower()
    if not re.fullmatch(r"[0-9a-f]{4,64}", start):
        return None
    is_key = len(start) == 64 or any(it.key.startswith(start) for it in cache.engines(q=start))
    return expand_key(cache, start) if is_key else None


def _print_record(record: "Record", *, as_json: bool) -> None:
    print_warnings(record.warnings)
    if record.status != "ready":
        say("It is being built." if record.is_active else "It would be built.")
    else:
        say("Cache hit" if record.cached else f"Built in {record.build_seconds or 0:.1f} s")
    print(record.model_dump_json(indent=2) if as_json else record.key)


def _print_alias(result: "AliasRebuild") -> None:
    print_warnings([f"{result.name}: {warning}" for warning in result.warnings])
    lines = [f"{result.name}: failed ({result.error.code}): {result.error.detail}"] if result.error else []
    for engine in result.engines:
        if engine.error:
            outcome = f"failed ({engine.error.code}): {engine.error.detail}"
        else:
            outcome = _OUTCOMES[engine.status].format(new=(engine.new_key or "")[:12])
        lines.append(f"{result.name}: {f'{engine.member}=' if engine.member else ''}{engine.key[:12]} {outcome}")
    lines += [f"{result.name}: now at revision {result.revision}"] if result.status == "moved" else []
    print(*map(printable, lines), sep="\n", flush=True)

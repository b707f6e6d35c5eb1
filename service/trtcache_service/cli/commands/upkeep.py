"""`trtcache ls`, `stats`, `cancel`, `rm`, `pin`, `unpin`, `verify`, `prune` and `move-in`.

All but `move-in` work beside a running server.
"""

import json
from collections import Counter
from dataclasses import asdict
from itertools import islice
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Exit, Option

from trtcache.capabilities import DEFAULT_CAPABILITIES
from trtcache.cli.flag_groups import with_flag_groups
from trtcache.cli.output import ExitStatus, print_table, printable, reported_failures, say
from trtcache.errors import InvalidOptionsError, NotFoundError, listed
from trtcache.precisions import EnginePrecision
from trtcache.support.text import format_size
from trtcache_service.cli.connection import CacheLocation, expand_key
from trtcache_service.cli.flags import common

if TYPE_CHECKING:
    from trtcache.record import Record

_Status = Literal["queued", "building", "ready", "failed", "cancelled", "absent"]


@with_flag_groups
def ls(
    *,
    words: Annotated[
        list[str] | None,
        Argument(metavar="[WORD]...", help="List only engines whose row has all these words, in any letter case."),
    ] = None,
    status: Annotated[_Status | None, Option(case_sensitive=False, help="List only engines with this status.")] = None,
    precision: Annotated[
        EnginePrecision | None, Option(case_sensitive=False, help="List only engines of this precision.")
    ] = None,
    graph_hash: Annotated[str | None, Option(help="List only engines of the model with this graph hash.")] = None,
    target: Annotated[
        list[str] | None,
        Option(help="List only engines that load with this backend, version, platform, GPU or compute capability."),
    ] = None,
    label: Annotated[list[str] | None, Option(help="List only engines with this label, as NAME or NAME=VALUE.")] = None,
    search: Annotated[str | None, Option(help="Further words to search for, separated by spaces.")] = None,
    pinned: Annotated[bool | None, Option(help="List only pinned engines, or only the others.")] = None,
    limit: Annotated[int | None, Option(min=1, max=10**18, help="List at most this many. Default: all.")] = None,
    as_json: common.AsJson = False,
    location: CacheLocation,
) -> None:
    """List engines and jobs, newest first."""
    with reported_failures(as_json=as_json), location.open(must_exist=True) as cache:
        text = " ".join([*(words or []), search or ""]).strip() or None
        found = cache.engines(
            status=status, precision=precision, graph_hash=graph_hash, target=target, label=label, q=text, pinned=pinned
        )
        if as_json:
            items = ",\n".join(record.model_dump_json() for record in islice(found, limit))
            print(f'{{"items": [{items}]}}')
        else:
            headings = ["KEY", "STATUS", "PRECISION", "MODEL", "TARGET", "SIZE", "CREATED", "ALIASES", "LABELS"]
            print_table(headings, list(map(_row, islice(found, limit))))


def _row(record: "Record") -> list[str]:
    target, engine, whole = record.target, record.engine, next(iter(record.part_of), None)
    capabilities = target.compute_capability or [f"{record.min_compute_capability or DEFAULT_CAPABILITIES[0]}+"]
    size = f"{len(record.parts)} parts" if record.parts else ""
    return [
        record.key[:12],
        record.status + ", pinned" * record.pinned,
        record.precision,
        f"part {whole.index} of {whole.name or whole.key[:12]}" if whole and not record.name else record.name or "",
        " ".join([target.backend, target.version, *capabilities, *filter(None, [target.gpu])]),
        size if engine is None else format_size(engine.size) if engine.kept else "not kept",
        f"{record.created_at.astimezone():%Y-%m-%d %H:%M}" if record.created_at else "",
        " ".join(record.aliases),
        " ".join(f"{name}={value}" for name, value in record.labels.items()),
    ]


@with_flag_groups
def stats(*, as_json: common.AsJson = False, location: CacheLocation) -> None:
    """Show how full the cache is, and how much build time it has saved."""
    with reported_failures(as_json=as_json), location.open(must_exist=True) as cache:
        it = cache.stats()
    if as_json:
        print(it.model_dump_json(indent=2))
        return
    rows = [
        ["size", f"{format_size(it.size)} of {format_size(it.max_size)}"],
        *([f"  {kind}", f"{use.count:,} ({format_size(use.bytes)})"] for kind, use in it.stored.items()),
        ["pinned", f"{it.pinned:,}"],
        ["jobs", f"{it.building:,} running, {it.queued:,} waiting"],
        ["requests", f"{it.hits:,} hits, {it.misses:,} misses" + f" ({it.hit_rate or 0:.0%} hits)" * bool(it.hits)],
        ["builds", f"{it.builds:,} started, {it.failures:,} failed, {it.evictions:,} evicted"],
        ["time", f"{it.build_seconds:,.1f} s spent, {it.seconds_saved:,.1f} s saved"],
    ]
    print_table(["server" if location.address else "directory", location.name], rows)


@with_flag_groups
def cancel(*, key: common.Key, as_json: common.AsJson = False, location: CacheLocation) -> None:
    """Stop a queued or running build, for everyone who waits for it. It never deletes an engine."""
    with reported_failures(as_json=as_json), location.open(must_exist=True) as cache:
        record = cache.cancel(expand_key(cache, key))
    if as_json:
        print(record.model_dump_json(indent=2))
    say(f"Cancelled {record.key}")


@with_flag_groups
def rm(
    *,
    keys: Annotated[list[str], Argument(metavar="KEY...", help="Keys, or their first digits. An alias is not taken.")],
    as_json: common.AsJson = False,
    location: CacheLocation,
) -> None:
    """Remove engines or failed jobs. A build that has not ended is cancelled instead.

    An engine that is pinned, or that an alias points at, is refused.
    """
    done: dict[str, list[str]] = {"removed": [], "cancelled": []}
    with reported_failures(as_json=as_json), location.open(must_exist=True) as cache:
        for key in dict.fromkeys([expand_key(cache, text) for text in keys]):  # A mistyped key stops them all.
            cache.delete(key)
            try:
                outcome = "cancelled" if cache.record(key).status == "cancelled" else "removed"
            except NotFoundError:
                outcome = "removed"
            done[outcome].append(key)
            say(f"{outcome.capitalize()} {key}")
    if as_json:
        print(json.dumps(done))


@with_flag_groups
def pin(*, key: common.Key, as_json: common.AsJson = False, location: CacheLocation) -> None:
    """Protect an engine from eviction and deletion."""
    with reported_failures(as_json=as_json), location.open(must_exist=True) as cache:
        cache.pin(key := expand_key(cache, key))
    if as_json:
        print(json.dumps({"key": key, "pinned": True}))


@with_flag_groups
def unpin(*, key: common.Key, as_json: common.AsJson = False, location: CacheLocation) -> None:
    """Remove an engine's pin, so that it can be evicted or deleted again."""
    with reported_failures(as_json=as_json), location.open(must_exist=True) as cache:
        cache.unpin(key := expand_key(cache, key))
    if as_json:
        print(json.dumps({"key": key, "pinned": False}))


@with_flag_groups
def verify(
    *,
    dry_run: Annotated[bool, Option("--dry-run", help="Report damage, but change nothing.")] = False,
    as_json: common.AsJson = False,
    location: CacheLocation,
) -> None:
    """Check all checksums and signatures, and restore or remove damaged files. Damage gives exit status 1."""
    with reported_failures(as_json=as_json), location.open(must_exist=True) as cache:
        found = cache.verify(dry_run=dry_run)
    if as_json:
        print(found.model_dump_json(indent=2))
    for damage in [] if as_json else found.damaged:
        print(printable(f"{damage.kind}/{damage.key}: {damage.fault}"))
    if found.unsigned:
        names = listed(it[:12] if len(it) == 64 else it for it in found.unsigned)
        say(f"warning: No trusted key has signed {names}. Nodes that verify refuse them; see `trtcache sign`.")
    is_mended = not dry_run and found.damaged and all(it.kind != "attestations" for it in found.damaged)
    outcome = "" if not is_mended else ", and restored from a backup or taken out of use"
    say(f"{found.checked:,} checked, {len(found.damaged):,} damaged{outcome}")
    raise Exit(ExitStatus.FAILED if found.damaged else 0)


@with_flag_groups
def prune(
    *,
    max_size: common.MaxSize = None,
    unused_for: Annotated[
        str | None, Option(help="Also evict what was not used for this long, such as 90m, 12h or 30d.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="List what would be removed, but change nothing.")] = False,
    as_json: common.AsJson = False,
    location: CacheLocation,
) -> None:
    """Remove leftover files, and evict until the cache fits its size limit.

    Pinned and aliased engines stay, with their sources. So do the engines of each alias's last revisions, and the
    inputs of unfinished jobs.
    """
    with reported_failures(as_json=as_json), location.open(must_exist=True) as cache:
        done = cache.prune(max_size=max_size, unused_for=unused_for, dry_run=dry_run)
    if as_json:
        print(done.model_dump_json(indent=2))
    elif done.removed:
        rows = [[it.kind, it.name, format_size(it.size), it.reason] for it in done.removed]
        print_table(["KIND", "NAME", "SIZE", "REASON"], rows)
    say(f"{'Would free' if dry_run else 'Freed'} {format_size(done.bytes)}")


def move_in(
    bucket: common.Bucket = None,
    as_json: common.AsJson = False,
    cache_dir: common.CacheDir = None,
    index_dir: common.IndexDir = None,
) -> None:
    """Move a cache directory's contents into a bucket. Stop the directory's servers first.

    The directory then serves as the bucket's local cache. The exit status is 1 if anything was left out.
    """
    from trtcache.store.store import move_into_bucket
    from trtcache_service.settings import Settings

    with reported_failures(as_json=as_json):
        settings = Settings.from_flags(cache_dir=cache_dir, index_dir=index_dir, bucket=bucket)
        if settings.bucket is None:
            raise InvalidOptionsError("No bucket is named. Give --bucket s3://NAME/PREFIX, or set TRTCACHE_BUCKET.")
        results = list(move_into_bucket(settings.cache_dir, settings.index_dir, settings.bucket))
    moved, left_out = Counter(it.kind for it in results if not it.fault), [it for it in results if it.fault]
    if as_json:
        print(json.dumps({"moved": moved, "left_out": list(map(asdict, left_out))}, indent=2))
    for it in [] if as_json else left_out:
        print(printable(f"{it.kind}/{it.name}: {it.fault}"))
    counts = ", ".join(f"{kind} {count:,}" for kind, count in moved.items()) or "nothing"
    say(f"Moved {counts}; {len(left_out):,} left out. Use TRTCACHE_BUCKET={settings.bucket} from now on.")
    raise Exit(ExitStatus.FAILED if left_out else 0)

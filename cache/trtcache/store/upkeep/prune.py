"""Removing from a cache directory what nobody will ask for again."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from trtcache.store.directory import Directory
from trtcache.store.disk.layout import keys_in
from trtcache.store.disk.scratch import size_of
from trtcache.store.kinds import KINDS, LEFTOVER_SECONDS, kept_seconds
from trtcache.store.upkeep.eviction import Eviction, Victim
from trtcache.store.upkeep.space import Space
from trtcache.upkeep import Removed

MAX_ENDED_JOBS = 1000  # Every miss reads all jobs, so their number is limited.

# A removal, and the function that carries it out. The function returns False if the item has to stay after all.
PlannedRemoval = tuple[Removed, Callable[[], object]]


def plan_removal(kind: str, name: str, size: int, reason: str, remove: Callable[[], object]) -> PlannedRemoval:
    return Removed(kind=kind, name=name, size=size, reason=reason), remove


def prune_directory(directory: Directory, space: Space, unused_for: float | None, *, dry_run: bool) -> list[Removed]:
    """Remove leftovers, then whatever was not used for `unused_for` seconds, and then what is over the size limit."""
    directory.usage.flush()
    directory.index.check()
    directory.inventory.reconcile()
    space.restore_limit()
    removed = _carry_out([*_temporaries(directory), *_ended_jobs(directory)], dry_run)
    with directory.locks.space():
        eviction = Eviction(directory, space.keep_revisions)
        unused = list(map(eviction.choose, _unused(eviction, unused_for)))
        excess = space.excess() - sum(victim.size for victim in unused)
        over = eviction.choose_victims(excess, {(it.kind, it.key) for it in unused})
        planned = [
            plan_removal(it.kind, it.key, it.size, reason, partial(eviction.remove, it))
            for reason, victims in (("unused", unused), ("over the limit", over))
            for it in victims
        ]
        return removed + _carry_out(planned, dry_run)


def _carry_out(planned: list[PlannedRemoval], dry_run: bool) -> list[Removed]:
    return [removal for removal, remove in planned if dry_run or remove() is not False]


def _temporaries(directory: Directory) -> Iterator[PlannedRemoval]:
    scratch = directory.layout.scratch
    for path in scratch.abandoned():
        yield plan_removal("tmp", path.name, size_of(path), "abandoned", partial(scratch.discard, path))
    for path in directory.spool.expired():
        yield plan_removal("spool", path.name, size_of(path), "expired", partial(path.unlink, missing_ok=True))


def _ended_jobs(directory: Directory) -> Iterator[PlannedRemoval]:
    layout = directory.layout

    def ended_at(key: str) -> float | None:
        with suppress(FileNotFoundError):
            if not ((job := directory.jobs.get(key)) and job.is_active):
                return layout.job(key).stat().st_mtime
        return None

    def remove(key: str, ended: float) -> bool:
        with directory.locks.changing(key):
            if may_go := ended_at(key) == ended:
                directory.jobs.remove(key)
            return may_go

    times = [(ended, key) for key in keys_in(layout.jobs) if (ended := ended_at(key)) is not None]
    for rank, (ended, key) in enumerate(sorted(times, reverse=True)):
        if rank >= MAX_ENDED_JOBS or time.time() - ended > LEFTOVER_SECONDS:
            yield plan_removal("jobs", key, size_of(layout.job(key)), "ended", partial(remove, key, ended))


def _unused(eviction: Eviction, unused_for: float | None) -> Iterator[Victim]:
    for kind in sorted(KINDS, key=lambda kind: KINDS[kind].eviction_rank):
        if (seconds := kept_seconds(kind, unused_for)) is not None:
            before = time.time_ns() - int(seconds * 1e9)
            yield from eviction.least_used(kind, before=before)

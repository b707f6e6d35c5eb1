"""Searching the stored entries: for a listing, and for the entry that is nearest to a request that has missed."""

from collections.abc import Iterator
from heapq import merge
from itertools import islice

from trtcache.explain import Miss
from trtcache.keys.misses import explain_miss
from trtcache.keys.specs import BuildSpec
from trtcache.precisions import engine_precision
from trtcache.record import Page, Record
from trtcache.store.index.listing import (
    Filter,
    Position,
    format_cursor,
    parse_cursor,
    position_of,
    similarity_tags,
    tags_of,
)
from trtcache.store.job import Job
from trtcache.store.store import Store
from trtcache_service.engines.records import entry_record, job_record

_CANDIDATES = 50  # A miss is compared with this many of the newest entries, for each degree of similarity.
_Listed = tuple[Position, Record]


def list_engines(store: Store, wanted: Filter, cursor: str | None, limit: int) -> Page:
    """List jobs and entries together, newest first."""
    before = parse_cursor(cursor) if cursor else None
    store.entries.prepare_listing(wanted)
    jobs = [job for job in store.jobs.all() if job.kind == "engine"]
    # A key that has both a job and an entry is listed with the job's state.
    entries = _entries(store, wanted, before, limit + 1, hidden={job.key for job in jobs})
    both = merge(_jobs(store, jobs, wanted, before), entries, key=lambda item: item[0], reverse=True)
    found = list(islice(both, limit + 1))
    return Page(
        items=[record for _, record in found[:limit]],
        next=format_cursor(found[limit - 1][0]) if len(found) > limit else None,
    )


def why_missed(store: Store, spec: BuildSpec) -> Miss:
    """Explain a miss by the differences from the most similar entry."""
    if store.entries.manifest(spec.key):
        summary = "It was built before with use_static_engine false, so the engine was not kept."
        return Miss(nearest=spec.key, changed=["use_static_engine"], summary=summary)
    if store.entries.was_set_aside(spec.key):
        return Miss(nearest=None, changed=[], summary="Its entry was damaged, and has been set aside.")
    # The second search keeps many newer entries in another precision from hiding the entry in this precision.
    precision = f"precision:{engine_precision(spec.precision, spec.number_types or ())}"
    searches = [tags for tag in similarity_tags(spec) for tags in ({tag}, {tag, precision})]
    keys = dict.fromkeys(key for tags in searches for _, key in store.entries.page(tags, None, _CANDIDATES))
    return explain_miss(spec, (manifest.named_spec for manifest in map(store.entries.manifest, keys) if manifest))


def _jobs(store: Store, jobs: list[Job], wanted: Filter, before: Position | None) -> Iterator[_Listed]:
    queue_positions = store.jobs.queue_positions()
    by_position = {position_of(job.created_at, job.key): job for job in jobs}
    for position, job in sorted(by_position.items(), reverse=True):
        matches = wanted.status in (None, job.status) and wanted.passes(_tags(job))
        if matches and (before is None or position < before):
            yield position, job_record(store, job, queue_positions)


def _tags(job: Job) -> set[str]:
    return tags_of(job.spec, job.request.options.labels, job.spec.number_types)


def _entries(store: Store, wanted: Filter, before: Position | None, batch: int, hidden: set[str]) -> Iterator[_Listed]:
    while wanted.status in (None, "ready") and (
        positions := store.entries.page(wanted.tags(), before, batch, wanted.search_text())
    ):
        for before in positions:
            # The index may still list an entry that has gone.
            if before[1] not in hidden and (manifest := store.entries.manifest(before[1])):
                record = entry_record(store, manifest)
                if wanted.status in (None, record.status):  # A partitioned model may lack a part.
                    yield before, record

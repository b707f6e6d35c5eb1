"""Listing jobs and entries together, newest first."""

from collections.abc import Iterator
from heapq import merge
from itertools import islice

from trtcache.record import Page, Record
from trtcache.store.jobs import Job
from trtcache.store.listing import Filter, Position, format_cursor, parse_cursor, position_of, tags_of
from trtcache.store.store import Store
from trtcache_service.engines.records import entry_record, job_record

_Listed = tuple[Position, Record]


def list_engines(store: Store, wanted: Filter, cursor: str | None, limit: int) -> Page:
    before = parse_cursor(cursor) if cursor else None
    store.catch_up()
    if wanted.precision:
        store.list_older_types()
    jobs = [job for job in store.jobs.all() if job.makes_engine]
    # While a key has a job, the job is its state.
    entries = _entries(store, wanted, before, limit + 1, hidden={job.spec.key for job in jobs})
    both = merge(_jobs(store, jobs, wanted, before), entries, key=lambda item: item[0], reverse=True)
    found = list(islice(both, limit + 1))
    return Page(
        items=[record for _, record in found[:limit]],
        next=format_cursor(found[limit - 1][0]) if len(found) > limit else None,
    )


def _jobs(store: Store, jobs: list[Job], wanted: Filter, before: Position | None) -> Iterator[_Listed]:
    by_position = {position_of(job.created_at, job.spec.key): job for job in jobs}
    for position, job in sorted(by_position.items(), reverse=True):
        matches = wanted.status in (None, job.status) and wanted.passes(_tags(job))
        if matches and (before is None or position < before):
            yield position, job_record(store, job)


def _tags(job: Job) -> set[str]:
    return tags_of(job.spec, job.request.options.labels, job.spec.number_types)


def _entries(store: Store, wanted: Filter, before: Position | None, batch: int, hidden: set[str]) -> Iterator[_Listed]:
    while wanted.status in (None, "ready") and (
        positions := store.index.page(wanted.tags(), before, batch, wanted.search_text())
    ):
        for before in positions:
            # The files are the truth: a row whose entry has gone is passed over.
            if before[1] not in hidden and (manifest := store.entries.manifest(before[1])):
                record = entry_record(store, manifest)
                if wanted.status in (None, record.status):  # a partitioned model may lack a part
                    yield before, record

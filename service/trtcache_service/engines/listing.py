"""Searching the stored entries: for a listing, and for the entry that is nearest to a request that has missed."""

from collections.abc import Iterator
from dataclasses import replace
from heapq import merge
from itertools import islice
from typing import get_args

from trtcache.explain import Miss
from trtcache.keys.misses import explain_miss
from trtcache.keys.specs import BuildSpec
from trtcache.precisions import engine_precision
from trtcache.record import Page, Record, Status
from trtcache.store.index.listing import (
    PARTITIONED,
    AnyOf,
    Filter,
    Position,
    Query,
    format_cursor,
    parse_cursor,
    position_of,
    similarity_tags,
    tags_of,
    target_condition,
    word_condition,
)
from trtcache.store.job import Job
from trtcache.store.store import Store
from trtcache_service.engines.records import entry_record, job_record, with_models

_CANDIDATES = 50  # A miss is compared with this many of the newest entries, for each degree of similarity.
_BATCH = 1000
_Listed = tuple[Position, Record]


def list_engines(store: Store, wanted: Filter, cursor: str | None, limit: int, *, count: bool) -> Page:
    """List jobs and entries together, newest first."""
    before = parse_cursor(cursor) if cursor else None
    store.entries.prepare_listing(wanted)
    search = _Search(store, wanted)
    both = merge(search.jobs(before), search.entries(before, limit + 1), key=lambda item: item[0], reverse=True)
    found = list(islice(both, limit + 1))
    return Page(
        items=[search.completed(record) for _, record in found[:limit]],
        next=format_cursor(found[limit - 1][0]) if len(found) > limit else None,
        total=None if not count else len(found) if before is None and len(found) <= limit else search.total(),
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
    keys = dict.fromkeys(key for tags in searches for _, key in store.entries.page(Query(tags), None, _CANDIDATES))
    return explain_miss(spec, (manifest.named_spec for manifest in map(store.entries.manifest, keys) if manifest))


class _Search:
    """The jobs and entries that pass a filter."""

    def __init__(self, store: Store, wanted: Filter) -> None:
        self._store = store
        self._aliases = store.references.aliases_by_key()
        words = wanted.words()
        self._statuses = {it for it in (wanted.status, *words) if it in get_args(Status)}
        pins = store.references.pinned_keys() if wanted.pinned is not None or "pinned" in words else set()
        conditions = [*map(target_condition, wanted.target), *([AnyOf(keys=pins)] if wanted.pinned else [])]
        for word in (word for word in words if word not in self._statuses):
            keys = {key for key, names in self._aliases.items() if any(word in name for name in names)}
            conditions.append(word_condition(word, keys | pins if word == "pinned" else keys))
        unwanted = pins if wanted.pinned is False else set()
        jobs = [job for job in store.jobs.all() if job.kind == "engine"]
        # A key that has both a job and an entry is listed with the job's state.
        self._query = Query(wanted.tags(), conditions, unwanted | {job.key for job in jobs})
        self._jobs = [job for job in jobs if job.key not in unwanted and self._passes(job)]

    def jobs(self, before: Position | None) -> Iterator[_Listed]:
        queue_positions = self._store.jobs.queue_positions()
        by_position = {position_of(job.created_at, job.key): job for job in self._jobs}
        for position, job in sorted(by_position.items(), reverse=True):
            if before is None or position < before:
                yield position, job_record(self._store, job, queue_positions)

    def entries(self, before: Position | None, batch: int) -> Iterator[_Listed]:
        query = self._query if self._statuses <= {"ready"} else self._partitioned()
        return (it for it in self._records(query, before, batch) if self._statuses <= {it[1].status})

    def total(self) -> int:
        if not self._statuses:
            return len(self._jobs) + self._store.entries.count(self._query)
        statuses = [record.status for _, record in self._records(self._partitioned(), None, _BATCH)]
        plain = self._store.entries.count(self._query) - len(statuses) if self._statuses == {"ready"} else 0
        return len(self._jobs) + plain + sum(self._statuses == {status} for status in statuses)

    def completed(self, record: Record) -> Record:
        names = self._aliases.get(record.key)
        return with_models(self._store, record.model_copy(update={"aliases": names}) if names else record)

    def _partitioned(self) -> Query:
        """Only a partitioned model's entry can be other than ready, because it has the status of its parts."""
        return replace(self._query, tags=self._query.tags | {PARTITIONED})

    def _passes(self, job: Job) -> bool:
        tags = tags_of(job.spec, job.request.options.labels, job.spec.number_types, job.file_names.get("model"))
        meets_all = all(condition.passes(job.key, tags) for condition in self._query.conditions)
        return meets_all and self._query.tags <= tags and self._statuses <= {job.status}

    def _records(self, query: Query, before: Position | None, batch: int) -> Iterator[_Listed]:
        while positions := self._store.entries.page(query, before, batch):
            for before in positions:
                if manifest := self._store.entries.manifest(before[1]):  # The index may list an entry that has gone.
                    yield before, entry_record(self._store, manifest)

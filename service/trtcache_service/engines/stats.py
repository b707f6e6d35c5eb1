"""How full the cache is, and what it has saved."""

from collections import Counter

from trtcache.record import Stats, Use
from trtcache.store.layout import KINDS
from trtcache.store.store import Store


def cache_stats(store: Store) -> Stats:
    store.usage.flush()
    totals, counters = store.index.totals(), store.index.counters()
    stored = {kind: Use(count=totals.get(kind, (0, 0))[0], bytes=totals.get(kind, (0, 0))[1]) for kind in KINDS}
    jobs = Counter(job.status for job in store.jobs.all())
    hits, misses = counters.get("hits", 0), counters.get("misses", 0)
    return Stats(
        size=sum(use.bytes for use in stored.values()),
        max_size=store.space.limit,
        reserved=store.layout.scratch.reserved(),
        stored={str(kind): use for kind, use in stored.items()},
        pinned=len(store.pins.all()),
        queued=jobs["queued"],
        building=jobs["building"],
        hits=int(hits),
        misses=int(misses),
        hit_rate=hits / (hits + misses) if hits + misses else None,
        builds=int(counters.get("builds", 0)),
        failures=int(sum(value for name, value in counters.items() if name.startswith("failures:"))),
        evictions=int(counters.get("evictions", 0)),
        damaged=int(counters.get("damaged", 0)),
        build_seconds=round(counters.get("build_seconds", 0), 3),
        seconds_saved=round(counters.get("seconds_saved", 0), 3),
    )

"""Metrics for Prometheus. Counters add up over this server's processes, and gauges describe the cache directory."""

import os
from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from trtcache.record import Stats

MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_COUNTERS = {
    "hits": ("hits", "Requests for an engine that was built already."),
    "misses": ("misses", "Requests that started a build or joined one."),
    "builds": ("builds", "Builds really started."),
    "other_jobs": ("other_jobs", "Workers started only for a table, an analysis, a comparison or a saved model."),
    "build_seconds": ("build_seconds", "The time of the builds that were published."),
    "seconds_saved": ("build_seconds_saved", "For each hit, the time that its engine took to build."),
    "evictions": ("evictions", "Entries evicted."),
    "damaged": ("damaged", "Damaged files found."),
    "bytes_received": ("upload_bytes", "Bytes of uploads that arrived whole."),
    "bytes_sent": ("download_bytes", "Bytes of engines sent."),
}


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self._counters = {
            name: Counter(f"trtcache_{metric}", text, registry=registry) for name, (metric, text) in _COUNTERS.items()
        }
        self._failures = Counter("trtcache_build_failures", "Jobs that failed.", ["code"], registry=registry)
        self._requests = Counter("trtcache_requests", "HTTP requests.", ["status"], registry=registry)
        self._by_status: dict[int, Counter] = {}

    def count(self, name: str, amount: float) -> None:
        (self._counters.get(name) or self._failures.labels(name.removeprefix("failures:"))).inc(amount)

    def count_request(self, status: int) -> None:
        if status not in self._by_status:
            self._by_status[status] = self._requests.labels(status)
        self._by_status[status].inc()

    def render(self, stats: Stats, workers: Mapping[str, int]) -> bytes:
        counters = self._registry
        if "PROMETHEUS_MULTIPROC_DIR" in os.environ:
            MultiProcessCollector(counters := CollectorRegistry())  # type: ignore[no-untyped-call]
        return generate_latest(counters) + generate_latest(_Gauges(stats, workers))


class _Gauges(Collector):
    def __init__(self, stats: Stats, workers: Mapping[str, int]) -> None:
        self._stats = stats
        self._workers = workers

    def collect(self) -> Iterator[GaugeMetricFamily]:
        stats = self._stats
        yield GaugeMetricFamily("trtcache_queue_length", "Jobs that wait.", stats.queued)
        yield GaugeMetricFamily("trtcache_builds_running", "Jobs that run.", stats.building)
        yield GaugeMetricFamily("trtcache_cache_limit_bytes", "MAX_SIZE.", stats.max_size)
        yield GaugeMetricFamily("trtcache_pinned", "Pinned keys.", stats.pinned)
        sizes = GaugeMetricFamily("trtcache_cache_bytes", "Bytes stored.", labels=["kind"])
        items = GaugeMetricFamily("trtcache_cache_items", "Items stored.", labels=["kind"])
        for kind, use in stats.stored.items():
            sizes.add_metric([kind], use.bytes)
            items.add_metric([kind], use.count)
        yield from (sizes, items)
        if self._workers:
            workers = GaugeMetricFamily("trtcache_farm_workers", "Workers that are there.", labels=["task_queue"])
            for queue, count in self._workers.items():
                workers.add_metric([queue], count)
            yield workers

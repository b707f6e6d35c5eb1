"""The farm's workers as the builders. The bucket stores their capabilities, and Temporal knows which are running."""

import random
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pydantic import TypeAdapter, ValidationError
from temporalio.client import Client

from trtcache.errors import PluginError, UnavailableError, listed
from trtcache.keys.specs import PluginDigests
from trtcache.options import Options
from trtcache.store.job import Job
from trtcache.store.store import Store
from trtcache.target import AvailableTarget, Target, choose
from trtcache_service.build.plugins.catalogue import PluginItem
from trtcache_service.jobs.farm.capabilities import CALIBRATION_QUEUE, Requirements, WorkerCapabilities
from trtcache_service.jobs.farm.documents import Documents
from trtcache_service.jobs.farm.snapshot import WorkerSnapshot
from trtcache_service.jobs.farm.tables import table_spec
from trtcache_service.jobs.farm.temporal_client import TemporalClient
from trtcache_service.jobs.farm.workflows import LEAVING, PRESENCE, QUEUES

REFRESH_SECONDS = 5  # By default, Temporal allows only 10 listings of workflows a second.
_SOONEST_SECONDS = 0.25  # Workers are counted again before a job is refused, but not more often than this.

_OFFERS = TypeAdapter(list[WorkerCapabilities])


class WorkerRegistry:
    def __init__(self, temporal: TemporalClient, documents: Documents, store: Store) -> None:
        self._version = object()
        self._temporal = temporal
        self._documents = documents
        self._store = store
        self._copy = store.cache_dir / "farm.json"  # It lets a node serve hits when it starts during an outage.
        self._refreshing = threading.Lock()
        self._snapshot = WorkerSnapshot({})
        with suppress(OSError, ValidationError):
            self._snapshot = WorkerSnapshot(
                {offer.queue: offer for offer in _OFFERS.validate_json(self._copy.read_bytes())}
            )

    def targets(self) -> list[AvailableTarget]:
        try:
            self.refresh()
        except UnavailableError:
            if not self._snapshot.offers:
                raise
        if not self._snapshot.offers:
            raise UnavailableError("No worker has announced a target to this farm. Start `trtcache worker`.")
        return self._snapshot.current_targets

    def targets_for(self, options: Options) -> list[AvailableTarget]:
        if targets := self._snapshot.targets_matching(options.target):
            return targets
        current = self.targets()  # A worker may have started just now.
        return self._snapshot.targets_matching(options.target) or current

    def plugins(self) -> list[PluginItem]:
        self.targets()
        snapshot = self._snapshot
        current = [it.own() for it in snapshot.current_targets]
        offers = [offer for offer in snapshot.ranked if any(it.own() in current for it in offer.targets)]
        items = {(item.name, item.sha256): item for offer in reversed(offers) for item in offer.plugins}
        return sorted(items.values(), key=lambda item: item.name)

    def plugins_for(self, options: Options) -> PluginDigests:
        if not options.plugins:
            return PluginDigests()
        target, names = choose(self.targets_for(options), options.target).target, set(options.plugins)
        for is_last_look in (False, True):
            offers = [offer for offer in self._snapshot.ranked if target in offer.targets_given(options.target)]
            if offer := next((it for it in offers if names <= it.digests.keys()), None):
                return offer.digests_of(names)
            if not is_last_look:
                self.targets()
        items = [item for offer in offers for item in offer.plugins]
        faults = [problem for item in items if item.name in names for problem in item.problems]
        raise PluginError(
            f"No worker for this target has {listed(repr(name[:255]) for name in sorted(names))}. They have "
            f"{listed(sorted({item.name for item in items})) or 'no plugins'}. Give the names that the service lists, "
            f"or have the files installed in the workers' plugin directory. {listed(faults, ' ')}".rstrip()
        )

    def watched_paths(self, plugins: Iterable[str]) -> list[Path]:
        return []

    def version(self) -> object:
        return self._version

    def check_for(self, job: Job) -> None:
        jobs, table = [job], table_spec(job.spec)
        if table and self._store.tables.get(table.key) is None:
            jobs.append(job.model_copy(update={"spec": table}))
        for each in jobs:
            if self.route(needs := self.needs(each)) is None:
                raise UnavailableError(needs.no_worker())

    def needs(self, job: Job, built_for: Target | None = None) -> Requirements:
        """What a worker needs to run a job. For a table, `built_for` is the target of the build that waits for it."""
        target, options = job.required_target, job.request.options
        if target is None and job.spec.plugins:  # Plugins are loaded with a TensorRT, even for a table.
            target = built_for or choose(self.targets_for(options), options.target).target
        return Requirements(target=target, wanted=options.target, plugins=job.spec.plugins)

    def route(
        self, needs: Requirements, preferred: str | None = None, has_begun: Callable[[], bool] = lambda: False
    ) -> str | None:
        """Choose a task queue whose workers can run such a job. Workers that are shutting down are the last choice."""
        queues_with_workers = {} if preferred else self._recount_workers(2 * REFRESH_SECONDS).queues_with_workers(needs)
        if not any(queues_with_workers.values()):
            queues_with_workers = self._recount_workers().queues_with_workers(needs)
        if preferred in queues_with_workers and (
            queues_with_workers[preferred] or not any(queues_with_workers.values()) or has_begun()
        ):
            return preferred
        if not any(queues_with_workers.values()):
            return next(iter(queues_with_workers), None)
        return random.choices(list(queues_with_workers), list(queues_with_workers.values()))[0]

    def workers(self) -> dict[str, int]:
        snapshot = self._snapshot
        return {queue: snapshot.workers[queue] for queue in (CALIBRATION_QUEUE, *snapshot.offers)}

    def refresh(self) -> None:
        """Count the workers, and read all announced capabilities. Those that an operator has removed are dropped."""
        known = self._snapshot.offers
        remembered = {queue: known.get(queue) or self._documents.offer(queue) for queue in self._documents.queues()}
        with self._refreshing:
            snapshot = self._snapshot
            queues_with_workers = {
                queue: offer for queue, offer in snapshot.offers.items() if queue in snapshot.workers
            }
            self._take(
                replace(snapshot, offers={queue: it for queue, it in remembered.items() if it} | queues_with_workers)
            )
        self._recount_workers()

    def _recount_workers(self, max_age: float = 0) -> WorkerSnapshot:
        """Count the workers unless the last count is recent.

        Capabilities are read from the bucket only when a queue gains its first worker.
        """
        since = time.monotonic() - max_age
        if self._snapshot.time < since:
            with self._refreshing:
                if (old := self._snapshot).time < since:
                    time.sleep(max(0, old.time + _SOONEST_SECONDS - time.monotonic()))
                    now, (workers, leaving) = time.monotonic(), self._temporal.call(_count_workers)
                    arrived = (workers.keys() - old.workers.keys()) | (
                        (workers - leaving).keys() - old.accepting.keys()
                    )
                    arrived -= {CALIBRATION_QUEUE}
                    offers = {queue: offer for queue in arrived if (offer := self._documents.offer(queue))}
                    self._take(WorkerSnapshot(old.offers | offers, workers, leaving, now))
        return self._snapshot

    def _take(self, snapshot: WorkerSnapshot) -> None:
        if snapshot.offers != self._snapshot.offers:
            with suppress(OSError):
                self._store.write_file(self._copy, _OFFERS.dump_json(list(snapshot.offers.values())))
        old, self._snapshot = self._snapshot, snapshot
        if (snapshot.ranked, snapshot.current_targets) != (old.ranked, old.current_targets):
            self._version = object()


async def _count_workers(client: Client) -> tuple[Counter[str], Counter[str]]:
    """Count all workers, and the workers that are shutting down, by task queue."""
    workers: Counter[str] = Counter()
    leaving: Counter[str] = Counter()
    async for presence in client.list_workflows(f"WorkflowType = '{PRESENCE}' AND ExecutionStatus = 'Running'"):
        for queue in await presence.memo_value(QUEUES):
            (leaving if queue.startswith(LEAVING) else workers)[queue.removeprefix(LEAVING)] += 1
    return workers, leaving

"""The farm's workers as the builders. The bucket remembers what they offer, and Temporal knows who is there."""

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
from trtcache.keys.specs import BuildSpec, PluginDigests
from trtcache.options import Options
from trtcache.request import BuildRequest
from trtcache.store import durable
from trtcache.store.store import Store
from trtcache.target import AvailableTarget, Target, choose
from trtcache_service.build.plugins.catalogue import PluginItem
from trtcache_service.jobs.farm.capabilities import CALIBRATION_QUEUE, Needs, WorkerCapabilities
from trtcache_service.jobs.farm.documents import Documents
from trtcache_service.jobs.farm.snapshot import WorkerSnapshot
from trtcache_service.jobs.farm.tables import table_spec
from trtcache_service.jobs.farm.temporal_client import TemporalClient
from trtcache_service.jobs.farm.workflows import LEAVING, PRESENCE, QUEUES

REFRESH_SECONDS = 5  # by default a Temporal frontend lists workflows for a namespace 10 times a second
_SOONEST_SECONDS = 0.25  # before a refusal the workers are counted again, but no more often than this

_OFFERS = TypeAdapter(list[WorkerCapabilities])


class WorkerRegistry:
    def __init__(self, link: TemporalClient, documents: Documents, store: Store) -> None:
        self.last_report: str | None = None  # no probe of this machine tells what a farm has
        self.probe_arguments: list[str] = []
        self._link = link
        self._documents = documents
        self._store = store
        self._copy = store.layout.cache_dir / "farm.json"  # so that a node that starts alone still serves its hits
        self._refreshing = threading.Lock()
        self._census = WorkerSnapshot({})
        with suppress(OSError, ValidationError):
            self._census = WorkerSnapshot(
                {offer.queue: offer for offer in _OFFERS.validate_json(self._copy.read_bytes())}
            )

    def targets(self) -> list[AvailableTarget]:
        try:
            self.refresh()
        except UnavailableError:
            if not self._census.offers:
                raise
        if not self._census.offers:
            raise UnavailableError("No worker has announced a target to this farm. Start `trtcache worker`.")
        return self._census.current_targets

    def targets_for(self, options: Options) -> list[AvailableTarget]:
        if targets := self._census.fitting(options.target):
            return targets
        current = self.targets()  # a worker may have come just now
        return self._census.fitting(options.target) or current

    def items(self, target: Target) -> list[PluginItem]:
        """The plugins of the whole farm, whichever of its targets is named."""
        census = self._census
        current = [it.own() for it in census.current_targets]
        offers = [offer for offer in census.ranked if any(it.own() in current for it in offer.targets)]
        items = {(item.name, item.sha256): item for offer in reversed(offers) for item in offer.plugins}
        return sorted(items.values(), key=lambda item: item.name)

    def plugins_for(self, options: Options) -> PluginDigests:
        if not options.plugins:
            return PluginDigests()
        target, names = choose(self.targets_for(options), options.target).target, set(options.plugins)
        for is_last_look in (False, True):
            offers = [offer for offer in self._census.ranked if target in offer.targets_given(options.target)]
            if offer := next((it for it in offers if names <= it.digests.keys()), None):
                return offer.digests_of(names)
            if not is_last_look:
                self.targets()
        items = [item for offer in offers for item in offer.plugins]
        faults = [problem for item in items if item.name in names for problem in item.problems]
        raise PluginError(
            f"No worker for this target has {listed(repr(name[:255]) for name in sorted(names))}. They have "
            f"{listed(sorted({item.name for item in items})) or 'no plugins'}. Give names as GET /plugins lists them, "
            f"or have the files installed in the workers' plugin directory. {listed(faults, ' ')}".rstrip()
        )

    def watched_paths(self, plugins: Iterable[str]) -> list[Path]:
        return [self._copy]

    def check_for(self, request: BuildRequest, spec: BuildSpec) -> None:
        table = table_spec(spec)
        for each in (spec, table) if table and self._store.tables.get(table.key) is None else (spec,):
            if self.route(needs := self.needs(request, each)) is None:
                raise UnavailableError(needs.no_worker())

    def needs(self, request: BuildRequest, spec: BuildSpec, built_for: Target | None = None) -> Needs:
        """`built_for` is the target of the engine that waits for this table."""
        target: Target | None = spec.target
        if named := spec.key_parts.get("target") or spec.key_parts.get("calibrator"):
            target = Target.model_validate(named)
        elif spec.plugins:  # they are loaded beside a TensorRT, even for a table
            target = built_for or choose(self.targets_for(request.options), request.options.target).target
        return Needs(target=target, wanted=request.options.target, plugins=spec.plugins)

    def route(
        self, needs: Needs, preferred: str | None = None, has_begun: Callable[[], bool] = lambda: False
    ) -> str | None:
        """A task queue whose workers can run such a job, if there is one. Those who are leaving are the last choice."""
        staffed = {} if preferred else self._look(2 * REFRESH_SECONDS).staffed(needs)
        if not any(staffed.values()):
            staffed = self._look().staffed(needs)
        if preferred in staffed and (staffed[preferred] or not any(staffed.values()) or has_begun()):
            return preferred
        if not any(staffed.values()):
            return next(iter(staffed), None)
        return random.choices(list(staffed), list(staffed.values()))[0]

    def workers(self) -> dict[str, int]:
        census = self._census
        return {queue: census.workers[queue] for queue in (CALIBRATION_QUEUE, *census.offers)}

    def refresh(self) -> None:
        """Also reads the offers that have no worker, and drops those that an operator has removed."""
        known = self._census.offers
        remembered = {queue: known.get(queue) or self._documents.offer(queue) for queue in self._documents.queues()}
        with self._refreshing:
            census = self._census
            staffed = {queue: offer for queue, offer in census.offers.items() if queue in census.workers}
            self._take(replace(census, offers={queue: it for queue, it in remembered.items() if it} | staffed))
        self._look()

    def _look(self, max_age: float = 0) -> WorkerSnapshot:
        """Who is there. Only a queue that has just got its first worker takes a read from the bucket."""
        since = time.monotonic() - max_age
        if self._census.time < since:
            with self._refreshing:
                if (old := self._census).time < since:
                    time.sleep(max(0, old.time + _SOONEST_SECONDS - time.monotonic()))
                    now, (workers, leaving) = time.monotonic(), self._link.call(_count_workers)
                    arrived = (workers.keys() - old.workers.keys()) | ((workers - leaving).keys() - old.takers.keys())
                    arrived -= {CALIBRATION_QUEUE}
                    offers = {queue: offer for queue in arrived if (offer := self._documents.offer(queue))}
                    self._take(WorkerSnapshot(old.offers | offers, workers, leaving, now))
        return self._census

    def _take(self, census: WorkerSnapshot) -> None:
        if census.offers != self._census.offers:
            with suppress(OSError):
                durable.write_file(self._store.layout, self._copy, _OFFERS.dump_json(list(census.offers.values())))
        self._census = census


async def _count_workers(client: Client) -> tuple[Counter[str], Counter[str]]:
    """All of them, and those that are leaving."""
    workers: Counter[str] = Counter()
    leaving: Counter[str] = Counter()
    async for presence in client.list_workflows(f"WorkflowType = '{PRESENCE}' AND ExecutionStatus = 'Running'"):
        for queue in await presence.memo_value(QUEUES):
            (leaving if queue.startswith(LEAVING) else workers)[queue.removeprefix(LEAVING)] += 1
    return workers, leaving

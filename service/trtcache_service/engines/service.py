"""The engine cache as one object. Every method blocks; the routes call them in threads."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Self

from trtcache.errors import (
    AlreadyFinishedError,
    InUseError,
    NotReadyError,
    UnavailableError,
    UnsupportedOperatorError,
)
from trtcache.explain import Diff
from trtcache.record import Failure, Page, Record
from trtcache.request import BuildRequest
from trtcache.store.blobs import Upload
from trtcache.store.cleaning import tidy
from trtcache.store.entries import keeps_engine
from trtcache.store.jobs import Job
from trtcache.store.layout import MANIFEST, table_name
from trtcache.store.listing import Filter
from trtcache.store.opening import open_store
from trtcache.support.file_state import Watch
from trtcache_service.build.host.targets import Host
from trtcache_service.build.outcome import PartitionResult, Result
from trtcache_service.build.plugins.catalogue import Catalogue
from trtcache_service.engines.admission import Admission
from trtcache_service.engines.aliases import AliasService
from trtcache_service.engines.analyses import Analyses
from trtcache_service.engines.calibrations import Calibrations
from trtcache_service.engines.catalogue import list_engines
from trtcache_service.engines.comparison import diff_engines
from trtcache_service.engines.exports.archive import Exports
from trtcache_service.engines.feed import ProgressFeed
from trtcache_service.engines.files import Files, unknown_key
from trtcache_service.engines.housekeeping import Housekeeper
from trtcache_service.engines.parts import cancel_parts, submit_parts
from trtcache_service.engines.records import key_record
from trtcache_service.jobs.interface import Builders, PluginList, Runner
from trtcache_service.jobs.local.builders import LocalBuilders
from trtcache_service.jobs.local.runner import LocalRunner
from trtcache_service.settings import Settings


class EngineService:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        settings.check_farm()
        self.store = open_store(settings.cache_dir, settings.index_dir, settings.max_size, settings.bucket)
        self._machine = Host(settings.backend, settings.gpus)
        self._catalogue = Catalogue(settings.plugin_dir)
        self.host, self.plugins, self.runner = self._choose_builders()
        self.admission = Admission(self.store, self.host, self.runner)
        self.calibrations = Calibrations(self.store, self.host, self.runner)
        self.analyses = Analyses(self.store, self.host, self.runner)
        self.aliases = AliasService(self.store, self.record)
        self.files = Files(self.store, self.runner)
        self.exports = Exports(self.store, self.files)
        self._housekeeper = Housekeeper()

    def _choose_builders(self) -> tuple[Builders, PluginList, Runner]:
        if self.settings.temporal is None:
            runner = LocalRunner(self.store, self._machine, self.settings, self._complete)
            builders = LocalBuilders(self._machine, self._catalogue, has_bucket=self.settings.bucket is not None)
            return builders, self._catalogue, runner

        from trtcache_service.jobs.farm.farm import Farm
        from trtcache_service.jobs.farm.runner import FarmRunner

        farm = Farm(self.store, self.settings)
        return farm.roster, farm.roster, FarmRunner(farm)

    def __enter__(self) -> Self:
        self._open_store()
        self._housekeeper.start({self.store.usage.flush: 0, self.store.layout.scratch.renew: 60})
        return self

    def _open_store(self) -> None:
        self.store.open()

    def __exit__(self, *_: object) -> None:
        self.runner.close()
        self._housekeeper.stop()
        self.store.close()

    def start_serving(self) -> None:
        """Get ready for builds, and from now on clean up and take over what other processes leave."""
        chores = self.runner.start()
        self._keep_house()
        self._housekeeper.start(chores | {self._adopt_jobs: 5})

    def _keep_house(self) -> None:
        self.store.space.announce_limit()
        self._housekeeper.start({partial(tidy, self.store): 30})
        for chore, seconds in self.store.chores().items():  # apart, so that none holds up hearing of deletes
            self._housekeeper.start({chore: seconds})

    def _adopt_jobs(self) -> None:
        for job in self.store.jobs.all():
            if job.is_active:
                self.runner.adopt(job.spec.key)

    def _complete(self, job: Job, result: Result, folder: Path) -> Result:
        options = job.request.options
        if isinstance(result, PartitionResult):  # its parts are accepted before it is published, so a crash loses none
            started = submit_parts(self.store, self._submit_part, result, folder, options)
            return replace(result, parts=[part for part, _ in started])
        if isinstance(result, Failure) and result.code == UnsupportedOperatorError.code and job.spec.target:
            return Failure.of(self._catalogue.with_hint(result.to_error(), options.plugins, job.spec.target))
        return result

    def _submit_part(self, request: BuildRequest, uploads: Mapping[str, Upload]) -> Record:
        return self.admission.submit_part(request, uploads)

    def check_ready(self) -> None:
        if self.runner.is_draining:
            raise UnavailableError("The service is shutting down. Use another, or retry once it is back.")
        self.store.layout.create()
        if self.settings.temporal is None:  # a farm's node serves its hits whatever else is down
            self.host.targets()

    def record(self, key: str, may_lag: bool = False) -> Record:
        if (record := self._record(key, may_lag)) is None:
            with self.store.locks.changing(key):  # a job or an entry may be in the middle of being replaced
                record = self._record(key)
        if record is None:
            raise unknown_key(key)
        if record.parts and record.status != "ready":
            self.runner.refresh((part.key for part in record.parts if part.key), may_lag)
            record = self._record(key, may_lag) or record
        if record.is_active:
            self.runner.adopt(key)
        return record

    def _record(self, key: str, may_lag: bool = False) -> Record | None:
        return key_record(self.store, self.runner.engine_job(key, may_lag), key)

    def diff(self, first: str, second: str) -> Diff:
        return diff_engines(self.files, first, second)

    def watch(self, key: str, since_ns: int) -> Watch | None:
        """The files that a hit on the key, begun at that time, rests on."""
        layout = self.store.layout
        if (manifest := self.store.entries.manifest(key)) is None:
            return None
        paths = [layout.entry(key) / name for name in (MANIFEST, *manifest.files)]
        paths += [layout.job(key), layout.labels(key), layout.pin(key), layout.item("models", key)]
        paths += self.host.watched_paths(manifest.spec.plugins)
        if table := manifest.calibration:
            paths += [layout.calibration(table.key) / name for name in (MANIFEST, table_name(table.key))]
        return Watch.since(since_ns, paths)

    def follow(self, key: str) -> ProgressFeed:
        return ProgressFeed(self.store.jobs.events_path(key))

    def list(self, wanted: Filter, cursor: str | None, limit: int) -> Page:
        self.runner.refresh()
        return list_engines(self.store, wanted, cursor, limit)

    def pin(self, key: str) -> None:
        """An active job can be pinned too, so that its engine is safe from the moment that it is there."""
        with self._holding_references(key):
            record = self.record(key)
            if record.engine is None and record.status != "ready" and not record.is_active:
                state = f"it has lost a part ({record.status})" if record.parts else f"its job is {record.status}"
                raise NotReadyError(f"No engine is coming for {key}: {state}. Repeat its request, and pin it then.")
            with self.store.locks.changing(key):
                self.store.pins.add(key)

    def unpin(self, key: str) -> None:
        self.store.look_again(key)
        with self.store.locks.changing(key):
            if not self.store.pins.has(key) and self._record(key) is None:
                raise unknown_key(key)
            self.store.pins.remove(key)

    def cancel(self, key: str) -> Record:
        """Stop the key's job, or the jobs of its parts. Cancelling a cancelled job again is no error."""
        with self._holding_references(key):
            if (record := self.record(key)).is_active and (reason := self.store.protection().pin_reason(key)):
                raise InUseError(f"The engine {key} {reason}.")
            with self.store.locks.changing(key):
                job, entry = self.runner.engine_job(key), self.store.entries.manifest(key)
                # A farm's job outlasts its published engine by a moment.
                is_built = job and entry and keeps_engine(entry) and not job.request.options.debug.save_model
                if job and job.is_active and not is_built:
                    self.runner.cancel(job)
            if entry and entry.parts:
                cancel_parts(self.store, self.runner, entry)
        if (record := self.record(key)).parts and record.is_active:
            raise InUseError(f"Other requests also wait for the parts of {key}. Cancel each part by its own key.")
        if record.status != "cancelled":
            state = "it is built" if is_built else f"its status is {record.status}"
            raise AlreadyFinishedError(f"There is nothing to cancel for {key}: {state}. Nothing was changed.")
        return record

    def delete(self, key: str) -> None:
        """Cancel an active job; otherwise remove what the key has, and stop the builds of its parts."""
        with self._holding_references(key):
            with self.store.locks.changing(key):
                if reason := self.store.protection().reason(key):
                    raise InUseError(f"The engine {key} {reason}.")
                if (job := self.runner.engine_job(key)) and job.is_active:
                    self.runner.cancel(job)
                    return
                if job:
                    self.runner.forget(job)
                elif self.runner.job(key):  # it is the key of a table
                    raise unknown_key(key)
                entry = self.store.entries.manifest(key)
                if not self.store.remove(key) and job is None:
                    raise unknown_key(key)
            if entry and entry.parts:
                cancel_parts(self.store, self.runner, entry)

    @contextmanager
    def _holding_references(self, key: str) -> Iterator[None]:
        # These can be slow, so they come before the lock: hashing the engine, and learning who shares its parts.
        if (entry := self.store.whole_entry(key)) and entry.parts:
            self.store.catch_up()
        with self.store.holding_references():
            self.store.look_again(key)
            yield

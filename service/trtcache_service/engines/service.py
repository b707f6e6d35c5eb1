"""The whole service as one object. Every method blocks, so the routes call them in threads."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self

from trtcache.errors import (
    AlreadyFinishedError,
    InUseError,
    InvalidOptionsError,
    NotReadyError,
    UnavailableError,
    UnsupportedOperatorError,
)
from trtcache.explain import Diff
from trtcache.record import Failure, Page, Record, Stats
from trtcache.request import BuildRequest
from trtcache.store.index.listing import Filter
from trtcache.store.job import Job, PartitionResult, Result
from trtcache.store.names import unknown_key
from trtcache.store.operations.uploads import Upload
from trtcache.store.store import Store
from trtcache.support.temporary import remove_abandoned_folders
from trtcache.target import AvailableTarget
from trtcache.upkeep import Damage, Pruning, Verification
from trtcache_service.engines.admission import Admission
from trtcache_service.engines.aliases.service import AliasService
from trtcache_service.engines.analyses import Analyses
from trtcache_service.engines.answers import Answers
from trtcache_service.engines.calibrations import Calibrations
from trtcache_service.engines.diff import diff_engines
from trtcache_service.engines.exports.archive import Exports
from trtcache_service.engines.files import Files
from trtcache_service.engines.lifecycle.output_comparisons import OutputComparisons
from trtcache_service.engines.lifecycle.promotions import Promotions
from trtcache_service.engines.lifecycle.rebuilds import Rebuilds
from trtcache_service.engines.listing import list_engines
from trtcache_service.engines.model_reader import ModelReader
from trtcache_service.engines.oci.writer import ArchiveWriter
from trtcache_service.engines.parts import submit_parts
from trtcache_service.engines.periodic import PeriodicRunner
from trtcache_service.engines.records import key_record, with_models
from trtcache_service.engines.signing.signatures import Signatures
from trtcache_service.engines.signing.signer import Signer
from trtcache_service.jobs.interface import Builders, Runner, engine_job
from trtcache_service.jobs.local.builders import LocalBuilders
from trtcache_service.jobs.local.runner import LocalRunner
from trtcache_service.settings import Settings

if TYPE_CHECKING:  # A command that only finds an engine need not load these.
    from trtcache_service.engines.imports.archives import ArchiveImporter
    from trtcache_service.engines.imports.plans import PlanImporter

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


class EngineService:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        settings.check_farm()
        self.store = store = Store(
            settings.cache_dir, settings.index_dir, settings.max_size, settings.bucket, settings.keep_revisions
        )
        self.signer = signer = Signer(store, settings)
        store.publisher.attest = signer.attest_entry
        self._machine = LocalBuilders(settings)
        self.builders, self.runner = self._choose_builders()
        self.reader = ModelReader(store)
        self.admission = Admission(store, self.reader, self.builders, self.runner)
        self.calibrations = Calibrations(store, self.reader, self.builders, self.runner)
        self.analyses = Analyses(store, self.reader, self.builders, self.runner)
        self.answers = Answers(store, self.builders)
        self.files = Files(store, self.runner)
        self.aliases = AliasService(store, self.files, self.record, signer)
        self.signatures = Signatures(store, self.files, self.aliases, signer)
        self.archives = ArchiveWriter(store, self.files, self.aliases, signer)
        self.comparisons = OutputComparisons(store, self.files, self.reader, self.builders, self.runner)
        self.promotions = Promotions(self.aliases, self.files, self.comparisons)
        self.rebuilds = Rebuilds(store, self.files, self.builders, self.admission, self.aliases, self.record)
        self.exports = Exports(store, self.files)
        self._periodic = PeriodicRunner()

    @cached_property
    def plan_importer(self) -> "PlanImporter":
        from trtcache_service.engines.imports.plans import PlanImporter

        return PlanImporter(self.store, has_keys=self.signer.trusted is not None)

    @cached_property
    def archive_importer(self) -> "ArchiveImporter":
        from trtcache_service.engines.imports.archives import ArchiveImporter

        return ArchiveImporter(self.store, self.runner, self.aliases, self.signer, self.settings.max_upload)

    def __enter__(self) -> Self:
        self._open_store()
        self._periodic.start(self.store.periodic_tasks())
        return self

    def __exit__(self, *_: object) -> None:
        self.runner.close()
        self.reader.close()  # A partitioned model that finishes during the drain still needs its parts read.
        self._periodic.stop()
        self.store.close()

    def start_serving(self) -> None:
        """Act as a server from now on: run any waiting job, and clean up regularly."""
        self.reader.uses_child = True
        self._periodic.start(self.runner.start() | self.store.references.follow_aliases())
        self._start_upkeep()

    def check_ready(self) -> None:
        if self.runner.is_draining:
            raise UnavailableError("The service is shutting down. Use another, or retry once it is back.")
        self.store.check_writable()
        if self.settings.temporal is None:  # A farm's node serves its hits even if every worker is down.
            self.builders.targets()

    def targets(self) -> list[AvailableTarget]:
        return self.builders.targets()

    def record(self, key: str, may_lag: bool = False) -> Record:
        """The record of a key's job or entry. `may_lag` lets a caller that polls share a farm's recent answer."""
        if (record := self.store.read_or_wait_for_change(key, lambda: self._record(key, may_lag))) is None:
            raise unknown_key(key)
        if record.parts and record.status != "ready":
            self.runner.refresh((part.key for part in record.parts if part.key), may_lag)
            record = self._record(key, may_lag) or record
        if record.is_active:
            self.runner.adopt(key)
        return with_models(self.store, record)

    def page(self, wanted: Filter, cursor: str | None, limit: int, *, count: bool = True) -> Page:
        self.runner.refresh()
        return list_engines(self.store, wanted, cursor, limit, count=count)

    def diff(self, key: str, other: str) -> Diff:
        return diff_engines(self.files, key, other)

    def pin(self, key: str) -> None:
        """An active job can be pinned too, so that its engine is protected from the moment that it exists."""

        def require_engine() -> None:
            record = self.record(key)
            if record.engine is None and record.status != "ready" and not record.is_active:
                state = f"it has lost a part ({record.status})" if record.parts else f"its job is {record.status}"
                raise NotReadyError(f"No engine is coming for {key}: {state}. Repeat its request, and pin it then.")

        self.store.references.pin(key, require_engine)
        with suppress(OSError, UnavailableError):  # The pin stands.
            self.store.sources.prepare_to_keep(key)

    def unpin(self, key: str) -> None:
        self.store.references.unpin(key, self.runner)

    def cancel(self, key: str) -> Record:
        """Stop a key's job, or the jobs of its parts. Cancelling a cancelled job again is no error."""
        is_built = self.store.references.cancel(key, self.runner)
        if (record := self.record(key)).parts and record.is_active:
            raise InUseError(f"Other requests also wait for the parts of {key}. Cancel each part by its own key.")
        if record.status != "cancelled":
            state = "it is built" if is_built else f"its status is {record.status}"
            raise AlreadyFinishedError(f"There is nothing to cancel for {key}: {state}. Nothing was changed.")
        return record

    def delete(self, key: str) -> None:
        self.store.references.delete(key, self.runner)

    def stats(self) -> Stats:
        self.runner.refresh()
        return self.store.stats()

    def verify(self, *, dry_run: bool = False) -> Verification:
        findings = list(self.store.verify(dry_run=dry_run))
        faults, unsigned = self.signatures.audit({it.key for it in findings if it.fault})
        damaged = [Damage(**asdict(it)) for it in findings if it.fault] + faults
        return Verification(checked=len(findings), damaged=damaged, unsigned=unsigned)

    def prune(self, *, max_size: str | None = None, unused_for: str | None = None, dry_run: bool = False) -> Pruning:
        """`max_size` applies to this call only. The cache's own limit does not change."""
        limit = None if max_size is None else Settings.from_flags(max_size=max_size).max_size
        seconds = None if unused_for is None else _parse_duration(unused_for)
        removed = self.store.prune(unused_for=seconds, max_size=limit, dry_run=dry_run)
        return Pruning(dry_run=dry_run, bytes=sum(it.size for it in removed), removed=removed)

    def _choose_builders(self) -> tuple[Builders, Runner]:
        if self.settings.temporal is None:
            return self._machine, LocalRunner(self.store, self._machine, self.settings, self._complete)
        from trtcache_service.jobs.farm.farm import Farm
        from trtcache_service.jobs.farm.runner import FarmRunner

        farm = Farm(self.store, self.settings)
        return farm.registry, FarmRunner(farm)

    def _open_store(self) -> None:
        self.store.open()

    def _start_upkeep(self) -> None:
        self._periodic.start(self.store.start_serving() | {remove_abandoned_folders: 600})

    def _record(self, key: str, may_lag: bool) -> Record | None:
        return key_record(self.store, engine_job(self.runner, key, may_lag), key)

    def _complete(self, job: Job, result: Result, folder: Path) -> Result:
        """Finish a worker's result before it is published."""
        options = job.request.options
        if isinstance(result, PartitionResult):  # The parts are accepted first, so that a crash loses none of them.
            started = submit_parts(self.store, self._submit_part, result, lambda: folder, options)
            return replace(result, parts=[part for part, _ in started])
        if isinstance(result, Failure) and result.code == UnsupportedOperatorError.code and job.spec.target:
            return Failure.of(self._machine.catalogue.with_hint(result.to_error(), options.plugins, job.spec.target))
        return result

    def _submit_part(self, request: BuildRequest, uploads: Mapping[str, Upload]) -> Record:
        return self.admission.submit_part(request, uploads)


def _parse_duration(text: str) -> float:
    if (match := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?) ?([smhdw])", text.strip().lower())) is None:
        raise InvalidOptionsError(f"--unused-for {text!r:.100} is not a time. Write it as 90m, 12h, 30d or 4w.")
    return float(match[1]) * _SECONDS[match[2]]

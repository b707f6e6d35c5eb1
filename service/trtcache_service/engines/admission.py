"""From a request to a hit or a job. Nothing is kept of a request that is refused here."""

from collections.abc import Mapping
from contextlib import suppress

from trtcache.errors import BlobMissingError, TrtcacheError, UnavailableError
from trtcache.explain import Miss
from trtcache.graph.summary import Selection
from trtcache.keys.resolve import resolve_build
from trtcache.keys.specs import BuildSpec
from trtcache.options import Options
from trtcache.record import Record
from trtcache.request import BuildRequest
from trtcache.store.blobs import Upload
from trtcache.store.entries import keeps_engine, lacks_info
from trtcache.store.manifest import EngineManifest
from trtcache.store.store import Store
from trtcache.target import choose
from trtcache_service.engines.calibrations import Calibrations
from trtcache_service.engines.intake import Intake
from trtcache_service.engines.misses import why_missed
from trtcache_service.engines.parts import submit_parts
from trtcache_service.engines.records import absent_record, entry_record, job_record
from trtcache_service.engines.ticket import Ticket
from trtcache_service.jobs.interface import Builders, Runner
from trtcache_service.jobs.publish import lacks_model, reuse_entry
from trtcache_service.jobs.queueing import new_job

_OTHER_NAMES = (
    "This engine comes from an equal model with other inner names. Its info, its calibration table and the nodes in "
    "its record use that upload's names."
)


class Admission:
    def __init__(self, store: Store, builders: Builders, runner: Runner) -> None:
        self._store = store
        self._builders = builders
        self._runner = runner
        self._calibrations = Calibrations(store, builders, runner)

    def submit(self, request: BuildRequest, uploads: Mapping[str, Upload], *, dry_run: bool = False) -> Ticket[Record]:
        ticket = self._submit(request, uploads, dry_run=dry_run)
        if not dry_run:
            self.count(ticket.record)
        return ticket

    def submit_part(self, request: BuildRequest, uploads: Mapping[str, Upload]) -> Record:
        """The whole model's request was accepted, so no queue is too long for its parts."""
        record = self._submit(request, uploads, is_part=True).record
        self._store.usage.note("engines", record.key)
        return record

    def count(self, record: Record) -> None:
        usage = self._store.usage
        usage.count("hits" if record.cached else "misses")
        if record.cached:
            usage.count("seconds_saved", record.build_seconds or 0)
            usage.note("engines", record.key)

    def _submit(
        self, request: BuildRequest, uploads: Mapping[str, Upload], *, dry_run: bool = False, is_part: bool = False
    ) -> Ticket[Record]:
        plugins = self._builders.plugins_for(request.options)
        intake = Intake(self._store, request, uploads)
        targets = self._builders.targets_for(request.options)
        spec = resolve_build(request, intake.summary, targets, intake.selection, plugins)
        entry, miss = self._store.whole_entry(spec.key), None
        if entry is None or not self._can_serve(entry, request.options):
            entry = None
            intake.read_in_full()
            spec = resolve_build(request, intake.summary, targets, intake.selection, plugins)
            choose(targets, request.options.target, spec.number_types or ()).require_number_types()
            if not (dry_run or is_part):
                self._builders.check_for(request, spec)
                self._runner.check_queue(spec.key)
            intake.check_for(spec)
            miss = why_missed(self._store, spec)

        notes = intake.unused(spec)
        if dry_run:
            record, built_from = self._dry_run(spec, entry, miss, request.options)
        else:
            notes += self._label_changes(spec.key, request.options.labels)
            entry = (entry and self._find(request, entry, intake)) or None
            record, built_from = (
                self._start(request, spec, intake, miss, is_part)
                if entry is None
                else self._served(entry, request.options)
            )
        if (spec.tensor_names, spec.node_names) != (built_from.tensor_names, built_from.node_names):
            notes.append(_OTHER_NAMES)
        table_job = (
            self._make_table_again(request, spec, record, is_part) if record.lacks_table and not dry_run else None
        )
        return Ticket(_as_asked(record, spec, intake.selection), notes, table_job)

    def _label_changes(self, key: str, labels: dict[str, str]) -> list[str]:
        if not labels:
            return []
        job = self._store.jobs.get(key)
        old = self._store.labels.get(key) | (job.request.options.labels if job and job.is_active else {})
        return [
            f"The label {name!r} was {old[name]!r}, and this request has changed it to {value!r} for everyone."
            for name, value in labels.items()
            if old.get(name, value) != value
        ]

    def _make_table_again(self, request: BuildRequest, spec: BuildSpec, hit: Record, is_part: bool) -> str | None:
        """The hit stands even if the table cannot be made now. A model with other inner names has another table."""
        if spec.calibration and hit.calibration and spec.calibration.key == hit.calibration.key:
            try:
                return self._calibrations.submit(request, {}).record.key
            except TrtcacheError as error:
                if is_part and isinstance(error, BlobMissingError):  # the whole model's entry has the part's files
                    raise
        return None

    def _can_serve(self, entry: EngineManifest, options: Options) -> bool:
        if entry.engine is None or keeps_engine(entry):
            return True
        return options.use_static_engine and self._store.spool.find(entry.spec.key, entry.engine.sha256) is not None

    def _dry_run(
        self, spec: BuildSpec, entry: EngineManifest | None, miss: Miss | None, options: Options
    ) -> tuple[Record, BuildSpec]:
        if entry:
            self._runner.refresh(entry.part_keys)
            record = self._hit(entry)
            parts = [self._store.whole_entry(key) for key in entry.part_keys]
            if record.is_active or all(part and self._can_serve(part, options) for part in parts):
                return record, entry.spec
            miss = _lost_part(spec.key)
        if (job := self._runner.job(spec.key)) and job.is_active:
            return job_record(self._store, job).model_copy(update={"status": "building"}), job.spec
        return absent_record(spec, miss), spec

    def _find(self, request: BuildRequest, entry: EngineManifest, intake: Intake) -> EngineManifest | None:
        store, options, key = self._store, request.options, entry.spec.key
        if lacks_model(store, entry, options):
            return None
        intake.keep_for_later()
        is_complete = keeps_engine(entry) and not lacks_info(entry, options) and not store.layout.job(key).exists()
        if is_complete and options.labels.items() <= store.labels.get(key).items():  # so no lock need be taken
            return entry
        with store.locks.changing(key):
            job = store.jobs.get(key)
            reused = reuse_entry(store, key, options)
            if reused and job and not job.is_active:  # the hit ends a failure, on a farm's other nodes too
                with suppress(UnavailableError):
                    self._runner.forget(job)
        if reused and not keeps_engine(entry):  # it has come back from the spool
            store.space.trim(sparing=key)
        return reused

    def _start(
        self, request: BuildRequest, spec: BuildSpec, intake: Intake, miss: Miss | None, is_part: bool
    ) -> tuple[Record, BuildSpec]:
        with intake.kept_for_job(spec.key, None if is_part else self._runner) as new_blobs:
            if (entry := reuse_entry(self._store, spec.key, request.options)) is None:
                job = self._runner.enqueue(new_job(request, spec, new_blobs, miss, asked_for=not is_part))
        return self._served(entry, request.options) if entry else (job_record(self._store, job), job.spec)

    def _served(self, entry: EngineManifest, options: Options) -> tuple[Record, BuildSpec]:
        """The parts of a partitioned model are asked for again, as any of them may have been evicted."""
        key = entry.spec.key
        parts = submit_parts(self._store, self.submit_part, entry, self._store.layout.entry(key), options)
        are_hits = all(record.cached for _, record in parts if record)
        if are_hits:
            return self._hit(entry), entry.spec
        return entry_record(self._store, entry).model_copy(update={"miss": _lost_part(key)}), entry.spec

    def _hit(self, entry: EngineManifest) -> Record:
        record = entry_record(self._store, entry)
        calibration = entry.calibration and entry.calibration.model_copy(update={"cached": True})
        return record.model_copy(update={"cached": record.status == "ready", "calibration": calibration, "miss": None})


def _lost_part(key: str) -> Miss:
    return Miss(nearest=key, changed=[], summary="The engine of a part is not built, is gone, or was not kept.")


def _as_asked(record: Record, spec: BuildSpec, selection: Selection) -> Record:
    """Equal requests can send one data set in another role, or one table with other spare entries."""
    changes: dict[str, object] = {}
    if record.accuracy and record.accuracy.data and spec.lowering and spec.lowering.check:
        changes["accuracy"] = record.accuracy.model_copy(update={"data": spec.lowering.check.role})
    if record.calibration and selection.table:
        changes["calibration"] = record.calibration.model_copy(update={"table_entries": selection.table.entries})
    return record.model_copy(update=changes)

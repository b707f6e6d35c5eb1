"""Turning a request for an engine into a hit or a job. No file of a refused request is kept."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial

from trtcache.errors import BlobMissingError, InvalidOptionsError, TrtcacheError, UnavailableError
from trtcache.explain import Miss
from trtcache.graph.summary import Selection
from trtcache.keys.resolve import resolve_build
from trtcache.keys.specs import BuildSpec
from trtcache.options import Options
from trtcache.record import Record
from trtcache.request import BuildRequest, source_name
from trtcache.store.job import Job
from trtcache.store.manifests import EngineManifest
from trtcache.store.operations.uploads import Upload
from trtcache.store.store import Store
from trtcache.target import choose
from trtcache_service.engines.calibrations import Calibrations
from trtcache_service.engines.listing import why_missed
from trtcache_service.engines.model_reader import ModelReader
from trtcache_service.engines.parts import submit_parts
from trtcache_service.engines.records import absent_record, entry_record, job_record
from trtcache_service.engines.request_files import RequestFiles
from trtcache_service.engines.submit_result import SubmitResult
from trtcache_service.jobs.interface import Builders, Runner
from trtcache_service.jobs.queueing import new_job

_OTHER_NAMES = (
    "This engine comes from an equal model with other inner names. Its info, its calibration table and the nodes in "
    "its record use that upload's names."
)


MAX_LABELS = 2500


class Admission:
    def __init__(self, store: Store, reader: ModelReader, builders: Builders, runner: Runner) -> None:
        self._store = store
        self._reader = reader
        self._builders = builders
        self._runner = runner
        self._calibrations = Calibrations(store, reader, builders, runner)

    def submit(
        self,
        request: BuildRequest,
        uploads: Mapping[str, Upload],
        *,
        dry_run: bool = False,
        blocking: bool = True,
        names: Mapping[str, str] | None = None,
        keep_source: bool = False,
    ) -> SubmitResult[Record]:
        """Find the engine or start its job. Unless `blocking`, a model that is new raises StillReadingError.

        `names` has the names of the files, by request field. With `keep_source`, even a hit needs all the files.
        """
        check_label_count(request.options.labels, {})
        if keep_source:
            self._store.uploads.paths(request.digests(), uploads)
        request_files = RequestFiles(self._store, self._reader, request, uploads, blocking=blocking)
        request_files.names = {field: name for field, it in (names or {}).items() if (name := source_name(it))}
        submitted = self._submit(request, request_files, dry_run=dry_run)
        # This request repeats a hit that was already counted, now with the source files.
        if keep_source and submitted.record.cached:
            return submitted
        if not dry_run and submitted.record.cached:
            self._store.usage.count_hit(submitted.record.key, submitted.record.build_seconds or 0)
        elif not dry_run:
            self._store.usage.count("misses")
        return submitted

    def submit_part(self, request: BuildRequest, uploads: Mapping[str, Upload]) -> Record:
        """Submit a part of a partitioned model. The model's request was accepted, so the queue's limit is ignored."""
        record = self._submit(request, RequestFiles(self._store, self._reader, request, uploads), is_part=True).record
        self._store.usage.note("engines", record.key)
        return record

    def _submit(
        self, request: BuildRequest, request_files: RequestFiles, *, dry_run: bool = False, is_part: bool = False
    ) -> SubmitResult[Record]:
        options = request.options
        plugins, targets = self._builders.plugins_for(options), self._builders.targets_for(options)
        spec = resolve_build(request, request_files.summary, targets, request_files.selection, plugins)
        entry, miss = self._store.entries.get(spec.key), None
        if entry is None or not self._can_serve(entry, options):
            entry = None
            request_files.read_in_full()
            spec = resolve_build(request, request_files.summary, targets, request_files.selection, plugins)
            choose(targets, options.target, spec.number_types or ()).require_number_types()
            if not (dry_run or is_part):
                self._builders.check_for(new_job(request, spec))
                self._runner.check_queue(spec.key)
            request_files.check_for(spec)
            miss = why_missed(self._store, spec)
        notes = request_files.unused(spec)
        if dry_run:
            record, built_from = self._dry_run(spec, entry, miss, options)
        else:
            notes += self._check_labels(spec.key, options.labels, is_part)
            if entry := entry and self._complete_hit(request, spec, entry, request_files):
                record, built_from = self._served(entry, options)
            else:
                record, built_from = self._start(new_job(request, spec, miss, asked_for=not is_part), request_files)
        if (spec.tensor_names, spec.node_names) != (built_from.tensor_names, built_from.node_names):
            notes.append(_OTHER_NAMES)
        table_job = (
            self._make_table_again(request, spec, record, is_part) if record.lacks_table and not dry_run else None
        )
        return SubmitResult(_as_asked(record, spec, request_files.selection), notes, table_job)

    def _check_labels(self, key: str, labels: dict[str, str], is_part: bool) -> list[str]:
        """Refuse labels beyond the limit, and return a warning for each label whose value the request changes."""
        if not labels:
            return []
        job = self._store.jobs.get(key)
        old = self._store.entries.labels(key) | (job.request.options.labels if job and job.is_active else {})
        if not is_part:
            check_label_count(labels, old)
        return [
            f"The label {name!r} was {old[name]!r}, and this request has changed it to {value!r} for everyone."
            for name, value in labels.items()
            if old.get(name, value) != value
        ]

    def _make_table_again(self, request: BuildRequest, spec: BuildSpec, hit: Record, is_part: bool) -> str | None:
        """Start a job for a hit's lost table, and return its key. The hit is valid even if that is not possible."""
        if spec.calibration and hit.calibration and spec.calibration.key == hit.calibration.key:
            try:
                return self._calibrations.submit(request, {}).record.key
            except TrtcacheError as error:
                if is_part and isinstance(error, BlobMissingError):  # The caller can supply the part's files.
                    raise
        return None

    def _can_serve(self, entry: EngineManifest, options: Options) -> bool:
        if entry.engine is None or entry.keeps_engine:
            return True
        return options.use_static_engine and self._store.entries.is_spooled(entry.key, entry.engine.sha256)

    def _dry_run(
        self, spec: BuildSpec, entry: EngineManifest | None, miss: Miss | None, options: Options
    ) -> tuple[Record, BuildSpec]:
        if entry:
            self._runner.refresh(entry.part_keys)
            record = self._hit(entry)
            parts = [self._store.entries.get(key) for key in entry.part_keys]
            if record.is_active or all(part and self._can_serve(part, options) for part in parts):
                return record, entry.spec
            miss = _lost_part(spec.key)
        if (job := self._runner.job(spec.key)) and job.is_active:
            return job_record(self._store, job).model_copy(update={"status": "building"}), job.spec
        return absent_record(spec, miss), spec

    def _complete_hit(
        self, request: BuildRequest, spec: BuildSpec, entry: EngineManifest, request_files: RequestFiles
    ) -> EngineManifest | None:
        """Give an entry the labels and files that the request asks for. Returns None if that needs a worker."""
        store, options, key = self._store, request.options, entry.key
        if store.entries.lacks_model(entry, options):
            return None
        request_files.keep_after_hit()
        entry = request_files.record_as_source(entry, spec)
        if store.entries.is_complete_for(entry, options):
            return entry
        job, reused = store.jobs.get(key), store.entries.reuse(key, options)
        if reused and job and not job.is_active:  # The hit also ends a failure on the other nodes of a farm.
            with suppress(UnavailableError):
                self._runner.forget(job)
        if reused and not entry.keeps_engine:  # The engine has come back from the spool, and takes room.
            store.trim(sparing=key)
        return reused

    def _start(self, new: Job, request_files: RequestFiles) -> tuple[Record, BuildSpec]:
        """Enqueue a job, unless its entry has been published since the look-up."""
        options = new.request.options
        with request_files.accepting(new, self._runner if new.asked_for else None) as accepted:
            if (entry := self._store.entries.reuse(new.key, options)) is None:
                job = self._runner.enqueue(accepted)
        return self._served(entry, options) if entry else (job_record(self._store, job), job.spec)

    def _served(self, entry: EngineManifest, options: Options) -> tuple[Record, BuildSpec]:
        """The record of a hit. The parts of a partitioned model are submitted again, as any may have been evicted."""
        parts = submit_parts(
            self._store, self.submit_part, entry, partial(self._store.entries.folder, entry.key), options
        )
        if all(record.cached for _, record in parts if record):
            return self._hit(entry), entry.spec
        return entry_record(self._store, entry).model_copy(update={"miss": _lost_part(entry.key)}), entry.spec

    def _hit(self, entry: EngineManifest) -> Record:
        record = entry_record(self._store, entry)
        calibration = entry.calibration and entry.calibration.model_copy(update={"cached": True})
        return record.model_copy(update={"cached": record.status == "ready", "calibration": calibration, "miss": None})


def check_label_count(labels: dict[str, str], stored: dict[str, str]) -> None:
    """An engine that an older trtcache has given more labels keeps them, and their values can still be changed."""
    if (count := len(labels.keys() | stored.keys())) > max(MAX_LABELS, len(stored)):
        remedy = "Change the values of its labels instead of adding new names." if stored else "Send fewer."
        raise InvalidOptionsError(f"The engine would have {count:,} labels, and the limit is {MAX_LABELS:,}. {remedy}")


def _lost_part(key: str) -> Miss:
    return Miss(nearest=key, changed=[], summary="The engine of a part is not built, is gone, or was not kept.")


def _as_asked(record: Record, spec: BuildSpec, selection: Selection) -> Record:
    """Adapt a record to this request, which may send the same data in another role, or a table with other extra
    lines.
    """
    changes: dict[str, object] = {}
    if record.accuracy and record.accuracy.data and spec.lowering and spec.lowering.check:
        changes["accuracy"] = record.accuracy.model_copy(update={"data": spec.lowering.check.role})
    if record.calibration and selection.table:
        changes["calibration"] = record.calibration.model_copy(update={"table_entries": selection.table.entries})
    return record.model_copy(update=changes)

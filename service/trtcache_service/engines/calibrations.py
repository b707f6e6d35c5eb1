"""Making and fetching calibration tables without building an engine."""

from collections.abc import Mapping
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, Literal

from trtcache.errors import InvalidOptionsError, NotFoundError, NotReadyError
from trtcache.keys.resolve import resolve_calibration
from trtcache.keys.specs import BuildSpec
from trtcache.links import calibration_links
from trtcache.record import CalibrationRecord, Status
from trtcache.request import BuildRequest
from trtcache.store.job import Job
from trtcache.store.manifests import Table
from trtcache.store.operations.uploads import Upload
from trtcache.store.outage import BucketDownError
from trtcache.store.store import Store
from trtcache_service.engines.model_reader import ModelReader
from trtcache_service.engines.request_files import RequestFiles
from trtcache_service.engines.submit_result import SubmitResult
from trtcache_service.jobs.interface import Builders, Runner
from trtcache_service.jobs.queueing import new_job

TableForm = Literal["tensorrt", "json", "ort"]


class Calibrations:
    def __init__(self, store: Store, reader: ModelReader, builders: Builders, runner: Runner) -> None:
        self._store = store
        self._reader = reader
        self._builders = builders
        self._runner = runner

    def submit(
        self, request: BuildRequest, uploads: Mapping[str, Upload], *, dry_run: bool = False, blocking: bool = True
    ) -> SubmitResult[CalibrationRecord]:
        # Whatever precision is named, the table is for INT8.
        options = request.options.model_copy(update={"precision": "int8", "keep_float": [], "partition": False})
        request = request.model_copy(update={"options": options})
        request_files = RequestFiles(self._store, self._reader, request, uploads, blocking=blocking)
        targets, plugins = partial(self._builders.targets_for, options), self._builders.plugins_for(options)
        spec = resolve_calibration(request, request_files.summary, request_files.selection, targets, plugins)
        if table := self._store.tables.get(spec.key):
            if not dry_run:
                request_files.keep_after_hit()
                self._store.usage.note("calibration", spec.key)
            return SubmitResult(_table_record(table, cached=True), request_files.unused(spec))
        request_files.check_for(spec)
        if dry_run:
            job = self._job(spec.key)
            return SubmitResult(
                _spec_record(spec, "building" if job and job.is_active else "absent"), request_files.unused(spec)
            )
        self._builders.check_for(new := new_job(request, spec))
        with request_files.accepting(new, self._runner) as accepted:
            return SubmitResult(self._job_record(self._runner.enqueue(accepted)), request_files.unused(spec))

    def record(self, key: str, may_lag: bool = False) -> CalibrationRecord:
        # The job is read first, because it is removed only after the table has been stored.
        job = self._store.read_or_wait_for_change(key, lambda: self._job(key, may_lag))
        with suppress(BucketDownError) if job else nullcontext():  # A caller keeps waiting through an outage.
            if table := self._store.tables.get(key):
                return _table_record(table, cached=False)
        if job is None:
            raise _unknown(key)
        if job.is_active:
            self._runner.adopt(key)
        return self._job_record(job)

    def table(self, key: str) -> bytes:
        record = self.record(key)
        record.raise_if_failed()
        if (table := self._store.tables.get(key)) is None:
            raise NotReadyError(
                f"The table {key} is not ready: its status is {record.status}. Wait for it.",
                remedy="wait_for_table",
                key=key,
            )
        self._store.usage.note("calibration", key)
        return table.text

    def cancel(self, key: str) -> None:
        """Stop an active job, or forget one that has failed."""
        if (job := self._store.read_or_wait_for_change(key, lambda: self._job(key))) is None:
            raise NotFoundError(f"No calibration {key} is waiting, running or failed. Finished tables stay.")
        if job.is_active:
            self._runner.cancel(job)
        else:
            self._runner.forget(job)

    def _job(self, key: str, may_lag: bool = False) -> Job | None:
        job = self._runner.job(key, may_lag)
        return job if job and job.kind == "table" else None

    def _job_record(self, job: Job) -> CalibrationRecord:
        progress = self._store.jobs.latest_progress(job.key) if job.status == "building" else None
        position = self._store.jobs.queue_positions().get(job.key) if job.status == "queued" else None
        return _spec_record(
            job.spec, job.status, queue_position=position, progress=progress, created_at=job.created_at, error=job.error
        )


def convert_table(text: bytes, form: TableForm, header: str | None) -> bytes:
    """Convert a stored table to the form that a caller asks for."""
    if form == "tensorrt" and header is None:
        return text
    if form != "tensorrt" and header is not None:
        raise InvalidOptionsError(f"The {form} form of a table has no header. Leave the header out, or the format.")
    from trtcache_calibration.tables.formats import write_table  # This loads NumPy.
    from trtcache_calibration.tables.text import parse_table

    stored = text.decode()
    return write_table(parse_table(stored), form, stored.partition("\n")[0] if header is None else header)


def _spec_record(spec: BuildSpec, status: Status, **members: Any) -> CalibrationRecord:
    return CalibrationRecord(
        key=spec.key,
        status=status,
        graph_hash=spec.graph_hash,
        key_parts=spec.key_parts,
        method=spec.key_parts["method"],
        links=calibration_links(spec.key),
        **members,
    )


def _table_record(table: Table, *, cached: bool) -> CalibrationRecord:
    manifest = table.manifest
    return CalibrationRecord(
        key=manifest.key,
        status="ready",
        cached=cached,
        graph_hash=str(manifest.key_parts["graph_hash"]),
        key_parts=manifest.key_parts,
        method=manifest.method,
        samples=manifest.samples,
        tensors=table.tensors,
        created_at=manifest.created_at,
        links=calibration_links(manifest.key),
    )


def _unknown(key: str) -> NotFoundError:
    return NotFoundError(f"There is no calibration table {key}. Send its request to make it.", remedy="calibrate")

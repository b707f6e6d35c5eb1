"""Calibration tables on their own, with no engine."""

from collections.abc import Mapping
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

from trtcache.errors import NotFoundError, NotReadyError
from trtcache.keys.resolve import resolve_calibration
from trtcache.keys.specs import BuildSpec
from trtcache.record import CalibrationRecord, Status
from trtcache.request import BuildRequest
from trtcache.store.blobs import Upload
from trtcache.store.jobs import Job
from trtcache.store.outage import BucketDownError
from trtcache.store.store import Store
from trtcache.store.tables import Table
from trtcache_service.engines.intake import Intake
from trtcache_service.engines.ticket import Ticket
from trtcache_service.jobs.interface import Builders, Runner
from trtcache_service.jobs.queueing import new_job


class Calibrations:
    def __init__(self, store: Store, builders: Builders, runner: Runner) -> None:
        self._store = store
        self._builders = builders
        self._runner = runner

    def submit(
        self, request: BuildRequest, uploads: Mapping[str, Upload], *, dry_run: bool = False
    ) -> Ticket[CalibrationRecord]:
        # Whatever precision is named, the table is for INT8.
        options = request.options.model_copy(update={"precision": "int8", "keep_float": [], "partition": False})
        request = request.model_copy(update={"options": options})
        intake = Intake(self._store, request, uploads)
        targets, plugins = partial(self._builders.targets_for, options), self._builders.plugins_for(options)
        spec = resolve_calibration(request, intake.summary, intake.selection, targets, plugins)
        if table := self._store.tables.get(spec.key):
            if not dry_run:
                intake.keep_for_later()
                self._store.usage.note("calibration", spec.key)
            return Ticket(_table_record(table, cached=True), intake.unused(spec))
        intake.check_for(spec)
        if dry_run:
            job = self._job(spec.key)
            return Ticket(_spec_record(spec, "building" if job and job.is_active else "absent"), intake.unused(spec))
        self._builders.check_for(request, spec)
        with intake.kept_for_job(spec.key, self._runner) as new_blobs:
            return Ticket(
                self._job_record(self._runner.enqueue(new_job(request, spec, new_blobs))), intake.unused(spec)
            )

    def record(self, key: str, may_lag: bool = False) -> CalibrationRecord:
        # The job first: it goes only once the table is there. The lock, as a job may be being replaced.
        with self._store.locks.changing(key):
            job = self._job(key, may_lag)
        with suppress(BucketDownError) if job else nullcontext():  # those who wait sit an outage out with the job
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
            raise NotReadyError(f"The table {key} is not ready: its status is {record.status}. Add ?wait=600.")
        self._store.usage.note("calibration", key)
        return table.text

    def cancel(self, key: str) -> None:
        """Stop an active job, or forget one that has failed."""
        with self._store.locks.changing(key):
            if (job := self._job(key)) is None:
                raise NotFoundError(f"No calibration {key} is waiting, running or failed. Finished tables stay.")
            if job.is_active:
                self._runner.cancel(job)
            else:
                self._runner.forget(job)

    def _job(self, key: str, may_lag: bool = False) -> Job | None:
        job = self._runner.job(key, may_lag)
        return job if job and job.makes_table else None

    def _job_record(self, job: Job) -> CalibrationRecord:
        progress = self._store.jobs.latest_progress(job.spec.key) if job.status == "building" else None
        return _spec_record(job.spec, job.status, progress=progress, created_at=job.created_at, error=job.error)


def _spec_record(spec: BuildSpec, status: Status, **members: Any) -> CalibrationRecord:
    return CalibrationRecord(
        key=spec.key,
        status=status,
        graph_hash=spec.graph_hash,
        key_parts=spec.key_parts,
        method=spec.key_parts["method"],
        links=_links(spec.key),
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
        links=_links(manifest.key),
    )


def _links(key: str) -> dict[str, str]:
    return {"self": f"/calibrations/{key}/record", "table": f"/calibrations/{key}"}


def _unknown(key: str) -> NotFoundError:
    return NotFoundError(f"There is no calibration table {key}. POST /calibrations makes it.")

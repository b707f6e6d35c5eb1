"""Which nodes TensorRT supports. Its parser can crash, so this too is a job for a worker."""

from collections.abc import Mapping

from trtcache.errors import NotFoundError, UnavailableError
from trtcache.keys.resolve import resolve_analysis
from trtcache.keys.specs import BuildSpec
from trtcache.options import Options
from trtcache.parts import Analysis
from trtcache.record import Failure, JobRecord, Status
from trtcache.request import BuildRequest
from trtcache.store.blobs import Upload
from trtcache.store.store import Store
from trtcache_service.engines.intake import Intake
from trtcache_service.engines.ticket import Ticket
from trtcache_service.jobs.interface import Builders, Runner
from trtcache_service.jobs.queueing import new_job


class Analyses:
    def __init__(self, store: Store, builders: Builders, runner: Runner) -> None:
        self._store = store
        self._builders = builders
        self._runner = runner

    def submit(self, request: BuildRequest, uploads: Mapping[str, Upload]) -> Ticket[JobRecord]:
        asked = request.options
        options = Options(
            target=asked.target, plugins=asked.plugins, fold_constants=asked.fold_constants, partition=True
        )
        request = BuildRequest(model=request.model, external_data=request.external_data, options=options)
        intake = Intake(self._store, request, uploads)
        builders = self._builders
        spec = resolve_analysis(request, intake.summary, builders.targets_for(options), builders.plugins_for(options))
        if self._store.statistics.get(spec.key) is not None:
            intake.keep_for_later()
            return Ticket(_record(spec, "ready"), [])
        builders.check_for(request, spec)
        with intake.kept_for_job(spec.key, self._runner) as new_blobs:
            return Ticket(_record(spec, self._runner.enqueue(new_job(request, spec, new_blobs)).status), [])

    def record(self, key: str, may_lag: bool = False) -> JobRecord:
        with self._store.locks.changing(key):
            job = self._runner.job(key, may_lag)
        if job is None:  # it goes only once its result is there
            return JobRecord(key=key, status="ready", graph_hash="", key_parts={})
        self._runner.adopt(key)
        return _record(job.spec, job.status, job.error)

    def result(self, key: str) -> Analysis:
        if (record := self.record(key)).error:
            raise record.error.to_error()
        if record.is_active:
            raise UnavailableError("The analysis is still waiting for a worker. Repeat the request to wait for it.")
        if (stored := self._store.statistics.get(key)) is None:
            raise NotFoundError("The analysis was cancelled or evicted. Repeat the request.")
        return Analysis.model_validate_json(stored)


def _record(spec: BuildSpec, status: Status, error: Failure | None = None) -> JobRecord:
    members = {"key": spec.key, "graph_hash": spec.graph_hash, "key_parts": spec.key_parts}
    return JobRecord.model_validate(members | {"status": status, "error": error, "links": {"self": "/analyses"}})

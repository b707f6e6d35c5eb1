"""Analysing which nodes of a model TensorRT supports. Its parser can crash, so an analysis is a job for a worker."""

from collections.abc import Mapping

from trtcache.errors import NotFoundError, UnavailableError
from trtcache.keys.resolve import resolve_analysis
from trtcache.keys.specs import BuildSpec
from trtcache.links import ANALYSIS_LINKS
from trtcache.options import Options
from trtcache.parts import Analysis
from trtcache.record import Failure, JobRecord, Status
from trtcache.request import BuildRequest
from trtcache.store.operations.uploads import Upload
from trtcache.store.store import Store
from trtcache_service.engines.model_reader import ModelReader
from trtcache_service.engines.request_files import RequestFiles
from trtcache_service.engines.submit_result import SubmitResult
from trtcache_service.jobs.interface import Builders, Runner
from trtcache_service.jobs.queueing import new_job


class Analyses:
    def __init__(self, store: Store, reader: ModelReader, builders: Builders, runner: Runner) -> None:
        self._store = store
        self._reader = reader
        self._builders = builders
        self._runner = runner

    def submit(
        self, request: BuildRequest, uploads: Mapping[str, Upload], *, blocking: bool = True
    ) -> SubmitResult[JobRecord]:
        asked = request.options
        options = Options(
            target=asked.target, plugins=asked.plugins, fold_constants=asked.fold_constants, partition=True
        )
        request = BuildRequest(model=request.model, external_data=request.external_data, options=options)
        request_files = RequestFiles(self._store, self._reader, request, uploads, blocking=blocking)
        builders = self._builders
        spec = resolve_analysis(
            request, request_files.summary, builders.targets_for(options), builders.plugins_for(options)
        )
        if self._store.statistics.get(spec.key) is not None:
            request_files.keep_after_hit()
            return SubmitResult(_record(spec, "ready"), [])
        builders.check_for(job := new_job(request, spec))
        with request_files.accepting(job, self._runner) as accepted:
            return SubmitResult(_record(spec, self._runner.enqueue(accepted).status), [])

    def record(self, key: str, may_lag: bool = False) -> JobRecord:
        job = self._store.read_or_wait_for_change(key, lambda: self._runner.job(key, may_lag))
        if job is None:  # A job is removed only after its result has been stored.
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
    return JobRecord.model_validate(members | {"status": status, "error": error, "links": ANALYSIS_LINKS})

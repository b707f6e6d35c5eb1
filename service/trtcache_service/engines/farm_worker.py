"""`trtcache worker` as one object: the service of one machine, whose jobs come from a farm."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from trtcache.record import Record
from trtcache.request import BuildRequest
from trtcache.store.blobs import Upload
from trtcache.store.jobs import Job
from trtcache.store.outage import retry_while_down
from trtcache_service.build.outcome import Result
from trtcache_service.build.process.fork_server import start_fork_server
from trtcache_service.engines.admission import Admission
from trtcache_service.engines.service import EngineService
from trtcache_service.jobs.farm.capabilities import WorkerCapabilities, describe_worker
from trtcache_service.jobs.farm.farm import Farm
from trtcache_service.jobs.farm.runner import FarmRunner
from trtcache_service.jobs.farm.worker import FarmWorker
from trtcache_service.settings import Settings


class _Forwarder(FarmRunner):
    """Keeps no copy of what it submits: a worker's directory holds the jobs that run on it."""

    def enqueue(self, new: Job) -> Job:
        return self._farm.submit(new)[1]


class WorkerService(EngineService):
    def __init__(self, settings: Settings, capabilities: Sequence[str], *, builds: bool, calibrates: bool) -> None:
        own = {
            "temporal": None,
            "cache_dir": settings.cache_dir / "worker",  # apart from an API node's copies of the same jobs
            "max_builds": settings.max_builds * (builds + calibrates),  # Temporal keeps to the limit of each queue
        }
        super().__init__(settings.model_copy(update=own))
        self._capabilities = capabilities
        self._farm = Farm(self.store, settings)
        self._parts = Admission(self.store, self.host, _Forwarder(self._farm))
        self.station = FarmWorker(self._farm, self.runner, self.offer if builds else None, calibrates=calibrates)
        self.grace: float = 0  # the seconds that running builds get when this ends

    def __exit__(self, *_: object) -> None:
        self.station.stop(self.grace)
        super().__exit__()
        self._farm.close()

    def _open_store(self) -> None:
        retry_while_down(self.store.open, lambda: True)  # the machines of a farm may start in any order

    def offer(self) -> WorkerCapabilities:
        return describe_worker(self.host.targets(), self._catalogue, self._capabilities)

    def start_serving(self) -> None:
        self._drop_old_jobs()
        start_fork_server()
        self._keep_house()
        self.station.start()

    def _drop_old_jobs(self) -> None:
        """What a killed worker left is Temporal's to hand out again."""
        locks = self.store.locks
        for key in [job.spec.key for job in self.store.jobs.all()]:
            with locks.changing(key):
                if (ownership := locks.try_own_job(key)) is not None:
                    self.store.jobs.remove(key)
                    locks.disown_job(key, ownership)

    def _complete(self, job: Job, result: Result, folder: Path) -> Result:
        result = self.station.before_publishing(job, result)
        current = self.runner.job(job.spec.key)
        return super()._complete(current, result, folder) if current and current.is_active else result

    def _submit_part(self, request: BuildRequest, uploads: Mapping[str, Upload]) -> Record:
        return self._parts.submit_part(request, uploads)

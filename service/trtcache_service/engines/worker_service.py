"""The service behind `trtcache worker`: one machine's local runner, which gets its jobs from a farm."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from trtcache.record import Record
from trtcache.request import BuildRequest
from trtcache.store.job import Job, Result
from trtcache.store.operations.uploads import Upload
from trtcache.store.outage import retry_while_down
from trtcache_service.build.process.fork_server import start_fork_server
from trtcache_service.engines.admission import Admission
from trtcache_service.engines.service import EngineService
from trtcache_service.jobs.farm.capabilities import WorkerCapabilities, describe_worker
from trtcache_service.jobs.farm.farm import Farm
from trtcache_service.jobs.farm.runner import FarmRunner
from trtcache_service.jobs.farm.worker import FarmWorker
from trtcache_service.settings import Settings


class _Forwarder(FarmRunner):
    """Submits jobs to the farm without storing a copy, because a worker's store holds only the jobs that it runs."""

    def enqueue(self, new: Job) -> Job:
        return self._farm.submit(new)[1]


class WorkerService(EngineService):
    def __init__(self, settings: Settings, capabilities: Sequence[str], *, builds: bool, calibrates: bool) -> None:
        own = {
            "temporal": None,
            "max_total_builds": None,
            "cache_dir": settings.cache_dir / "worker",  # An API node may keep copies of the same jobs.
            "max_builds": settings.max_builds * (builds + calibrates),  # Temporal enforces the limit of each queue.
        }
        super().__init__(settings.model_copy(update=own))
        self._capabilities = capabilities
        self._farm = Farm(self.store, settings)
        self._parts = Admission(self.store, self.reader, self.builders, _Forwarder(self._farm))
        self.farm_worker = FarmWorker(self._farm, self.runner, self.offer if builds else None, calibrates=calibrates)
        self.grace: float = 0  # Running builds get this many seconds when the worker ends.

    def __exit__(self, *_: object) -> None:
        self.farm_worker.stop(self.grace)
        super().__exit__()
        self._farm.close()

    def _open_store(self) -> None:
        retry_while_down(self.store.open, lambda: True)  # The machines of a farm may start in any order.

    def offer(self) -> WorkerCapabilities:
        return describe_worker(self.builders.targets(), self._machine.catalogue, self._capabilities)

    def start_serving(self) -> None:
        self.store.jobs.remove_unclaimed()  # Temporal hands the jobs of a killed worker out again.
        start_fork_server()
        self._start_upkeep()
        self._periodic.start({self.store.jobs.write_failures: 5})
        self.farm_worker.start()

    def _complete(self, job: Job, result: Result, folder: Path) -> Result:
        result = self.farm_worker.before_publishing(job, result)
        current = self.runner.job(job.key)
        return super()._complete(current, result, folder) if current and current.is_active else result

    def _submit_part(self, request: BuildRequest, uploads: Mapping[str, Upload]) -> Record:
        return self._parts.submit_part(request, uploads)

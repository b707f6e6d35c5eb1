"""Starting a worker and watching it until it answers, dies, runs out of time or is no longer wanted."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from trtcache.errors import BuilderCrashedError, BuildTimeoutError, OutOfMemoryError
from trtcache.record import Failure
from trtcache.store.job import Job, Result
from trtcache_service.build.process import memory
from trtcache_service.build.process.fork_server import Child, describe_exit
from trtcache_service.jobs.local import worker
from trtcache_service.jobs.local.worker import Fallback
from trtcache_service.settings import Settings

_POLL_SECONDS = 0.05
_CRASHES = {-signal.SIGSEGV, -signal.SIGABRT, -signal.SIGBUS, -signal.SIGFPE, -signal.SIGILL}


def run_in_worker(settings: Settings, job: Job, folder: Path, is_wanted: Callable[[], bool]) -> Result | None:
    """Run a job in a new process. Returns None if `is_wanted` turns false. The process has ended when this returns."""
    supervisor = _Supervisor(settings, job, folder, is_wanted)
    result = supervisor.run()
    # A second worker looks for the node that crashed the first.
    return supervisor.run() if supervisor.crash else result


class _Supervisor:
    def __init__(self, settings: Settings, job: Job, folder: Path, is_wanted: Callable[[], bool]) -> None:
        self.crash: Failure | None = None
        self._settings, self._job, self._folder = settings, job, folder
        self._is_wanted = is_wanted
        self._deadline = time.monotonic() + settings.build_timeout
        self._fallback: Failure | None = None

    def run(self) -> Result | None:
        self._fallback = self.crash
        with closing(Child(worker.main, self._settings.for_builds(), self._job, self._folder, self.crash)) as child:
            try:
                return self._await_result(child)
            except (BuildTimeoutError, OutOfMemoryError) as error:
                return self._fallback or Failure.of(error)
            except (EOFError, OSError):
                return self._fallback or self._death(child.exit_code())
            finally:
                with suppress(ProcessLookupError):  # This also kills the worker's own children.
                    os.killpg(child.pid, signal.SIGKILL)

    def _await_result(self, child: Child) -> Result | None:
        while True:
            if child.connection.poll(max(0, min(_POLL_SECONDS, self._deadline - time.monotonic()))):
                message: Result | Fallback = child.connection.recv()
                if not isinstance(message, Fallback):
                    return message
                self._fallback = message.failure
            if not self._is_wanted():
                return None
            memory.check(child.pid, self._settings.build_memory)
            if time.monotonic() >= self._deadline:
                raise BuildTimeoutError(
                    f"The build was stopped at the time limit of {self._settings.build_timeout:g} seconds. Raise "
                    "--build-timeout or TRTCACHE_BUILD_TIMEOUT, or lower builder.optimization_level."
                )

    def _death(self, exit_code: int | None) -> Failure:
        remedy = (
            "The kernel does that when memory runs out; retry with more free."
            if exit_code == -signal.SIGKILL
            else "The build log shows the step that it was in."
        )
        failure = Failure.of(BuilderCrashedError(f"The builder {describe_exit(exit_code)}. {remedy}"))
        self.crash = failure if exit_code in _CRASHES else None
        return failure

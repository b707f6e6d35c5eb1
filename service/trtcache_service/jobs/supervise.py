"""Starting a worker and watching it until it answers, dies, runs out of time or is no longer wanted."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from trtcache.errors import BuilderCrashedError, BuildTimeoutError, OutOfMemoryError
from trtcache.record import Failure
from trtcache.store.jobs import Job
from trtcache_service.build.fork_server import Child, describe_exit, start_fork_server
from trtcache_service.build.outcome import Result
from trtcache_service.jobs import memory, worker
from trtcache_service.settings import Settings

__all__ = ["run_in_worker", "start_fork_server"]

_POLL_SECONDS = 0.05


def run_in_worker(settings: Settings, job: Job, folder: Path, is_wanted: Callable[[], bool]) -> Result | None:
    """None if the job stopped being wanted. The worker is dead when this returns."""
    with closing(Child(worker.main, settings, job, folder)) as child:
        try:
            return _await_result(child, settings, is_wanted)
        finally:
            with suppress(ProcessLookupError):  # what it has started goes with it
                os.killpg(child.pid, signal.SIGKILL)


def _await_result(child: Child, settings: Settings, is_wanted: Callable[[], bool]) -> Result | None:
    timeout, memory_limit = settings.build_timeout, settings.build_memory or memory.default_limit()
    deadline = time.monotonic() + timeout
    while not child.connection.poll(max(0, min(_POLL_SECONDS, deadline - time.monotonic()))):
        if not is_wanted():
            return None
        if (used := memory.private_bytes(child.pid)) > memory_limit:
            return Failure.of(
                OutOfMemoryError(
                    f"The build was stopped at {used:,} bytes of memory; the limit is {memory_limit:,}. Raise "
                    "--build-memory or TRTCACHE_BUILD_MEMORY, or lower calibration.batch_size."
                )
            )
        if time.monotonic() >= deadline:
            return Failure.of(
                BuildTimeoutError(
                    f"The build was stopped at the time limit of {timeout:g} seconds. Raise --build-timeout or "
                    "TRTCACHE_BUILD_TIMEOUT, or lower builder.optimization_level."
                )
            )
    try:
        result: Result = child.connection.recv()
    except (EOFError, OSError):
        return Failure.of(_crash(child.exit_code()))
    return result


def _crash(exit_code: int | None) -> BuilderCrashedError:
    remedy = (
        "The kernel does that when memory runs out; retry with more free."
        if exit_code == -signal.SIGKILL
        else "TensorRT does that on some damaged models; check the model with onnx.checker, and see the build log."
    )
    return BuilderCrashedError(f"The builder {describe_exit(exit_code)}. {remedy}")

"""Starting a worker and watching it until it answers, dies, runs out of time or is no longer wanted."""

import multiprocessing
import multiprocessing.forkserver
import multiprocessing.resource_tracker
import os
import re
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path

from trtcache.errors import BuilderCrashedError, BuildTimeoutError, OutOfMemoryError
from trtcache.record import Failure
from trtcache.store.background import give_way
from trtcache.store.jobs import Job
from trtcache_service.build.outcome import Result
from trtcache_service.jobs import memory, worker
from trtcache_service.settings import Settings

_POLL_SECONDS = 0.05
_SECRET = re.compile(r"TOKEN|SECRET|PASSWORD|CREDENTIAL|_KEY", re.IGNORECASE)
# TensorRT takes and frees its weights' size several times. With huge pages, kept, that is a twentieth of the faults.
_MALLOC = {"hugetlb": 1, "mmap_threshold": 32 << 20, "trim_threshold": 256 << 20, "top_pad": 64 << 20}
_starting = threading.Lock()
_context = multiprocessing.get_context("forkserver")


def start_fork_server() -> None:
    # Without this, an onnx.py or numpy.py in the current folder would be imported in the library's place.
    os.environ["PYTHONSAFEPATH"] = "1"
    # Each child imports the parent's main module, which is the command line's.
    _context.set_forkserver_preload(["trtcache_service.jobs.warm", "trtcache_service.cli.main"])
    # Workers parse strangers' files. Unsetting a variable there would still leave it in /proc/<pid>/environ.
    with _starting:
        secrets = {name: os.environ.pop(name) for name in list(os.environ) if _SECRET.search(name)}
        tunables = ":".join(f"glibc.malloc.{name}={value}" for name, value in _MALLOC.items())
        added = {"GLIBC_TUNABLES": tunables} if "GLIBC_TUNABLES" not in os.environ else {}
        try:
            multiprocessing.resource_tracker.ensure_running()  # first, as starting it unblocks those signals
            os.environ.update(added)
            with _stop_signals_blocked():
                multiprocessing.forkserver.ensure_running()
        finally:
            os.environ.update(secrets)
            for name in added:
                os.environ.pop(name, None)


@contextmanager
def _stop_signals_blocked() -> Iterator[None]:
    """Workers inherit this. A service manager or a terminal signals every process, but the server ends its builds."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def run_in_worker(settings: Settings, job: Job, folder: Path, is_wanted: Callable[[], bool]) -> Result | None:
    """None if the job stopped being wanted. The worker is dead when this returns."""
    start_fork_server()
    results, results_end = _context.Pipe(duplex=False)
    lifeline_end, lifeline = _context.Pipe(duplex=False)
    process = _context.Process(target=worker.main, args=(settings, job, folder, results_end, lifeline_end))
    with results, lifeline:
        with results_end, lifeline_end:
            process.start()
        assert process.pid is not None
        try:
            _put_last(process.pid)
            return _await_result(process, results, settings, is_wanted)
        finally:
            with suppress(ProcessLookupError):  # what it has started goes with it
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.join()
            process.close()


def _put_last(pid: int) -> None:
    """When the CPU or memory is short, the worker suffers before the server does."""
    give_way(pid)
    with suppress(OSError):
        Path(f"/proc/{pid}/oom_score_adj").write_text("1000")


def _await_result(
    process: BaseProcess, results: Connection, settings: Settings, is_wanted: Callable[[], bool]
) -> Result | None:
    timeout, memory_limit = settings.build_timeout, settings.build_memory or memory.default_limit()
    deadline = time.monotonic() + timeout
    while not results.poll(max(0, min(_POLL_SECONDS, deadline - time.monotonic()))):
        if not is_wanted():
            return None
        if (used := memory.private_bytes(process.pid or 0)) > memory_limit:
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
        result: Result = results.recv()
    except (EOFError, OSError):
        process.join(5)
        return Failure.of(_crash(process.exitcode))
    return result


def _crash(exit_code: int | None) -> BuilderCrashedError:
    names = {-number.value: number.name for number in signal.Signals}
    cause = f"was ended by {names[exit_code]}" if exit_code in names else f"exited with status {exit_code}"
    remedy = (
        "The kernel does that when memory runs out; retry with more free."
        if exit_code == -signal.SIGKILL
        else "TensorRT does that on some damaged models; check the model with onnx.checker, and see the build log."
    )
    return BuilderCrashedError(f"The builder {cause}. {remedy}")

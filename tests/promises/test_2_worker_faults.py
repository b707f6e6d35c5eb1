"""The real worker and the real TensorRT, when the disk, the memory or the builder lets them down."""

import errno
import multiprocessing
import os
from unittest.mock import patch

import pytest

from tests.support.desk import Desk, Order, recording
from tests.support.steps import NEED_SPACE, in_child, stepping
from trtcache.errors import BuildFailedError, OutOfMemoryError, TrtcacheError
from trtcache_service.jobs.local import worker
from trtcache_service.jobs.local.supervise import run_in_worker
from trtcache_service.jobs.local.worker import Fallback


def _forked_worker(prepare):
    """The worker's own main, in a child in which `prepare` gives a context to run it in."""

    def run(settings, job, folder, is_wanted):
        results, results_end = multiprocessing.Pipe(duplex=False)

        def work(say):
            with prepare(say):
                worker.main(settings, job, folder, None, results_end)

        with results, results_end:
            code, run.said = in_child(work)
            assert code == 0
            while isinstance(result := results.recv(), Fallback):
                pass
            return result

    return run


def _name(step):
    return f"{step.action} at {step.place}"


def _with_tensorrt_loaded(test):
    """In a child, so that each worker need not load it and pytest's process never does."""

    def work(say):
        import trtcache_service.build.pipeline
        import trtcache_service.build.tensorrt.builder  # noqa: F401

        test()

    assert in_child(work)[0] == 0


@pytest.mark.parametrize("in_callbacks", [False, True])
def test_a_fault_at_each_of_the_workers_own_writes(folder, in_callbacks):
    """Its table and statistics are among the steps of test_2_disk_errors.py."""

    def attempt(name, prepare):
        with Desk(folder / name, worker=_forked_worker(prepare)) as desk:
            try:
                desk.build(order)
            except TrtcacheError as error:
                assert desk.temporaries() == desk.layout.keys("engines") == []
                return error.code, desk
            desk.assert_whole()
            return "ready", desk

    def failing(name, number, lasting):
        struck = []

        def strike(step):
            if (_name(step) == name and not struck) or (lasting and struck and step.action in NEED_SPACE):
                struck.append(step)
                raise OSError(number, os.strerror(number))

        return lambda say: stepping(strike)

    def test():
        _, desk = attempt("undisturbed", lambda say: stepping(lambda step: say(_name(step))))
        names = [name for name in dict.fromkeys(desk.worker.said) if name.startswith(("write", "fsync"))]
        names = [name for name in names if ("process.log:" in name and "callbacks" in name) == in_callbacks]
        assert len(names) >= 2
        for count, name in enumerate(names):
            for number, lasting, code in [(errno.ENOSPC, True, "cache_full"), (errno.EIO, False, "unavailable")]:
                outcome, desk = attempt(f"{count}-{number}", failing(name, number, lasting))
                # A build may go on without a line of its log.
                assert outcome == code or (outcome == "ready" and "process.log:" in name and not lasting), name
                with Desk(desk.folder) as again:
                    again.build(order)

    order = Order()
    recording()
    _with_tensorrt_loaded(test)


@pytest.mark.parametrize(
    ("warning", "error"),
    [
        (None, BuildFailedError),
        ("Requested amount of GPU memory could not be allocated: OutOfMemory", OutOfMemoryError),
    ],
)
def test_a_build_that_returns_nothing_leaves_no_entry_and_the_retry_builds(folder, warning, error):
    def gives_nothing(say):
        import tensorrt_rtx as trt

        def build(builder, *_):
            if warning:
                builder.logger.log(trt.ILogger.Severity.WARNING, warning)
                builder.logger.log(trt.ILogger.Severity.ERROR, "Could not find any implementation for node fc.")
            return False

        return patch.object(trt.Builder, "build_serialized_network_to_stream", build)

    with Desk(folder, worker=_forked_worker(gives_nothing)) as desk:
        with pytest.raises(error):
            desk.build(order := Order())
        assert desk.service.record(order.key).error.retryable == (error is OutOfMemoryError)
        assert desk.temporaries() == desk.layout.keys("engines") == []
        desk.worker = run_in_worker
        assert desk.build(order).engine.size


def test_a_build_over_its_memory_is_stopped(folder):
    with Desk(folder, worker=run_in_worker, build_memory=1_000_000) as desk:
        with pytest.raises(OutOfMemoryError, match=r"limit is 1,000,000.*--build-memory"):
            desk.build(Order())
        assert desk.temporaries() == desk.layout.keys("engines") == []

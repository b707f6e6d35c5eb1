"""Promise 4: equal requests share one build. A lock that fails can waste a build but cannot damage an entry."""

import errno
import fcntl
import hashlib
import json
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from tests.support import models
from tests.support.desk import Desk, Order, recording
from tests.support.processes import is_gone
from tests.support.server import Server, eventually, run
from tests.support.steps import start_child, stepping
from trtcache.errors import BlobMissingError, NotFoundError, NotReadyError, UnavailableError

NO_LOCKS = """
import errno, fcntl

def flock(*_):
    raise OSError(errno.ENOLCK, "No locks available")

fcntl.flock = flock
"""


def _race(folder, work, *, locks, processes=4):
    """What each process said. They yield the processor at every change to the disk, so that they interleave."""

    def racer(number):
        def race(say):
            if not locks:
                fcntl.flock = lambda *_: None
            rng = random.Random(number)
            with (
                stepping(lambda step: step.action == "sqlite" or time.sleep(rng.random() / 1000)),
                Desk(folder) as desk,
            ):
                work(desk, rng, say)

        return race

    recording()
    results = [finish() for finish in [start_child(racer(number)) for number in range(processes)]]
    assert [code for code, _ in results] == [0] * processes
    return [said for _, said in results]


def _await(desk, key):
    while (record := desk.service.record(key)).is_active:
        desk.work()
        time.sleep(0.002)
    record.raise_if_failed()
    return record


@pytest.mark.parametrize("locks", [True, False])
def test_processes_that_ask_at_once_get_the_same_bytes(folder, locks):
    orders = [Order(precision) for precision in ["fp32", "int8"] * 3]

    def ask(desk, rng, say):
        for order in orders:
            _await(desk, desk.submit(order, labels={str(os.getpid()): "yes"}).key)
            say(models.digest(desk.engine(order.key)))
        say(desk.builds)

    said = _race(folder, ask, locks=locks)
    assert len({tuple(lines[:-1]) for lines in said}) == 1
    with Desk(folder) as desk:
        desk.assert_whole()
        desk.assert_tidy()
        assert desk.layout.keys("damaged") == []
        if locks:
            assert sum(int(lines[-1]) for lines in said) == len(orders)
            assert [len(desk.service.record(key).labels) for key in desk.listed()] == [4] * len(orders)


@pytest.mark.parametrize("locks", [True, False])
def test_readers_see_all_or_nothing_while_others_build_delete_and_prune(folder, locks):
    orders = [Order(), Order("int8")]
    # Only where locks fail may a job lose its inputs, or a request its job's folder.
    misses = (NotFoundError, NotReadyError, *([] if locks else [BlobMissingError, UnavailableError, FileNotFoundError]))

    def churn(desk, rng, say):
        for _ in range(12):
            with suppress(*misses):
                key = _await(desk, desk.submit(rng.choice(orders)).key).key
                with (opened := desk.files.engine(key)).file as file:
                    assert hashlib.sha256(file.read()).hexdigest() == opened.sha256
                say("served")
                if rng.random() < 0.3:
                    desk.service.delete(key)
                elif rng.random() < 0.5:
                    desk.store.prune(unused_for=0)

    assert any(_race(folder, churn, locks=locks))
    with Desk(folder) as desk:
        desk.work()
        for order in orders:
            desk.build(order)
        desk.assert_whole()
        desk.assert_tidy()
        assert not locks or desk.layout.keys("damaged") == []


@pytest.mark.parametrize("when", ["while it syncs", "just before its rename"])
def test_without_locks_the_first_engine_to_be_renamed_wins(folder, monkeypatch, when):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    def overtake(step):
        name = "manifest.json" if when == "while it syncs" else key
        if step.path and step.path.name == name and not first:
            first.append(None)
            quick.work()
            first[0] = quick.engine(key)

    monkeypatch.setattr(fcntl, "flock", no_locks)
    with Desk(folder) as slow, Desk(folder) as quick:
        key, first = slow.submit(Order()).key, []
        with stepping(overtake):
            slow.work()
        assert (slow.builds, quick.builds, [slow.engine(key)]) == (1, 1, first)
        slow.assert_tidy()


def test_servers_and_commands_with_no_locks_and_then_no_parent(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(NO_LOCKS)
    (path := tmp_path / "model.onnx").write_bytes(models.as_bytes(model := models.dense()))
    environment = {"PYTHONPATH": os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])}
    with Server(tmp_path, "--workers", "2", **environment) as server, ThreadPoolExecutor(18) as pool:

        def command(*arguments):
            return run(*arguments, "--json", "--cache-dir", server.cache, **environment)

        building, pruning = pool.submit(command, "build", path), pool.submit(command, "prune")
        eventually(lambda: server.files("jobs", "engines"))
        records = [response.json() for response in pool.map(server.post, [model] * 16)]
        records.append(json.loads(building.result().stdout))
        assert pruning.result().returncode == 0
        digests = {f"sha256:{record['engine']['sha256']}" for record in records}
        assert digests == {models.digest(server.get(records[0], "blob").content)}
        assert "has no locks" in (tmp_path / "server.log").read_text()

        server.post(models.conv(), {"precision": "int8"}, calibration_data=models.images(), wait=0)
        server.worker().suspend()
        descendants = psutil.Process(server.process.pid).children(recursive=True)
        server.process.kill()
        eventually(lambda: all(map(is_gone, descendants)))
    with Desk(tmp_path) as desk:
        desk.assert_whole()
        assert desk.layout.keys("damaged") == []

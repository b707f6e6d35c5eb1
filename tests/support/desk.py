"""The service in this process and this thread, so that a test decides what happens when.

Where the store is under test, the output of one real build stands in for the worker's.
"""

import functools
import os
import secrets
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager
from contextvars import copy_context
from dataclasses import dataclass, replace
from pathlib import Path
from unittest.mock import patch

import pytest

from tests.support import models
from trtcache.request import BuildRequest
from trtcache.store.disk.scratch import size_of
from trtcache.store.index.listing import Filter, Query
from trtcache.store.job import AlreadyStored, EngineResult
from trtcache.store.kinds import KINDS
from trtcache.store.names import engine_name
from trtcache.support.checksums import FileDigest
from trtcache_service.engines.service import EngineService
from trtcache_service.jobs.local import runner
from trtcache_service.jobs.local.supervise import run_in_worker
from trtcache_service.settings import Settings


class Order:
    """A request with its files. Each is for a new model."""

    def __init__(self, precision="fp32", **options):
        self.files = {"model": models.as_bytes(models.dense())}
        if precision == "int8":
            self.files["calibration_data"] = models.as_bytes(models.images(1).reshape(64, 32)[:8])
        self.options = {"precision": precision, **options}
        self.key = None  # once it has been submitted

    def request(self, **options):
        digests = {part: models.digest(data) for part, data in self.files.items()}
        return BuildRequest(**digests, options=self.options | options)


@dataclass(frozen=True)
class Recording:
    targets: list
    outcome: EngineResult
    engine: bytes
    table: bytes
    statistics: bytes


@functools.cache
def recording():
    outcomes = []

    def record(*arguments, **named):
        outcomes.append(run_in_worker(*arguments, **named))
        return outcomes[-1]

    with tempfile.TemporaryDirectory() as folder, Desk(Path(folder), worker=record, real_host=True) as desk:
        key = desk.build(Order("int8", accuracy={"on_miss": "warn"})).key
        statistics = desk.store.statistics.get(desk.directory.layout.keys("statistics")[0])
        return Recording(
            desk.service.builders.targets(), outcomes[0], desk.engine(key), desk.files.table(key), statistics
        )


_defaults = functools.cache(Settings)


class Desk:
    def __init__(self, folder, *, worker=None, real_host=False, **settings):
        self.folder = folder
        self.service = EngineService(_defaults().model_copy(update={"cache_dir": folder / "cache", **settings}))
        self.store, self.files = self.service.store, self.service.files
        # Tests look behind the store's operations, at the files and the index.
        self.directory, self.space, self.tier = self.store._directory, self.store._space, self.store._tier
        self.layout = self.directory.layout
        self.directory.spool.folder = folder / "spool"
        self.worker = worker or self.replay
        self.builds = 0
        self.padding = 0  # This many bytes are added to each engine.
        self.service.runner._wake_dispatcher = lambda: None
        self.service.runner._takes_any_job = True
        if not real_host:
            self.service.builders.targets = recording().targets.copy

    def __enter__(self):
        self.store.open()
        return self

    def __exit__(self, *_):
        self.service.runner.close()
        self.store.close()

    def submit(self, order, *, upload=True, to=None, **options):
        with ExitStack() as stack:
            files = order.files.values() if upload else []
            stack.enter_context(closing(self.store.uploads.reserve())).grow_to(sum(map(len, files)))
            uploads = {}
            for data in files:
                (it := stack.enter_context(closing(self.store.uploads.begin()))).write(data)
                uploads[it.finish()] = it
            record = (to or self.service.admission).submit(order.request(**options), uploads).record
        if to is None:
            order.key = record.key
        return record

    def put_blob(self, data):
        with closing(self.store.uploads.reserve()) as room:
            room.grow_to(len(data))
            with closing(self.store.uploads.begin()) as upload:
                upload.write(data)
                self.store.uploads.put(upload)
        return upload.finish()

    def work(self, jobs=None):
        """Run all waiting jobs, or the first few."""
        self.store.jobs.write_failures()
        for _ in range(jobs or 1000):
            if not self.work_on(None, self.worker):
                break

    def work_on(self, key, worker):
        """Run one key's job ahead of its turn. Returns whether there was a job to run."""
        if claimed := self.service.runner._claim_next(key):
            with patch.object(runner, "run_in_worker", worker):
                copy_context().run(self.service.runner._run_claimed, *claimed)
        return bool(claimed)

    def build(self, order, **options):
        key = self.submit(order, **options).key
        self.work()
        record = self.service.record(key)
        record.raise_if_failed()
        assert record.status == "ready"
        return record

    def replay(self, settings, job, folder, is_wanted):
        recorded, store, use = recording(), self.store, None
        self.builds += 1
        store.jobs.log_path(job.key).write_text("Step: build\n")
        store.uploads.verify(job.request.digests())
        if spec := job.spec.calibration:
            if store.statistics.get(spec.statistics.key) is None:
                store.statistics.put(spec.statistics.key, recorded.statistics)
            use = (store.tables.get(spec.key) or store.tables.publish(spec, recorded.table, 8)).use(False)
        if job.kind != "engine":
            return AlreadyStored()
        engine = (
            recorded.engine[:4096] + secrets.token_bytes(8) + bytes(self.padding)
        )  # no two builds give the same bytes
        (folder / engine_name(job.key)).write_bytes(engine)
        return replace(recorded.outcome, engine=FileDigest.of_bytes(engine), calibration=use)

    def engine(self, key):
        with self.files.engine(key).file as file:
            return file.read()

    def listed(self, **wanted):
        return [record.key for record in self.service.page(Filter(**wanted), None, 1000).items]

    def temporaries(self):
        return list((self.layout.root / "tmp").iterdir())

    def assert_whole(self):
        assert [finding for finding in self.store.verify(dry_run=True) if finding.fault] == []

    def assert_tidy(self):
        """After a round of cleaning nothing is left over, and the index says what the files say."""
        self.store.prune()
        assert self.temporaries() == []
        totals = self.directory.index.totals()
        for kind in KINDS:
            sizes = [size_of(self.layout.item(kind, key)) for key in self.layout.keys(kind)]
            assert totals.get(kind, (0, 0)) == (len(sizes), sum(sizes)), kind
        keys = self.layout.keys("engines")
        assert {key for _, key in self.directory.index.page(Query(), None, 1000)} == set(keys)
        for key in keys:
            tags = {f"label:{name}={value}".casefold() for name, value in self.store.entries.labels(key).items()}
            assert key in [listed for _, listed in self.directory.index.page(Query(tags), None, 1000)]


@contextmanager
def quick_folder():
    """In memory where that can be had: hundreds of runs would spend their time on syncs."""
    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as folder:
        yield Path(folder).resolve()


@pytest.fixture
def folder():
    with quick_folder() as path:
        yield path


@pytest.fixture
def desk(folder):
    with Desk(folder) as opened:
        yield opened


def make_older(path, seconds):
    os.utime(path, (time.time() - seconds,) * 2)


def _rewrite(path, data):
    """In place. File times move in ticks, and damage does not come within the tick of the write."""
    before = path.stat().st_ctime_ns
    while path.stat().st_ctime_ns == before:
        path.write_bytes(data)


def flip(path):
    data = bytearray(path.read_bytes())
    position = next((at for at in range(len(data) // 2, len(data)) if data[at] not in b" \n"), 0)
    data[position] ^= 1
    _rewrite(path, data)


def truncate(path):
    _rewrite(path, path.read_bytes()[: path.stat().st_size // 2])


def delete(path):
    path.unlink()


DAMAGES = [flip, truncate, delete]

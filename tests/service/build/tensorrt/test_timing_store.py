"""The stored timing cache, and the turns that keep its timings true."""

import errno
import fcntl
import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import pytest

from tests.cache.keys.machines import L4, classic
from trtcache.store.store import Store
from trtcache_service.build.tensorrt.backend import take_gpu
from trtcache_service.build.tensorrt.timing import timing_key

TARGET = classic().own()
KEY = timing_key(TARGET, L4)


@pytest.fixture
def store(tmp_path):
    with closing(Store(tmp_path, max_size=1000)) as opened:
        opened.open()
        yield opened


def test_updates_at_once_lose_nothing(store):
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda number: store.timing.update(KEY, lambda stored: stored + bytes([number])), range(8)))
    assert sorted(store.timing.get(KEY)) == list(range(8))


def test_each_target_and_kind_of_gpu_has_its_own():
    assert timing_key(TARGET, replace(L4, index=1, pci_bus_id="other")) == KEY
    assert timing_key(TARGET, replace(L4, name="NVIDIA L40S")) != KEY
    assert timing_key(classic(version="10.15.1.29").own(), L4) != KEY


def test_a_damaged_one_is_passed_over_and_replaced(store):
    store.timing.update(KEY, lambda _: b"timings")
    (path,) = (store.root / "timing").iterdir()
    path.write_bytes(path.read_bytes()[:-1])
    assert [finding.kind for finding in store.verify(dry_run=True) if finding.fault] == ["timing"]
    store.timing.update(KEY, lambda stored: stored + b"new")
    assert store.timing.get(KEY) == b"new"


def test_the_releases_files_are_read_and_count_towards_the_size_limit(store):
    for key, timings in ((KEY, bytes(600)), ("f" * 64, bytes(500))):
        (path := store.root / "timing" / key).write_bytes(hashlib.sha256(timings).digest() + timings)
        os.utime(path, (len(timings), len(timings)))
    assert [(it.kind, it.name, it.reason) for it in store.prune()] == [("timing", "f" * 64, "over the limit")]
    assert (store.timing.get(KEY), store.stats().stored["timing"].bytes) == (bytes(600), 632)


def test_a_build_gets_the_first_gpu_that_is_free(store):
    gpus = [L4, replace(L4, index=1, pci_bus_id="0000:02:00.0")]
    assert [take_gpu(store, gpus, pytest.fail) for _ in gpus] == gpus


def test_a_filesystem_with_no_locks_stops_neither(store, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", flock)
    assert take_gpu(store, [L4], pytest.fail) == L4
    store.timing.update(KEY, lambda _: b"timings")
    assert store.timing.get(KEY) == b"timings"

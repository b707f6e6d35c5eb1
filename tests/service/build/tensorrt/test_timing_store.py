"""The stored timing cache, and the turns that keep its timings true."""

import errno
import fcntl
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from tests.cache.keys.machines import L4, classic
from trtcache.store.layout import Layout
from trtcache.store.locks import Locks
from trtcache.store.timing import TimingCache
from trtcache_service.build.tensorrt.backend import take_gpu

TARGET = classic().own()


@pytest.fixture
def layout(tmp_path):
    (layout := Layout(tmp_path)).create()
    return layout


def test_updates_at_once_lose_nothing(layout):
    def add(number):
        TimingCache(layout, TARGET, L4).update(lambda stored: stored + bytes([number]))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(add, range(8)))
    assert sorted(TimingCache(layout, TARGET, L4).read()) == list(range(8))


def test_each_target_and_kind_of_gpu_has_its_own(layout):
    TimingCache(layout, TARGET, L4).update(lambda _: b"timings")
    assert TimingCache(layout, TARGET, replace(L4, index=1, pci_bus_id="other")).read() == b"timings"
    assert TimingCache(layout, TARGET, replace(L4, name="NVIDIA L40S")).read() == b""
    assert TimingCache(layout, classic(version="10.15.1.29").own(), L4).read() == b""


def test_a_damaged_one_is_passed_over_and_replaced(layout):
    (cache := TimingCache(layout, TARGET, L4)).update(lambda _: b"timings")
    (path,) = (layout.root / "timing").iterdir()
    path.write_bytes(path.read_bytes()[:-1])
    cache.update(lambda stored: stored + b"new")
    assert cache.read() == b"new"


def test_a_build_gets_the_first_gpu_that_is_free(layout):
    gpus = [L4, replace(L4, index=1, pci_bus_id="0000:02:00.0")]
    assert [take_gpu(Locks(layout), gpus, pytest.fail) for _ in gpus] == gpus


def test_a_filesystem_with_no_locks_stops_neither(layout, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", flock)
    assert take_gpu(Locks(layout), [L4], pytest.fail) == L4
    TimingCache(layout, TARGET, L4).update(lambda _: b"timings")
    assert TimingCache(layout, TARGET, L4).read() == b"timings"

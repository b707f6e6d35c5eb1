"""Promise 1: a read gives complete, verified bytes or a miss. A damaged engine is built again."""

import errno
import hashlib
import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import models
from tests.support.desk import DAMAGES, Desk, Order, flip
from trtcache.errors import BlobMissingError, EngineNotKeptError, NotFoundError
from trtcache.store.names import engine_name

each_damage = pytest.mark.parametrize("damage", DAMAGES)


def _only(desk, pattern):
    (path,) = desk.layout.root.glob(pattern)
    return path


@each_damage
@pytest.mark.parametrize("pattern", ["*.engine", "manifest.json*"])
@pytest.mark.parametrize("first", ["read", "request"])
def test_an_engine_that_cannot_be_verified_is_never_served_and_is_built_again(desk, pattern, damage, first):
    key = desk.build(order := Order("int8", labels={"a": "1"})).key
    desk.service.pin(key)
    assert desk.submit(order).cached  # so every file counts as verified
    for path in list(desk.layout.entry(key).glob(pattern)):
        damage(path)
    if first == "read":
        with pytest.raises(NotFoundError):
            desk.files.engine(key)
    record = desk.build(order, labels={})
    assert (desk.builds, desk.layout.keys("damaged")) == (2, [key])
    assert (record.pinned, record.labels) == (True, {"a": "1"})
    desk.assert_whole()
    desk.assert_tidy()


def test_bytes_asked_for_by_digest_are_gone_once_they_are_damaged(desk):
    record = desk.build(Order())
    flip(_only(desk, "engines/*/*/*.engine"))
    with pytest.raises(EngineNotKeptError):
        desk.files.engine(record.key, record.engine.sha256)
    assert desk.layout.keys("damaged") == [record.key]


def test_no_flipped_bit_in_a_manifest_passes_for_another_value(desk):
    key = desk.build(Order("int8")).key
    whole, path = desk.store.entries.manifest(key), _only(desk, "engines/*/*/manifest.json")
    data, rng = path.read_bytes(), random.Random(1)
    for _ in range(300):
        changed = bytearray(data)
        changed[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        path.unlink()
        path.write_bytes(changed)
        assert desk.store.entries.manifest(key) in (None, whole)


@each_damage
def test_damaged_statistics_are_not_used_and_cost_no_engine(desk, damage):
    desk.build(order := Order("int8"))
    damage(path := _only(desk, "statistics/*/*"))
    assert desk.store.statistics.get(path.name) is None
    assert desk.submit(order).cached
    desk.build(order, calibration={"method": "minmax"})
    assert desk.store.statistics.get(path.name)


@each_damage
def test_a_damaged_blob_is_asked_for_again(desk, damage):
    order = Order()
    damage(desk.layout.blob(digest := desk.put_blob(order.files["model"])))
    with pytest.raises(BlobMissingError, match=digest):
        desk.submit(order, upload=False)
    desk.put_blob(order.files["model"])
    desk.build(order, upload=False)


@each_damage
def test_an_upload_takes_the_place_of_a_damaged_blob(desk, damage):
    order = Order()
    damage(desk.layout.blob(desk.put_blob(order.files["model"])))
    desk.build(order)


@each_damage
def test_a_damaged_job_is_not_run_and_the_next_request_makes_a_new_one(desk, damage):
    key = desk.submit(order := Order()).key
    damage(_only(desk, "jobs/*/job.json"))
    desk.work()
    assert (desk.builds, desk.listed()) == (0, [])
    assert desk.build(order).key == key
    assert list(desk.layout.jobs.iterdir()) == []


def test_damaged_events_cost_a_job_only_its_progress(desk):
    key = desk.submit(Order()).key
    desk.store.jobs.events_path(key).write_bytes(b'{"step": "lo\xff\n{"step": "load"}\n{"step": "bu')
    assert desk.store.jobs.latest_progress(key).step == "load"


@each_damage
def test_damaged_labels_are_dropped_and_cost_no_engine(desk, damage):
    desk.build(order := Order(), labels={"team": "a"})
    damage(_only(desk, "labels/*/*"))
    assert (desk.submit(order).labels, desk.builds) == ({}, 1)
    assert desk.submit(order, labels={"b": "2"}).labels == {"b": "2"}
    assert (desk.listed(labels=["team"]), desk.listed(labels=["b=2"])) == ([], [order.key])


@each_damage
def test_a_damaged_limit_evicts_nothing_and_the_server_writes_it_again(folder, damage):
    with Desk(folder, max_size=10**6) as server, Desk(folder) as command:
        server.space.announce_limit()
        server.build(Order())
        damage(_only(server, "limits.json"))
        assert command.store.prune() == []
        server.store.prune()
        assert command.space.limit == 10**6


@each_damage
def test_a_damaged_spool_file_is_neither_served_nor_taken_into_the_cache(desk, damage):
    key = desk.build(order := Order(), use_static_engine=False).key
    damage(*desk.directory.spool.folder.iterdir())
    with pytest.raises(EngineNotKeptError):
        desk.files.engine(key)
    assert (desk.build(order).engine.kept, desk.builds) == (True, 2)
    desk.assert_whole()


@pytest.fixture
def hashed(monkeypatch):
    names, real = [], hashlib.file_digest
    monkeypatch.setattr(hashlib, "file_digest", lambda file, name: (names.append(file.name), real(file, name))[1])
    return lambda: sum(str(name).endswith(".engine") for name in names)


def test_an_unchanged_engine_is_hashed_once_in_each_process(folder, hashed):
    with Desk(folder) as builder, Desk(folder) as other, ThreadPoolExecutor(8) as pool:
        builder.padding = 5_000_000
        key = builder.build(order := Order()).key
        builder.engine(key)
        assert hashed() == 0  # its worker has done that
        assert len(set(pool.map(other.engine, [key] * 16))) == 1
        other.submit(order)
        other.store.usage.flush()
        other.engine(key)
        assert hashed() == 1


def test_a_change_is_seen_though_its_size_and_time_are_as_before(desk):
    key = desk.build(Order()).key
    before = (path := desk.layout.entry(key) / engine_name(key)).stat()
    flip(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(NotFoundError):
        desk.engine(key)


def test_verify_finds_what_leaves_no_trace_in_the_inode(desk, monkeypatch):
    monkeypatch.setattr("trtcache.store.disk.verifier.state_of", lambda status: status.st_ino)
    key = desk.build(Order()).key
    flip(desk.layout.entry(key) / engine_name(key))
    assert [(finding.kind, finding.key) for finding in desk.store.verify() if finding.fault] == [("engines", key)]
    assert desk.layout.keys("engines") == []


def test_verify_takes_a_file_that_cannot_be_read_for_damaged(desk, monkeypatch):
    def bad_sector(*_):
        raise OSError(errno.EIO, "Input/output error")

    desk.build(Order())
    monkeypatch.setattr(hashlib, "file_digest", bad_sector)
    assert [finding.fault for finding in desk.store.verify()] == ["the disk cannot read it"] * 2
    assert desk.layout.keys("engines") == desk.layout.keys("blobs") == []


@pytest.mark.parametrize("damage", DAMAGES[:2])
def test_verify_finds_and_removes_damage_of_every_kind(desk, damage):
    desk.build(order := Order("int8", labels={"a": "1"}))
    desk.submit(Order())
    patterns = ["calibration/*/*/*.cache", "statistics/*/*", "labels/*/*", "jobs/*/job.json"]
    for path in [*(_only(desk, it) for it in patterns), desk.layout.blob(models.digest(order.files["model"]))]:
        damage(path)
    kinds = ["blobs", "calibration", "jobs", "labels", "statistics"]
    for dry_run in (True, False):
        assert sorted(finding.kind for finding in desk.store.verify(dry_run=dry_run) if finding.fault) == kinds
    desk.assert_whole()
    desk.assert_tidy()

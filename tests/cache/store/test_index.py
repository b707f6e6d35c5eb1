"""The index is derived: whatever becomes of it, no request fails and nothing is evicted that should stay."""

import errno
import random
import shutil
import signal
import sqlite3
import threading
from contextlib import closing

import pytest

from tests.support.desk import DAMAGES, Desk, Order
from tests.support.steps import fail_at, in_child, kill_at, stepping
from trtcache.store.index import database


@pytest.fixture
def filled(folder, monkeypatch):
    """The path of a closed index, and the orders of the three engines in it."""
    orders = [Order("int8", labels={"a": "1"}), Order(labels={"a": "2"}), Order()]
    with Desk(folder) as desk:
        for order in orders:
            desk.service.pin(desk.build(order).key)
        # As if that was long ago: shards that are still read again at every turn would mend the index.
        monkeypatch.setattr("trtcache.store.index.inventory._SETTLED_NS", 0)
        desk.store.update_index()
    return desk.layout.root / "index.sqlite", orders


def drop_a_table(path):
    with closing(sqlite3.connect(path)) as db:
        db.execute("DROP TABLE engines")


def overwrite(path):
    path.write_bytes(b"not a database" * 500)


@pytest.mark.parametrize("damage", [*DAMAGES, drop_a_table, overwrite])
@pytest.mark.parametrize("when", ["closed", "open"])
def test_a_lost_or_damaged_index_is_rebuilt(folder, filled, damage, when):
    path, orders = filled
    with Desk(folder) as desk:
        if when == "closed":
            desk.store.close()
        damage(path)
        desk.build(new := Order())
        assert desk.submit(orders[0]).cached
        desk.assert_tidy()
        assert desk.listed() == [order.key for order in [new, *reversed(orders)]]


def test_flips_all_over_the_index(folder, filled):
    path, orders = filled
    whole, rng = path.read_bytes(), random.Random(1)
    used = [at for at, byte in enumerate(whole) if byte]
    positions = [*range(16, 100, 8), *rng.sample(used, 50), *rng.sample(range(len(whole)), 4)]
    for position in positions:
        data = bytearray(whole)
        data[position] ^= (bit := 1 << rng.randrange(8))
        path.write_bytes(data)
        print(position, bit)
        with Desk(folder, max_size=10**6) as desk:
            assert set(desk.listed()) <= {order.key for order in orders}
            assert desk.submit(orders[1], upload=False, labels={"run": str(position)}).key == orders[1].key
            assert desk.store.prune() == []
            assert desk.store.stats().pinned == 3
            assert not any(finding.fault for finding in desk.store.verify())
            assert desk.listed(labels=["a"]) == [orders[1].key, orders[0].key]
            desk.assert_tidy()


def test_a_flipped_reference_does_not_cost_an_engine_its_table(folder, filled):
    path, _ = filled
    whole = path.read_bytes()
    with Desk(folder) as desk:
        (table,) = desk.layout.keys("calibration")
    places = [at for at in range(len(whole)) if whole.startswith(table.encode(), at)]
    assert len(places) >= 4
    for at in places:
        path.write_bytes(whole[: at + 63] + (b"1" if table[63] == "0" else b"0") + whole[at + 64 :])
        with Desk(folder, max_size=1) as desk:
            desk.store.prune()
            assert desk.layout.keys("calibration") == [table]


def test_a_wrong_size_evicts_nothing(folder, filled):
    with closing(sqlite3.connect(filled[0])) as db, db:
        db.execute("UPDATE totals SET size = size + 1e9 WHERE kind = 'blobs'")
    with Desk(folder, max_size=10**6) as desk:
        blobs = desk.layout.keys("blobs")
        desk.put_blob(b"one more")
        assert set(blobs) < set(desk.layout.keys("blobs"))


@pytest.mark.parametrize("fault", ["kill", errno.ENOSPC, errno.EIO])
def test_a_fault_at_each_of_sqlites_writes(folder, fault):
    """From opening, through one change, to the checkpoint at closing."""
    with Desk(folder / "start") as desk:
        desk.put_blob(b"first")

    def upload(strike):
        shutil.rmtree(folder / "run", ignore_errors=True)
        shutil.copytree(folder / "start", folder / "run")
        with stepping(strike) as steps, Desk(folder / "run") as desk:
            desk.put_blob(b"second")
            assert desk.directory.index.totals()["blobs"] == (2, 11)
        return [step.number for step in steps if step.action == "sqlite"]

    numbers = upload(lambda step: None)
    assert len(numbers) > 10
    for number in numbers:
        if fault == "kill":
            assert in_child(lambda say: upload(kill_at(number)))[0] == -signal.SIGKILL  # noqa: B023
        else:
            upload(fail_at(number, fault))
        with Desk(folder / "run") as desk:
            desk.assert_tidy()


def test_the_index_goes_back_to_its_disk_once_that_is_well(folder, monkeypatch):
    def full(step):
        if step.action == "sqlite":
            raise OSError(errno.ENOSPC, "full")

    monkeypatch.setattr(database, "_RETRY_DISK_SECONDS", 0)
    with Desk(folder) as desk, Desk(folder) as other:
        with stepping(full):
            key = desk.build(Order()).key
            assert (desk.listed(), other.listed()) == ([key], [])
        desk.store.prune()
        assert other.listed() == [key]


def test_a_new_index_waits_for_another_process_that_is_making_it(folder):
    (desk := Desk(folder)).layout.create()
    with closing(sqlite3.connect(desk.layout.root / "index.sqlite", check_same_thread=False)) as other:
        other.execute("BEGIN IMMEDIATE")
        (finishing := threading.Timer(0.1, other.rollback)).start()
        with desk:
            assert desk.listed() == []
        finishing.join()


def test_two_indexes_of_one_directory_learn_of_each_others_changes(folder, monkeypatch):
    monkeypatch.setattr("trtcache.store.index.inventory._SETTLED_NS", 0)
    with Desk(folder, index_dir=folder / "a") as one, Desk(folder, index_dir=folder / "b") as other:
        gone = one.build(Order()).key
        one.build(order := Order(), use_static_engine=False)
        other.assert_tidy()
        one.service.delete(gone)
        other.assert_tidy()
        one.submit(order)  # it takes the engine back from the spool
        other.assert_tidy()
        one.submit(order, labels={"a": "1"})
        other.assert_tidy()
        assert other.listed() == other.listed(labels=["a=1"]) == [order.key]
        assert other.submit(order).cached
    assert list(one.layout.root.glob("index*")) == []


def test_room_that_was_made_under_another_index_is_not_made_twice(folder):
    with Desk(folder, index_dir=folder / "a", max_size=300_000) as one, Desk(folder, index_dir=folder / "b") as other:
        one.padding = 100_000
        kept, gone = one.build(Order()).key, one.build(Order()).key
        other.service.delete(gone)
        one.put_blob(bytes(150_000))
        assert one.layout.keys("engines") == [kept]


def test_a_table_stays_for_an_engine_that_only_another_index_knows(folder):
    with Desk(folder, index_dir=folder / "a") as one, Desk(folder, index_dir=folder / "b") as other:
        one.submit(order := Order("int8"), to=one.service.calibrations)
        one.work()
        other.service.pin(other.build(order).key)
        one.store.prune(unused_for=0)
        assert other.submit(order).cached


def test_shards_that_were_removed_by_hand_leave_the_index(desk):
    shutil.rmtree(desk.layout.entry(desk.build(Order()).key).parent)
    desk.assert_tidy()

import os
import signal

import pytest

from tests.support.desk import Desk, Order, flip, make_older
from tests.support.steps import in_child
from trtcache.errors import EngineNotKeptError, NotFoundError, UnavailableError
from trtcache.store.names import engine_name
from trtcache.store.upkeep import prune as cleaning

DAY = 86400


def _cleaned(desk, **arguments):
    planned = desk.store.prune(dry_run=True, **arguments)
    assert desk.store.prune(**arguments) == planned
    return [(removal.kind, removal.name) for removal in planned]


def test_what_a_killed_upload_leaves_goes_at_once_and_a_running_one_stays(desk):
    def upload(say):
        desk.store.uploads.reserve().grow_to(1000)
        (upload := desk.store.uploads.begin()).write(bytes(100_000))
        say(upload.size)
        signal.raise_signal(signal.SIGKILL)

    desk.store.close()  # a connection must not cross a fork
    assert in_child(upload) == (-signal.SIGKILL, ["100000"])
    left = desk.temporaries()
    (running := desk.layout.scratch.new_path()).touch()
    assert (len(left), desk.layout.scratch.reserved()) == (2, 0)
    assert sorted(_cleaned(desk)) == sorted(("tmp", path.name) for path in left)
    assert (desk.temporaries(), desk.layout.keys("blobs")) == ([running], [])


def test_another_machines_temporaries_go_after_an_hour_and_ours_are_renewed(desk):
    young, old = (desk.layout.root / "tmp" / f"{'0' * 12}-1-{name}" for name in ("young", "old"))
    for path, age in [(young, 3000), (old, 4000), (ours := desk.layout.scratch.new_path(), 4000)]:
        path.mkdir()
        (path / "file").touch()
        make_older(path, age)
    desk.layout.scratch.renew()
    assert _cleaned(desk) == [("tmp", old.name)]
    assert set(desk.temporaries()) == {young, ours}


def test_a_server_that_gets_its_old_pid_back_does_not_keep_its_old_temporaries(desk, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr("trtcache.store.disk.scratch._RUN_ID", "00000000")
        claim = desk.layout.scratch.reserve(1000)
    assert desk.layout.scratch.reserved() == 0
    assert _cleaned(desk) == [("tmp", claim.name)]


def test_an_upload_goes_after_a_week_unless_a_job_needs_it(desk):
    unused, young = desk.put_blob(b"unused"), desk.put_blob(b"young")
    desk.submit(order := Order())
    for digest, days in [(unused, 8), (young, 6), (order.request().model, 9)]:
        make_older(desk.layout.blob(digest), days * DAY)
        desk.directory.inventory.refresh("blobs", desk.layout.blob(digest).name)
    assert _cleaned(desk) == [("blobs", desk.layout.blob(unused).name)]


def test_an_ended_job_goes_after_a_week_or_when_there_are_too_many(desk, monkeypatch):
    waiting, old, older, young = keys = [desk.submit(Order()).key for _ in range(4)]
    for key, days in zip(keys, [30, 6, 8, 1], strict=True):
        if key != waiting:
            desk.service.delete(key)
        make_older(desk.layout.job(key), days * DAY)
    assert _cleaned(desk) == [("jobs", older)]
    monkeypatch.setattr(cleaning, "MAX_ENDED_JOBS", 1)
    assert _cleaned(desk) == [("jobs", old)]
    assert set(desk.listed()) == {waiting, young}


def test_the_spool_is_emptied_after_ten_minutes(desk):
    old, young = (desk.build(Order(), use_static_engine=False).key for _ in range(2))
    make_older(path := next(desk.directory.spool.folder.glob(f"{old}-*")), 601)
    with pytest.raises(EngineNotKeptError):
        desk.engine(old)
    assert _cleaned(desk) == [("spool", path.name)]
    assert desk.engine(young)


def test_what_was_set_aside_goes_after_a_week_with_its_labels(desk):
    key = desk.build(Order(), labels={"a": "1"}).key
    flip(desk.layout.entry(key) / engine_name(key))
    with pytest.raises(NotFoundError):
        desk.service.record(key)
    assert _cleaned(desk) == []
    make_older(desk.layout.item("damaged", key), 8 * DAY)
    assert _cleaned(desk) == [("damaged", key)]
    assert not desk.layout.labels(key).exists()


def test_unused_for_spares_what_was_used_since(desk):
    unused, used, pinned = orders = [Order() for _ in range(3)]
    for order in orders:
        make_older(desk.layout.entry(desk.build(order).key), 2 * DAY)
        desk.directory.inventory.refresh("engines", order.key)
    desk.service.pin(pinned.key)
    desk.engine(used.key)
    assert _cleaned(desk, unused_for=DAY) == [("engines", unused.key)]


def test_a_newer_format_is_refused_and_untouched(folder):
    (folder / "cache" / "v2").mkdir(parents=True)
    before = (folder / "cache").stat().st_mtime_ns
    with pytest.raises(UnavailableError, match=r"format v2.*Upgrade"), Desk(folder):
        pass
    assert (os.listdir(folder / "cache"), (folder / "cache").stat().st_mtime_ns) == (["v2"], before)  # noqa: PTH208

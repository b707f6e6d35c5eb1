"""Promise 2 on a disk that fails: a clear error, nothing left behind, and the retry works."""

import errno

import pytest

from tests.support.desk import Desk, Order
from tests.support.steps import fail_at, stepping, thinned
from tests.support.stories import STORIES, open_desk, scenes
from trtcache.errors import TrtcacheError
from trtcache.support.durable import disk_error

FAULTS = [(errno.ENOSPC, True, "cache_full"), (errno.EIO, False, "unavailable")]


@pytest.mark.parametrize(("number", "lasting", "code"), FAULTS, ids=["stays full", "fails once"])
@pytest.mark.parametrize("story", STORIES)
def test_a_fault_at_every_step(folder, story, number, lasting, code):
    actions = ["write", "fsync", "rename", "sqlite", *(["mkdir"] if lasting else [])]
    for scene in scenes(folder, story):
        for step in thinned(scene.steps, *actions):
            print(step)
            with open_desk(scene.copy()) as desk:
                with stepping(fail_at(step.number, number, lasting=lasting)) as steps:
                    error = _error_of(scene.act, desk)
                assert steps[step.number].action == step.action
                assert error.code == code if error else scene.act.holds(desk)
                assert desk.temporaries() == list(desk.directory.spool.folder.glob("*.partial")) == []
                scene.assert_nothing_is_lost(desk)
                scene.retry(desk)


def _error_of(act, desk):
    """As the routes and the commands report it. To them, any other exception is a crash."""
    try:
        act.do(desk)
    except OSError as error:
        return disk_error(error)
    except TrtcacheError as error:
        return error
    return None


def test_a_request_that_the_disk_refuses_leaves_no_upload(desk):
    def no_room_for_jobs(step):
        if step.action == "rename" and step.path.parent == desk.layout.jobs:
            raise OSError(errno.ENOSPC, "full")

    with stepping(no_room_for_jobs), pytest.raises(OSError, match="full"):
        desk.submit(Order("int8"))
    assert desk.layout.keys("blobs") == []


def test_a_failure_that_the_disk_would_not_take_is_recorded_later(desk):
    key = desk.submit(Order()).key
    with stepping(fail_at(0, errno.ENOSPC, lasting=True)):
        desk.work()
    assert (desk.service.runner.job(key).status, desk.listed(status="failed")) == ("failed", [])
    desk.work()
    assert (desk.listed(status="failed"), desk.builds) == ([key], 0)


def test_a_hit_stands_if_its_upload_cannot_be_kept(desk):
    def no_syncs(step):
        if step.action == "fsync":
            raise OSError(errno.ENOSPC, "full")

    desk.build(order := Order())
    with stepping(no_syncs):
        assert desk.submit(order).cached


def test_on_a_full_disk_the_service_starts_hits_go_on_and_prune_makes_room(folder):
    def full(step):
        if step.action in ("write", "sqlite"):
            raise OSError(errno.ENOSPC, "full")

    old, new = Order(), Order()
    with Desk(folder) as desk:
        desk.padding = 100_000
        desk.build(old)
        desk.build(new)
    with stepping(full), Desk(folder, max_size=150_000) as desk:
        desk.space.announce_limit()
        assert desk.submit(new, upload=False).cached
        desk.store.prune()
        assert desk.listed() == desk.layout.keys("engines") == [new.key]
    with Desk(folder) as desk:
        desk.assert_tidy()


def test_a_full_spool_is_named(desk):
    def full(step):
        if step.path and step.path.is_relative_to(desk.directory.spool.folder):
            raise OSError(errno.ENOSPC, "full")

    with stepping(full), pytest.raises(TrtcacheError, match="TMPDIR") as caught:
        desk.build(Order(use_static_engine=False))
    assert caught.value.code == "cache_full"

"""The order of the queue, its limits, and which process runs a job."""

from contextvars import copy_context

import pytest

from tests.support.desk import Desk, Order, desk, folder
from trtcache.errors import QueueFullError
from trtcache_service import logs

__all__ = ["desk", "folder"]


def _submit(desk, caller):
    def submit():
        logs.context.set({"token": caller})
        return desk.submit(Order()).key

    return copy_context().run(submit)


def test_callers_take_turns(desk):
    backlog = [_submit(desk, "bulk") for _ in range(5)]
    urgent = [_submit(desk, "release") for _ in range(2)]
    expected = [*backlog[:2], urgent[0], backlog[2], urgent[1], *backlog[3:]]
    assert [desk.service.record(key).queue_position for key in expected] == list(range(1, 8))
    desk.work()
    assert desk.listed()[::-1] == expected
    assert desk.service.record(urgent[0]).queue_position is None


def test_a_stream_of_new_callers_does_not_starve_a_backlog(desk):
    backlog = [_submit(desk, "bulk") for _ in range(3)]
    for number in range(8):
        _submit(desk, f"caller-{number}")
        desk.work(jobs=1)
    assert [desk.service.record(key).status for key in backlog] == ["ready"] * 3


def test_one_token_cannot_take_the_whole_queue(folder):
    with Desk(folder, max_queue=5) as desk:
        for _ in range(4):
            _submit(desk, "bulk")
        with pytest.raises(QueueFullError, match="'bulk' has 4 of the 5 places"):
            _submit(desk, "bulk")
        _submit(desk, "release")
        with pytest.raises(QueueFullError, match="the limit is 5"):
            _submit(desk, "third")


def test_a_job_is_left_to_a_server_that_has_its_target_for_as_long_as_that_one_lives(folder):
    with Desk(folder) as other:
        older = [it.model_copy(update={"version": "0.9.0.1"}) for it in other.service.targets()]
        other.service.builders.targets = older.copy
        with Desk(folder) as owner:
            owner.submit(Order())
            other.work()
            assert other.builds == 0
        other.work()
        assert other.builds == 1


def test_an_entry_with_more_labels_than_the_limit_still_hits(desk):
    key = desk.build(order := Order()).key
    desk.store.entries.merge_labels(key, labels := {f"label{number}": "1" for number in range(3000)})
    assert desk.submit(order, labels={"label0": "2"}).labels == labels | {"label0": "2"}

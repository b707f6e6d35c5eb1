"""The order of the queue, its limits, and which process runs a job."""

import threading
from contextvars import copy_context
from unittest.mock import patch

import pytest

from tests.support.desk import Desk, Order, desk, folder
from trtcache.errors import QueueFullError
from trtcache.parts import Part
from trtcache.store.job import PartitionResult
from trtcache.store.manifests import StoredPart
from trtcache.support.checksums import FileDigest
from trtcache_service import logs
from trtcache_service.jobs.local import runner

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


def test_a_model_that_is_split_while_the_server_drains_gets_its_parts(folder):
    def split_slowly(settings, job, folder, is_wanted):
        started.set()
        assert closing.wait(60)
        (path := folder / "part-0.onnx").write_bytes(part.files["model"])
        described = Part(index=0, kind="engine", nodes=[], node_count=3, inputs=[], outputs=[])
        return PartitionResult(
            [StoredPart(part=described, request=part.request())], {path.name: FileDigest.of_file(path)}, [], 0
        )

    part, started, closing = Order(), threading.Event(), threading.Event()
    desk = Desk(folder)
    del desk.service.runner._wake_dispatcher
    close = desk.service.runner.close
    with patch.object(runner, "run_in_worker", split_slowly), desk.service:
        key = desk.submit(Order(partition=True)).key
        assert started.wait(60)
        desk.service.reader.uses_child = True
        desk.service.runner.drain(60)
        desk.service.runner.close = lambda: (closing.set(), close())
    with Desk(folder) as restarted:
        restarted.work()
        assert restarted.service.record(key).status == "ready"

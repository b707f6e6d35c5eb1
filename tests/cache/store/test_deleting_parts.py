"""What becomes of the parts of a partitioned model that is deleted."""

from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from tests.support.desk import Order
from tests.support.stories import partition
from trtcache.errors import InUseError, NotReadyError


def _statuses(desk, keys):
    return [desk.service.record(key).status for key in keys]


def test_only_the_builds_that_nothing_else_wants_are_cancelled(desk):
    built, own, pinned, shared = (Order() for _ in range(4))
    desk.build(built)
    first, parts = partition(desk, built, own, pinned, shared)
    second, _ = partition(desk, shared)
    desk.service.pin(parts[2])
    desk.service.delete(first)
    assert _statuses(desk, parts) == ["ready", "cancelled", "queued", "queued"]
    desk.service.delete(second)
    assert _statuses(desk, parts) == ["ready", "cancelled", "queued", "cancelled"]
    desk.work()
    assert _statuses(desk, parts) == ["ready", "cancelled", "ready", "cancelled"]
    assert desk.builds == 2


def test_a_part_that_was_asked_for_by_itself_goes_on(desk):
    desk.submit(before := Order())
    whole, parts = partition(desk, before, after := Order())
    desk.submit(after)
    desk.service.delete(whole)
    assert _statuses(desk, parts) == ["queued", "queued"]


def test_cancelling_a_model_stops_its_own_parts_and_removes_nothing(desk):
    built, own, shared = (Order() for _ in range(3))
    desk.build(built)
    whole, parts = partition(desk, built, own, shared)
    other, _ = partition(desk, shared)
    assert desk.service.cancel(whole).status == "cancelled"
    assert _statuses(desk, parts) == ["ready", "cancelled", "queued"]
    with pytest.raises(InUseError, match="Other requests also wait"):
        desk.service.cancel(other)
    with pytest.raises(NotReadyError, match="No engine is coming"):
        desk.service.pin(whole)


def test_one_of_a_pin_of_a_model_and_a_delete_of_its_part_is_refused(desk, monkeypatch):
    whole, (part,) = partition(desk, Order())
    desk.work()
    remove = desk.directory.remove_entry
    with ThreadPoolExecutor() as pool:
        pinning = []

        def pin_meanwhile(key):
            pinning.append(pool.submit(desk.service.pin, whole))
            wait(pinning, timeout=0.2)
            return remove(key)

        monkeypatch.setattr(desk.directory, "remove_entry", pin_meanwhile)
        desk.service.delete(part)
    assert isinstance(pinning[0].exception(), NotReadyError)

"""Nodes that die, stall or cross each other in the middle of a change."""

from concurrent.futures import ThreadPoolExecutor
from types import NoneType

import pytest

from tests.fleet.bucket_nodes import refusal
from tests.support.desk import Order
from trtcache.errors import InUseError, NotFoundError
from trtcache.store.bucket import leases as leases
from trtcache.store.bucket.uses import use_name
from trtcache.store.outage import BucketDownError

pytestmark = pytest.mark.fleet


def test_the_guard_of_a_dead_node_holds_until_it_has_expired(fleet, monkeypatch):
    node = fleet.node()
    key = node.build(Order()).key
    fleet.write("locks/references", b"of a node that was killed")
    monkeypatch.setattr(leases, "_WAIT_SECONDS", 0.01)
    with pytest.raises(BucketDownError, match="Another node"):
        node.service.pin(key)
    assert fleet.names("pins/") == []
    monkeypatch.setattr(leases, "_LIFETIME_SECONDS", -5)
    node.service.pin(key)
    assert (fleet.names("pins/"), fleet.names("locks/")) == ([f"pins/{key}"], [])


def test_one_of_a_delete_and_a_pin_at_the_same_moment_is_refused(fleet):
    first, second = fleet.node(), fleet.node()
    key = first.build(Order()).key
    with ThreadPoolExecutor() as pool:
        delete, pin = pool.submit(first.service.delete, key), pool.submit(second.service.pin, key)
    outcome = type(delete.exception()), type(pin.exception()), second.listed(), fleet.names("pins/")
    assert outcome in [(InUseError, NoneType, [key], [f"pins/{key}"]), (NoneType, NotFoundError, [], [])]


def test_a_node_that_stalls_past_its_guard_changes_nothing(fleet, monkeypatch):
    slow, other = fleet.node(), fleet.node()
    key = slow.build(Order()).key

    def stall_until_another_has_pinned():
        for objects in (slow.tier.objects, other.tier.objects):
            monkeypatch.setattr(objects, "now", lambda now=objects.now: now() + leases._LIFETIME_SECONDS + 2)
        other.service.pin(key)
        return True

    with pytest.raises(BucketDownError, match="took too long"):
        slow.tier.remove_entry(key, stall_until_another_has_pinned)
    assert (other.listed(), other.engine(key), fleet.names("locks/")) == ([key], slow.engine(key), [])


def test_a_release_that_arrives_late_leaves_the_next_holders_guard(fleet):
    node = fleet.node()

    def be_overtaken(request):
        if request.method == "DELETE":  # as after a first try whose answer was lost
            fleet.write("locks/references", b"the next holder's")

    with node.intercepted(be_overtaken), node.tier.bucket.leases.holding(leases.REFERENCES):
        pass
    assert fleet.names("locks/") == ["locks/references"]


def test_a_guard_is_released_where_a_delete_takes_no_condition(fleet):
    node = fleet.node()

    def refuse(request):
        return refusal(501, "NotImplemented") if request.method == "DELETE" and "If-Match" in request.headers else None

    with node.intercepted(refuse), node.tier.bucket.leases.holding(leases.REFERENCES):
        assert fleet.names("locks/") == ["locks/references"]
    assert fleet.names("locks/") == []


def test_a_delete_reads_the_aliases_before_it_holds_up_other_nodes(fleet):
    first, second = fleet.node(), fleet.node()
    aliased, key = (first.build(Order()).key for _ in range(2))
    first.service.aliases.set("detector", [aliased])
    with second.requests() as calls:
        assert second.tier.remove_entry(key)
    names = [params.get("Key", "").rpartition("/")[2] for _, params in calls]
    assert "alias.json" in names
    assert "alias.json" not in names[names.index(leases.REFERENCES) :]


def test_a_use_is_marked_without_waiting_for_a_guard_but_a_claim_waits(fleet, monkeypatch):
    uses, key = fleet.node().tier.bucket.uses, "a" * 64
    fleet.write(f"locks/{key}", b"of a node that prunes it, or was killed")
    monkeypatch.setattr(leases, "_WAIT_SECONDS", 0.01)
    uses.note("blobs", key)
    uses.flush()  # on the thread that follows other nodes' deletes
    assert fleet.names("uses/") == [use_name("blobs", key)]
    with pytest.raises(BucketDownError, match="Another node"):
        uses.claim("blobs", key)

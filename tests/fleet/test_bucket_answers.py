"""Answers that Amazon S3, other servers and proxies give, and SeaweedFS does not."""

from functools import partial

import pytest

from tests.fleet.bucket_nodes import refusal
from tests.support.desk import Order
from tests.support.server import eventually
from trtcache.errors import NotFoundError, UnavailableError
from trtcache.store.bucket import breaker, objects
from trtcache.store.outage import BucketDownError
from trtcache.support.retry import Backoff

pytestmark = pytest.mark.fleet


@pytest.fixture(autouse=True)
def _without_pauses(monkeypatch):
    monkeypatch.setattr(objects, "_CONFLICT_BACKOFF", Backoff(0.001, 0.001))
    monkeypatch.setattr(objects, "_CONFLICT_SECONDS", 0.3)
    monkeypatch.setattr(breaker, "_PROBE_SECONDS", 0.01)


def test_a_proxy_with_no_server_behind_it_is_an_outage_and_not_an_empty_bucket(fleet):
    node, order = fleet.node(), Order()
    key = node.build(order).key
    engine, tier = node.engine(key), node.tier
    for ask in (tier.bucket.pins, partial(tier.mirror.refresh, key), partial(tier.objects.delete, "anything")):
        with node.intercepted(lambda _: (404, b"404 page not found")):
            with pytest.raises(BucketDownError, match="No S3 server"):
                ask()
            assert node.submit(order).cached
            assert node.engine(key) == engine
        eventually(lambda: not tier.objects.breaker.is_tripped)
    assert node.listed() == [key]


def test_a_conflict_that_nobody_won_is_tried_again(fleet):
    node, conflicts = fleet.node(), [refusal(409, "ConditionalRequestConflict")] * 2
    with node.intercepted(lambda request: conflicts.pop() if conflicts and request.method == "PUT" else None):
        assert node.tier.objects.put_if("first", b"ours", None)
    assert (fleet.read("first"), conflicts) == (b"ours", [])
    assert not node.tier.objects.put_if("first", b"another's", None)


def test_a_condition_that_never_holds_is_an_error_and_not_a_loop(fleet):
    node, key, refusals = fleet.node(), "a" * 64, [refusal(412, "PreconditionFailed")] * 5000
    node.store.entries.merge_labels(key, {"a": "1"})

    def refuse(request):
        return refusals.pop() if refusals and "If-Match" in request.headers else None

    with node.intercepted(refuse):
        with pytest.raises(BucketDownError, match="conditional put"):
            node.store.entries.merge_labels(key, {"b": "2"})
        fleet.delete("bucket.json")
        with pytest.raises(UnavailableError, match="conditional put"):
            node.tier.bucket.identify()
    assert fleet.names("locks/") == fleet.names("bucket.json") == []


def test_a_delete_reaches_a_node_whose_writes_are_refused(fleet):
    first, second = fleet.node(), fleet.node()
    key = first.build(Order()).key
    second.engine(key)
    with second.intercepted(lambda request: refusal(403, "QuotaExceeded") if request.method == "PUT" else None):
        with pytest.raises(BucketDownError, match="QuotaExceeded"):
            second.store.entries.merge_labels(key, {"a": "1"})
        first.service.delete(key)
        second.run_periodic_tasks()
        with pytest.raises(NotFoundError):
            second.service.record(key)


def test_keys_that_may_not_list_take_nothing_for_absent(fleet):
    """Amazon S3 then answers 403 for an object that is not there."""
    node = fleet.node()
    with node.intercepted(lambda _: refusal(403, "AccessDenied")), pytest.raises(BucketDownError, match="may list"):
        node.submit(Order())
    assert node.store.jobs.all() == []

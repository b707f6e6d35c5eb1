"""A bucket that asks for fewer requests is neither down nor refusing the keys."""

import hashlib
import os
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.fleet.bucket_nodes import refusal
from tests.support.desk import Order
from tests.support.server import eventually
from trtcache.store.bucket import breaker, objects, throttling, transfers, uses
from trtcache.store.bucket import leases as leases
from trtcache.store.bucket.bucket import Bucket
from trtcache.store.outage import BucketDownError
from trtcache.support.checksums import FileDigest
from trtcache.support.retry import Backoff

pytestmark = pytest.mark.fleet

SLOW_DOWN = refusal(503, "SlowDown")
THROTTLES = [
    SLOW_DOWN,
    refusal(429, "TooManyRequests"),
    (429, b""),
    refusal(503, "SlowDownWrite"),
    refusal(400, "Throttling"),
]


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr(throttling, "_BACKOFF", Backoff(0.001, 0.01))
    monkeypatch.setattr(breaker, "_PROBE_SECONDS", 0.01)


@pytest.fixture
def impatient(fleet, monkeypatch):
    """A node that soon gives up on a throttled call."""
    monkeypatch.setattr(objects, "_THROTTLED_SECONDS", 0.1)
    return fleet.node("impatient")


def each_call(times, answer):
    """Gives the answer to the first tries of every call."""
    tries = Counter()

    def throttle(request):
        tries[call := request.headers["amz-sdk-invocation-id"]] += 1
        return answer if tries[call] <= times else None

    return throttle


@pytest.mark.parametrize("answer", [*THROTTLES[:4], refusal(503, "ServiceUnavailable")])
def test_throttled_calls_are_tried_until_they_are_taken(fleet, answer):
    node, other = fleet.node(), fleet.node()
    with node.intercepted(each_call(3, answer)):
        key = node.build(Order()).key
        node.store.entries.merge_labels(key, {"a": "1"})
        node.service.pin(key)
    assert (other.listed(labels=["a=1"]), other.engine(key)) == ([key], node.engine(key))
    assert (fleet.names("pins/"), fleet.names("locks/")) == ([f"pins/{key}"], [])


def test_each_part_of_a_large_file_is_tried_again(fleet, tmp_path):
    node, data = fleet.node(), os.urandom(transfers._PART_BYTES + 1000)
    (tmp_path / "sent").write_bytes(data)
    digest = FileDigest(size=len(data), sha256=hashlib.sha256(data).hexdigest())
    with node.intercepted(each_call(3, SLOW_DOWN)):
        transfers.upload(node.tier.objects, "large", tmp_path / "sent", digest)
        assert transfers.download(node.tier.objects, "large", tmp_path / "fetched", digest)
    assert (tmp_path / "fetched").read_bytes() == fleet.read("large") == data


@pytest.mark.parametrize("answer", THROTTLES)
def test_lasting_throttling_is_called_that_and_trips_no_breaker(impatient, answer):
    bucket = impatient.tier.objects
    calls = [lambda: bucket.get("a"), lambda: bucket.put("a", b""), lambda: bucket.delete_if("a", '"0"')]
    with impatient.intercepted(lambda _: answer):
        for call in calls + [lambda: bucket.head("a")] * (answer[0] != 400):
            with pytest.raises(BucketDownError, match="is throttling requests"):
                call()
            assert not bucket.breaker.is_tripped


@pytest.mark.parametrize("call", ["get", "head"])
def test_a_lasting_503_is_an_outage_which_ends_once_the_bucket_only_throttles(impatient, call):
    bucket, answers = impatient.tier.objects, [(503, b"no healthy upstream")]
    with impatient.intercepted(lambda _: answers[-1]):
        with pytest.raises(BucketDownError, match="fails with 503"):
            getattr(bucket, call)("a")
        assert bucket.breaker.is_tripped
        answers.append(SLOW_DOWN)
        eventually(lambda: not bucket.breaker.is_tripped, 20)


def test_a_node_starts_and_serves_its_hits_while_it_is_throttled(fleet, impatient, monkeypatch):
    engine = impatient.engine(impatient.build(order := Order()).key)
    with impatient.intercepted(lambda _: SLOW_DOWN):
        assert impatient.submit(order, upload=False).cached
        assert impatient.engine(order.key) == engine
        monkeypatch.setattr(Bucket, "identify", lambda _: impatient.tier.objects.get("bucket.json"))
        assert fleet.node("impatient").engine(order.key) == engine


def test_no_write_is_tried_again_after_its_guards_deadline_but_the_guard_is_released(fleet, monkeypatch):
    node, tries = fleet.node(), Counter()
    bucket, held = node.tier.objects, node.tier.bucket.leases

    def throttle(request):
        if request.method == "PUT" and request.url.endswith("/late"):
            monkeypatch.setattr(bucket, "now", lambda now=bucket.now: now() + leases._WRITE_DEADLINE_SECONDS + 2)
        elif request.method != "DELETE":
            return None
        tries[request.method] += 1
        return SLOW_DOWN if tries[request.method] <= 3 else None

    with node.intercepted(throttle), pytest.raises(BucketDownError, match="throttling"):  # noqa: SIM117
        with held.holding("outer"), held.holding("inner"):
            bucket.put("late", b"")
    assert (tries["PUT"], fleet.names("late"), fleet.names("locks/")) == (1, [], [])


def test_a_wait_that_the_server_asks_for_is_kept_to_within_the_limit():
    def pause(seconds):
        return throttling.next_pause({"ResponseMetadata": {"HTTPHeaders": {"retry-after": seconds}}}, 1, {}, 8)

    assert (2 <= pause("2") < 3, pause("60"), pause("soon") < 1) == (True, None, True)


def test_nodes_share_a_bucket_that_limits_the_writes_to_each_key(fleet, monkeypatch):
    """As Cloudflare R2 does, with its second shortened to a twentieth."""
    monkeypatch.setattr(throttling, "_BACKOFF", Backoff(0.001, 0.1))
    nodes, written, refused = [fleet.node(), fleet.node()], {}, []
    key = nodes[0].build(Order()).key

    def limit(request):
        if request.method in ("PUT", "DELETE"):
            if time.monotonic() < written.get(request.url, 0) + 0.05:
                refused.append(request.url)
                return refusal(429, "TooManyRequests")
            written[request.url] = time.monotonic()
        return None

    def work(number):
        nodes[number].tier.bucket.uses.claim("blobs", key)
        for label in "ab":
            nodes[number].store.entries.merge_labels(key, {f"{label}{number}": "1"})
        nodes[number].service.pin(key)

    with nodes[0].intercepted(limit), nodes[1].intercepted(limit), ThreadPoolExecutor() as pool:
        list(pool.map(work, range(2)))
    assert fleet.node().service.record(key).labels.keys() >= {"a0", "a1", "b0", "b1"}
    assert (bool(refused), fleet.names("pins/"), fleet.names("locks/")) == (True, [f"pins/{key}"], [])


def test_a_node_that_waits_for_a_guard_leaves_the_keys_writes_to_its_holder(fleet, monkeypatch):
    node = fleet.node()
    fleet.write("locks/references", b"another node's")
    monkeypatch.setattr(leases, "_WAIT_SECONDS", 0.5)
    with node.requests() as calls, pytest.raises(BucketDownError, match="Another node"):  # noqa: SIM117
        with node.tier.bucket.leases.holding(leases.REFERENCES):
            pass
    assert [name for name, _ in calls].count("PutObject") == 1


def test_slow_marks_of_use_do_not_hold_up_the_thread_that_follows_other_nodes(fleet, monkeypatch):
    node = fleet.node()
    marks, clock = node.tier.bucket.uses, [0]
    monkeypatch.setattr(uses, "time", type("Clock", (), {"monotonic": lambda: clock[0], "time": time.time}))
    for number in range(30):
        marks.note("blobs", f"{number:064x}")
    with node.intercepted(lambda _: clock.__setitem__(0, uses._FLUSH_SECONDS + 1)):
        marks.flush()
    assert 0 < len(fleet.names("uses/")) <= uses._THREADS
    marks.flush()
    assert len(fleet.names("uses/")) == 30

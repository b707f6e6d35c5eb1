"""Promise 6 where the model in test_6_model.py does not reach: races, and the real server."""

import socket
import threading

import pytest
from onnx import helper

from tests.support import models
from tests.support.desk import Desk, Order
from tests.support.server import Server, problem
from tests.support.steps import stepping
from trtcache.errors import BlobMissingError, CacheFullError
from trtcache.store.kinds import KINDS
from trtcache.store.upkeep.eviction import Eviction
from trtcache_service.build.model import feeds


def test_a_pin_that_comes_after_the_choice_still_holds(desk):
    key = desk.build(Order()).key
    eviction = Eviction(desk.directory)
    victim = next(eviction.least_used("engines"))
    desk.service.pin(key)
    assert not eviction.remove(victim)
    assert desk.engine(key)


def test_nothing_is_evicted_between_keeping_an_upload_and_its_job(folder):
    with Desk(folder) as desk, Desk(folder) as other:
        pruning = threading.Thread(target=other.store.prune, kwargs={"unused_for": 0})

        def prune_before_the_job(step):
            if step.action == "rename" and step.path.parent == desk.layout.jobs:
                pruning.start()
                pruning.join(0.3)

        with stepping(prune_before_the_job):
            key = desk.submit(Order()).key
        pruning.join()
        desk.work()
        assert desk.service.record(key).status == "ready"


def test_a_second_upload_does_not_take_a_blob_from_under_its_job(desk, monkeypatch):
    order, real = Order(), desk.store.uploads.is_intact

    def overtaken(digest):
        monkeypatch.undo()
        answer = real(digest)
        desk.submit(order)
        return answer

    (upload := desk.store.uploads.begin()).write(order.files["model"])
    monkeypatch.setattr(desk.store.uploads, "is_intact", overtaken)
    desk.store.uploads.prepare(upload)
    upload.close()
    desk.work()
    assert desk.service.record(order.key).status == "ready"


def test_data_that_is_evicted_while_it_is_checked_is_asked_for_again(desk, monkeypatch):
    order, real = Order("int8"), feeds.open_feed
    _, data = map(desk.put_blob, order.files.values())
    monkeypatch.setattr(feeds, "open_feed", lambda path, *rest: (path.unlink(), real(path, *rest))[1])
    with pytest.raises(BlobMissingError, match=data):
        desk.submit(order, upload=False)


def test_an_upload_for_a_request_to_come_outlasts_an_old_engine(folder):
    with Desk(folder, max_size=100_000) as desk:
        desk.padding = 30_000
        desk.build(Order())
        first = desk.put_blob(bytes(40_000))
        desk.put_blob(bytes(40_001))
        assert (desk.store.uploads.size(first), desk.listed()) == (40_000, [])


def test_an_engine_may_take_the_room_of_its_own_model(folder):
    with Desk(folder, max_size=100_000) as desk:
        desk.padding = 25_000
        old, order = desk.build(Order()), Order()
        order.files["validation_data"] = bytes(50_000)
        new = desk.build(order).key
        assert desk.listed() == [new, old.key]
        assert desk.space.used() <= 100_000


@pytest.mark.parametrize("size", [60_000, 100_000])
def test_an_engine_that_cannot_fit_fails_and_evicts_nothing(folder, size):
    with Desk(folder, max_size=100_000) as desk:
        key = desk.build(Order()).key
        desk.padding = 40_000
        desk.service.pin(pinned := desk.build(Order()).key)
        desk.padding = size
        with pytest.raises(CacheFullError, match="--max-size"):
            desk.build(Order())
        assert (desk.listed(status="ready"), desk.temporaries()) == ([pinned, key], [])


def test_an_engine_that_comes_back_from_the_spool_makes_room(folder):
    with Desk(folder, max_size=100_000) as desk:
        desk.padding = 50_000
        desk.build(Order())
        desk.build(order := Order(), use_static_engine=False)
        assert desk.submit(order, upload=False).engine.kept
        assert desk.listed() == [order.key]


def _wide():
    """Its engine is larger than a socket's buffers."""
    nodes = [helper.make_node("MatMul", ["x", "w"], ["y"])]
    shape = [1, 1500]
    return models.model(
        nodes, [models.tensor("x", shape)], [models.tensor("y", shape)], [models.weight("w", 1500, 1500)]
    )


def _connect(server, request):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.settimeout(120)
    connection.connect((server.client.base_url.host, server.client.base_url.port))
    connection.sendall(f"{request}\r\nHost: localhost\r\nConnection: close\r\n\r\n".encode())
    with connection:
        return connection.makefile("rb")


def test_a_server_keeps_to_its_size_and_its_queue(tmp_path):
    with Server(tmp_path, "--max-size", "12MB", "--max-queue", "1") as server:
        with server.held_build() as post:
            waiting = post(wait=0).json()
            refused = server.post(models.dense())
            assert "--max-queue" in problem(refused, 429, "queue_full")
            assert int(refused.headers["Retry-After"]) > 0
            assert post(wait=0).status_code == 202
            server.client.delete(f"/engines/{waiting['key']}")

        pinned, large = server.build(models.dense()), server.build(_wide())
        assert server.client.put(f"/engines/{pinned['key']}/pin").status_code == 204
        assert "pinned" in problem(server.client.delete(f"/engines/{pinned['key']}"), 409, "in_use")

        with _connect(server, f"PUT /blobs/{models.digest(b'')} HTTP/1.1\r\nContent-Length: 12000000") as answer:
            assert answer.readline().startswith(b"HTTP/1.1 507")  # and no byte of the body was sent
        assert server.entry(large).exists()

        with _connect(server, f"GET /engines/{large['key']}/blob HTTP/1.1") as download:
            assert download.readline().startswith(b"HTTP/1.1 200")
            data = bytes(8_000_000)
            assert server.client.put(f"/blobs/{models.digest(data)}", content=data).status_code == 201
            problem(server.get(large), 404, "not_found")
            engine = download.read().partition(b"\r\n\r\n")[2]
        assert models.digest(engine) == f"sha256:{large['engine']['sha256']}"

        assert server.get(pinned).json()["pinned"]
        stats = server.client.get("/stats").json()
        assert (stats["evictions"], stats["reserved"]) == (1, 0)
        assert stats["size"] == sum(path.stat().st_size for path in server.files(*KINDS)) <= 12_000_000
        assert server.client.delete(f"/engines/{pinned['key']}/pin").status_code == 204
        assert server.client.delete(f"/engines/{pinned['key']}").status_code == 204

"""Large downloads, uploads that stall, and answers that are given again."""

import asyncio
import hashlib
import os
import socket
import time

import httpx
import pytest
from onnx import helper
from starlette.requests import Request

from tests.support import models
from tests.support.server import Server, eventually, problem
from trtcache_service.api import downloads
from trtcache_service.engines.files import OpenFile


def _large_model():
    """Its engine, of 32 MB, is more than the sockets' buffers hold."""
    nodes = [helper.make_node("MatMul", ["x", "w"], ["y"])]
    return models.model(
        nodes, [models.tensor("x", [4, 2048])], [models.tensor("y", None)], [models.weight("w", 2048, 4096)]
    )


def _drop_from_page_cache(path):
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def test_a_large_engine_arrives_whole_and_in_ranges_from_memory_and_from_disk(server):
    record = server.build(_large_model())
    whole = server.get(record, "blob").content
    assert hashlib.sha256(whole).hexdigest() == record["engine"]["sha256"]
    for text, part in {
        "4097-": whole[4097:],
        "1-5000001": whole[1:5000002],
        "-3000000": whole[-3000000:],
        "0-0": whole[:1],
        f"9-{10**20}": whole[9:],
    }.items():
        _drop_from_page_cache(next(server.entry(record).glob("*.engine")))
        response = server.get(record, "blob", headers={"Range": f"bytes={text}"})
        assert (response.status_code, response.content == part) == (206, True), text
        assert response.headers["content-range"].endswith(f"/{len(whole)}")
    for ignored in ("bytes=5-1", "bytes=0-1,4-5", "lines=1-2", "bytes=-"):
        assert server.client.head(record["links"]["blob"], headers={"Range": ignored}).status_code == 200
    assert str(len(whole)) in problem(
        server.get(record, "blob", headers={"Range": "bytes=-0"}), 416, "range_not_satisfiable"
    )


@pytest.mark.parametrize("damage", ["overwritten", "cut"])
def test_an_engine_damaged_under_a_download_never_arrives_whole(server, damage):
    record = server.build(_large_model())
    with server.client.stream("GET", record["links"]["blob"]) as response:
        with next(server.entry(record).glob("*.engine")).open("r+b") as file:
            file.seek(30_000_000)
            file.truncate() if damage == "cut" else file.write(b"damage")
        with pytest.raises(httpx.TransportError):
            response.read()
    problem(server.get(record, "blob"), 404, "not_found")


def test_pages_that_are_not_in_memory_are_read_off_the_event_loop(tmp_path):
    (path := tmp_path / "engine").write_bytes(data := os.urandom(5 << 20))

    def bodies():
        sent = []

        async def send(message):
            sent.append(message.get("body", b""))

        request = Request({"type": "http", "method": "GET", "headers": []})
        response = downloads.download(request, OpenFile(path.open("rb"), "engine", "0" * 64), "text/plain")
        asyncio.run(response(request.scope, lambda: asyncio.Event().wait(), send))
        assert b"".join(sent) == data
        return [type(body) for body in sent if body]

    assert bodies()[:3] == [memoryview] * 3
    _drop_from_page_cache(path)
    with path.open("rb") as file:
        try:
            os.preadv(file.fileno(), [bytearray(1)], 4 << 20, os.RWF_NOWAIT)
        except BlockingIOError:
            assert bodies()[0] is bytes
        except OSError:
            pytest.skip("this filesystem cannot tell what is in memory")
        else:
            pytest.skip("this filesystem keeps its files in memory")


def test_a_body_that_stalls_is_refused_and_its_room_released(tmp_path):
    with Server(tmp_path, "--idle-timeout", "0.3") as server:
        for line, length, start in (
            (f"PUT /blobs/sha256:{'1' * 64}", 10**6, "abc"),
            ("POST /engines", 100, ""),
            ("POST /engines", 100, "{"),
        ):
            with socket.create_connection(("127.0.0.1", server.client.base_url.port), timeout=60) as connection:
                connection.sendall(
                    f"{line} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n{start}".encode()
                )
                answer = connection.makefile("rb").read()
            assert (answer[:12], b"--idle-timeout" in answer) == (b"HTTP/1.1 408", True)
        assert (server.files("tmp", "blobs"), server.client.get("/stats").json()["reserved"]) == (set(), 0)


def test_a_body_of_no_declared_length_is_stored(server):
    chunks = [os.urandom(1 << 20) for _ in range(5)]
    url = f"/blobs/{models.digest(b''.join(chunks))}"
    assert server.client.put(url, content=iter(chunks)).json()["size"] == 5 << 20


def test_a_repeated_hit_shows_each_change_at_once(server):
    model = models.dense()
    record = server.build(model)

    def hit():
        return server.client.post("/engines", json={"model": models.digest(model)})

    def after_repeats(change):
        time.sleep(0.05)  # an answer is not given again while its files are new
        assert len({(hit().text, server.get(record, "info").text) for _ in range(3)}) == 1
        change()
        return hit()

    assert after_repeats(lambda: server.client.put(f"/engines/{record['key']}/pin")).json()["pinned"] is True
    assert after_repeats(lambda: server.client.delete(f"/engines/{record['key']}/pin")).json()["pinned"] is False
    assert after_repeats(lambda: server.post(model, {"labels": {"a": "1"}})).json()["labels"] == {"a": "1"}
    engine = next(server.entry(record).glob("*.engine"))
    assert after_repeats(lambda: engine.write_bytes(engine.read_bytes()[::-1])).status_code == 202
    eventually(lambda: hit().status_code == 200)
    assert after_repeats(lambda: server.client.delete(f"/engines/{record['key']}")).status_code == 202
    eventually(lambda: hit().status_code == 200)


def test_a_posted_blob_is_answered_with_its_digest(server):
    content = models.as_bytes(models.images(1))
    answers = [server.client.post("/blobs", content=content) for _ in range(2)]
    blob = {"digest": models.digest(content), "size": len(content)}
    assert [(it.status_code, it.json()) for it in answers] == [(201, blob), (200, blob)]
    assert server.client.head(f"/blobs/{blob['digest']}").status_code == 200

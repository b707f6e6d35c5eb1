"""Answers from memory, crowds of equal requests, and many waiting callers, on real servers."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from tests.support import models
from tests.support.desk import flip
from tests.support.server import Server, eventually, problem

# Each reading of a model adds a line to a file, with the pid of the process that read it.
COUNT_READINGS = """
import os, sys
if "--forkserver-socket" in sys.orig_argv or "serve" in sys.orig_argv:
    from trtcache_service.engines import model_reader
    def read(*arguments, real=model_reader._read):
        with open(os.environ["READINGS"], "a") as file:
            print(os.getpid(), file=file)
        return real(*arguments)
    model_reader._read = read
"""


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Two servers on one directory."""
    folder = tmp_path_factory.mktemp("pair")
    (folder / "sitecustomize.py").write_text(COUNT_READINGS)
    path = os.pathsep.join([str(folder), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = {"PYTHONPATH": path, "READINGS": str(folder / "readings"), "OPENBLAS_NUM_THREADS": "1"}
    with (
        Server(folder, "--max-builds", "1", **environment) as one,
        Server(folder, "--max-builds", "1", name="other", **environment) as other,
    ):
        yield one, other


def test_no_answer_outlives_a_change_by_another_process(pair):
    reader, writer = pair
    model = models.dense()
    record, second = writer.build(model), writer.build(models.dense())
    path = f"/engines/{record['key']}"
    writer.client.put("/aliases/rollout", json={"keys": [record["key"]]})

    def answers():
        hit = reader.client.post("/engines", json={"model": models.digest(model)})
        return [hit, *map(reader.client.get, (path, "/aliases/rollout", f"{path}/info"))]

    def after(change):
        time.sleep(0.05)  # An answer is remembered only if its files are a little older than the request.
        assert [it.content for it in answers()] == [it.content for it in answers()]
        change()
        return answers()

    assert all(it.json()["pinned"] for it in after(lambda: writer.client.put(f"{path}/pin"))[:3])
    labelled = after(lambda: writer.post(model, {"labels": {"a": "1"}}))
    assert [it.json()["labels"] for it in labelled[:3]] == [{"a": "1"}] * 3
    moved = after(lambda: writer.client.put("/aliases/rollout", json={"keys": [second["key"]]}))[2]
    assert (moved.json()["key"], moved.headers["etag"]) == (second["key"], '"2"')
    assert after(lambda: flip(next(writer.entry(second).glob("*.engine"))))[2].status_code == 404
    assert after(lambda: flip(next(writer.entry(record).glob("engine_info_*"))))[3].status_code == 404
    writer.client.delete(f"{path}/pin")
    assert after(lambda: writer.client.delete(path))[0].status_code == 202
    reader.get(record, params={"wait": 100})


def test_a_repeated_request_saves_a_damaged_model_again(pair):
    server, model = pair[0], models.dense()
    record = server.build(model, options := {"debug": {"save_model": True}})
    time.sleep(0.05)
    hit = partial(server.client.post, "/engines?wait=100", json={"model": models.digest(model), "options": options})
    assert hit().status_code == hit().status_code == 200
    flip(next(server.cache.glob(f"v1/models/*/{record['key']}/model.onnx")))
    assert (hit().status_code, server.get(record, "model").status_code) == (201, 200)


def test_hits_from_memory_are_counted(pair):
    server, model = pair[0], models.dense()
    server.build(model)
    time.sleep(0.05)
    before = server.client.get("/stats").json()["hits"]
    for _ in range(5):
        assert server.client.post("/engines", json={"model": models.digest(model)}).json()["cached"]
    assert server.client.get("/stats").json()["hits"] >= before + 5


def test_equal_requests_share_one_reading_outside_the_servers(pair):
    (readings := pair[0].folder / "readings").write_text("")
    model = models.dense()
    with ThreadPoolExecutor(24) as pool:
        records = [it.json() for it in pool.map(lambda server: server.post(model), pair * 12)]
    assert {it["status"] for it in records} == {"ready"}
    (reader,) = map(int, readings.read_text().split())
    assert reader not in [server.process.pid for server in pair]


def test_an_idle_server_builds_what_a_busy_one_has_queued_and_its_waiters_hear_of_it(pair):
    busy, idle = pair
    with busy.held_build() as post, ThreadPoolExecutor(8) as pool:
        held = post(wait=0).json()
        eventually(lambda: busy.get(held).json()["status"] == "building")
        busy, idle = pair if eventually(lambda: [it for it in pair if it.builds_of(held)]) == [busy] else pair[::-1]
        model = models.dense()
        records = [it.json() for it in pool.map(busy.post, [model] * 8)]
        assert ({it["status"] for it in records}, idle.builds_of(records[0])) == ({"ready"}, 1)
        busy.client.post(f"/engines/{held['key']}/cancel")


def test_labels_have_a_limit(server):
    model, labels = models.dense(), {f"label{number}": "1" for number in range(2500)}
    assert "limit is 2,500" in problem(server.post(model, {"labels": labels | {"more": "1"}}), 422, "invalid_options")
    server.build(model, {"labels": labels})
    assert "2,501 labels" in problem(server.post(model, {"labels": {"more": "1"}}), 422, "invalid_options")
    assert server.post(model, {"labels": {"label0": "2"}}).json()["labels"]["label0"] == "2"


def test_several_workers_keep_to_one_total_and_a_killed_server_leaves_no_folder(tmp_path):
    def statuses():
        return sorted((it["status"], it["queue_position"]) for it in server.client.get("/engines").json()["items"])

    with Server(tmp_path, "--workers", "2", "--max-total-builds", "1") as server, server.held_build() as post:
        post(wait=0)
        eventually(lambda: statuses() == [("building", None)])
        for _ in range(2):
            server.post(models.dense(), wait=0)
        time.sleep(0.6)  # Both processes have looked at the queue by now.
        assert statuses() == [("building", None), ("queued", 1), ("queued", 2)]
        server.process.kill()
        server.process.wait()
    (left,) = tmp_path.glob("trtcache-tmp-*")
    with Server(tmp_path):
        eventually(lambda: not left.exists())

"""Two real servers on one bucket, with real builds."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import numpy as np
import pytest

from tests.service.build.partition.helpers import parsed
from tests.support import models
from tests.support.server import Server, eventually, problem
from trtcache import Client
from trtcache.errors import EngineNotKeptError

pytestmark = pytest.mark.fleet


@pytest.fixture(scope="module")
def servers(tmp_path_factory, bucket_server):
    """The second one redirects."""
    environment = bucket_server.environment()
    both = [Server(tmp_path_factory.mktemp("node"), *flags, **environment) for flags in ([], ["--signed-urls"])]
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        yield list(pool.map(stack.enter_context, both))


@pytest.fixture(scope="module")
def built(servers):
    """A model and its record, from the first server. No test changes or removes the entry."""
    return (model := models.dense()), servers[0].build(model)


def _sha256(response):
    assert response.status_code == 200, response.text
    return hashlib.sha256(response.content).hexdigest()


def test_an_alias_moved_on_one_node_is_seen_on_the_other_and_so_is_a_delete(servers, built):
    first, second = servers
    old, new = first.build(models.dense()), built[1]
    first.client.put("/aliases/detector:prod", json={"keys": [old["key"]]}).raise_for_status()
    seen = second.client.get("/aliases/detector:prod")
    assert seen.json()["engine"] == old["engine"]

    move = {"json": {"keys": [new["key"]]}, "headers": {"If-Match": seen.headers["ETag"]}}
    second.client.put("/aliases/detector:prod", **move).raise_for_status()
    assert first.client.get("/aliases/detector:prod").json()["engine"] == new["engine"]
    problem(first.client.put("/aliases/detector:prod", **move), 412, "precondition_failed")
    problem(first.client.delete(f"/engines/{new['key']}"), 409, "in_use")

    assert second.client.delete(f"/engines/{old['key']}").status_code == 204
    eventually(lambda: first.get(old, "blob").status_code == 404)


def test_a_download_is_redirected_to_a_signed_url(servers, built, bucket_server):
    second, record = servers[1], built[1]
    sha256, size = record["engine"]["sha256"], record["engine"]["size"]
    moved = second.client.get(record["links"]["blob"])
    assert (moved.status_code, moved.headers["ETag"], moved.headers["Cache-Control"]) == (
        307,
        f'"{sha256}"',
        "no-store",
    )
    url = moved.headers["Location"]
    assert url.startswith(f"{bucket_server.url}/")
    with httpx.Client(trust_env=False) as plain:
        whole = plain.get(url)
        assert _sha256(whole) == sha256
        assert f"trt_serialized_{record['key']}.engine" in whole.headers["Content-Disposition"]
        assert plain.get(url, headers={"Range": "bytes=100-"}).content == whole.content[100:]
    assert second.client.head(record["links"]["blob"]).headers["Content-Length"] == str(size)
    assert second.get(record, "blob", headers={"If-None-Match": f'"{sha256}"'}).status_code == 304
    problem(second.get(record, "blob", params={"sha256": "0" * 64}), 410, "engine_not_kept")
    assert list(second.entry(record).glob("*.engine")) == []
    assert _sha256(second.get(record, "blob", params={"redirect": False})) == sha256
    assert _sha256(second.get(record, "blob", headers={"Referer": str(second.client.base_url)})) == sha256


def test_the_client_follows_the_redirect_and_asks_the_node_when_the_bucket_fails_it(
    servers, built, bucket_server, tmp_path
):
    first, second = servers
    whole, lost = built[1], first.build(models.dense())
    for copy in second.entry(whole).glob("*.engine"):
        copy.unlink()
    _, bucket, name = httpx.URL(second.get(lost, "blob").headers["Location"]).path.split("/", 2)
    bucket_server.client.delete_object(Bucket=bucket, Key=name)
    with Client(str(second.client.base_url), cache_dir=tmp_path / "copies") as client:
        client.fetch(whole["key"], path := tmp_path / "model.engine")
        with pytest.raises(EngineNotKeptError):
            client.fetch(lost["key"], path)
    assert hashlib.sha256(path.read_bytes()).hexdigest() == whole["engine"]["sha256"]
    assert list(second.entry(whole).glob("*.engine")) == []


def test_analyses_parts_and_saved_models_are_shared(servers):
    first, second = servers
    text = "(float[1,32] x) => (float[1,8] y) { a = MatMul(x, w)  b = Tanh(a)  c = Reshape(b, cubes)  y = Det(c) }"
    model, options = parsed(text, w=(32, 32), cubes=np.int64([0, 8, 2, 2])), {"partition": True}
    analysis = first.post(model, route="/analyses").json()
    assert second.client.post("/analyses", json={"model": models.digest(model)}).json() == analysis

    record = first.build(model, options | {"debug": {"save_model": True}})
    assert second.post(model, options).json() == record | {"cached": True, "miss": None}
    part = record["parts"][0]
    for link in (part["links"]["model"], f"/engines/{part['key']}/model", f"/engines/{part['key']}/export?format=ort"):
        assert _sha256(second.client.get(link)) == _sha256(first.client.get(link))
    assert not [line for line in second.log_lines() if line["message"].startswith(("Building", "Running"))]


def test_a_pause_of_the_bucket_loses_no_job_and_acknowledges_nothing(servers, built, bucket_server):
    (first, second), (model, local) = servers, built
    assert second.get(local).status_code == 200
    for copy in second.entry(local).glob("*.engine"):
        copy.unlink()
    with ExitStack() as pause:
        with first.held_build() as post:
            accepted = post(wait=0).json()
            worker = first.worker()
            pause.enter_context(bucket_server.paused())
        problem(first.client.put(f"/blobs/{models.digest(b'new')}", content=b"new"), 503, "unavailable")
        eventually(lambda: not worker.is_running())

        assert first.post(model).json()["cached"]
        assert first.client.post("/engines", json={"model": models.digest(model)}).json()["cached"]
        assert _sha256(first.get(local, "blob")) == local["engine"]["sha256"]
        assert first.client.get("/readyz").status_code == 200
        assert first.get(accepted).json()["status"] == "building"
        for refused in (
            first.post(models.dense()),
            first.post(model, {"labels": {"new": "1"}}),
            first.client.put(f"/engines/{local['key']}/pin"),
            first.client.put("/aliases/paused", json={"keys": [local["key"]]}),
            first.client.delete(f"/engines/{local['key']}"),
            first.client.get("/engines"),
            first.client.get(f"/engines/{'0' * 64}"),
            second.get(local, "blob", params={"redirect": False}),
        ):
            assert "bucket" in problem(refused, 503, "unavailable")

    record = eventually(lambda: (it := second.get(accepted)).is_success and it.json())
    assert (record["status"], first.builds_of(record)) == ("ready", 1)
    assert _sha256(second.get(record, "blob", params={"redirect": False})) == record["engine"]["sha256"]
    assert second.get(record, "calibration").content == first.table(record).read_bytes()
    assert second.get(local).json() == local
    problem(second.client.get("/aliases/paused"), 404, "not_found")

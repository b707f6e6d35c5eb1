import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import trtcache
from tests.cache.client.proxy import Proxy, drop, lose_answer, refuse, respond
from tests.support import models
from tests.support.server import Server, eventually
from trtcache import Client, Progress, Submission, Transfer, errors


def save(folder, content, name="model.onnx"):
    (folder / name).write_bytes(models.as_bytes(content))
    return folder / name


def test_the_public_api():
    assert dir(trtcache) == ["Client", "Options", "Progress", "Record", "Submission", "Transfer", "TrtcacheError"]
    assert all(getattr(trtcache, name).__name__ == name for name in dir(trtcache))
    assert not hasattr(trtcache, "Server")
    assert " ".join(name for name in dir(Client) if not name.startswith("_")) == (
        "alias aliases analyze attestation build calibrate cancel check_parts check_signature close compare delete "
        "delete_alias diff engines export fetch fetch_model forget_revision import_archive import_engine info "
        "list_aliases load locate log pin plugins promote_alias prune pull rebuild rebuild_aliases record resolve "
        "resolve_members roll_back_alias set_alias sign stats table targets unpin verify wait why"
    )


def test_a_node_loads_no_library_of_the_builders(server, engine, tmp_path):
    script = (
        "import sys, trtcache; assert not {'httpx', 'pydantic'} & set(sys.modules); client = trtcache.Client(); "
        "client.fetch(client.build(sys.argv[1]), sys.argv[2]); print(*sys.modules)"
    )
    settings = {"TRTCACHE_SERVER": str(server.client.base_url), "TRTCACHE_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", script, engine.model, tmp_path / "out"]
    loaded = subprocess.check_output(command, text=True, env=os.environ | settings).split()
    assert {"onnx", "numpy", "fastapi", "tensorrt_rtx", "trtcache_service"} & set(loaded) == set()
    assert (tmp_path / "out").read_bytes() == engine.bytes


def test_it_asks_by_digest_and_uploads_only_what_is_lacking(server, proxy, client, tmp_path):
    model, weights = models.split_external(models.conv(), "weights.bin")
    path, data = save(tmp_path, model), save(tmp_path, models.images(), "data.npy")
    save(tmp_path, weights, "weights.bin")
    server.client.put(f"/blobs/{models.digest(weights)}", content=weights)
    proxy.faults = [("PUT", drop), ("POST", lose_answer)]
    seen = []
    record = client.build(path, {"precision": "INT8", "remainder": "fp32"}, calibration_data=data, progress=seen.append)

    sent = {it.path.removeprefix("/blobs/") for it in proxy.requests("PUT")}
    assert sent == {models.digest(model), models.digest(data.read_bytes())}
    assert (record.status, record.cached, record.precision) == ("ready", False, "int8")
    assert Transfer("upload", "model.onnx", len(model), len(model)) in seen
    assert {"calibrate", "build"} <= {it.step for it in seen if isinstance(it, Progress)}
    assert client.info(record.key) == server.get({"key": record.key}, "info").json()
    assert client.log(record.key) == server.get({"key": record.key}, "log").text

    proxy.seen.clear()
    submission = Submission(path, {"precision": "int8"}, calibration_data=data)
    assert (client.build(submission).cached, len(proxy.seen)) == (True, 1)
    assert client.table(client.calibrate(submission)) == client.table(record.key)
    assert client.why(path).status == "absent"

    client.pin(record.key.upper())
    assert [it.pinned for it in client.engines(graph_hash=record.graph_hash, precision="int8")] == [True]
    with pytest.raises(errors.InUseError):
        client.delete(record.key)
    client.unpin(record.key)
    client.delete(record.key)
    with pytest.raises(errors.NotFoundError):
        client.record(record.key)


def test_failures_are_the_services_own_errors(client, proxy, tmp_path):
    with pytest.raises(errors.UnsupportedOperatorError, match="Det node 'last'") as failed:
        client.build(save(tmp_path, models.conv(last="Det")))
    with pytest.raises(errors.UnsupportedOperatorError):
        client.fetch(failed.value.extra["key"], tmp_path / "out")
    with pytest.raises(errors.ProfileRequiredError) as refused:
        client.build(save(tmp_path, models.dense("n")))
    assert "x" in refused.value.extra["example"]["profiles"][0]
    with pytest.raises(errors.ExternalDataMissingError, match=r"w\.bin"):
        client.build(save(tmp_path, models.split_external(models.dense(), "w.bin")[0]))
    with pytest.raises(errors.InvalidModelError):
        client.build(save(tmp_path, b""))

    proxy.seen.clear()
    with pytest.raises(errors.InvalidOptionsError, match="'precision'"):
        client.build(tmp_path / "model.onnx", {"precison": "fp16"})
    with pytest.raises(errors.NotFoundError, match="is a folder"):
        client.build(tmp_path / "model.onnx", calibration_data=tmp_path)
    with pytest.raises(errors.InvalidOptionsError, match="not a key"):
        client.delete("../aliases/x")
    assert proxy.seen == []


def test_a_file_that_changes_after_it_was_hashed_is_not_built(client, tmp_path):
    submission = Submission(path := save(tmp_path, models.dense()))
    save(tmp_path, models.dense())
    with pytest.raises(errors.DigestMismatchError, match=path.name):
        client.build(submission)


def test_it_backs_off_and_heeds_retry_after(client, proxy, pauses):
    busy = refuse(429, "queue_full", retry_after="45")
    proxy.faults = [("/stats", fault) for fault in (drop, respond(502, b"<html>"), refuse(503, "unavailable"), busy)]
    assert client.stats().max_size > 0
    assert len(pauses) == 4
    assert 0 < pauses[0] <= pauses[1] <= pauses[2] < 45 < pauses[3]

    pauses.clear()
    proxy.is_down = True
    with pytest.raises(errors.UnavailableError, match=proxy.url):
        client.stats()
    assert sum(pauses) == pytest.approx(30, abs=0.01)


@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [
        (refuse(422, "build_timeout"), errors.BuildTimeoutError, "No"),
        (refuse(507, "cache_full"), errors.CacheFullError, "No"),
        (refuse(503, "unavailable", retry_after="3600"), errors.UnavailableError, "No"),
        (respond(200, b"<html>Sign in</html>"), errors.UnavailableError, "not as trtcache does"),
        (respond(401, b"<html>"), errors.UnauthorizedError, "proxy"),
        (respond(302, location="/elsewhere"), errors.UnavailableError, "/elsewhere"),
    ],
)
def test_what_will_not_pass_is_not_tried_again(client, proxy, fault, kind, words):
    proxy.faults = [("/stats", fault)]
    with pytest.raises(kind, match=words):
        client.stats()
    assert len(proxy.seen) == 1


def test_a_change_whose_answer_was_lost_is_not_made_twice(client, proxy, engines):
    for engine in engines:
        client.set_alias("lost", [engine.key])
    proxy.faults = [("rollback", refuse(503, "unavailable")), ("rollback", lose_answer)]
    with pytest.raises(errors.UnavailableError, match="may have been made"):
        client.roll_back_alias("lost")
    assert client.alias("lost").keys == [engines[0].key]


def test_settings_come_from_the_environment(proxy, monkeypatch):
    with pytest.raises(errors.InvalidOptionsError, match="TRTCACHE_SERVER"):
        Client()
    monkeypatch.setenv("TRTCACHE_SERVER", f" {proxy.url.removeprefix('http://')}/\r\n")
    monkeypatch.setenv("TRTCACHE_TOKEN", "secret\r\n")
    with Client() as client:
        assert client.targets()[0].backend == "tensorrt-rtx"
    assert proxy.seen[0].headers["authorization"] == "Bearer secret"


@pytest.mark.parametrize(
    "settings",
    [
        {"server": "ftp://me:secret@127.0.0.1"},
        {"server": "http://"},
        {"server": "http://127.0.0.1:99999"},
        {"server": "http://a b"},
        {"token": "secret\nX: y"},
        {"max_copies": "lots"},
        {"retry_for": float("nan")},
    ],
)
def test_bad_settings_are_refused_and_secrets_are_not_quoted(settings):
    with pytest.raises(errors.InvalidOptionsError) as refused:
        Client(**{"server": "127.0.0.1"} | settings)
    assert "secret" not in str(refused.value)


def test_waiting_outlasts_a_restart_of_the_service(tmp_path):
    first = Server(tmp_path)
    with ThreadPoolExecutor() as pool, Proxy(first) as proxy, Client(proxy.url, cache_dir=tmp_path / "node") as client:
        with first, first.held_build() as post:
            key = post(wait=0).json()["key"]
            with pytest.raises(errors.NotReadyError, match="goes on"):
                client.wait(key, timeout=0.05)
            waiters = [pool.submit(client.wait, key, progress=it) for it in (None, lambda _: None)]
            eventually(lambda: proxy.requests("/events") and proxy.requests("wait=20"))
            first.process.kill()
            eventually(lambda: any(it.status == 502 for it in proxy.seen))
        with Server(tmp_path, name="second") as second:
            proxy.upstream = second
            assert [waiter.result(120).status for waiter in waiters] == ["ready", "ready"]

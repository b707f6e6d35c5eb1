import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.cache.client.proxy import alter, cut, drop, flip, ignore_range, refuse, respond
from trtcache import Client, Transfer, errors


@pytest.fixture
def out(tmp_path):
    (folder := tmp_path / "out").mkdir()
    (folder / "model.engine").write_bytes(b"the old engine")
    yield folder / "model.engine"
    assert [path.name for path in folder.iterdir()] == ["model.engine"]


@pytest.fixture
def copies(tmp_path):
    return tmp_path / "node" / "copies" / "engines"


def downloads(proxy):
    return [(it.status, it.size) for it in proxy.requests("/blob")]


@pytest.mark.parametrize("max_copies", [0, "1GB"])
def test_a_download_resumes_where_it_broke_off(proxy, pauses, engine, out, tmp_path, max_copies):
    proxy.faults = [("/blob", cut(1000)), ("/blob", drop), ("/blob", cut(500, drop_headers=["content-length"]))]
    seen, size = [], len(engine.bytes)
    with Client(proxy.url, cache_dir=tmp_path / "node", max_copies=max_copies) as client:
        assert client.fetch(engine.key, out, progress=seen.append).engine.sha256 == engine.sha256
    assert out.read_bytes() == engine.bytes
    assert downloads(proxy) == [(200, 1000), (None, 0), (206, 500), (206, size - 1500)]
    assert proxy.seen[-1].headers["if-range"] == f'"{engine.sha256}"'
    assert seen[-1] == Transfer("download", engine.key[:12], size, size)
    assert (tmp_path / "node").exists() == bool(max_copies)


def test_a_later_call_resumes_too_and_a_proxy_may_ignore_the_range(client, proxy, engine, out):
    proxy.faults = [("/blob", cut(1000)), ("/blob", refuse(403, "forbidden"))]
    with pytest.raises(errors.ForbiddenError):
        client.fetch(engine.key, out)
    assert out.read_bytes() == b"the old engine"
    asked = []
    proxy.faults = [("/blob", lambda handler: (asked.append(handler.seen.headers["range"]), ignore_range(handler)))]
    client.fetch(engine.key, out)
    assert (asked, out.read_bytes()) == (["bytes=1000-"], engine.bytes)


@pytest.mark.parametrize("fault", [alter(flip), alter(lambda body: body * 2, drop_headers=["content-length"])])
def test_wrong_bytes_are_never_written(client, proxy, engine, out, fault):
    proxy.faults = [("/blob", fault)] * 3
    with pytest.raises(errors.DigestMismatchError):
        client.fetch(engine.key, out)
    assert out.read_bytes() == b"the old engine"
    client.fetch(engine.key, out)
    assert out.read_bytes() == engine.bytes


def test_exact_bytes_or_none(client, engines, out):
    first, second = engines
    for key in (first.key, "0" * 64):
        with pytest.raises(errors.EngineNotKeptError):
            client.fetch(key, out, sha256=second.sha256)
    client.fetch(first.key, out, sha256=f"sha256:{first.sha256.upper()}")
    assert out.read_bytes() == first.bytes


def test_a_pipe_gets_the_engine_and_stays_a_pipe(client, engine, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor() as pool:
        pool.submit(client.fetch, engine.key, pipe)
        assert pipe.read_bytes() == engine.bytes
    assert pipe.is_fifo()


def test_an_engine_is_downloaded_once(client, proxy, engine, tmp_path):
    paths = [tmp_path / f"{number}.engine" for number in range(4)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda path: client.fetch(engine.key, path), paths))
    client.fetch(client.build(engine.model), paths[0])
    assert downloads(proxy) == [(200, len(engine.bytes)), (304, 0)]
    assert {path.read_bytes() for path in paths} == {engine.bytes}


@pytest.mark.parametrize("outage", [drop, respond(502, b"<html>"), refuse(503, "unavailable", retry_after="5")])
def test_a_node_starts_while_the_service_is_down(client, proxy, pauses, engines, out, caplog, outage):
    engine, other = engines
    record = client.fetch(client.build(engine.model), out)
    proxy.faults = [("/", outage)] * 1000
    for start in (lambda: engine.key, lambda: client.build(engine.model), lambda: record):
        out.unlink()
        pauses.clear()
        (warning,) = client.fetch(start(), out, sha256=engine.sha256).warnings
        assert out.read_bytes() == engine.bytes
        assert "The local copy" in warning
        assert caplog.messages[-1] == warning
        assert sum(pauses) <= 2

    for wanted in (
        lambda: client.fetch(other.key, out),
        lambda: client.fetch(engine.key, out, sha256=other.sha256),
        lambda: client.build(other.model),
        lambda: client.build(engine.model, {"precision": "fp16"}),
    ):
        with pytest.raises(errors.UnavailableError):
            wanted()


@pytest.mark.parametrize(
    ("status", "code", "is_withdrawn"),
    [(401, "unauthorized", False), (403, "forbidden", False), (404, "not_found", True)],
)
def test_a_refusal_is_not_an_outage(client, proxy, engine, out, status, code, is_withdrawn):
    record = client.fetch(engine.key, out)
    for wanted in (record, engine.key):
        proxy.faults = [("/", refuse(status, code))]
        with pytest.raises(errors.error_class(code)):
            client.fetch(wanted, out)
    proxy.is_down = True
    if is_withdrawn:
        with pytest.raises(errors.UnavailableError):
            client.fetch(engine.key, out)
    else:
        assert client.fetch(engine.key, out).warnings


def test_a_service_that_is_silent_is_down(proxy, client, engine, out, tmp_path):
    client.fetch(engine.key, out)
    proxy.faults = [("/", lambda handler: handler.rfile.read())]  # until the client hangs up
    with Client(proxy.url, cache_dir=tmp_path / "node", retry_for=0, timeout=0.05) as hurried:
        assert "timed out" in hurried.fetch(engine.key, out).warnings[0]


def test_a_damaged_copy_is_never_handed_out(client, proxy, engine, out, copies):
    client.fetch(engine.key, out)
    (copies / engine.sha256).write_bytes(flip(engine.bytes))
    client.fetch(engine.key, out)
    assert out.read_bytes() == (copies / engine.sha256).read_bytes() == engine.bytes

    (copies / engine.sha256).write_bytes(flip(engine.bytes))
    proxy.is_down = True
    with pytest.raises(errors.UnavailableError):
        client.fetch(engine.key, out)
    assert out.read_bytes() == engine.bytes


def test_copies_stay_within_their_limit(proxy, engines, out, copies, tmp_path):
    with Client(proxy.url, cache_dir=tmp_path / "node", max_copies=max(len(it.bytes) for it in engines)) as client:
        for engine in engines:
            client.fetch(engine.key, out)
            assert [path.name for path in copies.iterdir()] == [engine.sha256]


def test_a_folder_that_cannot_be_written_costs_only_the_copy(client, engine, out, tmp_path, caplog):
    (tmp_path / "node").touch()
    client.fetch(engine.key, out)
    assert out.read_bytes() == engine.bytes
    assert "No copy of the engine is kept" in caplog.text


def test_an_alias_is_recalled_only_as_the_service_last_gave_it(client, proxy, server, engines, out, tmp_path):
    old, new = engines

    def pulled(through=client, capability="8.9"):
        record = through.fetch(through.resolve("recalled", compute_capability=capability), out)
        return out.read_bytes(), len(record.warnings)

    def fails_in_an_outage(**how):
        proxy.is_down = True
        with pytest.raises(errors.UnavailableError):
            pulled(**how)
        proxy.is_down = False

    client.set_alias("recalled", [old.key])
    assert pulled() == (old.bytes, 0)
    proxy.is_down = True
    assert pulled(capability="sm_89") == (old.bytes, 1)
    fails_in_an_outage(capability="9.0")
    with Client(f"{proxy.url}/another", cache_dir=tmp_path / "node") as another:
        fails_in_an_outage(through=another)

    client.set_alias("recalled", [new.key])
    client.resolve("recalled", compute_capability="8.9")  # it has moved, and the new engine is not here yet
    fails_in_an_outage()
    assert pulled() == (new.bytes, 0)
    client.delete_alias("recalled")
    with pytest.raises(errors.NotFoundError):
        pulled()
    fails_in_an_outage()


def test_an_export_is_fetched_again_if_it_breaks_off_and_its_engine_is_verified(client, proxy, engine, out):
    proxy.faults = [
        ("/export", cut(1000)),
        ("/export", alter(lambda tar: tar.replace(engine.bytes, flip(engine.bytes)))),
    ]
    with pytest.raises(errors.DigestMismatchError):
        client.export(engine.key, out, "ort")
    assert out.read_bytes() == b"the old engine"
    client.export(engine.key, out, "ort")
    assert engine.bytes in out.read_bytes()

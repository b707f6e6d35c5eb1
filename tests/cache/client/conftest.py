import time
from types import SimpleNamespace

import pytest

from tests.cache.client.proxy import Proxy
from tests.support import models
from trtcache import Client
from trtcache.client import transport


@pytest.fixture
def proxy(server):
    with Proxy(server) as running:
        yield running


@pytest.fixture
def pauses(monkeypatch):
    """The client's pauses between attempts, which take no time."""
    taken = []
    clock = SimpleNamespace(sleep=taken.append, monotonic=lambda: sum(taken) + len(taken) * 1e-6, time=time.time)
    monkeypatch.setattr(transport, "time", clock)
    return taken


@pytest.fixture
def client(proxy, tmp_path, pauses):
    with Client(proxy.url, cache_dir=tmp_path / "node") as opened:
        yield opened


@pytest.fixture(scope="module")
def engines(server, tmp_path_factory):
    """Two built engines, for tests that change neither."""
    built = []
    for _ in range(2):
        path = tmp_path_factory.mktemp("client") / "model.onnx"
        path.write_bytes(models.as_bytes(models.dense()))
        record = server.build(path.read_bytes())
        content = server.get(record, "blob").content
        built.append(SimpleNamespace(model=path, key=record["key"], sha256=record["engine"]["sha256"], bytes=content))
    return built


@pytest.fixture
def engine(engines):
    return engines[0]

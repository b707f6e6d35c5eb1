"""The service in this process, so that faults can be injected into it."""

import os
from contextlib import closing

import pytest

from tests.support import models
from tests.support.server import eventually
from trtcache.errors import UnavailableError
from trtcache.request import BuildRequest
from trtcache.store.disk.spool import Spool
from trtcache_service.engines.service import EngineService
from trtcache_service.settings import Settings


@pytest.fixture
def service(tmp_path):
    with EngineService(Settings(cache_dir=tmp_path / "cache")) as opened:
        yield opened


def _build(service, model):
    with closing(service.store.uploads.begin()) as upload:
        upload.write(models.as_bytes(model))
        request = BuildRequest(model=upload.finish())
        key = service.admission.submit(request, {request.model: upload}).record.key
    eventually(lambda: not service.record(key).is_active)
    return service.record(key)


def test_the_worker_refuses_a_key_made_for_another_tensorrt(service, monkeypatch):
    stale = service.builders.targets()[0].model_copy(update={"version": "0.9.0.1"})
    monkeypatch.setattr(service.builders, "targets", lambda: [stale])
    record = _build(service, models.dense())
    assert (record.status, record.error.code) == ("failed", "unavailable")
    assert "0.9.0.1" in record.error.detail


def test_the_spool_is_not_followed_through_a_link(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", os.fspath(tmp_path))
    spool = Spool(tmp_path / "cache")
    spool.folder.symlink_to(tmp_path)
    (engine := tmp_path / "engine").write_bytes(b"vtrt")
    with pytest.raises(UnavailableError, match="TMPDIR"):
        spool.put("a" * 64, "b" * 64, engine)

import pytest

from tests.support import models
from trtcache import Options, errors
from trtcache_service.cli.connection import CacheLocation
from trtcache_service.sources import submission_of


def test_a_directory_and_a_service_answer_alike(server, tmp_path):
    (model := tmp_path / "model.onnx").write_bytes(models.as_bytes(models.picture_model()))
    (photos := tmp_path / "photos").mkdir()
    (photos / "1.png").write_bytes(models.picture("red"))
    options = Options(precision="int8", calibration={"preprocess": {"scale": "1/255"}}, accuracy={"on_miss": "warn"})
    places = (
        CacheLocation(cache_dir=server.cache),
        CacheLocation(server=str(server.client.base_url), cache_dir=tmp_path),
    )
    with (
        places[0].open() as local,
        places[1].open() as remote,
        submission_of(str(model), options, calibration_data=photos) as submission,
    ):
        assert local.why(submission) == remote.why(submission)
        key = local.wait(remote.build(submission, wait=False).key).key
        assert local.build(submission) == remote.build(submission)
        for method in ("record", "info", "log", "table"):
            assert getattr(local, method)(key) == getattr(remote, method)(key)
        assert local.fetch(key, tmp_path / "a") == remote.fetch(key, tmp_path / "b")
        assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
        for cache in (local, remote):
            with pytest.raises(errors.EngineNotKeptError):
                cache.fetch(key, tmp_path / "c", sha256="0" * 64)


def test_flags_win_over_the_variable(monkeypatch, tmp_path):
    monkeypatch.setenv("TRTCACHE_SERVER", "a")
    assert [it.address for it in (CacheLocation(), CacheLocation(server="b"), CacheLocation(cache_dir=tmp_path))] == [
        "a",
        "b",
        None,
    ]
    with pytest.raises(errors.InvalidOptionsError, match="--server is empty"), CacheLocation(server="").open():
        pass
    with (
        pytest.raises(errors.InvalidOptionsError, match="--backend is for the local"),
        CacheLocation().open(backend="x"),
    ):
        pass

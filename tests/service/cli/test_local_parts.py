import time

import pytest

from tests.service.build.partition.helpers import parsed
from trtcache.client.submission import Submission
from trtcache_service.local_cache import LocalCache
from trtcache_service.settings import Settings


def _interrupt(_):
    raise InterruptedError


def test_a_wait_takes_over_the_parts_of_a_stopped_command_and_shows_their_progress(tmp_path, monkeypatch):
    model = parsed("(float[2,2,2] x) => (float[2] y) {a = Abs(x)  b = Sqrt(a)  c = Tanh(b)  y = Det(c)}")
    (path := tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    with LocalCache(Settings(cache_dir=tmp_path / "cache")) as cache:
        with monkeypatch.context() as stopped:
            key = cache.build(Submission(path, {"partition": True}), wait=False).key
            # The part's job is stored, but this process does not run it.
            stopped.setattr(cache.runner, "enqueue", cache.store.jobs.add_or_join)
            while not (record := cache.record(key)).parts:
                assert record.is_active
                time.sleep(0.05)
        assert cache.store.jobs.get(record.parts[0].key).status == "queued"
        polls = iter(range(1500))  # so that a wait with no end fails
        monkeypatch.setattr(cache, "record", lambda it, read=cache.record: (next(polls), read(it))[1])
        with pytest.raises(InterruptedError):  # at the part's first progress, which spares the test its build
            cache.wait(key, progress=_interrupt)
        assert cache.store.jobs.get(record.parts[0].key).status == "building"

"""Directories that releases wrote. Never change one: a version that cannot open it needs a migration."""

import hashlib
import json
import os
import shutil
from contextlib import closing

import pytest

from tests.support.paths import FIXTURES
from tests.support.server import Server
from trtcache.client.client import Client
from trtcache.errors import SourceNotKeptError
from trtcache.keys.misses import explain_miss
from trtcache.keys.resolve import resolve_build
from trtcache.request import BuildRequest
from trtcache.store.store import Store
from trtcache.target import AvailableTarget
from trtcache_service.engines.model_reader import ModelReader
from trtcache_service.engines.request_files import RequestFiles
from trtcache_service.local_cache import LocalCache
from trtcache_service.settings import Settings

_V1 = FIXTURES / "v1"
_REQUESTS = json.loads((_V1 / "requests.json").read_text())


@pytest.fixture
def cache(tmp_path):
    copy = shutil.copytree(_V1 / "directory", tmp_path / "cache")
    for path in copy.rglob("*"):
        os.utime(path)  # or an old checkout would be cleaned up as unused
    return copy


def test_every_file_of_v1_is_whole_and_each_request_keeps_its_key(cache):
    (cache / "v1" / "index.sqlite").unlink()  # so that each model is hashed again
    with closing(Store(cache)) as store:
        store.open()
        findings = list(store.verify(dry_run=True))
        assert [finding for finding in findings if finding.fault] == []
        kinds = {"engines", "calibration", "statistics", "models", "blobs", "jobs", "labels", "aliases"}
        assert {finding.kind for finding in findings} == kinds
        for stored in _REQUESTS:
            request = BuildRequest.model_validate(stored["request"])
            built_for = store.entries.get(stored["key"]).spec.target.model_dump()
            target = AvailableTarget(**built_for | {"compute_capability": ["8.9"]})
            now = resolve_build(request, RequestFiles(store, ModelReader(store), request, {}).summary, target)
            if now.lowering and now.lowering.check:  # Its engine would differ, so it has a new key.
                miss = explain_miss(now, [store.entries.get(it["key"]).spec for it in _REQUESTS])
                assert (miss.nearest, miss.changed) == (stored["key"], ["trtcache"])
                assert miss.summary.endswith("the version of trtcache's own code for this precision (1, now 2).")
            else:
                assert now.key == stored["key"]


def test_a_server_serves_all_of_v1(cache):
    plain, int8, _, parted = _REQUESTS
    with Server(cache.parent) as server:
        for stored in _REQUESTS[:3]:
            assert hashlib.sha256(server.get(stored, "blob").content).hexdigest() == stored["engine"]["sha256"]
        assert [server.get(int8, link).status_code for link in ("info", "calibration", "model", "log")] == [200] * 4
        record = server.get(parted).json()
        assert (record["status"], len(record["parts"])) == ("ready", 3)
        statuses = [item["status"] for item in server.client.get("/engines").json()["items"]]
        assert sorted(statuses) == ["failed"] + ["ready"] * 6
        record = server.client.get("/aliases/detector:prod").json()
        assert (record["key"], record["pinned"], record["labels"]) == (plain["key"], True, {"team": "vision"})
        assert server.client.post("/aliases/detector:prod/rollback").json()["engines"][0]["key"] == int8["key"]


def test_backups_and_number_types_of_v1_are_read(tmp_path):
    fixture = _V1.with_name("v1-backups")
    keys = json.loads((fixture / "keys.json").read_text())
    cache = shutil.copytree(fixture / "directory", tmp_path / "cache")
    for name in ("engines/*/*/manifest.json", "aliases/*/*/alias.json"):
        next(cache.glob(f"v1/{name}")).write_text("{")
    for path in cache.rglob("*"):
        os.utime(path)
    with Server(tmp_path) as server:
        record = server.client.get("/aliases/narrow:prod").json()
        assert (record["key"], record["precision"], record["min_compute_capability"]) == (keys["fp8"], "fp8", "8.9")
        assert hashlib.sha256(server.get(record, "blob").content).hexdigest() == record["engine"]["sha256"]
        assert server.get({"key": keys["cancelled"]}).json()["status"] == "cancelled"


def test_a_released_entry_gains_its_source_from_the_next_build_that_has_the_files(cache, tmp_path):
    stored = _REQUESTS[0]
    blob = next(cache.glob(f"v1/blobs/*/{stored['request']['model'][7:]}"))
    model = blob.rename(tmp_path / "detector.onnx")
    with Server(cache.parent) as server, Client(str(server.client.base_url), cache_dir=tmp_path / "node") as client:
        assert server.client.post("/engines", json=stored["request"]).json()["source"] is None
        with pytest.raises(SourceNotKeptError, match="recorded no source"):
            client.rebuild(stored["key"])
        record = client.build(model, stored["request"].get("options"))
        assert (record.key, record.cached, record.built_by) == (stored["key"], True, None)
        assert (record.source.name, record.source.kept) == ("detector.onnx", True)
        assert server.client.post("/engines", json=stored["request"]).json()["source"]["kept"]
        assert client.rebuild(stored["key"]).key == stored["key"]


def test_a_directory_with_sources_and_members_opens(tmp_path):
    directory = shutil.copytree(FIXTURES / "v1-sources" / "directory", tmp_path / "cache")
    with LocalCache(Settings(cache_dir=directory)) as cache:
        assert cache.verify(dry_run=True).damaged == []
        assert cache.prune(unused_for="0s").removed == []
        alias = cache.alias("speech:prod")
        assert (alias.actor, alias.message, alias.history[0].members) == ("ci", "Add the decoder", {})
        records = cache.resolve_members("speech:prod")
        assert [(it.source.name, it.source.kept) for it in records.values()] == [
            ("decoder.onnx", True),
            ("encoder.onnx", True),
        ]
        assert alias.members["encoder"][0].sha256 == records["encoder"].engine.sha256
        assert (
            alias.members["decoder"][0].parts[0].sha256 == cache.record(records["decoder"].parts[0].key).engine.sha256
        )
        assert [it.name for it in cache.files.manifest(records["decoder"].key).model_tensors[1]] == ["y"]
        keys = alias.keys_with_parts
    # trtcache 0.1 reads only `engines`. It must find every key there, and be unable to choose one.
    stored = json.loads((directory / "v1/aliases/speech@prod/2/alias.json").read_text())
    assert [engine["key"] for engine in stored["engines"]] == ["0" * 64, *keys]
    assert all(engine["target"] == stored["engines"][0]["target"] for engine in stored["engines"])

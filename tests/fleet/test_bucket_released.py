"""Buckets that releases wrote. Never change one: a version that cannot open it needs a migration."""

import hashlib
import json

import pytest

from tests.support import models
from tests.support.paths import FIXTURES
from trtcache.keys.misses import differences
from trtcache.keys.resolve import resolve_build
from trtcache.request import BuildRequest
from trtcache.target import AvailableTarget
from trtcache_service.engines.histograms import histograms
from trtcache_service.engines.model_reader import ModelReader
from trtcache_service.engines.request_files import RequestFiles

pytestmark = pytest.mark.fleet

_V1 = FIXTURES / "bucket-v1"


def test_an_empty_node_serves_all_of_v1_and_each_request_keeps_its_key(fleet):
    root = _V1 / "objects" / "v1"
    released = {path.relative_to(root).as_posix(): path.read_bytes() for path in root.rglob("*") if path.is_file()}
    for name, data in released.items():
        fleet.write(name, data)
    node, requests = fleet.node(), json.loads((_V1 / "requests.json").read_text())
    plain, int8 = (it["key"] for it in requests)

    assert node.listed() == [int8, plain]
    for stored in requests:
        key, request = stored["key"], BuildRequest.model_validate(stored["request"])
        assert hashlib.sha256(node.engine(key)).hexdigest() == stored["engine"]["sha256"]
        manifest = node.files.manifest(key)
        assert node.files.layers(manifest)
        built_for = manifest.spec.target.model_dump()
        target = AvailableTarget(**built_for | {"compute_capability": ["8.9"]})
        now = resolve_build(request, RequestFiles(node.store, ModelReader(node.store), request, {}).summary, target)
        # An INT8 request with data gives another engine now, so it has a new key.
        assert [it.what for it in differences(manifest.spec, now)] == (["trtcache"] if key == int8 else [])
    assert node.files.table(int8) == next(data for name, data in released.items() if name.endswith(".cache"))
    assert histograms(node.store, node.files, int8, None).histogram
    node.files.saved_model(int8).file.close()
    uploads = [models.digest(data) for name, data in released.items() if name.startswith("blobs/")]
    assert [models.digest(path.read_bytes()) for path in node.store.uploads.paths(uploads).values()] == uploads
    record, alias = node.service.record(plain), node.service.aliases.get("detector:prod")
    assert (record.pinned, record.labels) == (True, {"team": "vision"})
    assert (alias.keys, [it.keys for it in alias.history]) == ([plain], [[int8]])

    assert [finding for finding in node.store.verify() if finding.fault] == node.store.prune() == []
    # A model's summary is only a memo, and gains members when the model is read again.
    unchanged = {name: data for name, data in released.items() if not name.startswith("summaries/")}
    assert {name: fleet.read(name) for name in unchanged} == unchanged
    assert node.service.aliases.roll_back("detector:prod").keys == [int8]

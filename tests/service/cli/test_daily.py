"""Finding, following and removing engines from the command line, and the listing behind it."""

import json
import re
import sqlite3
import uuid
from contextlib import closing
from pathlib import Path

import pytest

from tests.service.build.partition.helpers import parsed
from tests.support import models, narrow_models
from tests.support.server import eventually, run


def build(server, name, model, **options):
    response = server.client.post(
        "/engines",
        params={"wait": 150},
        files={"model": (name, models.as_bytes(model))},
        data={"options": json.dumps(options)},
    )
    assert response.status_code == 201, response.text
    return response.json()["key"]


@pytest.fixture(scope="module")
def stored(server):
    """Three engines with a label of their own, by short names."""
    labels = {"Suite": (suite := f"Daily-{uuid.uuid4().hex[:5]}x"), "model": "old-name.onnx"}
    ada = {"compute_capability": "8.9"}
    keys = {
        "ranker": build(server, "Ranker.onnx", model := models.dense(), labels=labels),
        "half": build(server, "Ranker.onnx", model, precision="fp16", target=ada, labels=labels),
        "fp8": build(server, "detector.onnx", narrow_models.fp8(), labels=labels),
    }
    server.client.put(f"/aliases/{suite}:prod", json={"keys": [keys["ranker"], keys["half"]]}).raise_for_status()
    server.client.put(f"/aliases/{suite}:one", json={"keys": [keys["half"]]}).raise_for_status()
    server.client.put(f"/engines/{keys['fp8']}/pin").raise_for_status()
    return suite.lower(), keys


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ({"q": "RANKER fp16"}, "half"),
        ({"q": " onnx  ranker "}, "half ranker"),
        ({"q": "fp8"}, "fp8"),
        ({"q": "x:PROD"}, "half ranker"),
        ({"q": "pinned ready"}, "fp8"),
        ({"q": "ranker detector"}, ""),
        ({"q": "model"}, ""),
        ({"q": "model=old-name.onnx sm_86"}, "ranker"),
        ({"q": "failed"}, ""),
        *(({"target": it}, "fp8 half ranker") for it in ("8.9", "89", "SM_89", "windows", "TensorRT-RTX")),
        ({"target": "8.6"}, "ranker"),
        ({"target": "12.1"}, "fp8 ranker"),
        ({"target": "9.0"}, ""),
        ({"pinned": True}, "fp8"),
        ({"pinned": False, "status": "ready"}, "half ranker"),
    ],
)
def test_the_listing(server, stored, query, expected):
    suite, keys = stored
    query = {"label": f"sUITE={suite}"} | query
    items = server.client.get("/engines", params=query).json()["items"]
    assert [it["key"] for it in items] == [keys[name] for name in expected.split()]
    assert server.client.get("/engines", params=query | {"limit": 1}).json()["total"] == len(items)


def test_entries_that_an_older_trtcache_indexed_are_found(server, stored):
    _, keys = stored
    with closing(sqlite3.connect(server.cache / "v1" / "index.sqlite", timeout=30)) as db, db:
        db.execute("DELETE FROM tags WHERE key = ? AND tag NOT LIKE 'graph_hash:%'", (keys["half"],))
    assert keys["half"] in [it["key"] for it in server.client.get("/engines?q=ranker+fp16").json()["items"]]


def test_ls_and_alias_listings_show_the_model(either, stored):
    suite, keys = stored
    _, row = either("ls", suite, "ranker", "--search", "FP16").splitlines()
    assert row.split()[:5] == [keys["half"][:12], "ready", "fp16", "Ranker.onnx", "tensorrt-rtx"]
    assert f"{suite}:one {suite}:prod" in row
    assert " 8.9+ " in either("ls", suite, "--pinned")
    assert re.search(rf"{keys['half'][:12]} +Ranker.onnx +fp16 +TensorRT-RTX .*\(8.9\)", either("alias", "list"))


def test_an_alias_stands_for_a_key_in_commands_that_read(either, stored):
    suite, keys = stored
    assert either("info", f"{suite}:one", "--json")["record"]["key"] == keys["half"]
    assert "--compute-capability" in either("log", f"{suite}:prod", status=1)
    assert either("log", f"{suite}:prod", "--compute-capability", "8.6") == either("log", keys["ranker"][:8], "-f")
    assert either("diff", f"{suite}:one", keys["ranker"][:8], "--json")["keys"] == [keys["half"], keys["ranker"]]
    either("export", f"{suite}:one", "--format", "ort", "-o", "one.tar")
    assert either("pull", keys["half"][:10], "--no-detect", "--json")["key"] == keys["half"]
    assert "no key or alias nothing:here" in either("info", "nothing:here", status=1)
    assert "is not a key" in either("rm", f"{suite}:one", status=1)


def test_rm_and_hints_that_name_commands(either, server, stored):
    _, keys = stored
    refusal = either("rm", keys["fp8"][:12], status=1)
    assert f"hint: trtcache unpin {keys['fp8'][:12]}\n" in refusal
    assert "/engines" not in refusal + str(either("rm", keys["fp8"], "--json", status=1))
    assert "hint: trtcache alias list" in either("rm", keys["half"], status=1)
    key = build(server, "a.onnx", models.dense())
    either("rm", key, "0123456789ab", status=1)
    assert either("rm", key[:12], key, "--json") == {"removed": [key], "cancelled": []}
    assert server.client.get(f"/engines/{key}").status_code == 404


def test_a_job_is_found_by_name_followed_and_cancelled(remote, server):
    with server.held_build() as post:
        key = post(wait=0).json()["key"]
        assert remote("ls", "int8", key[:5], "--json")["items"][0]["name"] == "model"
        assert remote("rm", key, "--json") == {"removed": [], "cancelled": [key]}
    assert "was cancelled" in remote("log", key, "--follow", status=1)


def test_a_part_names_its_model(remote, server):
    name = f"split-{uuid.uuid4().hex[:5]}x.onnx"
    text = "(float[4, 4] x) => (float y) { a = Mul(x, x) b = Tanh(a) c = Add(b, x) y = Det(c) }"
    key = build(server, name, parsed(text), partition=True)
    part = server.client.get(f"/engines/{key}").json()["parts"][0]["key"]
    assert server.client.get(f"/engines/{part}").json()["part_of"] == [{"key": key, "name": name, "index": 0}]
    assert f"part 0 of {name}" in remote("ls", name)
    remote("rm", part)
    assert [it["key"] for it in remote("ls", name, "--status", "absent", "--json")["items"]] == [key]


def test_no_wait_on_a_server(remote):
    Path("m.onnx").write_bytes(models.as_bytes(models.dense()))
    assert "--no-wait writes no file" in remote("build", "m.onnx", "--no-wait", "-o", "m.engine", status=1)
    record = remote("build", "m.onnx", "--no-wait", "--json")
    assert (record["status"] in ("queued", "building"), record["name"]) == (True, "m.onnx")
    followed = remote("log", record["key"], "--follow")
    assert followed == remote("log", record["key"]) != ""
    assert remote("wait", record["key"], "--json")["status"] == "ready"


def test_without_a_server_the_build_outlives_the_command(tmp_path):
    (tmp_path / "m.onnx").write_bytes(models.as_bytes(models.dense()))
    started = run("build", "m.onnx", "--no-wait", "--cache-dir", "cache", cwd=tmp_path)
    assert "trtcache log" in started.stderr
    key = started.stdout.strip()
    eventually((tmp_path / "cache" / "v1" / "engines" / key[:2] / key).is_dir)


def test_a_layer_that_computes_only_shapes_is_called_untyped(remote, server):
    model = parsed("(float[n,4,8,8] x) => (float[?,?,?,?] y) {c = Conv(x, w)  y = Relu(c)}", w=(4, 4, 3, 3))
    keys = [server.build(model, {"dims": {"n": [1, most]}})["key"] for most in (4, 8)]
    assert "None" in remote("info", keys[0], "--json")["info"]["trtcache"]["layers_by_precision"]
    for text in (remote("info", keys[0]), remote("diff", *keys)):
        assert ("untyped" in text, "None" in text) == (True, False)

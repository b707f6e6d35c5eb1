"""The upkeep commands, run in this process while a server has the same directory."""

import json

import pytest
from typer.testing import CliRunner

from tests.support import models
from tests.support.desk import Desk, Order, flip
from tests.support.server import Server, eventually, problem
from trtcache_service.cli.main import app
from trtcache_service.tokens import create_token


def trtcache(cache, *arguments, status=0):
    result = CliRunner().invoke(app, [*arguments, "--cache-dir", str(cache)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.output


def test_ls_stats_and_pin_beside_a_server(server):
    record = server.build(model := models.dense(), {"labels": {"upkeep": "a\x1b[2Jb"}})
    key = record["key"]
    trtcache(server.cache, "pin", key[:12].upper())
    problem(server.client.delete(f"/engines/{key}"), 409, "in_use")
    assert trtcache(server.cache, "ls", "--label", "upkeep", "--json")["items"] == [server.get(record).json()]
    assert trtcache(server.cache, "ls", "--label", "upkeep", "--status", "absent", "--json")["items"] == []
    _, row = trtcache(server.cache, "ls", "--label", "upkeep").splitlines()
    assert row.startswith(f"{key[:12]}  ready, pinned  fp32")
    assert row.endswith(r"upkeep=a\x1b[2Jb")

    hits = server.client.get("/stats").json()["hits"]
    server.post(model)
    eventually(lambda: trtcache(server.cache, "stats", "--json")["hits"] == hits + 1)
    assert trtcache(server.cache, "stats", "--json")["stored"] == server.client.get("/stats").json()["stored"]
    assert "of 200.0 GB" in trtcache(server.cache, "stats")
    trtcache(server.cache, "unpin", key)
    assert server.client.delete(f"/engines/{key}").status_code == 204


def test_verify_beside_a_server_sets_damage_aside_and_the_server_builds_again(server):
    record = server.build(model := models.dense())
    flip(next(server.entry(record).glob("*.engine")))
    assert f"engines/{record['key']}: trt_serialized" in trtcache(server.cache, "verify", "--dry-run", status=1)
    assert server.entry(record).exists()
    assert record["key"] in [it["key"] for it in trtcache(server.cache, "verify", "--json", status=1)["damaged"]]
    assert not server.entry(record).exists()
    assert server.post(model).status_code == 201
    assert " 0 damaged" in trtcache(server.cache, "verify")


def test_prune_beside_a_server_spares_pins_and_the_running_build(server):
    pinned, other = server.build(models.dense()), server.build(models.dense())
    trtcache(server.cache, "pin", pinned["key"])
    with server.held_build() as post:
        running = post(wait=0).json()
        planned = trtcache(server.cache, "prune", "--max-size", "1", "--dry-run", "--json")
        assert other["key"] in [item["name"] for item in planned["removed"]]
        assert server.entry(other).exists()
        assert trtcache(server.cache, "prune", "--max-size", "1", "--json") == planned | {"dry_run": False}
    problem(server.get(other), 404, "not_found")
    assert [server.get(it, params={"wait": 150}).json()["status"] for it in (pinned, running)] == ["ready"] * 2
    trtcache(server.cache, "unpin", pinned["key"])


def test_upkeep_of_a_server_needs_the_scope_admin(tmp_path):
    tokens = {scope: create_token(tmp_path / "tokens", scope, scope) for scope in ("build", "admin")}
    with Server(tmp_path, "--tokens-file", str(tmp_path / "tokens")) as server:

        def remote(scope, *arguments, status=0):
            where = ["--server", str(server.client.base_url), "--token", tokens.get(scope, "")]
            return trtcache(tmp_path / "own", *arguments, *where, status=status)

        (model := tmp_path / "model.onnx").write_bytes(models.as_bytes(models.dense()))
        record = remote("build", "build", str(model), "--json")
        assert remote(None, "ls", "--json", status=1)["code"] == "unauthorized"
        assert "needs a token" in remote(None, "doctor", status=1)
        for command in ("verify", "prune"):
            assert "needs admin" in remote("build", command, status=1)
        assert remote("build", "pin", record["key"][:6], "--json") == {"key": record["key"], "pinned": True}
        server.client.put(
            f"/blobs/{models.digest(b'x')}", content=b"x", headers={"Authorization": f"Bearer {tokens['build']}"}
        )
        removed = remote("admin", "prune", "--max-size=1", "--json")["removed"]
        assert [it["name"] for it in removed] == [models.digest(b"x")[7:]]  # The pinned engine's source stays.
        assert remote("build", "stats", "--json")["max_size"] == 200 * 10**9
        assert "90m" in remote("admin", "prune", "--unused-for=soon", status=1)
        flip(next(server.entry(record).glob("*.engine")))
        assert [it["key"] for it in remote("admin", "verify", "--json", status=1)["damaged"]] == [record["key"]]
        assert remote("build", "ls", "--json") == {"items": []}


def test_prune_keeps_to_the_last_servers_limit(tmp_path):
    with Desk(tmp_path) as desk:
        desk.padding = 50_000
        old, new = desk.build(Order()).key, desk.build(Order()).key
    with Desk(tmp_path, max_size=80_000) as desk:
        desk.space.announce_limit()
    assert old in trtcache(tmp_path / "cache", "prune")
    assert desk.layout.keys("engines") == [new]


@pytest.mark.parametrize(
    ("folder", "arguments", "words"),
    [
        ("absent", ["verify"], "no cache directory"),
        ("newer", ["prune"], "has format v2"),
        ("", ["prune", "--unused-for", "soon"], "90m"),
        ("", ["prune", "--max-size", "big"], "--max-size"),
        ("", ["pin", "../x"], "not a key"),
        ("", ["pin", "abcd"], "No keys begin with abcd"),
    ],
)
def test_a_fault_is_one_line(tmp_path, folder, arguments, words):
    (tmp_path / "newer" / "v2").mkdir(parents=True)
    (line,) = trtcache(tmp_path / folder, *arguments, status=1).splitlines()
    assert words in line
    assert [path.name for path in (tmp_path / "newer").rglob("*")] == ["v2"]

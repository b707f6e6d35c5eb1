import codecs
import json
import re

import pytest

from tests.support import models
from tests.support.server import Server, eventually, problem, run
from trtcache.errors import ForbiddenError, InvalidOptionsError
from trtcache_service.api.access import OriginGuard
from trtcache_service.cli.commands.serve import require_loopback
from trtcache_service.tokens import SCOPES, create_token, read_grants, revoke_token

_KEY = "a" * 64


def _bearer(token):
    return {"Authorization": f"Bearer {token}"}


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guarded")
    tokens = {scope: create_token(folder / "tokens", f"{scope}-user", scope) for scope in SCOPES}
    secrets = {"TRTCACHE_TOKEN": tokens["admin"], "HF_TOKEN": "hub-secret", "AWS_SECRET_ACCESS_KEY": "bucket-secret"}
    with Server(folder, "--tokens-file", str(folder / "tokens"), **secrets) as server:
        server.tokens = tokens
        yield server


def test_every_route_needs_its_scope(guarded):
    paths = guarded.client.get("/openapi.json").json()["paths"]
    routes = [(method.upper(), path) for path, operations in paths.items() for method in operations]
    closed = [(method, path) for method, path in routes if path not in ("/healthz", "/readyz")]
    assert len(closed) > 15
    for method, path in closed:
        url = re.sub(r"\{\w+\}", _KEY, path)
        refusal = guarded.client.request(method, url)
        assert (refusal.status_code, refusal.headers["www-authenticate"]) == (401, "Bearer"), path
        answers = {
            scope: guarded.client.request(method, url, headers=_bearer(token)).status_code
            for scope, token in guarded.tokens.items()
        }
        refused = {"GET": [], "HEAD": [], "POST": ["read"], "PUT": ["read"], "DELETE": ["read", "build"]}[method]
        refused = (
            ["read", "build"]
            if path.startswith("/upkeep/") or path.endswith(("/cancel", "/sign", "/imports"))
            else refused
        )
        assert [scope for scope, status in answers.items() if status in (401, 403)] == refused, (method, path)
    assert [guarded.client.get(path).status_code for path in ("/healthz", "/readyz", "/docs")] == [200] * 3


def test_a_token_is_told_its_own_rights(guarded, server):
    team = create_token(guarded.folder / "tokens", "speech", "build", ["speech-*"])
    told = guarded.client.get("/token", headers=_bearer(team)).json()
    assert told == {"name": "speech", "scope": "build", "aliases": ["speech-*"], "can_sign": False}
    assert server.client.get("/token").json() == {"name": None, "scope": "admin", "aliases": [], "can_sign": False}


def test_a_stored_hash_or_a_near_token_is_no_token(guarded):
    stored = (guarded.folder / "tokens").read_text()
    assert not any(token in stored for token in guarded.tokens.values())
    for wrong in (stored.split()[0], stored.split()[0][7:], guarded.tokens["read"][:-1]):
        problem(guarded.client.get("/engines", headers=_bearer(wrong)), 401, "unauthorized")
    assert guarded.client.get("/engines", headers={"Authorization": f"bearer {guarded.tokens['read']}"}).is_success


def test_the_commands_change_a_running_service(guarded):
    flag = f"--tokens-file={guarded.folder / 'tokens'}"
    token = run("token", "create", "ci", "--scope", "Build", flag).stdout.strip()
    assert guarded.client.get("/stats", headers=_bearer(token)).status_code == 200
    assert {"name": "ci", "scope": "build"} in json.loads(run("token", "list", "--json", flag).stdout)
    assert run("token", "revoke", "ci", flag).returncode == 0
    problem(guarded.client.get("/stats", headers=_bearer(token)), 401, "unauthorized")
    assert (guarded.folder / "tokens").stat().st_mode & 0o077 == 0


def test_a_lost_tokens_file_lets_nobody_in(guarded):
    aside = (guarded.folder / "tokens").rename(guarded.folder / "aside")
    try:
        problem(guarded.client.get("/engines", headers=_bearer(guarded.tokens["admin"])), 503, "unavailable")
        problem(guarded.client.get("/engines"), 401, "unauthorized")
    finally:
        aside.rename(guarded.folder / "tokens")


def test_tokens_reach_no_log_and_no_worker_and_a_repeated_hit_needs_one(guarded, monkeypatch):
    token = guarded.tokens["admin"]
    with monkeypatch.context() as patch:
        patch.setitem(guarded.client.headers, "Authorization", f"Bearer {token}")
        with guarded.held_build() as post:
            record = post(wait=0).json()
            environment = guarded.worker().environ()
        guarded.get(record, params={"wait": 150, "access_token": token})
        guarded.client.get(f"/engines/{token}", headers={"X-Request-ID": token})
        assert [guarded.get(record, "info").status_code for _ in range(20)] == [200] * 20
        build_log = guarded.get(record, "log").text
    problem(guarded.get(record, "info"), 401, "unauthorized")
    assert "TMPDIR" in environment
    assert not {token, "hub-secret", "bucket-secret"} & set(environment.values())
    line = eventually(lambda: next((it for it in guarded.log_lines() if it.get("path") == "/engines/[token]"), None))
    assert line["token"] == "admin-user"
    assert token not in json.dumps(guarded.log_lines()) + build_log


@pytest.mark.parametrize(
    "save",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n", "\r\n\r\n").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: f"# ours\n{text.upper().replace(' CI', ' ci # robots').replace(' ', chr(9))}".encode(),
    ],
)
def test_a_tokens_file_as_editors_save_it(tmp_path, save):
    create_token(path := tmp_path / "tokens", "ci", "build")
    clean = read_grants(path)
    path.write_bytes(save(path.read_text()))
    assert read_grants(path) == clean
    create_token(path, "node", "read")
    revoke_token(path, "node")
    assert read_grants(path) == clean


def test_a_pasted_token_is_refused_and_not_shown(tmp_path):
    token = create_token(path := tmp_path / "tokens", "ci", "build")
    with pytest.raises(InvalidOptionsError, match="already"):
        create_token(path, "ci", "read")
    path.write_text(f"\n{token} admin ci\n")
    result = run("serve", "--port=0", f"--tokens-file={path}", f"--cache-dir={tmp_path}")
    assert (result.returncode, "Line 2" in result.stderr, token in result.stderr) == (1, True, False)


def test_with_no_tokens_only_loopback_is_bound(tmp_path):
    result = run("serve", "--host=0.0.0.0", "--port=0", f"--cache-dir={tmp_path}")
    assert (result.returncode, "--allow-anonymous" in result.stderr) == (1, True)
    for host in ("", "::", "0", "192.0.2.1"):
        with pytest.raises(InvalidOptionsError, match="--tokens-file"):
            require_loopback(host)
    for host in ("localhost", "127.0.0.2", "::1"):
        require_loopback(host)


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "rebound.example:8000"},
        {"Host": "localhost.example"},
        {"Origin": "https://page.example"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "script"},
    ],
)
def test_a_foreign_page_can_neither_read_nor_build(server, headers):
    before = server.files("blobs")
    problem(server.client.get("/engines", headers=headers), 403, "forbidden")
    files = {"model": models.as_bytes(models.dense())}
    problem(server.client.post("/engines", files=files, headers=headers), 403, "forbidden")
    assert server.files("blobs") <= before


def test_our_own_pages_and_followed_links_pass(server):
    for headers in (
        {"Origin": str(server.client.base_url), "Sec-Fetch-Site": "same-origin"},
        {"Host": "LocalHost:9000", "Origin": "http://localhost:9000"},
        {"Host": "[::1]:8000"},
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"},
    ):
        assert server.client.get("/engines", headers=headers).status_code == 200, headers


def test_an_open_service_knows_addresses_containers_and_the_names_that_it_was_given():
    guard = OriginGuard(("Engines.Example",), is_public=True)
    for host in (b"192.0.2.1:8000", b"trtcache:8000", b"engines.example."):
        guard.admit("GET", "/engines", {b"host": host})
    guard.admit("GET", "/readyz", {b"host": b"balancer.example"})
    with pytest.raises(ForbiddenError, match="--allowed-hosts"):
        guard.admit("GET", "/engines", {b"host": b"balancer.example"})

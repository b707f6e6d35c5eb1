"""How the page's files are served. No browser is needed."""

import re
from pathlib import Path

import pytest

import trtcache_service
from tests.support.server import problem

_FOLDER = Path(trtcache_service.__file__).parent / "web"


def test_the_page_has_a_strict_policy_and_is_no_part_of_the_api(server):
    page = server.client.get("/")
    assert (page.status_code, page.headers["content-type"]) == (200, "text/html; charset=utf-8")
    policy = dict(part.split(" ", 1) for part in page.headers["content-security-policy"].split("; "))
    assert policy["default-src"] == policy["frame-ancestors"] == policy["trusted-types"] == "'none'"
    assert set(policy.values()) == {"'none'", "'self'", "'script'"}
    assert not [path for path in server.client.get("/openapi.json").json()["paths"] if re.match("/(web|$)", path)]


def test_every_file_is_served_and_revalidated(server):
    paths = [path for path in _FOLDER.rglob("*.*") if path.name != "index.html"]
    assert {path.suffix for path in paths} == {".js", ".css", ".svg"}
    for path in paths:
        url = f"/web/{path.relative_to(_FOLDER)}"
        response = server.client.get(url)
        assert (response.content, response.headers["cache-control"]) == (path.read_bytes(), "no-cache")
        assert server.client.get(url, headers={"If-None-Match": response.headers["etag"]}).status_code == 304


@pytest.mark.parametrize("name", ["", "ui", "index.html", "nothing.js", "..%2Fsettings.py", "%00"])
def test_nothing_else_is_served(server, name):
    assert "has no file" in problem(server.client.get(f"/web/{name}"), 404, "not_found")


def test_the_openapi_page_takes_its_files_from_the_service(server):
    urls = re.findall(r"""(?:href=|src=|url: )["'](.*?)["']""", server.client.get("/docs").text)
    assert [url for url in urls if ":" in url or url.startswith("/")] == []
    types = {server.client.get(url).raise_for_status().headers["content-type"].partition(";")[0] for url in urls}
    assert types == {"text/css", "image/svg+xml", "text/javascript", "application/json"}

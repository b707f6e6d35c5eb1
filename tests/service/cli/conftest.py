import json

import pytest
from typer.testing import CliRunner

from trtcache_service.cli.main import app


@pytest.fixture
def trtcache(tmp_path, monkeypatch):
    """Runs a command in this process and in `tmp_path`. Gives its JSON, or else all that it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRTCACHE_CACHE_DIR", str(tmp_path / "own"))

    def run(*arguments, status=0):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return json.loads(result.stdout) if "--json" in arguments else result.output

    return run


@pytest.fixture
def remote(server, trtcache, monkeypatch):
    monkeypatch.setenv("TRTCACHE_SERVER", str(server.client.base_url))
    return trtcache


@pytest.fixture(params=["directory", "server"])
def either(request, server, trtcache, monkeypatch):
    """The shared server's cache, opened in each of the two ways."""
    if request.param == "server":
        return request.getfixturevalue("remote")
    monkeypatch.setenv("TRTCACHE_CACHE_DIR", str(server.cache))
    return trtcache

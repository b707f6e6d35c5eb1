"""Running commands in this process, and the examples on a page of the manual."""

import re
import shlex

from typer.testing import CliRunner

from tests.support.paths import DOCS
from trtcache_service.cli.main import app


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def use(server, folder, monkeypatch):
    """From now on commands run in the folder, and talk to the server."""
    monkeypatch.chdir(folder)
    monkeypatch.setenv("TRTCACHE_SERVER", str(server.client.base_url))
    monkeypatch.setenv("TRTCACHE_CACHE_DIR", str(folder / "own-cache"))


def blocks(page, language):
    text = (DOCS / page).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def examples(page):
    """The arguments of each command."""
    lines = [shlex.split(it, comments=True) for it in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()]
    assert {line[0] for line in lines} == {"trtcache"}
    return [line[1:] for line in lines]

"""The examples of docs/guides/pipeline.md, run as they stand there."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.support import models
from tests.support.paths import DOCS
from tests.support.server import COMMAND

_PAGE = (DOCS / "guides/pipeline.md").read_text()


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", _PAGE, re.DOTALL | re.MULTILINE)


def shell(script):
    if not (shutil.which("curl") and shutil.which("jq")):
        pytest.skip("the examples need curl and jq")
    return subprocess.run(["sh", "-ec", script], capture_output=True, text=True, timeout=300)


@pytest.fixture(autouse=True)
def checkout(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRTCACHE_SERVER", str(server.client.base_url))
    monkeypatch.setenv("TRTCACHE_CACHE_DIR", str(tmp_path / "own"))
    monkeypatch.setenv("PATH", str(Path(COMMAND).parent), prepend=os.pathsep)
    Path("options.json").write_text(*blocks("json"))
    Path("model.onnx").write_bytes(models.as_bytes(models.dense("batch")))


def check_released(server):
    """The alias names this model's engine, and model.engine is that engine."""
    record = server.client.get("/aliases/ranker:prod").json()
    asked = server.post(Path("model.onnx").read_bytes(), yaml.safe_load(*blocks("json")), dry_run=True).json()
    assert (record["key"], record["precision"]) == (asked["key"], "fp16")
    assert Path("model.engine").read_bytes() == server.get(record, "blob").content


def test_curl(server):
    for _ in ("miss", "hit"):
        result = shell(blocks("sh")[0])
        assert result.returncode == 0, result.stderr
        check_released(server)
    Path("model.onnx").write_bytes(b"no model")
    result = shell(blocks("sh")[0])
    assert (result.returncode, "ONNX" in result.stderr) == (1, True)


def test_python(server, capsys):
    exec(*blocks("python"), {})
    check_released(server)
    assert "upload 100%" in capsys.readouterr().out


def test_the_ci_job_and_the_node(server, monkeypatch):
    monkeypatch.setenv("GITHUB_SHA", "0123abc")
    steps = yaml.safe_load(*blocks("yaml"))["jobs"]["engine"]["steps"]
    for script in [*(step["run"] for step in steps if "run" in step), blocks("sh")[1]]:
        result = shell(script)
        assert (result.returncode, "\x1b" in result.stderr) == (0, False), result.stderr
    check_released(server)

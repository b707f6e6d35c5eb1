import hashlib
import json
import shutil
import tomllib
from pathlib import Path

import pytest

from tests.service.trtexec.commands import blocks, examples, invoke, use
from tests.support import models

ONE = '[models.a]\npath = "a.onnx"\n'
TWO = ONE + '[models.b]\npath = "b.onnx"\n'


@pytest.fixture(autouse=True)
def _on_the_server(server, tmp_path, monkeypatch):
    use(server, tmp_path, monkeypatch)


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(content.encode() if isinstance(content, str) else models.as_bytes(content))


def sync(*flags, code=None):
    """The outcomes by name and state."""
    result = invoke("sync", "--json", *flags)
    answer = json.loads(result.stdout)
    assert (result.exit_code > 0, answer.get("code")) == (bool(code), code), result.output
    return {(it["name"], it["state"]): it for it in answer.get("engines", [])}


def locked():
    return tomllib.loads(Path("engines.lock").read_text())["engines"]


def builds(server):
    return sum(line["message"].startswith("Building ") for line in server.log_lines())


def test_the_pages_example(server, tmp_path):
    detector, samples = models.conv("batch"), models.images()
    write({"engines.toml": blocks("guides/sync.md", "toml")[0], "data/samples.npy": samples})
    write({"models/encoder.onnx": models.dense(), "models/detector.onnx": detector})
    update, check, fetch = examples("guides/sync.md")
    asked = len(server.log_lines())
    assert invoke(*update).stdout.count("built ") == 4
    lock, text = locked(), Path("engines.lock").read_text()
    assert [word for word in (str(tmp_path), "127.0.0.1", "onnx") if word in text] == []
    for engine in lock.values():
        record = server.get(engine).json()
        assert (record["pinned"], record["engine"]["sha256"]) == (True, engine["sha256"])
    options = {"precision": "int8", "target": {"compute_capability": "8.9"}} | models.batches("x", 1, 8, 32, 8, 8)
    assert (
        server.post(detector, options, calibration_data=samples, dry_run=True).json()["key"]
        == lock["detector/int8/ada"]["key"]
    )
    # No build was waited for before all had been asked for.
    requests = [it for it in server.log_lines()[asked:] if it["message"] == "request" and it["method"] != "PUT"]
    assert [it["status"] for it in requests if it["status"] != 422][:4] == [202] * 4

    before = builds(server)
    assert (invoke(*update).stdout.count("cached "), Path("engines.lock").read_text()) == (4, text)
    assert invoke(*check).stdout.count("current ") == 4
    shutil.rmtree("models"), shutil.rmtree("data")
    assert invoke(*fetch).exit_code == 0
    fetched = {str(it): hashlib.sha256(it.read_bytes()).hexdigest() for it in Path("engines").rglob("*.engine")}
    names = ("encoder/fp16", "detector/fp16", "detector/int8")
    assert fetched == {f"engines/{name}-ada.engine": lock[f"{name}/ada"]["sha256"] for name in names}
    assert builds(server) == before


def test_a_lock_file_through_its_changes(server):
    a, b = "a/fp32/default", "b/fp32/default"
    write({"engines.toml": TWO, "a.onnx": (first := models.dense()), "b.onnx": models.dense()})
    sync("--check", code="not_found")
    assert set(sync("-o", "out")) == {(name, state) for name in (a, b) for state in ("built", "fetched")}
    lock, text, before = locked(), Path("engines.lock").read_text(), builds(server)

    write({"a.onnx": models.renamed(first)})
    assert set(sync("--check")) == {(a, "current"), (b, "current")}
    assert set(sync("--check", "--cache-dir", "empty")) == {(a, "absent"), (b, "absent")}
    write({"a.onnx": models.dense(), "engines.toml": TWO + "options.builder.tf32 = false"})
    stale = sync("--check", code="stale_lock")
    assert ("in the model." in stale[a, "stale"]["detail"], "in builder.tf32." in stale[b, "stale"]["detail"]) == (
        True,
        True,
    )
    write({"a.onnx": first, "engines.toml": TWO.replace("models.b", "models.c")})
    assert set(sync("--check", code="stale_lock")) == {(a, "current"), (b, "stale"), ("c/fp32/default", "stale")}
    sync("--locked", code="stale_lock")
    assert (builds(server), Path("engines.lock").read_text()) == (before, text)

    # A renamed engine has not left the lock file. One that has stays pinned, unless that is asked for.
    assert set(sync("--unpin")) == {(a, "cached"), ("c/fp32/default", "cached")}
    for flags, is_pinned in (([], True), (["--unpin"], False)):
        write({"engines.toml": ONE, "engines.lock": text})
        assert ("trtcache unpin" in sync(*flags)[b, "dropped"]["detail"]) == is_pinned
        assert (server.get(lock[b]).json()["pinned"], list(locked())) == (is_pinned, [a])

    write({"engines.toml": TWO, "engines.lock": text, "out/a/fp32-default.engine": "damaged"})
    assert server.client.delete(f"/engines/{lock[b]['key']}").is_success
    assert "does not have" in sync("--check", code="stale_lock")[b, "stale"]["detail"]
    Path("engines.toml").unlink()
    assert set(sync("--locked", "-o", "out", "--cache-dir", server.cache)) == {(a, "fetched"), (b, "present")}
    assert Path("out/a/fp32-default.engine").read_bytes() == server.get(lock[a], "blob").content
    assert set(sync("--locked", "--max-copies", "0", code="engine_not_kept")) == {(a, "fetched"), (b, "failed")}

    write({"engines.toml": ONE, "engines.lock": text.replace(lock[a]["sha256"], "0" * 64)})
    assert "other bytes" in sync("--check", code="stale_lock")[a, "stale"]["detail"]
    write({"engines.lock": "<<<<<<< HEAD\n"})
    assert (set(sync()), locked(), builds(server)) == ({(a, "cached")}, {a: lock[a]}, before)


def test_a_failure_stops_no_other_build_and_writes_no_lock_file():
    write(
        {"engines.toml": TWO + '[models.c]\npath = "c.onnx"', "a.onnx": models.dense("batch"), "c.onnx": models.dense()}
    )
    outcomes = sync(code="profile_required")
    assert list(outcomes) == [("a/fp32/default", "failed"), ("b", "failed"), ("c/fp32/default", "built")]
    assert ("b.onnx" in outcomes["b", "failed"]["error"]["detail"], Path("engines.lock").exists()) == (True, False)


@pytest.mark.parametrize("flags", [["--check", "--locked"], ["--only", "a"], ["--locked", "--unpin"]])
def test_flags_that_clash_are_refused(flags):
    assert invoke("sync", *flags).exit_code == 2

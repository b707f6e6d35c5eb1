"""Each command, on a directory and through a server."""

import json
import re
import sys
import tarfile
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.cache.client.proxy import Proxy
from tests.service.build.partition.helpers import parsed
from tests.support import models
from tests.support.desk import flip
from tests.support.paths import DOCS
from trtcache import Progress
from trtcache.cli.output import progress_display
from trtcache_service.cli.commands import COMMANDS


def save(content, name="model.onnx"):
    Path(name).write_bytes(models.as_bytes(content))
    return name


@pytest.fixture(scope="module")
def built(server):
    """One model in two precisions, and for Ada alone."""
    model, wishes = models.conv(), [{}, {"precision": "fp16"}, {"target": {"compute_capability": "8.9"}}]
    records = [server.build(model, options | {"labels": {"note": "a\x1b[2Jb"}}) for options in wishes]
    return model, [it["key"] for it in records], [server.get(it, "blob").content for it in records]


def test_every_command_has_help_and_takes_json_and_a_server(trtcache):
    listing = trtcache("--help")
    own_machine = {"serve", "plugin", "token", "alias", "worker", "move-in", "signing-key"}
    for words in [*([name] for name in COMMANDS), *(["alias", it] for it in ("set", "list", "rollback", "delete"))]:
        assert f"\n  {words[0]} " in listing
        text = trtcache(*words, "--help")
        assert text.startswith(f"Usage: root {' '.join(words)}")
        assert words[-1] in own_machine or ("--json" in text and "--server" in text)
    assert "'build'" in trtcache("biuld", status=2)
    assert "trtexec" in trtcache("/usr/src/tensorrt/bin/trtexec", "--help")


def test_the_manual_names_every_command_and_flag(trtcache):
    page = "".join((DOCS / "reference" / name).read_text() for name in ("commands.md", "settings.md"))
    described_elsewhere = {"trtexec", "sync", "plugin", "serve", "worker", "move-in"}
    for name in COMMANDS:
        assert re.search(rf"(trtcache |`){name}\b", page)
        flags = re.findall(r"^  (?:-\w, )?--([\w-]+)", trtcache(name, "--help"), re.MULTILINE)
        for flag in [] if name in described_elsewhere else set(flags) - {"help"}:
            assert re.search(rf"--(no-)?{flag}\b|`{flag.upper().replace('-', '_')}`", page), flag


def test_key_and_why_build_nothing(either, server, built):
    model, (key, *_), _ = built
    before = server.files("engines", "jobs")
    assert either("key", save(model)) == f"{key}\n"
    assert either("why", "model.onnx", "--exit-code") == f"Hit: {key}\n"
    missed = either("why", "model.onnx", "--no-tf32", "--json")
    assert (missed["status"], missed["miss"]["nearest"], missed["miss"]["changed"]) == ("absent", key, ["builder.tf32"])
    assert re.search(r"builder.tf32 +true +false", either("why", "model.onnx", "--no-tf32", "--exit-code", status=3))
    assert server.files("engines", "jobs") == before
    assert either("hash", "model.onnx", "--json") == {"graph_hash": missed["graph_hash"]}


def test_every_flag_of_a_request_is_the_option_of_its_name(remote, built):
    options = {
        "precision": "int8",
        "remainder": "fp16",
        "keep_float": ["conv1"],
        "fold_constants": True,
        "partition": True,
        "partition_min_nodes": 2,
        "calibration": {"method": "percentile", "percentile": 99.5},
        "accuracy": {"min_cosine": 0, "min_top1_agreement": 0.5, "on_miss": "fail"},
        "target": {"compute_capability": ["8.6", "8.9"], "platform": "linux-x86_64"},
        "builder": {"optimization_level": 0, "workspace_mib": 0, "tf32": False, "sparsity": True},
    }
    flat = {name: value for name, value in options.items() if not isinstance(value, dict)}
    flat |= {f"calibration_{name}": value for name, value in options["calibration"].items()}
    flat |= options["accuracy"] | options["target"] | options["builder"]
    flags = [
        f"--{'no-' * (not it)}{name}" if isinstance(it, bool) else f"--{name}={it}"
        for name, value in ((name.replace("_", "-"), value) for name, value in flat.items())
        for it in (value if isinstance(value, list) else [value])
    ]
    asked = ["key", save(built[0]), "--calibration-data", save(models.images(), "data.npy"), "--json"]
    by_file = remote(*asked, "--options", save(json.dumps(options).encode(), "options.json"))
    assert remote(*asked, *flags)["key"] == by_file["key"] != remote(*asked)["key"]
    assert remote(*asked, "--target-backend=tensorrt", status=1)["code"] == "target_unavailable"
    assert remote(*asked, "--plugin=libx.so", status=1)["code"] == "plugin_error"


def test_diff(either, built):
    _, (fp32, fp16, _), _ = built
    assert either("diff", fp32[:8], fp16, "--json")["changed"] == ["precision"]
    text = either("diff", fp32, fp16, "--exit-code", status=3)
    assert re.search(r"precision +fp32 +fp16", text)
    assert re.search(r"conv1 +Float +Half", text)
    assert "LAYER" not in either("diff", fp32, fp32, "--exit-code")


def test_info_of_a_key_and_of_a_file(either, built):
    _, (key, *_), (engine, *_) = built
    found = either("info", save(engine, "any name"), "--json")
    assert (found["record"]["key"], found["file"]["version"]) == (key, found["record"]["target"]["version"])
    assert (found["file"]["backend"], found["file"]["warnings"]) == ("tensorrt-rtx", [])
    assert either("info", key[:10], "--json") == found | {"file": None}
    text = either("info", "any name", "--layers")
    assert all(part in text for part in (key, "x: Float 1x32x8x8", "conv1", r"note=a\x1b[2Jb"))


_CLASSIC = b"ftrt" + bytes(12) + (32).to_bytes(8, "little") + bytes([10, 16, 1, 11]) + b"rest"


@pytest.mark.parametrize(
    ("content", "words", "status"),
    [
        (_CLASSIC, "TensorRT 10.16.1.11", 0),
        (_CLASSIC[:-1], "cut short", 0),
        (b"\x02\0\0\0{}" + _CLASSIC, "Ultralytics", 0),
        (b"ptrt" + bytes(40), "before TensorRT 10", 0),
        (b"\xff\xff\xff\xff{", "not a TensorRT plan", 1),
        (b"ftrt", "not a TensorRT plan", 1),
        (b"", "not a TensorRT plan", 1),
    ],
)
def test_info_of_a_file_that_the_cache_does_not_know(trtcache, content, words, status):
    text = trtcache("info", save(content, "some.plan"), status=status)
    assert words in text
    assert ("none found" in text) == (status == 0)


def test_alias_and_pull(either, built, tmp_path):
    _, (fp32, fp16, ada), engines = built
    name = f"{tmp_path.name}:prod"
    node = ["--no-detect", "--compute-capability"]
    assert either("alias", "set", name, fp32[:8], ada, "--if-match=0", "--json")["revision"] == 1
    assert either("alias", "set", name, fp16, "--if-match=0", "--json", status=1)["code"] == "precondition_failed"
    assert either("pull", name, *node, "8.9", "--json")["key"] == ada
    assert Path(f"{tmp_path.name}-prod.engine").read_bytes() == engines[2]
    refusal = either("pull", name, *node, "9.0", "-o", "out", status=1)
    assert re.search(r"The node has: .*compute capability 9.0\. The alias has: .*\(8\.9\)", refusal)
    assert either("pull", fp32, "--sha256", "0" * 64, "-o", "out", "--json", status=1)["code"] == "engine_not_kept"
    assert not Path("out").exists()

    either("alias", "set", name, fp16, "--if-match=1")
    assert (fp16[:12] in (shown := either("alias", "show", name)), ada[:12] in shown) == (True, False)
    assert either("alias", "rollback", name, "--json")["revision"] == 3
    assert either("alias", "history", name).count(ada[:12]) == 2
    assert name in either("alias", "list")
    either("alias", "delete", name, "--if-match=3")
    assert name not in [it["name"] for it in either("alias", "list", "--json")["items"]]
    assert either("pull", "../x", "--json", status=1)["code"] == "invalid_options"


def test_export_as_a_tar_and_into_a_folder(either, built):
    _, (key, *_), (engine, *_) = built
    assert "net-ort.tar" in either("export", key[:8], "--format=ORT", "--name=net").splitlines()
    with tarfile.open("net-ort.tar") as tar:
        members = {member.name: tar.extractfile(member).read() for member in tar}
    files = either("export", key, "--format=ort", "--name=net", "-o", "new/folder", "--json")["files"]
    assert {Path(file).name: Path(file).read_bytes() for file in files} == members
    assert engine in members.values()
    assert "classic" in either("export", key, "--format=triton", "-o", "repository", status=1).lower()
    assert not Path("repository").exists()


@pytest.fixture(scope="module")
def partly_supported():
    text = """(float[1,32] x) => (float[1,32] y) {
        a = MatMul(x, w1)  b = Relu(a)  c = Reshape(b, cubes)  d = Det(c)  e = Tile(d, four)  y = Add(e, b) }"""
    return parsed(text, w1=(32, 32), cubes=np.int64([0, 8, 2, 2]), four=np.int64([1, 4]))


def test_a_partly_supported_model(server, partly_supported, either):
    if not server.client.get("/engines", params={"label": "partly"}).json()["items"]:  # in the server, which is warm
        server.post(partly_supported, route="/analyses")
        server.build(partly_supported, {"partition": True, "labels": {"partly": ""}})
    assert re.search(r"\nD +Det ", either("analyze", save(partly_supported), "--exit-code", status=3))
    assert either("analyze", "model.onnx", "--json")["supported"] is False
    record = either("build", "model.onnx", "--partition", "-o", "parts", "--json")
    listing = json.loads(Path("parts/parts.json").read_text())
    assert [part["file"] for part in listing["parts"]] == ["part-0.engine", "part-1.onnx"]
    assert Path("parts/part-0.engine").read_bytes() == server.get(record["parts"][0], "blob").content
    assert "Det" in [node.op_type for node in onnx.load("parts/part-1.onnx").graph.node]
    assert "Give a folder" in either("build", "model.onnx", "--partition", "-o", "parts/parts.json", status=1)


def test_the_model_is_saved_also_when_the_build_fails(remote):
    assert "Det" in remote("build", save(models.conv(last="Det")), "--save-model", "failed.onnx", status=1)
    assert onnx.load("failed.onnx").graph.node[-1].op_type == "Det"
    assert "one of the inputs" in remote("build", "model.onnx", "--save-model", "model.onnx", status=1)


def test_a_miss_is_explained_in_plain_lines_and_an_outage_has_its_own_status(server, trtcache, built):
    model, (key, *_), _ = built
    with Proxy(server) as proxy:
        where = ["--server", proxy.url, "--retry-for=0.3"]
        command = ["build", save(model), "--optimization-level=1", "-o", "out", *where]
        text = trtcache(*command, "--save-model", "given.onnx")
        assert f"Cache miss. It differs from {key[:12]} in builder.optimization_level (3, now 1)" in text
        assert ("build...\n" in text, "\x1b" in text, "\r" in text) == (True, False, False)
        assert len(onnx.load("given.onnx").graph.node) == 4
        assert "Cache hit" in trtcache(*command)
        engine = Path("out").read_bytes()
        findings = trtcache("doctor", "--build", *where, "--json")
        assert [(it["check"], it["status"]) for it in findings] == [
            ("server", "ok"),
            ("target 0", "ok"),
            ("build", "ok"),
        ]

        proxy.is_down = True
        Path("out").unlink()
        assert (trtcache(*command).count("The local copy"), Path("out").read_bytes()) == (1, engine)
        assert "Trying again" in trtcache("stats", *where, status=4)
        assert trtcache("info", "out", *where, "--json")["file"]["backend"] == "tensorrt-rtx"


def test_a_ci_job_with_a_terminal_gets_no_bar(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("CI", "true")
    with progress_display() as show:
        for fraction in (0, 0.5):
            show(Progress(step="build", fraction=fraction))
    assert capsys.readouterr().err == "build...\n"


def test_doctor_checks_the_plugin_directory(trtcache):
    Path("plugins").mkdir()
    save(b"no library", "plugins/notes.so")
    findings = trtcache("doctor", "--plugin-dir=plugins", "--json", status=1)
    assert [it["check"] for it in findings if it["status"] == "problem"] == ["plugin notes.so"]


def test_cancel_stops_a_build_and_leaves_an_engine(either, server, built):
    with server.held_build() as post:
        assert either("cancel", post(wait=0).json()["key"][:12], "--json")["status"] == "cancelled"
    assert either("cancel", built[1][0], "--json", status=1)["code"] == "already_finished"
    assert either("info", built[1][0], "--json")["record"]["status"] == "ready"


def test_a_build_makes_a_lost_table_again_though_the_cache_has_lost_the_data_too(either, server):
    data = save(models.images(), "data.npy")
    command = ["build", save(models.conv()), "--precision", "int8", "--calibration-data", data, "--json"]
    first = either(*command)
    table = server.table(first).read_bytes()
    flip(server.table(first))
    next(server.cache.glob(f"v1/blobs/*/{models.digest(Path(data).read_bytes())[7:]}")).unlink()
    again = either(*command)
    assert (again["cached"], again["engine"], server.table(first).read_bytes()) == (True, first["engine"], table)

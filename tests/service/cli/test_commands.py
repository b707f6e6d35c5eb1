import json
import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest

from tests.support import models
from tests.support.server import COMMAND, run


def _save(folder, content, name="model.onnx"):
    (folder / name).write_bytes(models.as_bytes(content))
    return folder / name


def test_build_needs_no_server_and_gives_the_services_key_and_files(server, tmp_path):
    model = models.dense("n", name="input:0")
    path = _save(tmp_path, model)
    (tmp_path / "onnx.py").write_text("raise SystemExit('the current folder was imported from')")
    options = _save(
        tmp_path, b'\xef\xbb\xbf{\r\n"builder": {"tf32": false, "optimization_level": 1}\r\n}\r\n', "o.json"
    )
    flags = ["--shape", "input:0=1x32,4x32", "--options", options, "--optimization-level", 2, "--label", "by=a=b"]
    built = run("build", path, *flags, "-o", "new/out.engine", "--cache-dir", server.cache, "--json", cwd=tmp_path)
    assert built.returncode == 0, built.stderr
    record = json.loads(built.stdout)
    assert (record["cached"], record["labels"]) == (False, {"by": "a=b"})
    assert "\x1b" not in built.stderr

    same = models.batches("input:0", 1, 4, 32) | {"builder": {"tf32": False, "optimization_level": 2}}
    assert server.post(model, same).json() == record | {"cached": True, "miss": None}
    assert server.get(record, "blob").content == (tmp_path / "new" / "out.engine").read_bytes()
    hit = run("build", path, *flags, TRTCACHE_CACHE_DIR=str(server.cache))
    assert (hit.stdout, hit.stderr.startswith("Cache hit")) == (record["key"] + "\n", True)
    assert run("hash", path).stdout == record["graph_hash"] + "\n"


def test_int8_with_no_cache_directory_set_makes_the_default_and_shows_a_bar(tmp_path):
    model, data = _save(tmp_path, models.conv()), _save(tmp_path, models.images(), "data.npy")
    command = [COMMAND, "build", model, "--precision=int8", f"--calibration-data={data}", "--no-use-static-engine"]
    environment = os.environ | {
        "XDG_CACHE_HOME": str(tmp_path / "home"),
        "TMPDIR": str(tmp_path),
        "TERM": "xterm",
        "CI": "",
    }
    screen, terminal = pty.openpty()
    shown = b""
    with subprocess.Popen([*command, "-o", tmp_path / "out"], stderr=terminal, env=environment) as process:
        os.close(terminal)
        with suppress(OSError):  # how a terminal says that its program has gone
            while chunk := os.read(screen, 4096):
                shown += chunk
    os.close(screen)
    assert process.returncode == 0, shown
    assert "━" in shown.decode()
    assert b"build: " in shown
    cache = tmp_path / "home" / "trtcache"
    assert [len(list(cache.rglob(name))) for name in ("trt_calib_*", "engine_info_*", "*.engine")] == [1, 1, 0]
    assert (tmp_path / "out").read_bytes().startswith(b"vtrt")


def test_a_failed_build_leaves_the_old_output_and_says_why(tmp_path):
    output = _save(tmp_path, b"the old engine", "out.engine")
    result = run("build", _save(tmp_path, models.conv(last="Det")), "-o", output, "--cache-dir", tmp_path, "--json")
    assert (result.returncode, json.loads(result.stdout)["code"]) == (1, "unsupported_operator")
    assert "Det node 'last'" in result.stderr
    assert output.read_bytes() == b"the old engine"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["build", "absent.onnx"], "'absent.onnx' does not exist"),
        (["build", "model.onnx"], "Add these flags, with your own numbers: --dim n=1,1,8"),
        (["build", "model.onnx", "-o", "model.onnx"], "one of the inputs"),
        (["build", "linked.onnx"], "link that leaves the model's folder"),
        (["hash", "hf://owner"], "hf://owner/repo/file"),
        (["serve", "--cache-dir", "model.onnx/cache"], "model.onnx/cache cannot be written: Not a directory"),
        (["serve", "--max-upload", "lots"], "TRTCACHE_MAX_UPLOAD"),
    ],
)
def test_a_fault_is_one_line_with_its_remedy(tmp_path, arguments, words):
    folder = tmp_path / "models"
    folder.mkdir()
    _save(folder, models.dense("n"))
    linked, weights = models.split_external(models.dense(), "w.bin")
    _save(folder, linked, "linked.onnx")
    (folder / "w.bin").symlink_to(_save(tmp_path, weights, "outside.bin"))
    result = run(*arguments, cwd=folder, TRTCACHE_CACHE_DIR=str(tmp_path / "cache"))
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1), result.stderr
    assert words in result.stderr


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("import trtcache", "onnx onnxruntime fastapi tensorrt_rtx"),
        (
            "from trtcache_service.cli.main import app; app(['--help'], standalone_mode=False)",
            "onnx onnxruntime fastapi tensorrt_rtx pydantic httpx rich",
        ),
        ("import trtcache_service.api.app", "onnxruntime tensorrt_rtx"),
        (
            "import trtcache_service.jobs.local.fork_server_main, os; assert len(os.listdir('/proc/self/task')) == 1",
            "tensorrt_rtx",
        ),
    ],
)
def test_heavy_libraries_stay_where_they_are_needed(code, absent):
    script = f"import sys; {code}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert set(absent.split()) & set(loaded.splitlines()[-1].split()) == set()


def test_calibrate_takes_a_folder_of_images_and_its_table_builds_with_no_data(tmp_path):
    _save(tmp_path, models.picture_model())
    (photos := tmp_path / "photos").mkdir()
    for name, content in {
        "1.JPG": models.picture("white", "JPEG"),
        "2.png": models.picture("red"),
        ".DS_Store": b"x",
    }.items():
        _save(photos, content, name)
    flags = ["--calibration-data=photos", '--preprocess={"scale": "1/255"}', "--calibration-method=minmax"]
    where = {"cwd": tmp_path, "TRTCACHE_CACHE_DIR": str(tmp_path / "cache")}
    made = run("calibrate", "model.onnx", *flags, "-o", "table", "--header", "TRT-8601-MinMaxCalibration", **where)
    assert made.returncode == 0, made.stderr
    assert (tmp_path / "table").read_text().startswith("TRT-8601-MinMaxCalibration\nx: 3c010204\n")
    hit = run("calibrate", "model.onnx", *flags, "-o", "table.json", "--format", "json", **where)
    assert (hit.stdout, hit.stderr.startswith("Cache hit")) == (made.stdout, True)
    assert list(tmp_path.rglob("*.engine")) == []

    built = run("build", "model.onnx", "--precision=int8", "--calibration-table=table.json", "--json", **where)
    assert json.loads(built.stdout)["calibration"]["tensors"] == 2


def test_a_local_hit_imports_no_heavy_library(tmp_path):
    _save(tmp_path, models.dense())
    arguments = ["build", "model.onnx", "--cache-dir=cache", "-o", "model.engine"]
    assert run(*arguments, cwd=tmp_path).returncode == 0
    report = run(*arguments, cwd=tmp_path, PYTHONPROFILEIMPORTTIME="1").stderr
    imported = {line.rpartition("|")[2].strip() for line in report.splitlines()}
    assert ("Cache hit" in report, "pydantic" in imported) == (True, True)
    assert imported & {"onnx", "numpy", "httpx", "fastapi", "rich"} == set()

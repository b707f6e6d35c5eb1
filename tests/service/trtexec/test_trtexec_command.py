import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

from tests.cache.keys.machines import H100, L4, classic
from tests.service.trtexec.commands import examples, invoke, use
from tests.support import models, plugins
from tests.support.paths import DOCS
from tests.support.server import Server
from trtcache.errors import TargetUnavailableError
from trtcache_service.trtexec.flags import FLAGS
from trtcache_service.trtexec.line import Line
from trtcache_service.trtexec.run import _choose_device

TABLE = b"TRT-8601-EntropyCalibration2\nx: 3d010204\nc1: 3f010204\nr1: 3f010204\nc2: 41010204\ny: 41010204\n"


@pytest.fixture
def model(server, tmp_path, monkeypatch):
    use(server, tmp_path, monkeypatch)
    Path("model.onnx").write_bytes(models.as_bytes(model := models.conv("batch")))
    return model


def test_the_pages_examples_build_what_the_equal_options_do(server, model):
    Path("samples.npy").write_bytes(models.as_bytes(samples := models.images()))
    Path("calib.cache").write_bytes(TABLE)
    one, ranged = [{"x": [1, 32, 8, 8]}], [{"x": {"min": [1, 32, 8, 8], "opt": [4, 32, 8, 8], "max": [8, 32, 8, 8]}}]
    mixed = {"precision": "int8", "remainder": "fp16", "keep_float": ["conv1"], "profiles": one}
    equal = [
        ("model.engine", {"precision": "fp16", "profiles": ranged}, {}),
        ("model.engine", {"profiles": [{"x": [4, 32, 8, 8]}], "builder": {"workspace_mib": 4096}}, {}),
        ("int8.engine", {"precision": "int8", "profiles": one}, {"calibration_data": samples}),
        ("mixed.engine", mixed, {"calibration_table": TABLE}),
    ]
    for arguments, (file, options, parts) in zip(examples("guides/trtexec.md"), equal, strict=True):
        result = invoke(*arguments)
        assert result.exit_code == 0, result.output
        record = server.post(model, options, dry_run=True, **parts).json()
        assert (result.stdout, record["status"]) == (f"{record['key']}\n", "ready")
        assert Path(file).read_bytes() == server.get(record, "blob").content
        if "--warmUp=500" in arguments:
            assert "note: --warmUp, --duration ignored" in result.stderr
            assert json.loads(Path("layers.json").read_text()) == server.get(record, "info").json()

    # The last again, on the directory itself.
    again = invoke(*arguments, "--cache-dir", server.cache, "--json", "--dumpLayerInfo", "--device=0")
    assert (json.loads(again.stdout)["key"], json.loads(again.stdout)["cached"]) == (record["key"], True)
    assert ('"LayerType"' in again.stderr, "--device ignored" in again.stderr) == (True, True)
    assert server.builds_of(record) == 1


def test_the_page_has_every_flag_that_is_honoured_and_no_flag_that_is_unknown():
    text = (DOCS / "reference/trtexec-flags.md").read_text()
    named = set(re.findall(r"`(--\w+)`", text.partition("## Flags that are honoured")[2])) - {"--gpus"}
    assert (
        {it.name for it in FLAGS.values() if it.handling == "honoured"} <= named <= {it.name for it in FLAGS.values()}
    )


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        ([], "profile_required", "--minShapes=x:1x32x8x8 --optShapes=x:1x32x8x8 --maxShapes=x:8x32x8x8"),
        (["--shapes=x:1x32x8x8", "--int8"], "calibration_required", "--calib=TABLE"),
        (["--shapes=x:1x32x8x8", "--useDLACore=0"], "invalid_options", "--useDLACore"),
        (["--shapes=x:1x32x8x8", "--vc"], "invalid_options", "--vc"),
        (["--hardwareCompatibilityLevel=ampere+"], "target_unavailable", "--hardwareCompatibilityLevel"),
        (["--safe"], "invalid_options", "--safe cannot be honoured"),
        (["--exportLayerInfo=model.onnx"], "invalid_options", "--exportLayerInfo 'model.onnx' is one of the inputs"),
        (["--exportLayerInfo=./model.engine"], "invalid_options", "name one file"),
        (["--exportLayerInfo=new/"], "invalid_options", "--exportLayerInfo 'new/' is a folder"),
    ],
)
def test_a_refusal_names_the_flag_and_writes_nothing(model, flags, code, message):
    result = invoke("trtexec", "--onnx=model.onnx", "--saveEngine=model.engine", "--json", *flags)
    assert (result.exit_code > 0, json.loads(result.stdout)["code"]) == (True, code)
    assert (message in result.stderr, Path("model.engine").exists()) == (True, False), result.stderr


def test_a_line_needs_a_model():
    assert "Add --onnx" in invoke("trtexec", "--fp16").stderr
    assert [invoke("trtexec", *flags).exit_code for flags in ([], ["-h"], ["--help"])] == [2, 0, 0]


def test_device_chooses_among_this_machines_gpus():
    class Cache:
        def targets(self):
            return [classic(L4), classic(replace(H100, index=1))]

    _choose_device(line := Line(["--device=1"]), Cache(), is_local=True)
    assert line.options == {"target.gpu": H100.name}
    with pytest.raises(TargetUnavailableError, match=r"0 \(NVIDIA L4\), 1 "):
        _choose_device(Line(["--device=2"]), Cache(), is_local=True)


def test_a_plugin_is_found_in_the_directory_by_its_bytes(tmp_path, monkeypatch):
    installed = plugins.install(tmp_path / "installed", {"scale.py": plugins.python_plugin()})
    own = plugins.install(tmp_path / "build", {"scale.py": plugins.python_plugin()}) / "scale.py"
    (tmp_path / "model.onnx").write_bytes(models.as_bytes(model := plugins.model()))
    with Server(tmp_path, "--plugin-dir", str(installed)) as server:
        use(server, tmp_path, monkeypatch)
        places = [], ["--cache-dir", server.cache, "--plugin-dir", installed]
        key = server.post(model, {"plugins": ["scale.py"]}, dry_run=True).json()["key"]
        for place in places:
            result = invoke("trtexec", "--onnx=model.onnx", f"--staticPlugins={own}", *place)
            assert result.stdout == f"{key}\n", result.output
        own.write_bytes(own.read_bytes() + b"\n")
        assert "has other bytes" in invoke("trtexec", "--onnx=model.onnx", f"--plugins={own}").stderr
        # On the local cache the path itself is taken, with or without a plugin directory.
        local = [invoke("trtexec", "--onnx=model.onnx", f"--plugins={own}", *it) for it in (places[1][:2], places[1])]
        assert [it.exit_code for it in local] == [0, 0], local[0].output
        assert local[0].stdout == local[1].stdout != f"{key}\n"

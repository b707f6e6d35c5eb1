import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import models
from tests.support.server import Server, run

_CHECKOUT = Path(__file__).parents[1]
_PIP = [sys.executable, "-m", "pip", "--quiet"]


def _installer(python):
    """uv where the tests' own environment has it, as it takes a minute less."""
    if (uv := Path(sys.executable).with_name("uv")).exists():
        return [uv, "pip", "install", "--quiet", "--python", python]
    return [*_PIP, "--python", python, "install", "--no-compile"]


@pytest.mark.wheel
def test_the_wheel_builds_and_serves_outside_the_checkout(tmp_path):
    environment = tmp_path / "environment"
    subprocess.run([*_PIP, "wheel", "--no-deps", "--wheel-dir", tmp_path, _CHECKOUT], check=True)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", environment], check=True)
    wanted = ["--constraint", _CHECKOUT / "constraints.txt", *tmp_path.glob("*.whl")]
    subprocess.run([*_installer(environment / "bin" / "python"), *wanted], check=True)

    program = environment / "bin" / "trtcache"
    model = models.conv()
    (tmp_path / "model.onnx").write_bytes(models.as_bytes(model))
    built = run("build", "model.onnx", "-o", "model.engine", "--cache-dir", "cache", cwd=tmp_path, program=program)
    assert built.returncode == 0, built.stderr
    with Server(tmp_path, program=program) as server:
        hit = server.post(model).json()
        assert (hit["key"], hit["cached"]) == (built.stdout.strip(), True)
        assert server.get(hit, "blob").content == (tmp_path / "model.engine").read_bytes()
        assert server.build(model, {"precision": "int8"}, calibration_data=models.images())["precision"] == "int8"
    shutil.rmtree(environment)

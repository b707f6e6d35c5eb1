import shutil
import subprocess
import sys
import tomllib
from functools import partial
from pathlib import Path

import pytest

from tests.support import models
from tests.support.server import Server, run
from tests.support.signing import key_pair

_CHECKOUT = Path(__file__).parents[1]
_PIP = [sys.executable, "-m", "pip", "--quiet"]
_CLIENT_PROGRAM = """
from trtcache import Client, TrtcacheError
client = Client()
print(key := client.build("model.onnx").key)
for call in (lambda: client.load(key), lambda: client.build("split.onnx")):
    try:
        call()
    except TrtcacheError as error:
        print(error.detail)
"""


def _installer(python):
    """uv where the tests' own environment has it, as it takes a minute less."""
    if (uv := Path(sys.executable).with_name("uv")).exists():
        return [uv, "pip", "install", "--quiet", "--python", python]
    return [*_PIP, "--python", python, "install", "--no-compile"]


def _wheel(source, folder):
    subprocess.run([*_PIP, "wheel", "--no-deps", "--wheel-dir", folder, source], check=True)
    return next(folder.glob("*.whl"))


def _install(environment, requirement):
    if not environment.exists():
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", environment], check=True)
    command = [*_installer(environment / "bin" / "python"), "--constraint", _CHECKOUT / "constraints.txt", requirement]
    subprocess.run(command, check=True)


def _installed_versions(environment):
    return [path.name for path in environment.glob("lib/*/site-packages/trtcache-*.dist-info")]


@pytest.fixture(scope="module")
def light_wheel(tmp_path_factory):
    return _wheel(_CHECKOUT / "cache", tmp_path_factory.mktemp("light"))


def test_the_two_installs_agree_on_name_version_and_dependencies():
    full, light = (tomllib.loads((_CHECKOUT / it / "pyproject.toml").read_text())["project"] for it in (".", "cache"))
    assert (light["name"], light["version"]) == (full["name"], f"{full['version']}+light")
    assert light["requires-python"] == full["requires-python"]
    assert set(light["dependencies"]) < set(full["dependencies"])


@pytest.mark.wheel
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_light_install_is_small_and_pulls(source, light_wheel, server, tmp_path):
    if source == "git" and not (_CHECKOUT / ".git").exists():
        pytest.skip("this is not a git checkout")
    environment = tmp_path / "environment"
    # The git URL installs the last commit, without any changes made since.
    _install(environment, light_wheel if source == "wheel" else f"git+{_CHECKOUT.as_uri()}#subdirectory=cache")
    python, (packages,) = environment / "bin" / "python", environment.glob("lib/*/site-packages")
    if source == "wheel":  # pip compiles by default, and the bytecode counts.
        subprocess.run([python, "-m", "compileall", "-q", packages], check=True)
    assert sum(path.stat().st_blocks * 512 for path in packages.rglob("*")) <= 50 * 10**6
    assert [it.name for it in packages.iterdir() if it.name.startswith(("tensorrt", "onnx", "numpy", "fastapi"))] == []

    record = server.build(model := models.dense())
    server.client.put(f"/aliases/{source}", json={"keys": [record["key"]]}).raise_for_status()
    settings = {"TRTCACHE_SERVER": str(server.client.base_url), "TRTCACHE_CACHE_DIR": str(tmp_path / "node")}
    trtcache = partial(run, cwd=tmp_path, program=environment / "bin" / "trtcache", **settings)
    pulled = trtcache("pull", source)
    assert (pulled.stdout.strip(), "No TensorRT was found here" in pulled.stderr) == (record["key"], True), (
        pulled.stderr
    )
    assert (tmp_path / f"{source}.engine").read_bytes() == server.get(record, "blob").content
    for arguments in (["build", "model.onnx"], ["pull", source, "--cache-dir=cache"]):
        refused = trtcache(*arguments)
        assert (refused.returncode, "needs the full install" in refused.stderr) == (1, True), refused.stderr
    assert trtcache("pull", record["key"], "-o", "x" * 300).stderr.startswith("error (unavailable)")

    with Server(tmp_path, f"--signing-key={key_pair().private}") as signer:
        signed = signer.build(model)["key"]
        for name, status in (("main", 0), ("old", 1)):
            flags = [f"--server={signer.client.base_url}", f"--verify-key={key_pair(name).public}"]
            verified = trtcache("pull", signed, *flags)
            assert (verified.returncode, "signature_invalid" in verified.stderr) == (status, bool(status)), (
                verified.stderr
            )

    (tmp_path / "model.onnx").write_bytes(models.as_bytes(model))
    (tmp_path / "split.onnx").write_bytes(models.as_bytes(models.split_external(models.dense(), "w.bin")[0]))
    used = run("-c", _CLIENT_PROGRAM, cwd=tmp_path, program=python, **settings)
    key, no_tensorrt, no_onnx = used.stdout.splitlines()
    assert (key, "needs TensorRT" in no_tensorrt, "external_data=" in no_onnx) == (record["key"], True, True)


@pytest.mark.wheel
def test_the_wheel_builds_and_serves_outside_the_checkout(light_wheel, tmp_path):
    environment = tmp_path / "environment"
    _install(environment, light_wheel)
    _install(environment, _wheel(_CHECKOUT, tmp_path))
    assert ["+light" in name for name in _installed_versions(environment)] == [False]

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

    _install(environment, light_wheel)
    assert ["+light" in name for name in _installed_versions(environment)] == [True]
    assert "needs the full install" in run("serve", program=program).stderr
    shutil.rmtree(environment)

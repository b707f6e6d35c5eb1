"""Real cosign verifies our bundles, and real skopeo carries an archive through a real registry on loopback."""

import json
import os
import re
import shutil
import subprocess
from contextlib import contextmanager
from functools import partial

import pytest

from tests.support import models
from tests.support.server import Server, eventually, run
from tests.support.signing import files_in, key_pair

pytestmark = pytest.mark.tools


def needs(*programs):
    missing = [it for it in programs if shutil.which(it) is None]
    return pytest.mark.skipif(bool(missing), reason=f"not on PATH: {missing}; .ci/run shows how to install them")


def checked(result):
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def origin(tmp_path_factory):
    """A folder with a signed alias's archive, engine and bundles."""
    folder = tmp_path_factory.mktemp("origin")
    with Server(folder, TRTCACHE_SIGNING_KEY=str(key_pair().private)) as server:
        key = server.build(models.conv(), {"precision": "int8"}, calibration_data=models.images())["key"]
        server.client.put("/aliases/detector:prod", json={"keys": [key]}).raise_for_status()
        (folder / "model.engine").write_bytes(server.get({"key": key}, "blob").content)
        (folder / "engine.json").write_bytes(server.get({"key": key}, "attestation").content)
        trtcache = partial(run, cwd=folder, TRTCACHE_SERVER=str(server.client.base_url))
        (folder / "alias.json").write_text(checked(trtcache("attestation", "detector:prod")))
        checked(trtcache("export", "detector:prod", "--format", "oci", "-o", "out.tar"))
    return folder


@needs("cosign")
@pytest.mark.parametrize("bundle", ["engine.json", "alias.json"])
def test_cosign_accepts_a_bundle_only_for_its_engine_and_key(origin, bundle, tmp_path):
    def is_accepted(file, key):
        # With a key and no transparency log, cosign calls no service.
        command = ["cosign", "verify-blob-attestation", "--bundle", bundle, "--key", key, "--type", "slsaprovenance1"]
        environment = os.environ | {"HOME": str(tmp_path)}
        result = subprocess.run(
            [*command, "--insecure-ignore-tlog", file], cwd=origin, env=environment, capture_output=True, text=True
        )
        print(result.stderr)
        return result.returncode == 0

    assert is_accepted("model.engine", key_pair().public)
    assert not is_accepted("out.tar", key_pair().public)
    assert not is_accepted("model.engine", key_pair("old").public)


@contextmanager
def registry(folder):
    storage = {"filesystem": {"rootdirectory": str(folder / "storage")}}
    config = {"version": "0.1", "storage": storage, "http": {"addr": "127.0.0.1:0"}}
    (folder / "registry.yml").write_text(json.dumps(config))
    with (log := folder / "registry.log").open("wb") as output:
        process = subprocess.Popen(["docker-registry", "serve", folder / "registry.yml"], stdout=output, stderr=output)

    def address():
        assert process.poll() is None, log.read_text()
        return re.search(r"listening on (127\.0\.0\.1:\d+)", log.read_text())

    try:
        yield eventually(address)[1]
    finally:
        process.kill()
        process.wait()


@needs("skopeo", "docker-registry")
def test_an_alias_goes_through_a_registry_with_its_signatures(origin, tmp_path):
    def copy(flag, source, destination):
        command = ["skopeo", "--insecure-policy", "--tmpdir", tmp_path, "copy", flag, source, destination]
        checked(subprocess.run(command, capture_output=True, text=True, env=os.environ | {"HOME": str(tmp_path)}))

    with registry(tmp_path) as address:
        image = f"docker://{address}/engines/detector:prod"
        copy("--dest-tls-verify=false", f"oci-archive:{origin / 'out.tar'}", image)
        copy("--src-tls-verify=false", image, f"oci-archive:{tmp_path / 'back.tar'}")
    assert any(data.startswith(b"\x1f\x8b") for data in files_in((tmp_path / "back.tar").read_bytes()).values())

    site = {"TRTCACHE_CACHE_DIR": str(tmp_path / "site"), "TRTCACHE_VERIFY_KEY": str(key_pair().public)}
    checked(run("import", "back.tar", cwd=tmp_path, **site))
    checked(run("pull", "detector:prod", "--no-detect", "-o", "pulled.engine", cwd=tmp_path, **site))
    assert (tmp_path / "pulled.engine").read_bytes() == (origin / "model.engine").read_bytes()

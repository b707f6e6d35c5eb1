"""A TensorRT upgrade with two real releases. `make test-upgrade` installs TensorRT-RTX 1.6 beside the project's 1.7."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

from tests.service.lifecycle.test_releasing import PARTITION, in_parts
from tests.support import models
from tests.support.server import COMMAND, Server, eventually, run
from trtcache.plan_header import read_plan_header

pytestmark = pytest.mark.upgrade


def test_aliases_are_rebuilt_for_the_next_tensorrt_and_each_node_gets_its_own_engine(tmp_path):
    model, data, int8 = (
        models.dense(),
        models.images(1).reshape(64, 32),
        {"precision": "int8", "accuracy": {"on_miss": "warn"}},
    )
    with Server(tmp_path, PYTHONPATH=str(Path(os.environ["OLD_TENSORRT"]).resolve())) as old:
        detector = old.build(model, int8 | {"target": {"version": "1.6"}}, calibration_data=data)
        encoder, decoder, lost = old.build(models.dense()), old.build(in_parts(), PARTITION), old.build(models.dense())
        members = {"encoder": [encoder["key"]], "decoder": [decoder["key"]]}
        aliases = {
            "detector": {"keys": [detector["key"]]},
            "lost": {"keys": [lost["key"]]},
            "speech": {"members": members},
        }
        for name, body in aliases.items():
            assert old.client.put(f"/aliases/{name}", json=body).status_code == 201
        old.client.post("/upkeep/prune", params={"unused_for": "0s", "max_size": "1B"})
        next(old.cache.glob(f"v1/blobs/*/{lost['source']['model'][7:]}")).unlink()

    place = "--cache-dir", str(old.cache)
    with subprocess.Popen([COMMAND, "rebuild", "--all-aliases", *place], stderr=subprocess.DEVNULL) as interrupted:
        eventually(lambda: any(old.cache.glob("v1/jobs/*")))
        interrupted.send_signal(signal.SIGKILL)
    done = run("rebuild", "--all-aliases", *place, "--json")
    results = {it["name"]: it for it in json.loads(done.stdout)["items"]}
    assert (done.returncode, results["lost"]["engines"][0]["error"]["code"]) == (1, "source_not_kept"), done.stderr
    assert [(results[name]["status"], results[name]["revision"]) for name in ("detector", "speech")] == [
        ("moved", 2)
    ] * 2

    with Server(tmp_path, name="new") as new:
        fresh = new.post(model, int8, calibration_data=data).json()
        assert (fresh["cached"], fresh["key"]) == (True, results["detector"]["engines"][0]["new_key"])
        assert f"Reused the calibration table {detector['calibration']['key']}" in new.get(fresh, "log").text
        server = "--server", str(new.client.base_url), "--cache-dir", tmp_path / "node"
        again = run("rebuild", "detector", "speech", *server)
        assert (again.returncode, "0 moved" in again.stderr) == (0, True), again.stderr
        for version, environment in (
            ("1.6", {"PYTHONPATH": str(Path(os.environ["OLD_TENSORRT"]).resolve())}),
            ("1.7", {}),
        ):
            for name, output in (("detector", f"{version}/detector.engine"), ("speech", version)):
                pulled = run(
                    "pull", name, "-o", output, "--compute-capability", "8.9", *server, cwd=tmp_path, **environment
                )
                assert pulled.returncode == 0, pulled.stderr
            engines = list((tmp_path / version).rglob("*.engine"))
            assert [read_plan_header(path).version[:3] for path in engines] == [version] * 4

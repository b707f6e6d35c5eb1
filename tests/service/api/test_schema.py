"""schemathesis writes requests from the OpenAPI page, valid and not, and holds the answers against it."""

import os
import subprocess
import sys
from pathlib import Path

from tests.support import models
from tests.support.paths import CHECKOUT
from tests.support.server import Server

_CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"


def test_generated_requests_get_documented_answers_and_no_5xx(tmp_path):
    with Server(tmp_path) as server:
        model, data = models.conv(), models.images()
        key = server.build(model, {"precision": "int8"}, calibration_data=data)["key"]
        hooks = {"SCHEMATHESIS_HOOKS": "tests.support.schemathesis_hooks", "PYTHONPATH": str(CHECKOUT)}
        environment = os.environ | hooks | {"MODEL": models.digest(model), "DATA": models.digest(data)}
        server.client.put(f"/engines/{key}/pin")
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.client.base_url}/openapi.json"]
        command += ["--checks", _CHECKS, "--seed=1", "--no-color", "--suppress-health-check=all"]
        command += os.environ.get("SCHEMATHESIS_FLAGS", "--phases=fuzzing --max-examples=10").split()
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
        assert result.returncode == 0, result.stdout[-6000:]
        statuses = [line["status"] for line in server.log_lines() if line["message"] == "request"]
        assert (len(statuses) > 150, max(statuses) < 500) == (True, True)

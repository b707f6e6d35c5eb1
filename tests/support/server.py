"""The real `trtcache` command, as a server and as a one-off."""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import psutil

from tests.support import models
from trtcache.graph.model import Model
from trtcache.graph.summarise import summarise
from trtcache.keys.resolve import resolve_build
from trtcache.request import BuildRequest
from trtcache.store.directory import Directory
from trtcache.target import AvailableTarget

COMMAND = str(Path(sys.executable).with_name("trtcache"))


def run(*arguments, cwd=None, program=COMMAND, **environment):
    command = [program, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=os.environ | environment, timeout=300)


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return result


def problem(response, status, code):
    """The detail of a response that must be this problem."""
    assert (response.status_code, response.json().get("code")) == (status, code), response.text
    assert response.headers["content-type"] == "application/problem+json"
    assert response.json()["status"] == status
    return response.json()["detail"]


class Server:
    def __init__(self, folder, *flags, name="server", program=COMMAND, **environment):
        self.folder = folder
        self.cache = folder / "cache"
        self._log = folder / f"{name}.log"
        self._command = [program, "serve", "--port", "0", *flags]
        self._environment = os.environ | {"TRTCACHE_CACHE_DIR": str(self.cache), "TMPDIR": str(folder)} | environment

    def __enter__(self):
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                self._command, stdout=log, stderr=log, env=self._environment, cwd=self.folder
            )
        self.client = httpx.Client(base_url=eventually(self._address), timeout=180, trust_env=False)
        return self

    def __exit__(self, *_):
        self.client.close()
        self.process.terminate()
        self.process.wait(60)

    def _address(self):
        text = self._log.read_text()
        assert self.process.poll() is None, text
        found = re.search(r"http://127\.0\.0\.1:\d+", text)
        return "startup complete" in text and found and found[0]

    def post(
        self, model, options=None, *, route="/engines", external=None, wait=150, dry_run=False, name="model", **parts
    ):
        files = [("model", (name, models.as_bytes(model)))]
        files += [(part, (part, models.as_bytes(it))) for part, it in parts.items()]
        files += [("external_data", (location, data)) for location, data in (external or {}).items()]
        data = {} if options is None else {"options": json.dumps(options)}
        return self.client.post(route, params={"wait": wait, "dry_run": dry_run}, files=files, data=data)

    def build(self, model, options=None, **parts):
        response = self.post(model, options, **parts)
        assert response.status_code == 201, response.text
        return response.json()

    def get(self, record, link="", **arguments):
        return self.client.get(f"/engines/{record['key']}/{link}".rstrip("/"), **arguments)

    def log_lines(self):
        return [json.loads(line) for line in self._log.read_text().splitlines()]

    def builds_of(self, record):
        return self._log.read_text().count(f"Building {record['key']}")

    def entry(self, record):
        return self.cache / "v1" / "engines" / record["key"][:2] / record["key"]

    def table(self, record):
        key = record["calibration"]["key"]
        return self.cache / "v1" / "calibration" / key[:2] / key / f"trt_calib_{key}.cache"

    def files(self, *folders):
        folders = folders or ("engines", "calibration", "statistics", "blobs", "jobs", "labels", "tmp")
        return {path for folder in folders for path in (self.cache / "v1" / folder).rglob("*") if path.is_file()}

    def worker(self):
        """The process of the one running build. Workers alone lead process groups of their own."""

        def find():
            children = psutil.Process(self.process.pid).children(recursive=True)
            return next((child for child in children if os.getpgid(child.pid) == child.pid), None)

        return eventually(find)

    @contextmanager
    def held_build(self):
        """Yields a function that posts a request whose real worker cannot finish until the block ends."""
        model, data, options = models.conv(), models.images(), {"precision": "int8"}
        (path := self.folder / "held.onnx").write_bytes(models.as_bytes(model))
        request = BuildRequest(model=models.digest(model), calibration_data=models.digest(data), options=options)
        target = AvailableTarget(**self.client.get("/targets").json()["items"][0])
        spec = resolve_build(request, summarise(Model(path), {}), target)

        def post(more=None, *, to=self, **arguments):
            return to.post(model, options | (more or {}), calibration_data=data, **arguments)

        with Directory(self.cache, None).locks.calibrating(spec.calibration.statistics.key):
            yield post

"""The processes of a farm, each with a directory of its own."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from tests.support import machine, models, plugins
from tests.support.server import Server, eventually
from trtcache.graph.model import Model
from trtcache.graph.summarise import summarise
from trtcache.keys.resolve import resolve_calibration
from trtcache.request import BuildRequest
from trtcache.store.directory import Directory

WORKER_TIMEOUT, QUEUE_PATIENCE = 4, 1


def target(capability, **options):
    return {"target": {"compute_capability": capability}, **options}


class Machine(Server):
    def metric(self, name):
        found = re.search(rf"^trtcache_{re.escape(name)} (.*)", self.client.get("/metrics").text, re.MULTILINE)
        return float(found[1]) if found else 0

    def ran(self, key):
        """How many worker processes it has started for the key."""
        return sum(line["message"].startswith((f"Building {key}", f"Running {key}")) for line in self.log_lines())

    def taken_queues(self):
        return len({line["message"] for line in self.log_lines() if line["message"].startswith("Taking jobs")})

    def status(self, record):
        return self.get(record).json().get("status")

    def ended(self, record):
        return self.get(record, params={"wait": 100}).json()

    def await_ready(self):
        eventually(lambda: self.client.get("/readyz").is_success)

    def kill(self):
        self.process.kill()
        self.process.wait()


class Farm:
    """Two API nodes and a calibrating worker, none with TensorRT, and a builder each for 8.9 and 12.0."""

    def __init__(self, folder, environment):
        self.folder = folder
        self.environment = environment | {
            "TRTCACHE_WORKER_TIMEOUT": str(WORKER_TIMEOUT),
            "TRTCACHE_QUEUE_PATIENCE": str(QUEUE_PATIENCE),
            "TEMPORAL_NAMESPACE": "default",
        }
        self._stack = ExitStack()
        self._machines = []
        self._starting, self._later = ThreadPoolExecutor(8), {}
        self.plugins = plugins.install(folder / "plugins", {})
        (hidden := folder / "no-tensorrt").mkdir()
        for module in ("tensorrt", "tensorrt_rtx"):
            (hidden / f"{module}.py").write_text("open(__file__ + '.imported', 'w').close()\nraise ImportError\n")
        self._no_tensorrt = {"PYTHONPATH": os.pathsep.join([str(hidden), *filter(None, [os.getenv("PYTHONPATH")])])}

    def __enter__(self):
        try:
            self.one, self.two, self.cpu, self.ada, self.blackwell = self.start(
                self.node("one"),
                self.node("two", "--max-queue=3"),
                self.worker("cpu", "--no-build", **self._no_tensorrt),
                self.ada_worker("ada"),
                self.worker("blackwell", "--no-calibrate", "--compute-capability=sm_120", "--max-builds=1"),
            )
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._starting.shutdown()
        for server in self._machines:
            if hasattr(server, "process"):
                server.kill()
        self._stack.close()

    def node(self, name, *flags):
        (self.folder / name).mkdir(exist_ok=True)
        return Machine(self.folder / name, *flags, **self.environment, **self._no_tensorrt)

    def worker(self, name, *flags, **environment):
        (self.folder / name).mkdir(exist_ok=True)
        server = Machine(self.folder / name, "--drain-timeout=0", *flags, **self.environment, **environment)
        server._command[1] = "worker"
        return server

    def ada_worker(self, name):
        return self.worker(name, "--no-calibrate", "--compute-capability=8.9", f"--plugin-dir={self.plugins}")

    def hopper_worker(self, name):
        """With classic TensorRT and an H100, as stand-ins."""
        (folder := self.folder / name).mkdir()
        (standin := machine.Machine(folder)).become(gpus=[machine.H100])
        return self.worker(name, "--no-calibrate", **standin.environment)

    def start(self, *machines):
        return list(self._starting.map(self._start, machines))

    def later(self, make):
        """The future of one more such worker. A test that only waits can begin it for the test that needs it."""
        if (name := make.__name__) not in self._later:
            self._later[name] = self._starting.submit(self._start, make(name))
        return self._later[name]

    def _start(self, server):
        self._machines.append(server)
        self._stack.enter_context(server).await_ready()
        return server

    def has_tried_tensorrt(self):
        return any((self.folder / "no-tensorrt").glob("*.imported"))

    @contextmanager
    def holding(self, worker, model, data=None):
        """That worker's real job for the model stands still at its step `calibrate` until the block ends."""
        (path := self.folder / "held.onnx").write_bytes(models.as_bytes(model))
        digests = {"calibration_data": models.digest(data)} if data is not None else {}
        request = BuildRequest(model=models.digest(model), options={"precision": "int8"}, **digests)
        table = resolve_calibration(request, summarise(Model(path), {})).calibration
        with Directory(worker.cache / "worker", None).locks.calibrating((table.statistics or table).key):
            yield


def await_held(node, record):
    eventually(lambda: (node.get(record).json()["progress"] or {}).get("step") == "calibrate")

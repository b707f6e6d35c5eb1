"""The objects through which TensorRT calls back. Each must outlive the builder."""

import re
import threading
from contextlib import suppress
from typing import Any, BinaryIO, TypeVar

from trtcache.record import Progress
from trtcache.support.checksums import FileDigest
from trtcache.support.hashing_writer import HashingWriter
from trtcache_service.build.info.layer_log import HEADINGS
from trtcache_service.build.process.log import BuildLog

_MEMORY_FIGURE = re.compile(r"(?:Total|Max) ([A-Za-z ]+) Memory: (\d+)")

_Callbacks = TypeVar("_Callbacks")


def implement(interface: Any, kind: type[_Callbacks], *arguments: Any) -> _Callbacks:
    """Instantiate `kind` as a subclass of a TensorRT interface. The interfaces exist only once a backend is loaded."""
    joined: Any = type(kind.__name__, (kind, interface), {})
    instance: _Callbacks = joined.__new__(joined)
    interface.__init__(instance)
    kind.__init__(instance, *arguments)
    return instance


class Logger:
    """Collects TensorRT's messages, the only source of a failure's cause and, without a GPU, of the fused layers."""

    def __init__(self, log: BuildLog) -> None:
        self._log = log
        self.errors: list[str] = []
        self.warnings: list[str] = []
        self.layers: str | None = None
        self.memory: dict[str, int] = {}

    def clear(self) -> None:
        """Forget what an earlier builder said."""
        self.errors, self.warnings, self.layers, self.memory = [], [], None, {}

    def log(self, severity: Any, message: str) -> None:
        level = severity.name.lower().removeprefix("internal_")
        if level == "error":
            self.errors.append(message)
        elif level == "warning":
            self.warnings.append(message)
        elif message.startswith(HEADINGS):
            self.layers = message
        elif figure := _MEMORY_FIGURE.match(message):  # once for each profile
            name = f"{figure[1].lower().replace(' ', '_')}_bytes"
            self.memory[name] = max(int(figure[2]), self.memory.get(name, 0))
        with suppress(OSError):  # TensorRT would swallow the error. If it persists, our next write raises it.
            self._log.write(level, f"[TensorRT] {message}")


class Monitor:
    """Folds TensorRT's nested phases into one fraction."""

    def __init__(self, log: BuildLog) -> None:
        self._log = log
        self._open: dict[str, tuple[int, int]] = {}  # steps done and in all, outermost phase first
        self._mutex = threading.Lock()  # TensorRT may call from several threads

    def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
        with self._mutex:
            self._open[phase_name] = (0, max(num_steps, 1))

    def step_complete(self, phase_name: str, step: int) -> bool:
        with self._mutex:
            if phase_name in self._open:
                self._open[phase_name] = (step + 1, self._open[phase_name][1])
            fraction, share = 0.0, 1.0
            for done, total in self._open.values():
                share /= total
                fraction += done * share
        with suppress(OSError):
            self._log.report(Progress(step="build", phase=phase_name, fraction=min(round(fraction, 4), 1)))
        return True

    def phase_finish(self, phase_name: str) -> None:
        with self._mutex:
            self._open.pop(phase_name, None)


class EngineWriter:
    """Writes and hashes the engine as it is serialized, so that it is never in memory twice."""

    def __init__(self, file: BinaryIO) -> None:
        self._writer = HashingWriter(file)
        self.error: OSError | None = None  # an exception raised into TensorRT would be lost

    def write(self, data: bytes | memoryview) -> int:
        try:
            self._writer.write(data)
        except OSError as error:
            self.error = error
            return -1
        return len(data)

    def digest(self) -> FileDigest:
        self._writer.wait()
        return self._writer.digest()

"""The log file and the progress events of a running build."""

import threading
from datetime import UTC, datetime
from typing import BinaryIO

from trtcache.record import Progress

_LEVELS = {"error": 0, "warning": 1, "info": 2, "verbose": 3}
_LEAST_ADVANCE = 0.01  # bounds the events of a step, however many phases TensorRT reports


class BuildLog:
    def __init__(self, log: BinaryIO, events: BinaryIO, log_level: str) -> None:
        self._log = log
        self._events = events
        self._level = _LEVELS[log_level]
        self._last: Progress | None = None
        self._mutex = threading.Lock()

    def write(self, level: str, message: str) -> None:
        if _LEVELS[level] <= self._level:
            # Further lines are indented, so that a line break in a tensor's name cannot fake another message.
            text = message.rstrip().replace("\n", "\n    ")
            line = f"{datetime.now(UTC).isoformat(timespec='milliseconds')} {level.upper()} {text}\n"
            self._log.write(line.encode(errors="backslashreplace"))

    def report(self, progress: Progress) -> None:
        with self._mutex:
            last = self._last
            if last is None or last.step != progress.step:
                self.write("info", f"Step: {progress.step}")
            elif progress.fraction < last.fraction + _LEAST_ADVANCE:
                return
            self._last = progress
            self._events.write(progress.model_dump_json().encode() + b"\n")

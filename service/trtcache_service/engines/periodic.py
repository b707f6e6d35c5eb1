"""Running tasks regularly in the background."""

import logging
import threading
import time
from collections.abc import Callable

from trtcache.store.store import PeriodicTasks

_log = logging.getLogger(__name__)


class PeriodicRunner:
    def __init__(self) -> None:
        self._stopping = threading.Event()
        self._threads: list[threading.Thread] = []

    def start(self, tasks: PeriodicTasks) -> None:
        """Run each task now, and again after its period. Each has a thread, so a slow one delays no other."""
        for task in tasks.items():
            self._threads.append(threading.Thread(target=self._repeat, args=task, name="periodic", daemon=True))
            self._threads[-1].start()

    def stop(self) -> None:
        self._stopping.set()
        deadline = time.monotonic() + 5
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))  # Every task is safe to interrupt.

    def _repeat(self, task: Callable[[], object], seconds: float) -> None:
        while not self._stopping.is_set():
            try:
                task()
            except Exception as error:  # The disk or the network may have recovered by the next round.
                _log.warning("A background task failed, and will be tried again: %r", error)
            self._stopping.wait(seconds)

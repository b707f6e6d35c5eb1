"""Running bulk work at a low priority, so that requests get the CPU first."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

_NICENESS = 10


def lower_priority(task: int) -> None:
    """Lower the priority of a process or a thread below that of this process."""
    with suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, task, min(os.getpriority(os.PRIO_PROCESS, os.getpid()) + _NICENESS, 19))


def background_threads(name: str, most: int | None = None) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(most, name, initializer=lambda: lower_priority(threading.get_native_id()))

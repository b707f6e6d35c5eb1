"""Tuning the server's process for low latency, and shutting it down gracefully."""

import asyncio
import gc
import logging
import multiprocessing
import os
import resource
import signal
import sys
import threading
from contextlib import suppress
from types import FrameType

from trtcache_service.engines.service import EngineService

_log = logging.getLogger(__name__)


def tune_process() -> None:
    sys.setswitchinterval(0.0002)  # By default, the event loop waits 5 ms for a thread that runs Python.
    gc.freeze()  # Otherwise each full collection walks all imported objects, which takes some 50 ms.
    with suppress(ValueError, OSError):  # Each job and each download holds a file open.
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def drain_on_signals(service: EngineService) -> None:
    """On SIGTERM running builds get time to finish, and on Ctrl-C none. uvicorn's own handlers still run."""
    if threading.current_thread() is not threading.main_thread():
        return
    graces = {signal.SIGTERM: service.settings.drain_timeout, signal.SIGINT: 0}
    handlers = {number: signal.getsignal(number) for number in graces}

    def drain(number: int, frame: FrameType | None) -> None:
        service.runner.drain(graces[signal.Signals(number)])
        if callable(handler := handlers[signal.Signals(number)]):
            handler(number, frame)

    for number, handler in handlers.items():
        if callable(handler):
            signal.signal(number, drain)
    if parent := multiprocessing.parent_process():  # uvicorn's --workers would outlive their parent.
        asyncio.get_running_loop().add_reader(parent.sentinel, _follow_parent)


def _follow_parent() -> None:
    _log.error("The parent process has gone, so this one ends too.")
    os._exit(1)

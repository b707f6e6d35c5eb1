"""Asking TensorRT and ONNX Runtime about models that may crash them.

The questions go to a child process, which is replaced when it crashes. It is forked from the fork server and not from
the worker, because a fork cannot use the CUDA context or the threads of its parent.
"""

import math
import os
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import onnx

from trtcache.errors import BuildTimeoutError, OutOfMemoryError, UnavailableError
from trtcache.record import Failure
from trtcache_calibration.graph.facts import Fact
from trtcache_service.build.process import memory
from trtcache_service.build.process.fork_server import Child, describe_exit
from trtcache_service.build.tensorrt import trial_process
from trtcache_service.build.tensorrt.trial_process import BuildFault, BuildSettings, ParseResult, Session, TrialSetup

CRASHES = "TensorRT crashes on it"

_CRASH: BuildFault | None = BuildFault(CRASHES)
_POLL_SECONDS = 0.05
_MOST_ELEMENTS_TO_RUN = 1 << 25

_Answer = TypeVar("_Answer")


class Trials:
    def __init__(self, setup: TrialSetup, memory_limit: int | None = None) -> None:
        self.setup = setup
        self.builds = 0
        self._memory_limit = memory_limit
        self._deadline = math.inf
        self._child: Child | None = None

    def close(self) -> None:
        """This frees the child's memory, on the GPU too. A later question starts another child."""
        if self._child is not None:
            self._child.close()
            self._child = None

    @contextmanager
    def time_limit(self, seconds: float) -> Iterator[None]:
        """Once the time is up, every question in the block raises BuildTimeoutError."""
        self._deadline = time.monotonic() + seconds
        try:
            yield
        finally:
            self._deadline = math.inf

    def parse(self, model: onnx.ModelProto) -> ParseResult:
        return self._ask(Session.parse, model, on_crash=ParseResult({"": CRASHES}))

    def build(self, model: onnx.ModelProto, settings: BuildSettings) -> BuildFault | None:
        """Try a build. Return its fault, or None if it succeeds."""
        self.builds += 1
        return self._ask(Session.build, model, settings, on_crash=_CRASH)

    def runtime_objection(self, model: onnx.ModelProto) -> str | None:
        return self._ask(Session.runtime_objection, model, on_crash=None)

    def runtime_runs(self, model: onnx.ModelProto, inputs: Mapping[str, Fact]) -> bool | None:
        if sum(fact.volume or 0 for fact in inputs.values()) > _MOST_ELEMENTS_TO_RUN:
            return None
        return self._ask(Session.runtime_runs, model, inputs, on_crash=None)

    def _ask(self, method: Callable[..., _Answer], *arguments: object, on_crash: _Answer) -> _Answer:
        is_new = self._child is None
        try:
            child = self._child or self._start()
            try:
                child.connection.send((method, arguments))
                answer: _Answer = self._receive(child)
                return answer
            except (EOFError, ConnectionError):
                if child.exit_code() == -signal.SIGKILL:
                    raise OutOfMemoryError(
                        "A trial build was ended by SIGKILL. The kernel does that when memory runs out; retry with "
                        "more free."
                    ) from None
        except BaseException:
            self.close()
            raise
        self.close()
        # An earlier model may have corrupted the memory, so only the crash of a new process is this model's doing.
        return on_crash if is_new else self._ask(method, *arguments, on_crash=on_crash)

    def _start(self) -> Child:
        self._child = child = Child(trial_process.main, self.setup, os.getpgrp())
        try:
            self._receive(child)
        except (EOFError, ConnectionError):
            raise UnavailableError(
                f"The process that loads TensorRT for trial builds {describe_exit(child.exit_code())}. "
                "`trtcache doctor` checks this machine."
            ) from None
        return child

    def _receive(self, child: Child) -> Any:
        while time.monotonic() < self._deadline:
            if child.connection.poll(_POLL_SECONDS):
                if isinstance(answer := child.connection.recv(), Failure | Exception):
                    raise answer.to_error() if isinstance(answer, Failure) else answer
                return answer
            memory.check(child.pid, self._memory_limit)
        raise BuildTimeoutError("The time for trial builds is up.")

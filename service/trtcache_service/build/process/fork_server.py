"""Starting processes quickly, by forking them from a single-threaded process that has done the slow imports.

The fork server of `multiprocessing` cannot be given an environment other than its parent's, so this one replaces it.
"""

import atexit
import fcntl
import os
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import NoReturn

from trtcache.errors import UnavailableError
from trtcache.support.background import lower_priority
from trtcache_service.build.process.environment import build_environment

_MAIN_MODULE = "trtcache_service.jobs.local.fork_server_main"  # it does the imports, and then calls `serve`
# TensorRT allocates and frees the size of the weights several times. Keeping huge pages cuts page faults twentyfold.
_MALLOC = {"hugetlb": 1, "mmap_threshold": 32 << 20, "trim_threshold": 256 << 20, "top_pad": 64 << 20}
_DESCRIPTORS_PER_REQUEST = 4
_EXIT_SECONDS = 5

_mutex = threading.Lock()
_requests: socket.socket | None = None  # leads to the fork server, in its children too
_server: subprocess.Popen[bytes] | None = None


class Child:
    """Calls `function(*arguments, connection)` in a new process, which the kernel kills if this process dies."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._exit_code: int | None = None
        try:
            self._fork()
        except (EOFError, ConnectionError):  # The fork server has died, and the second attempt starts another.
            try:
                self._fork()
            except (EOFError, ConnectionError):
                raise UnavailableError(
                    "The process that starts builds has ended. The service's standard error says why."
                ) from None
        with suppress(ConnectionError):  # If the child has been killed already, the caller finds that out next.
            self.connection.send((function, arguments))

    def _fork(self) -> None:
        self.connection, their_connection = Pipe()
        self._status, their_status = Pipe(duplex=False)
        their_lifeline, self._lifeline = Pipe(duplex=False)
        requests = None
        try:
            with their_connection, their_status, their_lifeline:
                requests = start_fork_server()
                ends = (their_connection, their_status, their_lifeline, requests)
                socket.send_fds(requests, [b"."], [end.fileno() for end in ends])
            self.pid: int = self._status.recv()
        except BaseException as error:
            self._close_pipes()
            if isinstance(error, EOFError | ConnectionError):
                _forget(requests)
            raise

    def exit_code(self) -> int | None:
        """Wait for the process to end. A signal gives a negative code, and None means that the code is not known."""
        with suppress(EOFError):
            if self._exit_code is None and self._status.poll(_EXIT_SECONDS):
                self._exit_code = self._status.recv()
        return self._exit_code

    def close(self) -> None:
        """Kill the process, and wait until it has ended."""
        if self._exit_code is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
            with suppress(EOFError):
                self._exit_code = self._status.recv()
        self._close_pipes()

    def _close_pipes(self) -> None:
        for end in (self.connection, self._status, self._lifeline):
            end.close()


def describe_exit(exit_code: int | None) -> str:
    """Such as "was ended by SIGSEGV"."""
    names = {-number.value: number.name for number in signal.Signals}
    if exit_code in names:
        return f"was ended by {names[exit_code]}"
    return "ended without an answer" if exit_code is None else f"exited with status {exit_code}"


def start_fork_server() -> socket.socket:
    """Start it unless it has been started. This does not wait for its imports."""
    global _requests, _server
    with _mutex:
        if _requests is None:
            tunables = ":".join(f"glibc.malloc.{name}={value}" for name, value in _MALLOC.items())
            ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            with theirs, ExitStack() as stack:
                # Children inherit this. A service manager or a terminal signals every process, but the server ends
                # its builds itself.
                before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGINT])
                stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, before)
                _server = subprocess.Popen(
                    [sys.executable, "-m", _MAIN_MODULE, "--forkserver-socket", str(theirs.fileno())],
                    env={"GLIBC_TUNABLES": tunables} | build_environment(),
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                )
            _requests = ours
        return _requests


def _forget(requests: socket.socket | None) -> None:
    global _requests, _server
    with _mutex:
        if requests is not None and requests is _requests:
            # The socket is left to the garbage collector, because another thread may be about to send on it.
            if _server is not None:
                _server.kill()
                _server.wait()
            _requests = _server = None


@atexit.register
def _stop_fork_server() -> None:
    if (requests := _requests) is not None:
        _forget(requests)
        requests.close()


def serve(descriptor: int) -> None:
    """Fork a child for each request, and report its pid and later its exit code. Return when no client is left."""
    requests = socket.socket(fileno=descriptor)
    wakeups, wake = socket.socketpair()
    wake.setblocking(False)
    signal.set_wakeup_fd(wake.fileno())
    signal.signal(signal.SIGCHLD, lambda *_: None)
    statuses: dict[int, Connection] = {}
    while True:
        if wakeups in wait([requests, wakeups]):
            wakeups.recv(4096)
            while statuses and (ended := os.waitpid(-1, os.WNOHANG))[0]:
                with statuses.pop(ended[0]) as status, suppress(ConnectionError):
                    status.send(os.waitstatus_to_exitcode(ended[1]))
            continue
        message, descriptors, _, _ = socket.recv_fds(requests, 1, _DESCRIPTORS_PER_REQUEST)
        if not message:
            return
        connection, status_descriptor, lifeline, client = descriptors
        status = Connection(status_descriptor)
        if (pid := os.fork()) == 0:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for inherited in (requests, wakeups, wake):
                inherited.close()
            for others in (status, *statuses.values()):
                others.close()
            _run_child(connection, lifeline, client)
        for each in (connection, lifeline, client):
            os.close(each)
        statuses[pid] = status
        with suppress(ConnectionError):
            status.send(pid)


def _run_child(connection_descriptor: int, lifeline: int, client: int) -> NoReturn:
    global _requests
    exit_code = 1
    try:
        for descriptor in (connection_descriptor, lifeline, client):
            os.set_inheritable(descriptor, False)
        _requests = socket.socket(fileno=client)
        _die_when_closed(lifeline)
        # When the CPU or memory is short, a build suffers before the server does.
        lower_priority(os.getpid())
        with suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")
        connection = Connection(connection_descriptor)
        function, arguments = connection.recv()
        function(*arguments, connection)
        exit_code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(exit_code)


def _die_when_closed(lifeline: int) -> None:
    """Have the kernel kill this process when the pipe closes. A thread could not: TensorRT may hold the GIL."""
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    if wait([lifeline], 0):  # Nothing is ever sent, so the pipe has closed already.
        os._exit(1)

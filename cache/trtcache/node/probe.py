"""Inspecting this machine from a child process, so that the parent never loads TensorRT or CUDA."""

import signal
import subprocess
import sys
from typing import Self

from trtcache.errors import UnavailableError

_SECONDS = 120


class Probe:
    """Runs a module that prints one line of JSON, whose first member must be `backend`.

    The process starts at once, and `answer` waits for it.
    """

    def __init__(self, module: str, *arguments: str, environment: dict[str, str] | None = None) -> None:
        command = [sys.executable, "-P", "-m", module, *arguments]
        try:
            self._process = subprocess.Popen(
                command,
                env=environment,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
                errors="replace",
            )
        except OSError as error:
            raise _failure(f"could not start: {error}") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._process:
            self._process.kill()

    def answer(self) -> str:
        """Wait for the process, and return its line of JSON."""
        try:
            output, errors = self._process.communicate(timeout=_SECONDS)
        except subprocess.TimeoutExpired:
            raise _failure(f"gave no answer in {_SECONDS} seconds") from None
        # The libraries may print lines of their own, and may crash at exit after the answer was printed.
        for line in output.splitlines():
            if line.startswith('{"backend": '):
                return line
        status = self._process.returncode
        reason = signal.strsignal(-status) if status < 0 else errors.strip()
        raise _failure("failed: " + (reason or "it gave no reason").rpartition("\n")[2])


def _failure(cause: str) -> UnavailableError:
    return UnavailableError(
        f"The process that loads TensorRT and the GPU's driver {cause}. Check nvidia-smi, and reinstall TensorRT."
    )

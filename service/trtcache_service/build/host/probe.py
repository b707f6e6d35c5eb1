"""A child process that reports on this machine, so that TensorRT and CUDA stay out of the one that asks."""

import signal
import subprocess
import sys
from typing import Self

from trtcache.errors import UnavailableError
from trtcache_service.build.process.environment import build_environment

_SECONDS = 120


class Probe:
    """It runs from the moment that it is made, so its maker can work meanwhile."""

    def __init__(self, module: str, *arguments: str) -> None:
        command = [sys.executable, "-P", "-m", f"trtcache_service.build.host.{module}", *arguments]
        try:
            self._process = subprocess.Popen(
                command,
                env=build_environment(),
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
        """A line of JSON."""
        try:
            output, errors = self._process.communicate(timeout=_SECONDS)
        except subprocess.TimeoutExpired:
            raise _failure(f"gave no answer in {_SECONDS} seconds") from None
        # Amid whatever the libraries print, and even if they crash as the process ends.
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

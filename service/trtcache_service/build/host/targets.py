"""What this machine can build for, learned from a child process so that TensorRT and CUDA stay out of this one."""

import threading
import time
from dataclasses import dataclass, replace
from pathlib import Path

from trtcache.errors import UnavailableError
from trtcache.node.probe import Probe
from trtcache.support.file_state import FileState, state_of
from trtcache.target import AvailableTarget
from trtcache_service.build.host.survey import Survey
from trtcache_service.build.process.environment import build_environment

_FAULT_SECONDS = 2  # A fault is remembered this long, so that not every request starts a process.
_GPU_SECONDS = 30  # An older answer about GPUs is still used, but is renewed in the background.


@dataclass(frozen=True)
class _Answer:
    targets: list[AvailableTarget]
    fault: str | None
    library: str | None
    library_state: FileState | None
    time: float

    @property
    def age(self) -> float:
        return time.monotonic() - self.time

    @property
    def is_stale(self) -> bool:
        """Whether to ask again, because TensorRT's library has changed or a recorded fault is old."""
        return _library_state(self.library) != self.library_state or bool(self.fault and self.age > _FAULT_SECONDS)


class Host:
    def __init__(self, backend: str | None, gpus: tuple[int, ...]) -> None:
        self._probe_arguments = [backend or "", *map(str, gpus)]
        self._mutex = threading.Lock()
        self._known: _Answer | None = None
        self._is_renewing = False

    def targets(self) -> list[AvailableTarget]:
        """Raise UnavailableError if the backend cannot build. There is no fallback to the other backend."""
        with self._mutex:
            if self._known is None or self._known.is_stale:
                self._known = self._ask()
            known = self._known
            self._renew_if_old(known)
        if known.fault:
            raise UnavailableError(f"{known.fault} `trtcache doctor` checks this machine.")
        return known.targets

    def known_targets(self) -> list[AvailableTarget] | None:
        """The last answer, without waiting for a new one. It stays the same object while the targets are the same."""
        if (known := self._known) is None:
            return None
        self._renew_if_old(known)
        return known.targets

    def watched_paths(self) -> list[Path]:
        """The files whose change makes the known targets out of date."""
        known = self._known
        return [Path(known.library)] if known and known.library else []

    def forget(self) -> None:
        with self._mutex:
            self._known = None

    def survey(self) -> Survey:
        """All that a new process finds, faults included."""
        with Probe(Survey.__module__, *self._probe_arguments, environment=build_environment()) as probe:
            return Survey.from_json(probe.answer())

    def _ask(self) -> _Answer:
        library = None
        try:
            found = self.survey()
            library = found.library
            targets, fault = available_targets(found), None
        except UnavailableError as error:
            targets, fault = [], error.detail
        return _Answer(targets, fault, library, _library_state(library), time.monotonic())

    def _renew_if_old(self, known: _Answer) -> None:
        if known.age > _GPU_SECONDS and not self._is_renewing and any(it.devices for it in known.targets):
            self._is_renewing = True
            threading.Thread(target=self._renew, args=(known,), name="gpus", daemon=True).start()

    def _renew(self, old: _Answer) -> None:
        try:
            new = self._ask()
            with self._mutex:
                if self._known is old:
                    self._known = replace(new, targets=old.targets) if new.targets == old.targets else new
        finally:
            self._is_renewing = False


def available_targets(found: Survey) -> list[AvailableTarget]:
    return [AvailableTarget(**members) for members in found.targets()]


def _library_state(path: str | None) -> FileState | None:
    try:
        return state_of(Path(path).stat()) if path else None
    except OSError:
        return None

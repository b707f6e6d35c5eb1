"""What this machine can build for, learned from a child process so that TensorRT and CUDA stay out of this one."""

import threading
import time
from dataclasses import dataclass
from pathlib import Path

from trtcache.errors import UnavailableError
from trtcache.node.probe import Probe
from trtcache.support.file_state import State, state_of
from trtcache.target import AvailableTarget
from trtcache_service.build.host.survey import Survey
from trtcache_service.build.process.environment import build_environment

_FAULT_SECONDS = 2  # spares a broken machine a new process for every request
_GPU_SECONDS = 30  # An older answer about GPUs is still used, but is renewed in the background.


@dataclass(frozen=True)
class _Answer:
    targets: list[AvailableTarget]
    fault: str | None
    library: str | None
    library_state: State | None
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
        self.probe_arguments = [backend or "", *map(str, gpus)]
        self.last_report: str | None = None
        self._mutex = threading.Lock()
        self._known: _Answer | None = None
        self._is_renewing = False

    def targets(self) -> list[AvailableTarget]:
        """Raise UnavailableError if the backend cannot build. There is no fallback to the other backend."""
        with self._mutex:
            if self._known is None or self._known.is_stale:
                self._known = self._ask()
            known = self._known
            if known.age > _GPU_SECONDS and any(it.devices for it in known.targets) and not self._is_renewing:
                self._is_renewing = True
                threading.Thread(target=self._renew, args=(known,), name="gpus", daemon=True).start()
        if known.fault:
            raise UnavailableError(f"{known.fault} `trtcache doctor` checks this machine.")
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
        with Probe(Survey.__module__, *self.probe_arguments, environment=build_environment()) as probe:
            self.last_report = probe.answer()
        return Survey.from_json(self.last_report)

    def _ask(self) -> _Answer:
        library = None
        try:
            found = self.survey()
            library = found.library
            targets, fault = available_targets(found), None
        except UnavailableError as error:
            targets, fault = [], error.detail
        return _Answer(targets, fault, library, _library_state(library), time.monotonic())

    def _renew(self, old: _Answer) -> None:
        try:
            new = self._ask()
            with self._mutex:
                if self._known is old:
                    self._known = new
        finally:
            self._is_renewing = False


def available_targets(found: Survey) -> list[AvailableTarget]:
    return [AvailableTarget(**members) for members in found.targets()]


def _library_state(path: str | None) -> State | None:
    try:
        return state_of(Path(path).stat()) if path else None
    except OSError:
        return None

"""Telling that a file is unchanged without reading it."""

import os
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Generic, TypeVar

State = tuple[int, int, int, int]
_Parsed = TypeVar("_Parsed")

# File times move in ticks of up to 10 ms, so a younger file could change again and keep its state.
_SETTLED_NS = 20_000_000


def state_of(status: os.stat_result) -> State:
    return status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns  # ctime, as mtime can be set back


class ParsedFiles(Generic[_Parsed]):
    """Parses an unchanged file once. Callers share the results, and must not change them."""

    def __init__(self, parse: Callable[[bytes], _Parsed], capacity: int = 4096) -> None:
        self._parse = parse
        self._capacity = capacity
        self._known: dict[State, _Parsed] = {}

    def read(self, path: Path) -> _Parsed:
        with path.open("rb", buffering=0) as file:  # unlike a stat, an open makes NFS ask its server
            status = os.fstat(file.fileno())
            if (parsed := self._known.get(state_of(status))) is not None:
                return parsed
            is_settled = status.st_ctime_ns < time.time_ns() - _SETTLED_NS
            parsed = self._parse(file.read())
        if is_settled:
            if len(self._known) >= self._capacity:
                self._known.clear()
            self._known[state_of(status)] = parsed
        return parsed


class Watch:
    """The files that an answer was made from, and those whose absence it relied on."""

    def __init__(self, states: dict[str, State | None]) -> None:
        self.states = states

    @classmethod
    def since(cls, started_ns: int, paths: Iterable[Path]) -> "Watch | None":
        """None if any of them may have changed after the making of the answer started."""
        states: dict[str, State | None] = {}
        for path in paths:
            nearest = path
            while (status := _status(nearest)) is None:  # had it gone lately, its folder would show that
                nearest = nearest.parent
            if status.st_ctime_ns >= started_ns - _SETTLED_NS:
                return None
            states[str(path)] = state_of(status) if nearest is path else None
        return cls(states)

    def holds(self) -> bool:
        try:
            for path, state in self.states.items():
                if os.access(path, os.F_OK) if state is None else state_of(os.stat(path)) != state:  # noqa: PTH116
                    return False
        except OSError:
            return False
        return True


def _status(path: Path) -> os.stat_result | None:
    try:
        return path.stat()
    except FileNotFoundError:
        return None

"""Logging and counting damaged files that stay in place, and so are found again at every read."""

import logging
from collections.abc import Callable

_log = logging.getLogger(__name__)


class DamageLog:
    def __init__(self, count: Callable[[], object]) -> None:
        self._count = count
        self._reported: set[str] = set()

    def report(self, what: str, consequence: str) -> None:
        """Each process reports a file once, until it has seen that file sound again."""
        if what not in self._reported:
            self._reported.add(what)
            _log.warning("%s is damaged. %s", what, consequence)
            self._count()

    def clear(self, what: str) -> None:
        self._reported.discard(what)

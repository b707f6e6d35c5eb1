"""Reporting each damaged file once, although every read finds it again."""

import logging
from collections.abc import Callable

_log = logging.getLogger(__name__)


class DamageLog:
    def __init__(self, count: Callable[[], object]) -> None:
        self._count = count
        self._reported: set[str] = set()

    def report(self, what: str, consequence: str) -> None:
        """Log and count a damaged file, unless this process has done so since the file was last intact."""
        if what not in self._reported:
            self._reported.add(what)
            _log.warning("%s is damaged. %s", what, consequence)
            self._count()

    def clear(self, what: str) -> None:
        self._reported.discard(what)

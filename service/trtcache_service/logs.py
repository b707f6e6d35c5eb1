"""The service's log: one JSON object on each line, with the id of the request and the key that the line is about."""

import functools
import json
import logging
import re
import sys
import time
from contextvars import ContextVar
from typing import Any

from trtcache_service.tokens import TOKEN_PATTERN

# These fields are added to every line. A request's threads inherit them, and a build takes them from its job.
context: ContextVar[dict[str, Any]] = ContextVar("log_context")

_TOKEN = re.compile(TOKEN_PATTERN)
_encode = json.JSONEncoder(default=str).encode


@functools.lru_cache(maxsize=2)
def _format_second(second: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second))


def format_line(when: float, level: str, message: str, fields: dict[str, Any]) -> str:
    stamp = f"{_format_second(int(when))}.{int(when % 1 * 1000):03}Z"
    line = _encode({"time": stamp, "level": level, "message": message, **fields})
    return _TOKEN.sub("[token]", line) if "trtc_" in line else line  # A user may paste a token into a path or a label.


def write_line(message: str, fields: dict[str, Any]) -> None:
    """Write a line without the logging module, which would take as long as a whole cache hit."""
    try:
        sys.stderr.write(format_line(time.time(), "info", message, fields) + "\n")
    except OSError:  # A full disk under the log must not fail the request.
        return


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = dict(context.get({}))
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        return format_line(record.created, record.levelname.lower(), record.getMessage(), fields)


CONFIGURATION = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"json": {"()": f"{__name__}.JsonFormatter"}},
    "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "json"}},
    "root": {"handlers": ["stderr"], "level": "WARNING"},
    "loggers": {name: {"level": "INFO"} for name in ("trtcache", "trtcache_service", "uvicorn.error")},
}

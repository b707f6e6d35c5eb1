"""The flags that name a server, and connecting to it."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from trtcache.errors import InvalidOptionsError

if TYPE_CHECKING:
    from trtcache.client.client import Client


@dataclass(frozen=True)
class ServerFlags:
    server: Annotated[
        str | None, Option(metavar="URL", help="The server to use. Default: TRTCACHE_SERVER, or else the local cache.")
    ] = None
    token: Annotated[
        str | None, Option(help="The server's access token. Prefer TRTCACHE_TOKEN, which `ps` does not show.")
    ] = None
    retry_for: Annotated[float | None, Option(help="Seconds to keep retrying a server that is down. Default: 30.")] = (
        None
    )
    max_copies: Annotated[
        str | None, Option(help="Disk space for local copies of a server's engines; 0 keeps none. Default: 20GB.")
    ] = None
    cache_dir: Annotated[
        Path | None,
        Option(help="The local cache, or with --server the folder for copies. Default: in the user's cache folder."),
    ] = None

    verify_key: Annotated[
        Path | None, Option(help="A PEM file of trusted public keys. Fetch only what one of them has signed.")
    ] = None

    @property
    def address(self) -> str | None:
        """The server's URL, or None for the local cache. --cache-dir overrides TRTCACHE_SERVER, but not --server."""
        if self.server is not None and not self.server.strip():  # It probably comes from an unset shell variable.
            raise InvalidOptionsError("--server is empty. Give an address, or leave it out for the local cache.")
        return self.server or (None if self.cache_dir else os.environ.get("TRTCACHE_SERVER", "").strip() or None)

    @contextmanager
    def connect(self) -> Iterator["Client"]:
        """Yield a client of the server, and print its retries as warnings."""
        from trtcache.client.client import Client

        client = Client(
            self.address,
            self.token,
            cache_dir=self.cache_dir,
            max_copies=self.max_copies,
            retry_for=self.retry_for,
            verify_key=self.verify_key,
        )
        with client, _showing_retries():
            yield client


@contextmanager
def _showing_retries() -> Iterator[None]:
    import logging

    class Printer(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if not hasattr(record, "is_in_record"):  # The command prints a record's warnings itself.
                print(f"warning: {record.getMessage()}", file=sys.stderr)

    log, printer = logging.getLogger("trtcache.client"), Printer()
    log.setLevel(logging.INFO)
    log.addHandler(printer)
    try:
        yield
    finally:
        log.removeHandler(printer)

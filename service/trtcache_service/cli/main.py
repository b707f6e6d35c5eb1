"""The entry point of the `trtcache` program."""

import sys

from trtcache_service.cli.app import app


def main(arguments: list[str] | None = None) -> None:
    app(sys.argv[1:] if arguments is None else arguments, prog_name="trtcache")

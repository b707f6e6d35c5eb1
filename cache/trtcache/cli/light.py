"""The `trtcache` program of the light install, whose only command is `pull`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from typer.core import TyperGroup

from trtcache.cli.app import create_app
from trtcache.cli.flag_groups import with_flag_groups
from trtcache.cli.output import reported_failures
from trtcache.cli.pull import PULL_HELP, PullFlags, run_pull
from trtcache.cli.server import ServerFlags
from trtcache.errors import InvalidOptionsError

if TYPE_CHECKING:
    from trtcache.client.client import Client

_HOW_TO_UPGRADE = "To get it, run `pip install .` in trtcache's repository, or drop #subdirectory=cache from the URL."


class _OnlyPull(TyperGroup):
    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        with reported_failures(as_json="--json" in args):
            if args[0] not in self.commands:
                raise InvalidOptionsError(
                    f"This is the light install, which has only `trtcache pull`. Any other command, such as "
                    f"{args[0]!r:.100}, needs the full install. {_HOW_TO_UPGRADE}"
                )
        return super().resolve_command(ctx, args)


app = create_app(_OnlyPull)
app.info.epilog = f"This is the light install. The other commands need the full install. {_HOW_TO_UPGRADE}"


@app.command(help=PULL_HELP)
@with_flag_groups
def pull(*, flags: PullFlags, server: ServerFlags) -> None:
    run_pull(flags, _connect(server))


@contextmanager
def _connect(server: ServerFlags) -> Iterator["Client"]:
    if server.address is None:
        raise InvalidOptionsError(
            "The light install pulls only from a server. Give --server URL, or set TRTCACHE_SERVER and leave out "
            f"--cache-dir. A local cache needs the full install. {_HOW_TO_UPGRADE}"
        )
    with server.connect() as client:
        yield client


def main() -> None:
    app(prog_name="trtcache")

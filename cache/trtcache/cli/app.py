"""What the `trtcache` program has in both installs: Typer's settings, and --version."""

from typing import Annotated, Any

import typer
from typer.core import TyperGroup

TYPER_SETTINGS: dict[str, Any] = {"add_completion": False, "pretty_exceptions_enable": False, "rich_markup_mode": None}


def create_app(commands: type[TyperGroup]) -> typer.Typer:
    """`commands` is the class that finds a command by its name."""
    app = typer.Typer(cls=commands, no_args_is_help=True, **TYPER_SETTINGS)
    app.callback()(_options)
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(version("trtcache"))
        raise typer.Exit


def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Builds each TensorRT engine once and serves it to everyone who needs it."""

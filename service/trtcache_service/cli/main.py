"""The `trtcache` program."""

import sys
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from trtcache_service.cli.commands import COMMANDS

_SETTINGS: dict[str, Any] = {"add_completion": False, "pretty_exceptions_enable": False, "rich_markup_mode": None}


class _LazyCommands(TyperGroup):
    """Lists every command in the help, but imports only the command that runs."""

    def __init__(self, **attributes: Any) -> None:
        attributes["commands"] = [TyperCommand(name, short_help=summary) for name, (_, summary) in COMMANDS.items()]
        super().__init__(**attributes)

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if args[0] not in COMMANDS:
            from trtcache_service.cli.commands.trtexec import with_trtexec_as_a_command

            args = with_trtexec_as_a_command(args)
        name, _, rest = super().resolve_command(ctx, args)
        if name is None:
            return None, None, rest
        module, _, attribute = COMMANDS[name][0].partition(":")
        found = getattr(loaded := import_module(f"trtcache_service.cli.commands.{module}"), attribute)
        holder = typer.Typer(**_SETTINGS)
        if isinstance(found, typer.Typer):
            holder.add_typer(found, name=name)
            return name, typer.main.get_group(holder).commands[name], rest
        holder.command(name, context_settings=getattr(loaded, "CONTEXT", None))(found)
        return name, typer.main.get_command(holder), rest


app = typer.Typer(cls=_LazyCommands, no_args_is_help=True, **_SETTINGS)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(version("trtcache"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Builds each TensorRT engine once and serves it to everyone who needs it."""


def main(arguments: list[str] | None = None) -> None:
    app(sys.argv[1:] if arguments is None else arguments, prog_name="trtcache")

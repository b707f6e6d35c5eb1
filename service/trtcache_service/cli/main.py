"""The `trtcache` program of the full install."""

import sys
from importlib import import_module
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

from trtcache.cli.app import TYPER_SETTINGS, create_app
from trtcache_service.cli.commands import COMMANDS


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
        holder = typer.Typer(**TYPER_SETTINGS)
        if isinstance(found, typer.Typer):
            holder.add_typer(found, name=name)
            return name, typer.main.get_group(holder).commands[name], rest
        holder.command(name, context_settings=getattr(loaded, "CONTEXT", None))(found)
        return name, typer.main.get_command(holder), rest


app = create_app(_LazyCommands)


def main(arguments: list[str] | None = None) -> None:
    app(sys.argv[1:] if arguments is None else arguments, prog_name="trtcache")

"""The commands of `trtcache`."""

from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

# Where each command is, and its line in the help. Only the one that runs is imported.
COMMANDS = {
    "serve": ("serve:serve", "Run the HTTP service."),
    "worker": ("worker:worker", "Build for a farm."),
    "build": ("build:build", "Find or build an engine."),
    "trtexec": ("trtexec:trtexec", "Build as a trtexec command line asks."),
    "sync": ("sync:sync", "Build the engines that a file lists, and lock them."),
    "calibrate": ("calibrate:calibrate", "Find or make a calibration table."),
    "analyze": ("analyze:analyze", "List the nodes that TensorRT does not support."),
    "hash": ("hash:hash_model", "Print a model's graph hash."),
    "key": ("explain:key", "Print the key of a build, without building."),
    "why": ("explain:why", "Say why a build would be a miss."),
    "diff": ("explain:diff", "Compare two engines."),
    "info": ("info:info", "Describe an engine, by its key or its file."),
    "alias": ("alias:app", "Set, show and roll back movable names."),
    "pull": ("pull:pull", "Fetch the engine of an alias that loads on this node."),
    "export": ("export:export", "Pack an engine for Triton or ONNX Runtime."),
    "ls": ("upkeep:ls", "List engines and jobs."),
    "stats": ("upkeep:stats", "Show the cache's size, hits and time saved."),
    "cancel": ("upkeep:cancel", "Stop a waiting or running build."),
    "pin": ("upkeep:pin", "Keep an engine from eviction and deletion."),
    "unpin": ("upkeep:unpin", "Take an engine's pin off."),
    "verify": ("upkeep:verify", "Hash every stored file again."),
    "prune": ("upkeep:prune", "Remove leftovers, and evict down to a size."),
    "move-in": ("move_in:move_in", "Move a cache directory into a bucket."),
    "doctor": ("doctor:doctor", "Check this machine, or a server."),
    "plugin": ("plugin:app", "Compile and check plugins for custom operators."),
    "token": ("token:app", "Make, list and revoke bearer tokens."),
}
_SETTINGS: dict[str, Any] = {"add_completion": False, "pretty_exceptions_enable": False, "rich_markup_mode": None}


class _Commands(TyperGroup):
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


app = typer.Typer(cls=_Commands, no_args_is_help=True, **_SETTINGS)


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

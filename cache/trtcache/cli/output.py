"""What commands print: messages, tables, progress and failures. Results go to stdout, and all else to stderr."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from enum import IntEnum
from typing import TYPE_CHECKING, Annotated

import typer

from trtcache.errors import TrtcacheError
from trtcache.support.text import format_size

if TYPE_CHECKING:
    from trtcache.client.files import OnProgress, Transfer
    from trtcache.record import Progress

AsJson = Annotated[bool, typer.Option("--json", help="Print the result, or the error, as JSON.")]

# Errors name a remedy only as an operation, in the member `remedy`. Here it becomes a command, in `hint`.
_COMMANDS = {
    "build": "trtcache build MODEL",
    "calibrate": "trtcache calibrate MODEL",
    "list_aliases": "trtcache alias list",
    "unpin": "trtcache unpin {key}",
    "wait": "trtcache wait {key}",
}


class ExitStatus(IntEnum):
    """Typer adds two more: 2 for a wrong command line, and 130 for Ctrl-C."""

    FAILED = 1
    DIFFERS = 3
    SERVER_DOWN = 4


def printable(text: str) -> str:
    """Escape control characters, so that a label or a node's name cannot send commands to the terminal."""
    return "".join(it if it.isprintable() else ascii(it)[1:-1] for it in text)


def say(text: str) -> None:
    """Print one line to stderr."""
    print(printable(text), file=sys.stderr)


def print_warnings(warnings: list[str]) -> None:
    for warning in warnings:
        say(f"warning: {warning}")


def print_table(headings: list[str], rows: list[list[str]]) -> None:
    headings, *lines = [list(map(printable, row)) for row in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(headings, *lines, strict=True)]
    for line in (headings, *lines):
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())


@contextmanager
def reported_failures(*, as_json: bool = False) -> Iterator[None]:
    """Turn an error in the block into one message on stderr and an exit status, with no traceback."""
    try:
        yield
    except BrokenPipeError:  # A reader such as `head` has closed the pipe, and Typer exits quietly.
        raise
    except (TrtcacheError, OSError) as caught:
        from trtcache.record import Failure
        from trtcache.support.durable import disk_error

        error = disk_error(caught) if isinstance(caught, OSError) else caught
        error.extra.pop("hint", None)  # A server's hint names a route.
        if command := _COMMANDS.get(error.extra.get("remedy", "")):
            error.extra["hint"] = command.format(key=str(error.extra.get("key", "KEY"))[:12])
        failure = Failure.of(error)
        if as_json:
            print(failure.model_dump_json(indent=2))
        print(f"error ({failure.code}):", *map(printable, failure.detail.split("\n")), file=sys.stderr)
        if command:
            say(f"hint: {error.extra['hint']}")
        raise typer.Exit(
            ExitStatus.SERVER_DOWN if "server" in (failure.model_extra or {}) else ExitStatus.FAILED
        ) from None


@contextmanager
def progress_display() -> Iterator["OnProgress"]:
    """Yield a function that shows progress: as a bar on a terminal, and as one line per step elsewhere or in CI."""
    is_ci = os.environ.get("CI", "").lower() not in ("", "0", "false")
    if is_ci or not sys.stderr.isatty() or os.environ.get("TERM") == "dumb":
        seen = set()

        def print_step(progress: "Progress | Transfer") -> None:
            if progress.step not in seen:
                seen.add(progress.step)
                print(f"{progress.step}...", file=sys.stderr)

        yield print_step
        return

    with ExitStack() as stack:
        bars: list[OnProgress] = []

        def advance(progress: "Progress | Transfer") -> None:
            if not bars:  # A cache hit reports no progress, and so never has to import rich.
                bars.append(stack.enter_context(_bar()))
            bars[0](progress)

        yield advance


@contextmanager
def _bar() -> Iterator["OnProgress"]:
    from rich import progress as bars
    from rich.console import Console

    from trtcache.record import Progress

    columns = (bars.BarColumn(), bars.TaskProgressColumn(), bars.TimeElapsedColumn())
    label = bars.TextColumn("{task.description}", markup=False)
    with bars.Progress(*columns, label, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("", total=1)

        def advance(progress: "Progress | Transfer") -> None:
            detail = progress.phase if isinstance(progress, Progress) else format_size(progress.total)
            description = f"{progress.step}: {detail}" if detail else progress.step
            is_new = description != bar.tasks[0].description
            # At 1 the bar would stop its clock, although more steps may follow.
            bar.update(task, completed=min(progress.fraction, 0.999), description=description, refresh=is_new)

        yield advance

"""`trtcache sync`."""

import json
import sys
from contextlib import ExitStack
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from trtcache.errors import InvalidOptionsError, TrtcacheError, listed
from trtcache_service.cli import common
from trtcache_service.cli.connection import CacheLocation
from trtcache_service.cli.flags.groups import with_flag_groups
from trtcache_service.cli.report import printable

if TYPE_CHECKING:
    from trtcache_service.sync.lock import Lock
    from trtcache_service.sync.matrix import Matrix
    from trtcache_service.sync.steps import Outcome, Steps

_DEFAULT_OUTPUT = "engines"


class StaleLockError(TrtcacheError):
    code = "stale_lock"


@with_flag_groups
def sync(
    location: CacheLocation,
    file: Annotated[Path, typer.Argument(help="Its lock file lies beside it, and ends in .lock.")] = Path(
        "engines.toml"
    ),
    check: Annotated[bool, typer.Option("--check", help="Build nothing, and fail if the lock file is stale.")] = False,
    locked: Annotated[bool, typer.Option("--locked", help="Fetch exactly the locked bytes, with no models.")] = False,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write the engines into this folder.")] = None,
    only: Annotated[list[str] | None, typer.Option(help="With --locked: names, or globs such as '*/ada'.")] = None,
    unpin: Annotated[bool, typer.Option("--unpin", help="Unpin the engines that leave the lock file.")] = False,
    as_json: common.AsJson = False,
    plugin_dir: common.PluginDir = None,
    backend: common.Backend = None,
    max_builds: Annotated[int | None, typer.Option(help="Builds at once, with no server. Default: 2.")] = None,
) -> None:
    """Build and pin the engines that a file lists, and write their keys and digests to a lock file."""
    from trtcache_service.cli.progress import progress_display
    from trtcache_service.sync.lock import lock_path, read_lock
    from trtcache_service.sync.matrix import read_matrix
    from trtcache_service.sync.steps import Steps

    clashes = {
        "--check changes nothing. Leave out --locked, -o and --unpin.": check and (locked or output or unpin),
        "--locked leaves the lock file as it is, so --unpin has nothing to do.": locked and unpin,
        "--only needs --locked, as a lock file is always of the whole matrix.": only and not locked,
    }
    if clash := next((text for text, applies in clashes.items() if applies), None):
        raise typer.BadParameter(clash)
    outcomes: list[Outcome] = []

    def report(outcome: "Outcome") -> None:
        outcomes.append(outcome)
        _print(outcome, as_json=as_json)

    with common.reported_failures(as_json=as_json), ExitStack() as stack:
        lock_file = lock_path(file)
        if file == lock_file and not locked:
            raise InvalidOptionsError(f"{str(file)!r} is the name of a lock file. Give the .toml file, or --locked.")
        # A node that only fetches may have the lock file alone.
        matrix = None if locked and (file == lock_file or not file.exists()) else read_matrix(file)
        output = output or (matrix.output if matrix else None)
        if output and output.exists() and not output.is_dir():
            raise InvalidOptionsError(f"The output {str(output)!r} is a file. Give a folder.")
        lock = read_lock(lock_file) if check or locked else _previous_lock(lock_file)
        if locked:
            lock = _chosen(lock, matrix, only)

        cache = stack.enter_context(location.open(plugin_dir=plugin_dir, backend=backend, max_builds=max_builds))
        steps = Steps(cache, report, stack.enter_context(progress_display()))
        if locked or matrix is None:
            steps.fetch(lock, output or file.with_name(_DEFAULT_OUTPUT))
        elif check:
            # A local cache may be a CI job's own, and empty. A service is where the lock's users will fetch from.
            steps.check(matrix.cells, lock, must_be_there=location.address is not None)
        else:
            _update(steps, matrix, lock_file, lock, output, unpin=unpin)
        result = {"lock": str(lock_file), "engines": [it.model_dump(exclude_defaults=True) for it in outcomes]}
        _raise_for(outcomes, result)
    if as_json:
        print(json.dumps(result, indent=2))


def _previous_lock(path: Path) -> "Lock":
    """Also refuses now one that could not be written after the builds."""
    from trtcache_service.cli.output import check_output
    from trtcache_service.sync.lock import NewerLockError, read_lock

    check_output(path, [], "The lock file")
    try:
        return read_lock(path) if path.exists() else {}
    except NewerLockError:
        raise
    except InvalidOptionsError as error:  # as after a merge with conflicts
        common.print_warnings([f"The lock file is written anew. {error.detail}"])
        return {}


def _update(steps: "Steps", matrix: "Matrix", path: Path, old: "Lock", output: Path | None, *, unpin: bool) -> None:
    from trtcache.client.files import replacing
    from trtcache_service.sync.lock import lock_text

    if len(new := steps.build(matrix.cells)) < len(matrix.cells):
        print(f"{path} is left as it was.", file=sys.stderr)
        return
    if new != old:
        with replacing(path) as file:
            file.write(lock_text(new).encode())
    print(f"{path} is {'up to date' if new == old else 'written'}.", file=sys.stderr)
    steps.release(old, new, unpin=unpin)
    if output:
        steps.fetch(new, output)


def _chosen(lock: "Lock", matrix: "Matrix | None", patterns: list[str] | None) -> "Lock":
    if matrix and (odd := sorted(lock.keys() ^ {cell.name for cell in matrix.cells})):
        raise StaleLockError(f"Only one of the matrix and the lock file has {listed(odd)}. Run `trtcache sync`.")
    chosen: Lock = {} if patterns else lock
    for pattern in patterns or []:
        if not (found := {name: it for name, it in lock.items() if fnmatchcase(name.lower(), pattern.lower())}):
            raise InvalidOptionsError(f"--only {pattern!r:.200} matches none of {listed(lock)}. Give one, or a glob.")
        chosen |= found
    return chosen


def _print(outcome: "Outcome", *, as_json: bool) -> None:
    common.print_warnings([f"{outcome.name}: {warning}" for warning in outcome.warnings])
    if error := outcome.error:
        print(f"{outcome.state:8} {outcome.name} ({error.code}): {printable(error.detail)}", file=sys.stderr)
    else:
        words = [f"{outcome.state:8}", (outcome.key or "")[:12], outcome.name, outcome.path or outcome.detail]
        print(*map(printable, filter(None, words)), file=sys.stderr if as_json else sys.stdout, flush=True)


def _raise_for(outcomes: list["Outcome"], result: dict[str, Any]) -> None:
    """A failure has the code, and so the exit status, of its first cause."""
    from trtcache.errors import error_class

    if errors := {it.name: it.error for it in outcomes if it.error}:
        kind = error_class(next(iter(errors.values())).code)
        raise kind(f"{listed(errors)} failed. Each has its cause above, or under `engines` in the JSON.", **result)
    if stale := [it.name for it in outcomes if it.state == "stale"]:
        raise StaleLockError(
            f"{result['lock']} is stale for {listed(stale)}. Run `trtcache sync`, and commit it.", **result
        )

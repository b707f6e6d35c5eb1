"""One run of `trtcache sync`: reading the files, and updating, checking or fetching the engines."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trtcache.client.files import OnProgress, check_output, replacing
from trtcache.errors import InvalidOptionsError, TrtcacheError, error_class, listed
from trtcache_service.sync.lock import LockedEngines, NewerLockError, lock_path, lock_text, read_lock
from trtcache_service.sync.matrix import Matrix, read_matrix
from trtcache_service.sync.steps import Outcome, SyncSteps

if TYPE_CHECKING:
    from trtcache_service.local_cache import Cache

_DEFAULT_OUTPUT = "engines"


class StaleLockError(TrtcacheError):
    code = "stale_lock"


@dataclass(frozen=True)
class SyncRequest:
    """The arguments of `trtcache sync`. Its --help describes them."""

    file: Path
    check: bool
    locked: bool
    output: Path | None
    only: list[str] | None
    unpin: bool


def run_sync(
    request: SyncRequest,
    connection: AbstractContextManager["Cache"],
    *,
    is_server: bool,
    on_outcome: Callable[[Outcome], None],
    on_message: Callable[[str], None],
    progress: OnProgress,
) -> dict[str, Any]:
    """Return the result that --json prints, or raise if any engine failed or is stale.

    `connection` is entered only after the files have been read, so a mistake in them creates no cache directory.
    """
    file, lock_file = request.file, lock_path(request.file)
    if file == lock_file and not request.locked:
        raise InvalidOptionsError(f"{str(file)!r} is the name of a lock file. Give the .toml file, or --locked.")
    # A node that only fetches may have nothing but the lock file.
    matrix = None if request.locked and (file == lock_file or not file.exists()) else read_matrix(file)
    output = request.output or (matrix.output if matrix else None)
    if output and output.exists() and not output.is_dir():
        raise InvalidOptionsError(f"The output {str(output)!r} is a file. Give a folder.")
    lock = read_lock(lock_file) if request.check or request.locked else _previous_lock(lock_file, on_message)
    if request.locked:
        lock = _select(lock, matrix, request.only)
    outcomes: list[Outcome] = []

    def report(outcome: Outcome) -> None:
        outcomes.append(outcome)
        on_outcome(outcome)

    with connection as cache:
        steps = SyncSteps(cache, report, progress)
        if request.locked or matrix is None:
            steps.fetch(lock, output or file.with_name(_DEFAULT_OUTPUT))
        elif request.check:
            # A CI job's local cache may well be empty, but a server must have the engines that nodes will fetch.
            steps.check(matrix.entries, lock, must_be_there=is_server)
        elif len(new := steps.build(matrix.entries)) < len(matrix.entries):
            on_message(f"{lock_file} is left as it was.")
        else:
            if new != lock:
                with replacing(lock_file) as written:
                    written.write(lock_text(new).encode())
            on_message(f"{lock_file} is {'up to date' if new == lock else 'written'}.")
            steps.release(lock, new, unpin=request.unpin)
            if output:
                steps.fetch(new, output)
    result = {"lock": str(lock_file), "engines": [it.model_dump(exclude_defaults=True) for it in outcomes]}
    _raise_for(outcomes, result)
    return result


def _previous_lock(path: Path, on_message: Callable[[str], None]) -> LockedEngines:
    """Read the lock file that is about to be replaced. A path that cannot be written is refused before any build."""
    check_output(path, [], "The lock file")
    try:
        return read_lock(path) if path.exists() else {}
    except NewerLockError:
        raise
    except InvalidOptionsError as error:  # A merge may have left conflict markers in the file.
        on_message(f"warning: The lock file is written anew. {error.detail}")
        return {}


def _select(lock: LockedEngines, matrix: Matrix | None, patterns: list[str] | None) -> LockedEngines:
    """Return the locked engines that --only matches, after checking that the lock file fits the matrix."""
    if matrix and (odd := sorted(lock.keys() ^ {entry.name for entry in matrix.entries})):
        raise StaleLockError(f"Only one of the matrix and the lock file has {listed(odd)}. Run `trtcache sync`.")
    chosen: LockedEngines = {} if patterns else lock
    for pattern in patterns or []:
        if not (found := {name: it for name, it in lock.items() if fnmatchcase(name.lower(), pattern.lower())}):
            raise InvalidOptionsError(f"--only {pattern!r:.200} matches none of {listed(lock)}. Give one, or a glob.")
        chosen |= found
    return chosen


def _raise_for(outcomes: list[Outcome], result: dict[str, Any]) -> None:
    """If engines failed, the error has the code of the first failure."""
    if errors := {it.name: it.error for it in outcomes if it.error}:
        kind = error_class(next(iter(errors.values())).code)
        raise kind(f"{listed(errors)} failed. Each has its cause above, or under `engines` in the JSON.", **result)
    if stale := [it.name for it in outcomes if it.state == "stale"]:
        raise StaleLockError(
            f"{result['lock']} is stale for {listed(stale)}. Run `trtcache sync`, and commit it.", **result
        )

"""A local hit that repeats an earlier one. Loading typer and the service would take several times as long as the hit.

The long way leaves a note for its command line, which is believed only while all of this holds:

1. Every input has the SHA-256 that it had. They are hashed each time.
2. A new process reports the same TensorRT and GPUs.
3. The entry's files, trtcache's code and the installed packages are unchanged.
4. The copy of the engine has the engine's SHA-256.

On any doubt the command takes the long way, which also mends and reports. Keep this module's imports light.
"""

import hashlib
import json
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from trtcache.client.files import file_sha256, is_stream, replacing
from trtcache.errors import TrtcacheError
from trtcache.graph.locations import files_beside
from trtcache.store.counters import add_to_counters
from trtcache.store.states import Watch
from trtcache_service.build.probe import Probe
from trtcache_service.cli.output import check_output
from trtcache_service.cli.report import BuildReport

_SLOT_DIGITS = 3  # notes share 4,096 names, so that their number is bounded


class Note(NamedTuple):
    question: str
    model: str  # its SHA-256
    inputs: dict[str, str]  # SHA-256 by path, as it was typed
    external_data: dict[str, str]  # SHA-256 by location
    probe_arguments: list[str]
    machine: str
    states: dict[str, Any]
    cache_dir: str
    engine: str
    sha256: str
    index_file: str
    build_seconds: float
    report: BuildReport


class _DoubtError(Exception):
    pass


class Shortcut:
    """Lines share a note if they differ only in --json, the value of -o, and the path of a model that comes first.

    This reads them loosely. A note is left only where typer has read the same from the line.
    """

    def __init__(self, arguments: list[str]) -> None:
        self.started_ns = time.time_ns()
        words = [part for it in arguments for part in (it.split("=", 1) if it.startswith("--output=") else [it])]
        outputs = [at for at, word in enumerate(words, 1) if word.startswith("-o") or word == "--output"]
        self.model = self.output = None
        if _is_value(words[1:2]) and not words[1].lower().startswith("hf://"):
            self.model, words[1] = Path(words[1]), "\0"
        if len(outputs) == 1 and words[(at := outputs[0]) - 1] in ("-o", "--output") and _is_value(words[at : at + 1]):
            self.output, words[at] = Path(words[at]), "\0"
        # After a flag, it might be that flag's value.
        flags = [at for at, pair in enumerate(pairwise(words), 1) if pair[1] == "--json" and _is_whole(pair[0])]
        self.as_json = "--json" in words
        self._words = [word for at, word in enumerate(words) if at not in flags or "--" in words]

    @property
    def question(self) -> str:
        variables = sorted(it for it in os.environ.items() if it[0].upper().startswith("TRTCACHE_"))
        told = self._words, variables, sys.executable, sys.path
        return hashlib.sha256(ascii(told).encode()).hexdigest()

    def leave(self, note: Note) -> None:
        body = json.dumps(note).encode()
        with replacing(self._path()) as file:
            file.write(hashlib.sha256(body).hexdigest().encode() + body)

    def take(self) -> BuildReport | None:
        """Writes the output only if it gives a report."""
        try:
            data = (path := self._path()).read_bytes()
            _require(hashlib.sha256(data[64:]).hexdigest().encode() == data[:64])
            note = Note(*json.loads(data[64:]))
            _require(note.question == self.question and _is_unchanged(note))
            _require(path.parents[1].samefile(note.cache_dir))  # or the note came along in a copy of the directory
            with Probe("survey", *note.probe_arguments) as probe:
                self._deliver(note, probe)
        except (_DoubtError, TrtcacheError, OSError, RuntimeError, TypeError):  # the last is another version's note
            return None
        return BuildReport(*note.report)

    def _path(self) -> Path:
        named = [it.partition("=")[2] or then for it, then in pairwise([*self._words, ""]) if "--cache-dir" in it[:11]]
        if not (folder := named[-1] if named else os.environ.get("TRTCACHE_CACHE_DIR")):
            from platformdirs import user_cache_dir

            folder = user_cache_dir("trtcache")
        return Path(folder).expanduser() / "shortcuts" / self.question[:_SLOT_DIGITS]

    def _deliver(self, note: Note, probe: Probe) -> None:
        """The checks run side by side, and while the disk takes the copy."""
        assert self.model is not None  # a note is left for no other line
        external = files_beside(self.model, note.external_data)
        expected = [(self.model, note.model), *((Path(path), sha256) for path, sha256 in note.inputs.items())]
        expected += [(path, note.external_data[location]) for location, path in external.items()]
        _require(external.keys() == note.external_data.keys() and all(path.is_file() for path, _ in expected))
        with ExitStack() as stack:
            if self.output is None:
                engine: Any = stack.enter_context(Path(note.engine).open("rb"))
                checks = []
            else:
                check_output(self.output, [path for path, _ in expected])
                _require(not is_stream(self.output))
                _copy(Path(note.engine), engine := stack.enter_context(replacing(self.output)))
                checks = [_in_thread(lambda: _is_synced(engine), stack)]
            checks.append(_in_thread(lambda: all(file_sha256(path) == sha256 for path, sha256 in expected), stack))
            _require(hashlib.file_digest(engine, "sha256").hexdigest() == note.sha256)
            _require(probe.answer() == note.machine and all(check() for check in checks) and _is_unchanged(note))
            _count_hit(note)


def _is_value(words: list[str]) -> bool:
    return any(word and not word.startswith("-") for word in words)


def _is_whole(word: str) -> bool:
    return not word.startswith("-") or "=" in word


def _require(condition: bool) -> None:
    if not condition:
        raise _DoubtError


def _is_unchanged(note: Note) -> bool:
    return Watch({path: state and tuple(state) for path, state in note.states.items()}).holds()


def _copy(path: Path, target: BinaryIO) -> None:
    with path.open("rb", buffering=0) as source:
        while os.sendfile(target.fileno(), source.fileno(), None, 1 << 30):
            pass
    os.lseek(target.fileno(), 0, os.SEEK_SET)


def _is_synced(file: BinaryIO) -> bool:
    os.fsync(file.fileno())
    return True


def _in_thread(check: Callable[[], bool], stack: ExitStack) -> Callable[[], bool]:
    results = []

    def run() -> None:
        with suppress(OSError):
            results.append(check())

    def result() -> bool:
        thread.join()
        return results == [True]

    (thread := threading.Thread(target=run, daemon=True)).start()
    stack.callback(thread.join)
    return result


def _count_hit(note: Note) -> None:
    """As `Usage` does it, whose index would load the service."""
    import sqlite3

    try:
        with closing(sqlite3.connect(f"{Path(note.index_file).as_uri()}?mode=rw", uri=True)) as index, index:
            index.execute("PRAGMA synchronous = NORMAL")
            add_to_counters(index, {"hits": 1, "seconds_saved": note.build_seconds})
            os.utime(Path(note.engine).parent)
    except sqlite3.Error:
        raise _DoubtError from None

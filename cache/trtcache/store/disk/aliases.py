"""The revisions of aliases. Each revision is written once and never changed, so adding one is a compare-and-swap."""

import os
import re
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Protocol

from pydantic import SerializerFunctionWrapHandler, model_serializer, model_validator

from trtcache.aliases import Revision, alias_name
from trtcache.errors import InvalidOptionsError
from trtcache.store.disk.damage import DamageLog
from trtcache.store.disk.layout import Layout
from trtcache.store.disk.memory_cache import MemoryCache
from trtcache.support import durable
from trtcache.support.checksums import ChecksummedModel, DamagedError, unreadable_as_damaged
from trtcache.support.file_state import Watch

ALIAS_FILE = "alias.json"
ALIAS_BACKUP = "alias.json.bak"  # Nothing else records what production runs, so each revision is stored twice.
ALIAS_FILES = (ALIAS_FILE, ALIAS_BACKUP)
ATTESTATION_FILE = "attestation.json"
_THREADS = 32


class StoredRevision(Revision, ChecksummedModel):
    """A revision with members or parts stores its `engines` as `models`, and a list for trtcache 0.1 in their place.

    That list has every key, so that the release evicts none. All have one unusable target, so that it can choose none,
    and the first key is that of no engine, so that it cannot roll back to them as if each were the whole.
    """

    name: str

    @model_serializer(mode="wrap")
    def _rename_engines(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        stored: dict[str, Any] = serialize(self)
        if "engines" in stored and (self.members or any(engine.parts for engine in self.engines)):
            target = {"backend": "tensorrt", "version": "0", "platform": "trtcache-0.2-or-later"}
            keys = ["0" * 64, *self.keys_with_parts]
            stored["models"] = stored["engines"]
            stored["engines"] = [{"key": key, "target": target | {"compute_capability": []}} for key in keys]
        return stored

    @model_validator(mode="before")
    @classmethod
    def _restore_engines(cls, stored: Any) -> Any:
        return stored | {"engines": stored["models"]} if isinstance(stored, dict) and "models" in stored else stored


def alias_folder(name: str) -> str:
    """The name of an alias's folder. Some filesystems refuse a colon."""
    return alias_name(name).replace(":", "@")


def alias_in(folder: str) -> str | None:
    """The reverse of `alias_folder`. Returns None for a folder that is not an alias's."""
    with suppress(InvalidOptionsError):
        return alias_name(folder.replace("@", ":"))
    return None


class RevisionStorage(Protocol):
    """Where revisions are kept: in the cache directory, or in a bucket."""

    def newest(self, name: str, *, exact: bool) -> int:
        """The number of an alias's newest revision, or 0. `exact` bypasses whatever this process remembers."""

    def all_newest(self, *, exact: bool) -> Mapping[str, int]:
        """The newest number of every alias. The same object is returned for as long as no alias has moved."""

    def numbers(self, name: str) -> list[int]:
        """The numbers of all revisions of an alias, newest first."""

    def load(self, name: str, number: int, file: str) -> StoredRevision:
        """Parse a revision's main file or its backup, as `file` says. Raises FileNotFoundError or DamagedError."""

    def read_bytes(self, name: str, number: int, file: str) -> bytes | None: ...

    def write_bytes(self, name: str, number: int, file: str, data: bytes) -> None: ...

    def written_at(self, name: str, number: int) -> datetime: ...

    def add(self, name: str, number: int, data: bytes, attestation: bytes | None = None) -> bool:
        """Store a revision, its backup and any attestation. Returns False if that number is taken."""

    def is_loaded(self, name: str, number: int) -> bool:
        """Whether reading the revision needs no request over the network."""


class AliasHistory:
    """Reading the revisions of aliases, with their backups, from either storage."""

    def __init__(self, storage: RevisionStorage, damage: DamageLog) -> None:
        self.storage = storage
        self._damage = damage
        self._fetching = threading.Lock()  # Callers that want the same revisions at once fetch them only once.
        self._last: tuple[Mapping[str, int], dict[str, Revision]] = {}, {}

    def read(self, name: str, number: int) -> Revision:
        """Read a revision that exists. If both of its files are damaged, it is marked so and has no engines."""
        what = f"Revision {number} of the alias {name}"
        if revision := self._read_file(name, number, ALIAS_FILE):
            return revision
        if revision := self._read_file(name, number, ALIAS_BACKUP):
            self._damage.report(what, "Its backup is used, and `trtcache verify` restores it.")
            return revision
        self._damage.report(what, "If it is the newest, set the alias again or roll it back.")
        return Revision(revision=number, engines=[], updated_at=self.storage.written_at(name, number), damaged=True)

    def read_many(self, wanted: Sequence[tuple[str, int]]) -> list[Revision]:
        """Read revisions by name and number. Requests to a bucket are made in parallel."""
        if len(remote := [it for it in wanted if not self.storage.is_loaded(*it)]) > 1:
            with self._fetching, ThreadPoolExecutor(_THREADS, thread_name_prefix="aliases") as pool:
                list(pool.map(lambda it: self.read(*it), remote))
        return [self.read(*it) for it in wanted]

    def newest(self, name: str, *, exact: bool = False) -> Revision | None:
        """The newest revision, even if it is damaged or records a deletion."""
        return self.read(name, number) if (number := self.storage.newest(name, exact=exact)) else None

    def all_newest(self, *, exact: bool) -> dict[str, Revision]:
        """The newest revision of every alias. Unless `exact`, only the aliases that have moved are read again."""
        numbers, (last_numbers, last) = self.storage.all_newest(exact=exact), self._last
        if numbers is last_numbers and not exact:
            return last
        known = {} if exact else {name: it for name, it in last.items() if numbers.get(name) == it.revision}
        wanted = [it for it in numbers.items() if it[0] not in known or known[it[0]].damaged]
        known |= {name: revision for (name, _), revision in zip(wanted, self.read_many(wanted), strict=True)}
        self._last = numbers, known
        return known

    def intact_bytes(self, name: str, number: int) -> bytes | None:
        return next(filter(None, (self._bytes_if_intact(name, number, file) for file in ALIAS_FILES)), None)

    def likely_keys(self, name: str, number: int) -> set[str]:
        """The keys that a damaged revision may name: those still legible in it, and those of the revision before."""
        text = b"".join(self.storage.read_bytes(name, number, file) or b"" for file in ALIAS_FILES)
        before = self.read(name, number - 1).keys_with_parts if number - 1 in self.storage.numbers(name) else []
        return {key.decode() for key in re.findall(rb"[0-9a-f]{64}", text)}.union(before)

    def verify(self, name: str, *, dry_run: bool) -> str | None:
        """Restore each revision's file from its backup or the reverse, and return the faults that were found."""
        faults = []
        for rank, number in enumerate(self.storage.numbers(name)):
            intact = [file for file in ALIAS_FILES if self._bytes_if_intact(name, number, file)]
            if not intact and rank == 0:  # Only the alias's owner can say what it should point at.
                faults.append("its newest revision is damaged; set it again")
            for file in set(ALIAS_FILES).difference(intact) if intact else ():
                # A revision from an older release has no backup yet, which is no fault.
                if file == ALIAS_FILE or self.storage.read_bytes(name, number, file) is not None:
                    faults.append(f"{file} of revision {number} is missing or damaged, and {intact[0]} is sound")
                if not dry_run and (data := self.intact_bytes(name, number)):
                    self.storage.write_bytes(name, number, file, data)
        return "; ".join(faults) or None

    def _bytes_if_intact(self, name: str, number: int, file: str) -> bytes | None:
        with suppress(DamagedError):
            stored = StoredRevision.load(data := self.storage.read_bytes(name, number, file) or b"")
            if (stored.name, stored.revision) == (name, number):
                return data
        return None

    def _read_file(self, name: str, number: int, file: str) -> Revision | None:
        try:
            with unreadable_as_damaged():
                stored = self.storage.load(name, number, file)
        except (FileNotFoundError, DamagedError):
            return None
        return stored if (stored.name, stored.revision) == (name, number) else None


class RevisionFolders:
    """Revisions in the cache directory, one folder for each."""

    def __init__(self, layout: Layout, memory: MemoryCache) -> None:
        self._layout = layout
        self._memory = memory
        self._all: tuple[Watch | None, dict[str, int]] = None, {}

    def known_newest(self, name: str) -> int | None:
        """The newest number, if the alias's folder has not changed since it was last listed."""
        number: int | None = self._memory.recall(("newest revision", name))
        return number

    def newest(self, name: str, *, exact: bool) -> int:
        if not exact and (known := self.known_newest(name)):
            return known
        started = time.time_ns()
        if number := max(self.numbers(name), default=0):
            self._memory.remember(("newest revision", name), number, Watch.since(started, [self.folder(name)]))
        return number

    def all_newest(self, *, exact: bool) -> Mapping[str, int]:
        watch, numbers = self._all
        if exact or watch is None or not watch.holds():
            started = time.time_ns()
            names = filter(None, (alias_in(folder.name) for folder in self._layout.aliases.glob("*/")))
            numbers = {name: number for name in names if (number := self.newest(name, exact=exact))}
            self._all = Watch.since(started, [self._layout.aliases]), numbers
        return numbers

    def numbers(self, name: str) -> list[int]:
        try:
            names = os.listdir(self.folder(name))  # noqa: PTH208  (Making a Path is slow.)
        except (FileNotFoundError, NotADirectoryError):
            return []
        return sorted((int(text) for text in names if text.isascii() and text.isdigit()), reverse=True)

    def load(self, name: str, number: int, file: str) -> StoredRevision:
        return self._memory.parse(self.path(name, number, file), StoredRevision.load)

    def read_bytes(self, name: str, number: int, file: str) -> bytes | None:
        with suppress(DamagedError), unreadable_as_damaged():
            return durable.read_if_present(self.path(name, number, file))
        return None

    def write_bytes(self, name: str, number: int, file: str, data: bytes) -> None:
        self._layout.scratch.write_file(self.path(name, number, file), data)

    def written_at(self, name: str, number: int) -> datetime:
        return datetime.fromtimestamp((self.folder(name) / str(number)).stat().st_mtime, UTC)

    def add(self, name: str, number: int, data: bytes, attestation: bytes | None = None) -> bool:
        root = self._layout.aliases
        with self._layout.scratch.folder() as folder:
            for file in ALIAS_FILES:
                (folder / file).write_bytes(data)
            if attestation:
                (folder / ATTESTATION_FILE).write_bytes(attestation)
            durable.sync_folder(folder)
            if not root.is_dir():
                root.mkdir(exist_ok=True)
                durable.sync(self._layout.root)
            # The root's time tells other processes that some alias has moved. It is set before the rename in case
            # this process dies, and after it for readers that take no lock.
            os.utime(root)
            is_first = durable.move_in_first(folder, self.folder(name) / str(number))
            os.utime(root)
        return is_first

    def is_loaded(self, name: str, number: int) -> bool:
        return True

    def folder(self, name: str) -> Path:
        return self._layout.aliases / alias_folder(name)

    def path(self, name: str, number: int, file: str) -> Path:
        return self.folder(name) / str(number) / file

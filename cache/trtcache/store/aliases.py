"""Aliases on disk. Each revision is a folder of its own, so the rename that adds one is a compare-and-swap."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from trtcache.aliases import Revision, alias_name
from trtcache.errors import InvalidOptionsError, UnavailableError
from trtcache.store import durable
from trtcache.store.damage import DamageLog
from trtcache.store.layout import Layout
from trtcache.support.checksums import ChecksummedModel, DamagedError
from trtcache.support.file_state import ParsedFiles

ALIAS_FILE = "alias.json"
ALIAS_FILES = (ALIAS_FILE, "alias.json.bak")  # nothing else says what production runs, so it is stored twice


class StoredRevision(Revision, ChecksummedModel):
    name: str


class StoredAliases:
    def __init__(self, layout: Layout, damage: DamageLog) -> None:
        self._layout = layout
        self._damage = damage
        self._root = layout.root / "aliases"
        self._files = ParsedFiles(StoredRevision.load)

    def names(self) -> list[str]:
        found = []
        for folder in self._root.glob("*/"):
            with suppress(InvalidOptionsError):
                found.append(alias_name(folder.name.replace("@", ":")))
        return sorted(found)

    def revisions(self, name: str) -> list[int]:
        """Newest first."""
        names = (path.name for path in self._folder(name).glob("[0-9]*"))
        return sorted((int(text) for text in names if text.isascii() and text.isdigit()), reverse=True)

    def newest(self) -> dict[str, int]:
        """The number of each alias's newest revision."""
        return {name: numbers[0] for name in self.names() if (numbers := self.revisions(name))}

    def read(self, name: str, number: int) -> Revision:
        """A revision that exists. If neither of its files is sound, it is marked as damaged and has no engines."""
        what = f"Revision {number} of the alias {name}"
        if revision := self._read_file(name, number, ALIAS_FILE):
            return revision
        if revision := self._read_file(name, number, ALIAS_FILES[1]):
            self._damage.report(what, "Its backup is used, and `trtcache verify` restores it.")
            return revision
        self._damage.report(what, "If it is the newest, set the alias again or roll it back.")
        return Revision(revision=number, engines=[], updated_at=self._written_at(name, number), damaged=True)

    def current(self, name: str) -> Revision | None:
        """An older revision never stands in for a damaged one, as that would hand out a wrong engine."""
        if not (numbers := self.revisions(name)):
            return None
        if (revision := self.read(name, numbers[0])).damaged:
            raise UnavailableError(
                f"Revision {numbers[0]} of the alias {name} is damaged. Set the alias again, or roll it back."
            )
        return revision if revision.engines else None

    def add(self, name: str, revision: Revision) -> bool:
        """False if another was first with that number."""
        with durable.private_folder(self._layout) as folder:
            for file in ALIAS_FILES:
                (folder / file).write_bytes(StoredRevision(name=name, **vars(revision)).dump())
            durable.sync_folder(folder)
            if not self._root.is_dir():
                self._root.mkdir(exist_ok=True)
                durable.sync(self._layout.root)
            return durable.move_in_first(folder, self._folder(name) / str(revision.revision))

    def sound_bytes(self, name: str, number: int) -> bytes | None:
        sound = (file for file in ALIAS_FILES if self._read_file(name, number, file))
        return next((self._read_bytes(name, number, file) for file in sound), None)

    def likely_keys(self, name: str, number: int) -> set[str]:
        """For a damaged revision: the keys that can still be made out in it, and those of the revision before."""
        text = b"".join(self._read_bytes(name, number, file) or b"" for file in ALIAS_FILES)
        before = self.read(name, number - 1).keys if number - 1 in self.revisions(name) else []
        return {key.decode() for key in re.findall(rb"[0-9a-f]{64}", text)}.union(before)

    def check(self, name: str, *, dry_run: bool) -> str | None:
        """Restore each file of a revision from the other. An older revision has no backup, and gets one."""
        faults = []
        for rank, number in enumerate(self.revisions(name)):
            sound = [file for file in ALIAS_FILES if self._read_file(name, number, file)]
            if not sound and rank == 0:  # only its owner can say what it should point at
                faults.append("its newest revision is damaged; set it again")
            for file in set(ALIAS_FILES).difference(sound) if sound else ():
                if file == ALIAS_FILE or self._read_bytes(name, number, file) is not None:
                    faults.append(f"{file} of revision {number} is missing or damaged, and {sound[0]} is sound")
                if not dry_run and (data := self.sound_bytes(name, number)):
                    self._write_bytes(name, number, file, data)
        return "; ".join(faults) or None

    def _read_file(self, name: str, number: int, file: str) -> Revision | None:
        try:
            stored = self._parse(name, number, file)
        except (FileNotFoundError, NotADirectoryError, DamagedError):
            return None
        return stored if (stored.name, stored.revision) == (name, number) else None

    def _parse(self, name: str, number: int, file: str) -> StoredRevision:
        return self._files.read(self._folder(name) / str(number) / file)

    def _read_bytes(self, name: str, number: int, file: str) -> bytes | None:
        with suppress(FileNotFoundError, NotADirectoryError):
            return (self._folder(name) / str(number) / file).read_bytes()
        return None

    def _write_bytes(self, name: str, number: int, file: str, data: bytes) -> None:
        durable.write_file(self._layout, self._folder(name) / str(number) / file, data)

    def _written_at(self, name: str, number: int) -> datetime:
        return datetime.fromtimestamp((self._folder(name) / str(number)).stat().st_mtime, UTC)

    def _folder(self, name: str) -> Path:
        return self._root / alias_name(name).replace(":", "@")  # some filesystems refuse a colon

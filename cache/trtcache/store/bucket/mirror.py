"""The directory's copy of what the bucket says of each key: manifests, labels and the pin. Hits read only this.

A folder here may lack any of the files that its manifest lists. They are fetched when they are asked for.
"""

from collections.abc import Callable, Container
from contextlib import suppress
from pathlib import Path

from trtcache.store import durable
from trtcache.store.bucket.objects import sharded
from trtcache.store.bucket.remote import Remote
from trtcache.store.bucket.shelves import Manifest, ManifestStore, files_of
from trtcache.store.layout import MANIFEST, Kind
from trtcache.store.store import Store
from trtcache.support.checksums import DamagedError, FileDigest

FOLDERS = ("labels", "pins", "models", "calibration", "engines")  # the entry last, so that its record is complete


def labels_name(key: str) -> str:
    return f"{sharded('labels', key)}.json"


def pin_name(key: str) -> str:
    return f"pins/{key}"


def read_bytes(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return None


class Mirror:
    def __init__(self, store: Store, remote: Remote) -> None:
        self._store = store
        self._layout = store.layout
        self._remote = remote

    def refresh(self, key: str, folders: Container[str] = FOLDERS) -> None:
        copiers: dict[str, Callable[[str], None]] = {
            "labels": self._copy_labels,
            "pins": self._copy_pin,
            "models": self._copy_model,
            "calibration": self._drop_outdated_table,
            "engines": self._copy_entry,
        }
        with self._store.locks.copying(key):
            for folder in FOLDERS:
                if folder in folders:
                    copiers[folder](key)

    def listed(self, shelf: ManifestStore[Manifest], key: str) -> dict[str, FileDigest]:
        """The files of the directory's manifest."""
        try:
            return files_of(shelf.form.load(read_bytes(self._layout.item(shelf.kind, key) / MANIFEST) or b""))
        except DamagedError:
            return {}

    def adopt(self, shelf: ManifestStore[Manifest], key: str, name: str, digest: FileDigest, source: Path) -> bool:
        """Move a file in, if the manifest still lists it. It is not synced: a read checks it, and fetches it again."""
        with self._store.locks.copying(key), suppress(FileNotFoundError):
            if self.listed(shelf, key).get(name) == digest:
                source.rename(self._layout.item(shelf.kind, key) / name)
                self._store.inventory.refresh(shelf.kind, key)
                return True
        return False

    def evict_files(self, kind: Kind, key: str) -> None:
        """Remove all but the manifest. Open files stay readable."""
        with self._store.locks.copying(key), suppress(FileNotFoundError):
            for path in self._layout.item(kind, key).iterdir():
                if path.name != MANIFEST:
                    durable.remove(self._layout, path)
        self._store.inventory.refresh(kind, key)

    def _copy_entry(self, key: str) -> None:
        if self._copy_manifest(self._remote.entries, key) and not self._layout.entry(key).exists():
            self._store.spool.discard(key)

    def _copy_model(self, key: str) -> None:
        if not (self._layout.item("models", key).exists() and self._is_worked_on(key)):
            self._copy_manifest(self._remote.models, key)

    def _drop_outdated_table(self, key: str) -> None:
        """One that was pruned and made again. The next read fetches it."""
        if (ours := self.listed(self._remote.tables, key)) and (theirs := self._remote.tables.find(key).manifest):
            is_outdated = files_of(theirs) != ours and not self._is_worked_on(key)
            if is_outdated:
                durable.remove(self._layout, self._layout.calibration(key))
                self._store.inventory.refresh("calibration", key)

    def _is_worked_on(self, key: str) -> bool:
        """Then what is here may be a worker's, and not yet in the bucket."""
        specs = (job.spec for job in self._store.jobs.all() if job.is_active)
        return any(key in (spec.key, spec.calibration and spec.calibration.key) for spec in specs)

    def _copy_manifest(self, shelf: ManifestStore[Manifest], key: str) -> bool:
        found, folder = shelf.find(key), self._layout.item(shelf.kind, key)
        if found.manifest is None or found.data is None:
            if not folder.exists():
                return False
            durable.remove(self._layout, folder)
        elif not folder.exists():
            with durable.private_folder(self._layout) as new:
                (new / MANIFEST).write_bytes(found.data)
                durable.sync(new / MANIFEST)
                durable.move_in_first(new, folder)
        elif read_bytes(folder / MANIFEST) != found.data:
            for name, _ in self.listed(shelf, key).items() - files_of(found.manifest).items():
                (folder / name).unlink(missing_ok=True)
            durable.write_file(self._layout, folder / MANIFEST, found.data)
        else:
            return False
        self._store.inventory.refresh(shelf.kind, key)
        return True

    def _copy_labels(self, key: str) -> None:
        if self._copy_file(labels_name(key), self._layout.labels(key)):
            self._store.inventory.refresh("engines", key)

    def _copy_pin(self, key: str) -> None:
        self._copy_file(pin_name(key), self._layout.pin(key))

    def _copy_file(self, name: str, path: Path) -> bool:
        if (data := self._remote.objects.get(name)) == read_bytes(path):
            return False
        if data is None:
            durable.remove(self._layout, path)
        else:
            durable.write_file(self._layout, path, data)
        return True

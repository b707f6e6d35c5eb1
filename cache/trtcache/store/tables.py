"""Calibration tables, each under its own key."""

from dataclasses import dataclass
from datetime import UTC, datetime

from trtcache.keys.specs import CalibrationSpec
from trtcache.record import CalibrationUse
from trtcache.store import durable
from trtcache.store.damage import DamageLog
from trtcache.store.layout import MANIFEST, Layout, OnChange, table_name
from trtcache.store.locks import Locks
from trtcache.store.manifest import TableManifest
from trtcache.support.checksums import DamagedError, FileDigest


@dataclass(frozen=True)
class Table:
    manifest: TableManifest
    text: bytes

    @property
    def tensors(self) -> int:
        return self.text.count(b"\n") - 1

    def use(self, was_cached: bool) -> CalibrationUse:
        it = self.manifest
        return CalibrationUse(key=it.key, cached=was_cached, method=it.method, samples=it.samples, tensors=self.tensors)


class Tables:
    def __init__(self, layout: Layout, locks: Locks, on_change: OnChange, damage: DamageLog) -> None:
        self._damage = damage
        self._on_change = on_change
        self._layout = layout
        self._locks = locks

    def get(self, key: str) -> Table | None:
        folder = self._layout.calibration(key)
        try:
            manifest = TableManifest.load((folder / MANIFEST).read_bytes())
            text = (folder / table_name(key)).read_bytes()
            if manifest.key != key or FileDigest.of_bytes(text) != manifest.table:
                raise DamagedError("the table does not match its digest")
        except FileNotFoundError:
            return None
        except DamagedError:
            self._damage.report(f"The calibration table {key}", "The next request with its data makes it again.")
            return None
        self._damage.clear(f"The calibration table {key}")
        return Table(manifest, text)

    def publish(self, spec: CalibrationSpec, text: bytes, samples: int | None) -> Table:
        """Returns the table that the key now has: the first one published, if that is whole."""
        manifest = TableManifest(
            key=spec.key,
            key_parts=spec.key_parts,
            table=FileDigest.of_bytes(text),
            method=spec.method,
            samples=samples,
            created_at=datetime.now(UTC),
        )
        with durable.private_folder(self._layout) as folder:
            (folder / table_name(spec.key)).write_bytes(text)
            (folder / MANIFEST).write_bytes(manifest.dump())
            durable.sync_folder(folder)
            with self._locks.changing(spec.key):
                destination = self._layout.calibration(spec.key)
                while not durable.move_in_first(folder, destination):
                    if first := self.get(spec.key):
                        return first
                    durable.remove(self._layout, destination)
        self._on_change("calibration", spec.key)
        return Table(manifest, text)

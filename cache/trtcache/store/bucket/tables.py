"""Calibration tables. They are small, so each is fetched whole."""

from trtcache.errors import UnavailableError
from trtcache.keys.specs import CalibrationSpec
from trtcache.store import durable
from trtcache.store.bucket.remote import Remote
from trtcache.store.layout import MANIFEST, table_name
from trtcache.store.store import Store
from trtcache.store.tables import Table, Tables


class BucketTables(Tables):
    def __init__(self, store: Store, remote: Remote) -> None:
        super().__init__(store.layout, store.locks, store.inventory.refresh, store.damage)
        self._remote = remote
        self._shelf = remote.tables

    def get(self, key: str) -> Table | None:
        return super().get(key) or self._fetch(key)

    def publish(self, spec: CalibrationSpec, text: bytes, samples: int | None) -> Table:
        table = super().publish(spec, text, samples)
        return self.agree(spec.key) or table

    def share(self, key: str) -> bool:
        """Send the table that is here, if any. False if the bucket has other scales under its key."""
        if (ours := super().get(key)) is None:
            return True
        self._remote.uses.claim("calibration", key)
        if (theirs := self._shelf.find(key).manifest) is None:
            with self._remote.announcing(key):
                theirs = self._shelf.publish(self._layout.calibration(key), ours.manifest, stands=lambda _: True)
        return theirs.table == ours.manifest.table

    def agree(self, key: str) -> Table | None:
        """Have the same table here as in the bucket."""
        self._remote.uses.claim("calibration", key)
        return self.get(key) if self.share(key) else self._fetch(key)

    def require_shared(self, key: str) -> None:
        """Before an engine is published: the bucket's table must be the one that it was built with."""
        if not self.share(key):
            self._fetch(key)
            raise UnavailableError(
                f"Another node made the calibration table {key} at the same time, with other scales, and was first. "
                "Repeat the request to build with those."
            )

    def _fetch(self, key: str) -> Table | None:
        found = self._shelf.find(key)
        if found.manifest is None or found.data is None:
            return None
        with durable.private_folder(self._layout) as folder:
            if not self._shelf.fetch(key, table_name(key), found.manifest.table, folder / table_name(key)):
                return None
            table = Table(found.manifest, (folder / table_name(key)).read_bytes())
            (folder / MANIFEST).write_bytes(found.data)
            durable.sync_folder(folder)
            with self._locks.copying(key):
                if super().get(key) != table:
                    durable.remove(self._layout, self._layout.calibration(key))
                    durable.move_in_first(folder, self._layout.calibration(key))
        self._on_change("calibration", key)
        return table

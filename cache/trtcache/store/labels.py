"""Callers' labels on a key. They change while its entry does not, so they lie apart from it."""

from trtcache.store import durable
from trtcache.store.damage import DamageLog
from trtcache.store.layout import Layout
from trtcache.support.checksums import ChecksummedModel, DamagedError


class LabelFile(ChecksummedModel):
    labels: dict[str, str]


class Labels:
    def __init__(self, layout: Layout, damage: DamageLog) -> None:
        self._damage = damage
        self._layout = layout

    def get(self, key: str) -> dict[str, str]:
        try:
            return LabelFile.load(self._layout.labels(key).read_bytes()).labels
        except DamagedError:
            self._damage.report(f"The file of labels of {key}", "The labels are lost; send them again.")
        except FileNotFoundError:
            pass
        return {}

    def merge(self, key: str, labels: dict[str, str]) -> dict[str, str]:
        """Call while `changing` the key."""
        old = self.get(key)
        if (merged := old | labels) != old:
            durable.write_file(self._layout, self._layout.labels(key), LabelFile(labels=merged).dump())
        return merged

    def remove(self, key: str) -> None:
        self._layout.labels(key).unlink(missing_ok=True)

"""Labels and pins. They change while an entry does not, so they are stored apart from it."""

from trtcache.store.disk.damage import DamageLog
from trtcache.store.disk.layout import Layout, keys_in
from trtcache.store.disk.memory_cache import MemoryCache
from trtcache.support import durable
from trtcache.support.checksums import ChecksummedModel, DamagedError, unreadable_as_damaged


class LabelFile(ChecksummedModel):
    labels: dict[str, str]


class LabelFiles:
    def __init__(self, layout: Layout, memory: MemoryCache, damage: DamageLog) -> None:
        self._layout = layout
        self._memory = memory
        self._damage = damage

    def get(self, key: str) -> dict[str, str]:
        try:
            return self._memory.parse(self._layout.labels(key), LabelFile.load).labels
        except DamagedError:
            self._damage.report(f"The file of labels of {key}", "The labels are lost; send them again.")
        except FileNotFoundError:
            pass
        return {}

    def get_if_readable(self, key: str) -> dict[str, str]:
        """Give no labels if the file cannot be read. Use `get` before replacing the file, so that none are lost."""
        try:
            with unreadable_as_damaged():
                return self.get(key)
        except DamagedError as damage:
            self._damage.report(f"The file of labels of {key}", f"The labels are left out, as {damage}.")
            return {}

    def write(self, key: str, labels: dict[str, str]) -> None:
        self._layout.scratch.write_file(self._layout.labels(key), LabelFile(labels=labels).dump())

    def remove(self, key: str) -> None:
        self._layout.labels(key).unlink(missing_ok=True)


class PinFiles:
    """A pin is an empty file, so there is nothing in it to damage."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout

    def has(self, key: str) -> bool:
        return self._layout.pin(key).exists()

    def all(self) -> set[str]:
        return set(keys_in(self._layout.pins))

    def add(self, key: str) -> None:
        self._layout.scratch.write_file(self._layout.pin(key), b"")

    def remove(self, key: str) -> None:
        self._layout.pin(key).unlink(missing_ok=True)
        durable.sync(self._layout.pins)

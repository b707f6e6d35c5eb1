"""Labels, pins and aliases. Each change is made in the bucket first."""

from contextlib import suppress
from datetime import UTC, datetime

from trtcache.aliases import Revision, alias_name
from trtcache.errors import InvalidOptionsError, NotFoundError
from trtcache.store.aliases import ALIAS_FILE, ALIAS_FILES, StoredAliases, StoredRevision
from trtcache.store.bucket.guards import REFERENCES
from trtcache.store.bucket.mirror import Mirror, labels_name, pin_name
from trtcache.store.bucket.remote import Remote
from trtcache.store.damage import DamageLog
from trtcache.store.entries import keeps_engine
from trtcache.store.labels import LabelFile, Labels
from trtcache.store.layout import Layout, checked_key, is_key
from trtcache.store.pins import Pins
from trtcache.support.checksums import DamagedError

_MAX_REMEMBERED = 10_000


def merge_labels(remote: Remote, key: str, labels: dict[str, str], *, overwrite: bool = True) -> dict[str, str]:
    while True:
        stored, old = remote.objects.read(labels_name(key)), {}
        with suppress(DamagedError):
            old = LabelFile.load(stored.data if stored else b"").labels
        merged = LabelFile(labels=old | labels if overwrite else labels | old)
        if remote.objects.put_if(labels_name(key), merged.dump(), stored.etag if stored else None):
            return merged.labels


class BucketLabels(Labels):
    def __init__(self, layout: Layout, damage: DamageLog, remote: Remote, mirror: Mirror) -> None:
        super().__init__(layout, damage)
        self._remote = remote
        self._mirror = mirror

    def merge(self, key: str, labels: dict[str, str]) -> dict[str, str]:
        if labels.items() <= (merged := self.get(key)).items():
            return merged
        with self._remote.announcing(key):
            merged = merge_labels(self._remote, key, labels)
        self._mirror.refresh(key, {"labels"})
        return merged


class BucketPins(Pins):
    """`has` and `all` tell what this node has heard. A removal asks the bucket."""

    def __init__(self, layout: Layout, remote: Remote, mirror: Mirror) -> None:
        super().__init__(layout)
        self._remote = remote
        self._mirror = mirror

    def in_bucket(self) -> set[str]:
        return set(filter(is_key, (it.name.removeprefix("pins/") for it in self._remote.objects.list("pins/"))))

    def add(self, key: str) -> None:
        with self._remote.announcing(checked_key(key)):
            self._remote.objects.put(pin_name(key), b"")
        self._mirror.refresh(key, {"pins"})

    def remove(self, key: str) -> None:
        with self._remote.announcing(checked_key(key)):
            self._remote.objects.delete(pin_name(key))
        self._mirror.refresh(key, {"pins"})


class BucketAliases(StoredAliases):
    """Which revision is the newest is always asked of the bucket. A revision never changes, so each is read once."""

    def __init__(self, layout: Layout, damage: DamageLog, remote: Remote) -> None:
        super().__init__(layout, damage)
        self._remote = remote
        self._objects = remote.objects
        self._known: dict[tuple[str, int], Revision] = {}

    def names(self) -> list[str]:
        return sorted(self._numbers("aliases/"))

    def revisions(self, name: str) -> list[int]:
        return sorted(self._numbers(f"{_folder(name)}/").get(name, ()), reverse=True)

    def newest(self) -> dict[str, int]:
        return {name: max(numbers) for name, numbers in self._numbers("aliases/").items()}

    def read(self, name: str, number: int) -> Revision:
        if known := self._known.get((name, number)):
            return known
        if not (revision := super().read(name, number)).damaged:
            if len(self._known) >= _MAX_REMEMBERED:
                self._known.clear()
            self._known[name, number] = revision
        return revision

    def add(self, name: str, revision: Revision) -> bool:
        with self._remote.guards.holding(REFERENCES):
            for key in revision.keys:
                if not ((manifest := self._remote.entries.find(key).manifest) and keeps_engine(manifest)):
                    raise _deleted(key)
            return self.add_unchecked(name, revision.revision, StoredRevision(name=name, **vars(revision)).dump())

    def add_unchecked(self, name: str, number: int, data: bytes) -> bool:
        if is_first := self._objects.put_if(_name(name, number, ALIAS_FILE), data, None):
            self._write_bytes(name, number, ALIAS_FILES[1], data)
        return is_first

    def _parse(self, name: str, number: int, file: str) -> StoredRevision:
        return StoredRevision.load(self._read_bytes(name, number, file) or b"")

    def _read_bytes(self, name: str, number: int, file: str) -> bytes | None:
        return self._objects.get(_name(name, number, file))

    def _write_bytes(self, name: str, number: int, file: str, data: bytes) -> None:
        self._objects.put(_name(name, number, file), data)

    def _written_at(self, name: str, number: int) -> datetime:
        times = [it.modified for it in self._objects.list(f"{_folder(name)}/{number}/")]
        return datetime.fromtimestamp(max(times, default=self._objects.now()), UTC)

    def _numbers(self, prefix: str) -> dict[str, set[int]]:
        numbers: dict[str, set[int]] = {}
        for it in self._objects.list(prefix):
            match it.name.split("/"):
                case [_, folder, number, file] if file in ALIAS_FILES and number.isascii() and number.isdigit():
                    with suppress(InvalidOptionsError):
                        numbers.setdefault(alias_name(folder.replace("@", ":")), set()).add(int(number))
        return numbers


def _folder(name: str) -> str:
    return f"aliases/{alias_name(name).replace(':', '@')}"


def _name(name: str, number: int, file: str) -> str:
    return f"{_folder(name)}/{number}/{file}"


def _deleted(key: str) -> NotFoundError:
    return NotFoundError(f"The engine {key} has just been removed on another node. POST /engines builds it.")

"""Labels, pins and aliases. Each change is made in the bucket first."""

from contextlib import suppress

from trtcache.aliases import Revision, alias_name
from trtcache.errors import InvalidOptionsError, NotFoundError
from trtcache.store.aliases import ALIAS_FILE, StoredAliases, StoredRevision
from trtcache.store.bucket.guards import REFERENCES
from trtcache.store.bucket.mirror import Mirror, labels_name, pin_name
from trtcache.store.bucket.remote import Remote
from trtcache.store.entries import keeps_engine
from trtcache.store.labels import LabelFile, Labels
from trtcache.store.layout import Layout, checked_key, is_key
from trtcache.store.manifest import DamagedError
from trtcache.store.pins import Pins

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
    def __init__(self, layout: Layout, remote: Remote, mirror: Mirror) -> None:
        super().__init__(layout)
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
        with self._remote.guards.holding(REFERENCES), self._remote.announcing(checked_key(key)):
            if not (self._layout.job(key).exists() or self._remote.entries.find(key).manifest):
                raise _deleted(key)
            self._remote.objects.put(pin_name(key), b"")
        self._mirror.refresh(key, {"pins"})

    def remove(self, key: str) -> None:
        with self._remote.announcing(checked_key(key)):
            self._remote.objects.delete(pin_name(key))
        self._mirror.refresh(key, {"pins"})


class BucketAliases(StoredAliases):
    """Which revision is the newest is always asked of the bucket. A revision never changes, so each is read once."""

    def __init__(self, layout: Layout, remote: Remote) -> None:
        super().__init__(layout)
        self._remote = remote
        self._objects = remote.objects
        self._known: dict[tuple[str, int], Revision] = {}

    def names(self) -> list[str]:
        return sorted(self._numbers("aliases/"))

    def revisions(self, name: str) -> list[int]:
        return sorted(self._numbers(f"{_folder(name)}/").get(name, ()), reverse=True)

    def read(self, name: str, number: int) -> Revision | None:
        if known := self._known.get((name, number)):
            return known
        try:
            stored = StoredRevision.load(self._objects.get(_name(name, number)) or b"")
        except DamagedError:
            return None
        if (stored.name, stored.revision) != (name, number):
            return None
        if len(self._known) >= _MAX_REMEMBERED:
            self._known.clear()
        return self._known.setdefault((name, number), stored)

    def add(self, name: str, revision: Revision) -> bool:
        with self._remote.guards.holding(REFERENCES):
            for key in revision.keys:
                if not ((manifest := self._remote.entries.find(key).manifest) and keeps_engine(manifest)):
                    raise _deleted(key)
            return self.add_unchecked(name, revision)

    def add_unchecked(self, name: str, revision: Revision) -> bool:
        stored = StoredRevision.model_validate(vars(revision) | {"name": name})
        return self._objects.put_if(_name(name, revision.revision), stored.dump(), None)

    def by_key(self) -> dict[str, list[str]]:
        names: dict[str, list[str]] = {}
        for name, numbers in sorted(self._numbers("aliases/").items()):
            for key in revision.keys if (revision := self.read(name, max(numbers))) else ():
                names.setdefault(key, []).append(name)
        return names

    def _numbers(self, prefix: str) -> dict[str, list[int]]:
        numbers: dict[str, list[int]] = {}
        for it in self._objects.list(prefix):
            match it.name.split("/"):
                case [_, folder, number, file] if file == ALIAS_FILE and number.isascii() and number.isdigit():
                    with suppress(InvalidOptionsError):
                        numbers.setdefault(alias_name(folder.replace("@", ":")), []).append(int(number))
        return numbers


def _folder(name: str) -> str:
    return f"aliases/{alias_name(name).replace(':', '@')}"


def _name(name: str, number: int) -> str:
    return f"{_folder(name)}/{number}/{ALIAS_FILE}"


def _deleted(key: str) -> NotFoundError:
    return NotFoundError(f"The engine {key} has just been removed on another node. POST /engines builds it.")

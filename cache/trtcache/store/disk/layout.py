"""Where everything lies in a cache directory."""

import os
import re
from contextlib import suppress
from pathlib import Path

from trtcache.errors import UnavailableError
from trtcache.store.disk.scratch import Scratch
from trtcache.store.kinds import KINDS, Kind
from trtcache.store.names import blob_key, checked_key, is_key

FORMAT = 1
_FOLDERS = (*KINDS, "jobs", "labels", "pins", "tmp", "locks")
_TAG = "Signature: 8a477f597d28d172789f06886806bc55\n# A trtcache directory. Backup tools may skip it.\n"


def shard_of(kind: Kind, key: str) -> str:
    """The path of the folder that holds an item, relative to the root."""
    return f"{kind}/{key[:2]}" if KINDS[kind].is_sharded else kind


def keys_in(folder: Path) -> list[str]:
    try:
        return [name for name in os.listdir(folder) if is_key(name)]  # noqa: PTH208  (Making a Path is slow.)
    except (FileNotFoundError, NotADirectoryError):
        return []


class Layout:
    def __init__(self, cache_dir: Path) -> None:
        self.cache_dir = cache_dir.absolute()
        self.root = self.cache_dir / f"v{FORMAT}"
        self.binding = self.root / "bucket.json"  # It exists only if the directory holds copies from a bucket.
        self.aliases = self.root / "aliases"
        self.jobs = self.root / "jobs"
        self.locks = self.root / "locks"
        self.pins = self.root / "pins"
        self.scratch = Scratch(self.root / "tmp")

    def create(self) -> None:
        """Create the directory if it is missing, and check that it can be written."""
        self._refuse_newer_format()
        probe = self.scratch.new_path()
        try:
            for folder in _FOLDERS:
                (self.root / folder).mkdir(parents=True, exist_ok=True)
            probe.touch()  # It is empty, so that the service starts and `prune` runs on a full disk.
        except OSError as error:
            raise UnavailableError(
                f"The cache directory {self.cache_dir} cannot be written: {error.strerror}. Fix that, or choose "
                "another with --cache-dir or TRTCACHE_CACHE_DIR."
            ) from error
        with suppress(OSError):
            if not (tag := self.cache_dir / "CACHEDIR.TAG").exists():
                probe.write_text(_TAG)
                probe.replace(tag)
        probe.unlink(missing_ok=True)

    def item(self, kind: Kind, key: str) -> Path:
        return self.root.joinpath(shard_of(kind, checked_key(key)), key)

    def entry(self, key: str) -> Path:
        return self.item("engines", key)

    def blob(self, digest: str) -> Path:
        return self.item("blobs", blob_key(digest))

    def labels(self, key: str) -> Path:
        return self.root.joinpath("labels", checked_key(key)[:2], f"{key}.json")

    def job(self, key: str) -> Path:
        return self.jobs / checked_key(key)

    def pin(self, key: str) -> Path:
        return self.pins / checked_key(key)

    def keys(self, kind: Kind) -> list[str]:
        folder = self.root / kind
        shards = sorted(folder.iterdir()) if KINDS[kind].is_sharded else [folder]
        return [key for shard in shards for key in sorted(keys_in(shard))]

    def labelled_keys(self) -> list[str]:
        return sorted(path.stem for path in self.root.glob("labels/*/*.json") if is_key(path.stem))

    def _refuse_newer_format(self) -> None:
        found = (re.fullmatch(r"v([0-9]+)", path.name) for path in self.cache_dir.glob("v[0-9]*/"))
        if (newest := max((int(match[1]) for match in found if match), default=0)) > FORMAT:
            raise UnavailableError(
                f"The cache directory {self.cache_dir} has format v{newest}, and this trtcache reads v{FORMAT}. "
                "Upgrade trtcache, or choose another directory with --cache-dir. Nothing in it was changed."
            )

"""Where everything lies in a cache directory."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Literal, get_args

from trtcache.errors import NotFoundError, UnavailableError
from trtcache.store.scratch import Scratch

MANIFEST = "manifest.json"
MANIFEST_BACKUP = "manifest.json.bak"
BUILD_LOG = "build.log"

# The folders whose items count towards the size of the cache. Each item is a file or a folder, named by a key.
Kind = Literal["engines", "calibration", "statistics", "models", "blobs", "damaged"]
KINDS: tuple[Kind, ...] = get_args(Kind)
OnChange = Callable[[Kind, str], None]

FORMAT = 1
_FOLDERS = (*KINDS, "jobs", "labels", "pins", "tmp", "locks")
_TAG = "Signature: 8a477f597d28d172789f06886806bc55\n# A trtcache directory. Backup tools may skip it.\n"
_HEX_KEY = re.compile(r"[0-9a-f]{64}")


def engine_name(key: str) -> str:
    return f"trt_serialized_{key}.engine"


def info_name(key: str) -> str:
    return f"engine_info_{key}.json"


def table_name(key: str) -> str:
    return f"trt_calib_{key}.cache"


def part_name(index: int, role: str) -> str:
    return f"part-{index}.{role}"


def is_key(text: object) -> bool:
    return isinstance(text, str) and _HEX_KEY.fullmatch(text) is not None


def keys_in(folder: Path) -> list[str]:
    try:
        return [name for name in os.listdir(folder) if is_key(name)]  # noqa: PTH208  (a Path for each is slow)
    except (FileNotFoundError, NotADirectoryError):
        return []


class Layout:
    def __init__(self, cache_dir: Path) -> None:
        self.cache_dir = cache_dir.absolute()
        self.root = self.cache_dir / f"v{FORMAT}"
        self.binding = self.root / "bucket.json"  # there only if the directory is the tier of a bucket
        self.blobs = self.root / "blobs"
        self.engines = self.root / "engines"
        self.jobs = self.root / "jobs"
        self.locks = self.root / "locks"
        self.pins = self.root / "pins"
        self.scratch = Scratch(self.root / "tmp")

    def create(self) -> None:
        """Make the directory if need be, and prove that it can be written."""
        self._refuse_newer_format()
        probe = self.temporary()
        try:
            for folder in _FOLDERS:
                (self.root / folder).mkdir(parents=True, exist_ok=True)
            probe.touch()  # empty, so that a full disk still lets the service start and `prune` run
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

    def temporary(self) -> Path:
        """An unused name on the cache's own filesystem, so that a rename can publish it."""
        return self.scratch.new_path()

    def item(self, kind: Kind, key: str) -> Path:
        return self._sharded(kind, key)

    def entry(self, key: str) -> Path:
        return self._sharded("engines", key)

    def calibration(self, key: str) -> Path:
        return self._sharded("calibration", key)

    def statistics(self, key: str) -> Path:
        return self._sharded("statistics", key)

    def blob(self, digest: str) -> Path:
        return self._sharded("blobs", digest.removeprefix("sha256:"))

    def labels(self, key: str) -> Path:
        return self._sharded("labels", key).with_suffix(".json")

    def job(self, key: str) -> Path:
        return self.jobs / checked_key(key)

    def pin(self, key: str) -> Path:
        return self.pins / checked_key(key)

    def keys(self, kind: Kind) -> list[str]:
        return [key for shard in sorted((self.root / kind).iterdir()) for key in sorted(keys_in(shard))]

    def _sharded(self, folder: str, key: str) -> Path:
        return self.root.joinpath(folder, checked_key(key)[:2], key)

    def _refuse_newer_format(self) -> None:
        found = (re.fullmatch(r"v([0-9]+)", path.name) for path in self.cache_dir.glob("v[0-9]*/"))
        if (newest := max((int(match[1]) for match in found if match), default=0)) > FORMAT:
            raise UnavailableError(
                f"The cache directory {self.cache_dir} has format v{newest}, and this trtcache reads v{FORMAT}. "
                "Upgrade trtcache, or choose another directory with --cache-dir. Nothing in it was changed."
            )


def checked_key(key: str) -> str:
    """Callers' text becomes a path only through here."""
    if not is_key(key):
        raise NotFoundError(f"{key!r:.100} is not a key. A key is 64 hex digits, as POST /engines returns it.")
    return key

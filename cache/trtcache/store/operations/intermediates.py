"""What builds store besides engines: calibration tables, saved models, statistics, timing caches and summaries."""

import hashlib
import logging
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from trtcache.graph.summary import SCHEME, ModelSummary, Selection
from trtcache.keys.specs import CalibrationSpec
from trtcache.request import BuildRequest
from trtcache.store.directory import Directory
from trtcache.store.disk.items import with_checksum, without_checksum
from trtcache.store.kinds import KINDS, Kind
from trtcache.store.manifests import ModelManifest, Table, TableManifest
from trtcache.store.names import table_name
from trtcache.store.outage import BucketDownError
from trtcache.support import durable
from trtcache.support.checksums import ChecksummedModel, DamagedError, FileDigest, canonical_json

if TYPE_CHECKING:  # Importing the tier loads boto3, which is optional.
    from trtcache.store.bucket.tier import BucketTier

# Raise this when a summary gains a member, or when a check is added that a valid model can fail. Each hit by digest
# then needs its model again, which may have been evicted. A worker runs every check, whatever is stored here.
_SUMMARY_VERSION = 2
_SUMMARY_VERSION_WITH_TABLE = 3  # A supplied calibration table has checks of its own.
_log = logging.getLogger(__name__)


class Tables:
    """Calibration tables, each under a key of its own."""

    def __init__(self, directory: Directory, tier: "BucketTier | None") -> None:
        self._directory = directory
        self._tier = tier

    def get(self, key: str) -> Table | None:
        table = self._directory.table(key)
        return self._tier.items.fetch_table(key) if table is None and self._tier else table

    def get_or_make(self, spec: CalibrationSpec, make: Callable[[], tuple[bytes, int | None]]) -> tuple[Table, bool]:
        """Return the table and whether it existed. `make` gives its text and the number of samples that it saw."""
        # Builds that differ only in method, profiles or target wait here for one run of the model.
        with self._directory.locks.calibrating(spec.statistics.key if spec.statistics else spec.key):
            if table := self.get(spec.key):
                return table, True
            return self.publish(spec, *make()), False

    def publish(self, spec: CalibrationSpec, text: bytes, samples: int | None) -> Table:
        """Store a table, and return the table that its key now has. The first intact one wins."""
        manifest = TableManifest(
            key=spec.key,
            key_parts=spec.key_parts,
            table=FileDigest.of_bytes(text),
            method=spec.method,
            samples=samples,
            created_at=datetime.now(UTC),
        )
        directory, table = self._directory, Table(manifest, text)
        with directory.layout.scratch.folder() as folder:
            (folder / table_name(spec.key)).write_bytes(text)
            directory.tables.finish(folder, manifest)
            with directory.locks.changing(spec.key):
                while not durable.move_in_first(folder, directory.tables.path(spec.key)):
                    if first := directory.table(spec.key):
                        table = first
                        break
                    directory.layout.scratch.remove(directory.tables.path(spec.key))
        directory.inventory.refresh("calibration", spec.key)
        return (self._tier and self._tier.items.agree_on_table(spec.key)) or table


class SavedModels:
    """The ONNX that TensorRT was given. It is stored before the build, so that it is there after a failed one."""

    def __init__(self, directory: Directory, tier: "BucketTier | None") -> None:
        self._directory = directory
        self._folders = directory.folders["models"]
        self._tier = tier

    def files(self, key: str) -> dict[str, FileDigest]:
        """The digests of a key's saved files, by name. The files are not verified."""
        return self._folders.files(key)

    def open(self, key: str, name: str, digest: FileDigest) -> BinaryIO | None:
        if self._tier:
            return self._tier.mirror.open("models", key, name, digest)
        with suppress(FileNotFoundError, DamagedError):
            return self._folders.open(self._folders.path(key) / name, digest)
        return None

    def publish(self, key: str, write: Callable[[Path], list[Path]]) -> None:
        """Store the files that `write` puts into the folder that it is given."""
        scratch = self._directory.layout.scratch
        with scratch.folder() as folder:
            files = {path.name: FileDigest.of_file(path) for path in write(folder)}
            self._folders.finish(folder, ModelManifest(key=key, files=files))
            scratch.remove(self._folders.path(key))
            durable.move_in_first(folder, self._folders.path(key))
        self._directory.inventory.refresh("models", key)


class SmallFiles:
    """The items of a kind that is one file with a checksum at its start. Losing one costs only time."""

    def __init__(self, kind: Kind, directory: Directory, tier: "BucketTier | None") -> None:
        self._kind = kind
        self._directory = directory
        self._tier = tier if KINDS[kind].is_shared else None

    def get(self, key: str) -> bytes | None:
        data = self._checked(key, durable.read_if_present(self._directory.layout.item(self._kind, key)))
        if data is None and self._tier:
            return self._checked(key, self._tier.items.fetch_file(self._kind, key))
        return data

    def put(self, key: str, data: bytes) -> None:
        self._directory.write_item(self._kind, key, with_checksum(self._kind, data))
        if self._tier:
            self._tier.items.share(self._kind, key)

    def update(self, key: str, merge: Callable[[bytes], bytes]) -> None:
        """Replace an item with what `merge` makes of its present bytes, which are empty if there is none."""
        with self._directory.locks.merging(key):
            self.put(key, merge(self.get(key) or b""))

    def _checked(self, key: str, stored: bytes | None) -> bytes | None:
        if stored is not None and (stored := without_checksum(self._kind, stored)) is None:
            _log.warning("The file %s/%s is damaged, and will be replaced.", self._kind, key)
        return stored


class _StoredSummary(ChecksummedModel):
    identity: str
    summary: ModelSummary
    selection: Selection


class Summaries:
    """What reading each uploaded model has found, so that a hit never opens the model.

    A hit that brings its model must be served while the bucket is down, so these methods then do without the bucket.
    """

    def __init__(self, directory: Directory, tier: "BucketTier | None") -> None:
        self._directory = directory
        self._index = directory.index
        self._tier = tier
        self._putting = threading.Lock()

    def get(self, request: BuildRequest) -> tuple[ModelSummary, Selection] | None:
        identity = summary_identity(request)
        if (found := self._load(identity)) is None and self._tier:
            with suppress(BucketDownError):
                if stored := self._tier.objects.get(f"summaries/{identity[:2]}/{identity}"):
                    self._index.put_summary(identity, stored)
                    self._tier.bucket.uses.note("summaries", identity)
                    return self._load(identity)
        return found

    def put(self, request: BuildRequest, summary: ModelSummary, selection: Selection) -> None:
        identity = summary_identity(request)
        stored = _StoredSummary(identity=identity, summary=summary, selection=selection).dump()
        with self._putting:  # Many writes to one object at once would queue up in the bucket until they time out.
            if self._load(identity) == (summary, selection):
                return
            self._index.put_summary(identity, stored)
        if self._tier:
            with suppress(BucketDownError):
                self._tier.objects.put(f"summaries/{identity[:2]}/{identity}", stored)

    def forget(self, request: BuildRequest) -> None:
        self._index.put_summary(identity := summary_identity(request), b"")
        if self._tier:
            with suppress(BucketDownError):
                self._tier.objects.delete(f"summaries/{identity[:2]}/{identity}")

    def one_reader(self, request: BuildRequest) -> AbstractContextManager[None]:
        """Within the block, no other thread or process reads this request's model."""
        return self._directory.locks.reading(summary_identity(request))

    def _load(self, identity: str) -> tuple[ModelSummary, Selection] | None:
        try:
            stored = _StoredSummary.load(self._index.summary(identity) or b"")
        except DamagedError:
            return None
        return (stored.summary, stored.selection) if stored.identity == identity else None


def summary_identity(request: BuildRequest) -> str:
    """A digest of all that a summary depends on. Two fine-tunes can share an .onnx file, so their weights count too."""
    version = _SUMMARY_VERSION_WITH_TABLE if request.selectors()[0] else _SUMMARY_VERSION
    parts = [SCHEME, version, [request.model, request.external_data], request.selectors(), request.options.partition]
    return hashlib.sha256(canonical_json(parts)).hexdigest()

"""Finding, opening and listing entries, and completing one with what a later request asks for."""

import shutil
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from trtcache.errors import CacheFullError
from trtcache.options import Options
from trtcache.precisions import in_table_order
from trtcache.store.directory import Directory
from trtcache.store.disk.number_types import read_number_types
from trtcache.store.index.listing import CURRENT, PRECISION_CHECKED, Filter, Position, Query, part_tag
from trtcache.store.kinds import KINDS
from trtcache.store.manifests import EngineManifest
from trtcache.store.names import BUILD_LOG, MANIFEST, engine_name, info_in_log, info_name, table_name
from trtcache.support import durable
from trtcache.support.checksums import DamagedError, FileDigest

if TYPE_CHECKING:  # Importing the tier loads boto3, which is optional.
    from trtcache.store.bucket.tier import BucketTier

_MAX_MODELS = 100


class Entries:
    def __init__(self, directory: Directory, tier: "BucketTier | None") -> None:
        self._directory = directory
        self._layout = directory.layout
        self._folders = directory.entries
        self._tier = tier

    def manifest(self, key: str) -> EngineManifest | None:
        """An entry's manifest. Its files are not verified."""
        return self._tier.manifest(key) if self._tier else self._folders.manifest(key)

    def get(self, key: str) -> EngineManifest | None:
        """An entry whose engine is intact. An entry with a damaged engine is set aside, and None is returned."""
        if self._tier:  # Each file from a bucket is verified when it is opened.
            return self._tier.manifest(key)
        if (manifest := self._folders.manifest(key)) and self._folders.essential_fault(manifest) is None:
            return manifest
        if not self._layout.entry(key).exists():
            return None
        with self._directory.locks.changing(key):  # The entry may have been in the middle of a change.
            if fault := self._folders.fault(key):
                self._directory.set_aside(key, fault)
                return None
            manifest = self._folders.manifest(key)
        # Without working locks, another entry may have been published since the check.
        return manifest if manifest and self._folders.essential_fault(manifest) is None else None

    def labels(self, key: str) -> dict[str, str]:
        return self._directory.labels.get_if_readable(key)

    def was_set_aside(self, key: str) -> bool:
        return self._layout.item("damaged", key).exists()

    def refresh(self, key: str) -> None:
        """Learn now what other nodes of the bucket have done to a key's entry, labels, pin and saved model."""
        if self._tier:
            self._tier.mirror.refresh(key)

    def refresh_if_copied(self, key: str) -> None:
        """Check that what this node has copied for a key is still in the bucket."""
        if any(rules.is_mirrored and self._layout.item(kind, key).exists() for kind, rules in KINDS.items()):
            self.refresh(key)

    def open(self, manifest: EngineManifest, name: str) -> BinaryIO | None:
        """Open one of an entry's files after verifying it. Returns None if it is damaged or gone."""
        if self._tier:
            return self._tier.mirror.open("engines", manifest.key, name, manifest.files[name])
        return self._open_verified(self._layout.entry(manifest.key) / name, manifest.files[name])

    def is_spooled(self, key: str, sha256: str) -> bool:
        return self._spooled(key, sha256) is not None

    def open_spooled(self, key: str, sha256: str) -> BinaryIO | None:
        with suppress(FileNotFoundError):
            if path := self._spooled(key, sha256):
                return self._open_verified(path, FileDigest(size=path.stat().st_size, sha256=sha256))
        return None

    def folder(self, key: str) -> Path:
        """The folder of an entry, after fetching any of its files that only the bucket has."""
        folder = self._layout.entry(key)
        if self._tier and (manifest := self._tier.manifest(key)):
            for name, digest in manifest.files.items():
                if file := self.open(manifest, name):
                    file.close()
                    if not (folder / name).exists():
                        raise CacheFullError(
                            f"There is no room for {name} of {digest.size:,} bytes. Raise --max-size or "
                            "TRTCACHE_MAX_SIZE."
                        )
        return folder

    def signed_url(self, key: str, name: str, digest: FileDigest) -> str | None:
        """A short-lived URL at which the bucket serves one of an entry's files."""
        return self._tier.signed_url(key, name, digest) if self._tier else None

    def number_types(self, manifest: EngineManifest) -> tuple[str, ...]:
        """The number types in an entry's engine that not every GPU has."""
        if (types := self._directory.known_types(manifest)) is None:
            types = read_number_types(manifest, partial(self._open_under_lock, manifest))
            if parts := [*filter(None, map(self.manifest, manifest.part_keys))]:
                types = in_table_order(name for part in parts for name in self.number_types(part))
            self._directory.older_types[manifest.key, manifest.created_at] = types
        return types

    def prepare_listing(self, wanted: Filter) -> None:
        """Bring the index up to date with the bucket, and give older entries the tags that the filter needs."""
        if self._tier:
            self._tier.sync.catch_up()
        index = self._directory.index
        for key in index.keys_without(PRECISION_CHECKED) if wanted.precision or wanted.target else ():
            if manifest := self.manifest(key):
                self.number_types(manifest)
                self._directory.inventory.refresh("engines", key)
        for key in index.keys_without(CURRENT) if wanted != Filter() else ():
            self._directory.inventory.refresh("engines", key)

    def page(self, query: Query, before: Position | None, limit: int) -> list[Position]:
        """The entries that match the query, newest first. Some may have gone since."""
        return self._directory.index.page(query, before, limit)

    def count(self, query: Query) -> int:
        return self._directory.index.matches(query)

    def models_with_part(self, key: str) -> list[EngineManifest]:
        """The partitioned models that have this engine as a part, newest first, as far as this node knows them."""
        found = (self._folders.manifest(model) for _, model in self.page(Query({part_tag(key)}), None, _MAX_MODELS))
        return [model for model in found if model]

    def manifest_path(self, key: str) -> Path:
        return self._layout.entry(key) / MANIFEST

    def lacks_model(self, manifest: EngineManifest, options: Options) -> bool:
        """Whether a request asks for a saved model that the entry does not have. Only a worker can make one."""
        if not options.debug.save_model or manifest.parts:
            return False
        models = self._directory.folders["models"]
        # A damaged copy from a bucket is fetched again when it is opened.
        return not models.files(manifest.key) or (self._tier is None and models.fault(manifest.key) is not None)

    def is_complete_for(self, manifest: EngineManifest, options: Options) -> bool:
        """Whether `reuse` would change nothing, so that a hit can skip it and its lock."""
        if not manifest.keeps_engine or manifest.lacks_info(options) or self._layout.job(manifest.key).exists():
            return False
        return options.labels.items() <= self.labels(manifest.key).items()

    def reuse(self, key: str, options: Options) -> EngineManifest | None:
        """Give the key's entry the files and labels that a request asks for, and end the key's job.

        Returns None if there is no entry, or if it lacks something that only a worker can make.
        """
        with self._directory.locks.changing(key):
            manifest = self.get(key)
            if manifest and not manifest.keeps_engine:
                manifest = self._keep_spooled_engine(manifest) if options.use_static_engine else None
            if manifest and self.lacks_model(manifest, options):
                return None
            if manifest and manifest.lacks_info(options):
                manifest = self._add_info(manifest)
            if manifest:
                durable.sync(self._layout.entry(key).parent)  # The publisher may have been killed before its sync.
                self.close_job(manifest, options.labels)
            return manifest

    def close_job(self, manifest: EngineManifest, labels: dict[str, str]) -> None:
        """Store the labels of a key's job, list the entry in the index, and remove the job."""
        key, jobs = manifest.key, self._directory.jobs
        with self._directory.locks.changing(key):
            job = jobs.get(key)
            self.merge_labels(key, (job.request.options.labels if job else {}) | labels)
            self._directory.inventory.refresh("engines", key)
            # The job goes last, so that after a crash it runs again and finishes these steps. It also stays if a
            # request for a saved model has joined it too late.
            if not (job and job.is_active and self.lacks_model(manifest, job.request.options)):
                jobs.remove(key)

    def merge_labels(self, key: str, labels: dict[str, str]) -> None:
        with self._directory.locks.changing(key):
            if not labels or labels.items() <= (old := self._directory.labels.get(key)).items():
                return
            if self._tier:
                self._tier.merge_labels(key, labels)
            else:
                self._directory.labels.write(key, old | labels)

    def drop_damaged_files(self, key: str) -> EngineManifest | None:
        """Take a damaged log or info file out of an entry. The info is written again if the log has it."""
        with self._directory.locks.changing(key):
            manifest = self.manifest(key)
            for name in self._directory.log_and_info_faults(manifest) if manifest else ():
                manifest = manifest and self._directory.drop_file(manifest, name)
            if manifest and info_name(key) in manifest.lost_files:
                manifest = self._add_info(manifest)
            self._directory.inventory.refresh("engines", key)
        return manifest

    def has_all_for_record(self, manifest: EngineManifest) -> bool:
        """Whether this node has an entry's table and number types.

        Without them, a record made in an outage is partial.
        """
        has_table = manifest.calibration is None or self._directory.tables.path(manifest.calibration.key).exists()
        return has_table and self._directory.known_types(manifest) is not None

    def dependency_paths(self, manifest: EngineManifest, more: Iterable[str] = ()) -> list[Path]:
        """The files that an entry's record is computed from, including those whose absence matters."""
        layout, key = self._layout, manifest.key
        # A tier does not verify files for a record, and fetches or evicts them without the record changing.
        names = [] if self._tier else filter(manifest.is_essential, manifest.files)
        paths = [layout.entry(key) / name for name in (MANIFEST, *names, *more)]
        paths += [layout.job(key), layout.labels(key), layout.pin(key), layout.item("models", key) / MANIFEST]
        if not self._tier:
            paths += [layout.item("models", key) / name for name in self._directory.folders["models"].files(key)]
        if table := manifest.calibration:
            paths += [layout.item("calibration", table.key) / name for name in (MANIFEST, table_name(table.key))]
        return paths

    def _spooled(self, key: str, sha256: str) -> Path | None:
        path = self._directory.spool.find(key, sha256)
        return self._tier.items.fetch_spooled(key, sha256) if path is None and self._tier else path

    def _open_verified(self, path: Path, digest: FileDigest) -> BinaryIO | None:
        try:
            return self._folders.open(path, digest)
        except (FileNotFoundError, DamagedError):
            return None

    def _open_under_lock(self, manifest: EngineManifest, name: str) -> BinaryIO | None:
        if self._tier:
            return self._tier.mirror.open_without_keeping("engines", manifest.key, name, manifest.files[name])
        return self.open(manifest, name)

    def _add_info(self, manifest: EngineManifest) -> EngineManifest | None:
        """Write the info file from the log, if the log has the info."""
        if BUILD_LOG not in manifest.files:
            return manifest
        if (log := self._open_under_lock(manifest, BUILD_LOG)) is None:
            # In a bucket, the failed fetch has already dropped the log.
            return self.manifest(manifest.key) if self._tier else self._directory.drop_file(manifest, BUILD_LOG)
        with log:
            if (info := info_in_log(log.read())) is None:
                return manifest
        name = info_name(manifest.key)
        self._layout.scratch.write_file(self._layout.entry(manifest.key) / name, info)
        return self._list_file(manifest, name, FileDigest.of_bytes(info))

    def _keep_spooled_engine(self, manifest: EngineManifest) -> EngineManifest | None:
        """Copy an engine that was not to be kept from the spool into its entry, if the spool still has it."""
        key = manifest.key
        if manifest.engine is None or (spooled := self.open_spooled(key, manifest.engine.sha256)) is None:
            return None
        with spooled, self._layout.scratch.folder() as folder:
            with (copy := folder / engine_name(key)).open("wb") as file:
                shutil.copyfileobj(spooled, file, 1 << 20)
            durable.sync(copy)
            durable.move_in(copy, self._layout.entry(key) / copy.name)
        return self._list_file(manifest, copy.name, manifest.engine)

    def _list_file(self, manifest: EngineManifest, name: str, digest: FileDigest) -> EngineManifest | None:
        """Add a file to the manifest. The file is written first, because an unlisted file does no harm."""
        if self._tier:
            return self._tier.add_file(manifest, name, digest)
        self._folders.rewrite_manifest(manifest := manifest.with_file(name, digest))
        return manifest

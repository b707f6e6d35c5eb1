"""The steps of a job that change the store: starting it, publishing its result, and recording its failure."""

import json
import logging
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

from trtcache.keys.specs import BuildSpec
from trtcache.precisions import in_table_order
from trtcache.record import BuiltBy, Failure
from trtcache.store.directory import Directory
from trtcache.store.disk.scratch import size_of
from trtcache.store.job import AlreadyStored, EngineResult, Job, PartitionResult, Result
from trtcache.store.manifests import EngineManifest, StoredSource
from trtcache.store.names import BUILD_LOG, INFO_MARK, engine_name, info_name
from trtcache.store.operations.entries import Entries
from trtcache.store.operations.intermediates import SmallFiles
from trtcache.store.operations.jobs import Jobs
from trtcache.store.operations.uploads import Uploads
from trtcache.store.outage import BucketDownError
from trtcache.store.upkeep.space import Space
from trtcache.support import durable
from trtcache.support.checksums import FileDigest
from trtcache.support.version import own_version

if TYPE_CHECKING:  # Importing the tier loads boto3, which is optional.
    from trtcache.store.bucket.tier import BucketTier

# After these failures the same files would fail again, so the uploads are not kept.
_BAD_INPUT = ("invalid_model", "invalid_options", "invalid_calibration", "profile_required", "unsupported_operator")
_EXPLAINED_BY_LOG = ("build_failed", "builder_crashed", "build_timeout", "out_of_memory")
_LOG_TAIL_BYTES = 4000
_log = logging.getLogger(__name__)


class Publisher:
    def __init__(
        self,
        directory: Directory,
        space: Space,
        tier: "BucketTier | None",
        entries: Entries,
        jobs: Jobs,
        uploads: Uploads,
    ) -> None:
        self._directory = directory
        self._locks = directory.locks
        self._space = space
        self._tier = tier
        self._entries = entries
        self._jobs = jobs
        self._uploads = uploads
        # This gives the attestation of an entry that has just been built. The service replaces it if it has a key.
        self.attest: Callable[[EngineManifest], str | None] = lambda _: None

    def start(self, job: Job) -> bool:
        """Mark a job as building. Returns False if it was cancelled, or if its entry exists by now."""
        with self._locks.changing(job.key):
            if not (current := self._jobs.current(job)) or self._entries.reuse(job.key, current.request.options):
                return False
            self._directory.jobs.update(current, status="building")
            return True

    def fetch_inputs(self, job: Job) -> None:
        """Fetch all that a job's worker needs or could reuse, because a worker cannot reach the bucket."""
        if self._tier is None:
            return
        self._uploads.verify(job.digests())
        for digest in job.digests():
            self._uploads.touch(digest)
        for kind, key in job.needs():
            if kind == "calibration":
                self._tier.items.agree_on_table(key)
            elif kind == "statistics":
                SmallFiles(kind, self._directory, self._tier).get(key)
        if job.request.options.debug.save_model:  # The worker then skips building an engine that exists.
            self._entries.folder(job.key)

    def share_results(self, job: Job) -> None:
        """Send the bucket what a job's worker has stored so far: its table, statistics, analysis or saved model."""
        if self._tier:
            self._tier.share_results(job)

    def finish(self, job: Job, result: Result, folder: Path) -> None:
        """End a job with its worker's result and folder. Nothing is published if the job was cancelled."""
        if (current := self._jobs.current(job)) is None:
            return
        if isinstance(result, Failure):
            self._record_failure(job, result)
        elif isinstance(result, AlreadyStored):
            with self._locks.changing(job.key):
                if (latest := self._jobs.current(job)) and job.kind == "engine":
                    self._entries.reuse(job.key, latest.request.options)
                elif latest:
                    self._directory.jobs.remove(job.key)
        else:
            size = self._upload_before_locking(current, result, folder)
            with self._space.room_for(size, "an engine", finishing=job.key), self._locks.changing(job.key):
                if latest := self._jobs.current(job):
                    self._publish(latest, result, folder)
                    self._directory.usage.count("build_seconds", result.seconds)
                    _log.info("Built %s in %.1f s", job.key, result.seconds)

    def fail(self, job: Job, failure: Failure) -> None:
        """End a job that could not be run or published."""
        try:
            with self._locks.changing(job.key):
                entry, current = self._entries.get(job.key), self._jobs.current(job)
                if current and entry and entry.keeps_engine:  # The error came after the entry was renamed into place.
                    with suppress(OSError, BucketDownError):
                        self._entries.reuse(job.key, current.request.options)
            self._record_failure(job, failure)
        except (OSError, BucketDownError):
            self._jobs.remember_failure(job, failure)

    def _upload_before_locking(self, job: Job, result: EngineResult | PartitionResult, folder: Path) -> int:
        """Upload the large files before any lock is taken. Returns the room that the entry will need."""
        size = size_of(folder) + size_of(self._directory.layout.job(job.key))
        if isinstance(result, PartitionResult):
            files = result.files
        else:
            files = {engine_name(job.key): result.engine} if job.request.options.use_static_engine else {}
            size += len(str(result.info)) - (0 if files else result.engine.size)
        if self._tier:
            self._tier.bucket.entries.send(job.key, folder, files)
        return size

    def _publish(self, job: Job, result: EngineResult | PartitionResult, folder: Path) -> None:
        key, options = job.key, job.request.options
        if (first := self._entries.get(key)) and first.keeps_engine:  # This happens only without working locks.
            self._entries.reuse(key, options)
            return
        shutil.copyfile(self._jobs.log_path(key), folder / BUILD_LOG)
        members: dict[str, object] = {"engine": None, "calibration": None, "accuracy": None}
        spec = job.spec
        if isinstance(result, PartitionResult):
            files, members["parts"], members["outputs"] = result.files, result.parts, list(result.outputs)
            spec = self._with_types_of_parts(spec, result)
        else:
            # If an earlier build of the key left an info file, the new entry has one too.
            wants_info = options.inspector_serialize or bool(first and first.has_info)
            files = self._engine_files(job, result, folder, wants_info=wants_info)
            members = {name: getattr(result, name) for name in members}
        manifest = EngineManifest.model_validate(
            {
                "spec": spec,
                "files": files | {BUILD_LOG: FileDigest.of_file(folder / BUILD_LOG)},
                "miss": job.miss,
                "warnings": job.spec.warnings + result.warnings,
                "created_at": datetime.now(UTC),
                "build_seconds": result.seconds,
                "source": StoredSource.of(job.request, job.file_names),
                "built_by": BuiltBy(actor=job.actor or job.caller, trtcache=own_version()),
                **members,
            }
        )
        manifest.attestation = self.attest(manifest)
        if self.move_in(folder, manifest, replace=first is not None):
            self._entries.close_job(manifest, options.labels)
        else:
            self._entries.reuse(key, options)

    def _with_types_of_parts(self, spec: BuildSpec, result: PartitionResult) -> BuildSpec:
        """Only the engines of a partitioned model limit its GPUs, because its other parts stay ONNX."""
        types: list[str] = []
        for key in (stored.part.key for stored in result.parts if stored.part.key):
            part = self._jobs.get(key) or self._entries.manifest(key)  # A job is removed only after it is published.
            if part is None or part.spec.number_types is None:
                return spec
            types += part.spec.number_types
        return spec.model_copy(update={"number_types": in_table_order(types)})

    def move_in(self, folder: Path, manifest: EngineManifest, *, replace: bool) -> bool:
        """Make a folder the key's entry. Returns False if another was first. The caller holds the key's lock."""
        if self._tier:
            return self._tier.publish(folder, manifest)
        folders, key = self._directory.entries, manifest.key
        replace = replace or (folders.path(key).exists() and folders.manifest(key) is None)
        folders.finish(folder, manifest)
        if manifest.engine and manifest.keeps_engine:
            folders.trust(folder / engine_name(key), manifest.engine)
        if replace:
            self._directory.layout.scratch.remove(folders.path(key))
        return durable.move_in_first(folder, folders.path(key))

    def _engine_files(self, job: Job, result: EngineResult, folder: Path, *, wants_info: bool) -> dict[str, FileDigest]:
        key, files = job.key, {}
        if job.request.options.use_static_engine:
            files[engine_name(key)] = result.engine
        else:
            spool = self._tier.items.send_spooled if self._tier else self._directory.spool.put
            spool(key, result.engine.sha256, folder / engine_name(key))
        info = json.dumps(result.info).encode() + b"\n"
        if wants_info:
            (folder / info_name(key)).write_bytes(info)
            files[info_name(key)] = FileDigest.of_bytes(info)
        else:
            with (folder / BUILD_LOG).open("ab") as log:
                log.write(b"\n" + INFO_MARK + info)
        return files

    def _record_failure(self, job: Job, failure: Failure) -> None:
        # The space lock keeps the job's uploads from being dropped while another job that needs them is accepted.
        with self._locks.space(), self._locks.changing(job.key):
            if (current := self._jobs.current(job)) is None:
                return
            with suppress(OSError), self._jobs.log_path(job.key).open("a+b") as log:
                if failure.code in _EXPLAINED_BY_LOG:
                    log.seek(max(0, log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES))
                    failure = Failure(**failure.model_dump(), log=log.read().decode(errors="replace"))
                log.write(f"Failed with {failure.code}: {failure.detail}\n".encode())
            self._directory.usage.count(f"failures:{failure.code}")
            if failure.code in _BAD_INPUT:
                self._uploads.drop(job.new_blobs, ending=job)
            self._directory.jobs.update(current, status="failed", error=failure)
        _log.info("Build %s failed with %s", job.key, failure.code)

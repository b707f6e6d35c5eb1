"""The ends of a job: an entry published or found, or a failure recorded. All run while `changing` the key."""

import json
import os
import shutil
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from trtcache.options import Options
from trtcache.record import Failure
from trtcache.store import durable
from trtcache.store.entries import INFO_MARK, has_info, keeps_engine, lacks_info
from trtcache.store.jobs import Job
from trtcache.store.layout import BUILD_LOG, engine_name, info_name
from trtcache.store.manifest import EngineManifest
from trtcache.store.store import Store
from trtcache.support.checksums import FileDigest
from trtcache_service.build.outcome import EngineResult, PartitionResult

# After these the same files would fail again, so there is no reason to keep them.
_BAD_INPUT = ("invalid_model", "invalid_options", "invalid_calibration", "profile_required", "unsupported_operator")
_EXPLAINED_BY_LOG = ("build_failed", "builder_crashed", "build_timeout", "out_of_memory")
_LOG_TAIL_BYTES = 4000


def lacks_model(store: Store, manifest: EngineManifest, options: Options) -> bool:
    return options.debug.save_model and not manifest.parts and not store.models.is_whole(manifest.spec.key)


def reuse_entry(store: Store, key: str, options: Options) -> EngineManifest | None:
    """The key's entry, given whatever the options ask for that it lacks. None if that takes a worker."""
    manifest = store.whole_entry(key)
    if manifest and not keeps_engine(manifest):
        manifest = store.entries.keep_spooled_engine(manifest) if options.use_static_engine else None
    if manifest and lacks_model(store, manifest, options):
        return None
    if manifest and lacks_info(manifest, options):
        manifest = store.entries.add_info(manifest)
    if manifest:
        durable.sync(store.layout.entry(key).parent)  # whoever moved it in may have been killed before this
        _close_job(store, manifest, options.labels)
    return manifest


def publish_outcome(store: Store, job: Job, outcome: EngineResult | PartitionResult, folder: Path) -> None:
    key, options = job.spec.key, job.request.options
    if (first := store.whole_entry(key)) and keeps_engine(first):  # only where locks do not work
        reuse_entry(store, key, options)
        return
    shutil.copyfile(store.jobs.log_path(key), folder / BUILD_LOG)
    members: dict[str, object] = {"engine": None, "calibration": None, "accuracy": None}
    if isinstance(outcome, PartitionResult):
        files, members["parts"] = outcome.files, outcome.parts
    else:
        # An info file that an earlier build of the key left stays there.
        files = _engine_files(
            store, job, outcome, folder, wants_info=options.inspector_serialize or bool(first and has_info(first))
        )
        members = {name: getattr(outcome, name) for name in members}
    manifest = EngineManifest.model_validate(
        {
            "plan": job.spec,
            "files": files | {BUILD_LOG: FileDigest.of_file(folder / BUILD_LOG)},
            "miss": job.miss,
            "warnings": job.spec.warnings + outcome.warnings,
            "created_at": datetime.now(UTC),
            "build_seconds": outcome.seconds,
            **members,
        }
    )
    replace = first is not None or store.entries.is_unreadable(key)
    if not store.entries.publish(folder, manifest, replace=replace):
        reuse_entry(store, key, options)
        return
    _close_job(store, manifest, options.labels)


def _engine_files(
    store: Store, job: Job, outcome: EngineResult, folder: Path, *, wants_info: bool
) -> dict[str, FileDigest]:
    key, files = job.spec.key, {}
    if job.request.options.use_static_engine:
        files[engine_name(key)] = outcome.engine
    else:
        store.spool.put(key, outcome.engine.sha256, folder / engine_name(key))
    info = json.dumps(outcome.info).encode() + b"\n"
    if wants_info:
        (folder / info_name(key)).write_bytes(info)
        files[info_name(key)] = FileDigest.of_bytes(info)
    else:
        with (folder / BUILD_LOG).open("ab") as log:
            log.write(b"\n" + INFO_MARK + info)
    return files


def _close_job(store: Store, manifest: EngineManifest, labels: dict[str, str]) -> None:
    job = store.jobs.get(manifest.spec.key)
    # The job goes last: if a crash comes first, running it again finds the entry and lists it.
    store.list_entry(manifest, (job.request.options.labels if job else {}) | labels)
    # A request that joined too late for its model leaves the job to be run once more, for that alone.
    if not (job and job.is_active and lacks_model(store, manifest, job.request.options)):
        store.jobs.remove(manifest.spec.key)


def record_failure(store: Store, job: Job, failure: Failure) -> None:
    with suppress(OSError), store.jobs.log_path(job.spec.key).open("a+b") as log:
        if failure.code in _EXPLAINED_BY_LOG:
            log.seek(max(0, log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES))
            failure = Failure(**failure.model_dump(), log=log.read().decode(errors="replace"))
        log.write(f"Failed with {failure.code}: {failure.detail}\n".encode())
    store.usage.count(f"failures:{failure.code}")
    if failure.code in _BAD_INPUT:
        drop_uploads(store, job.new_blobs, ending=job)
    store.jobs.update(job, status="failed", error=failure)


def drop_uploads(store: Store, stamps: dict[str, int], *, ending: Job | None = None) -> None:
    """Remove the blobs that came with one request, unless another has a use for them. Call while holding `space`."""
    others = [it for it in store.jobs.all() if it.is_active and it.id != (ending and ending.id)]
    shared = {digest for other in others for digest in other.request.digests()}
    store.blobs.drop_unused({digest: stamp for digest, stamp in stamps.items() if digest not in shared})

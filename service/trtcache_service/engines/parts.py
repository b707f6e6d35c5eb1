"""The engines of a partitioned model. Each is an ordinary request, made from files that the whole one's entry keeps."""

from pathlib import Path

from trtcache.options import Options
from trtcache.record import Record
from trtcache.store.listing import part_tag
from trtcache.store.manifest import EngineManifest, StoredPart
from trtcache.store.store import Store
from trtcache.target import options_selecting
from trtcache_service.build.outcome import PartitionResult
from trtcache_service.engines.local_files import Submit, submit_files
from trtcache_service.jobs.interface import Runner

_WISHES = ("use_static_engine", "inspector_serialize", "debug", "labels")  # which no key covers


def submit_parts(
    store: Store, submit: Submit[Record], whole: EngineManifest | PartitionResult, folder: Path, asked: Options
) -> list[tuple[StoredPart, Record | None]]:
    """Find or start each engine part. The parts come back with their keys. `folder` is that of the whole's files."""

    def paths() -> dict[str, Path]:
        if isinstance(whole, EngineManifest):
            store.fetch_entry(whole.spec.key)
        return {f"sha256:{digest.sha256}": folder / name for name, digest in whole.files.items()}

    results: list[tuple[StoredPart, Record | None]] = []
    for stored in whole.parts:
        record = None
        if stored.request:
            target = stored.request.options.target
            if target.hardware_compatibility != "none":
                # Such a target names no GPU, but the request may, and native calibration has that GPU in its key.
                target = asked.target
            elif isinstance(whole, EngineManifest):
                # Older entries hold the target as it was typed, which may fit several of this machine's.
                target = options_selecting(whole.spec.engine_target)
            changes = {name: getattr(asked, name) for name in _WISHES} | {"target": target}
            options = stored.request.options.model_copy(update=changes)
            record = submit_files(store, submit, stored.request.model_copy(update={"options": options}), paths)
            stored = stored.model_copy(update={"part": stored.part.model_copy(update={"key": record.key})})
        results.append((stored, record))
    return results


def cancel_parts(store: Store, runner: Runner, whole: EngineManifest) -> None:
    """Stop building the parts of a model, except those that are pinned or that something else wants.

    Call within `holding_references`, with no key's lock.
    """
    store.inventory.reconcile()
    for key in whole.part_keys:
        store.look_again(key)
        users = {user for _, user in store.index.page({part_tag(key)}, None, 2)}
        if not store.pins.has(key) and users <= {whole.spec.key}:
            with store.locks.changing(key):
                if (job := runner.engine_job(key)) and job.is_active and not job.asked_for:
                    runner.cancel(job)

"""Submitting the parts of a partitioned model. Each is an ordinary request, whose files the model's entry holds."""

from collections.abc import Callable
from pathlib import Path

from trtcache.options import Options
from trtcache.record import Record
from trtcache.store.job import PartitionResult
from trtcache.store.manifests import EngineManifest, StoredPart
from trtcache.store.store import Store
from trtcache.target import options_selecting
from trtcache_service.engines.local_files import Submit, submit_files

_DELIVERY_OPTIONS = ("use_static_engine", "inspector_serialize", "debug", "labels")  # These are in no key.


def submit_parts(
    store: Store,
    submit: Submit[Record],
    whole: EngineManifest | PartitionResult,
    folder: Callable[[], Path],
    asked: Options,
) -> list[tuple[StoredPart, Record | None]]:
    """Find or start the engine of each part, and return the parts with their keys. `folder` has the parts' files."""

    def paths() -> dict[str, Path]:
        found = folder()
        return {f"sha256:{digest.sha256}": found / name for name, digest in whole.files.items()}

    results: list[tuple[StoredPart, Record | None]] = []
    for stored in whole.parts:
        record = None
        if stored.request:
            target = stored.request.options.target
            if target.hardware_compatibility != "none":
                # A hardware-compatible target omits the GPU, but native calibration's key needs the request's GPU.
                target = asked.target
            elif isinstance(whole, EngineManifest):
                # Older entries store the unresolved target, which may match several targets on this machine.
                target = options_selecting(whole.spec.engine_target)
            changes = {name: getattr(asked, name) for name in _DELIVERY_OPTIONS} | {"target": target}
            options = stored.request.options.model_copy(update=changes)
            record = submit_files(store, submit, stored.request.model_copy(update={"options": options}), paths)
            stored = stored.model_copy(update={"part": stored.part.model_copy(update={"key": record.key})})
        results.append((stored, record))
    return results

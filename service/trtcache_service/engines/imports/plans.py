"""Importing a bare plan. Its key is in a namespace of its own, so it never answers a request for a build."""

import hashlib
import json
from contextlib import closing, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from trtcache.errors import InvalidImportError
from trtcache.imports import CheckedPlan, PlanDescription, check_plan
from trtcache.keys.specs import SCALES_SUPPLIED, BuildSpec, CalibrationSpec
from trtcache.options import BuilderOptions, CalibrationOptions
from trtcache.precisions import in_table_order
from trtcache.record import BuiltBy, Record
from trtcache.request import source_name
from trtcache.store.manifests import EngineManifest, StoredSource
from trtcache.store.names import BUILD_LOG, engine_name, info_name
from trtcache.store.store import Store
from trtcache.support.checksums import FileDigest, canonical_json
from trtcache.support.hashing_writer import HashingWriter
from trtcache.support.version import own_version
from trtcache_service.engines.admission import check_label_count
from trtcache_service.engines.imports.layer_info import LayerInfo, read_layer_info
from trtcache_service.engines.records import entry_record
from trtcache_service.jobs.queueing import current_actor

UNKNOWN_PRECISION = "unknown"
_CHUNK_BYTES = 4 << 20
_MANIFEST_BYTES = 8 << 10


@dataclass(frozen=True)
class PlanFiles:
    plan: Path
    name: str
    info: Path | None = None
    calibration_table: Path | None = None
    # This is the digest of an uploaded plan. Its disk space is reserved already, so it is moved and not copied.
    upload: FileDigest | None = None


class PlanImporter:
    def __init__(self, store: Store, *, has_keys: bool) -> None:
        self._store = store
        self._has_keys = has_keys

    def add(self, files: PlanFiles, description: PlanDescription) -> Record:
        """Store a plan, and return its record. That is `cached` if the cache had the plan for the same target."""
        store = self._store
        plan = check_plan(files.plan, files.name, description.target)
        layers = read_layer_info(files.info) if files.info else None
        table = _read_table(files.calibration_table) if files.calibration_table else None
        log = _log(files, plan)
        is_moved = files.upload is not None and plan.offset == 0
        with closing(store.uploads.reserve()) as room, store.temporary_folder() as folder:
            sizes = [it.stat().st_size for it in (None if is_moved else files.plan, files.info) if it]
            room.grow_to(sum(sizes) + len(table or b"") + len(log) + _MANIFEST_BYTES)
            if files.upload and is_moved:
                engine, _ = files.upload, files.plan.rename(folder / "plan")
            else:
                engine = _copy(files.plan, plan.offset, folder / "plan")
            spec = _spec(engine, plan, description, layers, table)
            (folder / "plan").rename(folder / engine_name(key := spec.key))
            texts = {BUILD_LOG: log} | ({info_name(key): layers.as_engine_info(spec)} if layers else {})
            for name, text in texts.items():
                (folder / name).write_bytes(text)
            manifest = EngineManifest(
                spec=spec,
                engine=engine,
                files={engine_name(key): engine} | {name: FileDigest.of_bytes(text) for name, text in texts.items()},
                calibration=None,
                accuracy=None,
                warnings=plan.warnings,
                created_at=datetime.now(UTC),
                build_seconds=0,
                source=StoredSource(names={"model": source_name(files.name)}, imported=True),
                built_by=BuiltBy(actor=current_actor(), trtcache=own_version()),
            )
            first = store.imports.existing(manifest)
            check_label_count(description.labels, store.entries.labels(key))
            if table and spec.calibration and (first is None or first.spec.calibration == spec.calibration):
                manifest.calibration = store.tables.publish(spec.calibration, table, None).use(was_cached=False)
            is_new = store.imports.add_entry(folder, manifest, description.labels)
        stored = store.entries.manifest(key) or manifest
        record = entry_record(store, stored)
        # The stored warnings are those of the first import, whose file may have had another name.
        notes = [warning for warning in plan.warnings if warning not in record.warnings]
        notes += [] if is_new else _left_out(stored, manifest, description)
        if self._has_keys and stored.attestation is None:
            notes.append(f"An import is not signed. If you trust the file, run `trtcache sign {key[:12]}`.")
        return record.model_copy(update={"cached": not is_new, "warnings": record.warnings + notes})


def _copy(source: Path, offset: int, target: Path) -> FileDigest:
    with source.open("rb") as reading, target.open("xb") as writing:
        size, writer = source.stat().st_size - reading.seek(offset), HashingWriter(writing)
        while chunk := reading.read(_CHUNK_BYTES):
            writer.write(chunk)
        writer.wait()
    if writer.size != size:
        raise InvalidImportError("The plan changed while it was read. Wait until it is written, and try again.")
    return writer.digest()


def _spec(
    engine: FileDigest, plan: CheckedPlan, description: PlanDescription, layers: LayerInfo | None, table: bytes | None
) -> BuildSpec:
    builder = {"version_compatible": True} if description.target.version_compatible else {}
    options = {"builder": builder} if builder else {}
    parts = {"import": engine.sha256, "target": plan.target.model_dump(), "options": options}
    calibration = None
    if table:
        table_parts = {"graph_hash": "", "method": SCALES_SUPPLIED, "scales": hashlib.sha256(table).hexdigest()}
        calibration = CalibrationSpec(
            key=_key("imported table", table_parts),
            key_parts=table_parts,
            method=SCALES_SUPPLIED,
            percentile=CalibrationOptions().percentile,
            statistics=None,
        )
    return BuildSpec(
        key=_key("imported engine", parts),
        key_parts=parts,
        graph_hash="",  # An empty hash makes the entry similar to no request, so no miss is explained by it.
        tensor_names="",
        node_names="",
        precision=description.precision or UNKNOWN_PRECISION,
        number_types=in_table_order([description.precision, *(layers.number_types if layers else ())]),
        target=plan.target,
        builder=BuilderOptions.model_validate(builder),
        calibration=calibration,
    )


def _key(namespace: str, parts: dict[str, Any]) -> str:
    return hashlib.sha256(canonical_json([namespace, parts])).hexdigest()


def _read_table(path: Path) -> bytes:
    """Check a table in any of the supported forms, and return it in the form in which tables are stored."""
    from trtcache_calibration.tables.formats import MAX_TABLE_BYTES, read_table  # This loads NumPy.
    from trtcache_calibration.tables.text import format_table

    with path.open("rb") as file:
        table = read_table(file.read(MAX_TABLE_BYTES + 1))
    return format_table(table.scales, table.method or "entropy").encode()


def _log(files: PlanFiles, plan: CheckedPlan) -> bytes:
    """The log keeps Ultralytics' metadata, such as the names of the classes, which the plan alone does not have."""
    lines = [
        f"Imported from {files.name!r:.300}. The plan was not loaded, and its target is as the importer stated it."
    ]
    if plan.offset:
        lines.append(f"{plan.offset:,} bytes before the plan were removed, as TensorRT does not load them.")
        with files.plan.open("rb") as file, suppress(ValueError, RecursionError):
            lines.append(f"Ultralytics metadata: {json.dumps(json.loads(file.read(plan.offset)[4:]))}")
    return "".join(f"{line}\n" for line in lines).encode(errors="backslashreplace")


def _left_out(stored: EngineManifest, sent: EngineManifest, description: PlanDescription) -> list[str]:
    info = info_name(stored.key)
    differences = {
        "info": info in sent.files and sent.files[info] != stored.files.get(info),
        "calibration table": sent.spec.calibration not in (None, stored.spec.calibration),
        "precision": description.precision not in (None, stored.spec.precision),
    }
    return [
        f"The plan was imported before, so the {name} was not used. Delete the engine first to change that."
        for name, differs in differences.items()
        if differs
    ]

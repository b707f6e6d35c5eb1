"""Making the records that callers see, from specs, jobs and entries."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from trtcache.errors import UnavailableError
from trtcache.explain import Miss
from trtcache.keys.specs import BuildSpec
from trtcache.links import engine_link
from trtcache.parts import part_error_detail
from trtcache.precisions import engine_precision, min_compute_capability
from trtcache.record import EngineFile, PartOf, Record, Source, Status
from trtcache.store.index.listing import model_name
from trtcache.store.job import Job
from trtcache.store.manifests import EngineManifest, StoredSource
from trtcache.store.names import BUILD_LOG, DATA_NAME, part_name
from trtcache.store.outage import BucketDownError
from trtcache.store.store import Store

_WORST_FIRST = ("failed", "cancelled", "building", "queued", "absent", "ready")


def entry_record(store: Store, manifest: EngineManifest) -> Record:
    key, engine = manifest.key, _engine_file(manifest)
    has_table, number_types = manifest.calibration is not None, None
    with suppress(BucketDownError):  # During an outage, a hit is served with what this node knows.
        has_table = manifest.calibration is not None and store.tables.get(manifest.calibration.key) is not None
    with suppress(BucketDownError):
        number_types = store.entries.number_types(manifest)
    has_log = BUILD_LOG in manifest.files
    links = _links(store, key, log=has_log, events=True, info=manifest.has_info, calibration=has_table)
    signed = {"attestation": engine_link(key, "attestation")} if manifest.attestation else {}
    lost = [f"The file {name} was damaged, and is gone. The engine is sound." for name in manifest.lost_files]
    if manifest.calibration and not has_table:
        lost.append("The calibration table is damaged or gone. The next request with the data makes it again.")
    labels = store.entries.labels(key)
    record = _record(
        manifest.spec,
        "ready",
        number_types,
        engine=engine,
        calibration=manifest.calibration,
        accuracy=manifest.accuracy,
        miss=manifest.miss,
        name=model_name(manifest.source_name, labels),
        labels=labels,
        pinned=store.references.is_pinned(key),
        created_at=manifest.created_at,
        build_seconds=manifest.build_seconds,
        source=manifest.source and _source(store, key, manifest.source),
        built_by=manifest.built_by,
        warnings=manifest.warnings + lost,
        links=links | _blob_link(key, engine) | signed,
    )
    return _with_parts(store, manifest, record) if manifest.parts else record


def _with_parts(store: Store, manifest: EngineManifest, whole: Record) -> Record:
    """Add the parts to a partitioned model's record. The model has the status of its least advanced engine."""
    parts, engines = [], {}
    for part in (stored.part for stored in manifest.parts):
        links = {"model": engine_link(whole.key, f"parts/{part.index}/model")}
        if part_name(part.index, "onnx.data") in manifest.files:
            links["model_data"] = f"{links['model']}.data"
        precision = part.precision
        if part.key:
            engines[part.index] = engine = key_record(store, store.jobs.get(part.key), part.key)
            links |= {name: url for name, url in (engine.links if engine else {}).items() if name in ("self", "blob")}
            precision = engine.precision if engine else precision
        parts.append(part.model_copy(update={"links": links, "precision": precision}))
    index, least = min(engines.items(), key=lambda it: _WORST_FIRST.index(it[1].status if it[1] else "absent"))
    error = least and least.error
    found = {index: engine for index, engine in engines.items() if engine}
    changes = {
        "parts": parts,
        "status": "absent" if least is None else "building" if least.is_active else least.status,
        "error": error and error.model_copy(update={"detail": part_error_detail(index, error.detail)}),
        "progress": least and least.progress,
        "build_seconds": round(manifest.build_seconds + sum(it.build_seconds or 0 for it in found.values()), 3),
        "warnings": whole.warnings + [f"Part {index}: {text}" for index, it in found.items() for text in it.warnings],
    }
    return whole.model_copy(update=changes)


def key_record(store: Store, job: Job | None, key: str) -> Record | None:
    """The record of a key's job, or else of its entry.

    Read the job before the entry, because a job is removed only after its entry is published.
    """
    if job:
        return job_record(store, job)
    manifest = store.entries.get(key)
    return entry_record(store, manifest) if manifest else None


def job_record(store: Store, job: Job, queue_positions: Mapping[str, int] | None = None) -> Record:
    key = job.key
    calibration = engine = None
    with suppress(BucketDownError):  # A caller keeps waiting for a job through an outage.
        if (spec := job.spec.calibration) and (table := store.tables.get(spec.key)):
            calibration = table.use(was_cached=table.manifest.created_at < job.created_at)
        # Such a job may only be saving the model of an engine that exists, which can be fetched meanwhile.
        if job.request.options.debug.save_model and (entry := store.entries.manifest(key)) and entry.keeps_engine:
            engine = _engine_file(entry)
    return _record(
        job.spec,
        job.status,
        job.spec.number_types,
        engine=engine,
        calibration=calibration,
        progress=store.jobs.latest_progress(key) if job.status == "building" else None,
        queue_position=(queue_positions or store.jobs.queue_positions()).get(key) if job.status == "queued" else None,
        name=model_name(job.file_names.get("model"), job.request.options.labels),
        labels=job.request.options.labels,
        pinned=store.references.is_pinned(key),
        created_at=job.created_at,
        warnings=job.spec.warnings,
        error=job.error,
        links=_links(store, key, log=True, events=True, calibration=bool(calibration)) | _blob_link(key, engine),
        miss=job.miss,
        source=None if job.is_active else _requested_source(job),
    )


def _requested_source(job: Job) -> Source:
    """The request of a job that has ended without an engine, so that a user can correct it and send it again."""
    request, names = job.request.as_sent(), dict(job.file_names)
    request.get("options", {}).pop("labels", None)
    return Source(**request, name=names.pop("model", None), file_names=names)


def with_models(store: Store, record: Record) -> Record:
    """Add the partitioned models that an engine is a part of. They come from the index, which a hit never reads."""
    models = []
    with suppress(UnavailableError):  # The record is still of use while the index is not.
        for model in store.entries.models_with_part(record.key):
            name = model_name(model.source_name, store.entries.labels(model.key))
            indexes = (it.part.index for it in model.parts if it.part.key == record.key)
            models += [PartOf(key=model.key, name=name, index=index) for index in indexes]
    return record.model_copy(update={"part_of": models}) if models else record


def absent_record(spec: BuildSpec, miss: Miss | None) -> Record:
    return _record(spec, "absent", spec.number_types, miss=miss, warnings=spec.warnings)


def _record(spec: BuildSpec, status: Status, number_types: tuple[str, ...] | None, **members: Any) -> Record:
    return Record(
        key=spec.key,
        status=status,
        graph_hash=spec.graph_hash,
        key_parts=spec.key_parts,
        precision=engine_precision(spec.precision, number_types or ()),
        min_compute_capability=min_compute_capability(spec.engine_target.backend, number_types or ()),
        target=spec.engine_target,
        **members,
    )


def _source(store: Store, key: str, stored: StoredSource) -> Source:
    names, is_kept = dict(stored.names), store.sources.is_kept(stored)
    return Source(
        **stored.request,
        name=names.pop("model", None),
        file_names=names,
        kept=is_kept,
        wanted=not is_kept and store.sources.asks_for_files(key, stored),
        imported=stored.imported,
    )


def _engine_file(manifest: EngineManifest) -> EngineFile | None:
    if (engine := manifest.engine) is None:
        return None
    return EngineFile(size=engine.size, sha256=engine.sha256, kept=manifest.keeps_engine)


def _blob_link(key: str, engine: EngineFile | None) -> dict[str, str]:
    return {"blob": engine_link(key, f"blob?sha256={engine.sha256}")} if engine else {}


def _links(store: Store, key: str, **present: bool) -> dict[str, str]:
    saved = store.models.files(key)
    present |= {"model": bool(saved), "model.data": DATA_NAME in saved}
    there = {name.replace(".", "_"): engine_link(key, name) for name, is_there in present.items() if is_there}
    return {"self": engine_link(key)} | there

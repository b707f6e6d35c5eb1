"""Comparing the outputs of two engines on the caller's data. That runs both models, so it is a job for a worker."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from pydantic import ValidationError

from trtcache.errors import (
    BlobMissingError,
    InterfaceChangedError,
    InvalidOptionsError,
    NotFoundError,
    UnavailableError,
    listed,
)
from trtcache.keys.resolve import resolve_comparison
from trtcache.keys.specs import BuildSpec, ComparedGraph, ComparisonSpec, PluginDigests
from trtcache.lifecycle import ComparisonRecord, ComparisonRequest
from trtcache.links import comparison_links
from trtcache.options import CalibrationOptions, Options, TargetOptions
from trtcache.preprocess import Preprocess
from trtcache.request import BuildRequest
from trtcache.store.job import Job
from trtcache.store.manifests import EngineManifest
from trtcache.store.names import DATA_NAME, checked_key, part_name
from trtcache.store.operations.uploads import Upload
from trtcache.store.store import Store
from trtcache.target import options_selecting
from trtcache_service.engines.aliases.interfaces import interface_changes, interface_of
from trtcache_service.engines.files import Files
from trtcache_service.engines.lifecycle.kept_sources import kept_request
from trtcache_service.engines.local_files import submit_files
from trtcache_service.engines.model_reader import ModelReader
from trtcache_service.engines.request_files import RequestFiles
from trtcache_service.engines.submit_result import SubmitResult
from trtcache_service.jobs.interface import Builders, Runner
from trtcache_service.jobs.queueing import new_job


class OutputComparisons:
    def __init__(self, store: Store, files: Files, reader: ModelReader, builders: Builders, runner: Runner) -> None:
        self._store = store
        self._files = files
        self._reader = reader
        self._builders = builders
        self._runner = runner

    def submit(self, asked: ComparisonRequest) -> SubmitResult[ComparisonRecord]:
        """Find the comparison or start its job. The data must have been uploaded."""
        entries = [self._files.manifest(checked_key(key.strip().lower())) for key in (asked.key, asked.other)]
        sources = [kept_request(self._store, entry) for entry in entries]
        warnings = self._interface_warnings(*entries)
        plugins = _joined_plugins(*entries)
        request = _reading_data(asked, sources, entries[1] if plugins else None)
        request_files = RequestFiles(self._store, self._reader, request, {})
        first, second = map(self._graphs, entries, sources)
        comparison = ComparisonSpec(keys=(entries[0].key, entries[1].key), graphs=(first, second))
        builds = [entry.created_at.isoformat() for entry in entries]
        spec = resolve_comparison(request, request_files.summary, comparison, builds, PluginDigests(engine=plugins))
        if stored := self._stored(spec.key):
            return SubmitResult(stored.model_copy(update={"cached": True}), [])
        request_files.check_for(spec)
        self._builders.check_for(job := new_job(request, spec.model_copy(update={"warnings": warnings})))
        enqueue = partial(self._enqueue, job, entries)
        return SubmitResult(
            self._job_record(submit_files(self._store, enqueue, request, partial(self._part_files, entries))), []
        )

    def record(self, key: str, may_lag: bool = False) -> ComparisonRecord:
        # The job is read first, because it is removed only after the result has been stored.
        job = self._store.read_or_wait_for_change(key, lambda: self._job(key, may_lag))
        if job and job.is_active:
            self._runner.adopt(key)
        if record := self._job_record(job) if job else self._stored(key):
            return record
        raise NotFoundError(f"There is no comparison {key}. Send its request to run it.")

    def cancel(self, key: str) -> None:
        """Stop an active job, or forget one that has failed."""
        if (job := self._store.read_or_wait_for_change(key, lambda: self._job(key))) is None:
            raise NotFoundError(f"No comparison {key} is waiting, running or failed. Finished ones stay.")
        if job.is_active:
            self._runner.cancel(job)
        else:
            self._runner.forget(job)

    def _enqueue(self, job: Job, entries: list[EngineManifest], _: BuildRequest, uploads: Mapping[str, Upload]) -> Job:
        """Raises BlobMissingError only for the data, or for files that a partitioned model's entry can supply."""
        check_queue = partial(self._runner.check_queue, job.key)
        try:
            with self._store.uploads.accepting_job(job.key, job.digests(), uploads, check_queue):
                return self._runner.enqueue(job)
        except BlobMissingError as error:
            for entry in entries:
                kept_request(self._store, entry)
            if job.request.validation_data in error.extra["missing"]:
                raise UnavailableError("The data was evicted before its job could start. Retry.") from None
            raise

    def _interface_warnings(self, first: EngineManifest, second: EngineManifest) -> list[str]:
        """Refuse engines that cannot be compared, and otherwise describe how their inputs and outputs differ."""
        old, new = interface_of(self._files, first.key), interface_of(self._files, second.key)
        if not (old and new and (changes := interface_changes(old, new))):
            return []
        shares_an_output = any(tensor.startswith("output") for tensor in old.keys() & new.keys())
        if not shares_an_output or any(tensor.startswith("input") for tensor in new.keys() - old.keys()):
            raise InterfaceChangedError(
                f"The outputs of {first.key[:12]} and {second.key[:12]} cannot be compared: {listed(changes, '; ')}. "
                "Compare engines that take the same inputs and share an output.",
                changes=changes,
            )
        return [f"The inputs or outputs differ: {listed(changes, '; ')}."]

    def _graphs(self, entry: EngineManifest, source: BuildRequest) -> list[ComparedGraph]:
        if not entry.parts:
            substitute = entry.source and entry.source.substitute
            return [_graph(entry, source, substitute.spec if substitute else entry.spec)]
        graphs = []
        for stored in entry.parts:
            if stored.request and stored.part.key:
                part = self._files.manifest(stored.part.key)
                # An equal part of another model, with other inner names, may have built the engine.
                if part.spec.tensor_names == self._tensor_names(stored.request, part):
                    graphs.append(_graph(part, stored.request, part.spec))
                else:
                    graphs += self._graphs(part, kept_request(self._store, part))
                continue
            model, data = (entry.files.get(part_name(stored.part.index, role)) for role in ("onnx", "onnx.data"))
            assert model is not None
            external = {DATA_NAME: f"sha256:{data.sha256}"} if data else {}
            options = Options(partition=True)  # This lets in the nodes that TensorRT lacks.
            request = BuildRequest(model=f"sha256:{model.sha256}", external_data=external, options=options)
            graphs.append(ComparedGraph(request=request))
        return graphs

    def _tensor_names(self, request: BuildRequest, part: EngineManifest) -> str:
        known = self._store.summaries.get(request)
        return known[0].tensor_names if known else part.spec.tensor_names

    def _part_files(self, entries: list[EngineManifest]) -> dict[str, Path]:
        folders = [(entry, self._store.entries.folder(entry.key)) for entry in entries if entry.parts]
        return {f"sha256:{it.sha256}": folder / name for entry, folder in folders for name, it in entry.files.items()}

    def _stored(self, key: str) -> ComparisonRecord | None:
        with suppress(ValidationError):  # The key may be that of an analysis, or of statistics.
            return ComparisonRecord.model_validate_json(self._store.statistics.get(key) or b"")
        return None

    def _job(self, key: str, may_lag: bool = False) -> Job | None:
        return job if (job := self._runner.job(key, may_lag)) and job.kind == "comparison" else None

    def _job_record(self, job: Job) -> ComparisonRecord:
        jobs, spec = self._store.jobs, job.spec
        assert spec.comparison is not None
        return ComparisonRecord(
            key=job.key,
            status=job.status,
            graph_hash=spec.graph_hash,
            key_parts=spec.key_parts,
            queue_position=jobs.queue_positions().get(job.key) if job.status == "queued" else None,
            progress=jobs.latest_progress(job.key) if job.status == "building" else None,
            created_at=job.created_at,
            warnings=spec.warnings,
            error=job.error,
            links=comparison_links(job.key),
            keys=spec.comparison.keys,
        )


def _graph(entry: EngineManifest, request: BuildRequest, spec: BuildSpec) -> ComparedGraph:
    """The nodes that the build left in float can be recognised only in a model with the same names."""
    has_same_names = (spec.node_names, spec.tensor_names) == (entry.spec.node_names, entry.spec.tensor_names)
    kept_float = entry.accuracy.kept_float if entry.accuracy and has_same_names else None
    return ComparedGraph(request=request, spec=spec, kept_float=kept_float)


def _reading_data(
    asked: ComparisonRequest, sources: list[BuildRequest], for_plugins: EngineManifest | None
) -> BuildRequest:
    """The job's own request. It names the first model, whose inputs decide how the data is read."""
    first, second = (source.options for source in sources)
    inherited = None if asked.preprocess else second.calibration.preprocess or first.calibration.preprocess
    options = Options(
        partition=first.partition,
        calibration=CalibrationOptions(preprocess=asked.preprocess or inherited or Preprocess()),
        plugins=sorted({*first.plugins, *second.plugins}),
        target=options_selecting(for_plugins.spec.engine_target) if for_plugins else TargetOptions(),
    )
    return BuildRequest(
        model=sources[0].model,
        external_data=sources[0].external_data,
        validation_data=asked.validation_data,
        # A request with two data sets may give arrays beside a recipe. An inherited recipe must allow arrays too.
        calibration_data=asked.validation_data if inherited else None,
        options=options,
    )


def _joined_plugins(first: EngineManifest, second: EngineManifest) -> dict[str, str]:
    ours, theirs = first.spec.plugins, second.spec.plugins
    if changed := [name for name in ours if theirs.get(name, ours[name]) != ours[name]]:
        raise InvalidOptionsError(
            f"The engines were built with different versions of {listed(changed)}, and one process cannot run both. "
            "Rebuild the older engine with the present plugin, and compare that."
        )
    return dict(sorted((ours | theirs).items()))

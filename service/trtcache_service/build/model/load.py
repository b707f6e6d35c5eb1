"""Loading a request's model in the one form that calibration and TensorRT are given."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from trtcache.errors import ExternalDataMissingError, InvalidModelError, TrtcacheError
from trtcache.graph.canonical import canonical_proto
from trtcache.graph.model import Model
from trtcache.graph.skeleton import MODEL_FILE
from trtcache.graph.summarise import summarise
from trtcache.graph.summary import ModelSummary, Selection
from trtcache.options import Options
from trtcache.request import BuildRequest
from trtcache.store.job import Job
from trtcache.store.store import Store
from trtcache_calibration.lowering.selection import match_table, select_nodes
from trtcache_calibration.tables.formats import MAX_TABLE_BYTES, read_table
from trtcache_service.build.model.biases import fold_int32_biases
from trtcache_service.build.model.normalise import normalised


@dataclass(frozen=True)
class LoadedModel:
    request: BuildRequest
    model: ir.Model  # its large weights are still in their files
    summary: ModelSummary
    selection: Selection
    keep_float: list[str]
    supplied_scales: dict[str, float]


def load_job(store: Store, job: Job) -> LoadedModel:
    digests = job.request.digests()
    try:
        store.uploads.verify([job.request.calibration_table] if job.request.calibration_table else [])
        loaded = load_model(job.request, store.uploads.paths(digests), store.root)
    except TrtcacheError:  # The model passed these checks before, so a stored file may be damaged.
        store.uploads.verify(digests)
        raise
    found, accepted = loaded.summary, job.spec
    if any(getattr(found, name) != getattr(accepted, name) for name in ("graph_hash", "tensor_names", "node_names")):
        store.uploads.verify(digests)
    fold_int32_biases(loaded.model)
    # TensorRT takes an input with no shape for a scalar. Its profile says what it is.
    for value in loaded.model.graph.inputs:
        if value.shape is None and job.spec.profiles:
            value.shape = ir.Shape([None] * len(job.spec.profiles[0][value.name or ""].min))
    return loaded


def load_reference(store: Store, request: BuildRequest) -> ir.Model:
    """Load the request's `reference_model`. Only ONNX Runtime runs it, so it need not suit TensorRT."""
    assert request.reference_model is not None
    as_model = BuildRequest(
        model=request.reference_model, external_data=request.external_data, options=Options(partition=True)
    )
    store.uploads.verify(as_model.digests())
    try:
        return load_model(as_model, store.uploads.paths(as_model.digests()), store.root).model
    except (InvalidModelError, ExternalDataMissingError) as error:
        raise type(error)(f"In reference_model: {error.detail}", **error.extra) from None


def check_strictly(store: Store, request: BuildRequest) -> None:
    """Run the checks that `partition` had relaxed, for a model that will be built whole after all."""
    files = {name: store.uploads.path(digest) for name, digest in request.external_data.items()}
    summarise(Model(store.uploads.path(request.model)), files)


def load_model(
    request: BuildRequest, paths: Mapping[str, Path], weights_dir: Path, *, decode: bool = True
) -> LoadedModel:
    """`paths` gives each of the request's files by digest. They lie within `weights_dir`.

    Without `decode`, sparse and varint weights cost no memory, and the model serves only to look names up.
    """
    files = {name: paths[digest] for name, digest in request.external_data.items()}
    source = Model(paths[request.model])
    summary = summarise(source, files, lenient=request.options.partition)
    sources = {location: files[name] for location, name in summary.external_files.items()}
    sources[MODEL_FILE] = paths[request.model]
    locations = {location: str(path.relative_to(weights_dir)) for location, path in sources.items()}
    model, aliases = normalised(canonical_proto(source, source.weights(files), locations, decode=decode))
    ir.external_data.set_base_dir(model.graph, weights_dir)

    table_digest, patterns = request.selectors()
    kept = select_nodes(aliases, patterns)
    table = None
    if table_digest and not summary.has_int8_qdq:
        with paths[table_digest].open("rb") as file:
            table = match_table(model, read_table(file.read(MAX_TABLE_BYTES + 1)).scales)
    selection = Selection(tuple(kept), table.match if table else None, tuple(kept.values()))
    return LoadedModel(request, model, summary, selection, list(kept.values()), table.scales if table else {})

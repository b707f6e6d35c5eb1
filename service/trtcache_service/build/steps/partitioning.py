"""The steps that analyse which nodes TensorRT supports, and cut a model into parts with requests of their own."""

import time
from pathlib import Path

from trtcache.capabilities import Feature
from trtcache.keys.resolve import resolve_analysis
from trtcache.precisions import PRECISIONS, RequestedPrecision
from trtcache.record import Progress
from trtcache.request import BuildRequest
from trtcache.store.job import AlreadyStored, PartitionResult
from trtcache.store.manifests import StoredPart
from trtcache.store.names import part_name
from trtcache.support.checksums import FileDigest
from trtcache.target import options_selecting
from trtcache_service.build.partition.analysis import analysis_of
from trtcache_service.build.partition.build_check import CheckOptions
from trtcache_service.build.partition.inner_dims import without_added_zeros
from trtcache_service.build.partition.part_requests import PartRequest, UnsplitModel, part_requests
from trtcache_service.build.partition.split import SavedPart, split
from trtcache_service.build.partition.support import SupportChecker
from trtcache_service.build.steps.context import BuildContext

_DATA_ROLES = ("calibration_data", "validation_data", "calibration_table")


def make_analysis(context: BuildContext) -> AlreadyStored:
    request, store = context.job.request, context.store
    context.confirm_key(
        lambda: resolve_analysis(request, context.loaded.summary, context.targets, context.plugins.digests)
    )
    context.fold()
    with context.using_trials() as trials:
        context.log.report(Progress(step="analyse"))
        analysis = analysis_of(
            SupportChecker(trials, context.loaded.model, CheckOptions(trials.setup.target, context.scratch))
        )
    store.statistics.put(context.job.key, analysis.model_dump_json().encode())
    return AlreadyStored()


def check_options(context: BuildContext, *, has_failed: bool = False) -> CheckOptions:
    """How to tell which nodes of a model that is to be built are unsupported.

    A node that fails only on an old GPU counts as supported, because asking for a newer GPU is the better remedy.
    """
    spec, target = context.job.spec, context.job.spec.engine_target
    if context.backend.has(Feature.CHOSEN_CAPABILITIES):
        target = target.model_copy(update={"compute_capability": []})
    precision: RequestedPrecision = "fp32" if spec.lowering is None else spec.lowering.precision
    if spec.lowering and PRECISIONS[precision].is_quantized:
        precision = spec.lowering.remainder
    return CheckOptions(
        target,
        context.scratch,
        profile=next(iter(spec.profiles), None),
        inner_dims=spec.inner_dims,
        precision=None if precision == "fp32" else precision,
        keep_float=context.loaded.keep_float,
        has_failed=has_failed,
    )


def cut_into_parts(context: BuildContext, started: float, *, has_failed: bool = False) -> PartitionResult | None:
    """Leaves each part's files in the job's folder. None for a model that is wholly supported.

    A model that parses is taken to be supported, unless a build of it `has_failed`.
    """
    spec, loaded, root = context.job.spec, context.loaded, context.store.root
    assert spec.min_part_nodes is not None
    outputs = [value.name for value in loaded.model.graph.outputs if value.name]
    with context.using_trials() as trials:
        context.log.report(Progress(step="analyse"))
        # Other requests keep their sums, because their parts would change under an unchanged key.
        model = without_added_zeros(loaded.model) if spec.inner_dims else loaded.model
        support = SupportChecker(trials, model, check_options(context, has_failed=has_failed))
        folder = context.new_scratch("parts")
        saved_parts = split(support, root, folder, profiles=spec.profiles, min_nodes=spec.min_part_nodes)
    if not saved_parts:
        return None
    context.set_fallback(None)
    data = {feed.role: context.dataset(feed) for feed in spec.feeds()}
    options = loaded.request.options.model_copy(update={"target": options_selecting(spec.engine_target)})
    whole = UnsplitModel(loaded.model, root, options, loaded.keep_float, loaded.supplied_scales or None, **data)
    requests = part_requests(
        whole, saved_parts, lambda done: context.log.report(Progress(step="calibrate", fraction=done))
    )
    files: dict[str, FileDigest] = {}
    parts = [_move_in(saved, requests.get(saved.part.index), context.folder, files) for saved in saved_parts]
    warnings = support.split_warnings + [request.warning for request in requests.values() if request.warning]
    return PartitionResult(parts, files, warnings, round(time.monotonic() - started, 3), outputs)


def _move_in(saved: SavedPart, request: PartRequest | None, folder: Path, files: dict[str, FileDigest]) -> StoredPart:
    def move(path: Path, role: str) -> str:
        name = part_name(saved.part.index, role)
        files[name] = FileDigest.of_file(path.rename(folder / name))
        return f"sha256:{files[name].sha256}"

    members: dict[str, object] = {
        "model": move(saved.model, "onnx"),
        "external_data": {location: move(path, "onnx.data") for location, path in saved.external_data.items()},
    }
    if request is None:
        return StoredPart(part=saved.part)
    members |= {role: move(path, role) for role in _DATA_ROLES if (path := getattr(request, role))}
    part = saved.part.model_copy(update={"precision": request.precision})
    return StoredPart(part=part, request=BuildRequest.model_validate(members | {"options": request.options}))

"""The steps of a job that ask about parts: an analysis, and cutting a model into requests of their own."""

import time
from pathlib import Path

from trtcache.keys import plan_analysis
from trtcache.record import Progress
from trtcache.request import BuildRequest
from trtcache.store.layout import part_name
from trtcache.store.manifest import FileDigest, StoredPart
from trtcache_service.build.outcome import Partitioned, Stored
from trtcache_service.build.partition.analysis import analyse
from trtcache_service.build.partition.part_requests import PartRequest, Whole, part_requests
from trtcache_service.build.partition.part_target import part_target
from trtcache_service.build.partition.split import SavedPart, split
from trtcache_service.build.workbench import Workbench

_DATA_ROLES = ("calibration_data", "validation_data", "calibration_table")


def make_analysis(bench: Workbench) -> Stored:
    request, store = bench.job.request, bench.store
    bench.confirm_key(lambda: plan_analysis(request, bench.loaded.summary, bench.targets, bench.plugins.digests))
    bench.fold()
    _begin_parsing(bench)
    analysis = analyse(bench.backend.trt, bench.loaded.model, store.layout.root)
    store.statistics.put(bench.job.plan.key, analysis.model_dump_json().encode())
    return Stored()


def cut_into_parts(bench: Workbench, started: float) -> Partitioned | None:
    """Leaves each part's files in the job's folder. None for a model that is wholly supported."""
    plan, loaded, root = bench.job.plan, bench.loaded, bench.store.layout.root
    assert plan.min_part_nodes is not None
    _begin_parsing(bench)
    folder = bench.new_scratch("parts")
    cut = split(bench.backend.trt, loaded.model, root, folder, profiles=plan.profiles, min_nodes=plan.min_part_nodes)
    if not cut.parts:
        return None
    data = {feed.role: bench.dataset(feed) for feed in plan.feeds()}
    options = loaded.request.options.model_copy(update={"target": part_target(plan.engine_target)})
    whole = Whole(loaded.model, root, options, loaded.keep_float, loaded.supplied_scales or None, **data)
    requests = part_requests(
        whole, cut.parts, lambda done: bench.journal.report(Progress(step="calibrate", fraction=done))
    )
    files: dict[str, FileDigest] = {}
    parts = [_move_in(saved, requests.get(saved.part.index), bench.folder, files) for saved in cut.parts]
    warnings = [request.warning for request in requests.values() if request.warning]
    return Partitioned(parts, files, warnings, round(time.monotonic() - started, 3))


def _begin_parsing(bench: Workbench) -> None:
    _ = bench.backend.device  # classic TensorRT parses only with a GPU
    bench.journal.report(Progress(step="analyse"))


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

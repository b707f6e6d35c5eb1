"""A job from end to end. It runs in a worker process, which loads the TensorRT that is installed now."""

import shutil
import time

import onnx_ir as ir

from trtcache.accuracy import Accuracy, GpuAccuracy
from trtcache.errors import InvalidModelError, InvalidOptionsError, TrtcacheError, UnsupportedOperatorError
from trtcache.keys import plan_build, plan_calibration
from trtcache.record import Progress
from trtcache.store import durable
from trtcache.store.entries import keeps_engine
from trtcache.store.layout import engine_name
from trtcache_service.build.boundary import Boundary
from trtcache_service.build.diagnosis.explanation import explain, without_verdict
from trtcache_service.build.engine_info import Structure, engine_info, inspected, logged
from trtcache_service.build.gpu.engine import LoadedEngine
from trtcache_service.build.gpu.trial import Trial
from trtcache_service.build.heap import prepare_heap
from trtcache_service.build.load import check_strictly
from trtcache_service.build.outcome import Outcome, Partitioned, Stored
from trtcache_service.build.partitioning import cut_into_parts, make_analysis
from trtcache_service.build.precision import AS_QUANTIZED, PrecisionSteps
from trtcache_service.build.saved_model import save_model
from trtcache_service.build.tensorrt.backend import Backend
from trtcache_service.build.tensorrt.builder import Builder, BuiltEngine
from trtcache_service.build.tensorrt.failures import NotBuiltError
from trtcache_service.build.workbench import Workbench

_NOTHING_LOWERED = Accuracy(checked=False, layers=0, layers_lowered=0)


def run_job(bench: Workbench, started: float, crash: TrtcacheError | None = None) -> Outcome | Partitioned | Stored:
    """What is to be published is left in the job's folder. With `crash`, TensorRT is known to crash on this job."""
    job = bench.job
    result = (
        _make_engine(bench, started, crash)
        if job.makes_engine
        else _make_table(bench)
        if job.makes_table
        else make_analysis(bench)
    )
    bench.journal.report(Progress(step="publish"))
    shutil.rmtree(bench.scratch)
    durable.sync_folder(bench.folder)  # the slow part of publishing, done before any lock is taken
    return result


def _make_table(bench: Workbench) -> Stored:
    request, plan, loaded = bench.job.request, bench.job.plan, bench.loaded
    assert plan.calibration is not None
    digests = bench.plugins.digests
    bench.confirm_key(
        lambda: plan_calibration(request, loaded.summary, loaded.selection, lambda: bench.targets, digests)
    )
    bench.fold()
    try:
        PrecisionSteps(bench).publish_table(plan.calibration)
    except NotBuiltError as failure:  # in TensorRT's own calibrator
        raise without_verdict(failure.error) from None
    return Stored()


def _make_engine(bench: Workbench, started: float, crash: TrtcacheError | None) -> Outcome | Partitioned | Stored:
    request, plan, plugins = bench.job.request, bench.job.plan, bench.plugins
    bench.confirm_key(
        lambda: plan_build(request, bench.loaded.summary, bench.targets, bench.loaded.selection, plugins.digests)
    )
    embedded = plugins.paths_to_embed() if plan.embeds_plugins else []
    bench.fold()
    if plan.min_part_nodes:
        if partitioned := cut_into_parts(bench, started):
            return partitioned
        check_strictly(bench.store, request)

    backend, loaded = bench.backend, bench.loaded
    boundary = Boundary.of(loaded.model, plan.builder)
    steps = PrecisionSteps(bench)
    try:
        calibration = steps.publish_table(plan.calibration) if plan.calibration else None
        is_lowered = plan.lowering or calibration
        lowered = steps.lower(plan.lowering or AS_QUANTIZED, bench.new_scratch("lowered")) if is_lowered else None
    except NotBuiltError as failure:  # in TensorRT's own calibrator
        return _after_failure(bench, started, failure, loaded.model)
    except (UnsupportedOperatorError, InvalidModelError, InvalidOptionsError) as error:
        # These ask for a change of precision or of data, which cannot help if TensorRT lacks an operator.
        return _after_failure(bench, started, NotBuiltError(error, ""), None)
    unformatted = lowered.model if lowered else loaded.model
    model = boundary.retyped(unformatted)

    if request.options.debug.save_model:
        bench.store.models.publish(plan.key, lambda folder: save_model(model, bench.store.layout.root, folder))
        if (entry := bench.store.whole_entry(plan.key)) and keeps_engine(entry):
            return Stored()

    engine = NotBuiltError(crash, "") if crash else _build(bench, model, boundary, embedded)
    if isinstance(engine, NotBuiltError):
        return _after_failure(bench, started, engine, unformatted)
    accuracy = lowered.accuracy if lowered else None
    if backend.choice.can_load:
        structure, on_gpu, gpu_warnings = _prove(bench, model, engine)
        accuracy = (accuracy or _NOTHING_LOWERED).model_copy(update={"gpu": on_gpu})
    else:
        structure, on_gpu, gpu_warnings = logged(plan, engine), None, _not_loaded(backend)
    needed_plugins = plugins.needed_by(loaded.model, embedded=bool(embedded)) if plan.plugins else []
    return Outcome(
        engine=engine.digest,
        info=engine_info(plan, structure, engine.memory, on_gpu, needed_plugins),
        calibration=calibration,
        accuracy=accuracy,
        warnings=(lowered.warnings if lowered else []) + engine.warnings + structure.warnings + gpu_warnings,
        seconds=round(time.monotonic() - started, 3),
    )


def _build(bench: Workbench, model: ir.Model, boundary: Boundary, embedded: list[str]) -> BuiltEngine | NotBuiltError:
    """The builder's memory, on the GPU too, is free again when this returns."""
    plan = bench.job.plan
    prepare_heap(sum(it.const_value.nbytes for it in model.graph.initializers.values() if it.const_value is not None))
    builder = Builder(bench.backend, for_dla=plan.builder.dla_core is not None)
    bench.journal.report(Progress(step="parse"))
    destination = bench.folder / engine_name(plan.key)
    try:
        builder.parse(model)
        builder.set_layouts(*boundary.layouts())
        return builder.build(plan, bench.loaded.summary.inputs, destination, embedded)
    except NotBuiltError as failure:
        destination.unlink(missing_ok=True)
        return failure.with_traceback(None)  # Its frames would keep the builder alive.


def _after_failure(bench: Workbench, started: float, failure: NotBuiltError, model: ir.Model | None) -> Partitioned:
    """Partition the model if that is allowed and helps. Otherwise raise an error that explains the failure."""
    bench.set_fallback(without_verdict(failure.error))
    if bench.job.plan.min_part_nodes and (partitioned := cut_into_parts(bench, started, has_failed=True)):
        return partitioned
    with bench.using_trials():
        bench.journal.report(Progress(step="analyse", phase="looking for the cause of a failure"))
        error = explain(bench, failure, model)
    raise error


def _prove(bench: Workbench, model: ir.Model, built: BuiltEngine) -> tuple[Structure, GpuAccuracy, list[str]]:
    """Load the engine, inspect it and run it."""
    backend, plan = bench.backend, bench.job.plan
    backend.journal.report(Progress(step="check", phase="on the GPU"))
    engine = LoadedEngine(backend, built, plan.builder, model)
    structure = inspected(plan, built, engine.inspect(), engine.io_tensors())
    trial = Trial(engine, plan, bench.loaded, backend.layout.root, backend.journal)
    accuracy = trial.run(bench.dataset(plan.check) if plan.check else None)
    if plan.builder.dla_core is not None and not any(layer["LayerType"] == "DLA" for layer in structure.layers):
        trial.warnings.append("No layer of this engine runs on the DLA: all fell back to the GPU.")
    return structure, accuracy, trial.warnings


def _not_loaded(backend: Backend) -> list[str]:
    if not backend.choice.gpus:  # as is usual with TensorRT-RTX; the info's `source` tells
        return []
    return [f"This engine is for {backend.choice.target.platform}, so it has not been loaded or run."]

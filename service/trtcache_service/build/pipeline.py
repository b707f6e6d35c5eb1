"""A job from end to end. It runs in a worker process, which loads the TensorRT that is installed now."""

import shutil
import time

import onnx_ir as ir

from trtcache.accuracy import Accuracy, GpuAccuracy
from trtcache.errors import InvalidModelError, InvalidOptionsError, TrtcacheError, UnsupportedOperatorError
from trtcache.keys.resolve import resolve_build, resolve_calibration
from trtcache.record import Progress
from trtcache.store.job import AlreadyStored, EngineResult, PartitionResult
from trtcache.store.names import engine_name
from trtcache.support import durable
from trtcache_service.build.diagnosis.explanation import as_unconfirmed, explain
from trtcache_service.build.diagnosis.profile_bounds import bound_warnings
from trtcache_service.build.model.io_casts import IoCasts
from trtcache_service.build.model.load import check_strictly
from trtcache_service.build.model.saved_model import save_model
from trtcache_service.build.process.memory import prepare_heap
from trtcache_service.build.steps.context import BuildContext
from trtcache_service.build.steps.engine_info import Structure, engine_info, inspected, logged, unused_type_warnings
from trtcache_service.build.steps.gpu_check import GpuCheck
from trtcache_service.build.steps.output_comparison import compare_outputs
from trtcache_service.build.steps.partitioning import cut_into_parts, make_analysis
from trtcache_service.build.steps.precision import AS_QUANTIZED, PrecisionSteps
from trtcache_service.build.tensorrt.backend import Backend
from trtcache_service.build.tensorrt.builder import Builder, BuiltEngine
from trtcache_service.build.tensorrt.failures import NotBuiltError
from trtcache_service.build.tensorrt.loaded_engine import LoadedEngine

_NOTHING_LOWERED = Accuracy(checked=False, layers=0, layers_lowered=0)


def run_job(
    context: BuildContext, started: float, crash: TrtcacheError | None = None
) -> EngineResult | PartitionResult | AlreadyStored:
    """Run the job, and leave the files to publish in its folder.

    `crash` is the error of an earlier attempt that crashed TensorRT.
    """
    job = context.job
    result = (
        _make_engine(context, started, crash)
        if job.kind == "engine"
        else _make_table(context)
        if job.kind == "table"
        else compare_outputs(context)
        if job.kind == "comparison"
        else make_analysis(context)
    )
    context.log.report(Progress(step="publish"))
    shutil.rmtree(context.scratch)
    durable.sync_folder(context.folder)  # the slow part of publishing, done before any lock is taken
    return result


def _make_table(context: BuildContext) -> AlreadyStored:
    request, spec, loaded = context.job.request, context.job.spec, context.loaded
    assert spec.calibration is not None
    digests = context.plugins.digests
    context.confirm_key(
        lambda: resolve_calibration(request, loaded.summary, loaded.selection, lambda: context.targets, digests)
    )
    context.fold()
    try:
        PrecisionSteps(context).publish_table(spec.calibration)
    except NotBuiltError as failure:  # in TensorRT's own calibrator
        raise as_unconfirmed(failure.error) from None
    return AlreadyStored()


def _make_engine(
    context: BuildContext, started: float, crash: TrtcacheError | None
) -> EngineResult | PartitionResult | AlreadyStored:
    request, spec, plugins = context.job.request, context.job.spec, context.plugins
    context.confirm_key(
        lambda: resolve_build(
            request, context.loaded.summary, context.targets, context.loaded.selection, plugins.digests
        )
    )
    embedded = plugins.paths_to_embed() if spec.embeds_plugins else []
    context.fold()
    if spec.min_part_nodes:
        if partitioned := cut_into_parts(context, started):
            return partitioned
        check_strictly(context.store, request)

    backend, loaded = context.backend, context.loaded
    io_casts = IoCasts.of(loaded.model, spec.builder)
    steps = PrecisionSteps(context)
    try:
        calibration = steps.publish_table(spec.calibration) if spec.calibration else None
        is_lowered = spec.lowering or calibration
        lowered = steps.lower(spec.lowering or AS_QUANTIZED, context.new_scratch("lowered")) if is_lowered else None
    except NotBuiltError as failure:  # in TensorRT's own calibrator
        return _after_failure(context, started, failure, loaded.model)
    except (UnsupportedOperatorError, InvalidModelError, InvalidOptionsError) as error:
        # These errors advise another precision or other data, which cannot help if TensorRT lacks an operator.
        return _after_failure(context, started, NotBuiltError(error, ""), None)
    unformatted = lowered.model if lowered else loaded.model
    model = io_casts.retyped(unformatted)

    if request.options.debug.save_model:
        context.store.models.publish(spec.key, lambda folder: save_model(model, context.store.root, folder))
        if (entry := context.store.entries.get(spec.key)) and entry.keeps_engine:
            return AlreadyStored()

    engine = NotBuiltError(crash, "") if crash else _build(context, model, io_casts, embedded)
    if isinstance(engine, NotBuiltError):
        return _after_failure(context, started, engine, unformatted)
    accuracy = lowered.accuracy if lowered else None
    if backend.choice.can_load:
        structure, on_gpu, gpu_warnings = _check_on_gpu(context, model, engine)
        accuracy = (accuracy or _NOTHING_LOWERED).model_copy(update={"gpu": on_gpu})
    else:
        structure, on_gpu, gpu_warnings = logged(spec, engine), None, _not_loaded(backend)
    needed_plugins = plugins.needed_by(loaded.model, embedded=bool(embedded)) if spec.plugins else []
    warnings = [*lowered.warnings, *unused_type_warnings(spec, structure)] if lowered else []
    return EngineResult(
        engine=engine.digest,
        info=engine_info(spec, structure, engine.memory, on_gpu, needed_plugins),
        calibration=calibration,
        accuracy=accuracy,
        warnings=warnings + bound_warnings(context, engine.profile_warnings) + structure.warnings + gpu_warnings,
        seconds=round(time.monotonic() - started, 3),
    )


def _build(
    context: BuildContext, model: ir.Model, io_casts: IoCasts, embedded: list[str]
) -> BuiltEngine | NotBuiltError:
    """The builder's memory, on the GPU too, is free again when this returns."""
    spec = context.job.spec
    prepare_heap(sum(it.const_value.nbytes for it in model.graph.initializers.values() if it.const_value is not None))
    builder = Builder(context.backend, for_dla=spec.builder.dla_core is not None)
    context.log.report(Progress(step="parse"))
    destination = context.folder / engine_name(spec.key)
    try:
        builder.parse(model)
        builder.set_layouts(*io_casts.layouts())
        return builder.build(spec, context.loaded.summary.inputs, destination, embedded)
    except NotBuiltError as failure:
        destination.unlink(missing_ok=True)
        return failure.with_traceback(None)  # Its frames would keep the builder alive.


def _after_failure(
    context: BuildContext, started: float, failure: NotBuiltError, model: ir.Model | None
) -> PartitionResult:
    """Partition the model if that is allowed and helps. Otherwise raise an error that explains the failure."""
    context.set_fallback(as_unconfirmed(failure.error))
    if context.job.spec.min_part_nodes and (partitioned := cut_into_parts(context, started, has_failed=True)):
        return partitioned
    with context.using_trials():
        context.log.report(Progress(step="analyse", phase="looking for the cause of a failure"))
        error = explain(context, failure, model)
    raise error


def _check_on_gpu(
    context: BuildContext, model: ir.Model, built: BuiltEngine
) -> tuple[Structure, GpuAccuracy, list[str]]:
    """Load the engine, inspect it and run it."""
    backend, spec = context.backend, context.job.spec
    backend.log.report(Progress(step="check", phase="on the GPU"))
    engine = LoadedEngine(backend, built, spec.builder, model)
    structure = inspected(spec, built, engine.inspect(), engine.io_tensors())
    check = GpuCheck(engine, spec, context.loaded, backend.store.root, backend.log)
    accuracy = check.run(context.dataset(spec.check) if spec.check else None)
    if spec.builder.dla_core is not None and not any(layer["LayerType"] == "DLA" for layer in structure.layers):
        check.warnings.append("No layer of this engine runs on the DLA: all fell back to the GPU.")
    return structure, accuracy, check.warnings


def _not_loaded(backend: Backend) -> list[str]:
    if not backend.choice.gpus:  # This is normal for TensorRT-RTX, and the info's `source` shows it.
        return []
    return [f"This engine is for {backend.choice.target.platform}, so it has not been loaded or run."]

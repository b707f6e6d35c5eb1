"""Resolving a request against its model and the available targets, into a build spec and its key.

Key parts are a released format. Anything that has no effect, or equals its default, stays out of them.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal

from blake3 import blake3

from trtcache.capabilities import BACKENDS, Feature
from trtcache.errors import CalibrationRequiredError, InvalidOptionsError, TargetUnavailableError
from trtcache.graph.summary import ModelSummary, Selection
from trtcache.io_formats import IoFormat, resolve_formats, without_needless_entries
from trtcache.keys.dimensions import inner_names
from trtcache.keys.profiles import normalise_profiles, untied_axes
from trtcache.keys.specs import (
    NATIVE,
    SCALES_FROM_MODEL,
    SCALES_SUPPLIED,
    BuildSpec,
    CalibrationSpec,
    ComparisonSpec,
    DataSpec,
    LoweringSpec,
    PluginDigests,
    StatisticsSpec,
)
from trtcache.options import AccuracyOptions, BuilderOptions, CalibrationOptions, DimRange
from trtcache.precisions import PRECISIONS, in_table_order
from trtcache.request import BuildRequest
from trtcache.support.checksums import canonical_json
from trtcache.target import WINDOWS, AvailableTarget, Choice, choose

# Raise a version when its step gives a different result for the same input. It is only in keys that use the step.
CALIBRATION_VERSION = 1
LOWERING_VERSION = 1
# Version 2 of these steps counts only for the requests whose result it changed, so that all others keep their keys.
CALIBRATION_VERSION_WITH_BRANCHES = 2
LOWERING_VERSION_WITH_FITTING = 2
FOLDING_VERSION = 1
PARTITION_VERSION = 1
COMPARISON_VERSION = 2
ANALYSIS_VERSION = 2

_NOTHING_SELECTED = Selection()
_NO_PLUGINS = PluginDigests()
_STRIPPED = (
    "This engine holds no weights. Before it can run, refit it from the ONNX that TensorRT was given, which "
    "debug.save_model keeps."
)


def resolve_build(
    request: BuildRequest,
    model: ModelSummary,
    available: AvailableTarget | Sequence[AvailableTarget],
    selection: Selection = _NOTHING_SELECTED,
    plugins: PluginDigests = _NO_PLUGINS,
) -> BuildSpec:
    types = _number_types(request, model)
    sources = [available] if isinstance(available, AvailableTarget) else available
    choice = choose(sources, request.options.target, types or ())
    builder = _effective_builder_options(request, model, choice)
    dims = {name: DimRange(*sizes) for name, sizes in request.options.dims.items()}
    inner_dims = {name: dims.pop(name) for name in inner_names(dims, model.inputs)} if request.options.partition else {}
    profiles = normalise_profiles(request.options.profiles, model.inputs, dims)
    options = request.options.model_copy(update={"builder": builder}).keyed_as_written()
    if profiles:
        options["profiles"] = [{name: it.model_dump() for name, it in profile.items()} for profile in profiles]
    if inner_dims:
        options["dims"] = {name: list(sizes) for name, sizes in inner_dims.items()}
    if untied := untied_axes(profiles, model.inputs):
        options["untied_axes"] = untied
    if embeds_plugins := request.options.embed_plugins and bool(plugins.engine):
        options["embed_plugins"] = True
        if (platform := request.options.target.platform) not in (None, choice.target.platform):
            raise TargetUnavailableError(
                f"An engine with embedded plugins loads only on {choice.target.platform}, not on {platform}. Leave "
                "embed_plugins out, and load that platform's own build of each plugin there."
            )
    if request.options.fold_constants:
        options["fold_constants"] = FOLDING_VERSION
    if min_part_nodes := request.options.partition_min_nodes if request.options.partition else None:
        options["partition"] = {"version": PARTITION_VERSION, "min_nodes": min_part_nodes}
    parts = {"graph_hash": model.graph_hash, "target": choice.target.model_dump(), "options": options}
    if plugins.engine:
        parts["plugins"] = plugins.engine
    # Weights are given to a refittable engine by name, and parts are wired by name.
    if builder.refit or builder.strip_weights or min_part_nodes:
        parts["names"] = {"tensors": model.tensor_names, "nodes": model.node_names}

    precision = "int8" if model.has_int8_qdq else request.options.precision
    calibration = None
    if model.has_int8_qdq or (PRECISIONS[precision].needs_calibration and not _came_quantized(request, model)):
        calibration = _calibration_spec(request, model, selection, plugins, lambda: choice, precision)
    if lowering := _lowering_spec(request, model, selection, plugins):
        options["precision"] = lowering.precision
        parts["lowering"] = _lowering_parts(lowering, request, model, selection)
        if calibration and PRECISIONS[lowering.precision].needs_calibration:
            # Tensor names are in the table's key, but they do not change the engine.
            names = ("graph_hash", "tensor_names")
            parts["calibration"] = {name: part for name, part in calibration.key_parts.items() if name not in names}

    check = lowering.check if lowering else None
    # A backend that can build without a GPU must give the same key with one, so its GPU check reads no data.
    if not lowering and choice.can_load and BACKENDS[choice.target.backend].needs_gpu:
        check = _data_spec("validation_data", request, model)
        if check:
            parts["accuracy"] = check.key_parts() | request.options.accuracy.model_dump(exclude_defaults=True)

    return BuildSpec(
        key=_key("engine", parts),
        key_parts=parts,
        **_common_fields(request, model, plugins),
        embeds_plugins=embeds_plugins,
        min_part_nodes=min_part_nodes,
        precision=precision,
        number_types=types,
        target=choice.target,
        profiles=profiles,
        inner_dims=inner_dims,
        builder=builder,
        calibration=calibration,
        lowering=lowering,
        check=check,
        limits=request.options.accuracy if check else AccuracyOptions(),
        warnings=[*model.warnings, *([_STRIPPED] if builder.strip_weights else [])],
    )


def resolve_calibration(
    request: BuildRequest,
    model: ModelSummary,
    selection: Selection = _NOTHING_SELECTED,
    targets: Callable[[], Sequence[AvailableTarget]] = tuple,
    plugins: PluginDigests = _NO_PLUGINS,
) -> BuildSpec:
    """The spec of a job that makes only a calibration table. `targets` is called only for native calibration."""
    calibration = _calibration_spec(
        request, model, selection, plugins, lambda: choose(targets(), request.options.target), "int8"
    )
    return BuildSpec(
        key=calibration.key,
        key_parts=calibration.key_parts,
        **_common_fields(request, model, plugins),
        precision="int8",
        target=None,
        calibration=calibration,
    )


def resolve_analysis(
    request: BuildRequest, model: ModelSummary, available: Sequence[AvailableTarget], plugins: PluginDigests
) -> BuildSpec:
    """The spec of a job that finds out which nodes TensorRT supports."""
    parts = _named_graph(request, model, _NO_PLUGINS) | {
        "version": ANALYSIS_VERSION,
        "node_names": model.node_names,
        "plugins": plugins.engine,
        "target": choose(available, request.options.target).target.model_dump(),
    }
    common = _common_fields(request, model, plugins)
    return BuildSpec(
        key=_key("analysis", parts), key_parts=parts, **common, precision="fp32", target=None, calibration=None
    )


def resolve_comparison(
    request: BuildRequest, model: ModelSummary, comparison: ComparisonSpec, builds: list[str], plugins: PluginDigests
) -> BuildSpec:
    """The spec of a job that compares two entries on the request's data. `builds` tells each build of a key apart."""
    check = _data_spec("validation_data", request, model)
    assert check is not None
    parts = {"version": COMPARISON_VERSION, "keys": list(comparison.keys), "builds": builds} | check.key_parts()
    return BuildSpec(
        key=_key("comparison", parts),
        key_parts=parts,
        **_common_fields(request, model, plugins),
        precision="fp32",
        target=None,
        calibration=None,
        check=check,
        comparison=comparison,
    )


def _common_fields(request: BuildRequest, model: ModelSummary, plugins: PluginDigests) -> dict[str, Any]:
    inputs = [(it.name, it.dtype, it.shape and len(it.shape)) for it in model.inputs]
    return {
        "graph_hash": model.graph_hash,
        "tensor_names": model.tensor_names,
        "node_names": model.node_names,
        "structure": model.structure,
        "interface": blake3(canonical_json(inputs)).hexdigest(),
        "plugins": plugins.engine,
        "folds": request.options.fold_constants,
    }


def _number_types(request: BuildRequest, model: ModelSummary) -> tuple[str, ...] | None:
    if model.number_types is None:
        return None
    removed = {"bf16"} if _widens_bf16(request, model) and model.fp16_removes_bf16 else set()
    return in_table_order([*(set(model.number_types) - removed), *_requested_types(request)])


def _widens_bf16(request: BuildRequest, model: ModelSummary) -> bool:
    return request.options.precision == "fp16" and "bf16" in (model.number_types or ())


def _requested_types(request: BuildRequest) -> list[str | None]:
    builder = request.options.builder
    formats = [*builder.input_formats.values(), *builder.output_formats.values()]
    return [request.options.precision, *(IoFormat.parse(text).dtype for text in formats)]


def _effective_builder_options(request: BuildRequest, model: ModelSummary, choice: Choice) -> BuilderOptions:
    """Refuse the options that this TensorRT lacks, and reset the options that have no effect to their defaults."""
    builder = request.options.builder.without_lacking(choice.has)
    choice.require(PRECISIONS[request.options.precision].requirement)
    for name, requirement in builder.requirements().items():
        if not builder.is_default(name):
            choice.require(requirement)
    if builder.dla_core is not None and builder.dla_core >= (cores := min(gpu.dla_cores for gpu in choice.gpus)):
        raise InvalidOptionsError(
            f"builder.dla_core is {builder.dla_core}, but {choice.gpus[0].name} has {cores} DLA cores, which count "
            "from 0. Leave the option out, or use a service on a Jetson AGX Orin."
        )
    dtypes = {it.name: it.dtype for it in model.inputs}
    inputs = resolve_formats(builder.input_formats, dtypes, "builder.input_formats")
    holds_lean_runtime = builder.version_compatible and choice.target.platform != WINDOWS
    effective = {
        "exclude_lean_runtime": builder.exclude_lean_runtime and holds_lean_runtime,
        "gpu_fallback": builder.gpu_fallback and builder.dla_core is not None,
        "input_formats": {name: str(it) for name, it in inputs.items()},
        # Only the worker knows the outputs, so their formats are keyed as written.
        "output_formats": without_needless_entries(builder.output_formats),
    }
    return builder.model_copy(update=effective)


def _lowered_precision(request: BuildRequest, model: ModelSummary, remainder: str) -> str:
    """The precision that trtcache must convert the model to. `fp32` means no conversion."""
    if _came_quantized(request, model):
        return remainder
    return str(request.options.precision)


def _came_quantized(request: BuildRequest, model: ModelSummary) -> bool:
    """Whether the request asks for a quantized precision that the model already has."""
    precision = request.options.precision
    if not PRECISIONS[precision].is_quantized:
        return False
    if model.has_int8_qdq and precision != "int8" and precision not in (model.number_types or ()):
        raise InvalidOptionsError(
            f"This model already has INT8 Q/DQ nodes, so it cannot be quantized to {precision.upper()}. Send the float "
            "model, or use precision int8."
        )
    return model.has_int8_qdq or precision in (model.number_types or ())


def _calibration_spec(
    request: BuildRequest,
    model: ModelSummary,
    selection: Selection,
    plugins: PluginDigests,
    choice: Callable[[], Choice],
    precision: str,
) -> CalibrationSpec:
    options = request.options.calibration
    graph = _named_graph(request, model, plugins)
    statistics = native = None
    recipe: dict[str, Any]
    if model.has_int8_qdq:
        recipe = {"method": SCALES_FROM_MODEL}
    elif selection.table:
        recipe = {"method": SCALES_SUPPLIED, "scales": selection.table.scales}
    elif feed := _data_spec("calibration_data", request, model):
        recipe = {"method": options.method} | feed.key_parts()
        if options.method == NATIVE:
            (chosen := choice()).require(Feature.NATIVE_CALIBRATION)
            native, recipe["calibrator"] = feed, chosen.only_source().own().model_dump()
            recipe |= {"plugins": plugins.engine} if plugins.engine else {}
        else:
            graph = _calibrated_graph(request, model, plugins)
            statistics = _statistics_spec(feed, graph)
        if options.method == "percentile" and options.percentile != CalibrationOptions().percentile:
            recipe["percentile"] = options.percentile
    else:
        raise CalibrationRequiredError(
            f"{precision.upper()} needs scales, and this model has no {precision.upper()} Q/DQ nodes. Send "
            "calibration_data (a .npy, a .npz by input name, or a zip of those or of images) or a calibration_table. "
            "Scales are never invented."
        )
    parts = graph | recipe
    return CalibrationSpec(
        key=_key("calibration", parts),
        key_parts=parts,
        method=recipe["method"],
        percentile=options.percentile,
        statistics=statistics,
        native=native,
    )


def _statistics_spec(feed: DataSpec, graph: dict[str, Any]) -> StatisticsSpec:
    return StatisticsSpec(key=_key("statistics", graph | feed.key_parts()), feed=feed)


def _named_graph(request: BuildRequest, model: ModelSummary, plugins: PluginDigests) -> dict[str, Any]:
    """The key parts that identify the graph, with its tensor names, as ONNX Runtime runs it for calibration."""
    parts = {"graph_hash": model.graph_hash, "tensor_names": model.tensor_names, "version": CALIBRATION_VERSION}
    if request.options.fold_constants:
        parts["fold_constants"] = FOLDING_VERSION
    if plugins.calibration:
        parts["operator_libraries"] = plugins.calibration
    return parts


def _calibrated_graph(request: BuildRequest, model: ModelSummary, plugins: PluginDigests) -> dict[str, Any]:
    """As `_named_graph`, for statistics that trtcache collects itself. These include the tensors in If branches."""
    version = CALIBRATION_VERSION_WITH_BRANCHES if model.has_layers_in_branches else CALIBRATION_VERSION
    return _named_graph(request, model, plugins) | {"version": version}


def _lowering_spec(
    request: BuildRequest, model: ModelSummary, selection: Selection, plugins: PluginDigests
) -> LoweringSpec | None:
    options = request.options
    calibration, validation = (
        _data_spec("calibration_data", request, model),
        _data_spec("validation_data", request, model),
    )
    seen = calibration or validation
    remainder = options.resolved_remainder(has_data=seen is not None)
    row = PRECISIONS[_lowered_precision(request, model, remainder)]
    has_reference = bool(request.reference_model and seen)
    if has_reference and options.partition:
        raise InvalidOptionsError(
            "A partitioned model cannot be checked against reference_model. Leave one of them out."
        )
    if row.name == "fp32" and not has_reference:
        return None
    remainder = remainder if row.is_quantized else "fp32"
    needs_ranges = row.can_overflow or PRECISIONS[remainder].can_overflow
    fit = seen if row.is_quantized else None
    return LoweringSpec(
        precision=row.name,
        widens_bf16=_widens_bf16(request, model),
        remainder=remainder,
        ranges=_statistics_spec(seen, _calibrated_graph(request, model, plugins)) if seen and needs_ranges else None,
        check=validation or calibration,
        limits=options.accuracy,
        fit=fit,
        smoothing=options.quantization.smoothing and fit is not None and selection.table is None,
        block_size=options.quantization.block_size,
        has_reference=has_reference,
        keep_float=list(selection.keep_float_names),
    )


def _lowering_version(lowering: LoweringSpec, model: ModelSummary) -> int:
    quantizes = PRECISIONS[lowering.precision].is_quantized
    casts_scales = model.has_negative_int4_scales and "fp16" in (lowering.precision, lowering.remainder)
    has_changed = lowering.check or casts_scales or (quantizes and model.has_layers_in_branches)
    return LOWERING_VERSION_WITH_FITTING if has_changed else LOWERING_VERSION


def _lowering_parts(
    lowering: LoweringSpec, request: BuildRequest, model: ModelSummary, selection: Selection
) -> dict[str, Any]:
    parts: dict[str, Any] = {"version": _lowering_version(lowering, model)}
    if lowering.remainder != "fp32":
        parts["remainder"] = lowering.remainder
    if lowering.widens_bf16:
        parts["widens_bf16"] = True
    if selection.keep_float:
        parts["keep_float"] = list(selection.keep_float)
    if lowering.ranges:
        parts["ranges"] = lowering.ranges.feed.key_parts()
    if lowering.check:
        parts["accuracy"] = lowering.check.key_parts() | lowering.limits.model_dump(exclude_defaults=True)
    if lowering.fit:
        parts["fit"] = lowering.fit.key_parts()
        if not lowering.smoothing and selection.table is None:
            parts["smoothing"] = False
    if PRECISIONS[lowering.precision].is_weights_only:
        parts["block_size"] = lowering.block_size
    if lowering.has_reference:
        # Only the worker knows which of the files belong to the reference.
        parts["reference_model"] = {"model": request.reference_model, "external_data": request.external_data}
    return parts


def _data_spec(
    role: Literal["calibration_data", "validation_data"], request: BuildRequest, model: ModelSummary
) -> DataSpec | None:
    if (data := getattr(request, role)) is None:
        return None
    options = request.options.calibration
    has_dynamic_batch = any(it.shape is None or (it.shape and not isinstance(it.shape[0], int)) for it in model.inputs)
    batch_size = options.batch_size if has_dynamic_batch else 1
    return DataSpec(role=role, data=data, batch_size=batch_size, preprocess=options.preprocess)


def _key(kind: str, parts: dict[str, Any]) -> str:
    return blake3(canonical_json({f"trtcache-{kind}-key": parts})).hexdigest()

"""Build options as callers write them.

Never change a default. A key leaves out every option that has its default value, so a new default would give the old
key to a different engine.

Every option is in the key unless its field is marked `NotInKey`, with the reason.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    StringConstraints,
    ValidationInfo,
    field_validator,
    model_validator,
)

from trtcache.capabilities import BACKENDS, CLASSIC, RTX, Feature, Need, Requirement
from trtcache.io_formats import EVERY_TENSOR, IoFormat
from trtcache.precisions import DEFAULT_MIN_COSINE, PRECISIONS, RequestedPrecision
from trtcache.preprocess import Preprocess
from trtcache.section import AnyCase, KeyedAs, NotInKey, Section

MAX_PROFILES = 64
DEFAULT_MIN_NODES = 3


def parse_capability(value: object) -> str:
    match = re.fullmatch(r"(?:sm_?)?([1-9][0-9]?)\.?([0-9])", str(value).strip().lower())
    if match is None:
        raise ValueError(f"{value!r} is not a compute capability; write it as 8.9, 89 or sm_89")
    return f"{match[1]}.{match[2]}"


def _capabilities(value: object) -> object:
    """Turn `8.9`, `89` or `sm_89`, alone or in a list, into a sorted list of strings such as `"8.9"`."""
    items = [] if value is None else value if isinstance(value, list | tuple) else [value]
    return sorted(set(map(parse_capability, items)), key=float)


def _not_a_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("give a whole number")
    return value


def _version(value: object) -> object:
    if isinstance(value, float):
        raise ValueError('as a number, 10.10 would be 10.1; write the version in quotes, as "1.7"')
    return value


def parse_platform(value: object) -> object:
    if not isinstance(value, str):
        return value
    name = re.sub(r"[-_/](amd64|x64|x86[-_]64)$", "-x86_64", value.strip().lower())
    return "windows-x86_64" if name == "windows" else re.sub(r"[-_/](arm64|aarch64)$", "-aarch64", name)


def _compatibility_level(value: object) -> object:
    """Accept trtexec's spellings too."""
    if not isinstance(value, str):
        return "none" if value is None else value
    name = value.strip().lower().replace("-", "_")
    return {"ampere+": "ampere_plus", "samecomputecapability": "same_compute_capability"}.get(name, name)


def _block_size(size: int) -> int:
    if size not in (16, 32, 64, 128):
        raise ValueError("give 16, 32, 64 or 128")
    return size


def _by_tensor(value: object) -> object:
    return {EVERY_TENSOR: value} if isinstance(value, str) else value


_Formats = Annotated[
    dict[str, Annotated[str, AfterValidator(lambda text: str(IoFormat.parse(text)))]],
    BeforeValidator(_by_tensor, json_schema_input_type=dict[str, str] | str),
]
Precision = Annotated[RequestedPrecision, AnyCase]
BackendName: Any = Literal[tuple(BACKENDS)]
_Dims = list[Annotated[int, Field(ge=-(2**63), lt=2**63), BeforeValidator(_not_a_bool)]]
_IN_TABLE, _IN_TARGET, _IN_LOWERING = KeyedAs("calibration"), KeyedAs("target"), KeyedAs("lowering")
_LabelName = Annotated[str, StringConstraints(min_length=1, max_length=128, pattern=r"^[^=]*$")]
_LabelValue = Annotated[str, StringConstraints(max_length=1024)]


class ShapeRange(Section):
    """The range of shapes of one input. For an input that is a shape tensor, the range of its values."""

    min: _Dims = Field(description="The smallest shape.")
    opt: _Dims | None = Field(None, description="The shape that the engine is tuned for. Default: `max`.")
    max: _Dims = Field(description="The largest shape.")

    @property
    def optimum(self) -> list[int]:
        return self.max if self.opt is None else self.opt

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if not len(self.min) == len(self.optimum) == len(self.max):
            raise ValueError("min, opt and max differ in length; give each a number for every axis")
        for axis, (low, best, high) in enumerate(zip(self.min, self.optimum, self.max, strict=True)):
            if not low <= best <= high:
                raise ValueError(f"axis {axis} has min {low}, opt {best} and max {high}; make min <= opt <= max")
        return self


def _as_range(value: object) -> object:
    return {"min": value, "max": value} if isinstance(value, list) else value


Profile = dict[str, Annotated[ShapeRange, BeforeValidator(_as_range, json_schema_input_type=ShapeRange | list[int])]]


class DimRange(NamedTuple):
    """The sizes of one named dimension."""

    min: int
    opt: int
    max: int


def _as_list(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


def _three_sizes(sizes: list[int]) -> list[int]:
    if not 1 <= len(sizes) <= 3:
        raise ValueError("give one size, or min and max, or min, opt and max")
    low, best, high = sizes[0], sizes[len(sizes) // 2], sizes[-1]
    if not 0 <= low <= best <= high:
        raise ValueError(f"it has min {low}, opt {best} and max {high}; make 0 <= min <= opt <= max")
    return [low, best, high]


_Sizes = Annotated[
    _Dims, AfterValidator(_three_sizes), BeforeValidator(_as_list, json_schema_input_type=list[int] | int)
]


class CalibrationOptions(Section):
    method: Annotated[Literal["minmax", "entropy", "percentile", "mse", "native"], AnyCase, _IN_TABLE] = Field(
        "entropy",
        description="How each tensor's range is chosen from its values. `native` uses TensorRT 10's own calibrator.",
    )
    percentile: Annotated[float, _IN_TABLE] = Field(
        99.99, gt=0, le=100, description="With the method `percentile`: the percentage of values that the range covers."
    )
    batch_size: Annotated[int, _IN_TABLE] = Field(
        1, ge=1, le=65536, description="Samples in each run of the model, if an input's first axis is dynamic."
    )
    preprocess: Annotated[Preprocess, _IN_TABLE] = Field(
        Preprocess(), description="How images in the calibration and validation data become the model's input."
    )


class QuantizationOptions(Section):
    smoothing: Annotated[bool, _IN_LOWERING] = Field(
        True,
        description="Move activation outliers into the weights, for each layer where that measures better on the "
        "calibration data. If false, activations get exactly the scales of the calibration table.",
    )
    block_size: Annotated[int, AfterValidator(_block_size), BeforeValidator(_not_a_bool), _IN_LOWERING] = Field(
        64, description="With `int4`: how many weights share a scale. One of 16, 32, 64 and 128."
    )


class AccuracyOptions(Section):
    min_cosine: float | None = Field(
        DEFAULT_MIN_COSINE,
        ge=-1,
        le=1,
        description="The lowest cosine similarity allowed between each output and the original model's. For `int4` "
        "the default is 0.95.",
    )
    min_top1_agreement: float | None = Field(
        None,
        ge=0,
        le=1,
        description="The lowest share of samples or tokens whose top class must match the original model's.",
    )
    on_miss: Annotated[Literal["repair", "fail", "warn"], AnyCase] = Field(
        "repair",
        description="What to do if a limit is not met. `repair` tries better weights and then keeps the most "
        "sensitive layers in higher precision, `fail` refuses the build, and `warn` builds it with a warning.",
    )

    def for_precision(self, precision: str) -> Self:
        """These limits, with the precision's own default in place of a `min_cosine` that the caller left out."""
        default = PRECISIONS[precision].min_cosine
        if "min_cosine" in self.model_fields_set or self.min_cosine == default:
            return self
        limits = self.model_copy(update={"min_cosine": default})
        limits.model_fields_set.remove("min_cosine")  # It must still count as left out if the precision changes.
        return limits


class TargetOptions(Section):
    """Where the engine must load. A field that is left out takes the value of the machine that builds."""

    backend: Annotated[BackendName | None, AnyCase, _IN_TARGET] = Field(
        None, description="The runtime that will load the engine: TensorRT-RTX, or classic TensorRT."
    )
    compute_capability: Annotated[list[str], BeforeValidator(_capabilities), _IN_TARGET] = Field(
        [], description="The compute capabilities of the GPUs that will run the engine, such as `8.9`."
    )
    platform: Annotated[str | None, BeforeValidator(parse_platform), _IN_TARGET] = Field(
        None, description="The operating system and CPU that will load the engine, such as `windows-x86_64`."
    )
    version: Annotated[str | None, BeforeValidator(_version), _IN_TARGET] = Field(
        None, description="The TensorRT version that must build the engine, in full or as a prefix such as `10.16`."
    )
    gpu: Annotated[str | None, _IN_TARGET] = Field(
        None, description="Classic TensorRT only: the GPU model to build for, such as `L4`."
    )
    hardware_compatibility: Annotated[
        Literal["none", "same_compute_capability", "ampere_plus"], BeforeValidator(_compatibility_level), _IN_TARGET
    ] = Field("none", description="Classic TensorRT only: the other GPUs on which the engine must load too.")


@dataclass(frozen=True, eq=False)
class TensorRtSetting:
    """Marks a builder option with all that the builder, the capability check and `trtcache trtexec` need to know."""

    flag: str | None = None  # for a bool: the member of trt.BuilderFlag that it sets or clears
    attribute: str | None = None  # for a number: the attribute of trt.IBuilderConfig that it is assigned to
    enum: str | None = None  # for a number that TensorRT takes as an enum: the enum's name
    preview: str | None = None  # for a bool: the member of trt.PreviewFeature that it turns on
    is_tuning: bool = False  # It affects only speed, so a TensorRT that lacks it builds without it, with a warning.
    trtexec: tuple[str, ...] = ()  # trtexec's flags, which give the number, or give a bool the opposite of its default
    needs: Mapping[str, Need] | None = None  # for any value but the default; None if every TensorRT has the option
    remark: str = ""  # a sentence to add to the refusal


def _tuning(attribute: str, trtexec: str, classic: str, **more: Any) -> TensorRtSetting:
    """A setting of how classic TensorRT times its kernels. TensorRT-RTX times none."""
    return TensorRtSetting(
        attribute=attribute, trtexec=(trtexec,), needs={CLASSIC: Need(classic)}, is_tuning=True, **more
    )


# The libraries that TensorRT may take kernels from, and whether each is on by default. Only TensorRT 10 has the others.
TACTIC_SOURCES = {"edge_mask_convolutions": True, "jit_convolutions": True} | dict.fromkeys(
    ("cublas", "cublas_lt", "cudnn"), False
)


def _tactic_sources(text: str) -> str:
    """Sort a list such as `+cublas,-cudnn`, and drop the items that only repeat a default."""
    wanted: dict[str, bool] = {}
    for item in filter(None, text.lower().replace(" ", "").replace("cublaslt", "cublas_lt").split(",")):
        if item[0] not in "+-" or item[1:] not in TACTIC_SOURCES:
            raise ValueError(f"write + or - before each source, and choose from {', '.join(TACTIC_SOURCES)}")
        if wanted.setdefault(item[1:], item[0] == "+") != (item[0] == "+"):
            raise ValueError(f"{item[1:]} is turned both on and off")
    return ",".join("-+"[is_on] + name for name, is_on in sorted(wanted.items()) if is_on != TACTIC_SOURCES[name])


_REFIT_NEEDS = {CLASSIC: Need(), RTX: Need(gpu="7.5")}
_REFIT_REMARK = "TensorRT-RTX needs a GPU that the engine runs on for this, and pycuda to find it."


class BuilderOptions(Section):
    """Settings of TensorRT's builder."""

    # A new bool or int option is one field here. Its mark, its type and its description supply all other layers.
    optimization_level: Annotated[
        int, TensorRtSetting(attribute="builder_optimization_level", trtexec=("--builderOptimizationLevel",))
    ] = Field(3, ge=0, le=5, description="From 0 to 5. At a higher level TensorRT searches longer for fast kernels.")
    workspace_mib: int | None = Field(
        None, ge=0, le=2**30, description="The most scratch memory that the engine may use on the GPU, in MiB."
    )
    tactic_shared_memory: Annotated[int | None, BeforeValidator(_not_a_bool)] = Field(
        None, ge=0, lt=2**63, description="The most shared memory that a kernel may use on the GPU, in bytes."
    )
    tf32: Annotated[bool, TensorRtSetting(flag="TF32", trtexec=("--noTF32",))] = Field(
        True, description="Let FP32 convolutions and matrix products round their inputs to TF32, which is faster."
    )
    sparsity: Annotated[bool, TensorRtSetting(flag="SPARSE_WEIGHTS", needs={CLASSIC: Need(gpu="8.0"), RTX: Need()})] = (
        Field(False, description="Use sparse kernels for weights that already have the 2:4 pattern of zeros.")
    )
    version_compatible: Annotated[
        bool,
        TensorRtSetting(flag="VERSION_COMPATIBLE", trtexec=("--versionCompatible", "--vc"), needs={CLASSIC: Need()}),
    ] = Field(False, description="Make the engine load in later releases of TensorRT too.")
    exclude_lean_runtime: Annotated[
        bool, TensorRtSetting(flag="EXCLUDE_LEAN_RUNTIME", trtexec=("--excludeLeanRuntime",))
    ] = Field(False, description="Leave the lean runtime out of a version-compatible engine.")
    refit: Annotated[
        bool,
        TensorRtSetting(
            flag="REFIT", trtexec=("--refit", "--stripAllWeights"), needs=_REFIT_NEEDS, remark=_REFIT_REMARK
        ),
    ] = Field(False, description="Allow the engine's weights to be replaced after it is loaded.")
    strip_weights: Annotated[
        bool,
        TensorRtSetting(
            flag="STRIP_PLAN",
            trtexec=("--stripWeights", "--weightless", "--stripAllWeights"),
            needs=_REFIT_NEEDS,
            remark=_REFIT_REMARK,
        ),
    ] = Field(False, description="Leave the weights out of the engine. It must be refitted with them before it runs.")
    weight_streaming: Annotated[
        bool,
        TensorRtSetting(
            flag="WEIGHT_STREAMING", trtexec=("--allowWeightStreaming",), needs={CLASSIC: Need("10.1"), RTX: Need()}
        ),
    ] = Field(False, description="Allow weights to stay in host memory, and be copied to the GPU as the engine runs.")
    dla_core: Annotated[
        int | None,
        BeforeValidator(_not_a_bool),
        TensorRtSetting(
            attribute="DLA_core", trtexec=("--useDLACore",), needs=Feature.DLA.needs, remark=Feature.DLA.remark
        ),
    ] = Field(None, ge=0, le=255, description="Build for this core of a Jetson's deep learning accelerator (DLA).")
    gpu_fallback: Annotated[bool, TensorRtSetting(flag="GPU_FALLBACK", trtexec=("--allowGPUFallback",))] = Field(
        False, description="In a build for the DLA, run the layers that the DLA lacks on the GPU."
    )
    max_aux_streams: Annotated[
        int | None,
        BeforeValidator(_not_a_bool),
        TensorRtSetting(attribute="max_aux_streams", trtexec=("--maxAuxStreams",)),
    ] = Field(None, ge=0, lt=2**31, description="The most extra CUDA streams on which the engine runs layers at once.")
    tactic_sources: Annotated[str, AfterValidator(_tactic_sources)] = Field(
        "", description="Sources of kernels to turn on or off, such as `+cublas,-jit_convolutions`."
    )
    max_tactics: Annotated[int | None, _tuning("max_num_tactics", "--maxTactics", "10.6")] = Field(
        None, ge=1, lt=2**31, description="The most kernels that TensorRT times for each layer."
    )
    tiling_optimization_level: Annotated[
        int | None,
        AfterValidator(lambda level: level or None),
        _tuning("tiling_optimization_level", "--tilingOptimizationLevel", "10.8", enum="TilingOptimizationLevel"),
    ] = Field(
        None, ge=0, le=3, description="From 0 to 3. At a higher level TensorRT searches longer for a fast tiling."
    )
    l2_limit_for_tiling: Annotated[int | None, _tuning("l2_limit_for_tiling", "--l2LimitForTiling", "10.8")] = Field(
        None, ge=0, lt=2**63, description="The bytes of the GPU's L2 cache that tiling may count on."
    )
    direct_io: Annotated[bool, TensorRtSetting(flag="DIRECT_IO", trtexec=("--directIO",))] = Field(
        False, description="Fail rather than add a layer that changes the layout of an input or an output."
    )
    distributive_independence: Annotated[
        bool,
        TensorRtSetting(
            flag="DISTRIBUTIVE_INDEPENDENCE",
            trtexec=("--distributiveIndependence",),
            needs={CLASSIC: Need("10.12"), RTX: Need()},
        ),
    ] = Field(False, description="Give equal samples in a batch exactly equal results, wherever they stand in it.")
    aliased_plugin_io: Annotated[
        bool, TensorRtSetting(preview="ALIASED_PLUGIN_IO_10_03", needs={CLASSIC: Need("10.3"), RTX: Need()})
    ] = Field(False, description="Allow a plugin's output to share its memory with one of the plugin's inputs.")
    runtime_activation_resize: Annotated[
        bool, TensorRtSetting(preview="RUNTIME_ACTIVATION_RESIZE_10_10", needs={CLASSIC: Need("10.10"), RTX: Need()})
    ] = Field(False, description="Allow the engine's scratch memory to be sized for the actual input shapes.")
    input_formats: _Formats = Field(
        {},
        description="The type and memory layout of the engine's inputs, such as `fp16:hwc8`, by name or by "
        "glob. An exact name wins over a glob.",
    )
    output_formats: _Formats = Field(
        {}, description="The type and memory layout of the engine's outputs, written as in `input_formats`."
    )

    @classmethod
    def settings(cls) -> Iterator[tuple[str, TensorRtSetting]]:
        """The name and the mark of each option that is marked `TensorRtSetting`."""
        for name, field in cls.model_fields.items():
            yield from ((name, mark) for mark in field.metadata if isinstance(mark, TensorRtSetting))

    @classmethod
    def requirements(cls) -> dict[str, Requirement]:
        """By name, for the options that not every TensorRT has."""
        return {name: Requirement(f"builder.{name}", it.needs, it.remark) for name, it in cls.settings() if it.needs}

    def without_lacking(self, has: Callable[[Requirement], bool]) -> Self:
        """These options without the tuning settings and the tactic sources that a TensorRT does not have."""
        needs = self.requirements()
        changes: dict[str, Any] = {name: None for name, it in self.settings() if it.is_tuning and not has(needs[name])}
        if not has(Requirement("builder.tactic_sources", {CLASSIC: Need(before="11")})):
            sources = filter(None, self.tactic_sources.split(","))
            changes["tactic_sources"] = ",".join(item for item in sources if TACTIC_SOURCES[item[1:]])
        return self.model_copy(update=changes)

    def is_default(self, name: str) -> bool:
        return bool(getattr(self, name) == type(self).model_fields[name].default)


class DebugOptions(Section):
    save_model: Annotated[bool, NotInKey("It keeps a copy of the builder's input.")] = Field(
        False, description="Keep the ONNX model that TensorRT is given, after any casts and quantization."
    )
    log_level: Annotated[Literal["error", "warning", "info", "verbose"], AnyCase, NotInKey("It filters the log.")] = (
        Field("info", description="How much detail the build log has.")
    )


class Options(Section):
    precision: Annotated[Precision, KeyedAs("options.precision")] = Field(
        "fp32", description="The precision to convert the model to. `fp32` keeps the model's own types."
    )
    remainder: Annotated[Literal["fp32", "fp16", "auto"], AnyCase, _IN_LOWERING] = Field(
        "fp32",
        description="Precision of the layers that are not quantized. `auto` is `fp16` if there is data to check it on, "
        "and otherwise `fp32`. For `fp8` and `int4` the default is `auto`.",
    )
    profiles: Annotated[list[Profile], KeyedAs("options.profiles")] = Field(
        [],
        max_length=MAX_PROFILES,
        description="TensorRT's optimization profiles. Each gives a range of shapes for every dynamic input, by "
        "name or by glob.",
    )
    dims: Annotated[dict[str, _Sizes], KeyedAs("options.profiles")] = Field(
        {},
        max_length=1024,
        description="The range of each named dimension of the inputs: a size, or min and max, or min, opt and max. It "
        "applies to every input that a profile leaves out.",
    )
    calibration: CalibrationOptions = Field(
        CalibrationOptions(), description="How the scales for quantization are computed from the calibration data."
    )
    quantization: QuantizationOptions = Field(QuantizationOptions(), description="How layers are quantized.")
    accuracy: Annotated[AccuracyOptions, _IN_LOWERING] = Field(
        AccuracyOptions(), validate_default=True, description="How closely the engine must match the original model."
    )
    keep_float: Annotated[list[str], _IN_LOWERING] = Field(
        [], max_length=10_000, description="Names or globs of the nodes that are neither quantized nor cast."
    )
    target: TargetOptions = Field(TargetOptions(), description="The TensorRT, platform and GPUs to build for.")
    builder: BuilderOptions = Field(BuilderOptions(), description="How TensorRT builds the engine.")
    plugins: Annotated[list[str], KeyedAs("plugins")] = Field(
        [], max_length=256, description="The plugins that the model needs, by their file names in the plugin directory."
    )
    embed_plugins: Annotated[bool, KeyedAs("options.embed_plugins")] = Field(
        False, description="Store the plugin libraries in the engine, so that it loads without separate files."
    )
    fold_constants: Annotated[bool, KeyedAs("options.fold_constants")] = Field(
        False, description="Before the build, precompute the nodes that depend only on weights and fixed axes."
    )
    partition: Annotated[bool, KeyedAs("options.partition")] = Field(
        False,
        description="If TensorRT lacks some of the model's nodes, build an engine for each supported part and keep "
        "the other parts as ONNX.",
    )
    partition_min_nodes: Annotated[int, KeyedAs("options.partition")] = Field(
        DEFAULT_MIN_NODES, ge=1, le=10**9, description="With `partition`: a part with fewer nodes stays ONNX."
    )
    use_static_engine: Annotated[bool, NotInKey("It decides how long the engine is kept.")] = Field(
        True, description="Keep the engine in the cache. If false, it can be downloaded for ten minutes only."
    )
    inspector_serialize: Annotated[bool, NotInKey("It decides where the layers are listed.")] = Field(
        True, description="Store the engine's layers in an info file. If false, they are only in the build log."
    )
    debug: DebugOptions = Field(DebugOptions(), description="Aids for looking into a build. They never change the key.")
    labels: Annotated[dict[_LabelName, _LabelValue], NotInKey("They only describe the engine.")] = Field(
        {}, description="Your own names and values, by which listings can be filtered."
    )

    @field_validator("accuracy")
    @classmethod
    def _apply_default_limit(cls, limits: AccuracyOptions, info: ValidationInfo) -> AccuracyOptions:
        return limits.for_precision(info.data.get("precision", "fp32"))  # An invalid precision is absent here.

    @model_validator(mode="after")
    def _apply_default_remainder(self) -> Self:
        self.__dict__["remainder"] = self.remainder_for(self.precision)  # It still counts as left out.
        return self

    def remainder_for(self, precision: str) -> str:
        """The remainder that the caller gave, or else the default of `precision`."""
        return self.remainder if "remainder" in self.model_fields_set else PRECISIONS[precision].remainder

    def resolved_remainder(self, *, has_data: bool) -> Literal["fp32", "fp16"]:
        return self.remainder if self.remainder != "auto" else "fp16" if has_data else "fp32"

    def as_sent(self) -> dict[str, Any]:
        """The options as JSON, without their defaults, so that an older server knows all the names."""
        by_precision: Any = {"remainder": True, "accuracy": {"min_cosine"}}  # The precision decides these defaults.
        members = self.model_dump(mode="json", exclude_defaults=True, exclude=by_precision)
        if self.remainder != PRECISIONS[self.precision].remainder:
            members["remainder"] = self.remainder
        if self.accuracy.min_cosine != PRECISIONS[self.precision].min_cosine:
            members.setdefault("accuracy", {})["min_cosine"] = self.accuracy.min_cosine
        if not members.get("accuracy"):
            members.pop("accuracy", None)
        return members

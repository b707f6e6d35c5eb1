"""Build options as callers write them.

The defaults here are frozen: keys leave out whatever equals them, so changing one would serve wrong engines.
Every option is in the key unless its field is marked `NotInKey`, with the reason.
"""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, StringConstraints, model_validator

from trtcache.io_formats import EVERY_TENSOR, IoFormat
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
    """`8.9`, `89` and `sm_89`, alone or in a list, as a sorted list of `"8.9"`."""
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
    """Also as trtexec writes them."""
    if not isinstance(value, str):
        return "none" if value is None else value
    name = value.strip().lower().replace("-", "_")
    return {"ampere+": "ampere_plus", "samecomputecapability": "same_compute_capability"}.get(name, name)


def _by_tensor(value: object) -> object:
    return {EVERY_TENSOR: value} if isinstance(value, str) else value


_Formats = Annotated[
    dict[str, Annotated[str, AfterValidator(lambda text: str(IoFormat.parse(text)))]],
    BeforeValidator(_by_tensor, json_schema_input_type=dict[str, str] | str),
]
Precision = Annotated[Literal["fp32", "fp16", "bf16", "int8"], AnyCase]
_Dims = list[Annotated[int, Field(ge=-(2**63), lt=2**63), BeforeValidator(_not_a_bool)]]
_IN_TABLE, _IN_TARGET, _IN_LOWERING = KeyedAs("calibration"), KeyedAs("target"), KeyedAs("lowering")
_LabelName = Annotated[str, StringConstraints(min_length=1, max_length=128, pattern=r"^[^=]*$")]
_LabelValue = Annotated[str, StringConstraints(max_length=1024)]


class ShapeRange(Section):
    """The shapes that an input may have. For an input that is itself a shape, its values."""

    min: _Dims
    opt: _Dims | None = Field(None, description="The shape to optimise for. Default: `max`.")
    max: _Dims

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


class CalibrationOptions(Section):
    method: Annotated[Literal["minmax", "entropy", "percentile", "mse", "native"], AnyCase, _IN_TABLE] = "entropy"
    percentile: Annotated[float, _IN_TABLE] = Field(99.99, gt=0, le=100)
    batch_size: Annotated[int, _IN_TABLE] = Field(
        1, ge=1, le=65536, description="Samples per run, where the first axis is dynamic."
    )
    preprocess: Annotated[Preprocess, _IN_TABLE] = Preprocess()


class AccuracyOptions(Section):
    min_cosine: float | None = Field(0.99, ge=-1, le=1)
    min_top1_agreement: float | None = Field(None, ge=0, le=1)
    on_miss: Annotated[Literal["repair", "fail", "warn"], AnyCase] = "repair"


class TargetOptions(Section):
    """What the engine must load in. A field that is left out means the service's own."""

    backend: Annotated[Literal["tensorrt-rtx", "tensorrt"] | None, AnyCase, _IN_TARGET] = None
    compute_capability: Annotated[list[str], BeforeValidator(_capabilities), _IN_TARGET] = []
    platform: Annotated[str | None, BeforeValidator(parse_platform), _IN_TARGET] = None
    version: Annotated[str | None, BeforeValidator(_version), _IN_TARGET] = Field(
        None, description="A TensorRT version, whole or its first numbers."
    )
    gpu: Annotated[str | None, _IN_TARGET] = Field(None, description="Classic TensorRT: the GPU's model, such as `L4`.")
    hardware_compatibility: Annotated[
        Literal["none", "same_compute_capability", "ampere_plus"], BeforeValidator(_compatibility_level), _IN_TARGET
    ] = Field("none", description="Classic TensorRT: on which other GPUs the engine must load.")


class BuilderOptions(Section):
    optimization_level: int = Field(3, ge=0, le=5)
    workspace_mib: int | None = Field(None, ge=0, le=2**30, description="Limit on the engine's scratch memory.")
    tf32: bool = True
    sparsity: bool = False
    version_compatible: bool = Field(False, description="The engine loads in later releases of TensorRT too.")
    refit: bool = Field(False, description="The engine's weights can be replaced after it is loaded.")
    strip_weights: bool = Field(False, description="The engine holds no weights, and must be refitted with them.")
    weight_streaming: bool = Field(False, description="Weights may stay in host memory while the engine runs.")
    dla_core: Annotated[int | None, BeforeValidator(_not_a_bool)] = Field(None, ge=0, le=255)
    gpu_fallback: bool = Field(False, description="With `dla_core`: layers that the DLA cannot run go to the GPU.")
    input_formats: _Formats = Field({}, description="Such as `fp16:hwc8`, by name; `*` stands for all the others.")
    output_formats: _Formats = Field({}, description="As `input_formats`.")


class DebugOptions(Section):
    save_model: Annotated[bool, NotInKey("It keeps a copy of the builder's input.")] = Field(
        False, description="Keep the ONNX that TensorRT is given."
    )
    log_level: Annotated[Literal["error", "warning", "info", "verbose"], AnyCase, NotInKey("It filters the log.")] = (
        "info"
    )


class Options(Section):
    precision: Annotated[Precision, KeyedAs("options.precision")] = Field(
        "fp32", description="`fp32` keeps the types as they are in the model."
    )
    remainder: Annotated[Literal["fp32", "fp16"], AnyCase, _IN_LOWERING] = Field(
        "fp32", description="With int8: all that is not."
    )
    profiles: Annotated[list[Profile], KeyedAs("options.profiles")] = Field(
        [], max_length=MAX_PROFILES, description="Each gives ranges by input name."
    )
    calibration: CalibrationOptions = CalibrationOptions()
    accuracy: Annotated[AccuracyOptions, _IN_LOWERING] = AccuracyOptions()
    keep_float: Annotated[list[str], _IN_LOWERING] = Field(
        [], max_length=10_000, description="Node names or globs left in their own type."
    )
    target: TargetOptions = TargetOptions()
    builder: BuilderOptions = BuilderOptions()
    plugins: Annotated[list[str], KeyedAs("plugins")] = Field(
        [], max_length=256, description="Names from `GET /plugins`."
    )
    embed_plugins: Annotated[bool, KeyedAs("options.embed_plugins")] = Field(
        False, description="Put them into the engine."
    )
    fold_constants: Annotated[bool, KeyedAs("options.fold_constants")] = Field(
        False, description="Compute what depends on weights and fixed axes alone, first."
    )
    partition: Annotated[bool, KeyedAs("options.partition")] = Field(
        False, description="Build the supported parts of a model that is not wholly supported."
    )
    partition_min_nodes: Annotated[int, KeyedAs("options.partition")] = Field(
        DEFAULT_MIN_NODES, ge=1, le=10**9, description="A smaller group stays ONNX."
    )
    use_static_engine: Annotated[bool, NotInKey("It decides how long the engine is kept.")] = Field(
        True, description="If false, the engine is handed over but not kept."
    )
    inspector_serialize: Annotated[bool, NotInKey("It decides where the layers are listed.")] = Field(
        True, description="If false, layer information goes to the build log only."
    )
    debug: DebugOptions = DebugOptions()
    labels: Annotated[dict[_LabelName, _LabelValue], NotInKey("They only describe the engine.")] = {}

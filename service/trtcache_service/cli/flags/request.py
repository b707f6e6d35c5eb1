"""The flags that make a request. `build`, `key` and `why` take them all, `calibrate` and `analyze` some groups."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from trtcache.errors import ProfileRequiredError
from trtcache_service.cli.flags import common

if TYPE_CHECKING:
    from trtcache.client.submission import Submission

_SHAPE_HELP = "NAME=SHAPE, NAME=MIN,MAX or NAME=MIN,OPT,MAX, with shapes like 1x3x224x224. One for each input."
_FORMAT_HELP = "NAME=FORMAT, or a FORMAT for all, such as fp16, hwc or fp16:hwc8. Repeat it for several."

_Text = str | None
_Texts = list[str] | None


@dataclass(frozen=True)
class LocalSettings:
    """How the local cache builds. A server has its own."""

    backend: common.Backend = None
    gpus: common.GpuNumbers = None
    plugin_dir: common.PluginDir = None
    max_size: common.MaxSize = None
    build_timeout: common.BuildTimeout = None
    build_memory: common.BuildMemory = None


@dataclass(frozen=True)
class ModelFlags:
    model: common.ModelArgument
    options: common.OptionsFile = None
    plugin: Annotated[_Texts, Option(help="A file's name in the plugin directory. Repeat it for several.")] = None
    fold_constants: Annotated[bool | None, Option(help="Compute what is constant first. Default: no.")] = None

    def as_options(self) -> dict[str, Any]:
        return {"plugins": self.plugin or None, "fold_constants": self.fold_constants}


@dataclass(frozen=True)
class CalibrationFlags:
    calibration_data: common.CalibrationData = None
    calibration_table: Annotated[Path | None, Option(help="Scales from TensorRT or ONNX Runtime, not data.")] = None
    calibration_method: Annotated[_Text, Option(help="entropy (the default), minmax, percentile, mse, native.")] = None
    calibration_percentile: Annotated[float | None, Option(help="For that method. Default: 99.99.")] = None
    calibration_batch_size: Annotated[int | None, Option(help="Samples in each run. Default: 1.")] = None
    preprocess: Annotated[_Text, Option(help='The recipe for images, as JSON: {"scale": "1/255"}.')] = None

    def as_options(self) -> dict[str, Any]:
        from trtcache_service.cli.flags.options import calibration_flags

        numbers = self.calibration_percentile, self.calibration_batch_size
        return calibration_flags(self.calibration_method, *numbers, self.preprocess)


@dataclass(frozen=True)
class TargetFlags:
    compute_capability: Annotated[_Texts, Option(help="Such as 8.9. Repeat it for several.")] = None
    platform: Annotated[_Text, Option(help="Such as windows-x86_64. Default: the builder's.")] = None
    target_backend: Annotated[_Text, Option(help="Refuse unless it is this: tensorrt or tensorrt-rtx.")] = None
    target_version: Annotated[_Text, Option(help="Refuse unless TensorRT has this version.")] = None
    gpu: Annotated[_Text, Option(help="Classic TensorRT: the GPU's model, such as L4.")] = None
    hardware_compatibility: Annotated[
        _Text, Option(help="Classic TensorRT: none (the default), same_compute_capability or ampere_plus.")
    ] = None

    def as_options(self) -> dict[str, Any]:
        return {f"target.{name.removeprefix('target_')}": value for name, value in _given(self).items()}


@dataclass(frozen=True)
class PrecisionFlags:
    precision: Annotated[_Text, Option(help="fp32 (the default: types as in the model), fp16, bf16, int8.")] = None
    remainder: Annotated[_Text, Option(help="With int8, all that is not: fp32 (the default) or fp16.")] = None
    keep_float: Annotated[_Texts, Option(help="A node's name or a glob. Repeat it for several.")] = None
    validation_data: Annotated[Path | None, Option(help="Check accuracy on this, not on the calibration data.")] = None
    min_cosine: Annotated[float | None, Option(help="Default: 0.99.")] = None
    min_top1_agreement: Annotated[float | None, Option(help="0 to 1. Default: no limit.")] = None
    on_miss: Annotated[_Text, Option(help="Below a limit: repair (the default), fail or warn.")] = None

    def as_options(self) -> dict[str, Any]:
        limits = ("min_cosine", "min_top1_agreement", "on_miss")
        given = _given(self, "validation_data")
        return {f"accuracy.{name}" if name in limits else name: value for name, value in given.items()}


@dataclass(frozen=True)
class BuilderFlags:
    shape: Annotated[_Texts, Option(help=_SHAPE_HELP)] = None
    profile: Annotated[_Texts, Option(help="A whole profile as JSON. Repeat it for several.")] = None
    optimization_level: Annotated[int | None, Option(help="0 to 5. Default: 3.")] = None
    workspace_mib: Annotated[int | None, Option(help="Limit on the engine's scratch memory.")] = None
    tf32: Annotated[bool | None, Option(help="Allow TF32 arithmetic. Default: yes.")] = None
    sparsity: Annotated[bool | None, Option(help="Use 2:4 sparse weights. Default: no.")] = None
    version_compatible: Annotated[bool | None, Option(help="Load in later releases too. Default: no.")] = None
    refit: Annotated[bool | None, Option(help="Let the weights be replaced later. Default: no.")] = None
    strip_weights: Annotated[bool | None, Option(help="Leave the weights out of the engine. Default: no.")] = None
    weight_streaming: Annotated[bool | None, Option(help="Let weights stay in host memory. Default: no.")] = None
    dla_core: Annotated[int | None, Option(help="Build for this DLA core.")] = None
    gpu_fallback: Annotated[bool | None, Option(help="Run on the GPU what the DLA cannot. Default: no.")] = None
    input_format: Annotated[_Texts, Option(help=_FORMAT_HELP)] = None
    output_format: Annotated[_Texts, Option(help=_FORMAT_HELP)] = None

    def as_options(self) -> dict[str, Any]:
        from trtcache_service.cli.flags.options import parse_formats, parse_profiles

        plain = _given(self, "shape", "profile", "input_format", "output_format")
        return {f"builder.{name}": value for name, value in plain.items()} | {
            "profiles": parse_profiles(self.shape or [], self.profile or []),
            "builder.input_formats": parse_formats(self.input_format or [], "--input-format"),
            "builder.output_formats": parse_formats(self.output_format or [], "--output-format"),
        }


@dataclass(frozen=True)
class EntryFlags:
    embed_plugins: Annotated[bool | None, Option(help="Put the plugins into the engine. Default: no.")] = None
    partition: Annotated[bool | None, Option(help="Build the parts that TensorRT supports. Default: no.")] = None
    partition_min_nodes: Annotated[int | None, Option(help="A smaller group stays ONNX. Default: 3.")] = None
    use_static_engine: Annotated[bool | None, Option(help="Keep the engine in the cache. Default: yes.")] = None
    inspector_serialize: Annotated[bool | None, Option(help="Write the engine info file. Default: yes.")] = None
    save_model: Annotated[Path | None, Option(help="Write the ONNX that TensorRT is given, even if it fails.")] = None
    log_level: Annotated[_Text, Option(help="Of the build log: error, warning, info or verbose.")] = None
    label: Annotated[_Texts, Option(help="NAME=VALUE. Repeat it for several.")] = None

    def as_options(self) -> dict[str, Any]:
        from trtcache_service.cli.flags.options import parse_labels

        return _given(self, "save_model", "log_level", "label") | {
            "debug.save_model": True if self.save_model else None,
            "debug.log_level": self.log_level,
            "labels": parse_labels(self.label or []),
        }


@dataclass(frozen=True)
class EngineFlags:
    source: ModelFlags
    lowering: PrecisionFlags
    calibration: CalibrationFlags
    target: TargetFlags
    builder: BuilderFlags
    entry: EntryFlags

    @property
    def groups(self) -> tuple[Any, ...]:
        return tuple(vars(self).values())


def data_paths(*groups: Any) -> dict[str, Path]:
    """By their names in a request."""
    parts = ("calibration_data", "validation_data", "calibration_table")
    return {part: path for group in groups for part in parts if (path := getattr(group, part, None))}


@contextmanager
def submission_from(source: ModelFlags, *groups: Any) -> Iterator["Submission"]:
    from trtcache_service.cli.flags.options import read_options, shape_flags
    from trtcache_service.sources import submission_of

    flags = {name: value for group in (source, *groups) for name, value in group.as_options().items()}
    try:
        with submission_of(source.model, read_options(source.options, flags), **data_paths(*groups)) as submission:
            yield submission
    except ProfileRequiredError as error:
        example = shape_flags(error.extra["example"]["profiles"][0])
        raise ProfileRequiredError(f"{error.detail} or in these flags: {example}", **error.extra) from None


def _given(group: Any, *but: str) -> dict[str, Any]:
    return {name: value for name, value in vars(group).items() if name not in but and value not in (None, [])}

"""The flags that make a request. `build`, `key` and `why` take every group; `calibrate` and `analyze` take some."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, make_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args, get_origin

from typer import Option

from trtcache.capabilities import BACKENDS
from trtcache.errors import ProfileRequiredError
from trtcache.keys.missing_ranges import NEVER_GUESSED, what_to_add
from trtcache.options import AccuracyOptions, BuilderOptions, Options, QuantizationOptions
from trtcache.request import OPTIONAL_PARTS, read_options
from trtcache_service.cli.flags import common
from trtcache_service.cli.flags.options import (
    calibration_flags,
    dim_flags,
    parse_dims,
    parse_formats,
    parse_labels,
    parse_profiles,
    shape_flags,
)

if TYPE_CHECKING:
    from trtcache.client.submission import Submission

_SHAPE_HELP = (
    "The shapes of one dynamic input: NAME=SHAPE, NAME=MIN,MAX or NAME=MIN,OPT,MAX, with shapes like 1x3x224x224. "
    "NAME may be a glob. Repeat it for each input."
)
_DIM_HELP = (
    "The sizes of one named dimension, for all inputs that have it: NAME=SIZE, NAME=MIN,MAX or NAME=MIN,OPT,MAX, such "
    "as batch=1,1,4. Repeat it for each dimension."
)
_FORMAT_HELP = (
    "The type and memory layout of an {0}, such as fp16, hwc or fp16:hwc8. Write NAME=FORMAT with a name or a glob, "
    "or FORMAT for all. Repeat it for several."
)
_TACTIC_HELP = "Sources of kernels to turn on or off, such as --tactic-sources=+cublas,-jit_convolutions."
_REPEAT = "Repeat it for several."

_Text = str | None
_Texts = list[str] | None


def _flag_for(path: str, *remarks: str) -> Any:
    """A flag whose help is the description of the option at this dotted path, with its choices and its default."""
    section: Any = Options
    for name in path.split("."):
        field = section.model_fields[name]
        section = field.annotation
    sentences = [field.description.replace("`", ""), *remarks]
    if get_origin(field.annotation) is Literal:
        sentences.append(f"One of {', '.join(get_args(field.annotation))}.")
    if isinstance(field.default, bool):
        sentences.append(f"Default: {'yes' if field.default else 'no'}.")
    elif isinstance(field.default, str | int | float):
        sentences.append(f"Default: {field.default}.")
    return Option(help=" ".join(sentences))


@dataclass(frozen=True)
class LocalSettings:
    """Settings of the local cache. They cannot be given with --server, because a server has its own."""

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
    plugin: Annotated[_Texts, _flag_for("plugins", _REPEAT)] = None
    fold_constants: Annotated[bool | None, _flag_for("fold_constants")] = None

    def as_options(self) -> dict[str, Any]:
        return {"plugins": self.plugin or None, "fold_constants": self.fold_constants}


@dataclass(frozen=True)
class CalibrationFlags:
    calibration_data: common.CalibrationData = None
    calibration_table: Annotated[
        Path | None,
        Option(help="A calibration table of TensorRT or ONNX Runtime, to use in place of calibration data."),
    ] = None
    calibration_method: Annotated[_Text, _flag_for("calibration.method")] = None
    calibration_percentile: Annotated[float | None, _flag_for("calibration.percentile")] = None
    calibration_batch_size: Annotated[int | None, _flag_for("calibration.batch_size")] = None
    preprocess: Annotated[_Text, _flag_for("calibration.preprocess", 'Give JSON, such as {"scale": "1/255"}.')] = None

    def as_options(self) -> dict[str, Any]:
        numbers = self.calibration_percentile, self.calibration_batch_size
        return calibration_flags(self.calibration_method, *numbers, self.preprocess)


@dataclass(frozen=True)
class TargetFlags:
    compute_capability: Annotated[_Texts, _flag_for("target.compute_capability", _REPEAT)] = None
    platform: Annotated[_Text, _flag_for("target.platform", "Default: the builder's.")] = None
    target_backend: Annotated[_Text, _flag_for("target.backend", f"One of {', '.join(BACKENDS)}.")] = None
    target_version: Annotated[_Text, _flag_for("target.version")] = None
    gpu: Annotated[_Text, _flag_for("target.gpu")] = None
    hardware_compatibility: Annotated[_Text, _flag_for("target.hardware_compatibility")] = None

    def as_options(self) -> dict[str, Any]:
        return {f"target.{name.removeprefix('target_')}": value for name, value in _given(self).items()}


@dataclass(frozen=True)
class PrecisionFlags:
    precision: Annotated[_Text, _flag_for("precision")] = None
    remainder: Annotated[_Text, _flag_for("remainder")] = None
    keep_float: Annotated[_Texts, _flag_for("keep_float", _REPEAT)] = None
    validation_data: Annotated[
        Path | None, Option(help="Samples to check accuracy on, in place of the calibration data.")
    ] = None
    reference_model: Annotated[
        Path | None, Option(help="The float model that an already quantized model is checked against.")
    ] = None
    smoothing: Annotated[bool | None, _flag_for("quantization.smoothing")] = None
    block_size: Annotated[int | None, _flag_for("quantization.block_size")] = None
    min_cosine: Annotated[float | None, _flag_for("accuracy.min_cosine")] = None
    min_top1_agreement: Annotated[
        float | None, _flag_for("accuracy.min_top1_agreement", "From 0 to 1. Default: no limit.")
    ] = None
    on_miss: Annotated[_Text, _flag_for("accuracy.on_miss")] = None

    def as_options(self) -> dict[str, Any]:
        sections = {"accuracy": AccuracyOptions.model_fields, "quantization": QuantizationOptions.model_fields}
        paths = {name: f"{section}.{name}" for section, names in sections.items() for name in names}
        return {paths.get(name, name): value for name, value in _given(self, *OPTIONAL_PARTS).items()}


# One flag for each builder option that is a bool or an int, under the option's own name.
_PlainBuilderFlags: Any = make_dataclass(
    "_PlainBuilderFlags",
    [
        (name, Annotated[(bool if field.annotation is bool else int) | None, _flag_for(f"builder.{name}")], None)
        for name, field in BuilderOptions.model_fields.items()
        if field.annotation in (bool, int, int | None)
    ],
    frozen=True,
)


@dataclass(frozen=True, kw_only=True)
class BuilderFlags:
    dim: Annotated[_Texts, Option(help=_DIM_HELP)] = None
    shape: Annotated[_Texts, Option(help=_SHAPE_HELP)] = None
    profile: Annotated[_Texts, Option(help=f"A whole optimization profile as JSON. {_REPEAT}")] = None
    plain: _PlainBuilderFlags
    tactic_sources: Annotated[_Text, Option(help=_TACTIC_HELP)] = None
    input_format: Annotated[_Texts, Option(help=_FORMAT_HELP.format("input"))] = None
    output_format: Annotated[_Texts, Option(help=_FORMAT_HELP.format("output"))] = None

    def as_options(self) -> dict[str, Any]:
        return {f"builder.{name}": value for name, value in _given(self.plain).items()} | {
            "dims": parse_dims(self.dim or []),
            "profiles": parse_profiles(self.shape or [], self.profile or []),
            "builder.tactic_sources": self.tactic_sources,
            "builder.input_formats": parse_formats(self.input_format or [], "--input-format"),
            "builder.output_formats": parse_formats(self.output_format or [], "--output-format"),
        }


@dataclass(frozen=True)
class EntryFlags:
    embed_plugins: Annotated[bool | None, _flag_for("embed_plugins")] = None
    partition: Annotated[bool | None, _flag_for("partition")] = None
    partition_min_nodes: Annotated[int | None, _flag_for("partition_min_nodes")] = None
    use_static_engine: Annotated[bool | None, _flag_for("use_static_engine")] = None
    inspector_serialize: Annotated[bool | None, _flag_for("inspector_serialize")] = None
    save_model: Annotated[
        str | None,
        Option(
            metavar="PATH", help="Write the ONNX model that TensorRT is given to this file, even if the build fails."
        ),
    ] = None
    log_level: Annotated[_Text, _flag_for("debug.log_level")] = None
    label: Annotated[_Texts, Option(help=f"A label for the engine, as NAME=VALUE. {_REPEAT}")] = None

    def as_options(self) -> dict[str, Any]:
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
    """The data and table files that the flags give, by their field names in a request."""
    return {part: path for group in groups for part in OPTIONAL_PARTS if (path := getattr(group, part, None))}


@contextmanager
def submission_from(source: ModelFlags, *groups: Any) -> Iterator["Submission"]:
    from trtcache_service.sources import submission_of

    flags = {name: value for group in (source, *groups) for name, value in group.as_options().items()}
    try:
        with submission_of(source.model, read_options(source.options, flags), **data_paths(*groups)) as submission:
            yield submission
    except ProfileRequiredError as error:
        dims, entries = what_to_add(error)
        example = f"{dim_flags(dims)} {shape_flags(entries)}".strip()
        lack = error.detail.partition(NEVER_GUESSED)[0]
        detail = f"{lack}{NEVER_GUESSED} Add these flags, with your own numbers: {example}"
        raise ProfileRequiredError(detail, **error.extra) from None


def _given(group: Any, *but: str) -> dict[str, Any]:
    return {name: value for name, value in vars(group).items() if name not in but and value not in (None, [])}

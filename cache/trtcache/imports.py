"""The public types of importing, and the checks of a plan that need no cache."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, StringConstraints, field_validator

from trtcache.aliases import Alias
from trtcache.capabilities import BACKENDS, DEFAULT_CAPABILITIES, numbers, title
from trtcache.errors import InvalidImportError, InvalidModelError, InvalidOptionsError, listed
from trtcache.options import Options, TargetOptions, parse_capability, parse_platform
from trtcache.plan_header import PlanHeader, read_plan_header
from trtcache.precisions import EnginePrecision
from trtcache.record import Record
from trtcache.request import validate
from trtcache.section import AnyCase, Section, VersionPrefix, with_advice
from trtcache.target import Target

MAX_PREFIX_BYTES = 16 << 20
DEFAULT_GPUS = "default"
_ORT_SUFFIX = re.compile(r"_sm([0-9]{1,2})([0-9])\.engine$")  # ONNX Runtime names a cached engine after its GPU.
_TAR_MAGIC = slice(257, 262)
# No node detects a platform such as jetson-orin, so an alias would never give out an engine for it.
_Platform = Annotated[
    str,
    StringConstraints(pattern=r"^(linux|windows|qnx)-(x86_64|aarch64|ppc64le)$"),
    with_advice("name the system and the CPU, such as linux-x86_64, windows-x86_64, or linux-aarch64 for a Jetson"),
]
_Gpu = Annotated[
    str, StringConstraints(pattern=r"^\s*\w[ -~]{0,99}$"), with_advice("name the GPU's model, such as Orin or L4")
]


def _as_options(name: str) -> BeforeValidator:
    """Accept the spellings that a build's target accepts."""
    return next(it for it in TargetOptions.model_fields[name].metadata if isinstance(it, BeforeValidator))


class ImportTarget(Section):
    """Where an imported plan loads. Its header gives the backend and the version, and the importer states the rest."""

    platform: Annotated[_Platform | None, BeforeValidator(parse_platform)] = Field(
        None, description="Required, such as `linux-aarch64`."
    )
    compute_capability: list[str] | None = Field(
        None,
        max_length=32,
        description="Required, except with `ampere_plus`. `default` means the default GPUs of TensorRT-RTX.",
    )
    gpu: _Gpu | None = Field(None, description="Classic TensorRT: the GPU's model.")
    sm_count: int | None = Field(None, ge=1, le=10_000, description="Classic TensorRT: the GPU's multiprocessors.")
    cuda: int | None = Field(None, ge=1, le=100, description="Classic TensorRT: the major version of CUDA.")
    hardware_compatibility: Annotated[
        Literal["none", "same_compute_capability", "ampere_plus"], _as_options("hardware_compatibility")
    ] = "none"
    version_compatible: bool = Field(False, description="The plan was built to load in later versions of TensorRT.")
    backend: Annotated[str | None, AnyCase] = Field(None, description="It is checked against the header.")
    version: Annotated[VersionPrefix | None, _as_options("version")] = Field(
        None,
        description="It is checked against the header. A plan from before TensorRT 10 needs it in full.",
    )

    @field_validator("compute_capability", mode="before")
    @classmethod
    def _parse_capabilities(cls, value: Any) -> Any:
        words = value if isinstance(value, list | tuple) else [] if value is None else [value]
        words = [word for it in words for word in str(it).lower().replace(",", " ").split()]
        if words == [DEFAULT_GPUS] or value in ([], ()):  # A record writes the default GPUs as an empty list.
            return []
        return sorted(set(map(parse_capability, words)), key=float) or None


class PlanDescription(Section):
    """All that an importer says about a plan."""

    target: ImportTarget = ImportTarget()
    precision: Annotated[EnginePrecision, AnyCase] | None = None
    labels: dict[str, str] = {}

    @field_validator("labels", mode="before")
    @classmethod
    def _check_labels(cls, labels: Any) -> Any:
        return validate(Options, {"labels": labels}).labels


class ImportedArchive(BaseModel):
    engines: list[Record] = Field(description="An engine that the cache had already is `cached`.")
    alias: Alias | None = Field(description="The alias as it is now, if the archive has one.")
    changed: bool = Field(description="False if the cache had everything already.")
    warnings: list[str] = []


@dataclass(frozen=True)
class CheckedPlan:
    target: Target
    offset: int  # The plan starts here, after any prefix of Ultralytics.
    warnings: list[str]


def is_archive(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(_TAR_MAGIC.stop)
    # The JSON that Ultralytics puts before a plan can hold any text, but a tar's first name is followed by zeros.
    return start[_TAR_MAGIC] == b"ustar" and start[4:5] != b"{"


def check_plan(path: Path, name: str, stated: ImportTarget) -> CheckedPlan:
    """Read a plan's header, and complete the stated target with it. Nothing else in the file is interpreted."""
    what = f"{name!r:.200}"
    try:
        header = read_plan_header(path)
    except InvalidModelError:
        raise InvalidImportError(
            f"{what} is neither a TensorRT plan nor an uncompressed OCI archive. Give the file that trtexec, ONNX "
            "Runtime or Ultralytics wrote. A checkpoint that holds a plan, such as a .pth file, is never opened."
        ) from None
    if header.offset > MAX_PREFIX_BYTES:
        raise InvalidImportError(
            f"{what} has over {MAX_PREFIX_BYTES:,} bytes before its plan, the limit. Cut them off."
        )
    if (header.stated_size or 0) > (size := path.stat().st_size - header.offset):
        raise InvalidImportError(
            f"{what} is cut short: its header gives {header.stated_size:,} bytes, and there are {size:,}. "
            "Copy it again."
        )
    version = _version(what, header, stated)
    target = _target(what, header.backend, version, stated)
    warnings = []
    if header.version is None:
        warnings.append("The plan is from before TensorRT 10, so neither its version nor its length could be checked.")
    if BACKENDS[target.backend].needs_gpu and not (target.gpu or target.hardware_compatibility):
        warnings.append("No GPU model was stated, so an alias gives this engine to any GPU of its compute capability.")
    if (suffix := _ORT_SUFFIX.search(name)) and target.compute_capability not in ([], [".".join(suffix.groups())]):
        warnings.append(
            f"The file's name says compute capability {'.'.join(suffix.groups())}, and "
            f"{listed(target.compute_capability)} was stated. If the name is right, delete this import."
        )
    return CheckedPlan(target, header.offset, warnings)


def _version(what: str, header: PlanHeader, stated: ImportTarget) -> str:
    if header.version is None:
        built_by = "classic TensorRT before 10"
        fits = stated.version is None or numbers(stated.version)[0] < 10
    else:
        built_by = title(header.backend, header.version)
        fits = stated.version is None or f"{header.version}.".startswith(f"{stated.version}.")
    if not fits or stated.backend not in (None, header.backend):
        said = " ".join(filter(None, (stated.backend, stated.version)))
        raise InvalidImportError(
            f"The header of {what} says {built_by}, and the stated target says {said:.100}. Check that this is the "
            "right file, and correct the target's backend and version."
        )
    if header.version is None and len(numbers(stated.version or "0")) < 3:
        raise InvalidOptionsError(
            f"{what} is a timing cache, or a plan of {built_by}, whose header has no version that can be read. For a "
            "plan, state the full version, such as 8.5.2.2, with --target-version or in target.version."
        )
    return header.version or str(stated.version)


def _target(what: str, backend: str, version: str, stated: ImportTarget) -> Target:
    traits, level, capabilities = BACKENDS[backend], stated.hardware_compatibility, stated.compute_capability
    needs_capability = level != "ampere_plus" and (
        capabilities is None or not (capabilities or traits.has_default_gpus)
    )
    if stated.platform is None or needs_capability:
        missing = ["platform"] * (stated.platform is None) + ["compute_capability"] * needs_capability
        default = f" For its default GPUs ({listed(DEFAULT_CAPABILITIES)}), write {DEFAULT_GPUS}."
        raise InvalidOptionsError(
            f"{what} is a plan of {title(backend, version)}. Its header does not give its {' and '.join(missing)}, and "
            f"trtcache does not guess. State {' and '.join('--' + it.replace('_', '-') for it in missing)}, or the "
            f"same members of the target.{default * (needs_capability and traits.has_default_gpus)}",
            missing=missing,
        )
    of_one_gpu = [name for name in ("gpu", "sm_count", "cuda") if getattr(stated, name) is not None]
    if not traits.needs_gpu and (unfit := of_one_gpu + ["hardware_compatibility"] * (level != "none")):
        raise InvalidImportError(
            f"The header of {what} says {traits.title}, whose engines have no {listed(unfit)}. Leave that out."
        )
    if traits.needs_gpu and len(capabilities or ()) > 1:
        raise InvalidImportError(
            f"The header of {what} says {traits.title}, which builds for one compute capability. State that one."
        )
    if level != "none" and (
        unfit := of_one_gpu + ["compute_capability"] * bool(level == "ampere_plus" and capabilities)
    ):
        raise InvalidOptionsError(f"An engine with the compatibility {level} has no {listed(unfit)}. Leave that out.")
    return Target(
        backend=backend,
        version=version,
        platform=stated.platform,
        compute_capability=capabilities or [],
        gpu=stated.gpu and stated.gpu.strip(),
        sm_count=stated.sm_count,
        cuda=stated.cuda,
        hardware_compatibility=None if level == "none" else level,
    )

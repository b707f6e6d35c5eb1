"""Targets: where an engine loads, what a machine can build for, and which target a request means."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from trtcache.capabilities import (
    BACKENDS,
    Feature,
    Gpu,
    Requirement,
    is_chosen_or_default,
    is_new_enough,
    loads_on_platform,
    needs,
    numbers,
    refusal,
    supports,
)
from trtcache.errors import InvalidOptionsError, TargetUnavailableError, listed
from trtcache.options import TargetOptions
from trtcache.precisions import min_compute_capability, most_demanding

WINDOWS = "windows-x86_64"

_BUILDS_FOR_WINDOWS = "linux-x86_64"
_LEVELS = {"ampere_plus": Feature.AMPERE_PLUS, "same_compute_capability": Feature.SAME_COMPUTE_CAPABILITY}
_BRANDS = {"nvidia", "geforce", "tesla"}


def _optional(description: str) -> Any:
    """A field that is left out of the JSON when it is None, so that it stays out of keys to which it does not apply."""
    return Field(None, description=description, exclude_if=lambda value: value is None)


class Target(BaseModel):
    """An engine loads only in this backend, at this version, on this platform and on such a GPU."""

    model_config = ConfigDict(frozen=True)

    backend: str
    version: str
    compute_capability: list[str] = Field(
        description="The GPUs' compute capabilities. Empty for TensorRT-RTX's default set, and with `ampere_plus`."
    )
    platform: str
    gpu: str | None = _optional("Classic TensorRT: the GPU's model.")
    sm_count: int | None = _optional("Classic TensorRT: the number of the GPU's streaming multiprocessors.")
    cuda: int | None = _optional("Classic TensorRT: the major version of CUDA that it was made for.")
    hardware_compatibility: str | None = _optional(
        "The hardware compatibility level. If it is set, `gpu`, `sm_count` and `cuda` are absent."
    )


class AvailableTarget(Target):
    compute_capability: list[str] = Field(description="The compute capabilities that a request may choose from.")
    devices: list[Gpu] = Field(
        [], description="The GPUs that build for this target.", exclude_if=lambda value: not value
    )

    def describe(self) -> str:
        hardware = f"compute capabilities {listed(self.compute_capability)}"
        if self.gpu:
            hardware = f"the GPU {self.gpu!r} (compute capability {listed(self.compute_capability)})"
        return f"{self.backend} {self.version} on {self.platform}, for {hardware}"

    def has(self, feature: Requirement) -> bool:
        return supports(feature, self.backend, self.version, next(iter(self.devices), None))

    def own(self) -> Target:
        """This machine's own target, with no hardware compatibility and no other platform."""
        return Target(**self.model_dump(exclude={"devices"}))


@dataclass(frozen=True)
class Choice:
    """The target chosen for a request, and the available targets and GPUs that can build for it."""

    target: Target
    sources: list[AvailableTarget]  # There are several only if hardware compatibility joins unlike GPUs.
    gpus: list[Gpu]  # Any of these may build. Empty if TensorRT-RTX has no GPU that can run the engine.
    number_types: Sequence[str] = ()

    @property
    def can_load(self) -> bool:
        return bool(self.gpus) and self.target.platform == self.sources[0].platform

    def has(self, feature: Requirement) -> bool:
        return supports(feature, self.target.backend, self.target.version, next(iter(self.gpus), None))

    def require(self, feature: Requirement) -> None:
        if not self.has(feature):
            gpu = next(iter(self.gpus), None)
            raise InvalidOptionsError(refusal(feature, self.target.backend, self.target.version, gpu))

    def require_number_types(self) -> None:
        """Refuse a target whose GPUs lack one of the model's types."""
        if (need := most_demanding(self.target.backend, self.number_types)) is None:
            return
        name, lowest = need
        asked = self.target.compute_capability or [gpu.compute_capability for gpu in self.gpus]
        if too_old := sorted({it for it in asked if not is_new_enough(it, lowest)}, key=numbers):
            remedy = "Use a service with such a GPU"
            if self.has(Feature.CHOSEN_CAPABILITIES):
                remedy = f"Ask for {lowest} or higher in target.compute_capability"
            raise InvalidOptionsError(
                f"This engine would hold {name.upper()}, which needs a GPU of compute capability {lowest} or higher, "
                f"and the target has {listed(too_old)}. {remedy}, or build the float model in fp16 for the older GPU.",
                min_compute_capability=lowest,
            )

    def only_source(self) -> AvailableTarget:
        if len(self.sources) > 1:
            raise _ambiguous(self.sources, "")
        return self.sources[0]


def choose(available: Sequence[AvailableTarget], wanted: TargetOptions, number_types: Sequence[str] = ()) -> Choice:
    """Choose the target for a request.

    `number_types`, such as FP8, do not affect the target. They only exclude GPUs that are too old.
    """
    lacks = [_lacking(source, wanted) for source in available]
    sources = [source for source, lacking in zip(available, lacks, strict=True) if not lacking]
    if not sources:
        nearest: list[str] = min(lacks, key=len, default=["any target"])
        raise TargetUnavailableError(
            f"This service cannot build for {listed(nearest)}. It has "
            f"{listed((source.describe() for source in available), '; and ') or 'none'}. Ask for one of these, "
            "or use a service that has that target.",
            available=[source.model_dump() for source in available],
        )
    target, *others = (_resolve(source, wanted) for source in sources)
    if any(other != target for other in others):
        raise _ambiguous(sources, ", or ask for one engine for them all with target.hardware_compatibility")
    lowest = min_compute_capability(target.backend, number_types)
    gpus = [gpu for source in sources for gpu in source.devices]
    traits = BACKENDS[target.backend]
    if traits.has_default_gpus:
        gpus = [gpu for gpu in gpus if is_chosen_or_default(gpu.compute_capability, target.compute_capability)]
    capable = [gpu for gpu in gpus if is_new_enough(gpu.compute_capability, lowest)]
    # Classic TensorRT cannot build without a GPU, so it keeps its own until `require_number_types` refuses them.
    return Choice(target, sources, gpus if traits.needs_gpu and not capable else capable, number_types)


def _lacking(source: AvailableTarget, wanted: TargetOptions) -> list[str]:
    level = wanted.hardware_compatibility
    lacking = [
        f"compute capability {capability}"
        for capability in wanted.compute_capability
        if not (numbers(capability) >= (8, 0) if level == "ampere_plus" else capability in source.compute_capability)
    ]
    if wanted.backend not in (None, source.backend):
        lacking.append(f"backend {wanted.backend}")
    if platform := _other_platform(source, wanted):
        if platform != WINDOWS:
            lacking.append(f"platform {platform!r}")
        elif not source.has(Feature.WINDOWS) or source.platform != _BUILDS_FOR_WINDOWS:
            lacking.append(f"platform {WINDOWS!r} (that needs {needs(Feature.WINDOWS)} on {_BUILDS_FOR_WINDOWS})")
    if wanted.version is not None and not f"{source.version}.".startswith(f"{wanted.version}."):
        lacking.append(f"version {wanted.version!r}")
    if wanted.gpu is not None and (source.gpu is None or gpu_model(wanted.gpu) != gpu_model(source.gpu)):
        lacking.append(f"GPU {wanted.gpu!r}" + ("" if source.gpu else " (name its compute capability instead)"))
    if level in _LEVELS and not source.has(_LEVELS[level]):
        lacking.append(f"hardware compatibility {level} (that needs {needs(_LEVELS[level])})")
    return lacking


def _other_platform(source: AvailableTarget, wanted: TargetOptions) -> str | None:
    """The requested platform if it needs a cross-platform build, and otherwise None."""
    is_covered = wanted.platform is None or loads_on_platform(source.backend, source.platform, wanted.platform)
    return None if is_covered else wanted.platform


def gpu_model(gpu: str) -> str:
    """Normalise a GPU's name by dropping brands, case and punctuation. An RTX 4070 stays distinct from a 4070 Ti."""
    return "".join(word for word in re.split(r"[\W_]+", gpu.lower()) if word not in _BRANDS)


def _resolve(source: AvailableTarget, wanted: TargetOptions) -> Target:
    changes: dict[str, Any] = {"platform": _other_platform(source, wanted) or source.platform}
    if source.has(Feature.CHOSEN_CAPABILITIES):
        changes["compute_capability"] = wanted.compute_capability
    if wanted.hardware_compatibility in _LEVELS:
        changes |= dict.fromkeys(("gpu", "sm_count", "cuda"))
        changes["hardware_compatibility"] = wanted.hardware_compatibility
    if wanted.hardware_compatibility == "ampere_plus":
        changes["compute_capability"] = []
    return source.own().model_copy(update=changes)


def _ambiguous(sources: Sequence[AvailableTarget], other_remedy: str) -> TargetUnavailableError:
    names = "backend", "gpu", "platform", "version"
    differing = (name for name in names if len({getattr(source, name) for source in sources}) > 1)
    return TargetUnavailableError(
        f"The request fits several targets: {listed((source.describe() for source in sources), '; and ')}. "
        f"Name one in target.{next(differing, 'gpu')}{other_remedy}.",
        available=[source.model_dump() for source in sources],
    )


def options_selecting(target: Target) -> TargetOptions:
    """Returns the target options that select exactly `target`, whichever other targets a machine has."""
    return TargetOptions.model_validate(target.model_dump(include=set(TargetOptions.model_fields), exclude_none=True))

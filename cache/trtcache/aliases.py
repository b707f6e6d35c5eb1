"""Aliases, which are movable names that point to one engine per target, and choosing the engine for a machine."""

import re
from collections.abc import Sequence
from datetime import datetime
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, Field, field_validator

from trtcache.capabilities import (
    BACKENDS,
    DEFAULT_CAPABILITIES,
    is_chosen_or_default,
    is_new_enough,
    loads_in_later_version,
    loads_on_platform,
    numbers,
    title,
)
from trtcache.errors import InvalidOptionsError, TargetUnavailableError, listed
from trtcache.options import parse_capability, parse_platform
from trtcache.section import AnyCase, Section
from trtcache.target import Target, gpu_model

MAX_ENGINES = 256

_NAME = re.compile(r"[a-z0-9][a-z0-9._-]{0,99}(:[a-z0-9][a-z0-9._-]{0,99})?")


def alias_name(text: str) -> str:
    """Check and normalise an alias's name. The name becomes part of a path, so every caller must use this."""
    if not _NAME.fullmatch(name := text.strip().lower()):
        raise InvalidOptionsError(
            f"{text!r:.250} cannot name an alias. Write NAME or NAME:TAG, each of up to 100 letters, digits and . _ -, "
            "such as detector:prod."
        )
    return name


class AliasedEngine(BaseModel):
    key: str
    target: Target
    version_compatible: bool = False
    min_compute_capability: str | None = Field(
        None, description="The lowest compute capability that has the engine's number types. Null if any will do."
    )
    embeds_plugins: bool = Field(
        False, description="The engine holds plugin libraries, so it loads only on the platform that it was built on."
    )

    @property
    def default_capabilities(self) -> list[str]:
        """The compute capabilities that the engine loads on if its target names none."""
        return [it for it in DEFAULT_CAPABILITIES if is_new_enough(it, self.min_compute_capability)]

    def describe(self) -> str:
        target, defaults = self.target, self.default_capabilities
        any_gpu = f"{defaults[0]}+"
        if BACKENDS[target.backend].has_default_gpus:
            any_gpu = listed(defaults).replace("12.0", "12.x")
        capabilities = listed(target.compute_capability) or any_gpu
        gpu = f"{target.gpu}, " if target.gpu else ""
        later = " or later" * self.version_compatible
        return f"{title(target.backend, target.version)}{later} on {target.platform} ({gpu}{capabilities})"


class Revision(BaseModel):
    revision: int = Field(
        description="The revision's number. It counts from 1, is never reused for a name, and serves as the ETag."
    )
    engines: list[AliasedEngine] = Field(description="Empty where the alias was deleted, or this revision is damaged.")
    updated_at: datetime
    damaged: bool = Field(
        False,
        description="The revision's file is damaged, so its engines are not known.",
        exclude_if=lambda value: not value,
    )

    @property
    def keys(self) -> list[str]:
        return [engine.key for engine in self.engines]


class Alias(Revision):
    name: str
    history: list[Revision] = Field([], description="The revisions before this one, newest first.")


class Aliases(BaseModel):
    items: list[Alias]


class Node(Section):
    """The machine that will load an engine. A field may be left out if only one engine fits without it."""

    backend: Annotated[str | None, AnyCase] = None
    version: str | None = Field(
        None, pattern=r"^[0-9]{1,6}(\.[0-9]{1,6}){0,3}$", description="The TensorRT version, in full or as a prefix."
    )
    platform: Annotated[str | None, BeforeValidator(parse_platform)] = None
    compute_capability: Annotated[str | None, BeforeValidator(lambda it: it and parse_capability(it))] = None
    gpu: str | None = None
    sm_count: int | None = None
    cuda: int | None = Field(None, description="The major version of CUDA that its TensorRT was made for.")

    @field_validator("*", mode="before")
    @classmethod
    def _not_blank(cls, value: object) -> object:
        """Refuse an empty value. It usually comes from an unset shell variable, and would turn a check off."""
        if isinstance(value, str) and not value.strip():
            raise ValueError("it is empty; give a value, or leave it out")
        return value

    def describe(self) -> str:
        given = self.model_dump(exclude_none=True)
        return listed(f"{name.replace('_', ' ')} {value!s:.100}" for name, value in given.items()) or "nothing stated"


def choose_engine(name: str, engines: Sequence[AliasedEngine], node: Node) -> AliasedEngine:
    """Choose, among the engines that load on the node, the engine whose target matches it most closely."""
    fitting = [engine for engine in engines if _software_fits(engine, node) and _hardware_fits(engine, node)]
    certain = [engine for engine in fitting if _hardware_is_known(engine.target, node)]
    is_one_software = len({(it.target.backend, node.platform or it.target.platform) for it in fitting}) == 1 and (
        len({it.target.version for it in fitting}) == 1 or len(numbers(node.version or "0")) >= 3
    )
    if len(fitting) == 1:
        return fitting[0]
    if certain and is_one_software:
        best, *others = sorted(certain, key=lambda engine: _specificity_order(engine, node))
        if not others or _specificity_order(best, node) < _specificity_order(others[0], node):
            return best
    fault, remedy = "No engine of", "Build one for this node, and add it to the alias."
    if fitting:
        fault, remedy = "More than one engine of", "Give more of the node's fields."
    raise TargetUnavailableError(
        f"{fault} {name} may load on this node. The node has: {node.describe()}. The alias has: "
        f"{listed((engine.describe() for engine in engines), '; ')}. {remedy}",
        available=[engine.target.model_dump() for engine in engines],
    )


def _software_fits(engine: AliasedEngine, node: Node) -> bool:
    target = engine.target
    if node.backend not in (None, target.backend):
        return False
    platform = node.platform or target.platform
    is_portable = not engine.embeds_plugins and loads_on_platform(target.backend, target.platform, platform)
    if platform != target.platform and not is_portable:
        return False
    if node.version is None:
        return True
    built, has = numbers(target.version), numbers(node.version)
    return built[: len(has)] == has or (engine.version_compatible and loads_in_later_version(built, has))


def _hardware_fits(engine: AliasedEngine, node: Node) -> bool:
    target = engine.target
    if capability := node.compute_capability:
        if not is_new_enough(capability, engine.min_compute_capability):
            return False
        if BACKENDS[target.backend].has_default_gpus:
            return is_chosen_or_default(capability, target.compute_capability)
        if target.hardware_compatibility == "ampere_plus":
            return numbers(capability) >= (8, 0)
        if capability not in target.compute_capability:
            return False
    pairs = [(node.sm_count, target.sm_count), (node.cuda, target.cuda)]
    is_other_model = node.gpu and target.gpu and gpu_model(node.gpu) != gpu_model(target.gpu)
    return not is_other_model and all(None in pair or pair[0] == pair[1] for pair in pairs)


def _hardware_is_known(target: Target, node: Node) -> bool:
    return bool(node.gpu if target.gpu else node.compute_capability)


def _specificity_order(engine: AliasedEngine, node: Node) -> tuple[object, ...]:
    """A sort key that puts the engine whose target matches the node most closely first."""
    target = engine.target
    newest_first = tuple(-number for number in numbers(target.version))
    gpu_kinds = len(target.compute_capability) or 100 + len(engine.default_capabilities)
    return newest_first, target.platform != node.platform, target.gpu is None, gpu_kinds, engine.version_compatible

"""Aliases, which are movable names that point to one engine per target, and choosing the engine for a machine."""

import hashlib
import re
from collections.abc import Mapping, Sequence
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
from trtcache.section import AnyCase, Section, VersionPrefix
from trtcache.target import Target, gpu_model

MAX_ENGINES = 256
MAX_MEMBERS = 64
MAX_MESSAGE_LENGTH = 1000
WHOLE = ""  # An alias without members counts as having this one member.
_MEMBER = re.compile(r"[a-z0-9][a-z0-9_-]{0,63}")

_NAME = re.compile(r"[a-z0-9][a-z0-9._-]{0,99}(:[a-z0-9][a-z0-9._-]{0,99})?")


def alias_name(text: str) -> str:
    """Check and normalise an alias's name. The name becomes part of a path, so every caller must use this."""
    if not _NAME.fullmatch(name := text.strip().lower()):
        raise InvalidOptionsError(
            f"{text!r:.250} cannot name an alias. Write NAME or NAME:TAG, each of up to 100 letters, digits and . _ -, "
            "such as detector:prod."
        )
    return name


def member_name(text: str) -> str:
    """Check and normalise a member's name, which becomes a file's name when the alias is pulled."""
    if not _MEMBER.fullmatch(name := text.strip().lower()):
        raise InvalidOptionsError(
            f"{text!r:.100} cannot name a member. Use up to 64 letters, digits, _ and -, such as encoder."
        )
    return name


# These are the keys of an alias's engines, or the keys of each member's engines.
AliasKeys = Sequence[str] | Mapping[str, Sequence[str]]


class AliasedPart(BaseModel):
    index: int
    key: str | None = Field(description="An engine part's key. Null for a part that stays ONNX.")
    sha256: str = Field(description="The SHA-256 of the part's engine, or of its ONNX file.")
    data_sha256: str | None = Field(None, description="The SHA-256 of an ONNX part's weights, if it has over 2 GB.")


def digest_of_parts(parts: Sequence[AliasedPart]) -> str:
    """One SHA-256 that stands for all the files of a partitioned model."""
    lines = (f"{it.index} {it.key or '-'} {it.sha256} {it.data_sha256 or '-'}\n" for it in parts)
    return hashlib.sha256("".join(lines).encode()).hexdigest()


class AliasedEngine(BaseModel):
    key: str
    sha256: str | None = Field(
        None,
        description="The engine's SHA-256 when the revision was made, or a digest of `parts`. Null in a revision of "
        "trtcache 0.1.",
    )
    parts: list[AliasedPart] = Field([], description="A partitioned model's parts.", exclude_if=lambda it: not it)
    name: str | None = Field(None, description="The model's name. Null if it had none, or is no longer known.")
    precision: str | None = None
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

    @property
    def slot(self) -> str:
        """Where the engine loads. An alias, or a member of one, has at most one engine for each slot."""
        # For the default GPUs, an FP8 engine and an FP16 one have one target, but load in different places.
        return f"{self.target.model_dump_json()} {[] if self.target.compute_capability else self.default_capabilities}"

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
    engines: list[AliasedEngine] = Field(
        description="Empty where the alias has members, was deleted, or this revision is damaged."
    )
    # Members are not listed in `engines`, where an older client would take one of them for the whole.
    members: dict[str, list[AliasedEngine]] = Field(
        {}, description="The engines of each member, in place of `engines`.", exclude_if=lambda value: not value
    )
    updated_at: datetime
    actor: str | None = Field(None, description="The name of the token or local user that made the revision.")
    message: str | None = None
    damaged: bool = Field(
        False,
        description="The revision's file is damaged, so its engines are not known.",
        exclude_if=lambda value: not value,
    )

    @property
    def by_member(self) -> dict[str, list[AliasedEngine]]:
        """The engines of each member. An alias without members has the one member WHOLE, and a deleted one none."""
        return self.members or ({WHOLE: self.engines} if self.engines else {})

    @property
    def is_deletion(self) -> bool:
        return not (self.by_member or self.damaged)

    @property
    def keys(self) -> list[str]:
        """The keys of all members' engines."""
        return [engine.key for engines in self.by_member.values() for engine in engines]

    @property
    def keys_with_parts(self) -> list[str]:
        parts = [part.key for engines in self.by_member.values() for it in engines for part in it.parts if part.key]
        return list(dict.fromkeys([*self.keys, *parts]))

    def has_engines_of(self, newer: "Revision") -> bool:
        """Whether both name the same members, keys and bytes. A digest that was not recorded counts as equal."""
        ours, theirs = (
            {(member, it.key): it.sha256 for member, engines in revision.by_member.items() for it in engines}
            for revision in (self, newer)
        )
        return not self.damaged and ours.keys() == theirs.keys() and all(ours[it] in (None, theirs[it]) for it in ours)


class Alias(Revision):
    name: str
    history: list[Revision] = Field([], description="The revisions before this one, newest first.")
    warnings: list[str] = Field([], description="Only in the answer to a move.", exclude_if=lambda value: not value)


class Aliases(BaseModel):
    items: list[Alias]


class Node(Section):
    """The machine that will load an engine. A field may be left out if only one engine fits without it."""

    backend: Annotated[str | None, AnyCase] = None
    version: VersionPrefix | None = Field(None, description="The TensorRT version, in full or as a prefix.")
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

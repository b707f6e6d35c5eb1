"""The public types for comparing two engines' outputs, promoting engines to an alias, and rebuilding engines."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from trtcache.accuracy import OutputAccuracy
from trtcache.aliases import MAX_ENGINES, Alias, AliasKeys
from trtcache.errors import InvalidOptionsError
from trtcache.options import TargetOptions
from trtcache.preprocess import Preprocess
from trtcache.record import Failure, JobRecord
from trtcache.request import Digest
from trtcache.section import Section
from trtcache.target import Target

DEFAULT_PROMOTION_COSINE = 0.99
_RECIPE = "How images become the model's input. Default: the recipe in either engine's request."


class AliasRequest(Section):
    keys: list[str] | None = Field(None, description="One key for each target.")
    members: dict[str, list[str]] | None = Field(None, description="In place of `keys`: the keys of each member.")
    message: str | None = Field(None, description="Why the alias moves. Its history keeps this.")

    def alias_keys(self) -> AliasKeys:
        if (self.keys is None) == (self.members is None):
            raise InvalidOptionsError('Give either "keys", a list, or "members", an object with a list for each.')
        return self.members or self.keys or []


class ComparisonRequest(Section):
    key: str = Field(description="The engine whose outputs count as right.")
    other: str
    validation_data: Digest
    preprocess: Preprocess | None = Field(None, description=_RECIPE)


class ComparisonRecord(JobRecord):
    """How close the outputs of two engines' graphs are. Both run on the CPU, with their precision simulated."""

    keys: tuple[str, str]
    samples: int | None = None
    cosine: float | None = Field(None, description="Lowest cosine similarity among the outputs.")
    top1_agreement: float | None = Field(None, description="Lowest top-1 agreement among the outputs that have one.")
    outputs: list[OutputAccuracy] = Field([], description="In these, the first engine stands for the original model.")
    is_constant: bool = Field(
        False, description="Each output of the first engine is one value throughout, so the figures show nothing."
    )

    def summary(self) -> str:
        figures = {"cosine": self.cosine, "top-1 agreement": self.top1_agreement}
        found = ", ".join(f"{name} {value:.6g}" for name, value in figures.items() if value is not None)
        return f"{self.keys[1][:12]} against {self.keys[0][:12]} on {self.samples} samples: {found or 'no numbers'}"


def describe_constant_outputs(key: str) -> str:
    return f"The data shows nothing, because each output of {key[:12]} is one value throughout."


class PromotionRequest(AliasRequest):
    validation_data: Digest | None = Field(
        None, description="Samples for the comparisons, except for the members in `member_data`."
    )
    member_data: dict[str, Digest] = Field({}, description="Samples by member, for members that take other inputs.")
    preprocess: Preprocess | None = Field(None, description=_RECIPE)
    min_cosine: float = Field(DEFAULT_PROMOTION_COSINE, ge=-1, le=1)
    min_top1_agreement: float | None = Field(None, ge=0, le=1)


class Promotion(BaseModel):
    status: Literal["comparing", "promoted"] = Field(description="While `comparing`, repeat the request to go on.")
    comparisons: list[ComparisonRecord]
    alias: Alias | None = Field(None, description="The alias once it has moved.")


class RebuildRequest(Section):
    options: dict[str, Any] = Field({}, description="Build options that override those of the engine's request.")


class AliasRebuildRequest(Section):
    target: TargetOptions = Field(TargetOptions(), description="The fields that override each engine's request.")
    message: str | None = None
    started: list[str] = Field(
        [],
        max_length=MAX_ENGINES,
        description="When the request is repeated: the `started` of its last answer. If one of these builds has "
        "failed, it is reported and not started again.",
    )


class RebuiltEngine(BaseModel):
    key: str = Field(description="The engine that the alias had.")
    member: str | None = None
    status: Literal["current", "covered", "absent", "queued", "building", "ready", "added", "failed"] = Field(
        description="`current`: it is for the wanted target already. `covered`: another engine of the alias is. "
        "`absent`: a dry run would build it. `ready`: it is built, but not yet in the alias."
    )
    new_key: str | None = None
    target: Target | None = Field(None, description="The new engine's target.")
    error: Failure | None = None


class AliasRebuild(BaseModel):
    name: str
    status: Literal["building", "moved", "unchanged"] = Field(description="While `building`, repeat the request.")
    revision: int | None = None
    engines: list[RebuiltEngine] = []
    started: list[str] = Field([], description="The keys of the builds that have been started.")
    warnings: list[str] = []
    error: Failure | None = Field(None, description="Why no engine of the alias could be looked at.")

    @property
    def has_failures(self) -> bool:
        return bool(self.error) or any(engine.error for engine in self.engines)

    @property
    def active_keys(self) -> list[str]:
        keys = (it.new_key for it in self.engines if it.status in ("queued", "building"))
        return [key for key in keys if key and key in self.started]

"""A job, which is the work that one key waits for, and the results that it can have."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

from pydantic import Field

from trtcache.accuracy import Accuracy
from trtcache.explain import Miss
from trtcache.keys.specs import BuildSpec
from trtcache.record import ACTIVE, CalibrationUse, Failure
from trtcache.request import BuildRequest
from trtcache.store.kinds import Kind
from trtcache.store.manifests import StoredPart
from trtcache.store.names import blob_key
from trtcache.support.checksums import ChecksummedModel, FileDigest
from trtcache.target import Target

JobKind = Literal["engine", "table", "analysis", "comparison"]


class Job(ChecksummedModel):
    id: str  # It tells this job from an earlier or later one with the same key.
    status: Literal["queued", "building", "failed", "cancelled"]
    request: BuildRequest
    spec: BuildSpec = Field(alias="plan")  # The alias is the member's name in stored files.
    created_at: datetime
    new_blobs: dict[str, int]  # These are the uploads that came with the request, each with its modification time.
    error: Failure | None = None
    request_id: str | None = None  # The service's log names the request that made the job.
    miss: Miss | None = None
    asked_for: bool = True  # It is false while the engine is wanted only as a part of a partitioned model.
    caller: str | None = None  # This is the name of the token that asked for the job.
    actor: str | None = None  # This is the token's name, or the local user's.
    # This maps each file field of the request, such as `calibration_data`, to the file's name.
    file_names: dict[str, str] = {}
    turn: int = 0  # Jobs run in the order of their turns, and then of their ages.

    @property
    def key(self) -> str:
        return self.spec.key

    @property
    def is_active(self) -> bool:
        return self.status in ACTIVE

    @property
    def kind(self) -> JobKind:
        """What the job makes. It follows from the spec, so that the jobs of every release have a kind."""
        if self.spec.target is not None:
            return "engine"
        return "table" if self.spec.calibration else "comparison" if self.spec.comparison else "analysis"

    @property
    def required_target(self) -> Target | None:
        """The target that a machine must have to run this job. Most calibrations can run on any machine."""
        named = self.spec.key_parts.get("target") or self.spec.key_parts.get("calibrator")
        return Target.model_validate(named) if named else None

    def digests(self) -> list[str]:
        """The uploads that the job reads."""
        compared = self.spec.comparison.digests() if self.spec.comparison else []
        return list(dict.fromkeys([*self.request.digests(), *compared]))

    def needs(self) -> list[tuple[Kind, str]]:
        """The items that the job reads or makes. The table is first, since it must reach a bucket soonest."""
        sides = self.spec.comparison.graphs if self.spec.comparison else ()
        needs = []
        for spec in (self.spec, *(graph.spec for side in sides for graph in side if graph.spec)):
            needs += [("calibration", spec.calibration.key)] if spec.calibration else []
            runs = (spec.calibration and spec.calibration.statistics, spec.lowering and spec.lowering.ranges)
            needs += [("statistics", run.key) for run in runs if run]
        if self.kind == "engine":
            needs += [("engines", self.key), ("models", self.key)]
        elif self.kind != "table":
            needs.append(("statistics", self.key))
        return needs + [("blobs", blob_key(digest)) for digest in self.digests()]

    def joined_by(self, other: "Job") -> "Job":
        """This job, changed so that its one build also delivers what an equal request asks for."""
        old, new = self.request.options, other.request.options
        delivery_options = {
            "use_static_engine": old.use_static_engine or new.use_static_engine,
            "inspector_serialize": old.inspector_serialize or new.inspector_serialize,
            "debug": old.debug.model_copy(update={"save_model": old.debug.save_model or new.debug.save_model}),
            "labels": old.labels | new.labels,
        }
        request = self.request.model_copy(update={"options": old.model_copy(update=delivery_options)})
        return self.model_copy(update={"request": request, "asked_for": self.asked_for or other.asked_for})


@dataclass(frozen=True)
class EngineResult:
    """A worker has built an engine, and left it in the job's folder."""

    engine: FileDigest
    info: dict[str, Any]
    calibration: CalibrationUse | None
    accuracy: Accuracy | None
    warnings: list[str]
    seconds: float


@dataclass(frozen=True)
class PartitionResult:
    """A worker has split a model, and left the files of the parts in the job's folder."""

    parts: list[StoredPart]
    files: dict[str, FileDigest]
    warnings: list[str]
    seconds: float
    outputs: Sequence[str] = ()  # These are the names of the whole model's outputs.


@dataclass(frozen=True)
class AlreadyStored:
    """A worker has stored the job's whole result itself: a table, an analysis or a saved model."""


Result = EngineResult | PartitionResult | AlreadyStored | Failure

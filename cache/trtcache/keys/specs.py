"""A request resolved against its model and this machine: all that is known before any work starts."""

from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import BaseModel

from trtcache.options import AccuracyOptions, BuilderOptions, Profile
from trtcache.precisions import RequestedPrecision
from trtcache.preprocess import Preprocess
from trtcache.target import Target

# The "methods" of tables that are not computed from data.
SCALES_FROM_MODEL = "qdq"
SCALES_SUPPLIED = "supplied"

NATIVE = "native"  # TensorRT's own calibrator


@dataclass(frozen=True)
class PluginDigests:
    """SHA-256 by name, in the order of the names, with the directory's libraries that the named ones need."""

    engine: dict[str, str] = field(default_factory=dict)  # all of them
    calibration: dict[str, str] = field(default_factory=dict)  # those that ONNX Runtime loads


class DataSpec(BaseModel):
    """A data set, and how it is fed to the model."""

    role: Literal["calibration_data", "validation_data"]
    data: str
    batch_size: int = 1
    preprocess: Preprocess = Preprocess()

    def key_parts(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude={"role"}, exclude_defaults=True)


class StatisticsSpec(BaseModel):
    """One run of the model over a data set. Every method's scales come from its result."""

    key: str
    feed: DataSpec


class CalibrationSpec(BaseModel):
    key: str
    key_parts: dict[str, Any]
    method: str
    percentile: float
    statistics: StatisticsSpec | None  # None where the scales are supplied, the model's own, or TensorRT's
    native: DataSpec | None = None  # what TensorRT's own calibrator is fed


class LoweringSpec(BaseModel):
    precision: RequestedPrecision
    remainder: Literal["fp32", "fp16"]
    ranges: StatisticsSpec | None  # shows what would overflow in a cast
    check: DataSpec | None
    limits: AccuracyOptions
    keep_float: list[str] = []  # node names, for messages; the key has their places


class BuildSpec(BaseModel):
    key: str
    key_parts: dict[str, Any]
    graph_hash: str
    tensor_names: str
    node_names: str
    structure: str | None = None  # the graph hash without the weights' values
    interface: str | None = None  # a digest of the inputs' names, types and ranks
    precision: str
    number_types: tuple[str, ...] | None = None  # those of precisions.py in the engine; None in older plans
    target: Target | None  # None for a job that makes a table or an analysis, and no engine
    plugins: dict[str, str] = {}
    embeds_plugins: bool = False
    folds: bool = False
    min_part_nodes: int | None = None  # None unless the model may be partitioned
    profiles: list[Profile] = []
    builder: BuilderOptions = BuilderOptions()
    calibration: CalibrationSpec | None
    lowering: LoweringSpec | None = None
    check: DataSpec | None = None  # what the engine is run on, where a GPU can load it
    limits: AccuracyOptions = AccuracyOptions()  # for that run
    warnings: list[str] = []  # true of the result, whoever asks for it

    @property
    def engine_target(self) -> Target:
        assert self.target is not None
        return self.target

    def feeds(self) -> list[DataSpec]:
        """The data sets that the job reads."""
        runs = [self.calibration and self.calibration.statistics, self.lowering and self.lowering.ranges]
        feeds = [*(run.feed for run in runs if run), self.lowering and self.lowering.check]
        feeds += [self.calibration.native if self.calibration else None, self.check]
        return list({feed.role: feed for feed in feeds if feed}.values())

"""Build specs. A spec is a request resolved against its model and target, before any work starts."""

from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import BaseModel, Field

from trtcache.options import AccuracyOptions, BuilderOptions, DimRange, Profile, QuantizationOptions
from trtcache.precisions import RequestedPrecision
from trtcache.preprocess import Preprocess
from trtcache.request import BuildRequest
from trtcache.target import Target

# The "methods" of tables that are not computed from data.
SCALES_FROM_MODEL = "qdq"
SCALES_SUPPLIED = "supplied"

NATIVE = "native"  # TensorRT's own calibrator


@dataclass(frozen=True)
class PluginDigests:
    """The SHA-256 of each plugin by file name, sorted. Libraries that the plugins link to in their folder count too."""

    engine: dict[str, str] = field(default_factory=dict)  # every library that the build loads
    calibration: dict[str, str] = field(default_factory=dict)  # the libraries that ONNX Runtime loads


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
    native: DataSpec | None = None  # the data for TensorRT's own calibrator


class LoweringSpec(BaseModel):
    precision: RequestedPrecision
    remainder: Literal["fp32", "fp16"]
    ranges: StatisticsSpec | None  # the statistics that show which tensors would overflow in a cast
    check: DataSpec | None
    limits: AccuracyOptions
    fit: DataSpec | None = None  # the data to which smoothing and the rounding of weights are fitted
    smoothing: bool = False
    block_size: int = QuantizationOptions().block_size
    has_reference: bool = False  # whether the check compares with the request's reference_model
    widens_bf16: bool = Field(False, exclude_if=lambda value: not value)  # The model is in BF16, and FP16 is asked for.
    keep_float: list[str] = []  # Node names, for messages. The key holds the nodes' positions instead.


class ComparedGraph(BaseModel):
    """The graph of one engine, or of one part of a partitioned model."""

    request: BuildRequest
    spec: "BuildSpec | None" = None  # None for a part that stays ONNX
    kept_float: list[str] | None = None  # the nodes that the build left in a higher precision


class ComparisonSpec(BaseModel):
    keys: tuple[str, str]
    graphs: tuple[list[ComparedGraph], list[ComparedGraph]]  # for each key, in the order in which they run

    def digests(self) -> list[str]:
        return [digest for side in self.graphs for graph in side for digest in graph.request.digests()]


class BuildSpec(BaseModel):
    key: str
    key_parts: dict[str, Any]
    graph_hash: str
    tensor_names: str
    node_names: str
    structure: str | None = None  # the graph hash without the weights' values
    interface: str | None = None  # a digest of the inputs' names, types and ranks
    precision: str
    number_types: tuple[str, ...] | None = None  # the engine's NUMBER_TYPES; None in older specs
    target: Target | None  # None for a job that makes a table or an analysis, and no engine
    plugins: dict[str, str] = {}
    embeds_plugins: bool = False
    folds: bool = False
    min_part_nodes: int | None = None  # None unless the model may be partitioned
    profiles: list[Profile] = []
    # For partitioning, these are the ranges of the axes whose sizes depend on data.
    inner_dims: dict[str, DimRange] = Field({}, exclude_if=lambda value: not value)
    builder: BuilderOptions = BuilderOptions()
    calibration: CalibrationSpec | None
    lowering: LoweringSpec | None = None
    check: DataSpec | None = None  # the data that the engine is run on, if a GPU can load it
    limits: AccuracyOptions = AccuracyOptions()  # the limits for the run on the GPU
    comparison: ComparisonSpec | None = Field(None, exclude_if=lambda it: it is None)  # `check` is its data
    warnings: list[str] = []  # warnings that hold for every request with this key

    @property
    def engine_target(self) -> Target:
        assert self.target is not None
        return self.target

    def feeds(self) -> list[DataSpec]:
        """The data sets that the job reads."""
        runs = [self.calibration and self.calibration.statistics, self.lowering and self.lowering.ranges]
        feeds = [*(run.feed for run in runs if run), self.lowering and self.lowering.check]
        feeds += [
            self.lowering and self.lowering.fit,
            self.calibration.native if self.calibration else None,
            self.check,
        ]
        return list({feed.role: feed for feed in feeds if feed}.values())


ComparedGraph.model_rebuild()
ComparisonSpec.model_rebuild()

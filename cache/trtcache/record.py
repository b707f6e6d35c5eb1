"""The public types that describe an engine, its build job and the cache's statistics."""

from datetime import datetime
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from trtcache.accuracy import Accuracy
from trtcache.errors import NotReadyError, TrtcacheError, error_class
from trtcache.explain import Miss
from trtcache.parts import Part
from trtcache.target import Target

Status = Literal["queued", "building", "ready", "failed", "cancelled", "absent"]
ACTIVE: tuple[Status, ...] = ("queued", "building")


class Failure(BaseModel):
    """An error as data. Extra fields give details, such as `missing` or `nodes`."""

    model_config = ConfigDict(extra="allow")

    code: str
    detail: str = Field(description="What is wrong, with what, and what to do.")
    retryable: bool = Field(description="Whether the same request may succeed later.")

    @classmethod
    def of(cls, error: TrtcacheError) -> Self:
        # Messages quote callers' text, which can hold lone surrogates that UTF-8 cannot.
        detail = error.detail.encode(errors="backslashreplace").decode()
        return cls(code=error.code, detail=detail, retryable=error.retryable, **error.extra)

    def to_error(self, **extra: Any) -> TrtcacheError:
        return error_class(self.code)(self.detail, **(self.model_extra or {}) | extra)


class Progress(BaseModel):
    step: Literal["load", "fold", "analyse", "calibrate", "lower", "check", "repair", "parse", "build", "publish"]
    phase: str | None = Field(None, description="Within `build`, the phase that TensorRT reports.")
    fraction: float = Field(0, ge=0, le=1, description="How much of this step is done, from 0 to 1.")


class EngineFile(BaseModel):
    size: int
    sha256: str
    kept: bool = Field(
        description="Whether the cache keeps the engine. If not, it can be downloaded for ten minutes after the build."
    )


class CalibrationUse(BaseModel):
    key: str
    cached: bool = Field(description="The calibration table was already in the cache.")
    method: str = Field(description="`qdq` for scales read from the model, and `supplied` for a table's.")
    samples: int | None
    tensors: int = Field(
        description="The number of tensors in the table. For a supplied table, the number that matched the model."
    )
    table_entries: int | None = Field(None, description="How many entries the supplied table had.")


class Source(BaseModel):
    """The request that built an engine. A hit never changes it."""

    name: str | None = Field(None, description="The name of the model's file, if the request gave it.")
    model: str | None = Field(None, description="The model's digest. Null for an engine that was imported alone.")
    external_data: dict[str, str] = {}
    calibration_data: str | None = None
    validation_data: str | None = None
    calibration_table: str | None = None
    reference_model: str | None = None
    file_names: dict[str, str] = Field({}, description="The names of the other files, by request field.")
    options: dict[str, Any] = Field({}, description="The request's options, without its labels.")
    kept: bool = Field(
        False, description="The cache has these files or an equal request's, so it can rebuild and compare the engine."
    )
    wanted: bool = Field(
        False, description="The engine is pinned or aliased, but its files are gone. The next build request sends them."
    )
    imported: bool = Field(False, description="The engine was built elsewhere.")


class BuiltBy(BaseModel):
    actor: str | None = Field(
        description="The token's name, or the local user's. Null for a request to a service that has no tokens."
    )
    trtcache: str = Field(description="The version of trtcache that stored the engine.")


class AliasMember(BaseModel):
    """Which member of which revision a record was resolved as."""

    name: str
    revision: int
    member: str
    members: list[str] = Field(description="All members of that revision.")


class PartOf(BaseModel):
    """A partitioned model that has an engine as one of its parts."""

    key: str
    name: str | None
    index: int = Field(description="The part's place in the model.")


class JobRecord(BaseModel):
    key: str
    status: Status
    cached: bool = Field(False, description="The result was already in the cache when this request came.")
    graph_hash: str
    key_parts: dict[str, Any] = Field(description="Everything that the key covers.")
    queue_position: int | None = Field(None, description="While the job is queued, its place in line. 1 is next.")
    progress: Progress | None = None
    created_at: datetime | None = Field(
        None, description="When the result was stored. Until then, when the job was accepted."
    )
    warnings: list[str] = []
    error: Failure | None = None
    links: dict[str, str] = {}

    @property
    def is_active(self) -> bool:
        return self.status in ACTIVE

    def raise_if_failed(self) -> None:
        if self.error is not None:
            raise self.error.to_error(key=self.key, record=self.links["self"])
        if self.status == "cancelled":
            raise NotReadyError(f"The job {self.key} was cancelled. Repeat the request to start it.", key=self.key)


class CalibrationRecord(JobRecord):
    method: str
    samples: int | None = None
    tensors: int | None = None


class Record(JobRecord):
    precision: str = Field(
        description="The requested precision. For a model that came quantized, its own: int8, fp8, int4 or fp4."
    )
    name: str | None = Field(None, description="The model's name for display: that of the source, also during a build.")
    target: Target
    min_compute_capability: str | None = Field(
        None, description="The lowest compute capability that has the engine's number types. Null if any will do."
    )
    engine: EngineFile | None = None
    calibration: CalibrationUse | None = None
    accuracy: Accuracy | None = Field(
        None, description="Null if the model was not converted to a lower precision and no GPU ran the engine."
    )
    miss: Miss | None = Field(None, description="Why the request missed the cache. Null in the answer to a hit.")
    parts: list[Part] | None = Field(
        None, description="The parts of a partitioned model, which has no `engine` of its own."
    )
    labels: dict[str, str] = {}
    pinned: bool = Field(False, description="A pinned engine is never evicted.")
    build_seconds: float | None = None
    source: Source | None = Field(None, description="Null while its job is active, and for an entry of trtcache 0.1.")
    built_by: BuiltBy | None = None
    aliases: list[str] = Field(
        [], description="Only in a listing: the aliases that point at this engine.", exclude_if=lambda value: not value
    )
    part_of: list[PartOf] = Field(
        [], description="The models that have this engine as a part. A hit omits it.", exclude_if=lambda it: not it
    )
    alias: AliasMember | None = Field(
        None, description="Only in the answer for a member of an alias.", exclude_if=lambda value: value is None
    )

    @property
    def wants_source(self) -> bool:
        """Whether the cache asks for this engine's files. An older server, which has no `source`, never does."""
        if self.source is None:
            return self.cached and "source" in self.model_fields_set
        return self.source.wanted

    @property
    def lacks_table(self) -> bool:
        """Whether this is a sound INT8 engine whose calibration table has been lost."""
        return self.status == "ready" and self.calibration is not None and "calibration" not in self.links


class Page(BaseModel):
    items: list[Record]
    next: str | None = Field(description="The `cursor` for the next page; null on the last.")
    total: int | None = Field(None, description="The number of records on all pages. Null with `count=false`.")


class Use(BaseModel):
    count: int
    bytes: int


class Stats(BaseModel):
    """Totals for the cache directory, over all processes that use it. Counts restart if the index is rebuilt."""

    size: int = Field(description="Bytes that count towards `max_size`.")
    max_size: int
    reserved: int = Field(description="Bytes set aside for uploads in progress.")
    stored: dict[str, Use] = Field(description="By kind: engines, calibration, statistics, models, blobs and damaged.")
    pinned: int
    queued: int
    building: int
    hits: int
    misses: int
    hit_rate: float | None
    builds: int
    failures: int
    evictions: int
    damaged: int = Field(0, description="How often a damaged file was found.")
    build_seconds: float
    seconds_saved: float = Field(description="The sum, over all hits, of the time that the engine took to build.")

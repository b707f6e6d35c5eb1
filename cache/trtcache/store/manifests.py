"""Manifests. A manifest says what a stored folder is, and lists its files with the digests that prove them intact."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Protocol, Self, TypeVar

from pydantic import BaseModel, Field

from trtcache.accuracy import Accuracy
from trtcache.explain import Miss
from trtcache.keys.specs import BuildSpec
from trtcache.options import Options
from trtcache.parts import Part, Tensor
from trtcache.record import BuiltBy, CalibrationUse
from trtcache.request import BuildRequest
from trtcache.store.names import BUILD_LOG, engine_name, info_name, table_name
from trtcache.support.checksums import ChecksummedModel, FileDigest


class Manifest(Protocol):
    @property
    def key(self) -> str: ...

    @property
    def files(self) -> dict[str, FileDigest]: ...

    def dump(self) -> bytes: ...

    @classmethod
    def load(cls, data: bytes) -> Self: ...


AnyManifest = TypeVar("AnyManifest", bound=Manifest)


class StoredPart(BaseModel):
    part: Part
    request: BuildRequest | None = None  # This request builds the part's engine, from files in the whole model's entry.


class Substitute(BaseModel):
    """An equal request, such as one for a re-exported model, whose files are kept in place of a source's lost files.

    Options, tables and statistics name nodes and tensors, so the files are only ever used with this request and spec.
    """

    request: dict[str, Any]
    names: dict[str, str]
    spec: BuildSpec


class StoredSource(BaseModel):
    """What an entry was built from. Its files are ordinary uploads, so entries that share a file share its bytes."""

    # The request is plain JSON, so that a trtcache which lacks one of its options can still serve the entry.
    request: dict[str, Any] = {}
    names: dict[str, str] = {}  # These are the names of the files, by request field, such as "model".
    imported: bool = False
    # This is true if a source file is gone from the bucket. Without a bucket, the disk is checked instead.
    pruned: bool = False
    wanted: bool = False  # A file was missing when the entry was pinned or aliased, so the next hit should bring it.
    # With a substitute, `pruned`, `wanted` and `digests` are about its files. The request above never changes.
    substitute: Substitute | None = Field(None, exclude_if=lambda it: it is None)

    @classmethod
    def of(cls, request: BuildRequest, names: Mapping[str, str]) -> Self:
        request = request.model_copy(update={"options": request.options.model_copy(update={"labels": {}})})
        return cls(request=request.as_sent(), names=dict(names))

    @property
    def in_use(self) -> "Substitute | StoredSource":
        """The request and the file names that a rebuild or a comparison uses."""
        return self.substitute or self

    @property
    def digests(self) -> list[str]:
        """The files that a rebuild or a comparison needs."""
        request = self.in_use.request
        single = [value for value in request.values() if isinstance(value, str)]
        return list(dict.fromkeys([*single, *request.get("external_data", {}).values()]))

    def as_built(self) -> Self:
        """The source as the build recorded it, without the notes on which files this cache has."""
        return self.model_copy(update={"pruned": False, "wanted": False, "substitute": None})


class EngineManifest(ChecksummedModel):
    """The manifest of an entry, which is one engine or one partitioned model."""

    spec: BuildSpec = Field(alias="plan")  # The alias is the member's name in stored files.
    engine: FileDigest | None  # A partitioned model has no engine of its own.
    parts: list[StoredPart] = []
    outputs: list[str] = Field([], exclude_if=lambda it: not it)  # These are the outputs of a partitioned model.
    miss: Miss | None = None
    files: dict[str, FileDigest]  # The engine and the info file are listed only if they were to be kept.
    lost_files: list[str] = []  # The log and the info file move here from `files` when they are found damaged.
    calibration: CalibrationUse | None
    accuracy: Accuracy | None
    warnings: list[str]
    created_at: datetime
    build_seconds: float
    source: StoredSource | None = None  # An entry of trtcache 0.1 gets it from the next hit that brings the files.
    built_by: BuiltBy | None = None
    attestation: str | None = Field(None, exclude_if=lambda it: it is None)  # This is a Sigstore bundle, as JSON.

    @property
    def key(self) -> str:
        return self.spec.key

    @property
    def source_name(self) -> str | None:
        return self.source.names.get("model") if self.source else None

    @property
    def keeps_engine(self) -> bool:
        """False for an engine that was built with `use_static_engine` off, and so is only in the spool."""
        return self.engine is None or engine_name(self.key) in self.files

    @property
    def has_info(self) -> bool:
        return info_name(self.key) in self.files

    def lacks_info(self, options: Options) -> bool:
        """Whether a request asks for an info file that the entry does not have, but can write from its log."""
        return options.inspector_serialize and self.engine is not None and not (self.has_info or self.lost_files)

    def is_essential(self, name: str) -> bool:
        """Whether the entry is useless without this file. The log and the info file only describe the engine."""
        return name not in (BUILD_LOG, info_name(self.key))

    @property
    def essential_files(self) -> dict[str, FileDigest]:
        return {name: digest for name, digest in self.files.items() if self.is_essential(name)}

    def with_file(self, name: str, digest: FileDigest) -> Self:
        lost = [it for it in self.lost_files if it != name]
        return self.model_copy(update={"files": self.files | {name: digest}, "lost_files": lost})

    def without_file(self, name: str) -> Self:
        files = {it: digest for it, digest in self.files.items() if it != name}
        return self.model_copy(update={"files": files, "lost_files": sorted({*self.lost_files, name})})

    @property
    def named_spec(self) -> BuildSpec:
        """The spec with the names of its `keep_float` nodes, which older entries have only in their accuracy report."""
        lowering = self.spec.lowering
        if lowering is None or lowering.keep_float or self.accuracy is None:
            return self.spec
        names = [name for name, reason in self.accuracy.kept_float_reasons.items() if reason == "keep_float"]
        return self.spec.model_copy(update={"lowering": lowering.model_copy(update={"keep_float": names})})

    @property
    def model_tensors(self) -> tuple[list[Tensor], list[Tensor]]:
        """The inputs and outputs of a partitioned model. For an older entry, the outputs are what no part reads."""
        read = {it.name: it for stored in self.parts for it in stored.part.inputs}
        made = {it.name: it for stored in self.parts for it in stored.part.outputs}
        outputs = self.outputs or [name for name in made if name not in read]
        return [it for name, it in read.items() if name not in made], [made[name] for name in outputs if name in made]

    @property
    def part_keys(self) -> list[str]:
        """The keys of the parts that are engines."""
        return [stored.part.key for stored in self.parts if stored.part.key]


class TableManifest(ChecksummedModel):
    """The manifest of a calibration table."""

    key: str
    key_parts: dict[str, object]
    table: FileDigest
    method: str
    samples: int | None
    created_at: datetime

    @property
    def files(self) -> dict[str, FileDigest]:
        return {table_name(self.key): self.table}


@dataclass(frozen=True)
class Table:
    """A verified calibration table."""

    manifest: TableManifest
    text: bytes

    @property
    def tensors(self) -> int:
        return self.text.count(b"\n") - 1

    def use(self, was_cached: bool) -> CalibrationUse:
        """What an engine's record says about this table."""
        it = self.manifest
        return CalibrationUse(key=it.key, cached=was_cached, method=it.method, samples=it.samples, tensors=self.tensors)


class ModelManifest(ChecksummedModel):
    """The manifest of the ONNX model that TensorRT was given, which `debug.save_model` keeps."""

    key: str
    files: dict[str, FileDigest]

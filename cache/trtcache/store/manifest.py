"""Manifests: what an entry or a table is, and the digests that prove its files whole."""

from datetime import datetime
from typing import Self

from pydantic import BaseModel, Field

from trtcache.accuracy import Accuracy
from trtcache.explain import Miss
from trtcache.keys.specs import BuildSpec
from trtcache.parts import Part
from trtcache.record import CalibrationUse
from trtcache.request import BuildRequest
from trtcache.store.layout import BUILD_LOG, info_name
from trtcache.support.checksums import ChecksummedModel, FileDigest


class StoredPart(BaseModel):
    part: Part
    request: BuildRequest | None = None  # of an engine part; its files are among the entry's


class EngineManifest(ChecksummedModel):
    spec: BuildSpec = Field(alias="plan")  # The alias is its name in stored files.
    engine: FileDigest | None  # None for a partitioned model
    parts: list[StoredPart] = []
    miss: Miss | None = None
    files: dict[str, FileDigest]  # what the entry holds; the engine and the info file are each optional
    lost_files: list[str] = []  # the log or the info file, once damage has taken it out of `files`
    calibration: CalibrationUse | None
    accuracy: Accuracy | None
    warnings: list[str]
    created_at: datetime
    build_seconds: float

    def is_essential(self, name: str) -> bool:
        """The log and the info file only describe the engine, so the entry outlives them."""
        return name not in (BUILD_LOG, info_name(self.spec.key))

    def with_file(self, name: str, digest: FileDigest) -> Self:
        lost = [it for it in self.lost_files if it != name]
        return self.model_copy(update={"files": self.files | {name: digest}, "lost_files": lost})

    def without_file(self, name: str) -> Self:
        files = {it: digest for it, digest in self.files.items() if it != name}
        return self.model_copy(update={"files": files, "lost_files": sorted({*self.lost_files, name})})

    @property
    def named_spec(self) -> BuildSpec:
        """Older plans have only the places of their `keep_float` nodes, but the accuracy report has the names."""
        lowering = self.spec.lowering
        if lowering is None or lowering.keep_float or self.accuracy is None:
            return self.spec
        names = [name for name, reason in self.accuracy.kept_float_reasons.items() if reason == "keep_float"]
        return self.spec.model_copy(update={"lowering": lowering.model_copy(update={"keep_float": names})})

    @property
    def part_keys(self) -> list[str]:
        """Of the engines among its parts."""
        return [stored.part.key for stored in self.parts if stored.part.key]


class TableManifest(ChecksummedModel):
    key: str
    key_parts: dict[str, object]
    table: FileDigest
    method: str
    samples: int | None
    created_at: datetime

"""Manifests: what an entry or a table is, and the digests that prove its files whole."""

import hashlib
import json
from datetime import datetime
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict

from trtcache.accuracy import Accuracy
from trtcache.explain import Miss
from trtcache.keys import canonical_json
from trtcache.parts import Part
from trtcache.plans import Plan
from trtcache.record import CalibrationUse
from trtcache.request import BuildRequest
from trtcache.store.layout import BUILD_LOG, info_name


class DamagedError(Exception):
    """A stored file is not what was written."""


class UnknownFormError(DamagedError):
    """A stored file is whole, but this version cannot read it. It is a miss, and is left as it is."""


class FileDigest(BaseModel):
    model_config = ConfigDict(frozen=True)

    size: int
    sha256: str

    @classmethod
    def of_bytes(cls, data: bytes) -> Self:
        return cls(size=len(data), sha256=hashlib.sha256(data).hexdigest())

    @classmethod
    def of_file(cls, path: Path) -> Self:
        with path.open("rb") as file:
            return cls(sha256=hashlib.file_digest(file, "sha256").hexdigest(), size=file.tell())


class Sealed(BaseModel):
    """JSON with a checksum of its own, so that a flipped byte cannot pass for another value."""

    def dump(self) -> bytes:
        members = self.model_dump(mode="json")
        return json.dumps(members | {"checksum": _checksum(members)}, indent=1).encode() + b"\n"

    @classmethod
    def load(cls, data: bytes) -> Self:
        try:
            members = json.loads(data)
            if members.pop("checksum") != _checksum(members):
                raise ValueError("wrong checksum")
        except (ValueError, KeyError, AttributeError, TypeError, RecursionError) as error:
            raise DamagedError("it does not parse or does not match its checksum") from error
        try:
            return cls.model_validate(members)
        except ValueError as error:
            raise UnknownFormError("a newer trtcache wrote it") from error


def _checksum(members: object) -> str:
    return hashlib.sha256(canonical_json(members)).hexdigest()


class StoredPart(BaseModel):
    part: Part
    request: BuildRequest | None = None  # of an engine part; its files are among the entry's


class EngineManifest(Sealed):
    plan: Plan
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
        return name not in (BUILD_LOG, info_name(self.plan.key))

    def with_file(self, name: str, digest: FileDigest) -> Self:
        lost = [it for it in self.lost_files if it != name]
        return self.model_copy(update={"files": self.files | {name: digest}, "lost_files": lost})

    def without_file(self, name: str) -> Self:
        files = {it: digest for it, digest in self.files.items() if it != name}
        return self.model_copy(update={"files": files, "lost_files": sorted({*self.lost_files, name})})

    @property
    def named_plan(self) -> Plan:
        """Older plans have only the places of their `keep_float` nodes, but the accuracy report has the names."""
        lowering = self.plan.lowering
        if lowering is None or lowering.keep_float or self.accuracy is None:
            return self.plan
        names = [name for name, reason in self.accuracy.kept_float_reasons.items() if reason == "keep_float"]
        return self.plan.model_copy(update={"lowering": lowering.model_copy(update={"keep_float": names})})

    @property
    def part_keys(self) -> list[str]:
        """Of the engines among its parts."""
        return [stored.part.key for stored in self.parts if stored.part.key]


class TableManifest(Sealed):
    key: str
    key_parts: dict[str, object]
    table: FileDigest
    method: str
    samples: int | None
    created_at: datetime

"""What the pipeline hands back for publishing."""

from dataclasses import dataclass
from typing import Any

from trtcache.accuracy import Accuracy
from trtcache.record import CalibrationUse, Failure
from trtcache.store.manifest import StoredPart
from trtcache.support.checksums import FileDigest


@dataclass(frozen=True)
class EngineResult:
    engine: FileDigest
    info: dict[str, Any]
    calibration: CalibrationUse | None
    accuracy: Accuracy | None
    warnings: list[str]
    seconds: float


@dataclass(frozen=True)
class PartitionResult:
    parts: list[StoredPart]
    files: dict[str, FileDigest]
    warnings: list[str]
    seconds: float


@dataclass(frozen=True)
class AlreadyStored:
    """The worker has published all that there is: a table, an analysis, or the model of an engine that was there."""


@dataclass(frozen=True)
class Fallback:
    """Sent while a worker looks for the cause of a failure: the result if it is stopped. None takes that back."""

    failure: Failure | None


Result = EngineResult | PartitionResult | AlreadyStored | Failure

"""What the pipeline hands back for publishing."""

from dataclasses import dataclass
from typing import Any

from trtcache.accuracy import Accuracy
from trtcache.record import CalibrationUse, Failure
from trtcache.store.manifest import FileDigest, StoredPart


@dataclass(frozen=True)
class Outcome:
    engine: FileDigest
    info: dict[str, Any]
    calibration: CalibrationUse | None
    accuracy: Accuracy | None
    warnings: list[str]
    seconds: float


@dataclass(frozen=True)
class Partitioned:
    parts: list[StoredPart]
    files: dict[str, FileDigest]
    warnings: list[str]
    seconds: float


@dataclass(frozen=True)
class Stored:
    """The worker has published all that there is: a table, an analysis, or the model of an engine that was there."""


@dataclass(frozen=True)
class Fallback:
    """Sent while a worker looks for the cause of a failure: the result if it is stopped. None takes that back."""

    failure: Failure | None


Result = Outcome | Partitioned | Stored | Failure

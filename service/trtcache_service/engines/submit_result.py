"""The first answer to a request."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from trtcache.record import JobRecord

AnyRecord = TypeVar("AnyRecord", bound=JobRecord)


@dataclass(frozen=True)
class SubmitResult(Generic[AnyRecord]):
    """The record that a request got when it was submitted, with the warnings that concern only that request."""

    record: AnyRecord
    notes: list[str]
    table_job: str | None = None  # This is the key of the job that makes a hit's lost calibration table again.

    def answer(self, latest: AnyRecord | None = None) -> AnyRecord:
        """The first record, or a later one, with this request's warnings added."""
        record = latest or self.record
        return record.model_copy(update={"warnings": record.warnings + self.notes})

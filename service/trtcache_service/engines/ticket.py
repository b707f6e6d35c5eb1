"""The first answer to a request."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from trtcache.record import JobRecord

AnyRecord = TypeVar("AnyRecord", bound=JobRecord)


@dataclass(frozen=True)
class Ticket(Generic[AnyRecord]):
    """A request's answer so far, and what concerns that request alone."""

    record: AnyRecord
    notes: list[str]
    table_job: str | None = None  # the key of the job that makes a hit's lost calibration table again

    def answer(self, latest: AnyRecord | None = None) -> AnyRecord:
        record = latest or self.record
        return record.model_copy(update={"warnings": record.warnings + self.notes})

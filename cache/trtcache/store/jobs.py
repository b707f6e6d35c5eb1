"""Jobs on disk: one folder for each key that is waiting, running, failed or cancelled."""

import os
from datetime import datetime
from pathlib import Path
from typing import BinaryIO, Literal

from pydantic import Field, ValidationError

from trtcache.explain import Miss
from trtcache.keys.specs import BuildSpec
from trtcache.record import ACTIVE, Failure, Progress
from trtcache.request import BuildRequest
from trtcache.store import durable
from trtcache.store.layout import BUILD_LOG, Layout, keys_in
from trtcache.support.checksums import ChecksummedModel, DamagedError
from trtcache.support.file_state import ParsedFiles

_JOB = "job.json"
_EVENTS = "events.jsonl"
_TAIL_BYTES = 4096


class Job(ChecksummedModel):
    id: str  # tells this job from an earlier or later one under the same key
    status: Literal["queued", "building", "failed", "cancelled"]
    request: BuildRequest
    spec: BuildSpec = Field(alias="plan")  # The alias is its name in stored files.
    created_at: datetime
    new_blobs: dict[str, int]  # the uploads that came with the request, and their stamps
    error: Failure | None = None
    request_id: str | None = None  # of the request that made it, for the log
    miss: Miss | None = None
    asked_for: bool = True  # false while it is wanted only as a part of a partitioned model

    @property
    def is_active(self) -> bool:
        return self.status in ACTIVE

    @property
    def makes_engine(self) -> bool:
        return self.spec.target is not None

    @property
    def makes_table(self) -> bool:
        """And no engine. A job that makes neither is an analysis."""
        return self.spec.target is None and self.spec.calibration is not None


class Jobs:
    """Methods that change a job are called while `changing` its key."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._files = ParsedFiles(Job.load)

    def get(self, key: str) -> Job | None:
        try:
            job = self._files.read(self._layout.job(key) / _JOB)
        except (FileNotFoundError, NotADirectoryError, DamagedError):
            return None
        return job if job.spec.key == key else None

    def all(self) -> list[Job]:
        return sorted(filter(None, map(self.get, keys_in(self._layout.jobs))), key=lambda job: job.created_at)

    def create(self, job: Job, *, in_place_of: Job | None) -> Job:
        """Returns the job that the key now has. Where locks do not work, another may have been first."""
        key = job.spec.key
        with durable.private_folder(self._layout) as folder:
            (folder / _JOB).write_bytes(job.dump())
            (folder / _EVENTS).touch()
            (folder / BUILD_LOG).touch()
            durable.sync(folder / _JOB)
            durable.sync(folder)
            while not durable.move_in_first(folder, self._layout.job(key)):
                if (other := self.get(key)) and other.is_active and other.id != (in_place_of and in_place_of.id):
                    return other
                self.remove(key)
        return job

    def update(self, job: Job, **changes: object) -> Job:
        job = job.model_copy(update=changes)
        durable.write_file(self._layout, self._layout.job(job.spec.key) / _JOB, job.dump())
        return job

    def remove(self, key: str) -> None:
        durable.remove(self._layout, self._layout.job(key))

    def log_path(self, key: str) -> Path:
        return self._layout.job(key) / BUILD_LOG

    def events_path(self, key: str) -> Path:
        return self._layout.job(key) / _EVENTS

    def latest_progress(self, key: str) -> Progress | None:
        try:
            with self.events_path(key).open("rb") as file:
                file.seek(max(0, os.fstat(file.fileno()).st_size - _TAIL_BYTES))
                return next(reversed(read_progress(file)), None)
        except FileNotFoundError:
            return None


def read_progress(file: BinaryIO) -> list[Progress]:
    """The events from the file's position on. A line that is still being written is left for the next call."""
    *lines, unfinished = file.read().split(b"\n")
    file.seek(-len(unfinished), os.SEEK_CUR)
    events = []
    for line in lines:
        try:
            events.append(Progress.model_validate_json(line))
        except ValidationError:  # begun before the position, or cut short by a crash
            continue
    return events

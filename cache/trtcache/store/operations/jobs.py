"""The queue of jobs, and each job's log and progress.

A job's file says what should happen, and a lock says which process runs it. So an active job whose lock is free is
waiting, or has lost its process. In both cases any process may claim it.
"""

import os
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from pydantic import ValidationError

from trtcache.record import Failure, Progress
from trtcache.store.directory import Directory
from trtcache.store.disk.job_files import EVENTS, JOB_FILE
from trtcache.store.job import Job
from trtcache.store.names import checked_key
from trtcache.support.file_state import state_at

_TAIL_BYTES = 4096


class Jobs:
    def __init__(self, directory: Directory) -> None:
        self._files = directory.jobs
        self._layout = directory.layout
        self._locks = directory.locks
        self._unwritten: dict[str, Job] = {}  # These jobs have failed, but the disk would not record that.

    def get(self, key: str) -> Job | None:
        job, failed = self._files.get(key), self._unwritten.get(key)
        return failed if job and failed and failed.id == job.id else job

    def current(self, job: Job) -> Job | None:
        """The same job as it is now, or None if it has ended or been cancelled or replaced."""
        current = self.get(job.key)
        return current if current and current.id == job.id and current.is_active else None

    def all(self) -> list[Job]:
        """Every job, the oldest first."""
        return self._files.all()

    def active(self) -> list[Job]:
        return [job for job in self._files.active() if job.key not in self._unwritten or self.current(job)]

    def queue(self) -> list[Job]:
        """The active jobs, in the order in which they are to run."""
        return sorted(self.active(), key=lambda job: (job.turn, job.created_at))

    def queue_positions(self) -> dict[str, int]:
        queued = (job.key for job in self.queue() if job.status == "queued")
        return {key: position for position, key in enumerate(queued, start=1)}

    def exists(self, key: str) -> bool:
        return self._layout.job(key).exists()

    def add_or_join(self, new: Job) -> Job:
        """Store a new job, or merge it into the key's active job. Returns the job that the key now has."""
        with self._locks.space(), self._locks.changing(new.key):
            job = self.get(new.key)
            if job is None or not job.is_active:
                job = self._files.create(new.model_copy(update={"turn": self._next_turn(new.caller)}), in_place_of=job)
                self._unwritten.pop(new.key, None)
            return job if (joined := job.joined_by(new)) == job else self._files.update(joined)

    def put(self, job: Job) -> Job:
        """Store a job in place of whatever job its key has. The log and events stay if the id is the same."""
        with self._locks.changing(job.key):
            if (old := self._files.get(job.key)) is None or old.id != job.id:
                self._files.remove(job.key)
                return self._files.create(job, in_place_of=None)
            return old if old == job else self._files.update(job)

    def cancel(self, job: Job) -> None:
        """Mark a job as cancelled. The process that runs it sees that, and kills its worker."""
        with self._locks.changing(job.key):
            if current := self.current(job):
                self._files.update(current, status="cancelled")

    def remove(self, key: str, job_id: str | None = None) -> None:
        """Remove a key's job. With `job_id`, a later job of the same key is left alone."""
        with self._locks.changing(key):
            if job_id is None or ((job := self._files.get(key)) and job.id == job_id):
                self._files.remove(key)

    def remember_failure(self, job: Job, failure: Failure) -> None:
        """Keep a failure in memory because the disk is failing. `write_failures` records it later."""
        self._unwritten[job.key] = job.model_copy(update={"status": "failed", "error": failure})

    def write_failures(self) -> None:
        for key, failed in list(self._unwritten.items()):
            with suppress(OSError), self._locks.changing(key):
                if self.get(key) is failed:
                    self._files.update(failed)
                self._unwritten.pop(key, None)

    def claim(self, key: str) -> Callable[[], None] | None:
        """Take the right to run a key's job, and return the function that gives it up. None if it is taken."""
        ownership = self._locks.try_own_job(key)
        return None if ownership is None else partial(self._locks.disown_job, key, ownership)

    def stand_by(self, key: str) -> Callable[[], None]:
        """Tell other processes that this one can run a key's job, until the returned function is called."""
        descriptor = self._locks.stand_by(key)
        return (lambda: None) if descriptor is None else partial(os.close, descriptor)

    def has_standby(self, key: str) -> bool:
        return self._locks.has_standby(key)

    def remove_unclaimed(self) -> None:
        """Remove the jobs that no process is running."""
        for job in self.all():
            with self._locks.changing(job.key):
                if release := self.claim(job.key):
                    self._files.remove(job.key)
                    release()

    def state(self, key: str) -> Hashable:
        """A cheap value that changes whenever a key's job changes, ends or reports progress."""
        folder = f"{self._layout.jobs}/{checked_key(key)}"
        return state_at(f"{folder}/{JOB_FILE}"), state_at(f"{folder}/{EVENTS}")

    def log_path(self, key: str) -> Path:
        return self._files.log_path(key)

    def replace_log(self, job: Job, log: bytes) -> None:
        with self._locks.changing(job.key):
            if (stored := self._files.get(job.key)) and stored.id == job.id:
                self._layout.scratch.write_file(self.log_path(job.key), log)

    def events_path(self, key: str) -> Path:
        return self._files.events_path(key)

    def latest_progress(self, key: str) -> Progress | None:
        try:
            with self.events_path(key).open("rb") as file:
                file.seek(max(0, os.fstat(file.fileno()).st_size - _TAIL_BYTES))
                return next(reversed(read_progress(file)), None)
        except FileNotFoundError:
            return None

    def follow(self, key: str) -> "ProgressFeed":
        return ProgressFeed(self.events_path(key))

    def _next_turn(self, caller: str | None) -> int:
        """The round in which a new job runs. Each caller has one job in a round, so no backlog holds up the others."""
        active = self.active()
        running = [job.turn for job in active if job.status == "building"]
        present = max(running) if running else min((job.turn for job in active), default=0)
        return max([present, *(job.turn for job in active if job.caller == caller)]) + 1


class ProgressFeed:
    """Reads a job's progress as it is written. The file stays open, so the last events outlive the job's folder."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: BinaryIO | None = None

    def read(self) -> list[Progress]:
        """The events since the last call."""
        events = read_progress(self._file) if self._file else []
        with suppress(FileNotFoundError):
            if self._file is None or os.fstat(self._file.fileno()).st_ino != self._path.stat().st_ino:
                newer = self._path.open("rb")
                self.close()
                self._file = newer
                events += read_progress(newer)
        return events

    def close(self) -> None:
        if self._file is not None:
            self._file.close()


def read_progress(file: BinaryIO) -> list[Progress]:
    """Read the events from the file's position on. A line that is still being written is left for the next call."""
    *lines, unfinished = file.read().split(b"\n")
    file.seek(-len(unfinished), os.SEEK_CUR)
    events = []
    for line in lines:
        with suppress(ValidationError):  # The line began before the position, or a crash cut it short.
            events.append(Progress.model_validate_json(line))
    return events

"""Jobs on disk: one folder for each key that is waiting, running, failed or cancelled."""

import time
from pathlib import Path

from trtcache.store.disk.layout import Layout, keys_in
from trtcache.store.disk.memory_cache import MemoryCache
from trtcache.store.job import Job
from trtcache.store.names import BUILD_LOG
from trtcache.support import durable
from trtcache.support.checksums import DamagedError
from trtcache.support.file_state import Watch

JOB_FILE = "job.json"
EVENTS = "events.jsonl"


class JobFiles:
    def __init__(self, layout: Layout, memory: MemoryCache) -> None:
        self._layout = layout
        self._memory = memory
        self._active: tuple[Watch | None, list[str]] = None, []

    def get(self, key: str) -> Job | None:
        try:
            job = self._memory.parse(self._layout.job(key) / JOB_FILE, Job.load)
        except (FileNotFoundError, NotADirectoryError, DamagedError):
            return None
        return job if job.key == key else None

    def all(self) -> list[Job]:
        """Every job, the oldest first."""
        return sorted(filter(None, map(self.get, keys_in(self._layout.jobs))), key=lambda job: job.created_at)

    def active(self) -> list[Job]:
        """The waiting and running jobs. Ended jobs are not read again while no job is added or removed."""
        watch, keys = self._active
        started = time.time_ns()
        is_current = watch is not None and watch.holds()
        jobs = [job for job in (map(self.get, keys) if is_current else self.all()) if job and job.is_active]
        if not is_current:
            self._active = Watch.since(started, [self._layout.jobs]), [job.key for job in jobs]
        return jobs

    def create(self, job: Job, *, in_place_of: Job | None) -> Job:
        """Store a new job, and return the key's job. Without working locks, another process's may have come first."""
        with self._layout.scratch.folder() as folder:
            (folder / JOB_FILE).write_bytes(job.dump())
            (folder / EVENTS).touch()
            (folder / BUILD_LOG).touch()
            durable.sync(folder / JOB_FILE)
            durable.sync(folder)
            while not durable.move_in_first(folder, self._layout.job(job.key)):
                if (other := self.get(job.key)) and other.is_active and other.id != (in_place_of and in_place_of.id):
                    return other
                self.remove(job.key)
        return job

    def update(self, job: Job, **changes: object) -> Job:
        job = job.model_copy(update=changes)
        self._layout.scratch.write_file(self._layout.job(job.key) / JOB_FILE, job.dump())
        return job

    def remove(self, key: str) -> None:
        self._layout.scratch.remove(self._layout.job(key))

    def log_path(self, key: str) -> Path:
        return self._layout.job(key) / BUILD_LOG

    def events_path(self, key: str) -> Path:
        return self._layout.job(key) / EVENTS

"""The farm's jobs, copied to this node's directory, where records, listings and progress feeds read them."""

import math
import time
from dataclasses import dataclass

from trtcache.record import Progress
from trtcache.store.jobs import Job, read_progress
from trtcache_service.jobs.farm.farm import Farm
from trtcache_service.jobs.farm.runs import Run
from trtcache_service.jobs.queueing import join


@dataclass(frozen=True)
class _Seen:
    run: Run
    asked_at: float  # not when the answer came, by which time the job may have moved on


class Mirror:
    """A copy's `id` is its workflow's run id. Methods that take a key lock it."""

    def __init__(self, farm: Farm) -> None:
        self._farm = farm
        self._store = farm.store
        self._seen: dict[str, _Seen] = {}

    def last_run(self, key: str) -> Run | None:
        seen = self._seen.get(key)
        return seen.run if seen else None

    def keys(self) -> set[str]:
        return {job.spec.key for job in self._store.jobs.all()} | set(self._seen)

    def expire(self, key: str) -> None:
        with self._store.locks.changing(key):  # or a call that is under way would make it fresh again
            if seen := self._seen.get(key):
                self._seen[key] = _Seen(seen.run, -math.inf)

    def as_of(self, key: str, moment: float) -> Job | None:
        """Or later, so callers who queue for the lock share one call. An ended job may have been tried again."""
        with self._store.locks.changing(key):
            seen, job = self._seen.get(key), self._store.jobs.get(key)
            if seen and job and job.is_active and seen.asked_at > moment:
                return job
            return self.update(key)[1]

    def update(self, key: str) -> tuple[Run | None, Job | None]:
        with self._store.locks.changing(key):
            asked_at = time.monotonic()
            run, copy = self._farm.run(key), self._store.jobs.get(key)
            job = self._job_of(key, run, copy) if run and run.status != "done" else None
            if run and job:
                return run, self.put(run, job, asked_at)
            if copy or key in self._seen:
                self._store.look_again(key)  # first, as a job goes only once what it made is there
                self.remove(key)
            return run, None

    def put(self, run: Run, job: Job, asked_at: float) -> Job:
        """Call while `changing` the key."""
        key, jobs = job.spec.key, self._store.jobs
        changes: dict[str, object] = {"id": run.id, "status": run.status, "error": run.error, "new_blobs": {}}
        if (copy := jobs.get(key)) is None or copy.id != run.id:
            jobs.remove(key)
            copy = jobs.create(job.model_copy(update=changes), in_place_of=None)
        # The workflow may not yet have taken in a request that this node has sent it.
        joined = join(copy, job)
        changes |= {"request": joined.request, "asked_for": joined.asked_for}
        if any(getattr(copy, name) != value for name, value in changes.items()):
            copy = jobs.update(copy, **changes)
        last = self.last_run(key)
        if run.steps and not (last and (last.id, last.steps) == (run.id, run.steps)):
            self._append(key, run.steps)
        self._seen[key] = _Seen(run, asked_at)
        return copy

    def remove(self, key: str) -> None:
        """Call while `changing` the key."""
        self._store.jobs.remove(key)
        self._seen.pop(key, None)

    def _job_of(self, key: str, run: Run, copy: Job | None) -> Job | None:
        """An ended job whose documents have gone has been deleted."""
        last, documents = self.last_run(key), self._farm.documents
        if copy and last and (copy.id, last.id, last.documents) == (run.id, run.id, run.documents):
            return copy if run.is_active or documents.has_any(key, run.documents) else None
        return documents.job(key, run.documents)

    def _append(self, key: str, steps: list[Progress]) -> None:
        with self._store.jobs.events_path(key).open("a+b") as events:
            events.seek(0)
            known = read_progress(events)
            # The last event is always the present one, even where another worker has begun again.
            new = [step for step in steps[:-1] if step not in known]
            new += steps[-1:] if new or known[-1:] != steps[-1:] else []
            events.write(b"".join(step.model_dump_json().encode() + b"\n" for step in new))

"""Copies of the farm's jobs in this node's store, from which records, listings and progress feeds are read."""

import math
import time
from dataclasses import dataclass

from trtcache.record import Progress
from trtcache.store.job import Job
from trtcache.store.operations.jobs import read_progress
from trtcache_service.jobs.farm.farm import Farm
from trtcache_service.jobs.farm.runs import Run


@dataclass(frozen=True)
class _Seen:
    run: Run
    asked_at: float  # This is when the call began. The job may have changed before the answer came.


class JobCopies:
    """The `id` of a copy is the run id of its workflow."""

    def __init__(self, farm: Farm) -> None:
        self._farm = farm
        self._store = farm.store
        self._seen: dict[str, _Seen] = {}

    def last_run(self, key: str) -> Run | None:
        seen = self._seen.get(key)
        return seen.run if seen else None

    def keys(self) -> set[str]:
        return {job.key for job in self._store.jobs.all()} | set(self._seen)

    def expire(self, key: str) -> None:
        """Make the next read of this key ask Temporal."""
        with self._store.transaction(key):  # Otherwise a call that is under way would mark it fresh again.
            if seen := self._seen.get(key):
                self._seen[key] = _Seen(seen.run, -math.inf)

    def as_of(self, key: str, moment: float) -> Job | None:
        """The job as it was at `moment` or later, so waiting callers share one call.

        An ended job is always read anew.
        """
        with self._store.transaction(key):
            seen, job = self._seen.get(key), self._store.jobs.get(key)
            if seen and job and job.is_active and seen.asked_at > moment:
                return job
            return self.update(key)[1]

    def update(self, key: str) -> tuple[Run | None, Job | None]:
        with self._store.transaction(key):
            asked_at = time.monotonic()
            run, copy = self._farm.run(key), self._store.jobs.get(key)
            job = self._job_of(key, run, copy) if run and run.status != "done" else None
            if run and job:
                return run, self.put(run, job, asked_at)
            if copy or key in self._seen:
                self._store.entries.refresh(key)  # The entry must be here before the job's copy goes.
                self.remove(key)
            return run, None

    def put(self, run: Run, job: Job, asked_at: float) -> Job:
        """Store the copy of a job in the state that `run` gives."""
        key, jobs = job.key, self._store.jobs
        with self._store.transaction(key):
            # The workflow may not yet have received a request that this node has sent to it.
            job = copy.joined_by(job) if (copy := jobs.get(key)) and copy.id == run.id else job
            copy = jobs.put(
                job.model_copy(update={"id": run.id, "status": run.status, "error": run.error, "new_blobs": {}})
            )
            last = self.last_run(key)
            if run.steps and not (last and (last.id, last.steps) == (run.id, run.steps)):
                self._append(key, run.steps)
            self._seen[key] = _Seen(run, asked_at)
        return copy

    def remove(self, key: str, run_id: str | None = None) -> None:
        """Remove the copy of a key's job. With `run_id`, the copy of a later run is left alone."""
        with self._store.transaction(key):
            self._store.jobs.remove(key, run_id)
            if not self._store.jobs.exists(key):
                self._seen.pop(key, None)

    def _job_of(self, key: str, run: Run, copy: Job | None) -> Job | None:
        """The job of a run. Returns None for an ended job whose documents have gone, since it has been deleted."""
        last, documents = self.last_run(key), self._farm.documents
        if copy and last and (copy.id, last.id, last.documents) == (run.id, run.id, run.documents):
            return copy if run.is_active or documents.has_any(key, run.documents) else None
        return documents.job(key, run.documents)

    def _append(self, key: str, steps: list[Progress]) -> None:
        with self._store.jobs.events_path(key).open("a+b") as events:
            events.seek(0)
            known = read_progress(events)
            # The last event must be the present step, even if another worker has started the job again.
            new = [step for step in steps[:-1] if step not in known]
            new += steps[-1:] if new or known[-1:] != steps[-1:] else []
            events.write(b"".join(step.model_dump_json().encode() + b"\n" for step in new))

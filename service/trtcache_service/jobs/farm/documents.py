"""The farm's documents in the bucket: jobs, which are too large for Temporal, logs, and workers' capabilities."""

import secrets
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import reduce

from pydantic import ValidationError

from trtcache.store.bucket.objects import Objects
from trtcache.store.job import Job
from trtcache.support.checksums import DamagedError
from trtcache_service.jobs.farm.capabilities import WorkerCapabilities


class Documents:
    """A job's document never changes. A request that joins the job and asks for more adds another document."""

    def __init__(self, objects: Objects) -> None:
        self._objects = objects

    def add(self, job: Job) -> str:
        name = f"{secrets.token_hex(12)}.json"
        self._objects.put(_path(job.key, name), job.dump())
        return name

    def job(self, key: str, names: Iterable[str]) -> Job | None:
        """The job that these documents describe together, or None if none of them can be read."""
        jobs = []
        for name in names:
            with suppress(DamagedError):
                jobs.append(Job.load(self._objects.get(_path(key, name)) or b""))
        return reduce(Job.joined_by, jobs) if jobs else None

    def has_any(self, key: str, names: Iterable[str]) -> bool:
        return any(self._objects.head(_path(key, name)) for name in names)

    def put_log(self, key: str, run_id: str, log: bytes) -> None:
        self._objects.put(_path(key, log_name(run_id)), log)

    def log(self, key: str, run_id: str) -> bytes | None:
        return self._objects.get(_path(key, log_name(run_id)))

    def remove(self, key: str, names: Iterable[str]) -> None:
        for name in names:
            self._objects.delete(_path(key, name))

    def ages(self) -> dict[str, dict[str, float]]:
        """The age in seconds of every job document and log, by key and name."""
        found: dict[str, dict[str, float]] = defaultdict(dict)
        for listed in self._objects.list("jobs/"):
            match listed.name.split("/"):
                case [_, key, name] if len(key) == 64 and not key.strip("0123456789abcdef"):
                    found[key][name] = self._objects.now() - listed.modified
        return dict(found)

    def announce(self, offer: WorkerCapabilities) -> None:
        self._objects.put(f"farm/{offer.queue}.json", offer.model_dump_json(indent=1).encode())

    def offer(self, queue: str) -> WorkerCapabilities | None:
        with suppress(ValidationError):
            return WorkerCapabilities.model_validate_json(self._objects.get(f"farm/{queue}.json") or b"")
        return None

    def queues(self) -> list[str]:
        return [it.name.removeprefix("farm/").removesuffix(".json") for it in self._objects.list("farm/")]


def log_name(run_id: str) -> str:
    return f"{run_id}.log"


def _path(key: str, name: str) -> str:
    return f"jobs/{key}/{name}"

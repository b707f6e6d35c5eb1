"""The farm at one moment: all capabilities that workers have ever announced, and the workers that are running."""

import math
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

from trtcache.errors import TargetUnavailableError
from trtcache.options import TargetOptions
from trtcache.target import AvailableTarget, choose
from trtcache_service.jobs.farm.capabilities import CALIBRATION_QUEUE, Requirements, WorkerCapabilities


@dataclass(frozen=True)
class WorkerSnapshot:
    offers: dict[str, WorkerCapabilities]
    workers: Counter[str] = field(default_factory=Counter)  # These are counted by task queue.
    leaving: Counter[str] = field(default_factory=Counter)  # These workers only finish their last jobs.
    time: float = -math.inf  # The workers were counted at this time.

    @cached_property
    def accepting(self) -> Counter[str]:
        return self.workers - self.leaving

    @cached_property
    def ranked(self) -> list[WorkerCapabilities]:
        """The announced capabilities: first those that have workers, and within each group the newest first."""
        return sorted(self.offers.values(), key=lambda it: (it.queue in self.accepting, it.announced_at), reverse=True)

    @cached_property
    def every_target(self) -> list[AvailableTarget]:
        return _distinct(target for offer in self.ranked for target in offer.targets)

    @cached_property
    def current_targets(self) -> list[AvailableTarget]:
        """The targets that requests choose from by default.

        A target whose workers are down still counts, or a request would get another GPU's engine meanwhile. Only
        another TensorRT version for the same hardware replaces it.
        """
        current: list[AvailableTarget] = []
        for offer in self.ranked:
            has_workers = offer.queue in self.accepting
            current += [it for it in offer.targets if has_workers or not any(_replaces(new, it) for new in current)]
        return _distinct(current)

    def targets_matching(self, wanted: TargetOptions) -> list[AvailableTarget] | None:
        """A list of targets that contains the wanted one, or None.

        A target that another TensorRT version has replaced matches only if the request names its version.
        """
        for targets in (self.current_targets, self.every_target)[: 2 if wanted.version else 1]:
            with suppress(TargetUnavailableError):
                choose(targets, wanted)
                return targets
        return None

    def queues_with_workers(self, needs: Requirements) -> dict[str, int]:
        """The task queues that have workers for such a job, each with the number of workers that accept new jobs."""
        queues = [offer.queue for offer in self.ranked if offer.meets(needs)] if needs.target else [CALIBRATION_QUEUE]
        return {queue: self.accepting[queue] for queue in queues if queue in self.workers}


def _distinct(targets: Iterable[AvailableTarget]) -> list[AvailableTarget]:
    first: dict[str, AvailableTarget] = {}
    for target in targets:
        first.setdefault(target.own().model_dump_json(), target)
    return [first[name] for name in sorted(first)]


def _replaces(new: AvailableTarget, old: AvailableTarget) -> bool:
    is_same_hardware = all(getattr(new, it) == getattr(old, it) for it in ("backend", "platform", "gpu", "sm_count"))
    overlaps = not set(new.compute_capability).isdisjoint(old.compute_capability)
    return is_same_hardware and overlaps and (new.version, new.cuda) != (old.version, old.cuda)

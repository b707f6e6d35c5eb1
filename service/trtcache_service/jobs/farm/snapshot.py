"""What the farm has at one moment: every offer that was ever made, and the workers that are there."""

import math
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

from trtcache.errors import TargetUnavailableError
from trtcache.options import TargetOptions
from trtcache.target import AvailableTarget, choose
from trtcache_service.jobs.farm.capabilities import CALIBRATION_QUEUE, Needs, WorkerCapabilities


@dataclass(frozen=True)
class WorkerSnapshot:
    offers: dict[str, WorkerCapabilities]
    workers: Counter[str] = field(default_factory=Counter)  # by task queue
    leaving: Counter[str] = field(default_factory=Counter)  # those of them that only finish their last jobs
    time: float = -math.inf  # when the workers were counted

    @cached_property
    def takers(self) -> Counter[str]:
        return self.workers - self.leaving

    @cached_property
    def ranked(self) -> list[WorkerCapabilities]:
        """Those with workers first, and then the latest."""
        return sorted(self.offers.values(), key=lambda it: (it.queue in self.takers, it.announced_at), reverse=True)

    @cached_property
    def every_target(self) -> list[AvailableTarget]:
        return _distinct(target for offer in self.ranked for target in offer.targets)

    @cached_property
    def current_targets(self) -> list[AvailableTarget]:
        """A target whose workers are down still counts, or a request would get another GPU's engine meanwhile.

        Only another TensorRT for the same hardware takes its place.
        """
        current: list[AvailableTarget] = []
        for offer in self.ranked:
            is_staffed = offer.queue in self.takers
            current += [it for it in offer.targets if is_staffed or not any(_replaces(new, it) for new in current)]
        return _distinct(current)

    def fitting(self, wanted: TargetOptions) -> list[AvailableTarget] | None:
        """The targets among which the request has one. A replaced TensorRT is found by naming its version."""
        for targets in (self.current_targets, self.every_target)[: 2 if wanted.version else 1]:
            with suppress(TargetUnavailableError):
                choose(targets, wanted)
                return targets
        return None

    def staffed(self, needs: Needs) -> dict[str, int]:
        """The task queues that can take such a job, each with its workers that are not leaving."""
        queues = [offer.queue for offer in self.ranked if offer.meets(needs)] if needs.target else [CALIBRATION_QUEUE]
        return {queue: self.takers[queue] for queue in queues if queue in self.workers}


def _distinct(targets: Iterable[AvailableTarget]) -> list[AvailableTarget]:
    first: dict[str, AvailableTarget] = {}
    for target in targets:
        first.setdefault(target.own().model_dump_json(), target)
    return [first[name] for name in sorted(first)]


def _replaces(new: AvailableTarget, old: AvailableTarget) -> bool:
    is_same_hardware = all(getattr(new, it) == getattr(old, it) for it in ("backend", "platform", "gpu", "sm_count"))
    overlaps = not set(new.compute_capability).isdisjoint(old.compute_capability)
    return is_same_hardware and overlaps and (new.version, new.cuda) != (old.version, old.cuda)

"""The capabilities of workers, the requirements of jobs, and whether they match."""

import hashlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import cached_property

from pydantic import BaseModel

from trtcache.capabilities import Feature
from trtcache.errors import InvalidOptionsError, PluginError, TargetUnavailableError, listed
from trtcache.keys.specs import PluginDigests
from trtcache.options import TargetOptions
from trtcache.support.checksums import canonical_json
from trtcache.target import AvailableTarget, Target, choose, gpu_model
from trtcache_service.build.plugins.catalogue import Catalogue, PluginItem

CALIBRATION_QUEUE = "trtcache-calibration"


class Requirements(BaseModel):
    """What a worker must have to run a job. Without a `target`, the job is a calibration that any CPU can run."""

    target: Target | None = None
    wanted: TargetOptions = TargetOptions()
    plugins: dict[str, str] = {}

    def no_worker(self) -> str:
        if (target := self.target) is None:
            return "No worker that calibrates is running. Start `trtcache worker` without --no-calibrate, and retry."
        hardware = target.gpu or target.hardware_compatibility or listed(target.compute_capability) or "the default set"
        plugins = f" with the plugins {listed(self.plugins)}" if self.plugins else ""
        return (
            f"No worker is running that builds for {target.backend} {target.version} on {target.platform} "
            f"({hardware}){plugins}. Start `trtcache worker` on such a machine, and retry."
        )


class WorkerCapabilities(BaseModel):
    """A worker's targets and plugins. Workers with equal capabilities share one task queue."""

    targets: list[AvailableTarget]
    plugins: list[PluginItem] = []
    digests: dict[str, PluginDigests] = {}  # Each plugin is listed with the libraries that it needs.
    announced_at: datetime

    @cached_property
    def queue(self) -> str:
        targets = [target.own().model_dump() for target in self.targets]
        dla_cores = sorted({gpu.dla_cores for target in self.targets for gpu in target.devices} - {0})
        content = [targets, dla_cores, {name: it.engine for name, it in self.digests.items()}]
        first = self.targets[0]
        hardware = gpu_model(first.gpu) if first.gpu else "_".join(first.compute_capability)
        return f"{first.backend}-{first.version}-{hardware}-{hashlib.sha256(canonical_json(content)).hexdigest()[:12]}"

    def meets(self, needs: Requirements) -> bool:
        held = {it for digests in self.digests.values() for it in digests.engine.items()}
        given = self.targets_given(needs.wanted)
        # Native calibration needs one exact GPU.
        calibrators = [target.own() for target in self.targets] if given else []
        return needs.plugins.items() <= held and needs.target in given + calibrators

    def targets_given(self, wanted: TargetOptions) -> list[Target]:
        """The target that such a request would get from each of the worker's matching targets."""
        found = []
        for source in self.targets:
            with suppress(TargetUnavailableError):
                found.append(choose([source], wanted).target)
        return found

    def digests_of(self, names: Iterable[str]) -> PluginDigests:
        each = [self.digests[name] for name in names]
        return PluginDigests(
            dict(sorted(pair for it in each for pair in it.engine.items())),
            dict(sorted(pair for it in each for pair in it.calibration.items())),
        )


def describe_worker(
    targets: list[AvailableTarget], catalogue: Catalogue, capabilities: Sequence[str]
) -> WorkerCapabilities:
    targets = [_narrowed(target, capabilities) for target in targets] if capabilities else targets
    plugins, digests = catalogue.items(targets[0].own()), {}
    for item in plugins:
        with suppress(PluginError):  # The plugin's item in the listing gives the reason.
            digests[item.name] = catalogue.resolve([item.name])
    return WorkerCapabilities(targets=targets, plugins=plugins, digests=digests, announced_at=datetime.now(UTC))


def _narrowed(target: AvailableTarget, capabilities: Sequence[str]) -> AvailableTarget:
    if not target.has(Feature.CHOSEN_CAPABILITIES):
        raise InvalidOptionsError(
            "--compute-capability is for TensorRT-RTX. Classic TensorRT builds for the GPU that it has: choose that "
            "with --gpus."
        )
    if unknown := [it for it in capabilities if it not in target.compute_capability]:
        raise InvalidOptionsError(
            f"--compute-capability names {listed(unknown)}, but this machine has {target.describe()}. Choose from "
            "those."
        )
    return target.model_copy(
        update={"compute_capability": [*filter(capabilities.__contains__, target.compute_capability)]}
    )

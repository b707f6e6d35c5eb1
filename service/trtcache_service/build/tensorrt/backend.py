"""The TensorRT that a job has loaded, and the GPU that the job has locked."""

import time
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

from trtcache.capabilities import Feature, Gpu, Requirement
from trtcache.node.library import load_tensorrt
from trtcache.record import Progress
from trtcache.store.store import Store
from trtcache.target import Choice
from trtcache_service.build.gpu.device import Device
from trtcache_service.build.process.log import BuildLog
from trtcache_service.build.tensorrt.callbacks import Logger, implement

_POLL_SECONDS = 0.05
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class Backend:
    def __init__(self, choice: Choice, store: Store, log: BuildLog) -> None:
        self.trt = load_tensorrt(choice.target.backend)
        self.choice = choice
        self.store = store
        self.log = log
        self.logger = implement(self.trt.ILogger, Logger, log)  # TensorRT keeps the first logger that it is given.

    def has(self, feature: Requirement) -> bool:
        return self.choice.has(feature)

    @cached_property
    def device(self) -> Device | None:
        """The job's GPU. The first use waits for a free one and keeps it, so do the work on the CPU before that."""
        if not self.choice.gpus:
            return None
        gpu = take_gpu(self.store, self.choice.gpus, self._report_wait)
        self.log.write("info", f"Using GPU {gpu.index}, {gpu.name}.")
        device = Device(gpu)
        if self.has(Feature.STANDARD_PLUGINS):  # The parser needs them for RoiAlign and other operators.
            self.trt.init_libnvinfer_plugins(self.logger, "")
        return device

    def _report_wait(self) -> None:
        self.log.write("info", "Waiting for a GPU that another build has.")
        self.log.report(Progress(step="parse", phase="waiting for a GPU"))


def take_gpu(store: Store, gpus: Sequence[Gpu], on_wait: Callable[[], object]) -> Gpu:
    """Lock the first free GPU until this process ends. Two builds on one GPU would spoil each other's timings."""
    # The host name would not do: containers that share a GPU have different names, and machines can share the locks.
    machine = _BOOT_ID.read_text().strip()
    has_waited = False
    while True:
        for gpu in gpus:
            if store.try_use_gpu(f"{machine}-{gpu.pci_bus_id.replace(':', '-')}"):
                return gpu
        if not has_waited:
            on_wait()
            has_waited = True
        time.sleep(_POLL_SECONDS)

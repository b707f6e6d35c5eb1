"""One build at a time on each GPU, as two would spoil each other's timings."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path

from trtcache.capabilities import Gpu
from trtcache.store.locks import Locks

_POLL_SECONDS = 0.05
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


def take_gpu(locks: Locks, gpus: Sequence[Gpu], on_wait: Callable[[], object]) -> Gpu:
    """The first of these that no other build has. This process keeps it until it ends."""
    # Not the host's name: containers that share a GPU have different ones, and machines can share the locks.
    machine = _BOOT_ID.read_text().strip()
    has_waited = False
    while True:
        for gpu in gpus:
            if locks.try_own_gpu(f"{machine}-{gpu.pci_bus_id.replace(':', '-')}") is not None:
                return gpu
        if not has_waited:
            on_wait()
            has_waited = True
        time.sleep(_POLL_SECONDS)

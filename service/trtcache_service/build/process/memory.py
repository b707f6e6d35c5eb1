"""The memory of a worker. The limit is on what is resident, as a cap on address space breaks CUDA."""

import functools
import os
from contextlib import suppress
from pathlib import Path

from trtcache.errors import OutOfMemoryError

_SHARE = 0.8  # of the machine or container, for one build, where no limit is set
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_PAGE = os.sysconf("SC_PAGE_SIZE")


def check(pid: int, limit: int | None) -> None:
    """Raise OutOfMemoryError if the process is over the limit, or over the default one where none is set."""
    limit = limit or default_limit()
    if (used := private_bytes(pid)) > limit:
        raise OutOfMemoryError(
            f"The build was stopped at {used:,} bytes of memory; the limit is {limit:,}. Raise --build-memory or "
            "TRTCACHE_BUILD_MEMORY, or lower calibration.batch_size."
        )


@functools.cache
def default_limit() -> int:
    sizes = [os.sysconf("SC_PHYS_PAGES") * _PAGE]
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):  # absent, or "max"
            sizes.append(int(Path(path).read_text()))
    return int(min(sizes) * _SHARE)


def private_bytes(pid: int) -> int:
    """Mapped files are left out: the kernel can drop those."""
    try:
        _, resident, shared, *_ = Path(f"/proc/{pid}/statm").read_text().split()
    except (OSError, ValueError):
        return 0
    return (int(resident) - int(shared)) * _PAGE

"""Limiting and preparing a build's memory. The limit is on resident memory, as a cap on address space breaks CUDA."""

import ctypes
import functools
import mmap
import os
import threading
from contextlib import suppress
from pathlib import Path

from trtcache.errors import OutOfMemoryError

_SHARE = 0.8  # of the machine or container, for one build, where no limit is set
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_PAGE = os.sysconf("SC_PAGE_SIZE")

_COPIES = 3.5
_LEAST_BYTES, _MOST_BYTES = 32 << 20, 1 << 30
_STEP_BYTES = 4 << 20  # the kernel holds the process's memory map for each step
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _DEFAULT_MMAP_MAX = -1, -4, 65536
_MADV_POPULATE_WRITE = 23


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
    """The process's resident memory without mapped files, which the kernel can drop."""
    try:
        _, resident, shared, *_ = Path(f"/proc/{pid}/statm").read_text().split()
    except (OSError, ValueError):
        return 0
    return (int(resident) - int(shared)) * _PAGE


def prepare_heap(weight_bytes: int) -> threading.Thread | None:
    """Grow glibc's heap by what the build will need, and touch the new pages on a core that TensorRT leaves idle.

    TensorRT copies the weights about three times, on one thread, each time into memory that is new to the process. In
    a virtual machine the first touch of that memory takes a third of a build of ResNet-50.
    """
    size = min(int(weight_bytes * _COPIES), _MOST_BYTES)
    libc = ctypes.CDLL(None)
    if size < _LEAST_BYTES or not hasattr(libc, "mallopt"):
        return None
    libc.malloc.restype = ctypes.c_void_p
    libc.mallopt(_M_TRIM_THRESHOLD, size + (256 << 20))  # so that `free` keeps the block
    libc.mallopt(_M_MMAP_MAX, 0)  # so that it is a part of the heap
    start = libc.malloc(ctypes.c_size_t(size))
    libc.free(ctypes.c_void_p(start))
    libc.mallopt(_M_MMAP_MAX, _DEFAULT_MMAP_MAX)
    if start is None:
        return None

    def bring_in() -> None:
        """This changes no byte, so it is safe on pages that are in use by now. Linux before 5.14 refuses it."""
        for address in range(start - start % mmap.PAGESIZE, start + size - _STEP_BYTES, _STEP_BYTES):
            if libc.madvise(ctypes.c_void_p(address), ctypes.c_size_t(_STEP_BYTES), _MADV_POPULATE_WRITE):
                return

    (thread := threading.Thread(target=bring_in, name="heap", daemon=True)).start()
    return thread

"""Getting memory ready for TensorRT on a core that it leaves idle.

TensorRT copies the weights about three times, on one thread, each time into memory that is new to the process. In a
virtual machine the first touch of that memory is a third of a build of ResNet-50.
"""

import ctypes
import mmap
import threading

_COPIES = 3.5
_LEAST_BYTES, _MOST_BYTES = 32 << 20, 1 << 30
_STEP_BYTES = 4 << 20  # the kernel holds the process's memory map for each step
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _DEFAULT_MMAP_MAX = -1, -4, 65536
_MADV_POPULATE_WRITE = 23


def prepare_heap(weight_bytes: int) -> threading.Thread | None:
    """Grow glibc's heap by what a build will take anyway, and have a thread bring those pages in."""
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

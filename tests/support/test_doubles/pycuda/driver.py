"""A test double for pycuda.driver, with the GPUs of the machine that TEST_DOUBLE_MACHINE describes.

Device memory is host memory that only `view` reaches, so a host address, a freed buffer or an overrun is an error.
"""

import enum
import itertools
import json
import os
import weakref
from pathlib import Path
from types import SimpleNamespace

import numpy as np

MACHINE = json.loads(Path(os.environ["TEST_DOUBLE_MACHINE"]).read_text())
if MACHINE["fault"] == "no driver":
    raise ImportError("libcuda.so.1: cannot open shared object file: No such file or directory")

state = SimpleNamespace(pid=None, current=None, clock=0.0, is_busy=False)
_allocations = weakref.WeakValueDictionary()
_addresses = itertools.count(1 << 32, 1 << 32)


class Error(Exception):
    pass


class LogicError(Error):
    pass


class MemoryError(Error):
    pass


device_attribute = enum.Enum("device_attribute", "MULTIPROCESSOR_COUNT INTEGRATED")


def init():
    if MACHINE["fault"] == "driver crash":
        os.abort()
    if not MACHINE["gpus"]:
        raise Error("cuInit failed: no CUDA-capable device is detected")
    if state.pid not in (None, os.getpid()):
        raise LogicError("cuInit failed: initialization error")  # as after a fork
    state.pid = os.getpid()


def get_driver_version():
    return MACHINE["driver"]


def get_version():
    return 12, 4, 0


def current_gpu():
    if state.current is None:
        raise LogicError("invalid device context - no currently active context?")
    return MACHINE["gpus"][state.current] | {"index": state.current}


class Device:
    def __init__(self, index):
        if not 0 <= index < Device.count():
            raise LogicError("cuDeviceGet failed: invalid device ordinal")
        self._index = index
        self._gpu = MACHINE["gpus"][index]

    @staticmethod
    def count():
        if state.pid != os.getpid():
            raise LogicError("cuDeviceGetCount failed: initialization error")
        return len(MACHINE["gpus"])

    def name(self):
        return self._gpu["name"]

    def compute_capability(self):
        return tuple(self._gpu["capability"])

    def total_memory(self):
        return 24 << 30

    def pci_bus_id(self):
        return f"0000:{self._index + 1:02x}:00.0"

    def get_attribute(self, attribute):
        is_count = device_attribute(attribute) is device_attribute.MULTIPROCESSOR_COUNT
        return self._gpu["sm_count"] if is_count else int("dla_cores" in self._gpu)

    def retain_primary_context(self):
        return SimpleNamespace(push=lambda: setattr(state, "current", self._index))


class Stream:
    handle = 7

    def __init__(self):
        current_gpu()

    def synchronize(self):
        if state.is_busy and MACHINE["fault"] == "illegal access":
            raise LogicError("cuStreamSynchronize failed: an illegal memory access was encountered")
        state.is_busy = False


class Event:
    def record(self, stream):
        assert isinstance(stream, Stream)
        self._time, self._is_reached = state.clock, False

    def synchronize(self):
        self._is_reached, state.is_busy = True, False

    def time_since(self, start):
        if not self._is_reached:
            raise Error("cuEventElapsedTime failed: device not ready")
        return self._time - start._time


class DeviceAllocation:
    def __init__(self, size):
        self._address = next(_addresses)
        self._bytes = np.full(size, 0xFF, np.uint8)
        _allocations[self._address] = self

    def __int__(self):
        return self._address


def mem_get_info():
    """The free and the total bytes of the current GPU."""
    return current_gpu().get("free_gib", 23) << 30, 24 << 30


def mem_alloc(size):
    current_gpu()
    if size == 0:
        raise LogicError("cuMemAlloc failed: invalid argument")
    if MACHINE["fault"] == "no memory":
        raise MemoryError("cuMemAlloc failed: out of memory")
    return DeviceAllocation(size)


def view(address, size):
    """Not pycuda's: how the test double for TensorRT reaches device memory."""
    if (allocation := _allocations.get(int(address))) is None or size > len(allocation._bytes):
        raise LogicError("an illegal memory access was encountered")
    return allocation._bytes[:size]


def memcpy_htod(destination, source):
    content = np.frombuffer(memoryview(source).cast("B"), np.uint8)
    view(destination, len(content))[:] = content


def memcpy_dtoh(destination, source):
    assert not state.is_busy, "the stream has not finished"
    content = memoryview(destination).cast("B")
    content[:] = view(source, len(content)).tobytes()

"""CUDA devices and their memory. Only a child process may use this: a fork cannot inherit CUDA."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from trtcache.capabilities import Gpu
from trtcache.errors import BuildFailedError, OutOfMemoryError, UnavailableError, listed

_CHECK_THE_DRIVER = (
    "Check that nvidia-smi lists the GPU, that CUDA_VISIBLE_DEVICES does not hide it, and that a container is "
    "started with --gpus all."
)


def load_driver() -> Any:
    """The module `pycuda.driver`, initialised."""
    if "CUDA_VISIBLE_DEVICES" not in os.environ:  # Another order would change the meaning of that variable's numbers.
        os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # as nvidia-smi counts
    try:
        import pycuda.driver as cuda
    except (ImportError, OSError) as error:
        if "libcuda." in str(error):
            raise UnavailableError(f"The NVIDIA driver is missing ({error}). Install it. {_CHECK_THE_DRIVER}") from None
        raise UnavailableError(
            f"pycuda does not load ({error}). Install it with `pip install tensorrt pycuda`, which needs the "
            "CUDA toolkit, or from conda-forge."
        ) from None
    try:
        cuda.init()
    except cuda.Error as error:
        raise _no_answer(error) from None
    return cuda


def find_gpus(cuda: Any, indexes: Sequence[int]) -> list[Gpu]:
    """Describe the GPUs with these indexes, or all GPUs. No CUDA context is made, so no build is disturbed."""
    try:
        count = cuda.Device.count()
        if count == 0:
            raise UnavailableError(f"CUDA finds no GPU. {_CHECK_THE_DRIVER}")
        if missing := [str(index) for index in indexes if index >= count]:
            raise UnavailableError(
                f"TRTCACHE_GPUS names GPU {listed(missing)}, but CUDA finds {count}, which count from 0. Correct it, "
                "or leave it out to use them all."
            )
        return [_describe(cuda, index) for index in sorted(set(indexes)) or range(count)]
    except cuda.Error as error:
        raise _no_answer(error) from None


def is_integrated(cuda: Any, gpu: Gpu) -> bool:
    return bool(cuda.Device(gpu.index).get_attribute(cuda.device_attribute.INTEGRATED))


def _describe(cuda: Any, index: int) -> Gpu:
    device = cuda.Device(index)
    return Gpu(
        index=index,
        name=device.name(),
        compute_capability="{}.{}".format(*device.compute_capability()),
        sm_count=device.get_attribute(cuda.device_attribute.MULTIPROCESSOR_COUNT),
        memory_mib=device.total_memory() >> 20,
        pci_bus_id=device.pci_bus_id(),
    )


def _no_answer(error: Exception) -> UnavailableError:
    return UnavailableError(f"The GPU does not answer ({error}). {_CHECK_THE_DRIVER}")


class Device:
    """Makes a GPU the current one, for TensorRT too, until the process ends."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self._cuda = cuda = load_driver()
        try:
            # TensorRT uses CUDA's runtime, which shares only the primary context. It is never popped, as
            # TensorRT's objects need it when they are freed.
            self._context = cuda.Device(gpu.index).retain_primary_context()
            self._context.push()
            self._stream = cuda.Stream()
        except cuda.MemoryError as error:
            raise self._no_memory(error) from None
        except cuda.Error as error:
            raise _no_answer(error) from None
        self.stream: int = self._stream.handle

    def free_memory(self) -> int:
        with self._errors():
            return int(self._cuda.mem_get_info()[0])

    def allocate(self, size: int) -> Any:
        """Allocate GPU memory. `int()` of the result is its address, and it is freed with its last reference."""
        with self._errors():
            return self._cuda.mem_alloc(max(size, 1))  # TensorRT wants an address for an empty tensor too

    def upload(self, array: Any) -> Any:
        memory = self.allocate(array.nbytes)
        if array.nbytes:
            with self._errors():
                self._cuda.memcpy_htod(memory, array.ravel().view("uint8"))  # bfloat16 lacks the buffer protocol.
        return memory

    def download(self, memory: Any, array: Any) -> None:
        if array.nbytes:
            with self._errors():
                self._cuda.memcpy_dtoh(array.reshape(-1).view("uint8"), memory)

    def synchronize(self) -> None:
        with self._errors():
            self._stream.synchronize()

    @contextmanager
    def timed(self, milliseconds: list[float]) -> Iterator[None]:
        """Appends how long the GPU took over what the block put in the stream."""
        with self._errors():
            start, end = self._cuda.Event(), self._cuda.Event()
            start.record(self._stream)
            yield
            end.record(self._stream)
            end.synchronize()
            milliseconds.append(end.time_since(start))

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except self._cuda.MemoryError as error:
            raise self._no_memory(error) from None
        except self._cuda.Error as error:
            raise BuildFailedError(f"CUDA failed on {self.gpu.name}: {error}. The build log has the rest.") from None

    def _no_memory(self, error: Exception) -> OutOfMemoryError:
        return OutOfMemoryError(
            f"The memory of GPU {self.gpu.index}, {self.gpu.name}, ran out ({error}). Stop what else uses it, or "
            "lower the profiles' shapes or calibration.batch_size."
        )

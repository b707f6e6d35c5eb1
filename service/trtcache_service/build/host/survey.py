"""What TensorRT and GPUs this process finds. Run as a module, it prints that as JSON.

Every command that builds waits for this process, so this module imports neither pydantic nor NumPy.
"""

import json
import platform
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

from trtcache.capabilities import BACKENDS, BackendTraits, Feature, Gpu, numbers, oldest_gpu, supports, title
from trtcache.errors import UnavailableError, listed
from trtcache.node import library
from trtcache_service.build.gpu import device


@dataclass
class Survey:
    backend: str
    platform: str
    version: str | None = None
    library: str | None = None
    cuda: int | None = None  # the major CUDA version that classic TensorRT was built for
    compute_capabilities: list[str] = field(default_factory=list)  # TensorRT-RTX's possible targets
    driver_cuda: str | None = None  # the latest CUDA that the driver runs
    gpus: list[Gpu] = field(default_factory=list)
    needs_gpu: bool = False
    tensorrt_fault: str | None = None
    gpu_fault: str | None = None

    @classmethod
    def from_json(cls, text: str) -> Self:
        members = json.loads(text)
        return cls(**members | {"gpus": [Gpu(**gpu) for gpu in members["gpus"]]})

    @property
    def traits(self) -> BackendTraits:
        return BACKENDS[self.backend]

    @property
    def fault(self) -> str | None:
        """The reason why nothing can be built, or None if builds can run."""
        if self.tensorrt_fault is None and self.gpu_fault and self.needs_gpu:
            return f"The backend {self.backend} has no GPU to build on. {self.gpu_fault}"
        return self.tensorrt_fault

    def usable_gpus(self) -> list[Gpu]:
        if not self.traits.needs_gpu or self.version is None:
            return self.gpus
        return [gpu for gpu in self.gpus if numbers(gpu.compute_capability) >= numbers(oldest_gpu(self.version))]

    def targets(self) -> list[dict[str, Any]]:
        """The fields of each `AvailableTarget`: one per kind of GPU, or a single one if the backend needs no GPU."""
        if self.fault:
            raise UnavailableError(self.fault)
        common: dict[str, Any] = {"backend": self.backend, "version": self.version, "platform": self.platform}
        if not self.traits.needs_gpu:
            return [common | {"compute_capability": self.compute_capabilities, "devices": self.gpus}]
        kinds: dict[tuple[str, str, int], list[Gpu]] = {}
        for gpu in self.usable_gpus():
            kinds.setdefault((gpu.name, gpu.compute_capability, gpu.sm_count), []).append(gpu)
        common["cuda"] = self.cuda
        return [
            common | {"compute_capability": [capability], "gpu": name, "sm_count": count, "devices": gpus}
            for (name, capability, count), gpus in kinds.items()
        ]


def survey(backend: str | None, indexes: Sequence[int]) -> Survey:
    backend = backend or library.default_backend()
    found = Survey(
        backend, f"{sys.platform}-{platform.machine()}", needs_gpu=BACKENDS[backend].needs_gpu or bool(indexes)
    )
    cuda = None
    try:
        cuda = device.load_driver()
        found.driver_cuda = "{}.{}".format(*divmod(cuda.get_driver_version() // 10, 100))
        found.gpus = device.find_gpus(cuda, indexes)
    except UnavailableError as error:
        found.gpu_fault = error.detail
    try:
        _add_tensorrt(found, cuda)
    except UnavailableError as error:
        found.tensorrt_fault = error.detail
    return found


def _add_tensorrt(found: Survey, cuda: Any) -> None:
    trt = library.load_tensorrt(found.backend)
    path = library.library_path(found.backend)
    found.library = str(path)
    found.version = version = library.library_version(path)
    name = title(found.backend, version)
    if numbers(version) < numbers(oldest := found.traits.oldest_version):
        raise UnavailableError(f"{path} is {name}, and trtcache needs {oldest} or later. Upgrade it.")
    if supports(Feature.CHOSEN_CAPABILITIES, found.backend, version, None):
        found.compute_capabilities = list(library.compute_capabilities(trt))
    if not found.gpus:
        return

    made_for = library.cuda_major(path) or cuda.get_version()[0]  # else the toolkit that pycuda was compiled with
    found.cuda = made_for if found.traits.depends_on_cuda_version else None
    if found.driver_cuda and numbers(found.driver_cuda)[0] < made_for:
        found.gpus = []
        found.gpu_fault = (
            f"The driver runs CUDA up to {found.driver_cuda}, but {name} is made for CUDA {made_for}. Upgrade the "
            f"driver, or install {found.backend}-cu{numbers(found.driver_cuda)[0]} in its place."
        )
    elif not found.usable_gpus():
        found.gpu_fault = (
            f"The GPU is too old for {name}, which needs compute capability {oldest_gpu(version)} or higher: there is "
            f"{listed(f'{gpu.name} ({gpu.compute_capability})' for gpu in found.gpus)}. Use a newer one."
        )
    elif supports(Feature.DLA, found.backend, version, found.gpus[0]) and device.is_integrated(cuda, found.gpus[0]):
        logger = trt.Logger(trt.Logger.ERROR)
        found.gpus[0] = replace(found.gpus[0], dla_cores=trt.Runtime(logger).num_DLA_cores)


if __name__ == "__main__":
    print(f"\n{json.dumps(asdict(survey(sys.argv[1] or None, list(map(int, sys.argv[2:])))))}")

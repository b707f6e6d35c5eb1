"""Targets of classic TensorRT."""

from trtcache.capabilities import Gpu
from trtcache.target import AvailableTarget


def _gpu(name, capability, sm_count, dla_cores=0):
    return Gpu(0, name, capability, sm_count, 24576, "0000:01:00.0", dla_cores)


L4 = _gpu("NVIDIA L4", "8.9", 58)
L40S = _gpu("NVIDIA L40S", "8.9", 142)
H100 = _gpu("NVIDIA H100 80GB HBM3", "9.0", 132)
T4 = _gpu("Tesla T4", "7.5", 40)
RTX_4070_TI = _gpu("NVIDIA GeForce RTX 4070 Ti", "8.9", 60)
ORIN = _gpu("Orin", "8.7", 16, dla_cores=2)


def classic(gpu=L4, **changes):
    members = {"backend": "tensorrt", "version": "10.16.1.11", "platform": "linux-x86_64", "cuda": 12}
    members |= {"gpu": gpu.name, "sm_count": gpu.sm_count, "compute_capability": [gpu.compute_capability]}
    return AvailableTarget(**members | changes, devices=[gpu])

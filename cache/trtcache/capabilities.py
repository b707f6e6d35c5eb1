"""All that differs between TensorRT 10, TensorRT 11 and TensorRT-RTX, in one table.

The versions are those of NVIDIA's Python bindings in which each call first or last appears.
"""

from dataclasses import dataclass
from enum import Enum

CLASSIC = "tensorrt"
RTX = "tensorrt-rtx"
RTX_DEFAULT_CAPABILITIES = ("8.0", "8.6", "8.9", "12.0")  # and all after 12.0

_NAMES = {CLASSIC: "classic TensorRT", RTX: "TensorRT-RTX"}


@dataclass(frozen=True)
class Gpu:
    index: int  # CUDA's number for it, as TRTCACHE_GPUS takes
    name: str
    compute_capability: str
    sm_count: int
    memory_mib: int
    pci_bus_id: str
    dla_cores: int = 0


@dataclass(frozen=True)
class Need:
    """What one backend needs for a feature."""

    since: str = "0"
    before: str | None = None
    gpu: str | None = None  # the least compute capability; None where the feature needs no GPU

    def describe(self, backend: str) -> str:
        text = _NAMES[backend] + ("" if self.since == "0" else f" {self.since} or later")
        text += f" but before {self.before}" if self.before else ""
        return text + (f" with a GPU of compute capability {self.gpu} or higher" if self.gpu else "")


class Feature(Enum):
    """Each is named as messages call it."""

    TIMING_CACHE = "a timing cache"
    STANDARD_PLUGINS = "NVIDIA's standard plugins"
    STREAM_WRITER = "writing an engine as a stream"
    CHOSEN_CAPABILITIES = "building for a GPU that is not there"
    BF16 = "precision bf16"
    SPARSITY = "builder.sparsity"
    NATIVE_CALIBRATION = "calibration.method native"
    AMPERE_PLUS = "target.hardware_compatibility ampere_plus"
    SAME_COMPUTE_CAPABILITY = "target.hardware_compatibility same_compute_capability"
    WINDOWS = "building for Windows"
    VERSION_COMPATIBLE = "builder.version_compatible"
    REFIT = "builder.refit"
    STRIP_WEIGHTS = "builder.strip_weights"
    WEIGHT_STREAMING = "builder.weight_streaming"
    DLA = "builder.dla_core"


_TABLE: dict[Feature, dict[str, Need]] = {
    Feature.TIMING_CACHE: {CLASSIC: Need()},
    Feature.STANDARD_PLUGINS: {CLASSIC: Need()},
    Feature.STREAM_WRITER: {CLASSIC: Need("10.13"), RTX: Need()},
    Feature.CHOSEN_CAPABILITIES: {RTX: Need()},
    Feature.BF16: {CLASSIC: Need(gpu="8.0"), RTX: Need()},
    Feature.SPARSITY: {CLASSIC: Need(gpu="8.0"), RTX: Need()},
    Feature.NATIVE_CALIBRATION: {CLASSIC: Need("10.0", before="11.0")},
    Feature.AMPERE_PLUS: {CLASSIC: Need(gpu="8.0")},
    Feature.SAME_COMPUTE_CAPABILITY: {CLASSIC: Need("10.9", gpu="7.5")},
    Feature.WINDOWS: {CLASSIC: Need("10.2")},
    Feature.VERSION_COMPATIBLE: {CLASSIC: Need()},
    Feature.REFIT: {CLASSIC: Need(), RTX: Need(gpu="7.5")},
    Feature.STRIP_WEIGHTS: {CLASSIC: Need(), RTX: Need(gpu="7.5")},
    Feature.WEIGHT_STREAMING: {CLASSIC: Need("10.1"), RTX: Need()},
    Feature.DLA: {CLASSIC: Need("11.4.1")},
}

_RTX_NEEDS_A_GPU = "TensorRT-RTX needs a GPU that the engine runs on for this, and pycuda to find it."
_REMARKS = {
    Feature.NATIVE_CALIBRATION: "The method entropy gives such a table with any TensorRT.",
    Feature.REFIT: _RTX_NEEDS_A_GPU,
    Feature.STRIP_WEIGHTS: _RTX_NEEDS_A_GPU,
    Feature.DLA: "TensorRT 10 has DLA only for weakly typed networks, which trtcache does not build.",
}


def numbers(version: str) -> tuple[int, ...]:
    """A version or a compute capability, in a form that compares."""
    return tuple(map(int, version.split(".")))


def title(backend: str, version: str) -> str:
    return f"{_NAMES[backend]} {version}"


def supports(feature: Feature, backend: str, version: str, gpu: Gpu | None) -> bool:
    if (need := _TABLE[feature].get(backend)) is None:
        return False
    if numbers(version) < numbers(need.since) or (need.before and numbers(version) >= numbers(need.before)):
        return False
    return need.gpu is None or (gpu is not None and numbers(gpu.compute_capability) >= numbers(need.gpu))


def needs(feature: Feature) -> str:
    return ", or ".join(need.describe(backend) for backend, need in _TABLE[feature].items())


def refusal(feature: Feature, backend: str, version: str, gpu: Gpu | None) -> str:
    hardware = f"{gpu.name} ({gpu.compute_capability})" if gpu else "no GPU"
    remark = f"{_REMARKS[feature]} " if feature in _REMARKS else ""
    return (
        f"{feature.value} needs {needs(feature)}. This service has {title(backend, version)} and {hardware}. "
        f"{remark}Leave the option out, or use a service that has what it needs."
    )


def oldest_gpu(version: str) -> str:
    """The least compute capability that a release of classic TensorRT builds for."""
    return "7.5" if numbers(version) >= (10, 5) else "7.0"


def rtx_engine_runs_on(chosen: list[str], own: str) -> bool:
    return own in chosen if chosen else own in RTX_DEFAULT_CAPABILITIES or numbers(own) >= (12, 0)


def is_new_enough(capability: str, lowest: str | None) -> bool:
    return lowest is None or numbers(capability) >= numbers(lowest)


def loads_on_platform(backend: str, built_on: str, platform: str) -> bool:
    """A TensorRT-RTX engine loads on Linux and on Windows. NVIDIA promises nothing across CPU architectures."""
    architecture = built_on.partition("-")[2]
    return platform == built_on or (backend == RTX and platform in (f"linux-{architecture}", f"windows-{architecture}"))


def loads_in_later_version(built: tuple[int, ...], runtime: tuple[int, ...]) -> bool:
    """For a version-compatible engine. NVIDIA names each pair of major versions that works."""
    return runtime > built and (runtime[0] == built[0] or (built[0], runtime[0]) == (10, 11))

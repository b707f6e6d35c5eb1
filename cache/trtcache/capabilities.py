"""What differs between the two backends, classic TensorRT and TensorRT-RTX, and between their versions.

Other modules ask for a trait or a feature, and never compare a backend's name. What a builder option needs is on its
field in options.py, and what a precision needs is in its row in precisions.py.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum

CLASSIC = "tensorrt"
RTX = "tensorrt-rtx"
DEFAULT_CAPABILITIES = ("8.0", "8.6", "8.9", "12.0")  # Every compute capability after 12.0 counts too.


@dataclass(frozen=True)
class BackendTraits:
    """The facts about one backend that hold in all of its versions."""

    title: str  # its name in messages
    module: str  # its Python package
    library: str  # its shared library, without ".so"
    install_advice: str
    oldest_version: str  # trtcache refuses an older release
    ort_provider: str  # the execution provider of ONNX Runtime that loads its engines
    is_bundled: bool  # It is installed with trtcache, so its presence does not show that the user chose it.
    needs_gpu: bool  # It builds on a GPU and for that GPU. Otherwise it builds on the CPU, for any compute capability.
    has_default_gpus: bool  # An engine whose target names no compute capability runs on DEFAULT_CAPABILITIES.
    times_tactics: bool  # Most of a build is spent on timing kernels, except at optimization level 0.
    depends_on_cuda_version: bool  # Its engines load only in a TensorRT for the same major version of CUDA.
    loads_on_linux_and_windows: bool  # One engine serves both.
    loads_in_triton: bool
    requires_layer_log: bool  # A build fails if the layers cannot be read from its log.
    opens_unversioned_library: bool  # Its parser opens the library by a name without a version, to look for plugins.


BACKENDS = {
    RTX: BackendTraits(
        title="TensorRT-RTX",
        module="tensorrt_rtx",
        library="libtensorrt_rtx",
        install_advice="It needs Linux; install it with `pip install tensorrt-rtx`.",
        oldest_version="0",
        ort_provider="NvTensorRTRTXExecutionProvider",
        is_bundled=True,
        needs_gpu=False,
        has_default_gpus=True,
        times_tactics=False,
        depends_on_cuda_version=False,
        loads_on_linux_and_windows=True,
        loads_in_triton=False,
        requires_layer_log=True,
        opens_unversioned_library=True,
    ),
    CLASSIC: BackendTraits(
        title="classic TensorRT",
        module="tensorrt",
        library="libnvinfer",
        install_advice="Install it with `pip install tensorrt pycuda`, or set TRTCACHE_BACKEND=tensorrt-rtx, which "
        "needs no GPU but builds engines for TensorRT-RTX alone.",
        oldest_version="10.0",
        ort_provider="TensorrtExecutionProvider",
        is_bundled=False,
        needs_gpu=True,
        has_default_gpus=False,
        times_tactics=True,
        depends_on_cuda_version=True,
        loads_on_linux_and_windows=False,
        loads_in_triton=True,
        requires_layer_log=False,  # A build can take hours, and its engine is sound without the list.
        opens_unversioned_library=False,
    ),
}


@dataclass(frozen=True)
class Gpu:
    index: int  # CUDA's device number, as in TRTCACHE_GPUS
    name: str
    compute_capability: str
    sm_count: int
    memory_mib: int
    pci_bus_id: str
    dla_cores: int = 0


@dataclass(frozen=True)
class Need:
    """The versions of one backend that have a feature, and the GPU that the build needs for it."""

    since: str = "0"
    before: str | None = None
    gpu: str | None = None  # the lowest compute capability, or None if the feature needs no GPU

    def describe(self, backend: str) -> str:
        text = BACKENDS[backend].title + ("" if self.since == "0" else f" {self.since} or later")
        text += f" but before {self.before}" if self.before else ""
        return text + (f" with a GPU of compute capability {self.gpu} or higher" if self.gpu else "")


@dataclass(frozen=True, eq=False)
class Requirement:
    """Something that not every TensorRT can do, such as an option or a precision."""

    subject: str  # its name in messages
    needs: Mapping[str, Need]  # A backend that is left out does not have it.
    remark: str = ""  # a sentence to add to the refusal


class Feature(Requirement, Enum):
    """Each has the range of versions whose Python bindings offer it."""

    TIMING_CACHE = "a timing cache", {CLASSIC: Need()}
    STANDARD_PLUGINS = "NVIDIA's standard plugins", {CLASSIC: Need()}
    STREAM_WRITER = "writing an engine as a stream", {CLASSIC: Need("10.13"), RTX: Need()}
    CHOSEN_CAPABILITIES = "building for a GPU that is not there", {RTX: Need()}
    NATIVE_CALIBRATION = (
        "calibration.method native",
        {CLASSIC: Need("10.0", before="11.0")},
        "The method entropy gives such a table with any TensorRT.",
    )
    AMPERE_PLUS = "target.hardware_compatibility ampere_plus", {CLASSIC: Need(gpu="8.0")}
    SAME_COMPUTE_CAPABILITY = (
        "target.hardware_compatibility same_compute_capability",
        {CLASSIC: Need("10.9", gpu="7.5")},
    )
    WINDOWS = "building for Windows", {CLASSIC: Need("10.2")}
    DLA = (
        "builder.dla_core",
        {CLASSIC: Need("11.4.1")},
        "TensorRT 10 has DLA only for weakly typed networks, which trtcache does not build.",
    )


def numbers(version: str) -> tuple[int, ...]:
    """Turn a version or a compute capability into a tuple that can be compared."""
    return tuple(map(int, version.split(".")))


def title(backend: str, version: str) -> str:
    return f"{BACKENDS[backend].title} {version}"


def supports(feature: Requirement, backend: str, version: str, gpu: Gpu | None) -> bool:
    if (need := feature.needs.get(backend)) is None:
        return False
    if numbers(version) < numbers(need.since) or (need.before and numbers(version) >= numbers(need.before)):
        return False
    return need.gpu is None or (gpu is not None and numbers(gpu.compute_capability) >= numbers(need.gpu))


def needs(feature: Requirement) -> str:
    """Say in words which backends, versions and GPUs have the feature."""
    return ", or ".join(need.describe(backend) for backend, need in feature.needs.items())


def refusal(feature: Requirement, backend: str, version: str, gpu: Gpu | None) -> str:
    hardware = f"{gpu.name} ({gpu.compute_capability})" if gpu else "no GPU"
    remark = f"{feature.remark} " if feature.remark else ""
    return (
        f"{feature.subject} needs {needs(feature)}. This service has {title(backend, version)} and {hardware}. "
        f"{remark}Leave the option out, or use a service that has what it needs."
    )


def oldest_gpu(version: str) -> str:
    """The lowest compute capability that this version of classic TensorRT builds for."""
    return "7.5" if numbers(version) >= (10, 5) else "7.0"


def is_chosen_or_default(capability: str, chosen: Sequence[str] = ()) -> bool:
    """Whether an engine of a backend with `has_default_gpus`, built for the `chosen` capabilities, runs on a GPU."""
    return capability in chosen if chosen else capability in DEFAULT_CAPABILITIES or numbers(capability) >= (12, 0)


def is_new_enough(capability: str, lowest: str | None) -> bool:
    return lowest is None or numbers(capability) >= numbers(lowest)


def loads_on_platform(backend: str, built_on: str, platform: str) -> bool:
    """NVIDIA promises no portability between CPU architectures, so only the operating system may differ."""
    architecture = built_on.partition("-")[2]
    is_same_architecture = platform in (f"linux-{architecture}", f"windows-{architecture}")
    return platform == built_on or (is_same_architecture and BACKENDS[backend].loads_on_linux_and_windows)


def loads_in_later_version(built: tuple[int, ...], runtime: tuple[int, ...]) -> bool:
    """Whether a version-compatible engine loads in a newer runtime. NVIDIA lists the major versions that pair up."""
    return runtime > built and (runtime[0] == built[0] or (built[0], runtime[0]) == (10, 11))

"""Deserializing an engine in this process, for `Client.load`."""

from functools import cache
from importlib import import_module
from typing import Any

from trtcache.aliases import AliasedEngine, Node, choose_engine
from trtcache.capabilities import BACKENDS, Feature, supports, title
from trtcache.errors import InvalidOptionsError, TargetUnavailableError, listed
from trtcache.node import detect
from trtcache.record import Record


class EngineLoader:
    """This process's TensorRT and current GPU. Creating it raises TargetUnavailableError if either is missing."""

    def __init__(self, backend: str | None) -> None:
        if (backend := (backend or "").strip().lower() or None) not in (None, *BACKENDS):
            raise InvalidOptionsError(
                f"backend or TRTCACHE_BACKEND is {backend!r:.100}. Give one of {listed(BACKENDS)}."
            )
        self._kind, self._trt = _import_bindings(backend)
        software = detect.describe_runtime(self._kind, self._trt)
        self._version: str = software["version"]
        self._title = title(self._kind.backend, self._version)
        if not (gpus := detect.find_gpus()):
            raise TargetUnavailableError(
                f"{self._title} is installed, but CUDA finds no GPU to load an engine on. Check nvidia-smi and "
                "CUDA_VISIBLE_DEVICES, and start a container with --gpus all. `fetch` gets the file without a GPU."
            )
        self.node = Node(**software, platform=detect.this_platform(), **gpus[detect.current_gpu()])

    def check(self, name: str, record: Record) -> None:
        """Refuse an engine that was built for another machine. That saves the download and a cryptic error."""
        engine = AliasedEngine(
            key=record.key,
            target=record.target,
            version_compatible=_builder_options(record).get("version_compatible", False),
            min_compute_capability=record.min_compute_capability,
            embeds_plugins=_embeds_plugins(record),
        )
        try:
            choose_engine(name, [engine], self.node)
        except TargetUnavailableError as error:
            raise TargetUnavailableError(
                f"The engine {record.key} is for {engine.describe()}. The node has: {self.node.describe()}. Build an "
                "engine for this node.",
                **error.extra,
            ) from None
        if self._kind.is_lean:
            detect.check_lean_runtime(name, record.key_parts)

    def deserialize(self, record: Record, plan: memoryview, runtime: Any = None) -> Any:
        """Return the ICudaEngine. TensorRT's bindings keep the runtime alive for as long as the engine."""
        if not self._kind.is_lean and supports(Feature.STANDARD_PLUGINS, self._kind.backend, self._version, None):
            self._trt.init_libnvinfer_plugins(_logger(self._trt), "")
        if (engine := (runtime or self._new_runtime(record)).deserialize_cuda_engine(plan)) is None:
            raise TargetUnavailableError(
                f"{self._title} could not load the engine {record.key}, and has logged the reason. Check the GPU's "
                "driver and free memory, and load any plugins that the engine uses first."
            )
        return engine

    def _new_runtime(self, record: Record) -> Any:
        runtime, options = self._trt.Runtime(_logger(self._trt)), _builder_options(record)
        if options.get("version_compatible") or _embeds_plugins(record):  # Such an engine contains a library.
            runtime.engine_host_code_allowed = True
        if options.get("dla_core") is not None:
            runtime.DLA_core = options["dla_core"]
        return runtime


def _import_bindings(backend: str | None) -> tuple[detect.RuntimeKind, Any]:
    kinds = detect.runtime_kinds(backend)
    if (kind := next(filter(detect.has_bindings, kinds), None)) is None:
        raise TargetUnavailableError(
            f"Loading an engine needs TensorRT, and this Python has none of the packages "
            f"{listed(it.module for it in kinds)}. Install the version that the engine was built for. `fetch` gets the "
            "file without TensorRT."
        )
    try:
        return kind, import_module(kind.module)
    except (ImportError, OSError) as error:
        raise TargetUnavailableError(f"The package {kind.module} does not load: {error}. Install it again.") from error


@cache
def _logger(trt: Any) -> Any:
    """TensorRT keeps using the first logger that it is given, so that logger must never be freed."""
    return trt.Logger(trt.Logger.WARNING)


def _builder_options(record: Record) -> dict[str, Any]:
    return dict(record.key_parts["options"].get("builder", {}))


def _embeds_plugins(record: Record) -> bool:
    return bool(record.key_parts["options"].get("embed_plugins"))

"""A new engine, loaded on the GPU as its users will load it."""

import mmap
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from trtcache.errors import TrtcacheError
from trtcache.options import BuilderOptions
from trtcache_service.build.gpu.device import Device
from trtcache_service.build.gpu.layouts import LAYOUTS, NUMPY_TYPES, Array
from trtcache_service.build.tensorrt import failures
from trtcache_service.build.tensorrt.backend import Backend
from trtcache_service.build.tensorrt.builder import BuiltEngine, parser_arguments
from trtcache_service.build.tensorrt.callbacks import implement
from trtcache_service.build.tensorrt.io_tensors import as_loaded

_WEIGHTS_SHARE = 0.75  # of the memory that the context leaves free; the rest is for the inputs and outputs


class LoadedEngine:
    def __init__(self, backend: Backend, built: BuiltEngine, options: BuilderOptions, model: ir.Model) -> None:
        """`model` is the one that TensorRT was given. A stripped engine gets its weights from it."""
        assert backend.device is not None
        self.device = backend.device
        self._backend = backend
        self._built = built
        trt = backend.trt
        backend.logger.clear()
        self._runtime = trt.Runtime(backend.logger)
        self._runtime.engine_host_code_allowed = True  # a lean runtime or a plugin that this process embedded
        if options.dla_core is not None:
            self._runtime.DLA_core = options.dla_core
        with built.path.open("rb") as file:
            self._plan = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._engine = engine = self._runtime.deserialize_cuda_engine(self._plan)
        self._expect(engine is not None, "does not load")
        if options.strip_weights:
            refitter = trt.Refitter(engine, backend.logger)
            source = trt.OnnxParserRefitter(refitter, backend.logger)
            is_read = source.refit_from_bytes(*parser_arguments(model, backend.store.root))
            self._expect(is_read and refitter.refit_cuda_engine(), "cannot be refitted with its own weights")
        self.warnings: list[str] = []
        if options.weight_streaming and engine.streamable_weights_size:  # it may not fit the GPU otherwise
            self._set_weight_budget()
        self._context = engine.create_execution_context()
        self._expect(self._context is not None, "gets no execution context")

        names = [engine.get_tensor_name(place) for place in range(engine.num_io_tensors)]
        self.outputs = [name for name in names if engine.get_tensor_mode(name) == trt.TensorIOMode.OUTPUT]
        self._names = names
        self._profile = 0
        self._memory: dict[str, Any] = {}  # on the GPU, or an array for a tensor on the host
        self._allocator = implement(trt.IOutputAllocator, _OutputAllocator, self.device)

    def inspect(self) -> str:
        # With no context, so that dynamic axes stay dynamic.
        inspector = self._engine.create_engine_inspector()
        text: str = inspector.get_engine_information(self._backend.trt.LayerInformationFormat.JSON)
        return text

    def io_tensors(self) -> list[dict[str, Any]]:
        return as_loaded(self._engine, self._built.io_tensors)

    def obstacle(self) -> str | None:
        """The reason why trtcache cannot run this engine, or None if it can."""
        for name in self._names:
            if (dtype := self._engine.get_tensor_dtype(name).name) not in NUMPY_TYPES:
                return f"{name!r} has the type {dtype}"
            if (layout := self._engine.get_tensor_format(name).name) not in LAYOUTS:
                return f"{name!r} has the layout {layout}"
        return None

    def takes_values(self, model_input: str) -> bool:
        """Whether profiles give the input's values rather than its shape."""
        return bool(self._engine.is_shape_inference_io(self._built.input_names[model_input]))

    def run(self, profile: int, feed: Mapping[str, Array]) -> dict[str, Array]:
        """Run the engine. `feed` has the model's names and types. Inputs and outputs are in the linear layout."""
        context = self._context
        self._backend.logger.clear()
        self._memory.clear()
        if profile != self._profile:
            try:
                context.set_optimization_profile_async(profile, self.device.stream)
            except RuntimeError:  # The binding raises this where the C++ call returns false.
                raise failures.load_error(f"refuses profile {profile}", self._backend.logger.errors) from None
            self.device.synchronize()
            self._profile = profile
        for model_name, name in self._built.input_names.items():
            self._bind_input(name, feed[model_name])
        for name in self.outputs:
            self._bind_output(name)
        self.enqueue()
        self.device.synchronize()
        return {name: self._fetch(name) for name in self.outputs}

    def enqueue(self) -> None:
        """Run again on the inputs of the last `run`."""
        succeeded = self._context.execute_async_v3(self.device.stream)
        if self._allocator.error:
            raise self._allocator.error
        self._expect(succeeded, "does not run")

    def _set_weight_budget(self) -> None:
        """Keep as many weights on the GPU as fit.

        TensorRT's automatic budget is of no use, because the Python binding returns it as 32 bits, so that 2 GiB or
        more wraps. The binding also hides whether a budget was accepted, so each one is read back.
        """
        engine = self._engine
        engine.weight_streaming_budget_v2 = 0  # The context's size now includes the most scratch memory for streaming.
        self._expect(engine.weight_streaming_budget_v2 == 0, "takes no weight streaming budget")
        spare = max(self.device.free_memory() - engine.device_memory_size_v2, 0)
        engine.weight_streaming_budget_v2 = budget = min(int(spare * _WEIGHTS_SHARE), engine.streamable_weights_size)
        if engine.weight_streaming_budget_v2 != budget:
            self.warnings.append(
                f"The engine was timed with all its weights streamed, because TensorRT refused to keep {budget >> 20} "
                "MiB of them on the GPU. The build log has its reason."
            )

    def _bind_input(self, name: str, array: Array) -> None:
        if -1 in tuple(self._engine.get_tensor_shape(name)):
            self._expect(self._context.set_input_shape(name, array.shape), f"refuses {list(array.shape)} for {name!r}")
        stored = array.astype(self._dtype(name), order="C")
        if layout := self._layout(name):
            stored = layout.pack(stored)
        self._bind(name, stored if self._is_on_host(name) else self.device.upload(stored))

    def _bind_output(self, name: str) -> None:
        shape = tuple(self._context.get_tensor_shape(name))
        if -1 in shape:  # The shape depends on the data, as after NonZero.
            self._expect(self._context.set_output_allocator(name, self._allocator), f"takes no allocator for {name!r}")
        else:
            stored = self._empty(name, shape)
            self._bind(name, stored if self._is_on_host(name) else self.device.allocate(stored.nbytes))

    def _bind(self, name: str, memory: Any) -> None:
        self._memory[name] = memory
        address = memory.ctypes.data if isinstance(memory, np.ndarray) else int(memory)
        self._expect(self._context.set_tensor_address(name, address), f"takes no address for {name!r}")

    def _fetch(self, name: str) -> Array:
        if name in self._memory:
            memory, shape = self._memory[name], tuple(self._context.get_tensor_shape(name))
        else:
            memory, shape = self._allocator.memory.get(name), self._allocator.shapes[name]
        if isinstance(memory, np.ndarray):
            return memory
        self.device.download(memory, stored := self._empty(name, shape))
        return layout.unpack(stored, shape) if (layout := self._layout(name)) else stored

    def _empty(self, name: str, shape: tuple[int, ...]) -> Array:
        layout = self._layout(name)
        return np.empty(layout.stored_shape(shape) if layout else shape, self._dtype(name))

    def _dtype(self, name: str) -> Any:
        return NUMPY_TYPES[self._engine.get_tensor_dtype(name).name]

    def _layout(self, name: str) -> Any:
        return LAYOUTS[self._engine.get_tensor_format(name, self._profile).name]

    def _is_on_host(self, name: str) -> bool:
        return bool(self._engine.get_tensor_location(name) == self._backend.trt.TensorLocation.HOST)

    def _expect(self, succeeded: bool, otherwise: str) -> None:
        if not succeeded:
            raise failures.load_error(otherwise, self._backend.logger.errors)


class _OutputAllocator:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._sizes: dict[str, int] = {}
        self.memory: dict[str, Any] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.error: TrtcacheError | None = None  # an exception raised into TensorRT would be lost

    def reallocate_output(self, name: str, memory: Any, size: int, alignment: int) -> int:
        try:
            if size > self._sizes.get(name, -1):
                self.memory[name], self._sizes[name] = self._device.allocate(size), size
        except TrtcacheError as error:
            self.error = error
            return 0
        return int(self.memory[name])

    def reallocate_output_async(self, name: str, memory: Any, size: int, alignment: int, stream: Any) -> int:
        return self.reallocate_output(name, memory, size, alignment)

    def notify_shape(self, name: str, shape: Any) -> None:
        self.shapes[name] = tuple(shape)

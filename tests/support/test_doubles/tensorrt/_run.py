"""The runtime's half."""

import base64
import ctypes
import hashlib
import json
import re

import numpy as np
import tensorrt_rtx as rtx

from tensorrt._strict import FAULT, MACHINE, VERSION, Strict, current_gpu, log_error

_TYPES = {"Float": "FLOAT", "Half": "HALF", "Int32": "INT32", "Int64": "INT64", "Bool": "BOOL", "UInt8": "UINT8"}
# Every engine that streams its weights claims to be larger than the GPU.
_WEIGHT_BYTES, _ACTIVATION_BYTES, _STREAMING_SCRATCH_BYTES = 40 << 30, 5 << 30, 3 << 30


def session(model, folder):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    return onnxruntime.InferenceSession(model, options)


def _free_memory():
    from pycuda import driver

    return driver.mem_get_info()[0]


def _places(form, shape):
    """Where in the buffer each element lies, and how many the buffer holds, by NVIDIA's formulas."""
    if form == "LINEAR":
        return np.arange(np.prod(shape, dtype=int)).reshape(shape), np.prod(shape, dtype=int)
    width = int(re.sub(r"\D", "", form) or 1)
    (count, channels, rows, columns), (n, c, h, w) = shape, np.indices(shape)
    padded = (channels + width - 1) // width * width
    if form.startswith("HWC"):
        places = ((n * rows + h) * columns + w) * padded + c
    else:
        places = (((n * (padded // width) + c // width) * rows + h) * columns + w) * width + c % width
    return places, count * padded * rows * columns


class Runtime(Strict):
    engine_host_code_allowed = False
    DLA_core = -1

    def __init__(self, logger):
        self._logger = logger

    @property
    def num_DLA_cores(self):
        return MACHINE["gpus"][0].get("dla_cores", 0)

    def deserialize_cuda_engine(self, serialized_engine):
        plan = json.loads(bytes(memoryview(serialized_engine))[4:])
        faults = {
            "The plan was made on another GPU": plan["gpu"] != current_gpu()["index"],
            "The plan is for another platform": plan["runtime_platform"] == "WINDOWS_AMD64",
            "The plan holds host code": "VERSION_COMPATIBLE" in plan["flags"] and not self.engine_host_code_allowed,
            "No DLA core is set": plan["dla_core"] not in (None, self.DLA_core),
            "Serialization assertion failed": FAULT == "does not load",
        }
        for message, applies in faults.items():
            if applies:
                return log_error(self._logger, f"IRuntime::deserializeCudaEngine: Error Code 1: {message}")
        return ICudaEngine(plan, self._logger)


class Refitter(Strict):
    def __init__(self, engine, logger):
        assert {"REFIT", "REFIT_IDENTICAL"} & set(engine._plan["flags"])
        self._engine, self._model = engine, None

    def refit_cuda_engine(self):
        self._engine._model = self._model
        return self._model is not None


class OnnxParserRefitter(Strict):
    def __init__(self, refitter, logger):
        self._refitter = refitter

    def refit_from_bytes(self, model, path=None):
        self._refitter._model = model
        return hashlib.sha256(model).hexdigest() == self._refitter._engine._plan["timed"]


class EngineInspector(Strict):
    def __init__(self, engine):
        self._engine = engine

    def get_engine_information(self, format):
        assert format == rtx.LayerInformationFormat.JSON
        layers, tensors = self._engine._layers, self._engine._tensors
        if VERSION >= (11,):
            members = {"Layers": layers, "I/O Tensors": list(tensors.values())}
        else:
            for tensor in (it for layer in layers for it in layer["Inputs"] + layer["Outputs"]):
                tensor["Format/Datatype"] = tensor.pop("Datatype")
                tensor.pop("Format", None)
            members = {"Layers": layers, "Bindings": list(tensors)}
        text = json.dumps(members).replace("\\u001f", "\x1f").replace("\\u001e", "\x1e")
        return text[:-9] if FAULT == "broken inspector" else text


class ICudaEngine(Strict):
    streamable_weights_size = property(lambda self: _WEIGHT_BYTES if "WEIGHT_STREAMING" in self._plan["flags"] else 0)

    def __init__(self, plan, logger):
        from trtcache_service.build.info.layer_log import parse_layer_log

        self._plan, self._logger = plan, logger
        self._model = plan["model"] and base64.b64decode(plan["model"])
        self._layers, tensors = parse_layer_log(plan["layers"])
        self._tensors = {tensor["Name"]: tensor for tensor in tensors}
        self._budget = self.streamable_weights_size

    @property
    def num_io_tensors(self):
        return len(self._tensors)

    def get_tensor_name(self, index):
        return list(self._tensors)[index]

    def get_tensor_mode(self, name):
        return getattr(rtx.TensorIOMode, self._tensors[name]["IOMode"].upper())

    def get_tensor_dtype(self, name):
        return getattr(rtx.DataType, _TYPES[self._tensors[name]["DataType"]])

    def get_tensor_shape(self, name):
        return rtx.Dims(self._tensors[name]["Dimensions"])

    def get_tensor_location(self, name):
        return getattr(rtx.TensorLocation, self._tensors[name]["Location"].upper())

    def is_shape_inference_io(self, name):
        return self._tensors[name]["IsShapeInferenceIO"]

    def get_tensor_format_desc(self, name, profile_index=0):
        return self._tensors[name]["ProfileInfo"][profile_index]["Format"]

    def get_tensor_format(self, name, profile_index=0):
        text = self.get_tensor_format_desc(name, profile_index)
        named = re.search(r"\(k(\w+)\)", text)
        return getattr(rtx.TensorFormat, named[1] if named else "HWC")

    def get_weight_streaming_automatic_budget(self):
        """NVIDIA's binding returns this as an int32_t, so it wraps."""
        assert "WEIGHT_STREAMING" in self._plan["flags"]
        return ctypes.c_int32(_free_memory() - _ACTIVATION_BYTES - _STREAMING_SCRATCH_BYTES).value

    @property
    def weight_streaming_budget_v2(self):
        return self._budget

    @weight_streaming_budget_v2.setter
    def weight_streaming_budget_v2(self, budget):
        """The binding drops the setter's result, so a refusal shows only in the log and in the value read back."""
        if budget < 0 or FAULT == "no budget" or (FAULT == "only an empty budget" and budget):
            log_error(self._logger, "ICudaEngine::setWeightStreamingBudgetV2: Error Code 3: API Usage Error")
        else:
            self._budget = min(budget, self.streamable_weights_size)
            self._logger.log(
                self._logger.INFO, f"The test double keeps {self._budget >> 20} MiB of weights on the GPU."
            )

    @property
    def device_memory_size_v2(self):
        return _ACTIVATION_BYTES + _STREAMING_SCRATCH_BYTES * (self._budget < self.streamable_weights_size)

    def create_engine_inspector(self):
        return EngineInspector(self)

    def create_execution_context(self):
        if self._budget and self._budget + self.device_memory_size_v2 > _free_memory():
            return log_error(self._logger, "Error Code 2: OutOfMemory (the weights do not fit)")
        return IExecutionContext(self)


class IExecutionContext(Strict):
    def __init__(self, engine):
        assert engine._model, "it has no weights"
        self._engine = engine
        self._session = session(engine._model, engine._plan["folder"])
        self._profile = 0
        self._shapes, self._addresses, self._allocators = {}, {}, {}

    def set_optimization_profile_async(self, profile_index, stream_handle):
        if FAULT == "refused profile":  # The binding raises where the C++ call returns false.
            log_error(self._engine._logger, "IExecutionContext::setOptimizationProfileAsync: Error Code 3")
            raise RuntimeError("Error in set optimization profile async.")
        self._profile, self._shapes = profile_index, {}
        return True

    def set_input_shape(self, name, shape):
        bounds = self._engine._tensors[name]["ProfileInfo"][self._profile]
        self._shapes[name] = tuple(shape)
        return all(a <= b <= c for a, b, c in zip(bounds["MinShape"], shape, bounds["MaxShape"], strict=True))

    def set_tensor_address(self, name, memory):
        assert isinstance(memory, int)
        self._addresses[name] = memory
        return name in self._engine._tensors

    def set_output_allocator(self, name, output_allocator):
        assert isinstance(output_allocator, rtx.IOutputAllocator)
        self._allocators[name] = output_allocator
        return True

    def get_tensor_shape(self, name):
        tensor = self._engine._tensors[name]
        if tensor["IOMode"] == "Output" and b"NonZero" in self._engine._model:
            return (2, -1)
        if -1 not in tensor["Dimensions"]:
            return self._shapes.get(name, tensor["Dimensions"])
        return self._shapes[name] if tensor["IOMode"] == "Input" else self._outputs()[name].shape

    def execute_async_v3(self, stream_handle):
        from pycuda import driver

        assert stream_handle == driver.Stream.handle
        for name, array in self._outputs().items():
            if allocator := self._allocators.get(name):
                self._addresses[name] = allocator.reallocate_output_async(name, 0, array.nbytes, 256, stream_handle)
                allocator.notify_shape(name, rtx.Dims(array.shape))
            buffer, places = self._buffer(name, array.shape)
            buffer[places] = -array if FAULT == "wrong outputs" else array
        driver.state.clock += 0.25 * (self._profile + 1)
        driver.state.is_busy = True
        return True

    def _outputs(self):
        feed = {}
        for name in (it.name for it in self._session.get_inputs()):
            buffer, places = self._buffer(name, tuple(self.get_tensor_shape(name)))
            feed[name] = np.asarray(buffer[places])
        names = [it.name for it in self._session.get_outputs()]
        return dict(zip(names, self._session.run(names, feed), strict=True))

    def _buffer(self, name, shape):
        from pycuda import driver

        engine, address = self._engine, self._addresses[name]
        dtype = np.dtype(rtx.nptype(engine.get_tensor_dtype(name)))
        places, count = _places(engine.get_tensor_format(name, self._profile).name, shape)
        size = int(count) * dtype.itemsize
        if engine.get_tensor_location(name) == rtx.TensorLocation.HOST:
            return np.frombuffer((ctypes.c_char * size).from_address(address), dtype), places
        return driver.view(address, size).view(dtype), places

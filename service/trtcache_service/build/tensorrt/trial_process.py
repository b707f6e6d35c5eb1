"""The process that parses and builds models on trial, and throws the results away. A crash ends only this process."""

import os
import resource
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from trtcache.capabilities import Feature, Gpu, supports
from trtcache.errors import InvalidCalibrationError, InvalidModelError, OutOfMemoryError, TrtcacheError
from trtcache.node.library import load_tensorrt
from trtcache.options import BuilderOptions, Profile
from trtcache.record import Failure
from trtcache.target import Target
from trtcache_calibration.graph import runtime
from trtcache_calibration.graph.facts import Fact
from trtcache_service.build.gpu.device import Device
from trtcache_service.build.plugins.installed import prepare_for_plugins
from trtcache_service.build.plugins.loading import LoadedPlugins
from trtcache_service.build.plugins.registering import register
from trtcache_service.build.tensorrt import failures, messages
from trtcache_service.build.tensorrt.callbacks import implement
from trtcache_service.build.tensorrt.config import create_config
from trtcache_service.build.tensorrt.io_tensors import set_layouts

_TYPES = {"HALF": "FLOAT16", "BF16": "BFLOAT16", "FP8": "FLOAT8E4M3FN", "FP4": "FLOAT4E2M1", "E8M0": "FLOAT8E8M0"}
_OPSET_TOO_NEW = ("is under development", "Unsupported model IR version")


@dataclass(frozen=True)
class TrialSetup:
    """What the process shares with the worker that starts it."""

    target: Target
    weights_dir: Path
    gpu: Gpu | None = None  # The worker holds this GPU's lock.
    plugins: LoadedPlugins = field(default_factory=LoadedPlugins)


@dataclass(frozen=True)
class BuildSettings:
    target: Target
    builder: BuilderOptions = field(default_factory=BuilderOptions)
    profiles: Sequence[Profile] = ()  # an entry counts only for an input that is dynamic or is a shape
    layouts: tuple[Mapping[int, str], Mapping[int, str]] = ({}, {})


@dataclass(frozen=True)
class ParseResult:
    faults: dict[str, str]  # the reason by node name; "" for a fault that is no node's
    shape_inputs: frozenset[str] = frozenset()  # the inputs whose values decide a shape
    outputs: dict[str, Fact] = field(default_factory=dict)


@dataclass(frozen=True)
class BuildFault:
    reason: str
    is_out_of_memory: bool = False


def main(setup: TrialSetup, process_group: int, connection: Connection) -> None:
    """Sends None once TensorRT is loaded. Then it calls each function that it is sent, and sends back the result."""
    os.setpgid(0, process_group)  # so that it is killed with the worker
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for descriptor in (1, 2):  # TensorRT writes some messages straight to these.
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    try:
        session = Session(setup)
        connection.send(None)
        while True:
            method, arguments = connection.recv()
            connection.send(method(session, *arguments))
    except TrtcacheError as error:
        connection.send(Failure.of(error))
    except Exception:  # Without an answer, this would pass for a crash of TensorRT.
        connection.send(RuntimeError(f"A trial stopped on an exception. {traceback.format_exc()}"))


class _Messages:
    def __init__(self) -> None:
        self.errors: list[str] = []
        self.warnings: list[str] = []

    def log(self, severity: Any, message: str) -> None:
        if (level := severity.name).endswith(("ERROR", "WARNING")):
            (self.warnings if level == "WARNING" else self.errors).append(message)


class Session:
    def __init__(self, setup: TrialSetup) -> None:
        self._weights_dir = setup.weights_dir
        self._trt = trt = load_tensorrt(setup.target.backend)
        self._logger = implement(trt.ILogger, _Messages)
        self._parser_logger = trt.Logger(trt.Logger.INTERNAL_ERROR)  # The parser keeps its faults itself.
        if setup.plugins.files:
            prepare_for_plugins(trt)
            for file in setup.plugins.files:
                register(trt, setup.plugins.folder, file)
            runtime.operator_libraries[:] = setup.plugins.operator_libraries()
        self._device = setup.gpu and Device(setup.gpu)
        has = partial(supports, backend=setup.target.backend, version=setup.target.version, gpu=setup.gpu)
        if has(Feature.STANDARD_PLUGINS):
            trt.init_libnvinfer_plugins(self._logger, "")
        try:
            self._builder = trt.Builder(self._logger)
        except TypeError:  # how the bindings report a null pointer
            raise failures.start_error(self._logger.errors) from None
        # The pieces of one model have many layers in common, which need be timed only once.
        self._config = self._builder.create_builder_config()
        self._timings = self._config.create_timing_cache(b"") if has(Feature.TIMING_CACHE) else None

    def parse(self, model: onnx.ModelProto) -> ParseResult:
        """The parser checks every node's operator and attributes, but its operands only up to the first fault.

        `supports_model_v2` is not used: it marks good groups as unsupported, and finds no more faults than this.
        """
        network, _parser, faults = self._parse(model)
        if faults:
            return ParseResult(faults)
        inputs = _inputs(model, network)
        outputs = map(network.get_output, range(network.num_outputs))
        shape_inputs = frozenset(name for name, tensor in inputs.items() if tensor.is_shape_tensor)
        return ParseResult({}, shape_inputs, {tensor.name: _fact(tensor) for tensor in outputs})

    def build(self, model: onnx.ModelProto, settings: BuildSettings) -> BuildFault | None:
        network, _parser, faults = self._parse(model, for_dla=settings.builder.dla_core is not None)
        if faults:
            return BuildFault(next(iter(faults.values())))
        self._logger.errors, self._logger.warnings = [], []
        set_layouts(self._trt, network, *settings.layouts)
        config = create_config(self._trt, self._builder, settings.builder, settings.target)
        if self._timings is not None:
            config.set_timing_cache(self._timings, ignore_mismatch=False)
        inputs = _inputs(model, network)
        open_inputs = {name: it for name, it in inputs.items() if it.is_shape_tensor or -1 in tuple(it.shape)}
        for ranges in settings.profiles if open_inputs else ():
            profile = self._builder.create_optimization_profile()
            for name in open_inputs.keys() & ranges.keys():
                set_range = profile.set_shape_input if inputs[name].is_shape_tensor else profile.set_shape
                set_range(inputs[name].name, ranges[name].min, ranges[name].optimum, ranges[name].max)
            config.add_optimization_profile(profile)
        if self._builder.build_serialized_network(network, config) is not None:
            return None
        is_out_of_memory = bool(messages.NO_MEMORY.search(" ".join(self._logger.errors + self._logger.warnings)))
        return BuildFault(messages.build_reason(self._logger.errors), is_out_of_memory=is_out_of_memory)

    def runtime_objection(self, model: onnx.ModelProto) -> str | None:
        """Why ONNX Runtime holds the model to be invalid. That it lacks an operator or an opset is no objection."""
        try:
            runtime.Session(ir.from_proto(model), self._weights_dir)
        except TrtcacheError as error:
            reason = error.detail.rpartition("ONNX Runtime says: ")[2]
            if isinstance(error, InvalidModelError) and not any(words in reason for words in _OPSET_TOO_NEW):
                return reason
        return None

    def runtime_runs(self, model: onnx.ModelProto, inputs: Mapping[str, Fact]) -> bool | None:
        """Whether ONNX Runtime runs the model on inputs of these shapes, or None if it cannot try."""
        for value in model.graph.input:  # With the shapes open, a misfit shows in the run and not while loading.
            value.type.tensor_type.ClearField("shape")
        try:
            session = runtime.Session(ir.from_proto(model), self._weights_dir)
        except TrtcacheError:
            return None
        for filler in (0, 1):  # Zero is a valid index, and one is a valid divisor or scale.
            feed = {name: _array(fact, filler) for name, fact in inputs.items()}
            try:
                session.run([value.name for value in model.graph.output], feed, "made-up data")
            except (InvalidCalibrationError, OutOfMemoryError) as error:
                # ONNX Runtime names the node that fails. Its other errors are about types that NumPy cannot pass.
                if isinstance(error, OutOfMemoryError) or "while running" not in error.detail:
                    return None
            else:
                return True
        return False

    def _parse(self, model: onnx.ModelProto, *, for_dla: bool = False) -> tuple[Any, Any, dict[str, str]]:
        """The network, the parser that owns its weights, and the faults."""
        trt = self._trt
        for output in model.graph.output:
            if not output.HasField("type"):  # The parser wants a type, although strong typing overrules it.
                output.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
        network = self._builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = trt.OnnxParser(network, self._parser_logger)
        if for_dla:
            parser.set_flag(trt.OnnxParserFlag.ADJUST_FOR_DLA)
        # Only the folder of this path is used, to find external data.
        if parser.parse(model.SerializeToString(), str(self._weights_dir / "model.onnx")):
            return network, parser, {}
        plugins = {creator.name for creator in trt.get_plugin_registry().all_creators or []}
        faults: dict[str, str] = {}
        for error in map(parser.get_error, range(parser.num_errors)):
            name = error.node_name()
            faults.setdefault(name, messages.parse_reason(error.desc(), name, error.node_operator(), plugins))
        return network, parser, faults or {"": "TensorRT's parser gave no reason"}


def _inputs(model: onnx.ModelProto, network: Any) -> dict[str, Any]:
    """Paired by position, because the parser renames an input that is also an output."""
    tensors = map(network.get_input, range(network.num_inputs))
    return dict(zip((value.name for value in model.graph.input), tensors, strict=False))


def _array(fact: Fact, filler: int) -> NDArray[Any]:
    assert fact.dtype is not None
    shape = [int(size or 0) for size in fact.shape or ()]
    return fact.array() if fact.data else np.full(shape, filler, fact.dtype.numpy())


def _fact(tensor: Any) -> Fact:
    dtype = ir.DataType.__members__.get(_TYPES.get(tensor.dtype.name, tensor.dtype.name))
    try:
        return Fact(dtype, tuple(size if size >= 0 else None for size in tensor.shape))
    except ValueError:  # an unknown rank is a length of -1
        return Fact(dtype)

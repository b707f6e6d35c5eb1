"""The builder's half."""

import base64
import hashlib
import json
import os
import re
import time
from pathlib import Path

import tensorrt_rtx as rtx

from tensorrt._strict import ENUMS, FAULT, MACHINE, VERSION, Strict, current_gpu, log_error, wrap

_FLAGS = ENUMS["BuilderFlag"]
_standard_plugins = []


def init_libnvinfer_plugins(logger, namespace):
    _standard_plugins.append(namespace)
    return True


def get_plugin_registry():
    return wrap("IPluginRegistry", rtx.get_plugin_registry())


class IInt8EntropyCalibrator2:
    def __init__(self):
        self._is_initialised = True


class _Relay(rtx.ILogger):
    """Hands on what TensorRT-RTX logs, with the layers in this version's form."""

    def __init__(self, logger):
        rtx.ILogger.__init__(self)
        self.logger = logger
        self.layers = None

    def log(self, severity, message):
        if message.startswith("Layers:\n"):
            self.layers = message
            if VERSION < (10, 1):  # Which release changed the form is not known, so the oldest stands for those.
                message = _as_summaries(message)
            elif VERSION < (11,):
                layers = message.partition("\n\nI/O Tensors:")[0]
                layers = re.sub(r", Format: [^,{}]*(?=, | })", "", layers).replace("Datatype:", "Format/Datatype:")
                message = layers + "\n\nBindings:\nx\ny"
        if "cudaError 35" not in message:
            self.logger.log(severity, message)


def _as_summaries(message):
    from trtcache_service.build.info.layer_log import parse_layer_log

    def listed(tensors):
        return ", ".join(f"{it['Name']} ({it['Datatype']}{str(it['Dimensions']).replace(' ', '')})" for it in tensors)

    lines = ["Engine Layer Information:"]
    for layer in parse_layer_log(message)[0]:
        name = " + ".join(re.findall(r"\[ONNX Layer: (.*?)\]", layer["Metadata"])) or layer["Name"]
        tensors = f"{listed(layer['Inputs'])} -> {listed(layer['Outputs'])}"
        lines.append(f"Layer({layer['LayerType']}): {name}, Tactic: 0x{0:016x}, {tensors}")
    return "\n".join(lines)


class INetworkDefinition(Strict):
    def get_input(self, index):
        return wrap("ITensor", self._real.get_input(index))

    def get_output(self, index):
        return wrap("ITensor", self._real.get_output(index))


def _without_nonzero(model):
    """TensorRT-RTX has no shapes that depend on data. A Cast gives an output of the right type in their place."""
    import onnx

    proto = onnx.load_from_string(model)
    for node in proto.graph.node:
        if node.op_type == "NonZero":
            node.CopyFrom(onnx.helper.make_node("Cast", node.input, node.output, to=onnx.TensorProto.INT64))
    return proto.SerializeToString()


class OnnxParser(Strict):
    def __init__(self, network, logger):
        self._network = network
        self._real = rtx.OnnxParser(network._real, network._relay)

    def set_flag(self, flag):
        assert isinstance(flag, ENUMS["OnnxParserFlag"])

    def parse(self, model, path=None):
        assert _standard_plugins, "RoiAlign and others would not be found"
        self._network._model, self._network._folder = bytes(model), str(Path(path).parent)
        return self._real.parse(_without_nonzero(model) if b"NonZero" in model else model, path)

    def get_error(self, index):
        return wrap("ParserError", self._real.get_error(index))


class ITimingCache(Strict):
    def __init__(self, serialized):
        self._members = json.loads(serialized) if serialized else {"for": self._header(), "entries": []}

    @staticmethod
    def _header():
        return [current_gpu()["name"], MACHINE["version"], MACHINE["driver"]]

    def combine(self, input_cache, ignore_mismatch):
        if input_cache._members["for"] != self._members["for"] and not ignore_mismatch:
            return False
        self._members["entries"] = sorted({*self._members["entries"], *input_cache._members["entries"]})
        return True

    def serialize(self):
        return memoryview(json.dumps(self._members).encode())


class IBuilderConfig(Strict):
    hardware_compatibility_level = runtime_platform = default_device_type = DLA_core = int8_calibrator = None

    def __init__(self, real, logger):
        self._real, self._logger = real, logger
        self._flags = {_FLAGS.TF32}
        self._profiles = []
        self._timings = self._calibration_profile = None

    def set_flag(self, flag):
        assert isinstance(flag, _FLAGS)
        if FAULT == "refused flag":
            log_error(self._logger, f"IBuilderConfig::setFlag: Error Code 3: API Usage Error (k{flag.name})")
        self._flags.add(flag)

    def clear_flag(self, flag):
        self._flags.discard(flag)

    def add_optimization_profile(self, profile):
        self._profiles.append(profile._real)
        return self._real.add_optimization_profile(profile._real)

    def set_calibration_profile(self, profile):
        self._calibration_profile = profile._real
        return True

    def create_timing_cache(self, serialized_timing_cache):
        return ITimingCache(bytes(serialized_timing_cache))

    def set_timing_cache(self, cache, ignore_mismatch):
        if cache._members["for"] != cache._header() and not ignore_mismatch:
            log_error(self._logger, "Error Code 4: Internal Error (Timing cache header mismatch)")
            return False
        self._timings = cache
        return True


class Builder(Strict):
    def __init__(self, logger):
        self._gpu = current_gpu()
        self._logger, self._relay = logger, _Relay(logger)
        self._real = rtx.Builder(self._relay)

    def create_network(self, flags=0):
        network = INetworkDefinition()
        network._is_weak = VERSION < (11,) and not flags & 1 << ENUMS["NetworkDefinitionCreationFlag"].STRONGLY_TYPED
        network._real = self._real.create_network(1 << int(rtx.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        network._relay = self._relay
        return network

    def create_builder_config(self):
        return IBuilderConfig(self._real.create_builder_config(), self._logger)

    def create_optimization_profile(self):
        return wrap("IOptimizationProfile", self._real.create_optimization_profile())

    def build_serialized_network_to_stream(self, network, config, writer):
        engine = self.build_serialized_network(network, config)
        return engine is not None and writer.write(bytes(engine)) == len(engine)

    def build_serialized_network(self, network, config):
        flags = sorted(flag.name for flag in config._flags)
        assert network._is_weak == ("INT8" in flags), "precision flags go with weak typing, and only with it"
        if network._is_weak:
            from tensorrt._calibrate import calibrate

            return calibrate(network, config)
        if refusal := self._refusal(config, flags):
            return log_error(
                self._logger, f"IBuilder::buildSerializedNetwork: Error Code 6: API Usage Error ({refusal})"
            )
        self._pass_the_gate()
        if self._real.build_serialized_network(network._real, config._real) is None:
            return None
        given = sorted(config._timings._members["entries"])
        config._timings._members["entries"].append(timed := hashlib.sha256(network._model).hexdigest())
        engine = {
            "gpu": self._gpu["index"],
            "flags": flags,
            **{name: getattr(getattr(config, name, None), "name", None) for name in _SETTINGS},
            "dla_core": config.DLA_core,
            "timed": timed,
            "timings_given": given,
            "model": None if "STRIP_PLAN" in flags else base64.b64encode(network._model).decode(),
            "folder": network._folder,
            "layers": self._relay.layers,
        }
        return memoryview(b"ftrt" + json.dumps(engine).encode())

    def _refusal(self, config, flags):
        is_foreign = getattr(getattr(config, "runtime_platform", None), "name", None) == "WINDOWS_AMD64"
        if "VERSION_COMPATIBLE" in flags and "EXCLUDE_LEAN_RUNTIME" not in flags:
            if is_foreign:
                return "kEXCLUDE_LEAN_RUNTIME must be set"
            if FAULT == "no lean runtime":
                return "Unable to load library: libnvinfer_lean.so.10"
        if config.DLA_core is not None and "GPU_FALLBACK" not in flags:
            return "Layer 'last' is not supported on DLA but GPU fallback is not enabled"
        return None

    def _pass_the_gate(self):
        """A test holds builds here, and sees which GPUs they are on."""
        if gate := MACHINE["gate"]:
            Path(gate, f"gpu{self._gpu['index']}-{os.getpid()}").touch()
            while not Path(gate, "open").exists():
                time.sleep(0.02)


_SETTINGS = ("hardware_compatibility_level", "runtime_platform", "default_device_type")

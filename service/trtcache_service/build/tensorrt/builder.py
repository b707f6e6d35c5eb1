"""Parsing a model and building its engine, in the same way with every TensorRT."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from trtcache.capabilities import Feature
from trtcache.graph.summary import InputSpec
from trtcache.keys.specs import BuildSpec
from trtcache.record import Progress
from trtcache.support.checksums import FileDigest
from trtcache_service.build.info.node_precisions import ComputingNode, computing_nodes
from trtcache_service.build.tensorrt import failures
from trtcache_service.build.tensorrt.backend import Backend
from trtcache_service.build.tensorrt.callbacks import EngineWriter, Monitor, implement
from trtcache_service.build.tensorrt.config import add_profiles, create_config
from trtcache_service.build.tensorrt.io_tensors import describe_network, set_layouts
from trtcache_service.build.tensorrt.timing import shared_timings


@dataclass(frozen=True)
class BuiltEngine:
    path: Path
    digest: FileDigest
    # The engine's name for each input of the model. The parser renames an input that is also an output.
    input_names: dict[str, str]
    io_tensors: list[dict[str, Any]]  # read from the network, in case no GPU can load the engine
    nodes: dict[str, ComputingNode]
    layer_log: str | None
    memory: dict[str, int]
    profile_warnings: list[str]  # TensorRT's words on the bounds at which the model cannot run


def parser_arguments(model: ir.Model, weights_dir: Path) -> tuple[bytes, str]:
    # The path is used only for its folder, where the parser looks for external data.
    return ir.to_proto(model).SerializeToString(), str(weights_dir / "model.onnx")


class Builder:
    def __init__(self, backend: Backend, *, strongly_typed: bool = True, for_dla: bool = False) -> None:
        _ = backend.device  # a builder belongs to the GPU that is current when it is made
        self._backend = backend
        trt, logger = backend.trt, backend.logger
        logger.clear()
        try:
            self.builder = trt.Builder(logger)
        except TypeError:  # how the bindings report a null pointer
            raise failures.start_error(logger.errors) from None
        flags = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED) if strongly_typed else 0
        self.network = self.builder.create_network(flags)
        self._parser = trt.OnnxParser(self.network, logger)  # it owns the network's weights
        if for_dla:
            self._parser.set_flag(trt.OnnxParserFlag.ADJUST_FOR_DLA)

    def parse(self, model: ir.Model) -> None:
        if not self._parser.parse(*parser_arguments(model, self._backend.store.root)):
            raise failures.parse_failure(self._parser, self._plugin_names())

    def set_layouts(self, inputs: Mapping[int, str], outputs: Mapping[int, str]) -> None:
        set_layouts(self._backend.trt, self.network, inputs, outputs)

    def build(
        self, spec: BuildSpec, inputs: tuple[InputSpec, ...], destination: Path, embedded: Sequence[str] = ()
    ) -> BuiltEngine:
        backend, logger = self._backend, self._backend.logger
        earlier_errors = len(logger.errors)
        config = create_config(backend.trt, self.builder, spec.builder, spec.engine_target)
        failures.check_settings(logger.errors[earlier_errors:])
        add_profiles(self.builder, self.network, config, spec, inputs)
        standard = self._parser.get_used_vc_plugin_libraries() if spec.builder.version_compatible else []
        if libraries := [*standard, *embedded]:
            config.plugins_to_serialize = libraries
        config.progress_monitor = monitor = implement(backend.trt.IProgressMonitor, Monitor, backend.log)

        backend.log.report(Progress(step="build"))
        with shared_timings(backend, config):
            digest = self._serialize(config, destination)
            if digest is None:
                raise failures.build_failure(logger.errors, logger.warnings, has_profiles=bool(spec.profiles))
        del monitor  # it had to outlive the build
        names = {model_input.name: self.network.get_input(place).name for place, model_input in enumerate(inputs)}
        return BuiltEngine(
            path=destination,
            digest=digest,
            input_names=names,
            io_tensors=describe_network(backend.trt, self.network, spec.profiles, names),
            nodes=computing_nodes(self.network),
            layer_log=logger.layers,
            memory=dict(logger.memory),
            profile_warnings=failures.profile_warnings(logger.warnings),
        )

    def _serialize(self, config: Any, destination: Path) -> FileDigest | None:
        with destination.open("wb") as file:
            if self._backend.has(Feature.STREAM_WRITER):
                writer = implement(self._backend.trt.IStreamWriter, EngineWriter, file)
                succeeded = self.builder.build_serialized_network_to_stream(self.network, config, writer)
            else:
                writer = EngineWriter(file)
                engine = self.builder.build_serialized_network(self.network, config)
                succeeded = engine is not None and writer.write(memoryview(engine).cast("B")) > 0
            digest = writer.digest()
        if writer.error:
            raise writer.error
        return digest if succeeded and digest.size else None

    def _plugin_names(self) -> set[str]:
        return {creator.name for creator in self._backend.trt.get_plugin_registry().all_creators}

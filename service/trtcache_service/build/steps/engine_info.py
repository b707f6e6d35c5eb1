"""The contents of engine_info_<key>.json."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, Literal

from trtcache.accuracy import GpuAccuracy
from trtcache.capabilities import BACKENDS, title
from trtcache.errors import BuildFailedError
from trtcache.keys.specs import BuildSpec
from trtcache.precisions import PRECISIONS
from trtcache_service.build.info.inspector import Members, layer_precision, read_build_log, read_inspector
from trtcache_service.build.info.node_precisions import ComputingNode, node_precisions
from trtcache_service.build.tensorrt.builder import BuiltEngine


@dataclass(frozen=True)
class Structure:
    source: Literal["inspector", "build_log"]
    layers: list[Members]
    io_tensors: list[Members]
    warnings: list[str]
    nodes: dict[str, ComputingNode]


def inspected(spec: BuildSpec, engine: BuiltEngine, text: str, io_tensors: list[Members]) -> Structure:
    try:
        layers, own_io_tensors = read_inspector(text)
    except ValueError as error:  # The inspector does not escape every name.
        from_log = logged(spec, engine)
        warning = f"The inspector's JSON cannot be read ({error}), so the layers in the info are from the build log."
        return Structure("build_log", from_log.layers, io_tensors, [warning, *from_log.warnings], engine.nodes)
    return Structure("inspector", layers, own_io_tensors or io_tensors, [], engine.nodes)


def logged(spec: BuildSpec, engine: BuiltEngine) -> Structure:
    """Read the engine's structure from the build log, for an engine that no GPU here can load."""
    target = spec.engine_target
    try:
        if engine.layer_log is None:
            raise ValueError("there are none")
        layers, io_tensors = read_build_log(engine.layer_log)
    except ValueError as error:
        fault = f"The layers that {title(target.backend, target.version)} logged cannot be read: {error}."
        if BACKENDS[target.backend].requires_layer_log:
            raise BuildFailedError(
                f"{fault} Use 1.7, and rename any node or tensor whose name looks like TensorRT's log."
            ) from error
        return Structure("build_log", [], engine.io_tensors, [f"{fault} The info lists no layers."], engine.nodes)
    return Structure("build_log", layers, io_tensors or engine.io_tensors, [], engine.nodes)


def engine_info(
    spec: BuildSpec,
    structure: Structure,
    memory: dict[str, int],
    gpu: GpuAccuracy | None,
    plugins: list[dict[str, Any]],
) -> dict[str, Any]:
    precisions = list(map(layer_precision, structure.layers))
    return {
        "Layers": structure.layers,
        "Bindings": [tensor["Name"] for tensor in structure.io_tensors],
        "I/O Tensors": structure.io_tensors,
        "trtcache": {
            "key": spec.key,
            "source": structure.source,
            "target": spec.engine_target.model_dump(),
            "options": {
                "precision": spec.precision,
                "remainder": spec.lowering.remainder if spec.lowering else "fp32",
                "profiles": spec.key_parts["options"].get("profiles", []),
                "builder": spec.builder.model_dump(),
            },
            "memory": memory,
            "plugins": plugins,
            "layers_by_precision": dict(Counter(precisions)),
            "layer_precisions": precisions,
            "node_precisions": node_precisions(structure.layers, structure.nodes),
            "gpu": gpu and gpu.model_dump(),
        },
    }


def unused_type_warnings(spec: BuildSpec, structure: Structure) -> list[str]:
    """TensorRT may dequantize a layer's operands and compute in floating point, without saying so."""
    if spec.lowering is None or not (row := PRECISIONS[spec.lowering.precision]).is_quantized:
        return []
    used = set(map(layer_precision, structure.layers))
    if not used or any(name.startswith(row.inspector_name) for name in used):
        return []
    return [
        f"TensorRT runs no layer of this engine in {row.name.upper()}, so quantizing it costs accuracy and may gain no "
        "speed. Consider precision fp16."
    ]

"""The ONNX model of one EPContext node, through which ONNX Runtime loads an engine."""

from onnx import NodeProto, TensorProto, ValueInfoProto, helper

from trtcache.capabilities import BACKENDS, title
from trtcache.errors import InvalidOptionsError, listed
from trtcache.target import WINDOWS, Target
from trtcache_service.engines.exports.engine_description import EngineDescription, IoTensor

_DOMAIN = "com.microsoft"
_OPSET, _IR_VERSION = 21, 10  # the first versions that have every type below
_LOADING = {
    "open": "ctypes.CDLL({!r})",
    "load_library": "TensorRT's get_plugin_registry().load_library({!r})",
    "import": "import the module {!r}",
}
_TYPES = {
    "Float": TensorProto.FLOAT,
    "Half": TensorProto.FLOAT16,
    "BFloat16": TensorProto.BFLOAT16,
    "Int8": TensorProto.INT8,
    "UInt8": TensorProto.UINT8,
    "Int32": TensorProto.INT32,
    "Int64": TensorProto.INT64,
    "Bool": TensorProto.BOOL,
}


def context_model(subject: EngineDescription, name: str, engine_file: str) -> bytes:
    """Serialize the model. `engine_file` is the name of the engine's file, in the same folder as the model."""
    node, inputs, outputs = context_node(subject, f"trtcache_{subject.key}", engine_file)
    graph, target = helper.make_graph([node], name, inputs, outputs), subject.target
    purpose = f"For {BACKENDS[target.backend].ort_provider} with {title(target.backend, target.version)}."
    model = helper.make_model(
        graph,
        opset_imports=[helper.make_opsetid("", _OPSET), helper.make_opsetid(_DOMAIN, 1)],
        ir_version=_IR_VERSION,
        producer_name="trtcache",
        doc_string=" ".join([purpose, *context_notes(subject)]),
    )
    serialized: bytes = model.SerializeToString(deterministic=True)
    return serialized


def context_node(
    subject: EngineDescription, name: str, engine_file: str
) -> tuple[NodeProto, list[ValueInfoProto], list[ValueInfoProto]]:
    """The EPContext node that loads an engine, with its inputs and outputs."""
    subject.check_has_weights("ONNX Runtime")
    _check_has_no_host_code(subject)
    target = subject.target
    node = helper.make_node(
        "EPContext",
        [tensor.name for tensor in subject.inputs],
        [tensor.name for tensor in subject.outputs],
        name=name,
        domain=_DOMAIN,
        embed_mode=0,
        ep_cache_context=engine_file,
        ep_sdk_version=target.version,
        hardware_architecture=_architecture(target),
        partition_name=name,  # TensorRT-RTX's execution provider names its kernel cache after this value.
        source=BACKENDS[target.backend].ort_provider,
    )
    return node, list(map(_value, subject.inputs)), list(map(_value, subject.outputs))


def context_notes(subject: EngineDescription) -> list[str]:
    """What a program must know or do before it runs the model."""
    notes = []
    if subject.profile_count > 1:
        shapes = (f"{it.name!r} from {it.ranges[0][0]} to {it.ranges[0][1]}" for it in subject.inputs if it.ranges)
        notes.append(
            f"ONNX Runtime uses only the first of this engine's {subject.profile_count} profiles, so it takes only "
            f"{', '.join(shapes)}. For other shapes, build the engine with one profile that covers them all."
        )
    if subject.plugins:
        steps = "; ".join(_LOADING[plugin.loading].format(plugin.name) for plugin in subject.plugins)
        notes.append(f"It needs plugins. Before you create the session, load them in this order: {steps}.")
    return notes


def _check_has_no_host_code(subject: EngineDescription) -> None:
    """Neither provider sets engine_host_code_allowed, or has an option for it."""
    causes = {}
    builder = subject.builder
    if builder.version_compatible and not builder.exclude_lean_runtime and subject.target.platform != WINDOWS:
        causes["builder.version_compatible"] = "the lean runtime"
    if subject.embeds_plugins:
        causes["embed_plugins"] = "its plugins"
    if causes:
        remedy = ", and load the plugins in your program" if subject.embeds_plugins else ""
        raise InvalidOptionsError(
            f"The engine {subject.key} holds code for the CPU ({listed(causes.values(), ' and ')}), and ONNX Runtime's "
            f"{BACKENDS[subject.target.backend].ort_provider} loads no such engine. Build it without "
            f"{listed(causes, ' and ')}{remedy}."
        )


def _architecture(target: Target) -> str | None:
    """The `hardware_architecture` attribute. None for several architectures, which the attribute cannot express."""
    if target.hardware_compatibility == "ampere_plus":
        return "80+"
    return target.compute_capability[0].replace(".", "") if len(target.compute_capability) == 1 else None


def _value(tensor: IoTensor) -> ValueInfoProto:
    if tensor.dtype not in _TYPES:
        raise InvalidOptionsError(
            f"The tensor {tensor.name!r} has the type {tensor.dtype}, which ONNX Runtime cannot pass to or from "
            "TensorRT. Export the model with another."
        )
    if not tensor.is_linear:
        raise InvalidOptionsError(
            f"The tensor {tensor.name!r} is not in the linear layout, the only one that ONNX Runtime reads and writes. "
            "Build the engine with no layout in builder.input_formats and builder.output_formats."
        )
    return helper.make_tensor_value_info(
        tensor.name, _TYPES[tensor.dtype], [None if it < 0 else it for it in tensor.dims]
    )

"""The config.pbtxt of an engine in a Triton model repository."""

from google.protobuf.text_encoding import CEscape

from trtcache.capabilities import BACKENDS, title
from trtcache.errors import InvalidOptionsError, TargetUnavailableError, listed
from trtcache_service.engines.exports.engine_description import EngineDescription, IoTensor

_TYPES = {
    "Float": "TYPE_FP32",
    "Half": "TYPE_FP16",
    "BFloat16": "TYPE_BF16",
    "Int8": "TYPE_INT8",
    "UInt8": "TYPE_UINT8",
    "Int32": "TYPE_INT32",
    "Int64": "TYPE_INT64",
    "Bool": "TYPE_BOOL",
}
_LARGEST_BATCH = 2**31 - 1  # the field is an int32


def triton_config(subject: EngineDescription, name: str, *, batching: bool = True) -> str:
    target = subject.target
    if not BACKENDS[target.backend].loads_in_triton:
        raise TargetUnavailableError(
            f"The engine {subject.key} was built by {title(target.backend, target.version)}, and Triton loads only "
            "engines of classic TensorRT. Build the model on a service with the backend tensorrt, or export this "
            "engine in the format ort."
        )
    subject.check_has_weights("Triton")
    _check_plugins(subject)
    largest_batch = _largest_batch(subject) if batching else 0
    lines = [f"# {note}" for note in _notes(subject)]
    lines += [f"name: {_quoted(name)}", 'platform: "tensorrt_plan"', f"max_batch_size: {largest_batch}"]
    for role, tensors in (("input", subject.inputs), ("output", subject.outputs)):
        for tensor in tensors:
            lines += _block(role, _tensor_fields(role, tensor, is_batched=largest_batch > 0))
    instance = []
    if subject.profile_count > 1:  # Unless the profiles are listed, Triton uses only the first one.
        instance.append(f"profile: [{', '.join(_quoted(str(index)) for index in range(subject.profile_count))}]")
    if (core := subject.builder.dla_core) is not None:
        instance.append(f"secondary_devices {{ kind: KIND_NVDLA device_id: {core} }}")
    if instance:
        lines += _block("instance_group", ["kind: KIND_GPU", *instance])
    return "\n".join(lines) + "\n"


def _check_plugins(subject: EngineDescription) -> None:
    """Triton only opens the libraries that it is given, so a plugin is found only if opening it registers it."""
    if names := subject.plugin_names("import"):
        raise InvalidOptionsError(
            f"The engine {subject.key} needs {listed(map(repr, names))}, and Triton's TensorRT backend cannot load a "
            "plugin that is written in Python. Build the engine with a C++ plugin, or export it in the format ort and "
            "import the plugin in your program."
        )
    if names := subject.plugin_names("load_library"):
        remedy = "Add REGISTER_TENSORRT_PLUGIN to each such library, and build the engine again."
        if all(plugin.can_be_embedded for plugin in subject.plugins):
            remedy = "Build the engine with embed_plugins (--embed-plugins), and export that one."
        raise InvalidOptionsError(
            f"The engine {subject.key} needs {listed(map(repr, names))}, which Triton cannot register: it opens a "
            f"plugin library, but never calls its getCreators. {remedy}"
        )


def _largest_batch(subject: EngineDescription) -> int:
    """Triton's max_batch_size. It is 0 unless Triton may join requests along the first axis of every tensor."""
    # With batches, Triton puts the batch size before the values of a shape tensor, where the model has none.
    if not subject.inputs or any(tensor.dims[:1] != [-1] or tensor.is_shape for tensor in subject.tensors):
        return 0
    first, *others = ([(low[0], high[0]) for low, high in tensor.ranges] for tensor in subject.inputs)
    if any(other != first for other in others):
        return 0
    # Triton may make a batch of any size up to the limit, so every such size must fit a profile.
    reach = 0
    for low, high in sorted(first):
        if low > reach + 1:
            return 0
        reach = max(reach, high)
    return min(reach, _LARGEST_BATCH)


def _tensor_fields(role: str, tensor: IoTensor, *, is_batched: bool) -> list[str]:
    if tensor.dtype not in _TYPES:
        raise InvalidOptionsError(
            f"The {role} {tensor.name!r} has the type {tensor.dtype}, which Triton lacks. Give it another in the model."
        )
    if not tensor.dims or 0 in tensor.dims:
        raise InvalidOptionsError(
            f"The {role} {tensor.name!r} {'is empty' if tensor.dims else 'is a scalar'}, and Triton takes no such "
            "tensor. Export the model with at least one axis for it, and no axis of 0."
        )
    dims = tensor.dims[1:] if is_batched else tensor.dims
    fields = [f"name: {_quoted(tensor.name)}", f"data_type: {_TYPES[tensor.dtype]}", f"dims: {dims or [1]}"]
    if not dims:
        fields.append("reshape { shape: [] }")
    if tensor.is_shape:
        fields.append("is_shape_tensor: true")
    if not tensor.is_linear:
        fields.append("is_non_linear_format_io: true")
    return fields


def _notes(subject: EngineDescription) -> list[str]:
    target = subject.target
    hardware = _quoted(target.gpu) if target.gpu else target.hardware_compatibility
    notes = [f"trtcache engine {subject.key}", f"For TensorRT {target.version}, {target.platform}, {hardware}"]
    if subject.embeds_plugins or subject.builder.version_compatible:
        notes.append("It holds code for the CPU: start Triton with --backend-config=tensorrt,version-compatible=true")
    if subject.plugins:
        paths = _quoted(";".join(plugin.name for plugin in subject.plugins))
        notes.append(f"It needs plugins: give their paths in --backend-config=tensorrt,plugins={paths}")
    return notes


def _block(name: str, fields: list[str]) -> list[str]:
    return [f"{name} {{", *(f"  {field}" for field in fields), "}"]


def _quoted(text: str) -> str:
    return f'"{CEscape(text.encode(), as_utf8=False)}"'

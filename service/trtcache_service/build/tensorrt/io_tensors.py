"""The `I/O Tensors` of TensorRT 11's inspector, for a TensorRT that does not give them."""

from collections.abc import Mapping, Sequence
from typing import Any

from trtcache.options import Profile

_TYPE_NAMES = {"BF16": "BFloat16", "UINT8": "UInt8", "FP8": "FP8", "FP4": "FP4", "E8M0": "E8M0"}


def describe_network(
    trt: Any, network: Any, profiles: Sequence[Profile], input_names: Mapping[str, str]
) -> list[dict[str, Any]]:
    """Describe the inputs and outputs. `input_names` maps the model's names to the network's, in input order."""
    described = []
    for place, name in enumerate(input_names):
        tensor = network.get_input(place)
        ranges = []
        for profile in profiles or [{}]:
            given = profile.get(name)
            # A shape input's range is of its values.
            is_dynamic = given is not None and not tensor.is_shape_tensor
            bounds = [given.min, given.optimum, given.max] if given and is_dynamic else [list(tensor.shape)] * 3
            ranges.append(dict(zip(("MinShape", "OptShape", "MaxShape"), bounds, strict=True)))
        described.append(_describe(trt, tensor, "Input", ranges))
    for place in range(network.num_outputs):
        described.append(_describe(trt, network.get_output(place), "Output", [{} for _ in profiles or [{}]]))
    return described


def as_loaded(engine: Any, described: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Correct the descriptions with the types, shapes, locations and formats of the loaded engine."""
    return [
        tensor
        | {
            "DataType": _type_name(engine.get_tensor_dtype(name := tensor["Name"])),
            "Dimensions": list(engine.get_tensor_shape(name)),
            "Location": engine.get_tensor_location(name).name.title(),
            "IsShapeInferenceIO": engine.is_shape_inference_io(name),
            "ProfileInfo": [
                profile | {"Format": engine.get_tensor_format_desc(name, index)}
                for index, profile in enumerate(tensor["ProfileInfo"])
            ],
        }
        for tensor in described
    ]


def _describe(trt: Any, tensor: Any, mode: str, profiles: list[dict[str, Any]]) -> dict[str, Any]:
    is_shape = mode == "Input" and tensor.is_shape_tensor
    formats = [name for name, it in trt.TensorFormat.__members__.items() if tensor.allowed_formats == 1 << int(it)]
    return {
        "Name": tensor.name,
        "IOMode": mode,
        "DataType": _type_name(tensor.dtype),
        "Dimensions": list(tensor.shape),
        "Location": "Host" if is_shape else "Device",
        "IsShapeInferenceIO": is_shape,
        "ProfileInfo": [profile | {"Format": f"k{formats[0] if formats else 'LINEAR'}"} for profile in profiles],
    }


def _type_name(dtype: Any) -> str:
    name: str = dtype.name
    return _TYPE_NAMES.get(name, name.title())


def set_layouts(trt: Any, network: Any, inputs: Mapping[int, str], outputs: Mapping[int, str]) -> None:
    """Set memory layouts. Tensors are given by their index among the model's inputs or outputs."""
    for tensor_at, layouts in ((network.get_input, inputs), (network.get_output, outputs)):
        for place, layout in layouts.items():
            tensor_at(place).allowed_formats = 1 << int(getattr(trt.TensorFormat, layout.upper()))

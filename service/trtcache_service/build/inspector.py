"""Reading what any TensorRT's inspector says of an engine's layers into one shape, that of TensorRT 11."""

import json
import re
from typing import Any

from trtcache_service.build.layer_log import HEADINGS, parse_layer_log, parse_layer_summaries

Members = dict[str, Any]

_TYPES = ("Float", "Half", "BFloat16", "FP8", "FP4", "E8M0", "Int4", "Int8", "UInt8", "Int32", "Int64", "Bool")
_TYPE_WORDS = {name.lower(): name for name in _TYPES} | {"fp32": "Float", "fp16": "Half", "bf16": "BFloat16"}
_NO_IO_TENSORS = "\n\nI/O Tensors:\n Name: -, IOMode: None, DataType: None, ProfileInfo: []"
_NARROWEST_FIRST = ("Int8", "FP8", "Half", "BFloat16", "Float")


def read_inspector(text: str) -> tuple[list[Members], list[Members] | None]:
    """The layers, and the I/O tensors where it has them. Raises ValueError where the text has another form."""
    members = json.loads(text, strict=False)  # names reach it with their control characters unescaped
    if not isinstance(members, dict) or not isinstance(members.get("Layers"), list):
        raise ValueError("it lists no layers")
    return list(map(_layer, members["Layers"])), members.get("I/O Tensors")


def read_build_log(message: str) -> tuple[list[Members], list[Members] | None]:
    """The same from the message that a build logs, which begins with one of `HEADINGS`."""
    message = next((message.removeprefix(it) for it in HEADINGS if message.startswith(it)), message).lstrip("\n")
    if message.startswith("Layer("):
        return list(map(_layer, parse_layer_summaries(message))), None
    if "\n\nI/O Tensors:\n" in message:
        return parse_layer_log(message)
    # TensorRT 10 has one field for format and type, and lists at most the names of the bindings.
    text = message.partition("\nBindings:\n")[0].rstrip("\n").replace(", Format/Datatype: ", ", Format: ")
    layers, _ = parse_layer_log(text + _NO_IO_TENSORS)
    for layer in layers:
        for tensor in (*layer["Inputs"], *layer.get("Constants", ()), *layer["Outputs"]):
            tensor["Format/Datatype"] = tensor.pop("Format", "")
    return list(map(_layer, layers)), None


def _layer(given: object) -> Members:
    if isinstance(given, str):  # all that an engine built without detail has
        given = {"Name": given}
    if not isinstance(given, dict):
        raise ValueError(f"a layer is {given!r:.100}")
    layer: Members = {"Name": "", "LayerType": "", "Inputs": [], "Outputs": [], "TacticName": "", "Metadata": ""}
    layer |= given
    for role in ("Inputs", "Constants", "Outputs"):
        if role in layer:
            layer[role] = list(map(_tensor, layer[role]))
    return layer


def _tensor(tensor: Members) -> Members:
    """The old field stays, for the tools that read it. It holds prose, or a bare type."""
    if (both := tensor.get("Format/Datatype")) is None:
        return tensor
    words = re.findall(r"\w+", both.lower())
    dtype = next((_TYPE_WORDS[word] for word in words if word in _TYPE_WORDS), "None")
    return {"Format": both if len(words) > 1 else "", "Datatype": dtype} | tensor


def layer_precision(layer: dict[str, Any]) -> str:
    """The narrowest type that a layer reads, or else writes."""
    types = [tensor.get("Datatype", "None") for tensor in layer["Inputs"] or layer["Outputs"]]
    return next((name for name in (*_NARROWEST_FIRST, *types) if name in types), "None")

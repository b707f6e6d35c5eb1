"""Normalising the output of any version's engine inspector to the form of TensorRT 11."""

import json
import re
from collections.abc import Collection, Sequence
from typing import Any

from trtcache_service.build.info.layer_log import HEADINGS, parse_layer_log, parse_layer_summaries

Members = dict[str, Any]

# Both lists begin with the narrowest type.
QUANTIZED = ("FP4", "Int4", "Int8", "FP8")
FLOATS = ("Half", "BFloat16", "Float")
GENERATED = "kgen"  # the LayerType of a kernel that TensorRT has generated from several operations

_TYPES = ("Float", "Half", "BFloat16", "FP8", "FP4", "E8M0", "Int4", "Int8", "UInt8", "Int32", "Int64", "Bool")
_SYNONYMS = {"fp32": "Float", "fp16": "Half", "bf16": "BFloat16", "fp4e2m1": "FP4"}
_TYPE_WORDS = {name.lower(): name for name in _TYPES} | _SYNONYMS
_NO_IO_TENSORS = "\n\nI/O Tensors:\n Name: -, IOMode: None, DataType: None, ProfileInfo: []"
_PRODUCT_TYPE = re.compile("conv|correlation|gemm|matrixmultiply|fullyconnected|fusion", re.IGNORECASE)
# A generated kernel is named after its operations. A product of one row becomes a multiplication and a sum.
_GENERATED_PRODUCT = re.compile(r"__myl_[A-Za-z]*(?:Fc|Corr|MulSum)|_gemm_")


def read_inspector(text: str) -> tuple[list[Members], list[Members] | None]:
    """The layers, and the I/O tensors where it has them. Raises ValueError where the text has another form."""
    members = json.loads(text, strict=False)  # names reach it with their control characters unescaped
    if not isinstance(members, dict) or not isinstance(members.get("Layers"), list):
        raise ValueError("it lists no layers")
    return list(map(_layer, members["Layers"])), members.get("I/O Tensors")


def read_build_log(message: str) -> tuple[list[Members], list[Members] | None]:
    """Like `read_inspector`, but for the message in the build log that begins with one of `HEADINGS`."""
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
    if isinstance(given, str):  # An engine built without detailed verbosity has only names.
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
    """Split TensorRT 10's "Format/Datatype" into two fields. The old field stays, for the tools that read it."""
    if (both := tensor.get("Format/Datatype")) is None:
        return tensor
    words = re.findall(r"\w+", both.lower())
    dtype = next((_TYPE_WORDS[word] for word in words if word in _TYPE_WORDS), "None")
    return {"Format": both if len(words) > 1 else "", "Datatype": dtype} | tensor


def layer_precision(layer: Members) -> str:
    """The type that a layer computes in.

    A convolution or matrix product has the narrowest type of its operands, also where only its weights are quantized.
    Any other layer that turns quantized values into floats, or scales them, computes in that float type.
    """
    inputs, constants, outputs = (_types(layer, role) for role in ("Inputs", "Constants", "Outputs"))
    if is_product(layer):
        quantized = [name for name in inputs if name in QUANTIZED]
        if (
            constants and len(quantized) < 2
        ):  # Beside float weights, a lone quantized input is only added to the result.
            quantized = []
        if found := narrowest([*quantized, *constants], QUANTIZED):
            return found
    # Kernels that TensorRT generates compute with their constants. Others, such as INT8 pooling, only carry scales.
    operands = inputs + constants if layer.get("LayerType") == GENERATED else inputs
    return narrowest(operands, FLOATS) or narrowest(outputs, FLOATS) or next(iter(inputs + outputs), "None")


def is_product(layer: Members) -> bool:
    """Whether the layer holds a convolution or a matrix product."""
    if layer.get("LayerType") == GENERATED:
        return _GENERATED_PRODUCT.match(layer["Name"]) is not None
    return _PRODUCT_TYPE.search(layer.get("LayerType", "")) is not None


def narrowest(types: Collection[str], among: Sequence[str] = (*QUANTIZED, *FLOATS)) -> str | None:
    return next((name for name in among if name in types), None)


def _types(layer: Members, role: str) -> list[str]:
    names = (tensor.get("Datatype", "None") for tensor in layer.get(role, ()))
    return [_TYPE_WORDS.get(name.lower(), name) for name in names]

"""The type that each of a model's nodes computes in, once TensorRT has built it.

The fused layers alone cannot tell. One node may be spread over several layers, as an INT8 convolution and the float
kernel that adds its bias are, and one kernel may compute in several types. The graph alone cannot tell either, because
TensorRT decides which convolutions and matrix products it runs on quantized values.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from trtcache_service.build.info.inspector import FLOATS, GENERATED, Members, is_product, layer_precision, narrowest

_ONNX_NODE = re.compile(r"\[ONNX Layer: (.*?)\](?=[\x1e\x1f]|\[ONNX Layer: |\Z)", re.DOTALL)
_LAYER_NUMBER = re.compile(r"(?:_U\d+)?_myl\d+_\d+\Z")
_FLOAT_NAMES = {"FLOAT": "Float", "HALF": "Half", "BF16": "BFloat16"}
_PRODUCTS = {"CONVOLUTION", "DECONVOLUTION", "MATRIX_MULTIPLY", "EINSUM", "ATTENTION_INPUT", "MOE"}
# The kinds of network layer that only convert, move or select values.
_NO_ARITHMETIC = {
    *("CAST", "IDENTITY", "QUANTIZE", "DEQUANTIZE", "DYNAMIC_QUANTIZE", "CONSTANT", "FILL", "SHAPE", "ASSERTION"),
    *("SHUFFLE", "SQUEEZE", "UNSQUEEZE", "SLICE", "CONCATENATION", "PADDING", "GATHER", "SCATTER", "SELECT"),
    *("ONE_HOT", "REVERSE_SEQUENCE", "KV_CACHE_UPDATE", "TRIP_LIMIT", "RECURRENCE", "ITERATOR", "LOOP_OUTPUT"),
    *("CONDITION", "CONDITIONAL_INPUT", "CONDITIONAL_OUTPUT"),
}
# How converting nodes are named, by trtcache and by most exporters.
_CONVERSION = re.compile(r"(?:QuantizeLinear|DequantizeLinear|(?:^|[_/])Cast|_io_cast)[_\d]*\Z")
# The nodes that smoothing and bias correction add. They are not nodes of the user's model.
_ADDED = re.compile(r"_(?:smoothed_Mul|shifted_Add|corrected_Add)_*\Z")


@dataclass(frozen=True)
class ComputingNode:
    float_type: str  # as the graph has it, after any dequantization
    is_product: bool


def computing_nodes(network: Any) -> dict[str, ComputingNode]:
    """The ONNX nodes of a parsed network that compute with floats, in the graph's order."""
    nodes: dict[str, ComputingNode] = {}
    for layer in map(network.get_layer, range(network.num_layers)):
        if (kind := layer.type.name) in _NO_ARITHMETIC:
            continue
        tensors = (layer.get_input(index) for index in range(layer.num_inputs))
        types = [_FLOAT_NAMES.get(tensor.dtype.name) for tensor in tensors if tensor is not None]
        if float_type := next(filter(None, types), None):
            for name in _ONNX_NODE.findall(layer.metadata):
                if name not in nodes or kind in _PRODUCTS:
                    nodes[name] = ComputingNode(float_type, kind in _PRODUCTS)
    return nodes


def inferred_nodes(layers: list[Members], in_fp32: Collection[str]) -> dict[str, ComputingNode]:
    """Like `computing_nodes`, but from the layers alone, for an older engine info without `node_precisions`.

    `in_fp32` names the nodes that were kept from a 16-bit type. Operators are not known here, so a node that only
    moves values counts too, and one that was fused into a product may count as part of it.
    """
    nodes = {}
    for name, holders in _layers_by_node(layers).items():
        precisions = set(map(layer_precision, holders))
        if narrowest(precisions) and not _CONVERSION.search(name):
            float_type = "Float" if name in in_fp32 else narrowest(precisions, FLOATS) or "Float"
            nodes[name] = ComputingNode(float_type, any(_may_be_product(name, it, in_fp32) for it in holders))
    return nodes


def _may_be_product(name: str, layer: Members, in_fp32: Collection[str]) -> bool:
    # A kernel that computes some of its nodes in FP32 has Cast among the operations in its name.
    if not is_product(layer) or (name in in_fp32 and "Cast" in layer["Name"]):
        return False
    # A layer that is named after nodes, as in "query+key_myl0_1", is named after its products.
    namesakes = set(map(str.strip, _LAYER_NUMBER.sub("", layer["Name"]).split("+")))
    return name in namesakes or namesakes.isdisjoint(_ONNX_NODE.findall(layer["Metadata"]))


def node_precisions(layers: list[Members], nodes: Mapping[str, ComputingNode]) -> dict[str, str]:
    """Each node's precision.

    A convolution or matrix product that no layer names is left out, as it may be quantized.
    """
    by_node = _layers_by_node(layers)
    for layer in layers:
        if not layer["Metadata"]:  # An older log has the nodes only in the layer's name.
            for name in layer["Name"].split(" + "):
                by_node[name].append(layer)
    found = {name: _precision(node, by_node[name]) for name, node in nodes.items() if not _ADDED.search(name)}
    return {name: precision for name, precision in found.items() if precision}


def _precision(node: ComputingNode, holders: list[Members]) -> str | None:
    if node.is_product:
        if not holders:
            return None
        # A generated kernel's float inputs may be cast inside it, so there the graph knows the float type better.
        products = [(layer_precision(layer), layer["LayerType"]) for layer in holders if is_product(layer)]
        certain = [precision for precision, kind in products if kind != GENERATED or precision not in FLOATS]
        return narrowest(certain) or node.float_type
    # A layer that is not a fusion may have another type than the graph, as MaxPool has when it runs in INT8.
    own = [layer_precision(layer) for layer in holders if layer["LayerType"] != GENERATED and not is_product(layer)]
    return narrowest(own) or node.float_type


def _layers_by_node(layers: list[Members]) -> defaultdict[str, list[Members]]:
    by_node = defaultdict(list)
    for layer in layers:
        for name in _ONNX_NODE.findall(layer["Metadata"]):
            by_node[name].append(layer)
    return by_node

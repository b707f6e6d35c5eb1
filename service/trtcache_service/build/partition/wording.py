"""Writes the parts of error messages that list unsupported nodes and advise how to export the model without them."""

from collections.abc import Sequence

from trtcache.errors import listed
from trtcache.parts import NodeFault
from trtcache_service.build.tensorrt.messages import MISSING_OPERATOR

_NAMED_OF_A_KIND = 3
_EXPORT_ADVICE = {
    "MatMulNBits": "TensorRT takes 4-bit weights as INT4 DequantizeLinear nodes. To get those, run ONNX Runtime's "
    "MatMulNBitsQuantizer on the float model with quant_format=QuantFormat.QDQ and is_symmetric=True."
}


def describe_faults(faults: Sequence[NodeFault]) -> str:
    """Lists unsupported nodes by operator and reason: "Det node 'a', Det node 'b' (TensorRT has no such operator)"."""
    groups: dict[tuple[str, str], list[str]] = {}
    for fault in faults:
        groups.setdefault((fault.operator, fault.reason), []).append(f"{fault.operator} node {fault.node!r}")
    texts = []
    for (_, reason), nodes in groups.items():
        rest = f" and {len(nodes) - _NAMED_OF_A_KIND:,} more" if len(nodes) > _NAMED_OF_A_KIND else ""
        texts.append(f"{', '.join(nodes[:_NAMED_OF_A_KIND])}{rest} ({reason})")
    return listed(texts, "; ")


def export_advice(faults: Sequence[NodeFault], *, is_only_remedy: bool) -> str:
    """Returns the advice to export the model without the unsupported nodes, or to supply a plugin for them."""
    these = "this node" if len(faults) == 1 else "these nodes"
    advice = f"{'Export' if is_only_remedy else 'Or export'} the model without {these}"
    if all(fault.reason in MISSING_OPERATOR for fault in faults):
        advice += f", or name a plugin that provides {'it' if len(faults) == 1 else 'them'}"
    operators = {fault.operator for fault in faults}
    return " ".join([f"{advice}.", *(text for operator, text in _EXPORT_ADVICE.items() if operator in operators)])


def faults_as_dicts(faults: Sequence[NodeFault]) -> list[dict[str, str]]:
    """Converts up to 1,000 faults to dictionaries for the `nodes` field of an error."""
    return [fault.model_dump(exclude_none=True) for fault in faults[:1000]]

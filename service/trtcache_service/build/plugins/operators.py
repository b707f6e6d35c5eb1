"""Matches the nodes of a graph to the operators that plugins provide."""

from collections.abc import Container
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import onnx_ir as ir


@dataclass(frozen=True, order=True)
class Operator:
    """The name, version and namespace under which a plugin creator is registered with TensorRT."""

    name: str
    version: str
    namespace: str

    def __str__(self) -> str:
        return f"{self.name} (version {self.version}{f', namespace {self.namespace!r}' if self.namespace else ''})"


def operator_for(node: "ir.Node", provided: Container[Operator]) -> Operator | None:
    """Returns the operator in `provided` that TensorRT's parser would choose for `node`, or None."""
    version, namespace = _text(node, "plugin_version", "1"), _text(node, "plugin_namespace", "")
    wanted = (Operator(node.op_type, version, place) for place in (namespace, node.domain))
    return next((operator for operator in wanted if operator in provided), None)


def _text(node: "ir.Node", name: str, default: str) -> str:
    if name not in node.attributes:
        return default
    value = node.attributes[name].value
    # TensorRT's parser reads the attribute's string field, which is empty for other types.
    return value if isinstance(value, str) else ""

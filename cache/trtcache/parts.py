"""The public types that describe a model which TensorRT supports only in part."""

import re
from typing import Literal

from pydantic import BaseModel, Field

from trtcache.graph.summary import Dim
from trtcache.options import Profile

PARTITION_BENEFIT = "to build engines of the rest and leave this to ONNX Runtime"  # It ends the advice to partition.
_PARTITION_ADVICE = re.compile(rf"(Set|Or set) (`partition`[^.]*) {PARTITION_BENEFIT}\.")


class Tensor(BaseModel):
    name: str = Field(description="The tensor's name, which is the same in the whole model and in every part.")
    dtype: str = Field(description="NumPy's name, or `string`, `sequence`, `map`, `optional` or `unknown`.")
    shape: list[Dim] | None = Field(description="A dynamic axis is a name or null. Null where the rank is unknown.")


class NodeFault(BaseModel):
    operator: str
    node: str
    reason: str
    within: str | None = Field(
        None, description="For a node in a subgraph: the node, such as an If, that owns the subgraph."
    )


class Group(BaseModel):
    """A set of nodes that TensorRT can parse as a model of its own."""

    nodes: list[str] = Field(description="Constants, shape arithmetic and Q/DQ nodes can be in several groups.")
    node_count: int = Field(description="The number of nodes, not counting nodes that can be in several groups.")
    inputs: list[Tensor]
    outputs: list[Tensor]


class Analysis(BaseModel):
    supported: bool = Field(description="Whether TensorRT parses the whole model.")
    node_count: int = Field(description="The number of nodes in the model, subgraphs included.")
    unsupported: list[NodeFault]
    stranded: list[NodeFault] = Field(description="Nodes that are supported, but cannot be placed in any group.")
    groups: list[Group] = Field(description="The groups of supported nodes, in the order in which they run.")
    warnings: list[str] = []


class Part(Group):
    """A piece of a partitioned model. Run in order, the parts give the model's outputs."""

    index: int
    kind: Literal["engine", "onnx"]
    weight_bytes: int | None = Field(None, description="The size of its weights in the model's own types.")
    reasons: list[NodeFault] = Field([], description="Why the nodes of an `onnx` part are in no engine.")
    profiles: list[Profile] = Field(
        [], description="An engine part's profiles, one for each profile of the whole model."
    )
    precision: str | None = Field(
        None, description="An engine part's precision. It differs from the request's if no layer can be converted."
    )
    key: str | None = Field(None, description="An engine part's key. The engine has a record of its own.")
    links: dict[str, str] = {}

    @property
    def engine_sha256(self) -> str | None:
        """The SHA-256 of a built engine part, which its link names."""
        return self.links.get("blob", "").partition("?sha256=")[2] or None


def part_error_detail(index: int, detail: str) -> str:
    """Reword the error of a part's own build for the whole model, whose request has set `partition` already."""

    def advice(match: re.Match[str]) -> str:
        return (
            f"{'Download' if match[1] == 'Set' else 'Or download'} part {index} as ONNX, build it as a model of its "
            f"own with the part's profiles, and set {match[2]} {PARTITION_BENEFIT}."
        )

    return f"Part {index}: {_PARTITION_ADVICE.sub(advice, detail)}"

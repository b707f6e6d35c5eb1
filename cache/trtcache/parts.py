"""What callers are told about a model that TensorRT supports only in part."""

from typing import Literal

from pydantic import BaseModel, Field

from trtcache.graph.summary import Dim
from trtcache.options import Profile


class Tensor(BaseModel):
    name: str = Field(description="The same in the whole model, and in every part that gives or takes it.")
    dtype: str = Field(description="NumPy's name, or `string`, `sequence`, `map`, `optional` or `unknown`.")
    shape: list[Dim] | None = Field(description="A dynamic axis is a name or null. Null where the rank is unknown.")


class NodeFault(BaseModel):
    operator: str
    node: str
    reason: str
    within: str | None = Field(None, description="The node whose subgraph holds this one.")


class Group(BaseModel):
    """Nodes that TensorRT parses when they are cut out together."""

    nodes: list[str] = Field(description="Constants, shape arithmetic and Q/DQ nodes can be in several groups.")
    node_count: int = Field(description="Without those that can be in several.")
    inputs: list[Tensor]
    outputs: list[Tensor]


class Analysis(BaseModel):
    supported: bool = Field(description="Whether TensorRT parses the whole model.")
    node_count: int = Field(description="In subgraphs too.")
    unsupported: list[NodeFault]
    stranded: list[NodeFault] = Field(description="Nodes with no fault of their own that no group can take.")
    groups: list[Group] = Field(description="In the order in which they run.")
    warnings: list[str] = []


class Part(Group):
    """A piece of a partitioned model. Run in order, the parts give the model's outputs."""

    index: int
    kind: Literal["engine", "onnx"]
    reasons: list[NodeFault] = Field([], description="Why the nodes of an `onnx` part are in no engine.")
    profiles: list[Profile] = Field([], description="Of an engine: one for each of the whole model's.")
    precision: str | None = Field(None, description="Of an engine. Not the request's where there is nothing to lower.")
    key: str | None = Field(None, description="Of an engine, which has a record of its own.")
    links: dict[str, str] = {}

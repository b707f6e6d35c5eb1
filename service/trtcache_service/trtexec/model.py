"""The facts about a model that some of trtexec's flags need. The model is opened only if a flag needs one."""

from fnmatch import fnmatchcase
from functools import cached_property
from typing import TYPE_CHECKING

from trtcache.graph.summary import InputSpec

if TYPE_CHECKING:
    from trtcache.graph.model import Model


class ModelFacts:
    def __init__(self, name: str) -> None:
        self._name = name

    @cached_property
    def _model(self) -> "Model":
        from trtcache_service.sources import open_source

        return open_source(self._name).model

    @cached_property
    def inputs(self) -> tuple[InputSpec, ...]:
        from trtcache.graph.checks import check_interface
        from trtcache.graph.inputs import input_specs

        check_interface(self._model)
        return input_specs(self._model)

    @property
    def output_names(self) -> list[str]:
        return self._model.main.graph.outputs

    @cached_property
    def node_names(self) -> list[str]:
        """The names of the nodes that an output depends on, without constants."""
        graphs = (graph for body in self._model.bodies for graph in body.graph.walk())
        return list(dict.fromkeys(node.proto.name for graph in graphs for node in graph.nodes if node.proto.name))

    @cached_property
    def written_node_names(self) -> set[str]:
        """The names of all nodes, including constants and nodes that no output depends on."""
        return {node.name for node in self._model.proto.graph.node}.union(self.node_names)

    def has_only_nodes_like(self, patterns: list[str]) -> bool:
        """Whether `keep_float` with these names and globs would name every node that an output depends on."""
        graphs = (graph for body in self._model.bodies for graph in body.graph.walk())
        names = {node.proto.name for graph in graphs for node in graph.nodes}.difference(patterns)
        return all(any(fnmatchcase(name, pattern) for pattern in patterns) for name in names)

    def has_weights_of(self, onnx_type: int) -> bool:
        """Variants that differ only in their exponent count too, such as FLOAT8E5M2 for FLOAT8E4M3FN."""
        from onnx import TensorProto

        family = TensorProto.DataType.Name(onnx_type).partition("E")[0]
        types = {number for name, number in TensorProto.DataType.items() if name.startswith(family)}
        return any(tensor.data_type in types for tensor in self._model.tensors())

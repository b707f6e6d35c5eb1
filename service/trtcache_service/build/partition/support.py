"""Finds every node that TensorRT does not support, although its parser stops at the first error."""

from collections.abc import Collection
from functools import cached_property

import onnx
import onnx_ir as ir

from trtcache.parts import NodeFault
from trtcache_calibration.graph.facts import Fact, Facts
from trtcache_calibration.graph.inference import Inference
from trtcache_calibration.graph.single_nodes import subgraphs
from trtcache_service.build.partition.build_check import BuildCheck, CheckOptions, ShapeMismatch
from trtcache_service.build.partition.cutting import Cut, Cutter, inner_nodes
from trtcache_service.build.partition.refusals import (
    exclusion_reason,
    has_unsupported_type,
    shadows_standard_operator,
    unsupported_type_reason,
)
from trtcache_service.build.partition.stages import copied_nodes
from trtcache_service.build.partition.trial_models import TrialModels
from trtcache_service.build.tensorrt.messages import NO_REASON
from trtcache_service.build.tensorrt.trial_process import ParseResult
from trtcache_service.build.tensorrt.trials import Trials

_UNKNOWN_OPERATOR = "trtcache.NoSuchOperator"


class SupportChecker:
    """Collects the unsupported nodes of one model in `unsupported`, by parsing and building subsets of its nodes."""

    def __init__(self, trials: Trials, model: ir.Model, options: CheckOptions) -> None:
        self.options = options
        self.cutter = Cutter(model)
        self.unsupported: dict[ir.Node, str] = {}
        self.warnings: list[str] = []
        self.split_warnings: list[str] = []  # `split` adds these, for the record of the partitioned model.
        self.trials = trials
        self._by_name = {node.name: node for node in self.cutter.positions}
        self._owners = {inner: node for node in self.cutter.positions for graph in subgraphs(node) for inner in graph}
        self._parse_results: dict[Cut, ParseResult] = {}
        self._operators_checked: set[tuple[str, str]] = set()
        self._opened: set[ir.Node] = set()
        self._first_fault = ("", "")  # node name and reason of the first error from parsing the whole model
        self.inference = Inference(model, use_declared=True, oracle=self._results_of)
        self.facts = self.inference.run()

    @cached_property
    def build_check(self) -> BuildCheck:
        trial_models = TrialModels(
            self.cutter, self.inference, self.facts, self.options.profile or {}, self.options.inner_dims
        )
        return BuildCheck(self.trials, trial_models, self.options)

    @cached_property
    def parses_whole(self) -> bool:
        """Whether TensorRT parses the whole model. If not, the faults that show without splitting it are recorded."""
        graph = self.cutter.model.graph
        for node in self.cutter.positions:
            if reason := exclusion_reason(node, self.facts):
                self._mark_unsupported(node, reason)
        for value in dict.fromkeys([*self.inference.inputs, *graph.outputs]):
            if has_unsupported_type(fact := self.facts.get(value, Fact())):
                self.warnings.append(f"No engine can take or give {value.name!r}, which is {fact.type_name}.")
            elif fact.shape is None and value in self.inference.inputs:
                self.warnings.append(f"The model gives input {value.name!r} no rank. Give it one with a profile.")
        if not (self.unsupported or self.warnings):
            faults = self.trials.parse(ir.to_proto(self.cutter.model)).faults
            if not faults:
                return True
            self._first_fault = next(iter(faults.items()))
            self.warnings += [
                f"TensorRT cannot parse the whole model: {it}." for name, it in faults.items() if not name
            ]
        self._check_attributes()
        for node in self.cutter.positions:
            if reason := unsupported_type_reason(node, self.facts):
                self._mark_unsupported(node, reason)
        return False

    def check(self, cut: Cut, copied: Collection[ir.Node]) -> ParseResult:
        """Parses a cut and returns the result. If parsing fails, at least one of its nodes is marked unsupported."""
        result = self._parse(cut)
        if not result.faults:
            return result
        for name, reason in result.faults.items():
            if (node := self._by_name.get(name)) is not None:
                self._mark_unsupported(node, reason)
                self._check_same_operator(node, reason, copied)
        # The error names no node, as happens for an unsupported weight type.
        if self.unsupported.keys().isdisjoint(cut.nodes):
            for node in cut.nodes:
                self.check_alone(node, copied)
        # The error occurs only when several nodes are combined, as some crashes do.
        if self.unsupported.keys().isdisjoint(cut.nodes):
            self.check_build(cut, copied, has_failed=True)
        if self.unsupported.keys().isdisjoint(cut.nodes):
            for node in cut.nodes:
                self._mark_unsupported(
                    node, f"TensorRT cannot parse the group that it is in: {next(iter(result.faults.values()))}"
                )
        return result

    def check_build(self, cut: Cut, copied: Collection[ir.Node], *, has_failed: bool = False) -> bool:
        """Runs trial builds of a cut, marks the nodes that fail as unsupported, and returns True if none failed."""
        faults = self.build_check.faults(cut, copied, has_failed=has_failed)
        for node, reason in faults.items():
            self._mark_unsupported(node, reason)
        return not faults

    def as_shape_mismatch(self, fault: NodeFault) -> ShapeMismatch | None:
        """Returns a ShapeMismatch if the model gives the node operands that no runtime would accept, or else None."""
        node = self._by_name[fault.node]
        trial = self.build_check.trial_models.extract([node], (), copied_nodes(self.cutter, self.facts, ()))
        is_shape_mismatch = trial and trial.has_static_sizes and self.build_check.is_shape_mismatch(trial, fault.reason)
        return ShapeMismatch(node, fault.reason) if is_shape_mismatch else None

    def node_named(self, name: str) -> ir.Node:
        return self._by_name[name]

    def check_alone(self, node: ir.Node, copied: Collection[ir.Node]) -> None:
        """Parses one node by itself, and marks it as unsupported if that fails."""
        if node not in self.unsupported and (reason := self._fault_alone(node, copied)):
            self._mark_unsupported(node, reason)

    def check_subgraphs(self, copied: Collection[ir.Node]) -> None:
        """Parses each node in the subgraphs of unsupported nodes separately, as the parser reports only the first
        error.
        """
        for node in self.cutter.model.graph:
            if node in self.unsupported and node not in self._opened:
                self._opened.add(node)
                for inner in reversed(inner_nodes(node)):
                    self.check_alone(inner, copied)

    def check_ungrouped_node(self) -> None:
        """Blames the node from the whole model's parse error, if no other unsupported node was found.

        Such a node can be missing from every group, for example if it computes a constant.
        """
        name, reason = self._first_fault
        if not self.unsupported and name in self._by_name:
            self._mark_unsupported(self._by_name[name], reason)

    def faults(self, reasons: dict[ir.Node, str]) -> list[NodeFault]:
        """Converts a map from node to reason into NodeFault records, in the model's node order."""
        nodes = sorted(reasons, key=self.cutter.positions.__getitem__)
        owners = (self._owners.get(node) for node in nodes)
        return [
            NodeFault(
                operator=node.op_type, node=node.name or "", reason=reasons[node], within=owner.name if owner else None
            )
            for node, owner in zip(nodes, owners, strict=True)
        ]

    def _mark_unsupported(self, node: ir.Node, reason: str) -> None:
        """Marks a node as unsupported, along with any If, Loop or Scan node that contains it."""
        if reason == NO_REASON and node.inputs and node.inputs[-1] is None:
            reason = "its list of inputs ends with an empty name, which TensorRT's parser needs to be left out"
        self.unsupported.setdefault(node, reason)
        if (owner := self._owners.get(node)) is not None:
            self._mark_unsupported(owner, f"it holds the unsupported {node.op_type} node {node.name!r}")

    def _check_attributes(self) -> None:
        """Finds all unsupported operators and attributes in a single parse.

        After a node fails, TensorRT's parser checks only the operators and attributes of the remaining nodes. So this
        parses a copy of the model that starts with an unknown operator, and needs no real tensor types.
        """
        proto = ir.to_proto(self.cutter.model)
        graph = proto.graph
        names = [value.name for value in graph.input] + [weight.name for weight in graph.initializer]
        for field in ("input", "initializer", "value_info"):
            graph.ClearField(field)
        graph.input.extend(
            onnx.helper.make_tensor_value_info(it, onnx.TensorProto.FLOAT, []) for it in dict.fromkeys(names)
        )
        graph.node.insert(0, onnx.helper.make_node(_UNKNOWN_OPERATOR, [], [_UNKNOWN_OPERATOR], name=_UNKNOWN_OPERATOR))
        faults = self.trials.parse(proto).faults
        if next(iter(faults), None) != _UNKNOWN_OPERATOR:
            return  # The parser used another node order, so its errors may come from the placeholder types.
        nodes = {self._by_name[name]: reason for name, reason in faults.items() if name in self._by_name}
        for node, reason in nodes.items():
            self._mark_unsupported(node, reason)

    def _check_same_operator(self, node: ir.Node, reason: str, copied: Collection[ir.Node]) -> None:
        """Parses every other node with the same operator separately, and marks those that fail for the same reason.

        Models repeat their blocks, and finding one such node per parse of the model would take quadratic time.
        """
        if (node.op_type, reason) not in self._operators_checked:
            self._operators_checked.add((node.op_type, reason))
            for other in self.cutter.positions:
                is_alike = other.op_type == node.op_type and other not in self.unsupported
                if is_alike and self._fault_alone(other, copied) == reason:
                    self._mark_unsupported(other, reason)

    def _fault_alone(self, node: ir.Node, copied: Collection[ir.Node]) -> str | None:
        """Parses one node by itself and returns the error. Returns None if it parses or its input types are unknown."""
        cut = self.cutter.alone(node, copied)
        if not _can_try(cut, self.facts):
            return None
        faults = self._parse_uncached(cut, self.facts).faults
        # The error names no node, so it may come from a weight that only a copied node reads.
        if "" in faults and len(cut.nodes) > 1:
            return self._fault_alone(node, ())
        return faults.get(node.name or "") or faults.get("")

    def _parse(self, cut: Cut) -> ParseResult:
        if cut not in self._parse_results:
            self._parse_results[cut] = self._parse_uncached(cut, self.facts)
        return self._parse_results[cut]

    def _parse_uncached(self, cut: Cut, facts: Facts) -> ParseResult:
        return self.trials.parse(self.cutter.proto(cut, facts))

    def _results_of(self, node: ir.Node, facts: Facts) -> list[Fact] | None:
        """Asks TensorRT for the output types and shapes of a node that ONNX cannot infer, such as a plugin."""
        cut = self.cutter.alone(node, ())
        if shadows_standard_operator(node) or not _can_try(cut, facts):
            return None
        results = self._parse_uncached(cut, {value: facts[value] for value in cut.inputs}).outputs
        return [results.get(value.name or "", Fact()) for value in node.outputs]


def _can_try(cut: Cut, facts: Facts) -> bool:
    given = (facts.get(value, Fact()) for value in cut.inputs)
    return all(fact.dtype is not None and fact.shape is not None and not has_unsupported_type(fact) for fact in given)

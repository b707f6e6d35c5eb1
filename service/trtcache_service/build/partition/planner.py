"""Decides which nodes go into engines and which stay in ONNX parts."""

from collections import ChainMap
from collections.abc import Iterable

import onnx_ir as ir

from trtcache_calibration.graph.facts import SIZE_TYPES, Fact
from trtcache_service.build.partition.range_check import REASON, RangeCheck
from trtcache_service.build.partition.ranges import ShapeRanges
from trtcache_service.build.partition.stages import BOUNDARY_TYPES, Stage, arrange, copied_nodes
from trtcache_service.build.partition.support import SupportChecker

_MAX_RANK = 8


class Planner:
    """Moves nodes out of the engines until every engine builds and every tensor between stages can be passed.

    A node that is moved out because of its tensors, and not because it is unsupported, is called stranded. If `ranges`
    is given, an engine also takes no input for which a profile cannot be derived. With `try_ranges`, each
    engine is also built once for its range of sizes.
    """

    def __init__(
        self, support: SupportChecker, min_nodes: int, ranges: ShapeRanges | None = None, *, try_ranges: bool = False
    ) -> None:
        self._range_check = RangeCheck(support, ranges) if ranges and try_ranges else None
        self.stranded: dict[ir.Node, str] = {}
        self.copied: set[ir.Node] = set()
        self.shape_inputs: dict[Stage, frozenset[str]] = {}
        self._support = support
        self._cutter = support.cutter
        self._min_nodes = min_nodes
        self._ranges = ranges
        self._excluded = ChainMap(support.unsupported, self.stranded)
        self._neighbours_checked: set[ir.Node] = set()
        self._unknown_shapes: dict[ir.Value, str] = {}

    def plan(self) -> list[Stage]:
        """Returns the stages in execution order.

        The loop ends because every round but the last moves at least one node out of the engines.
        """
        while True:
            self.copied = copied_nodes(self._cutter, self._support.facts, set(self._excluded))
            if self._strand_neighbours():
                continue
            stages = arrange(self._cutter, self.copied, set(self._excluded), self._min_nodes)
            before = len(self._support.unsupported) + len(self.stranded)
            self._join_untyped(stages)
            for stage in stages:
                if stage.is_engine and self._has_good_boundary(stage):
                    self._parse(stage)
            if len(self._support.unsupported) + len(self.stranded) == before:  # Every engine parses.
                results = [self._support.check_build(stage.cut, self.copied) for stage in stages if stage.is_engine]
                if all(results):
                    results = [self._builds_whole(stage) for stage in stages if stage.is_engine]
                if all(results):
                    return stages

    def _builds_whole(self, stage: Stage) -> bool:
        """Builds an engine for its range of sizes. If that fails, it moves the nodes at fault out and returns False."""
        if self._range_check is None:
            return True
        if faults := self._range_check.faults(stage.cut, self.copied):
            self._strand(faults, REASON)
            return False
        # The sample of its nodes has built, so only nodes in combination can be at fault.
        has_failed = stage.cut in self._range_check.failing_at_opt
        return not has_failed or self._support.check_build(stage.cut, self.copied, has_failed=True)

    def _strand_neighbours(self) -> bool:
        """Strands each node that is linked to an excluded node by a tensor that cannot enter or leave an engine.

        Returns whether any node was stranded.
        """
        before = len(self.stranded)
        pending = [
            node for node in self._cutter.model.graph if node in self._excluded and node not in self._neighbours_checked
        ]
        self._neighbours_checked.update(pending)
        while pending:
            node = pending.pop()
            neighbours = [
                (reader, reason)
                for value in node.outputs
                if (reason := self._input_fault(value))
                for reader in self._cutter.readers.get(value, ())
            ]
            for value in self._cutter.reads[node]:
                source = value.producer()
                if source is not None and source not in self.copied and (reason := self._type_fault(value)):
                    neighbours.append((source, reason))
            for neighbour, reason in neighbours:
                if neighbour not in self._excluded:
                    self.stranded[neighbour] = reason
                    self._neighbours_checked.add(neighbour)
                    pending.append(neighbour)
        return len(self.stranded) > before

    def _has_good_boundary(self, stage: Stage) -> bool:
        """Returns whether an engine can have the stage's inputs and outputs. If not, it strands the nodes at fault."""
        inputs = {value: reason for value in stage.cut.inputs if (reason := self._input_fault(value))}
        outputs = {value: reason for value in stage.cut.outputs if (reason := self._type_fault(value))}
        self._strand_readers(stage, inputs)
        for value, reason in outputs.items():
            self._strand(filter(None, [value.producer()]), reason)
        return not (inputs or outputs)

    def _parse(self, stage: Stage) -> None:
        """Parses an engine stage, and strands nodes that read a shape tensor whose values have no known range."""
        self.shape_inputs[stage] = names = self._support.check(stage.cut, self.copied).shape_inputs
        for value in stage.cut.inputs:
            if self._ranges and value.name in names and isinstance(why := self._ranges.of(value, as_shape=True), str):
                self._mark_unknown_shape(value, why)
        self._strand_readers(stage, self._unknown_shapes)

    def _mark_unknown_shape(self, start: ir.Value, reason: str) -> None:
        """Records that a shape tensor's values have no known range, and likewise for shape tensors computed from it.

        Marking them all at once saves a planning round for each step of the shape arithmetic.
        """
        self._unknown_shapes[start] = reason
        pending = [start]
        while pending:
            for reader in self._cutter.readers.get(pending.pop(), ()):
                for value in reader.outputs:
                    fact = self._fact(value)
                    if fact.dtype in SIZE_TYPES and fact.is_small and value not in self._unknown_shapes:
                        self._unknown_shapes[value] = reason
                        pending.append(value)

    def _join_untyped(self, stages: list[Stage]) -> None:
        """Strands the engines that lie between the producer and the consumer of a tensor of unknown type.

        Even an ONNX part cannot declare an untyped input, so both nodes must end up in the same part.
        """
        made_in = {value: index for index, stage in enumerate(stages) for value in stage.cut.outputs}
        for index, stage in enumerate(stages):
            for value in () if stage.is_engine else stage.cut.inputs:
                if not self._fact(value).is_typed and value in made_in:
                    reason = (
                        f"{value.name!r} would have to pass around its engine, and the model declares no type for it"
                    )
                    for between in stages[made_in[value] : index]:
                        if between.is_engine:
                            self._strand((it for it in between.cut.nodes if it not in self.copied), reason)

    def _strand_readers(self, stage: Stage, reasons: dict[ir.Value, str]) -> None:
        if closed := reasons.keys() & set(stage.cut.inputs):
            for node in stage.cut.nodes:
                for value in self._cutter.reads[node]:
                    if value in closed:
                        self._strand([node], reasons[value])

    def _strand(self, nodes: Iterable[ir.Node], reason: str) -> None:
        """Moves supported nodes out of the engines, and records the reason."""
        for node in nodes:
            if node not in self._excluded:
                self.stranded[node] = reason

    def _type_fault(self, value: ir.Value) -> str | None:
        """Returns why a tensor's type keeps it from being an engine's input or output, or None if it does not."""
        fact = self._fact(value)
        if not fact.is_typed:
            return (
                f"the type of {value.name!r} is unknown; declare what custom operators give in the model's value_info"
            )
        if fact.dtype not in BOUNDARY_TYPES:
            return f"{value.name!r} is {fact.type_name}, which cannot enter or leave an engine unchanged"
        return None

    def _input_fault(self, value: ir.Value) -> str | None:
        """Returns why a tensor cannot be an engine's input, or None if it can."""
        fact = self._fact(value)
        if reason := self._type_fault(value) or self._unknown_shapes.get(value):
            return reason
        if fact.shape is None:
            return f"the rank of {value.name!r} is unknown, and an engine's input must have one"
        if len(fact.shape) > _MAX_RANK:
            return f"{value.name!r} has {len(fact.shape)} axes, and TensorRT takes {_MAX_RANK}"
        if self._ranges and fact.volume is None and isinstance(why := self._ranges.of(value, as_shape=False), str):
            return why
        return None

    def _fact(self, value: ir.Value) -> Fact:
        return self._support.facts.get(value, Fact())

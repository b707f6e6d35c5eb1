"""Finds nodes that TensorRT builds at fixed sizes, but not for the range of sizes that their engine must take."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import onnx_ir as ir

from trtcache.capabilities import BACKENDS
from trtcache.options import BuilderOptions, ShapeRange
from trtcache_calibration.graph.facts import Fact
from trtcache_service.build.partition.build_check import first_failing
from trtcache_service.build.partition.cutting import Cut
from trtcache_service.build.partition.ranges import ShapeRanges
from trtcache_service.build.partition.stages import BOUNDARY_TYPES
from trtcache_service.build.partition.support import SupportChecker
from trtcache_service.build.tensorrt.trial_process import BuildSettings

REASON = "TensorRT builds it at fixed sizes, but not for the range of the profiles"


class RangeCheck:
    def __init__(self, support: SupportChecker, ranges: ShapeRanges) -> None:
        self._support = support
        self._cutter = support.cutter
        self._ranges = ranges
        self._results: dict[Cut, bool] = {}
        self.failing_at_opt: set[Cut] = set()  # These cuts do not build at fixed sizes either.

    def faults(self, stage: Cut, copied: Collection[ir.Node]) -> list[ir.Node]:
        """Returns the first node of an engine at which the range fails, and the nodes like it that fail alone."""
        own = [node for node in stage.nodes if node not in copied]
        if not own or not self._fails(stage):
            return []
        first = own[first_failing(len(own), lambda last: self._fail_together(own[: last + 1], copied))]
        alike = (node for node in own if node.op_type == first.op_type and node is not first)
        return [first, *(node for node in alike if self._fail_together([node], copied))]

    def _fail_together(self, nodes: Sequence[ir.Node], copied: Collection[ir.Node]) -> bool:
        return self._fails(self._cutter.with_unused_as_outputs(self._cutter.gather(nodes, copied)))

    def _fails(self, cut: Cut) -> bool:
        if cut not in self._results:
            self._results[cut] = self._fails_for_its_range(cut)
        return self._results[cut]

    def _fails_for_its_range(self, cut: Cut) -> bool:
        """A cut that also fails at its `opt` sizes does not count, because it may need the requested precision."""
        facts, trials, target = self._support.facts, self._support.trials, self._support.options.target
        if not cut.outputs or any(
            facts[it].dtype not in BOUNDARY_TYPES or facts[it].shape is None for it in cut.inputs
        ):
            return False
        declared = {value: Fact(facts[value].dtype) for value in cut.outputs} | {it: facts[it] for it in cut.inputs}
        proto = self._cutter.proto(cut, declared)
        profiles = self._ranges.profiles(cut.inputs, trials.parse(proto).shape_inputs) or []
        if len(profiles) < 2 and all(it.min == it.max for profile in profiles for it in profile.values()):
            return False
        # Classic TensorRT spends its time on timing tactics, which it does not do at level 0.
        builder = BuilderOptions(optimization_level=0) if BACKENDS[target.backend].times_tactics else BuilderOptions()
        settings = BuildSettings(target, builder, profiles)
        if (fault := trials.build(proto, settings)) is None or fault.is_out_of_memory:
            return False
        fixed = {name: ShapeRange(min=it.optimum, max=it.optimum) for name, it in profiles[0].items()}
        if trials.build(proto, replace(settings, profiles=[fixed])):
            self.failing_at_opt.add(cut)
        return cut not in self.failing_at_opt

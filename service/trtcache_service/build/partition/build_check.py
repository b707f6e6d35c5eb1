"""Finds nodes that TensorRT parses but cannot build, by running trial builds of small parts of the model.

Models repeat their blocks, so a trial includes only one node of each kind. Nodes are of one kind if they have the same
operator, attributes, and operand types and shapes. If this sample fails to build, bisection finds the node.
"""

import copy
import re
import tempfile
from bisect import bisect_left
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import onnx_ir as ir

from trtcache.capabilities import BACKENDS
from trtcache.options import BuilderOptions, DimRange, Profile
from trtcache.target import Target
from trtcache_calibration.cast.convert import cast
from trtcache_calibration.graph.facts import SIZE_TYPES, Fact
from trtcache_calibration.graph.single_nodes import anonymous, is_standard, subgraphs
from trtcache_service.build.partition.cutting import Cut
from trtcache_service.build.partition.trial_models import TrialModel, TrialModels
from trtcache_service.build.tensorrt import messages
from trtcache_service.build.tensorrt.trial_process import BuildFault, BuildSettings
from trtcache_service.build.tensorrt.trials import CRASHES, Trials

Precision16 = Literal["fp16", "bf16"]

_SIZE_ERROR = re.compile(r"dimension|volume|length|extent")
_UNTIMED = BuilderOptions(optimization_level=0)
_MAX_MISMATCHES = 16  # After this many shape mismatches, the trial sizes are too wrong for more trials to be useful.


@dataclass(frozen=True)
class CheckOptions:
    """The target, profile and precision for which a model's nodes are checked."""

    target: Target
    scratch: Path  # a temporary folder inside the weights folder
    profile: Profile | None = None
    inner_dims: Mapping[str, DimRange] = field(default_factory=dict)  # the ranges of axes that depend on data
    precision: Precision16 | None = None  # A node counts as supported if it builds after a cast to this precision.
    keep_float: Collection[str] = ()
    has_failed: bool = False  # whether a build of the whole model has failed already


@dataclass(frozen=True)
class ShapeMismatch:
    """A node that fails because its operands' shapes are invalid for it, and not because TensorRT lacks support."""

    node: ir.Node
    reason: str


def first_failing(count: int, fails: Callable[[int], bool]) -> int:
    """Returns the lowest index below `count` for which `fails` is true, assuming that it is true for the last index.

    The search starts with small indices, because they are the cheapest to try.
    """
    low, high = 0, 0
    while high < count - 1 and not fails(high):
        low, high = high + 1, min(2 * high + 1, count - 1)
    return bisect_left(range(count), True, low, high, key=fails)


class BuildCheck:
    """Runs trial builds to find a model's unbuildable nodes, and remembers which kinds of node it has checked."""

    def __init__(self, trials: Trials, trial_models: TrialModels, options: CheckOptions) -> None:
        # Only mismatches at the profile's sizes are recorded, not those at guessed sizes.
        self.mismatches: list[ShapeMismatch] = []
        self.builds_in_fp16: set[ir.Node] = set()  # unsupported nodes that would build in FP16
        self.trial_models = trial_models
        self._trials = trials
        self._options = options
        self._checked_kinds: set[Hashable] = set()  # node kinds that need no further trial
        self._kinds: dict[ir.Node, Hashable] = {}
        self._mismatch_count = 0

    def faults(self, cut: Cut, copied: Collection[ir.Node], *, has_failed: bool = False) -> dict[ir.Node, str]:
        """Returns some of the nodes in `cut` that cannot be built, with the reasons. Call again without them for more.

        Set `has_failed` if the cut is known to fail: all its nodes are then tried even if the sample builds.
        """
        outputs = set(cut.outputs)
        own = [node for node in cut.nodes if node not in copied or not outputs.isdisjoint(node.outputs)]
        search = _TrialSearch(self._build, self.trial_models, set(cut.nodes), copied)
        is_confirmed = False
        while self._mismatch_count < _MAX_MISMATCHES:
            sample = self._sample(own)
            if sample and search.fault(sample):
                # A sample lacks its neighbouring nodes, so its failure counts only if the full set fails too.
                if not (is_confirmed := is_confirmed or len(sample) == len(own) or bool(search.fault(own))):
                    break
                tried = sample
            elif has_failed and len(sample) < len(own) and search.fault(own):
                tried = own
            else:
                break
            place = search.first_failing(tried)
            self._checked_kinds.update(map(self._kind, tried[:place]))
            alike = [node for node in own if self._kind(node) == self._kind(tried[place])]
            if search.fault([tried[place]]):
                found = self._confirm_unsupported(alike, search)
            else:  # The node fails only in combination with earlier nodes.
                found = self._confirm_unsupported([tried[place]], search, before=tried[:place])
            if found:
                return found | self._others_of_its_operator(tried[place], own, search)
            own = [node for node in own if node not in alike]
            search.context.difference_update(alike)
        self._checked_kinds.update(map(self._kind, own))
        return {}

    def is_shape_mismatch(self, trial: TrialModel, reason: str) -> bool:
        """Returns whether a trial failed because of invalid input sizes or values, and not a limitation of TensorRT."""
        if reason in (CRASHES, messages.NO_IMPLEMENTATION, messages.SIZE_FROM_DATA, *messages.MISSING_OPERATOR):
            return False
        if trial.has_guessed_sizes and reason != messages.NO_ATTENTION_KERNEL:
            has_plugin = not all(map(is_standard, trial.cut.nodes))  # A plugin may reject a size without saying so.
            if has_plugin or _SIZE_ERROR.search(reason):
                return True
        runs = self._trials.runtime_runs(trial.proto, trial.inputs)
        return bool(messages.SHAPES_CLASH.search(reason)) if runs is None else not runs

    def _confirm_unsupported(
        self, alike: list[ir.Node], search: "_TrialSearch", before: Sequence[ir.Node] = ()
    ) -> dict[ir.Node, str]:
        """Returns the nodes to report as unsupported, with reasons, after a trial build of `alike[0]` has failed.

        `alike` holds nodes of one kind. The result is empty if the trial's shapes caused the failure, or if the nodes
        build in the requested precision.
        """
        node = alike[0]
        trial, fault = search.trial([*before, node]), search.fault([*before, node])
        if trial is None or fault is None:
            self._mismatch_count += 1
            return {}
        culprit = search.culprit(node, trial, fault) if not before else node
        if not trial.has_static_sizes and self.is_shape_mismatch(trial, fault.reason):
            self._mismatch_count += 1
            self.mismatches += [] if trial.has_guessed_sizes else [ShapeMismatch(culprit, fault.reason)]
            return {}
        options, trials = self._options, [trial]
        if fault.reason == CRASHES:
            # TensorRT crashes on some nodes only if they read the engine's inputs, as on Attention(x, x, x) in FP16.
            sources = [it for it in node.predecessors() if it in search.context]
            trials += filter(None, [search.trial([*before, *sources, node])] if sources else [])
        if options.precision:
            kept = [it for it in alike if it.name in options.keep_float]
            if any(self._builds_in(options.precision, it) for it in trials) and not (alike := kept):
                return {}
        blamed = alike if culprit is node else [culprit]
        if subgraphs(culprit):
            blamed = [self._inner_culprit(culprit, search) or culprit]
        if any(self._builds_in("fp16", it) for it in trials):
            self.builds_in_fp16.update(blamed)
        return dict.fromkeys(blamed, fault.reason)

    def _others_of_its_operator(self, node: ir.Node, own: list[ir.Node], search: "_TrialSearch") -> dict[ir.Node, str]:
        """Tries the other kinds of node that have the same operator as the failed `node`, and returns those that fail.

        They are the likeliest to fail too, and finding each in a separate round would take quadratic time.
        """
        kinds: dict[Hashable, list[ir.Node]] = {}
        for other in own:
            if other.op_type == node.op_type and (kind := self._kind(other)) != self._kind(node):
                kinds.setdefault(kind, []).append(other)
        found: dict[ir.Node, str] = {}
        for kind, alike in kinds.items():
            if kind not in self._checked_kinds and search.fault(alike[:1]):
                found |= self._confirm_unsupported(alike, search)
        return found

    def _inner_culprit(self, owner: ir.Node, outer: "_TrialSearch") -> ir.Node | None:
        """Returns the node inside the subgraphs of an If, Loop or Scan that makes the build fail, or None."""
        for graph in subgraphs(owner):
            search = _TrialSearch(self._build, self.trial_models, set(graph), outer.copied)
            nodes = list({self._kind(node): node for node in reversed(graph) if node not in outer.copied}.values())[
                ::-1
            ]
            if nodes and (fault := search.fault(nodes)):
                node = nodes[search.first_failing(nodes)]
                if (trial := search.trial([node])) and not self.is_shape_mismatch(trial, fault.reason):
                    return self._inner_culprit(node, search) or node
        return None

    def _sample(self, nodes: list[ir.Node]) -> list[ir.Node]:
        """Returns the first node of each kind that has not been checked yet."""
        first: dict[Hashable, ir.Node] = {}
        for node in nodes:
            first.setdefault(self._kind(node), node)
        return [node for kind, node in first.items() if kind not in self._checked_kinds]

    def _kind(self, node: ir.Node) -> Hashable:
        """Returns a key that is equal for nodes with the same operator, attributes, and operand types and shapes."""
        if node not in self._kinds:
            operands = tuple(value and self._operand_kind(value) for value in node.inputs)
            self._kinds[node] = node if subgraphs(node) else (anonymous(node), operands)
        return self._kinds[node]

    def _operand_kind(self, value: ir.Value) -> Hashable:
        """Returns the properties of an operand that can decide whether its node builds.

        These are its type and shape, whether it is a weight or dequantized, and its values if they could be sizes or
        axes.
        """
        fact, source = self.trial_models.facts.get(value, Fact()), value.producer()
        is_dequantized = source is not None and source.op_type == "DequantizeLinear"
        return (
            fact if fact.dtype in SIZE_TYPES else fact._replace(data=None),
            self._kind(source) if source is not None and is_dequantized else value.is_initializer(),
        )

    def _build(self, trial: TrialModel) -> BuildFault | None:
        target = self._options.target
        settings = BuildSettings(target, profiles=[trial.profile])
        # Classic TensorRT spends its time on timing tactics, which it does not do at level 0.
        times_tactics = BACKENDS[target.backend].times_tactics
        if times_tactics and self._trials.build(trial.proto, replace(settings, builder=_UNTIMED)) is None:
            return None
        fault = self._trials.build(trial.proto, settings)
        # Running out of memory does not make a node unsupported.
        return None if fault and fault.is_out_of_memory else fault

    def _builds_in(self, precision: Precision16, trial: TrialModel) -> bool:
        """Returns whether a trial model builds after it is cast to `precision`."""
        # Copy the proto, because casting renames tensors that the model shares with it.
        model, weights_dir = ir.from_proto(copy.deepcopy(trial.proto)), self._trials.setup.weights_dir
        ir.external_data.set_base_dir(model.graph, weights_dir)
        with tempfile.TemporaryDirectory(dir=self._options.scratch) as scratch:
            result = cast(model, precision, ranges=None, keep_float=(), weights_dir=weights_dir, scratch=Path(scratch))
            settings = BuildSettings(self._options.target, profiles=[trial.profile])
            return result.layers_lowered > 0 and self._trials.build(ir.to_proto(result.model), settings) is None


class _TrialSearch:
    """Runs trial builds of subsets of one cut's nodes, and caches the results."""

    def __init__(
        self,
        build: Callable[[TrialModel], BuildFault | None],
        trial_models: TrialModels,
        context: set[ir.Node],
        copied: Collection[ir.Node],
    ) -> None:
        self.context = context
        self.copied = copied
        self._build = build
        self._trial_models = trial_models
        self._faults: dict[Cut, BuildFault | None] = {}

    def trial(self, nodes: Sequence[ir.Node]) -> TrialModel | None:
        return self._trial_models.extract(nodes, self.context, self.copied)

    def fault(self, nodes: Sequence[ir.Node]) -> BuildFault | None:
        """Builds `nodes` as a model and returns the failure. Returns None if they build or cannot be tried."""
        if (trial := self.trial(nodes)) is None:
            return None
        if trial.cut not in self._faults:
            self._faults[trial.cut] = self._build(trial)
        return self._faults[trial.cut]

    def first_failing(self, nodes: Sequence[ir.Node]) -> int:
        return first_failing(len(nodes), lambda last: bool(self.fault(nodes[: last + 1])))

    def culprit(self, node: ir.Node, trial: TrialModel, fault: BuildFault) -> ir.Node:
        """Returns the node that causes `fault` in the trial model of `node`.

        This is `node` itself, unless a node that was included to compute its operands fails in the same way without it.
        """
        nodes = trial.cut.nodes
        found = nodes[first_failing(len(nodes), lambda last: self.fault(nodes[: last + 1]) == fault)]
        return node if found is nodes[-1] else found

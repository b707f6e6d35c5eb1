"""Cutting nodes out of a model with every size fixed, so that they can be built by themselves with no profile."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

import onnx
import onnx_ir as ir

from trtcache.options import Profile, ShapeRange
from trtcache_calibration.graph.facts import SIZE_TYPES, Fact, Facts
from trtcache_calibration.graph.inference import Inference
from trtcache_service.build.partition.cutting import Cut, Cutter
from trtcache_service.build.partition.ranges import fact_at
from trtcache_service.build.partition.stages import BOUNDARY_TYPES

_MADE_UP_SIZE = 64  # large enough for the strides and windows of most models
_MOST_SHAPE_VALUES = 64  # TensorRT's limit on the volume of a shape tensor


@dataclass(frozen=True)
class Piece:
    cut: Cut
    proto: onnx.ModelProto
    inputs: dict[str, Fact]  # each has all its sizes, and its values too if it could be a shape
    is_made_up: bool  # whether some of those are not known, so that a failure may be the fault of the numbers
    has_own_sizes: bool  # whether the model fixes them all, so that no profile can change them

    @property
    def profile(self) -> Profile:
        """The values of the inputs that TensorRT may take for shapes."""
        values = {name: fact.array().reshape(-1).tolist() for name, fact in self.inputs.items() if fact.data}
        return {name: ShapeRange.model_construct(min=it, opt=it, max=it) for name, it in values.items()}


class Pieces:
    """Sizes are those at the profile's opt. With no profile they are made up, which no engine is ever built from."""

    def __init__(self, cutter: Cutter, inference: Inference, open_facts: Facts, profile: Profile) -> None:
        self._cutter = cutter
        self._open_facts = open_facts
        given = {}
        self._is_made_up = False
        for value, fact in inference.inputs.items():
            if value.name in profile:
                given[value] = fact_at(fact, profile[value.name].optimum)
            elif fact.shape is not None and fact.volume is None:
                given[value], self._is_made_up = _with_sizes(fact), True
        failures = inference.failures  # Those of the run with open axes are read again later.
        self.facts = inference.run(given) if given else open_facts
        inference.failures = failures

    def piece(
        self, nodes: Iterable[ir.Node], context: Collection[ir.Node], copied: Collection[ir.Node]
    ) -> Piece | None:
        """The nodes with the `copied` ones that they need, or None if too little is known of their operands.

        Where an operand cannot be an input, the nodes of `context` that compute it are taken in too.
        """
        chosen = set(nodes)
        pending = list(chosen)
        while pending:
            for value in self._cutter.reads[pending.pop()]:
                source = value.producer()
                is_needed = source in copied or (source in context and not self._can_be_input(value))
                if source is not None and source not in chosen and is_needed:
                    chosen.add(source)
                    pending.append(source)
        cut = self._cutter.with_loose_ends(self._cutter.gather(chosen))
        known = {value: self._fact(value) for value in cut.inputs}
        if not cut.outputs or any(fact.dtype is None or fact.shape is None for fact in known.values()):
            return None
        inputs = {value: _with_values(_with_sizes(fact)) for value, fact in known.items()}
        is_made_up = any(
            inputs[value] != fact or (self._is_made_up and fact != self._open_facts.get(value))
            for value, fact in known.items()
        )
        outputs = {value: Fact(self._fact(value).dtype) for value in cut.outputs}
        proto = self._cutter.proto(cut, outputs | inputs)
        del proto.graph.value_info[:]
        for_trial = {
            value.name or "": fact if _may_be_shape(fact) else fact._replace(data=None)
            for value, fact in inputs.items()
        }
        has_own_sizes = all(fact == self._open_facts.get(value) for value, fact in inputs.items())
        return Piece(cut, proto, for_trial, is_made_up, has_own_sizes)

    def _fact(self, value: ir.Value) -> Fact:
        """Behind a node that the sizes do not fit, only what holds for open axes is known."""
        fact = self.facts.get(value, Fact())
        return self._open_facts.get(value, fact) if fact.shape is None else fact

    def _can_be_input(self, value: ir.Value) -> bool:
        fact = self._fact(value)
        return fact.dtype in BOUNDARY_TYPES and fact.volume is not None


def _with_sizes(fact: Fact) -> Fact:
    """The first of several axes is taken for the batch."""
    shape = fact.shape or ()
    made_up = [1 if axis == 0 and len(shape) > 1 else _MADE_UP_SIZE for axis in range(len(shape))]
    return fact._replace(
        shape=tuple(it if isinstance(it, int) else other for it, other in zip(shape, made_up, strict=True))
    )


def _with_values(fact: Fact) -> Fact:
    return fact.holding((1,) * (fact.volume or 0)) if _may_be_shape(fact) and fact.data is None else fact


def _may_be_shape(fact: Fact) -> bool:
    return fact.dtype in SIZE_TYPES and len(fact.shape or ()) <= 1 and 0 < (fact.volume or 0) <= _MOST_SHAPE_VALUES

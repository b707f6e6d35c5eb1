"""Extracts nodes from a model as trial models with static shapes, which can be built without a profile."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

import onnx
import onnx_ir as ir

from trtcache.options import DimRange, Profile, ShapeRange
from trtcache_calibration.graph.facts import SIZE_TYPES, Fact, Facts
from trtcache_calibration.graph.inference import Inference
from trtcache_service.build.partition.cutting import Cut, Cutter
from trtcache_service.build.partition.inner_dims import given_ranges
from trtcache_service.build.partition.ranges import fact_at
from trtcache_service.build.partition.stages import BOUNDARY_TYPES

_GUESSED_SIZE = 64  # large enough for the strides and windows of most models
_MAX_SHAPE_VALUES = 64  # TensorRT's limit on the volume of a shape tensor


@dataclass(frozen=True)
class TrialModel:
    """A few nodes of a model, as a standalone model with static shapes for a trial build."""

    cut: Cut
    proto: onnx.ModelProto
    inputs: dict[str, Fact]  # Every input has a static shape, and also values if it could be a shape tensor.
    # True if some sizes or values were guessed, in which case the guess may be what makes a build fail.
    has_guessed_sizes: bool
    has_static_sizes: bool  # True if the model itself fixes every input size, so that no profile can change them.

    @property
    def profile(self) -> Profile:
        """A profile that fixes the values of the inputs that TensorRT may treat as shape tensors."""
        values = {name: fact.array().reshape(-1).tolist() for name, fact in self.inputs.items() if fact.data}
        return {name: ShapeRange.model_construct(min=it, opt=it, max=it) for name, it in values.items()}


class TrialModels:
    """Makes the trial models of one model, with dynamic axes fixed at the profile's opt sizes.

    Without a profile the sizes are guessed. Guessed sizes are used only for trials, never for a real engine.
    """

    def __init__(
        self, cutter: Cutter, inference: Inference, open_facts: Facts, profile: Profile, dims: Mapping[str, DimRange]
    ) -> None:
        self._cutter = cutter
        self._open_facts = open_facts
        given = {}
        self._has_guessed_sizes = False
        for value, fact in inference.inputs.items():
            if value.name in profile:
                given[value] = fact_at(fact, profile[value.name].optimum)
            elif fact.shape is not None and fact.volume is None:
                given[value], self._has_guessed_sizes = _with_sizes(fact), True
        # Keep the failures of the inference with dynamic axes, because `ShapeRanges` reads them later.
        failures = inference.failures
        self.facts = inference.run(given) if given else open_facts
        self.inner = given_ranges(dims, cutter.model.graph, self.facts)  # These axes depend on data.
        if self.inner:
            self.facts = inference.run(given, {axis: sizes.opt for axis, sizes in self.inner.items()})
        inference.failures = failures

    def extract(
        self, nodes: Iterable[ir.Node], context: Collection[ir.Node], copied: Collection[ir.Node]
    ) -> TrialModel | None:
        """Returns a trial model of `nodes` and the `copied` nodes that they need, or None if an input type or rank is
        unknown.

        If an operand cannot be an engine input, the nodes in `context` that compute it are included too.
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
        cut = self._cutter.with_unused_as_outputs(self._cutter.gather(chosen))
        known = {value: self._fact(value) for value in cut.inputs}
        if not cut.outputs or any(fact.dtype is None or fact.shape is None for fact in known.values()):
            return None
        inputs = {value: _with_values(_with_sizes(fact)) for value, fact in known.items()}
        has_guessed_sizes = any(
            inputs[value] != fact or (self._has_guessed_sizes and fact != self._open_facts.get(value))
            for value, fact in known.items()
        )
        outputs = {value: Fact(self._fact(value).dtype) for value in cut.outputs}
        proto = self._cutter.proto(cut, outputs | inputs)
        del proto.graph.value_info[:]
        for_trial = {
            value.name or "": fact if _may_be_shape(fact) else fact._replace(data=None)
            for value, fact in inputs.items()
        }
        has_static_sizes = all(fact == self._open_facts.get(value) for value, fact in inputs.items())
        return TrialModel(cut, proto, for_trial, has_guessed_sizes, has_static_sizes)

    def _fact(self, value: ir.Value) -> Fact:
        """Returns a tensor's type and shape at the trial sizes, or with dynamic axes if inference failed at those
        sizes.
        """
        fact = self.facts.get(value, Fact())
        return self._open_facts.get(value, fact) if fact.shape is None else fact

    def _can_be_input(self, value: ir.Value) -> bool:
        fact = self._fact(value)
        return fact.dtype in BOUNDARY_TYPES and fact.volume is not None


def _with_sizes(fact: Fact) -> Fact:
    """Fills in guessed sizes for a tensor's dynamic axes. The first of several axes is taken as a batch of 1."""
    shape = fact.shape or ()
    guessed = [1 if axis == 0 and len(shape) > 1 else _GUESSED_SIZE for axis in range(len(shape))]
    return fact._replace(
        shape=tuple(it if isinstance(it, int) else other for it, other in zip(shape, guessed, strict=True))
    )


def _with_values(fact: Fact) -> Fact:
    """Fills a possible shape tensor with ones if its values are unknown."""
    return fact.holding((1,) * (fact.volume or 0)) if _may_be_shape(fact) and fact.data is None else fact


def _may_be_shape(fact: Fact) -> bool:
    return fact.dtype in SIZE_TYPES and len(fact.shape or ()) <= 1 and 0 < (fact.volume or 0) <= _MAX_SHAPE_VALUES

"""Explains TensorRT's warning that a model cannot run at a profile's min or max, although its engine was built.

Shape inference finds the dimensions at fault, and the nearest sizes at which every node's shapes fit.
"""

import re
import time
import traceback
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from trtcache.errors import listed
from trtcache.graph.summary import InputSpec
from trtcache.keys.axis_expressions import axis_expression
from trtcache.keys.dimensions import Axis
from trtcache.options import DimRange, Profile
from trtcache_calibration.graph.facts import Fact, Facts
from trtcache_calibration.graph.inference import Inference
from trtcache_service.build.partition.ranges import fact_at
from trtcache_service.build.steps.context import BuildContext

_SEARCH_SECONDS = 30
_BOUND = re.compile(r"\bk(MIN|MAX)\b")


def bound_warnings(context: BuildContext, tensorrt_said: Sequence[str]) -> list[str]:
    """Returns a warning in the user's terms for each bound at which TensorRT says that the model cannot run."""
    by_bound: dict[str, list[str]] = {}
    for text in tensorrt_said:
        by_bound.setdefault(found[1].lower() if (found := _BOUND.search(text)) else "min or max", []).append(text)
    deadline, warnings = time.monotonic() + _SEARCH_SECONDS, []
    for bound, texts in by_bound.items():
        causes = _causes(context, bound, deadline) if bound in ("min", "max") else []
        general = (
            f"The model cannot run with every input at a profile's {bound}, so the engine accepts fewer shapes than "
            f"its profiles say. Check that the {bound} shapes suit the model and each other."
        )
        warnings.append(f"{' '.join(causes) or general} TensorRT says: {listed(texts, '; ')}.")
    return warnings


def _causes(context: BuildContext, bound: str, deadline: float) -> list[str]:
    causes = []
    try:
        inference = Inference(context.loaded.model, use_declared=True)
        for index, profile in enumerate(context.job.spec.profiles):
            search = _BoundSearch(inference, context.loaded.summary.inputs, profile, deadline)
            if cause := search.explain(bound):
                causes.append(f"The {bound} of profiles[{index}] does not fit the model. {cause}")
    except Exception:  # A failure of the search must not cost the engine.
        context.log.write("warning", f"The search for the bound at fault was stopped. {traceback.format_exc()}")
    return causes


@dataclass(frozen=True)
class _Dimension:
    """Axes that vary together. Axes without a name are taken to do so if they have the same range."""

    name: str | None
    sizes: DimRange


class _BoundSearch:
    def __init__(self, inference: Inference, inputs: Sequence[InputSpec], profile: Profile, deadline: float) -> None:
        self._inference, self._profile, self._deadline = inference, profile, deadline
        self._shape_tensors = {spec.name for spec in inputs if not spec.is_dynamic}
        self._axes: dict[_Dimension, list[Axis]] = {}
        for spec in (it for it in inputs if it.name in profile):
            given, names = profile[spec.name], dict(enumerate(spec.axes))
            for axis, sizes in enumerate(map(DimRange, given.min, given.optimum, given.max)):
                name = dim if isinstance(dim := names.get(axis), str) else None
                if sizes.min < sizes.max:
                    self._axes.setdefault(_Dimension(name, sizes), []).append((spec.name, axis))
        self._named = {
            dim: DimRange(*sizes)
            for spec in inputs
            if (it := profile.get(spec.name))
            for dim, *sizes in zip(spec.axes, it.min, it.optimum, it.max, strict=False)
            if isinstance(dim, str)
        }
        # An axis whose range was worked out from its formula follows the formula's operands.
        self._formulas = {
            it: formula
            for it in self._axes
            if (formula := axis_expression(it.name or "")) and formula.range(self._named) == it.sizes
        }
        self._at_opt = self._infer({})
        self._failing_at_opt = set(inference.failures)

    def explain(self, bound: str) -> str | None:
        """Moves one dimension after another from its opt towards `bound`, for as far as the model's shapes fit."""
        asked = {it: getattr(it.sizes, bound) for it in self._axes if it not in self._formulas}
        if self._failing_node(asked) is None:
            return None
        reached: dict[_Dimension, int] = {}
        for dimension, size in asked.items():
            reached[dimension] = self._nearest_fit(reached, dimension, size)
        # Dimensions that cannot leave their opt alone may depend on each other, as a mask's length does on two others.
        tied = {it: size for it, size in asked.items() if size != reached[it] == it.sizes.opt}
        faults, remedies = [], []
        for dimension, size in asked.items():
            if size != reached[dimension] and (dimension not in tied or len(tied) == 1):
                faults.append(self._fault(reached, {dimension: size}))
                subject = repr(dimension.name) if dimension.name else self._describe(dimension)
                remedies.append(f"{subject} to {reached[dimension]}")
        verb = "Raise" if bound == "min" else "Lower"
        advice = [f"{verb} the {bound} of {listed(remedies, ' and of ')}."] if remedies else []
        if len(tied) > 1 and (fault := self._fault(reached, tied)):
            faults.append(fault)
            advice.append(f"Give the dimensions {bound} sizes that suit each other and the model.")
        found = listed(filter(None, faults), "; ")
        return f"The engine was built, but {found}. {' '.join(advice)}" if found else None

    def _nearest_fit(self, others: Mapping[_Dimension, int], dimension: _Dimension, asked: int) -> int:
        """Returns `asked` if it fits, or else a size that fits between it and the opt, found by bisection."""

        def fits(size: int) -> bool:
            return self._failing_node({**others, dimension: size}) is None

        if fits(asked):
            return asked
        opt = dimension.sizes.opt
        sizes = range(asked, opt, 1 if asked < opt else -1)
        place = bisect_left(sizes, True, key=fits)
        return sizes[place] if place < len(sizes) else opt

    def _fault(self, others: Mapping[_Dimension, int], sizes: Mapping[_Dimension, int]) -> str | None:
        if (node := self._failing_node({**others, **sizes})) is None:
            return None
        subjects = listed((f"{self._describe(it)} at {size}" for it, size in sizes.items()), " and ")
        return f"with {subjects}, the {node.op_type} node {node.name!r} cannot run"

    def _describe(self, dimension: _Dimension) -> str:
        places = [
            f"{'value' if tensor in self._shape_tensors else 'axis'} {axis} of {tensor!r}"
            for tensor, axis in self._axes[dimension]
        ]
        return f"the dimension {dimension.name!r} ({places[0]})" if dimension.name else listed(places, " and ")

    def _failing_node(self, sizes: Mapping[_Dimension, int]) -> ir.Node | None:
        """Returns the first node whose shapes fit at the opt, but not at these sizes."""
        facts = self._infer(sizes)
        for node in self._inference.graph:
            if node in self._inference.failures and node not in self._failing_at_opt:
                return node
            # Inference gives a negative size as unknown. A window that is just too large gives an empty result.
            for value in node.outputs:
                now, was = facts.get(value, Fact()).volume, self._at_opt.get(value, Fact()).volume
                if was and not now and _has_window(node) and facts.get(node.inputs[0] or value, Fact()).volume:
                    return node
        return None

    def _infer(self, sizes: Mapping[_Dimension, int]) -> Facts:
        """Infers the model's shapes with these dimensions at these sizes, and all others at their opt."""
        if time.monotonic() > self._deadline:
            raise TimeoutError
        named = {name: it.opt for name, it in self._named.items()} | {it.name: size for it, size in sizes.items()}
        fixed = {name: DimRange(size, size, size) for name, size in named.items() if name}
        derived = {it: found.opt for it, formula in self._formulas.items() if (found := formula.range(fixed))}
        shapes = {name: list(given.optimum) for name, given in self._profile.items()}
        for dimension, size in {**sizes, **derived}.items():
            for tensor, axis in self._axes[dimension]:
                shapes[tensor][axis] = size
        inputs = self._inference.inputs
        return self._inference.run({it: fact_at(inputs[it], shapes[it.name]) for it in inputs if it.name in shapes})


def _has_window(node: ir.Node) -> bool:
    return "Conv" in node.op_type or "Pool" in node.op_type

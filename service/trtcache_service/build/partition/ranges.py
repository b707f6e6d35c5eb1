"""Derives the shape range of every intermediate tensor from the model's optimization profiles."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import onnx_ir as ir

from trtcache.errors import InvalidOptionsError
from trtcache.graph.summary import Dim
from trtcache.options import DimRange, Profile, ShapeRange
from trtcache_calibration.graph.facts import SIZE_TYPES, Fact, Facts
from trtcache_calibration.graph.inference import Axis, Inference

# A point gives each input a shape, or its values if it is a shape tensor. A data-dependent axis gets one size.
_Point = dict[ir.Value | Axis, list[int]]
_Numbers = tuple[int, ...]
_Bounds = tuple[_Numbers, _Numbers, _Numbers]

_MAX_CORNERS = 8


class ShapeRanges:
    """The min, opt and max shapes of a model's tensors, found by shape inference at the bounds of each profile.

    `profiles` must already be validated and normalised. `inner` has the ranges of axes that depend on data.
    """

    def __init__(
        self, inference: Inference, facts: Facts, profiles: Sequence[Profile], inner: Mapping[Axis, DimRange]
    ) -> None:
        self._inner = {axis: ShapeRange(min=[it.min], opt=[it.opt], max=[it.max]) for axis, it in inner.items()}
        self._inference, self._facts = inference, facts
        self._open = [value for value, fact in facts.items() if fact.volume is None and not fact.container]
        self._sizes = [value for value, fact in facts.items() if fact.dtype in SIZE_TYPES and fact.is_small]
        self._shapes: list[dict[ir.Value, _Bounds]] = []
        self._values: list[dict[ir.Value, _Bounds]] = []
        # Inference fails on these nodes even with dynamic axes, so the profiles are not to blame.
        self._always_failing = set(inference.failures)
        self._non_monotonic: set[ir.Value] = set()
        for index, profile in enumerate(profiles or [{}]):
            self._add(profile, f"profiles[{index}]")

    def rank(self, value: ir.Value) -> int | None:
        ranks = {len(shapes[value][0]) if value in shapes else None for shapes in self._shapes}
        return ranks.pop() if len(ranks) == 1 else None

    def of(self, value: ir.Value, *, as_shape: bool) -> list[ShapeRange] | str:
        """Returns a tensor's range in each profile, or a string that explains why it has no range.

        With `as_shape`, the tensor is a shape tensor and the ranges are of its values.
        """
        found = self._values if as_shape else self._shapes
        subject = f"the values of {value.name!r}, which decide a shape," if as_shape else f"the sizes of {value.name!r}"
        if not all(value in bounds for bounds in found):
            return f"{subject} do not follow from the profiles: they depend on data, or on an unknown operator"
        if value in self._non_monotonic:
            return f"{subject} do not grow with the model's inputs, so the profiles give no range for them"
        return [
            ShapeRange(min=list(low), opt=list(best), max=list(high)) for low, best, high in (it[value] for it in found)
        ]

    def profiles(self, inputs: Iterable[ir.Value], shape_inputs: Collection[str]) -> list[Profile] | None:
        """Returns the profiles of an engine with these inputs, or None if one of the inputs has no range."""
        profiles: dict[int, Profile] = {}
        for value in inputs:
            if (is_shape := value.name in shape_inputs) or self._facts[value].volume is None:
                if isinstance(found := self.of(value, as_shape=is_shape), str):
                    return None
                for index, given in enumerate(found):
                    profiles.setdefault(index, {})[value.name or ""] = given
        return list(profiles.values())

    def _add(self, profile: Profile, where: str) -> None:
        given: dict[ir.Value | Axis, ShapeRange] = {
            it: profile[it.name] for it in self._inference.inputs if it.name in profile
        }
        given.update(self._inner.items())
        low, best, high = (
            self._at(
                {value: getattr(it, bound) for value, it in given.items()},
                f"the {bound[:3]} of {where}" if given else None,
            )
            for bound in ("min", "optimum", "max")
        )
        found = [
            {
                value: (numbers, best[kind][value], high[kind][value])
                for value, numbers in low[kind].items()
                if value in best[kind] and value in high[kind]
            }
            for kind in (0, 1)
        ]
        self._shapes.append(found[0])
        self._values.append(found[1])
        # A size that is a difference or a remainder can leave the range of its values at min and max, so check points
        # in between too.
        for seen in (best, *(self._at(point, None) for point in self._inner_points(given))):
            for bounds, numbers in zip(found, seen, strict=True):
                self._non_monotonic.update(
                    it for it in bounds.keys() & numbers.keys() if not _within(numbers[it], bounds[it])
                )

    def _at(self, point: _Point, where: str | None) -> tuple[dict[ir.Value, _Numbers], dict[ir.Value, _Numbers]]:
        """Runs shape inference at the input shapes `point`, and returns the tensor shapes and shape values found.

        If `where` is given, the model must be valid at this point, and `where` names the point in the error.
        """
        inputs = self._inference.inputs
        given = {key: fact_at(inputs[key], numbers) for key, numbers in point.items() if isinstance(key, ir.Value)}
        facts = self._inference.run(given, {key: size[0] for key, size in point.items() if isinstance(key, tuple)})
        for node, failure in self._inference.failures.items() if where else ():
            # Failures inside subgraphs are ignored, because a branch may never run at these shapes.
            if node not in self._always_failing and node.graph is self._inference.graph and point:
                raise InvalidOptionsError(
                    f"The model cannot run at {where}: {node.op_type} node {node.name!r} fails with {failure!r:.500}. "
                    "Give shapes that the model can run at."
                )
        shapes = {value: _numbers(facts[value].shape) for value in self._open}
        values = {value: _numbers(facts[value].elements()) for value in self._sizes}
        return (
            {value: numbers for value, numbers in shapes.items() if numbers is not None},
            {value: numbers for value, numbers in values.items() if numbers is not None},
        )

    def _inner_points(self, given: dict[ir.Value | Axis, ShapeRange]) -> Iterator[_Point]:
        """Yields input shapes inside a profile, to test whether tensor sizes stay within their bounds.

        They are min + 1, max - 1, and each dynamic axis at its maximum while the other axes are at their minimum.
        """
        inputs = self._inference.inputs
        names: dict[ir.Value | Axis, Sequence[object]] = {
            value: [(value, at) for at in range(len(it.min))]
            if isinstance(value, tuple) or _is_shape(inputs[value], it.min)
            else inputs[value].shape or ()
            for value, it in given.items()
        }
        axes = {value: list(zip(names[value], it.min, it.max, strict=False)) for value, it in given.items()}
        moving = list(dict.fromkeys(name for each in axes.values() for name, low, high in each if low < high))
        if moving:
            yield {value: [min(low + 1, high) for _, low, high in each] for value, each in axes.items()}
            yield {value: [max(high - 1, low) for _, low, high in each] for value, each in axes.items()}
        for chosen in moving[:_MAX_CORNERS] if len(moving) > 1 else ():
            yield {value: [high if name == chosen else low for name, low, high in each] for value, each in axes.items()}


def _is_shape(fact: Fact, numbers: list[int]) -> bool:
    return fact.dtype in SIZE_TYPES and fact.volume == len(numbers)


def fact_at(fact: Fact, numbers: list[int]) -> Fact:
    """Returns an input's `Fact` at one bound of a profile. `numbers` is its shape, or its values for a shape tensor."""
    return fact.holding(tuple(numbers)) if _is_shape(fact, numbers) else fact._replace(shape=tuple(numbers))


def _numbers(dims: Sequence[Dim] | None) -> _Numbers | None:
    known = tuple(dim for dim in dims or () if isinstance(dim, int))
    return known if dims is not None and len(known) == len(dims) else None


def _within(numbers: _Numbers, bounds: _Bounds) -> bool:
    low, _, high = bounds
    if not len(low) == len(numbers) == len(high):
        return False
    return all(least <= number <= most for least, number, most in zip(low, numbers, high, strict=True))

"""Expanding the shorthand for profiles, which is globs and ranges by dimension name, into a range for each input."""

import re
from collections.abc import Mapping, Sequence

from trtcache.errors import InvalidOptionsError, listed
from trtcache.graph.summary import InputSpec
from trtcache.keys.axis_expressions import axis_expression
from trtcache.options import DimRange, Profile, ShapeRange
from trtcache.support.globs import match_names, suggestion

_INNER_AXIS = re.compile(r".+\[[0-9]]", re.DOTALL)
Axis = tuple[str, int]  # an input's name, and the index of one of its axes


def named_axes(inputs: Sequence[InputSpec]) -> dict[str, list[Axis]]:
    """The axes of the inputs by the name of their dimension, in the model's order."""
    found: dict[str, list[Axis]] = {}
    for spec in inputs:
        for index, dim in enumerate(spec.axes):
            if isinstance(dim, str):
                found.setdefault(dim, []).append((spec.name, index))
    return found


def inner_names(dims: Mapping[str, DimRange], inputs: Sequence[InputSpec]) -> list[str]:
    """The names in `dims` of the form TENSOR[AXIS], which mean axes inside the model. Only a worker can find those."""
    return sorted(name for name in dims if _INNER_AXIS.fullmatch(name) and name not in named_axes(inputs))


def check_dimension_names(dims: Mapping[str, DimRange], inputs: Sequence[InputSpec]) -> None:
    names = list(named_axes(inputs)) if dims else []
    operands = [operand for name in names if (it := axis_expression(name)) for operand in it.operands]
    if unknown := dims.keys() - {*names, *operands}:
        if _INNER_AXIS.fullmatch(min(unknown)):
            known = "An axis inside the model takes a range only with `partition`."
        elif names:
            known = f"Its dimensions are {listed(map(repr, names))}.{suggestion(min(unknown), names)}"
        elif any(spec.is_dynamic for spec in inputs):
            known = "Its dynamic axes have no names, so give the shapes of each input in a profile."
        else:
            known = "Its inputs have fixed shapes, so leave dims out."
        raise InvalidOptionsError(f"dims names {min(unknown)!r:.200}, which no input of the model has. {known}")


def expand_globs(profile: Profile, inputs: Sequence[InputSpec], where: str) -> Profile:
    """Return the profile by exact names. A glob passes over inputs of fixed shape if it matches others too."""
    entries = match_names(profile, {spec.name: None for spec in inputs}, where, "input")
    takes_a_range = {spec.name for spec in inputs if spec.is_dynamic or spec.sets_a_shape}
    in_effect = {entry for name, entry in entries.items() if name in takes_a_range}
    return {name: profile[entry] for name, entry in entries.items() if name in takes_a_range or entry not in in_effect}


def dimension_ranges(
    profile: Profile, dims: Mapping[str, DimRange], inputs: Sequence[InputSpec]
) -> dict[str, DimRange]:
    """The range of each dimension that is known: from `dims`, or else from the profile, or else from its formula."""
    known = dict(dims)
    for spec in inputs:
        if (given := profile.get(spec.name)) and len(given.min) == len(spec.axes):
            for dim, *sizes in zip(spec.axes, given.min, given.optimum, given.max, strict=True):
                if isinstance(dim, str):
                    known.setdefault(dim, DimRange(*sizes))
    for name in [name for name in named_axes(inputs) if name not in known]:
        if (expression := axis_expression(name)) and (found := expression.range(known)):
            known[name] = found
    return known


def completed(profile: Profile, known: Mapping[str, DimRange], inputs: Sequence[InputSpec]) -> Profile:
    """Return the profile with an entry for each further dynamic input whose dimensions are all known."""
    added = {}
    for spec in inputs:
        if spec.name not in profile and spec.shape is not None and spec.is_dynamic:
            ranges = [DimRange(dim, dim, dim) if isinstance(dim, int) else known.get(dim or "") for dim in spec.axes]
            if None not in ranges:
                low, best, high = map(list, zip(*filter(None, ranges), strict=True))
                added[spec.name] = ShapeRange(min=low, opt=best, max=high)
    return profile | added

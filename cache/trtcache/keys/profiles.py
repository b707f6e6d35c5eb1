"""Checking optimization profiles against a model's inputs, and reducing them to what affects the engine."""

import math
import re
from collections.abc import Mapping, Sequence

from trtcache.errors import InvalidOptionsError
from trtcache.graph.limits import RANK, TENSOR_BYTES
from trtcache.graph.summary import InputSpec, is_placeholder
from trtcache.keys.dimensions import Axis, check_dimension_names, completed, dimension_ranges, expand_globs, named_axes
from trtcache.keys.missing_ranges import require_ranges
from trtcache.options import DimRange, Profile, ShapeRange

_MAX_SHAPE_VALUES = 64  # TensorRT's limit on the volume of a shape tensor


def normalise_profiles(
    profiles: Sequence[Profile], inputs: Sequence[InputSpec], dims: Mapping[str, DimRange] | None = None
) -> list[Profile]:
    """Return the profiles in their long form, with exact names and all three bounds, as keys and builds use them."""
    specs, dims = {spec.name: spec for spec in inputs}, dims or {}
    check_dimension_names(dims, inputs)
    normalised = []
    for index, written in enumerate(profiles or [{}]):
        where = f"profiles[{index}]" if profiles else "the profile that dims gives"
        named = expand_globs(written, inputs, where)
        known = dimension_ranges(named, dims, inputs)
        kept = {name: given for name, given in named.items() if _has_effect(specs[name], given, where)}
        profile = completed(named, known, inputs)
        require_ranges(profile, inputs, where if profiles else None, known)
        for name in sorted(profile.keys() - named.keys()):
            check_shape_range(specs[name], profile[name], where)
            kept[name] = profile[name]
        _check_named_axes(kept, inputs, where, {name for name in kept if dims and name not in named})
        normalised.append(
            {name: ShapeRange(min=it.min, opt=it.optimum, max=it.max) for name, it in sorted(kept.items())}
        )
    for spec in inputs:
        if spec.shape is None and len({len(profile[spec.name].min) for profile in normalised}) > 1:
            raise InvalidOptionsError(f"The profiles give input {spec.name!r} different ranks. Give it one rank.")
    return [] if normalised == [{}] else normalised


def untied_axes(profiles: Sequence[Profile], inputs: Sequence[InputSpec]) -> dict[str, list[int]]:
    """The axes, by input, that share a placeholder name such as `?` and that the engine lets differ in size.

    The graph hash cannot tell a placeholder from a real name, which ties its axes together. So these axes are a part of
    the key, unless every profile fixes them at one size and the tie would make no difference.
    """
    groups: dict[object, list[Axis]] = {}
    for spec in inputs:
        for axis, dim in enumerate(spec.shape or ()):
            if is_placeholder(dim):
                groups.setdefault(dim, []).append((spec.name, axis))

    def can_differ(axes: list[Axis], profile: Profile) -> bool:
        return len({size for name, axis in axes for size in (profile[name].min[axis], profile[name].max[axis])}) > 1

    untied: dict[str, list[int]] = {}
    for axes in groups.values():
        if len(axes) > 1 and any(can_differ(axes, profile) for profile in profiles):
            for name, axis in axes:
                untied.setdefault(name, []).append(axis)
    return untied


def check_shape_range(spec: InputSpec, given: ShapeRange, where: str) -> None:
    subject = f"{where} does not fit input {spec.name!r} {spec.shape_text()}"
    if spec.shape is not None and len(spec.shape) != len(given.min):
        raise InvalidOptionsError(f"{subject}: it has {len(given.min)} axes. Give {len(spec.shape)} numbers.")
    for axis, (low, high) in enumerate(zip(given.min, given.max, strict=True)):
        dim = spec.shape[axis] if spec.shape else None
        if isinstance(dim, int) and not low == high == dim:
            raise InvalidOptionsError(
                f"{subject}: axis {axis} is fixed at {dim}, not {low} to {high}. Write {dim} there, or export the "
                "model with that axis dynamic."
            )
        if low < 0:
            raise InvalidOptionsError(f"{subject}: axis {axis} is {low}. Give real sizes, 0 or more.")
    largest = f"At its max in {where}, input {spec.name!r}"
    RANK.check(len(given.max), largest)
    TENSOR_BYTES.check(math.prod(max(size, 1) for size in given.max) * _element_bits(spec) // 8, largest)


def _element_bits(spec: InputSpec) -> int:
    """Read the width from the type's name, such as float16, so that a cache hit need not import NumPy."""
    return int(bits[0]) if (bits := re.search(r"\d+", spec.dtype)) else 8


def check_value_range(spec: InputSpec, given: ShapeRange, where: str) -> None:
    if len(given.min) != spec.volume:
        raise InvalidOptionsError(
            f"Input {spec.name!r} {spec.shape_text()} is a shape, so {where} gives the range of its values: it needs "
            f"{spec.volume} numbers and has {len(given.min)}."
        )


def _has_effect(spec: InputSpec, given: ShapeRange, where: str) -> bool:
    if spec.sets_a_shape and not spec.is_dynamic:
        check_value_range(spec, given, where)
        return True
    # Only TensorRT can tell whether this input is a shape tensor, so its range stays in the key.
    if spec.dtype in ("int32", "int64") and len(given.min) == spec.volume <= _MAX_SHAPE_VALUES:
        return True
    check_shape_range(spec, given, where)
    return spec.is_dynamic


def _check_named_axes(profile: Profile, inputs: Sequence[InputSpec], where: str, from_dims: set[str]) -> None:
    """Refuse different `opt` sizes for axes of one name. TensorRT accepts different bounds, so those are allowed."""
    for dim, axes in named_axes(inputs).items():
        sizes = {profile[name].optimum[axis]: (name, axis) for name, axis in reversed(axes)}
        if len(sizes) > 1:
            (size, (name, axis)), (other_size, (other, other_axis)) = sorted(sizes.items(), key=lambda it: it[1])[:2]
            source = (
                f" The input {it!r} has its range from dims."
                if (it := min({name, other} & from_dims, default=""))
                else ""
            )
            raise InvalidOptionsError(
                f"The model calls axis {axis} of {name!r} and axis {other_axis} of {other!r} both {dim!r}, so they "
                f"are equal, but {where} optimises them for {size} and {other_size}.{source} Give both one range, or "
                "export the model with a different name for each."
            )

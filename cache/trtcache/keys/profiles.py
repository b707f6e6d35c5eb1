"""Checking optimization profiles against a model's inputs, and reducing them to what affects the engine."""

import difflib
import json
import math
import re
from collections.abc import Sequence

from trtcache.errors import InvalidOptionsError, ProfileRequiredError, listed
from trtcache.graph.limits import RANK, TENSOR_BYTES
from trtcache.graph.summary import InputSpec
from trtcache.options import Profile, ShapeRange

_MAX_SHAPE_VALUES = 64  # TensorRT's limit on the volume of a shape tensor


def normalise_profiles(profiles: Sequence[Profile], inputs: Sequence[InputSpec]) -> list[Profile]:
    specs = {spec.name: spec for spec in inputs}
    normalised = []
    for index, profile in enumerate(profiles or [{}]):
        where = f"profiles[{index}]"
        if unknown := profile.keys() - specs.keys():
            raise _unknown_input(where, min(unknown), list(specs))
        require_ranges(profile, inputs, where if profiles else None)
        kept = {name: given for name, given in sorted(profile.items()) if _has_effect(specs[name], given, where)}
        _check_equal_symbols(kept, specs, where)
        normalised.append({name: ShapeRange(min=it.min, opt=it.optimum, max=it.max) for name, it in kept.items()})
    for spec in inputs:
        if spec.shape is None and len({len(profile[spec.name].min) for profile in normalised}) > 1:
            raise InvalidOptionsError(f"The profiles give input {spec.name!r} different ranks. Give it one rank.")
    return [] if normalised == [{}] else normalised


def require_ranges(profile: Profile, inputs: Sequence[InputSpec], where: str | None) -> None:
    """Refuse a profile that lacks a dynamic input or a shape tensor. The error shows a complete profile."""
    missing = [spec for spec in inputs if (spec.is_dynamic or spec.sets_a_shape) and spec.name not in profile]
    if not missing:
        return
    example = {name: given.model_dump(exclude_none=True) for name, given in profile.items()}
    specs = {spec.name: spec for spec in inputs}
    symbols = _symbol_ranges(profile, specs)
    example |= {spec.name: _example_range(spec, symbols) for spec in missing}
    options = {"profiles": [example]}
    raise ProfileRequiredError(
        f"{f'{where} gives' if where else 'The request has no profile, so there is'} no range for "
        f"{listed(map(_describe_need, missing), '; ')}. Shapes are never guessed. Put your own numbers in these "
        f"options: {json.dumps(options)}",
        inputs=[spec.name for spec in missing],
        example=options,
    )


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
    if len(given.min) != _volume(spec):
        raise InvalidOptionsError(
            f"Input {spec.name!r} {spec.shape_text()} is a shape, so {where} gives the range of its values: it needs "
            f"{_volume(spec)} numbers and has {len(given.min)}."
        )


def _has_effect(spec: InputSpec, given: ShapeRange, where: str) -> bool:
    if spec.sets_a_shape and not spec.is_dynamic:
        check_value_range(spec, given, where)
        return True
    # Only TensorRT can tell whether this input is a shape tensor, so its range stays in the key.
    if spec.dtype in ("int32", "int64") and len(given.min) == _volume(spec) <= _MAX_SHAPE_VALUES:
        return True
    check_shape_range(spec, given, where)
    return spec.is_dynamic


def _volume(spec: InputSpec) -> int:
    """The number of elements, or -1 where it is not fixed."""
    return -1 if spec.is_dynamic else math.prod(dim for dim in spec.shape or () if isinstance(dim, int))


def _check_equal_symbols(profile: Profile, specs: dict[str, InputSpec], where: str) -> None:
    first: dict[str, tuple[str, int, int]] = {}
    for name, given in profile.items():
        for axis, (dim, size) in enumerate(zip(specs[name].shape or (), given.optimum, strict=False)):
            if not isinstance(dim, str):
                continue
            other, other_axis, other_size = first.setdefault(dim, (name, axis, size))
            # TensorRT does not compare axes within one input, and some exporters name every dynamic axis "?".
            if other != name and other_size != size and _only_once(dim, specs[name], specs[other]):
                raise InvalidOptionsError(
                    f"The model calls axis {other_axis} of {other!r} and axis {axis} of {name!r} both {dim!r}, so "
                    f"they are equal, but {where} optimises them for {other_size} and {size}. Give both one range."
                )


def _only_once(symbol: str, *specs: InputSpec) -> bool:
    return all((spec.shape or ()).count(symbol) == 1 for spec in specs)


def _symbol_ranges(profile: Profile, specs: dict[str, InputSpec]) -> dict[object, tuple[int, int, int]]:
    return {
        dim: (low, best, high)
        for name, given in profile.items()
        for dim, low, best, high in zip(specs[name].shape or (), given.min, given.optimum, given.max, strict=False)
        if isinstance(dim, str)
    }


def _example_range(spec: InputSpec, symbols: dict[object, tuple[int, int, int]]) -> dict[str, list[int]]:
    if not spec.is_dynamic:
        axes = [(1, 1, 8)] * min(_volume(spec), _MAX_SHAPE_VALUES)
    else:
        shape = (None,) if spec.shape is None else spec.shape
        axes = [(dim, dim, dim) if isinstance(dim, int) else symbols.get(dim, (1, 1, 8)) for dim in shape]
    return {bound: [axis[index] for axis in axes] for index, bound in enumerate(("min", "opt", "max"))}


def _describe_need(spec: InputSpec) -> str:
    if spec.shape is None:
        return f"input {spec.name!r} (the model gives no shape for it, so the profile sets its rank too)"
    if not spec.is_dynamic:
        return f"the values of input {spec.name!r}, which is used as a shape"
    axes = [f"axis {axis}" for axis, dim in enumerate(spec.shape) if not isinstance(dim, int)]
    return f"input {spec.name!r} {spec.shape_text()} (dynamic: {', '.join(axes)})"


def _unknown_input(where: str, name: str, known: list[str]) -> InvalidOptionsError:
    nearest = difflib.get_close_matches(name[:200], known, n=1)
    return InvalidOptionsError(
        f"{where} names {name!r}, which is no input of the model. Its inputs are {listed(map(repr, known)) or 'none'}."
        + (f" Did you mean {nearest[0]!r}?" if nearest else "")
    )

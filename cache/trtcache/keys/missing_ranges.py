"""The error for a request that leaves a dynamic input without a range. It asks for each named dimension once."""

import itertools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from trtcache.errors import ProfileRequiredError, listed
from trtcache.graph.summary import InputSpec
from trtcache.keys.axis_expressions import axis_expression
from trtcache.keys.dimensions import Axis, named_axes
from trtcache.options import DimRange, Profile
from trtcache.support.globs import with_globs

NEVER_GUESSED = " Shapes are never guessed."  # The commands replace the text after this sentence with their flags.

# Only the batch gets a suggestion. The sizes that any other axis can take depend on the model.
_BATCH_RANGE = DimRange(1, 1, 8)
_BOUNDS = ("min", "opt", "max")
_NOT_A_BATCH = re.compile(r"seq|len|time|step|token|frame|sample|height|width|num|node|edge|point|^[hwtl]$")
_MOST_SHOWN = 8
_MOST_VALUES = 64


def require_ranges(
    profile: Profile, inputs: Sequence[InputSpec], where: str | None, known: Mapping[str, DimRange] | None = None
) -> None:
    """Refuse a profile that lacks a dynamic input or a shape tensor. `known` has the dimensions that have ranges."""
    missing = [spec for spec in inputs if (spec.is_dynamic or spec.sets_a_shape) and spec.name not in profile]
    if missing:
        raise _MissingRanges(missing, inputs, known or {}).error(profile, where)


def what_to_add(error: ProfileRequiredError) -> tuple[dict[str, list[Any]], dict[str, dict[str, list[Any]]]]:
    """The `dims` and the profile entries that an error asks for, with words in place of the numbers to be chosen."""
    extra = error.extra
    dimensions = extra.get("dimensions", [])[: 2 * _MOST_SHOWN]
    dims = {it["name"]: it["suggested"] or [bound.upper() for bound in _BOUNDS] for it in dimensions}
    example = extra["example"]["profiles"][0]
    # An older server sends neither `dimensions` nor `needs_profile`.
    names = [it["input"] for it in extra["needs_profile"]] if "needs_profile" in extra else example
    return dims, shortened({name: example[name] for name in names})


def shortened(profile: dict[str, Any]) -> dict[str, Any]:
    """As much of a profile as a message has room for."""
    return dict(itertools.islice(with_globs(profile).items(), _MOST_SHOWN))


class _MissingRanges:
    def __init__(self, missing: list[InputSpec], inputs: Sequence[InputSpec], known: Mapping[str, DimRange]) -> None:
        self._missing, self._known = missing, known
        self._axes = named_axes(inputs)
        self._batch = _batch_dimension(self._axes, inputs)
        # These inputs cannot be described by dimension names alone.
        self._by_input = {it.name: it for it in missing if not it.is_dynamic or not it.axes or None in it.axes}
        by_name = [spec for spec in missing if spec.name not in self._by_input]
        lacking = [name for name in named_axes(by_name) if name not in known]
        self._derived = {name: operands for name in lacking if (operands := self._awaited_operands(name))}
        self._asked = [name for name in lacking if name not in self._derived]

    def error(self, profile: Profile, where: str | None) -> ProfileRequiredError:
        example = {name: given.model_dump(exclude_none=True) for name, given in profile.items()}
        members = {
            "inputs": [spec.name for spec in self._missing],
            "dimensions": [self._dimension(name) for name in self._asked],
            "derived": [{"name": name, "from": list(operands)} for name, operands in self._derived.items()],
            "needs_profile": [
                {"input": name, "shape": None if it.shape is None else list(it.axes), "values": not it.is_dynamic}
                for name, it in self._by_input.items()
            ],
            "example": {"profiles": [example | {spec.name: self._template(spec) for spec in self._missing}]},
        }
        dims, entries = what_to_add(ProfileRequiredError("", **members))
        options = json.dumps(({"dims": dims} if dims else {}) | ({"profiles": [entries]} if entries else {}))
        derived = f" The range of {_few(list(map(repr, self._derived)))} is worked out." if self._derived else ""
        return ProfileRequiredError(
            f"{where or 'The request'} gives no range for {self._needs()}.{derived}{NEVER_GUESSED} Add these options, "
            f"with your own numbers: {options}",
            **members,
        )

    def _awaited_operands(self, name: str) -> tuple[str, ...]:
        """The operands of a formula that can be worked out once the other dimensions are given, or nothing."""
        operands = expression.operands if (expression := axis_expression(name)) else ()
        unknown = set(operands) - self._known.keys()
        return operands if unknown and unknown <= self._axes.keys() else ()

    def _dimension(self, name: str) -> dict[str, Any]:
        return {
            "name": name,
            "is_batch": name == self._batch,
            "suggested": list(_BATCH_RANGE) if name == self._batch else None,
            "axes": [{"input": tensor, "axis": axis} for tensor, axis in self._axes[name]],
        }

    def _template(self, spec: InputSpec) -> dict[str, list[int | str]]:
        """A profile entry for an input, with a word such as MAX_HEIGHT for each size that only the user knows."""
        axes: list[Sequence[int | str]] = []
        if spec.shape is None:
            axes.append(_words("shape"))
        elif not spec.is_dynamic:
            axes += [_words("value")] * min(spec.volume, _MOST_VALUES)
        for index, dim in enumerate(spec.axes if spec.is_dynamic else ()):
            if isinstance(dim, int):
                axes.append((dim, dim, dim))
            elif dim is not None and dim in self._known:
                axes.append(self._known[dim])
            elif dim == self._batch and (dim is not None or (index == 0 and len(spec.axes) > 1)):
                axes.append(_BATCH_RANGE)
            else:
                axes.append(_words(dim or f"dim{index}"))
        return {bound: [axis[index] for axis in axes] for index, bound in enumerate(_BOUNDS)}

    def _needs(self) -> str:
        dimensions = [f"{name!r:.100} ({_places(self._axes[name])})" for name in self._asked]
        needs = [f"the dimension{'s' * (len(dimensions) > 1)} {_few(dimensions)}"] if dimensions else []
        by_input = with_globs({name: _describe(spec) for name, spec in self._by_input.items()})
        return _few([*needs, *(text.replace("{}", f"{name!r:.100}", 1) for name, text in by_input.items())], "; ")


def _batch_dimension(axes: Mapping[str, list[Axis]], inputs: Sequence[InputSpec]) -> str | None:
    """The name of the dimension that counts the samples, or None if its name and its place do not single one out."""
    plain = [name for name in axes if axis_expression(name) is None]
    if found := next((name for name in plain if "batch" in name.lower()), None):
        return found
    ranks = {spec.name: len(spec.axes) for spec in inputs}
    first_axes = [
        name
        for name in plain
        if all(axis == 0 for _, axis in axes[name])
        and any(ranks[tensor] > 1 for tensor, _ in axes[name])
        and not _NOT_A_BATCH.search(name.lower())
    ]
    return first_axes[0] if len(first_axes) == 1 else None


def _words(name: str) -> list[str]:
    word = re.sub(r"\W+", "_", name[:40]).strip("_").upper()
    return [f"{bound.upper()}_{word}" for bound in _BOUNDS]


def _places(axes: list[Axis]) -> str:
    if len(axes) <= 2:
        return " and ".join(f"axis {axis} of {tensor!r:.100}" for tensor, axis in axes)
    return f"axis {axes[0][1]} of {axes[0][0]!r:.100}, and {len(axes) - 1} more axes"


def _describe(spec: InputSpec) -> str:
    """What an input lacks, with `{}` in place of its name."""
    if spec.shape is None:
        return "input {} (the model gives no shape for it, so the profile sets its rank too)"
    if not spec.is_dynamic:
        return "the values of input {}, which is used as a shape"
    axes = [f"axis {axis}" for axis, dim in enumerate(spec.shape) if not isinstance(dim, int)]
    return f"input {{}} {spec.shape_text():.200} (dynamic: {listed(axes)})"


def _few(items: list[str], separator: str = ", ") -> str:
    rest = len(items) - _MOST_SHOWN
    return separator.join(items[:_MOST_SHOWN]) + (f" and {rest} more" if rest > 0 else "")

"""trtexec's shape flags as profiles, and back."""

import re
import shlex
from fnmatch import fnmatchcase

from trtcache.errors import InvalidOptionsError, listed
from trtcache_service.trtexec.line import Line, as_glob, named_values, whole_number
from trtcache_service.trtexec.model import ModelFacts

_Shapes = dict[str, list[int]]  # by input
_Profile = dict[str, dict[str, list[int]]]  # by input, then by bound

_BOUNDS = {"--minShapes": "min", "--optShapes": "opt", "--maxShapes": "max"}
# Where trtexec takes each bound from, if its own flag is absent.
_SOURCES = {"min": ("min", "opt", "max"), "opt": ("opt", "max", "min"), "max": ("max", "opt", "min")}
_DIMS = re.compile(r"-?[0-9]{1,18}(x-?[0-9]{1,18})*")
_EXAMPLE = "input:1x3x224x224,mask:1x128"


def set_profiles(line: Line, model: ModelFacts) -> None:
    profiles = [_profile(flags, model) for flags in _flags_by_profile(line)]
    if not 0 <= (used := line.number("--useProfile") or 0) < len(profiles):
        raise InvalidOptionsError(f"--useProfile is {used}, but the last profile is {len(profiles) - 1}. Give that.")
    # --shapes gives the shapes to benchmark at. They affect the engine only for an input that has no range.
    for name, dims in _shapes("--shapes", line.value("--shapes") or "", model).items():
        profiles[used].setdefault(name, dict.fromkeys(_SOURCES, dims))
    if any(profiles):
        line.set("profiles", profiles, line.first_of(*_BOUNDS) or "--shapes")


def _flags_by_profile(line: Line) -> list[dict[str, str]]:
    groups: dict[int, dict[str, str]] = {} if line.first_of("--profile") else {0: {}}
    current = groups.get(0)
    for name, value in line.given:
        if name == "--profile":
            if (index := whole_number(name, value)) in groups:
                raise InvalidOptionsError(f"--profile={index} is given twice. Number the profiles from 0.")
            current = groups[index] = {}
        elif name in _BOUNDS and (current is None or current.setdefault(name, value) != value):
            raise InvalidOptionsError(
                f"{name} {'comes before the first --profile' if current is None else 'is given twice'}. Join the "
                "inputs with commas, and begin each of several profiles with --profile=N."
            )
    for index in range(len(groups)):
        if line.first_of("--profile") and not groups.get(index):
            raise InvalidOptionsError(f"--profile={index} is missing or has no shapes. Number the profiles from 0.")
    return [groups[index] for index in range(len(groups))]


def _profile(flags: dict[str, str], model: ModelFacts) -> _Profile:
    given = {_BOUNDS[flag]: _shapes(flag, text, model) for flag, text in flags.items()}
    names = dict.fromkeys(name for shapes in given.values() for name in shapes)
    for flag in flags:
        if missing := [name for name in names if name not in given[_BOUNDS[flag]]]:
            raise InvalidOptionsError(
                f"{flag} has no shape for {listed(map(repr, missing))}. Name the same inputs in {listed(flags)}."
            )
    return {
        name: {bound: next(given[it][name] for it in sources if it in given) for bound, sources in _SOURCES.items()}
        for name in names
    }


def _shapes(flag: str, text: str, model: ModelFacts) -> _Shapes:
    given = {name: _dims(flag, name, value) for name, value in named_values(flag, text, _EXAMPLE).items()}
    if not any("*" in name for name in given):
        return given
    inputs = {spec.name: spec for spec in model.inputs}
    shapes = {name: dims for name, dims in given.items() if name in inputs or "*" not in name}
    for pattern in sorted(given.keys() - shapes.keys(), key=lambda it: (-len(it), it)):  # the narrowest first
        if not (matches := [spec for name, spec in inputs.items() if fnmatchcase(name, as_glob(pattern))]):
            raise InvalidOptionsError(
                f"{flag} has {pattern!r:.200}, which matches no input. The model has {listed(map(repr, inputs))}."
            )
        for spec in matches:
            if spec.is_dynamic or spec.sets_a_shape:
                shapes.setdefault(spec.name, given[pattern])
    return shapes


def _dims(flag: str, name: str, text: str) -> list[int]:
    if (text := text.lower()) == "scalar":
        return []
    if not _DIMS.fullmatch(text):
        raise InvalidOptionsError(f"{flag} gives {name!r:.200} the shape {text!r:.100}. Write it as {_EXAMPLE}.")
    return [int(size) for size in text.split("x")]


def shape_flags(profile: _Profile) -> str:
    """A profile as it would be typed in a shell."""

    def item(name: str, dims: list[int]) -> str:
        quoted = f"'{name}'" if ":" in name or "," in name else name
        return f"{quoted}:{'x'.join(map(str, dims)) or 'scalar'}"

    values = {
        flag: ",".join(item(name, bounds.get(bound, bounds["max"])) for name, bounds in profile.items())
        for flag, bound in _BOUNDS.items()
    }
    return " ".join(f"{flag}={shlex.quote(value)}" for flag, value in values.items())

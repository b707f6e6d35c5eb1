"""trtexec's precision flags, which allow types, as trtcache's options, which choose them."""

from fnmatch import fnmatchcase
from pathlib import Path

from trtcache.errors import InvalidOptionsError, NotFoundError, listed
from trtcache_service.trtexec.line import Line, as_glob, named_values, refusal
from trtcache_service.trtexec.model import ModelFacts

_PRECISIONS = ("--best", "--int8", "--fp16", "--bf16")
_FROM_THE_MODEL = {"--fp8": "FLOAT8", "--int4": "INT4"}
_CONSTRAINTS = {word: word for word in ("obey", "prefer", "none")}
_NEVER_LOWERED = {"int32", "int64", "bool", "uint8"}
_TYPES = {"fp32", "fp16", "bf16", "int8", "fp8", "int4", "fp4"} | _NEVER_LOWERED


def set_precision(line: Line, model: ModelFacts) -> Path | None:
    """Returns the calibration table, where one is to be used."""
    for flag, type_prefix in _FROM_THE_MODEL.items():
        if line.first_of(flag) and not model.has_weights_of(type_prefix):
            raise refusal(flag, "the model has no Q/DQ nodes of that type, and trtcache adds none. Quantize it first")
    flags = [flag for flag in _PRECISIONS if line.first_of(flag)]
    if flags and line.first_of("--stronglyTyped"):
        if "--best" in flags:
            raise InvalidOptionsError("--best changes the model's types, and --stronglyTyped keeps them. Give one.")
        line.notes.append(f"{listed(flags)} ignored: as in trtexec, --stronglyTyped keeps the model's own types.")
        flags = []
    has_fp16 = "--fp16" in flags or "--best" in flags
    if flags:
        line.set("precision", "int8" if flags[0] == "--best" else flags[0].removeprefix("--"), flags[0])
    precision, remainder = line.options.get("precision", "fp32"), "fp32"
    if precision == "int8" and has_fp16:
        line.set("remainder", remainder := "fp16", "--fp16" if "--fp16" in flags else "--best")
    if "--bf16" in flags[1:]:
        if not has_fp16:
            raise refusal("--bf16", "beside INT8, the other layers run in FP32 or FP16. Give --fp16, or leave it out")
        line.notes.append("--bf16 ignored: an engine has one 16-bit type, and the line allows FP16.")
    if line.first_of("--noTF32"):
        line.set("builder.tf32", False, "--noTF32")
    _set_kept_layers(line, model, precision, remainder)
    return _table(line, precision)


def _table(line: Line, precision: str) -> Path | None:
    if (table := line.path("--calib")) is None:
        return None
    if precision != "int8":
        line.notes.append("--calib ignored: as in trtexec, it needs --int8.")
        return None
    if not table.is_file():
        raise NotFoundError(
            f"--calib names {str(table)!r}, which is no file. trtexec would calibrate on random data; trtcache never "
            "invents scales. Give a table that exists, or --calibration-data in its place."
        )
    return table


def has_layer_constraints(line: Line) -> bool:
    """trtexec applies the types of single layers only then. Its default is `none`."""
    return line.choice("--precisionConstraints", _CONSTRAINTS) in ("obey", "prefer")


def _set_kept_layers(line: Line, model: ModelFacts, precision: str, remainder: str) -> None:
    constraints = line.choice("--precisionConstraints", _CONSTRAINTS)
    # What a layer has without being kept in float. An INT8 layer hands its result on in the remainder's type.
    as_built = {
        "--layerPrecisions": {precision},
        "--layerOutputTypes": {precision, remainder} if precision == "int8" else {precision},
    }
    kept: list[str] = []
    for flag, free in as_built.items():
        if (text := line.value(flag)) is None:
            continue
        if line.first_of("--stronglyTyped"):
            line.notes.append(f"{flag} ignored: it has no effect with --stronglyTyped.")
            continue
        if not has_layer_constraints(line):
            line.notes.append(f"{flag} ignored: as in trtexec, it needs --precisionConstraints=obey or prefer.")
            continue
        wishes = {name: _types(flag, name, value) for name, value in named_values(flag, text, "conv1:fp32").items()}
        if kept := kept + _kept_by(line, flag, wishes, free, model, is_binding=constraints != "prefer"):
            line.set("keep_float", kept, line.origins.get("keep_float", flag))


def _types(flag: str, name: str, value: str) -> set[str]:
    """One for each output of the layer."""
    if not (types := set(value.lower().split("+"))) <= _TYPES:
        raise InvalidOptionsError(f"{flag} gives {name!r:.200} the type {value!r:.100}. Give fp32, fp16, bf16 or int8.")
    return types - _NEVER_LOWERED


def _kept_by(
    line: Line, flag: str, wishes: dict[str, set[str]], free: set[str], model: ModelFacts, *, is_binding: bool
) -> list[str]:
    """The patterns for `keep_float`."""
    if all(types <= free for types in wishes.values()):
        return []
    known, unclaimed = model.written_node_names, dict.fromkeys(model.node_names)
    kept = []
    # As in trtexec, a name wins over a pattern. Among patterns the longest wins, and so `*` comes last.
    for pattern in sorted(wishes, key=lambda it: (it not in known, -len(it), it)):
        if is_glob := "*" in pattern and pattern not in known:
            matches = [name for name in model.node_names if fnmatchcase(name, as_glob(pattern))]
        else:
            matches = [pattern] if pattern in unclaimed else []
        claimed = [name for name in matches if name in unclaimed]
        for name in claimed:
            del unclaimed[name]
        if not (wanted := wishes[pattern] - free):
            continue
        if not matches and pattern not in known:
            if is_binding and not is_glob:
                examples = listed(map(repr, model.node_names[:3])) or "no names"
                raise refusal(flag, f"the model has no node {pattern!r:.200}. Its nodes have, for example, {examples}")
            line.notes.append(f"{flag} has {pattern!r:.200}, which matches no node of the model.")
        if claimed and (others := wanted - {"fp32"}):
            reason = (
                f"{pattern!r:.200} cannot run in {min(others)}, as a layer has the line's precision or stays in fp32"
            )
            if is_binding or pattern == "*":
                raise refusal(flag, f"{reason}. Write fp32 for it, or change the line's precision")
            line.notes.append(f"{flag}: {reason}. It stays in fp32.")
        if claimed and "precision" in line.options:
            kept += [as_glob(pattern)] if is_glob and claimed == matches else claimed
    return kept

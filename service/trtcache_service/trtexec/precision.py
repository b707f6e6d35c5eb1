"""Translating trtexec's precision flags. trtexec's flags allow types, whereas trtcache's options choose one."""

from fnmatch import fnmatchcase
from pathlib import Path

from trtcache.accuracy import Accuracy
from trtcache.errors import InvalidOptionsError, NotFoundError, listed
from trtcache.precisions import NUMBER_TYPES, PRECISIONS, REQUESTABLE
from trtcache_service.trtexec.line import Line, as_glob, named_values, refusal
from trtcache_service.trtexec.model import ModelFacts

_CONSTRAINTS = {word: word for word in ("obey", "prefer", "none")}
_NEVER_LOWERED = {"int32", "int64", "bool", "uint8"}
_TYPES = PRECISIONS.keys() | _NEVER_LOWERED


def _precisions_by_flag(line: Line, model: ModelFacts) -> dict[str, str]:
    """The precisions that the line asks trtcache to convert to. Quantized ones come first, and the first one wins."""
    found = {"--best": "int8"} if line.first_of("--best") else {}
    for row in sorted(PRECISIONS.values(), key=lambda it: not it.is_quantized):
        if not row.trtexec_flag or not line.first_of(row.trtexec_flag):
            continue
        # For a model that came in FP8 or INT4, the flag only allows the type. Key resolution does the same for INT8.
        if row.is_quantized and row.name in NUMBER_TYPES and model.has_weights_of(row.onnx_type):
            continue
        if not row.can_be_requested:
            reason = "the model has no Q/DQ nodes of that type, and trtcache adds none. Quantize it first"
            raise refusal(row.trtexec_flag, reason)
        found[row.trtexec_flag] = row.name
    return found


def set_precision(line: Line, model: ModelFacts) -> None:
    """Set `precision`, `remainder` and `keep_float`."""
    precisions = _precisions_by_flag(line, model)
    flags = list(precisions)
    if flags and line.first_of("--stronglyTyped"):
        if "--best" in flags:
            raise InvalidOptionsError("--best changes the model's types, and --stronglyTyped keeps them. Give one.")
        line.notes.append(f"{listed(flags)} ignored: as in trtexec, --stronglyTyped keeps the model's own types.")
        flags = []
    if flags and (only := _type_of_every_layer(line, flags)):
        if overruled := [flag for flag in flags if precisions[flag] != only]:
            line.notes.append(
                f"--layerPrecisions overrules {listed(overruled)}: the engine is built in {only.upper()}."
            )
        precisions = {} if only == "fp32" else {f"--{only}" if f"--{only}" in flags else "--best": only}
        flags = list(precisions)
    has_fp16 = "--fp16" in flags or "--best" in flags
    if flags:
        line.set("precision", precisions[flags[0]], flags[0])
    precision, remainder = line.options.get("precision", "fp32"), "fp32"
    if PRECISIONS[precision].is_quantized and has_fp16:
        line.set("remainder", remainder := "fp16", "--fp16" if "--fp16" in flags else "--best")
    elif flags and PRECISIONS[precision].remainder != remainder:  # As in trtexec, only --fp16 allows FP16.
        line.set("remainder", remainder, flags[0])
    if others := [
        flag for flag in flags[1:] if precisions[flag] != precision and PRECISIONS[precisions[flag]].is_quantized
    ]:
        line.notes.append(
            f"{listed(others)} ignored: an engine has one quantized type, and the line allows {precision.upper()}."
        )
    if "--bf16" in flags[1:]:
        reason = "an engine has one 16-bit type, and the line allows FP16"
        if not has_fp16:
            reason = f"beside {precision.upper()}, the other layers run in FP32, or with --fp16 in FP16"
        line.notes.append(f"--bf16 ignored: {reason}.")
    _set_kept_layers(line, model, precision, remainder)
    if (kept := line.options.get("keep_float")) and model.has_only_nodes_like(kept):
        line.notes.append(f"{line.origins['keep_float']} overrules {listed(flags)}: the engine is built in FP32.")
        for option in ("precision", "remainder", "keep_float"):
            line.options.pop(option, None)
            line.origins.pop(option, None)


def _type_of_every_layer(line: Line, flags: list[str]) -> str | None:
    """The float type that --layerPrecisions gives `*`, if `flags` allow it and any other layer has it or FP32."""
    if (text := line.value("--layerPrecisions")) is None or not _has_layer_constraints(line):
        return None
    asked = {name: value.lower() for name, value in named_values("--layerPrecisions", text, "conv1:fp32").items()}
    allowed = {"fp32", *(it for it in ("fp16", "bf16") if f"--{it}" in flags or "--best" in flags)}
    only = asked.get("*", "")
    return only if only in allowed and set(asked.values()) <= {only, "fp32", *_NEVER_LOWERED} else None


def calibration_table(line: Line, *, has_calibration_data: bool) -> Path | None:
    """The path of the calibration table, if one is used. The line's precision must be set."""
    if (table := line.path("--calib")) is None:
        return None
    if not PRECISIONS[line.options.get("precision", "fp32")].needs_calibration:
        reason = (
            "no layer is quantized" if line.first_of("--int8", "--best", "--fp8") else "as in trtexec, it needs --int8"
        )
        line.notes.append(f"--calib ignored: {reason}.")
        return None
    if has_calibration_data and not table.exists():
        line.notes.append("--calib ignored: it names no file, so the scales come from --calibration-data.")
        return None
    if not table.is_file():
        raise NotFoundError(
            f"--calib names {str(table)!r}, which is no file. trtexec would calibrate on random data; trtcache never "
            "invents scales. Give a table that exists, or --calibration-data in its place."
        )
    return table


def _has_layer_constraints(line: Line) -> bool:
    """trtexec applies the types of single layers only with `obey` or `prefer`. Its default is `none`."""
    return line.choice("--precisionConstraints", _CONSTRAINTS) in ("obey", "prefer")


def layer_warnings(line: Line, accuracy: Accuracy | None) -> list[str]:
    """Warn if the line sets the precisions of layers, and trtcache has kept further layers in float."""
    kept = [name for name, why in (accuracy.kept_float_reasons if accuracy else {}).items() if why != "keep_float"]
    if kept and line.first_of("--layerPrecisions") and _has_layer_constraints(line):
        return [f"Beyond --layerPrecisions, these layers stay in float: {listed(map(repr, kept))}."]
    return []


def _set_kept_layers(line: Line, model: ModelFacts, precision: str, remainder: str) -> None:
    constraints = line.choice("--precisionConstraints", _CONSTRAINTS)
    # The types that a layer has anyway. A quantized layer's output has the precision of the remainder.
    as_built = {
        "--layerPrecisions": {precision},
        "--layerOutputTypes": {precision, remainder} if PRECISIONS[precision].is_quantized else {precision},
    }
    kept: list[str] = []
    for flag, default_types in as_built.items():
        if (text := line.value(flag)) is None:
            continue
        if line.first_of("--stronglyTyped"):
            line.notes.append(f"{flag} ignored: it has no effect with --stronglyTyped.")
            continue
        if not _has_layer_constraints(line):
            line.notes.append(f"{flag} ignored: as in trtexec, it needs --precisionConstraints=obey or prefer.")
            continue
        asked_types = {
            name: _types(flag, name, value) for name, value in named_values(flag, text, "conv1:fp32").items()
        }
        if kept := kept + _kept_by(line, flag, asked_types, default_types, model, is_binding=constraints != "prefer"):
            line.set("keep_float", kept, line.origins.get("keep_float", flag))


def _types(flag: str, name: str, value: str) -> set[str]:
    """Parse a value such as `fp16+fp32`, which has one type for each output of a layer."""
    if not (types := set(value.lower().split("+"))) <= _TYPES:
        choices = f"{', '.join(REQUESTABLE[:-1])} or {REQUESTABLE[-1]}"
        raise InvalidOptionsError(f"{flag} gives {name!r:.200} the type {value!r:.100}. Give {choices}.")
    return types - _NEVER_LOWERED


def _kept_by(
    line: Line,
    flag: str,
    asked_types: dict[str, set[str]],
    default_types: set[str],
    model: ModelFacts,
    *,
    is_binding: bool,
) -> list[str]:
    """The `keep_float` patterns for the layers that are asked for in a type outside `default_types`."""
    if all(types <= default_types for types in asked_types.values()):
        return []
    known, unclaimed = model.written_node_names, dict.fromkeys(model.node_names)
    kept = []
    # As in trtexec, a name wins over a pattern. Among patterns the longest wins, and so `*` comes last.
    for pattern in sorted(asked_types, key=lambda it: (it not in known, -len(it), it)):
        if is_glob := "*" in pattern and pattern not in known:
            matches = [name for name in model.node_names if fnmatchcase(name, as_glob(pattern))]
        else:
            matches = [pattern] if pattern in unclaimed else []
        claimed = [name for name in matches if name in unclaimed]
        for name in claimed:
            del unclaimed[name]
        if not (wanted := asked_types[pattern] - default_types):
            continue
        if not matches and pattern not in known:
            line.notes.append(f"{flag} has {pattern!r:.200}, which matches no node of the model.")
        if claimed and (others := wanted - {"fp32"}):
            reason = (
                f"{pattern!r:.200} cannot run in {min(others)}, as a layer has the line's precision or stays in fp32"
            )
            # Such a line protects a layer from quantization, and FP32 does that at least as well as 16 bits.
            is_safer = PRECISIONS[line.options.get("precision", "fp32")].is_quantized and others <= {"fp16", "bf16"}
            if is_binding and (pattern == "*" or not is_safer):
                raise refusal(flag, f"{reason}. Write fp32 for it, or change the line's precision")
            line.notes.append(f"{flag}: {reason}. It stays in fp32.")
        if claimed and "precision" in line.options:
            kept += [as_glob(pattern)] if is_glob and claimed == matches else claimed
    return kept

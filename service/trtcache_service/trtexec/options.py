"""From a trtexec command line to the options of a request, and from the request's errors back to the flags."""

import re
from fractions import Fraction
from pathlib import Path

from trtcache.errors import CalibrationRequiredError, InvalidOptionsError, ProfileRequiredError, TrtcacheError, listed
from trtcache.keys.missing_ranges import NEVER_GUESSED, shortened
from trtcache.options import BuilderOptions
from trtcache.target import WINDOWS
from trtcache_service.trtexec.line import Line, named_values, refusal
from trtcache_service.trtexec.model import ModelFacts
from trtcache_service.trtexec.precision import calibration_table, set_precision
from trtcache_service.trtexec.shapes import set_profiles, shape_flags

_LEVELS = {"none": "none", "ampere+": "ampere_plus", "sameComputeCapability": "same_compute_capability"}
# The option for each preview feature, or None for a feature of TensorRT 8 that is always on now.
_PREVIEWS = {"aliasedpluginio1003": "aliased_plugin_io", "runtimeactivationresize": "runtime_activation_resize"} | (
    dict.fromkeys(("fasterdynamicshapes0805", "disableexternaltacticsourcesforcore0805", "profilesharing0806"))
)
_DLA_POOLS = ("dlasram", "dlalocaldram", "dlaglobaldram")
_SIZE = re.compile(r"([0-9]{1,20}(?:\.[0-9]{0,20})?) ?(?:(b)|([kmg])(?:i?b)?)?")
_UNITS = {"b": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}


def translate(line: Line, model: ModelFacts, *, has_calibration_data: bool = False) -> Path | None:
    """Fill in the line's options and notes. Return the path of the calibration table, if one is used."""
    set_profiles(line, model)
    _set_builder(line)
    _set_previews(line)
    _set_runtime(line)
    _set_memory_pools(line)
    _set_target(line)
    _set_formats(line, model)
    _check_output_names(line, model)
    set_precision(line, model)
    return calibration_table(line, has_calibration_data=has_calibration_data)


def _set_builder(line: Line) -> None:
    for name, setting in BuilderOptions.settings():
        if (flag := line.first_of(*setting.trtexec)) is None:
            continue
        if isinstance(default := BuilderOptions.model_fields[name].default, bool):
            line.set(f"builder.{name}", not default, flag)
        elif (number := line.number(flag)) != -1:  # To trtexec, -1 means "not set".
            line.set(f"builder.{name}", number, flag)
    if sources := line.values("--tacticSources"):
        line.set("builder.tactic_sources", ",".join(sources), "--tacticSources")
    if sparsity := line.choice("--sparsity", {word: word for word in ("disable", "enable", "force")}):
        if sparsity == "force":
            reason = "it overwrites half of the weights with zeros. Prune the model, and then give --sparsity=enable"
            raise refusal("--sparsity=force", reason)
        line.set("builder.sparsity", sparsity == "enable", "--sparsity")


def _set_previews(line: Line) -> None:
    for item in filter(None, ",".join(line.values("--preview")).split(",")):
        if item[0] not in "+-" or (feature := item[1:].lower()) not in _PREVIEWS:
            raise InvalidOptionsError(
                f"--preview has {item!r:.100}. Write + or - before aliasedPluginIO1003 or runtimeActivationResize."
            )
        if option := _PREVIEWS[feature]:
            line.set(f"builder.{option}", item[0] == "+", "--preview")
        elif item[0] == "-":
            line.notes.append(f"--preview={item} ignored: TensorRT 10 and later cannot turn this feature off.")


def _set_runtime(line: Line) -> None:
    """As in trtexec, the lean and dispatch runtimes imply --versionCompatible, because they load no other engine."""
    if runtime := line.choice("--useRuntime", {"full": None, "lean": "lean", "dispatch": "dispatch"}):
        line.notes.append(f"--useRuntime={runtime} makes the engine version-compatible. The full runtime builds it.")
        line.set("builder.version_compatible", True, line.origins.get("builder.version_compatible", "--useRuntime"))


def _set_memory_pools(line: Line) -> None:
    flag, size = "--workspace", line.value("--workspace")
    pools = named_values("--memPoolSize", ",".join(line.values("--memPoolSize")), "workspace:4096")
    for pool, text in pools.items():
        if pool.lower() == "workspace":
            flag, size = "--memPoolSize", text
        elif pool.lower() == "tacticsharedmem":
            line.set("builder.tactic_shared_memory", int(_bytes("--memPoolSize", text)), "--memPoolSize")
        elif pool.lower() in _DLA_POOLS and "builder.dla_core" not in line.options:
            line.notes.append(f"--memPoolSize={pool} ignored: the line does not build for a DLA.")
        else:
            reason = f"trtcache limits only the pools workspace and tacticSharedMem. Leave {pool!r:.100} out"
            raise refusal("--memPoolSize", reason)
    if size is None:
        return
    mib, rest = divmod(_bytes(flag, size), 1 << 20)
    if rest:
        line.notes.append(f"{flag} is rounded down to {mib} MiB.")
    line.set("builder.workspace_mib", mib, flag)


def _bytes(flag: str, size: str) -> Fraction:
    if (match := _SIZE.fullmatch(size.strip().lower())) is None:
        raise InvalidOptionsError(
            f"{flag} has the size {size!r:.100}. Give MiB, or a number that ends in B, K, M or G."
        )
    return Fraction(match[1]) * _UNITS[match[2] or match[3] or "m"]


def _set_target(line: Line) -> None:
    if level := line.choice("--hardwareCompatibilityLevel", _LEVELS):
        line.set("target.hardware_compatibility", level, "--hardwareCompatibilityLevel")
    if platform := line.choice("--runtimePlatform", {"SameAsBuild": None, "WindowsAMD64": WINDOWS}):
        line.set("target.platform", platform, "--runtimePlatform")
    if capabilities := line.value("--computeCapabilities"):
        line.set("target.compute_capability", capabilities.split(","), "--computeCapabilities")


def _set_formats(line: Line, model: ModelFacts) -> None:
    for role in ("input", "output"):
        if (text := line.value(flag := f"--{role}IOFormats")) is None:
            continue
        formats = [it.partition("+")[0] for it in text.split(",")]
        if "+" in text:
            line.notes.append(f"{flag} allows several layouts for a tensor. The first is used.")
        names = ["*"]
        if len(formats) > 1:
            names = [spec.name for spec in model.inputs] if role == "input" else model.output_names
        if len(formats) != len(names):
            raise InvalidOptionsError(
                f"{flag} has {len(formats)} formats, and the model's {role}s are {listed(map(repr, names))}. Give one "
                "format for each, or one for all."
            )
        line.set(f"builder.{role}_formats", dict(zip(names, formats, strict=True)), flag)


def _check_output_names(line: Line, model: ModelFacts) -> None:
    """--output chose the outputs of a Caffe or UFF model. It is harmless if the ONNX model has those outputs."""
    if not (names := [name for text in line.values("--output") for name in text.split(",")]):
        return
    if lacking := [f"{name!r:.200}" for name in names if name not in model.output_names]:
        reason = f"an engine has its ONNX model's outputs. Export the model with {listed(lacking)} among them"
        raise refusal("--output", reason)
    line.notes.append("--output ignored: an engine has all of its ONNX model's outputs.")


def in_trtexec_terms(error: TrtcacheError, line: Line) -> TrtcacheError:
    """Reword an error so that it names trtexec's flags beside trtcache's options."""
    if isinstance(error, ProfileRequiredError) and "example" in error.extra:
        lack = error.detail.partition(NEVER_GUESSED)[0]
        detail = (
            f"{lack} trtexec would take 1 for such an axis; trtcache never guesses a shape. Put your own numbers in "
            f"these flags: {shape_flags(shortened(error.extra['example']['profiles'][0]))}"
        )
    elif isinstance(error, CalibrationRequiredError) and "precision" in line.origins:
        detail = (
            f"{line.origins['precision']} needs scales, and this model has no {line.options['precision'].upper()} Q/DQ "
            "nodes. trtexec would invent them, for an engine that can be timed but not used. Add --calib=TABLE or "
            "--calibration-data=SAMPLES, or build with --fp16 alone."
        )
    else:
        origins = [
            f"{option} is {flag}"
            for option, flag in line.origins.items()
            if re.search(rf"\b{option.rpartition('.')[2].replace('_', '[_ ]')}\b", error.detail)
        ]
        detail = f"{error.detail} On this line, {listed(origins)}." if origins else error.detail
    detail = detail.replace("in the option `plugins`, or with --plugin.", "in --staticPlugins.")
    error.detail, error.args = detail, (detail,)
    return error

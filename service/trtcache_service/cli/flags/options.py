"""Parsing the flags whose values have a syntax of their own, such as shapes, formats and labels."""

import re
import shlex
from typing import Any

from trtcache.errors import InvalidOptionsError
from trtcache.io_formats import EVERY_TENSOR
from trtcache.request import load_json_object

_SHAPE = re.compile(r"-?[0-9]{1,19}(?:x-?[0-9]{1,19})*")
_SIZES = re.compile(r"[0-9]{1,18}(?:,[0-9]{1,18}){0,2}")


def calibration_flags(
    method: str | None, percentile: float | None, batch_size: int | None, preprocess: str | None
) -> dict[str, Any]:
    recipe = None if preprocess is None else load_json_object(preprocess.encode(errors="replace"), "--preprocess")
    fields = {"method": method, "percentile": percentile, "batch_size": batch_size, "preprocess": recipe}
    return {f"calibration.{name}": value for name, value in fields.items()}


def parse_profiles(shapes: list[str], profiles: list[str]) -> list[dict[str, Any]] | None:
    """All --shape flags make one profile, and each --profile another."""
    first: dict[str, Any] = {}
    for flag in shapes:
        name, bounds = _parse_shape(flag)
        if first.setdefault(name, bounds) is not bounds:
            raise InvalidOptionsError(f"--shape names {name!r} twice. Use --profile for each further profile.")
    others = [load_json_object(text.encode(errors="replace"), "--profile") for text in profiles]
    return ([first] if first else []) + others or None


def _parse_shape(flag: str) -> tuple[str, dict[str, list[int]]]:
    # Split at the last "=", because an input's name can hold any character.
    name, _, text = flag.rpartition("=")
    shapes = text.lower().replace(" ", "").split(",")
    if not name or len(shapes) > 3 or not all(map(_SHAPE.fullmatch, shapes)):
        raise InvalidOptionsError(
            f"--shape {flag!r} is not NAME=SHAPE, NAME=MIN,MAX or NAME=MIN,OPT,MAX. "
            "Write it as input=1x3x224x224,8x3x224x224."
        )
    dims = [[int(size) for size in shape.split("x")] for shape in shapes]
    return name, {"min": dims[0], "opt": dims[len(dims) // 2], "max": dims[-1]}


def parse_dims(flags: list[str]) -> dict[str, list[int]] | None:
    dims: dict[str, list[int]] = {}
    for flag in flags:
        name, _, text = flag.rpartition("=")
        if not name.strip() or not _SIZES.fullmatch(text := text.replace(" ", "")):
            raise InvalidOptionsError(
                f"--dim {flag!r:.200} is not NAME=SIZE, NAME=MIN,MAX or NAME=MIN,OPT,MAX in whole numbers. Write it as "
                "batch=1,1,4."
            )
        sizes = [int(size) for size in text.split(",")]
        if dims.setdefault(name.strip(), sizes) != sizes:
            raise InvalidOptionsError(f"--dim gives {name!r:.200} two ranges. Give one.")
    return dims or None


def dim_flags(dims: dict[str, list[Any]]) -> str:
    """Ranges of named dimensions as they would be typed in a shell."""
    return " ".join("--dim " + shlex.quote(f"{name}={','.join(map(str, sizes))}") for name, sizes in dims.items())


def shape_flags(profile: dict[str, dict[str, list[Any]]]) -> str:
    """A profile as it would be typed in a shell."""
    flags = (f"{name}={','.join('x'.join(map(str, dims)) for dims in it.values())}" for name, it in profile.items())
    return " ".join(f"--shape {shlex.quote(flag)}" for flag in flags)


def parse_formats(flags: list[str], flag_name: str) -> dict[str, str] | None:
    """NAME=FORMAT for one tensor, and a bare FORMAT for all the others."""
    formats: dict[str, str] = {}
    for flag in flags:
        name, _, text = flag.rpartition("=")
        if formats.setdefault(name or EVERY_TENSOR, text) != text:
            raise InvalidOptionsError(f"{flag_name} gives {name or 'all tensors'!r} two formats. Give one.")
    return formats or None


def parse_labels(flags: list[str]) -> dict[str, str]:
    for flag in flags:
        if "=" not in flag:
            raise InvalidOptionsError(f"--label {flag!r} has no value. Write it as NAME=VALUE.")
    return dict(flag.split("=", 1) for flag in flags)


def parse_recipe(text: str | None) -> dict[str, Any] | None:
    from trtcache.request import load_json_object

    return None if text is None else load_json_object(text.encode(errors="surrogateescape"), "--preprocess")

"""The types and memory layouts of an engine's inputs and outputs, written as trtexec does: `fp16:hwc8`."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple

from trtcache.errors import InvalidOptionsError, listed
from trtcache.support.globs import is_glob, match_names

EVERY_TENSOR = "*"
LINEAR = "linear"
LAYOUTS = (
    *(LINEAR, "chw2", "chw4", "chw16", "chw32", "cdhw32"),
    *("hwc", "hwc8", "hwc16", "dhwc", "dhwc8", "dla_linear", "dla_hwc4"),
)
NUMPY_NAMES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"} | {
    name: name for name in ("int8", "uint8", "int32", "int64", "bool")
}
_CASTABLE = ({"float32", "float16", "bfloat16"}, {"int32", "int64"})


class IoFormat(NamedTuple):
    dtype: str | None  # None keeps the model's type.
    layout: str

    @classmethod
    def parse(cls, text: str) -> "IoFormat":
        words = [word.strip() for word in text.lower().split(":")]
        dtype = words.pop(0) if words[0] in NUMPY_NAMES else None
        layout = LINEAR if words in ([], ["chw"]) else ":".join(words)
        if layout not in LAYOUTS:
            raise ValueError(
                f"write a format as TYPE, LAYOUT or TYPE:LAYOUT, with a type from {listed(NUMPY_NAMES)} and a layout "
                f"from {listed(LAYOUTS)}"
            )
        return cls(dtype, layout)

    def __str__(self) -> str:
        return f"{self.dtype}:{self.layout}" if self.dtype else self.layout


def resolve_formats(given: Mapping[str, str], dtypes: Mapping[str, str | None], option: str) -> dict[str, IoFormat]:
    """Return the formats that differ from the model's own, by tensor name. `dtypes` has each tensor's NumPy type."""
    entries = match_names(given, dtypes.keys(), option, "output" if "output" in option else "input")
    resolved = {}
    for name, own in dtypes.items():
        dtype, layout = IoFormat.parse(given[entries[name]] if name in entries else LINEAR)
        if dtype and NUMPY_NAMES[dtype] == own:
            dtype = None
        if dtype and not any({NUMPY_NAMES[dtype], own} <= kind for kind in _CASTABLE):
            raise InvalidOptionsError(
                f"{option} asks for {name!r} in {dtype}, but the model has it in {own or 'no stated type'}. Types "
                "change only among fp32, fp16 and bf16, or between int32 and int64. Use a narrower glob or exact "
                "names, or export the model with that type."
            )
        if dtype or layout != LINEAR:
            resolved[name] = IoFormat(dtype, layout)
    return resolved


def without_needless_entries(given: Mapping[str, str]) -> dict[str, str]:
    """Drop each `linear` entry that cannot be an exception to a glob, for use where the tensors are not known."""
    globs = [name for name, text in given.items() if text != LINEAR and is_glob(name)]

    def may_be_exception(name: str) -> bool:
        if name == EVERY_TENSOR:
            return False
        return any(fnmatchcase(name, glob) or (is_glob(name) and ("*" in glob or "?" in glob)) for glob in globs)

    return {
        name: text
        for name, text in given.items()
        if text != LINEAR or (name != EVERY_TENSOR and may_be_exception(name))
    }

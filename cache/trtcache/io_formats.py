"""The types and memory layouts of an engine's inputs and outputs, written as trtexec does: `fp16:hwc8`."""

import difflib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from trtcache.errors import InvalidOptionsError, listed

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
    if unknown := given.keys() - dtypes.keys() - {EVERY_TENSOR}:
        raise _unknown_tensor(option, min(unknown), list(dtypes))
    resolved = {}
    for name, own in dtypes.items():
        dtype, layout = IoFormat.parse(given.get(name, given.get(EVERY_TENSOR, LINEAR)))
        if dtype and NUMPY_NAMES[dtype] == own:
            dtype = None
        if dtype and not any({NUMPY_NAMES[dtype], own} <= kind for kind in _CASTABLE):
            raise InvalidOptionsError(
                f"{option} asks for {name!r} in {dtype}, but the model has it in {own or 'no stated type'}. Types "
                "change only among fp32, fp16 and bf16, or between int32 and int64. Name the tensors one by one, or "
                "export the model with that type."
            )
        if dtype or layout != LINEAR:
            resolved[name] = IoFormat(dtype, layout)
    return resolved


def _unknown_tensor(option: str, name: str, known: Sequence[str]) -> InvalidOptionsError:
    nearest = difflib.get_close_matches(name[:200], known, n=1)
    return InvalidOptionsError(
        f"{option} names {name!r:.200}, but the model has only {listed(map(repr, known))}."
        + (f" Did you mean {nearest[0]!r}?" if nearest else f" {EVERY_TENSOR!r} stands for them all.")
    )

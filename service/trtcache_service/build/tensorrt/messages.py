"""Reading TensorRT's messages: what they mean, without the source files and assertions around that."""

import re
from collections.abc import Collection, Iterable

import onnx

from trtcache.errors import listed

NO_OPERATOR = "TensorRT has no such operator"
NO_PLUGIN = "TensorRT has no such operator, and none of the loaded plugins provides it"
NO_STANDARD_PLUGIN = "it needs a plugin that this TensorRT does not have"
NO_IMPLEMENTATION = "TensorRT parses it but has no implementation of it"
NO_ATTENTION_KERNEL = "TensorRT has no attention kernel for its types and shapes"
SIZE_FROM_DATA = "the size of its result depends on data, which this TensorRT does not support"
NO_REASON = "TensorRT's parser refuses it, and gives no reason"
# No choice of types, shapes or options changes these.
MISSING_OPERATOR = (NO_OPERATOR, NO_PLUGIN, NO_STANDARD_PLUGIN)

NO_MEMORY = re.compile(r"OutOfMemory|out of memory|bad_alloc|insufficient workspace|increase the workspace", re.I)
BAD_PROFILE = re.compile(r"values for profile \d+ violate|Profile k\w+ values are not self-consistent")
SHAPES_CLASH = re.compile(
    r"(mismatch|incompatible|not compatible|broadcast).*dimension|dimension.*(match|compatible|must be equal)"
    r"|changes? volume|cannot be negative|negative length|out of bounds"
)

_LONGEST = 500
# TensorRT-RTX builds with no GPU, but asks the driver for its last error after any fault, and logs that there is none.
_NO_DRIVER = re.compile(r"catchCudaError.*cudaError 35\b")
_SOURCE_PLACE = re.compile(r" ?In \S+ at /\S+:\d+|\[[\w.]+:+\w+:+ ?\w+\] ")
_CODED = re.compile(r"Error Code \d+: [A-Za-z ]+ \((.*?)\)(?:\n|$)", re.DOTALL)
_PREAMBLE = re.compile(
    r"^Invalid Node - .*(\n|$)|^Assertion failed: .*?: (?=\w)"
    r"|^(MyelinCheckException: .*?|Assertion .*?) failed\. "
)
_LAYER = re.compile(r"^I\w+Layer (.+?): (\1: )?")
_QUOTED = re.compile(r'&& "(.+)"', re.DOTALL)
_NEEDS_PLUGIN = re.compile(r"plugin.*not found|failed to load \w+ plugin", re.IGNORECASE)
_BAD_WEIGHT = re.compile(r"Failed to import initializer: (?!In node)(.+)")
_MEANINGS = {
    "has no runners that implement it": NO_IMPLEMENTATION,
    "Attention operation was not supported by a dedicated kernel": NO_ATTENTION_KERNEL,
    "isInFlight(": SIZE_FROM_DATA,
}
# The parser checks these operators' operands before it looks for their plugins. With no plugin, it would ask for a
# change of type that cannot help.
_PLUGIN_OPERATORS = {"MatMulNBits"}


def causes(errors: Iterable[str]) -> list[str]:
    """The errors of a parse or a build, without the complaint about the driver that follows each."""
    return [error for error in errors if not _NO_DRIVER.search(error)]


def said(errors: Iterable[str]) -> str:
    """What the errors say, as one sentence to quote."""
    return f"{listed(dict.fromkeys(filter(None, map(gist, errors))), '; ') or 'nothing'}."


def gist(message: str) -> str:
    """The message without its error code and source places, on one line, and cut between words if it is long."""
    text = _SOURCE_PLACE.sub("", message).strip()
    if found := _CODED.search(text) or _QUOTED.search(text):
        text = found[1]
    text = " ".join((_PREAMBLE.sub("", text).strip() or text).split()).rstrip(".!")
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST].rpartition(' ')[0] or text[:_LONGEST]} …"


def parse_reason(description: str, name: str, operator: str, plugins: Collection[str]) -> str:
    """Why the parser refuses a node. `plugins` has the names of the registered creators."""
    if description.strip() == "false":
        return NO_OPERATOR
    if operator in _PLUGIN_OPERATORS and not any(operator in plugin for plugin in plugins):
        return NO_STANDARD_PLUGIN
    if _NEEDS_PLUGIN.search(description):
        return NO_STANDARD_PLUGIN if onnx.defs.has(operator) else NO_PLUGIN
    if weight := _BAD_WEIGHT.search(description):
        return f"TensorRT cannot read the weight {weight[1]!r}"
    if description.strip() == f"Invalid Node - {name}":
        return NO_REASON
    return _meaning(description) or gist("\n".join(causes(description.splitlines()))).removeprefix(f"{name}: ")


def build_reason(errors: Iterable[str]) -> str:
    """Why the builder refuses a network."""
    first = next(iter(causes(errors)), "")
    return _meaning(first) or _LAYER.sub("", gist(first)) or "TensorRT's builder gives no reason"


def _meaning(message: str) -> str | None:
    return next((meaning for words, meaning in _MEANINGS.items() if words in message), None)

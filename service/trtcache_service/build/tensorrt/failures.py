"""Turning TensorRT's complaints into errors that name the cause and the remedy."""

import re
from collections.abc import Collection
from typing import Any

from trtcache.errors import (
    BuildFailedError,
    InvalidModelError,
    InvalidOptionsError,
    OutOfMemoryError,
    TargetUnavailableError,
    TrtcacheError,
    UnavailableError,
    UnsupportedOperatorError,
    listed,
)
from trtcache_service.build.tensorrt import messages
from trtcache_service.build.tensorrt.messages import BAD_PROFILE, NO_MEMORY, SHAPES_CLASH, gist, said

_BAD_FORMAT = re.compile(r"allowed TensorFormats|allowed formats|No TensorFormats", re.IGNORECASE)
_NOT_ON_DLA = re.compile(r"not supported on DLA|GPU fallback", re.IGNORECASE)
_MISSING_PARTS = {
    "nvinfer_lean": "builder.version_compatible needs the lean runtime. Install the same version of tensorrt-lean.",
    "builder_resource_win": "Building for Windows needs TensorRT's resource library for it. Install TensorRT from "
    "NVIDIA's tar or Debian packages, with libnvinfer-win-builder-resource.",
}


class NotBuiltError(Exception):
    """TensorRT refused a model, and trial builds may find the cause. `error` is based on its messages alone."""

    def __init__(self, error: TrtcacheError, tensorrt_said: str) -> None:
        super().__init__(error.detail)
        self.error = error
        self.tensorrt_said = tensorrt_said


def parse_failure(parser: Any, plugins: Collection[str]) -> NotBuiltError:
    faults, nodes, is_unsupported = [], [], False
    for error in map(parser.get_error, range(parser.num_errors)):
        name, operator = error.node_name(), error.node_operator()
        reason = messages.parse_reason(error.desc(), name, operator, plugins)
        faults.append(f"the {operator} node {name!r} ({reason})" if operator else f"the model ({reason})")
        if operator:
            nodes.append({"operator": operator, "node": name, "reason": reason})
            is_unsupported |= reason in messages.MISSING_OPERATOR or error.code().name.startswith("UNSUPPORTED")
    cause = f"TensorRT cannot parse {listed(dict.fromkeys(faults), '; ') or 'the model'}."
    if is_unsupported:
        unsupported = UnsupportedOperatorError(f"{cause} Export the model without these nodes.", nodes=nodes[:1000])
        return NotBuiltError(unsupported, cause)
    return NotBuiltError(InvalidModelError(cause), cause)


def build_failure(errors: list[str], warnings: list[str], *, has_profiles: bool) -> NotBuiltError | TrtcacheError:
    """Return a final error if the messages show the cause, and otherwise a NotBuiltError to be diagnosed."""
    errors = messages.causes(errors)
    text, quoted = " ".join(errors), said(errors)
    if _NOT_ON_DLA.search(text):
        return InvalidOptionsError(
            "The DLA cannot run the whole model. Use precision fp16 or int8, and set builder.gpu_fallback. "
            f"TensorRT says: {quoted}"
        )
    for library, advice in _MISSING_PARTS.items():
        if library in text:
            return TargetUnavailableError(f"A part of TensorRT is not installed. {advice} TensorRT says: {quoted}")
    kind: type[TrtcacheError] = BuildFailedError
    cause = "TensorRT could not build the engine."
    # A shortage often ends as "Could not find any implementation", after warnings that tell the truth.
    if NO_MEMORY.search(" ".join(errors + warnings)):
        kind = OutOfMemoryError
        cause = (
            "TensorRT ran out of memory. Raise or remove builder.workspace_mib, lower the profiles' max, or retry "
            "with more memory free."
        )
    # With its dynamic axes still open the model parsed, so shapes that clash now come from a profile.
    elif BAD_PROFILE.search(text) or (has_profiles and SHAPES_CLASH.search(text)):
        kind, cause = InvalidOptionsError, "A profile does not fit the model. Give shapes that the model can run at."
    elif _BAD_FORMAT.search(text):
        kind = InvalidOptionsError
        cause = "A format does not fit its tensor. Most layouts take only fp16 or int8, and three axes or more."
    return NotBuiltError(kind(f"{cause} TensorRT says: {quoted}"), quoted)


def check_settings(errors: list[str]) -> None:
    """TensorRT only logs that it refuses a setting, and would then build without it."""
    if refused := [error for error in errors if "API Usage Error" in error]:
        raise InvalidOptionsError(f"TensorRT refuses the options. Leave out what it names here: {said(refused)}")


def start_error(errors: list[str]) -> TrtcacheError:
    kind = OutOfMemoryError if NO_MEMORY.search(" ".join(errors)) else UnavailableError
    return kind(f"TensorRT cannot start on the GPU. `trtcache doctor` checks this machine. It says: {said(errors)}")


def load_error(what: str, errors: list[str]) -> TrtcacheError:
    if NO_MEMORY.search(" ".join(errors)):
        return OutOfMemoryError(
            f"The GPU's memory ran out, so the new engine {what}. Free some, lower the profiles' max, or set "
            f"builder.weight_streaming. TensorRT says: {said(errors)}"
        )
    return BuildFailedError(f"The new engine {what}: {said(errors)} The build log has the rest.")


def profile_warnings(warnings: list[str]) -> list[str]:
    """Keep the warnings which mean that the engine accepts fewer shapes than its profiles say."""
    return [gist(warning) for warning in dict.fromkeys(warnings) if BAD_PROFILE.search(warning)]

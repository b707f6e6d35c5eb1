"""The target that a part is built for, which is that of the whole model."""

from trtcache.options import TargetOptions
from trtcache.target import Target


def part_target(whole: Target) -> TargetOptions:
    """The options that ask for exactly this target, whichever other targets a machine has."""
    return TargetOptions.model_validate(whole.model_dump(include=set(TargetOptions.model_fields), exclude_none=True))

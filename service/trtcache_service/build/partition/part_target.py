"""The target that a part is built for, which is that of the whole model."""

from trtcache.options import TargetOptions
from trtcache.target import Target


def part_target(whole: Target) -> TargetOptions:
    """Returns the target options that select exactly the whole model's target, so that every part is built for it."""
    return TargetOptions.model_validate(whole.model_dump(include=set(TargetOptions.model_fields), exclude_none=True))

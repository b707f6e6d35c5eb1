"""The version of this package."""

from functools import cache
from importlib.metadata import version


@cache
def own_version() -> str:
    return version("trtcache")

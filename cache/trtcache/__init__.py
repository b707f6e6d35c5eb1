"""The keys and the store of a TensorRT engine cache, and the client of its service."""

from importlib import import_module
from typing import TYPE_CHECKING

from trtcache.errors import TrtcacheError

if TYPE_CHECKING:
    from trtcache.client.client import Client
    from trtcache.client.files import Transfer
    from trtcache.client.submission import Submission
    from trtcache.options import Options
    from trtcache.record import Progress, Record

__all__ = ["Client", "Options", "Progress", "Record", "Submission", "Transfer", "TrtcacheError"]

# These load on first use, because every command imports this package and many need neither httpx nor pydantic.
_MODULES = {
    "Client": "client.client",
    "Options": "options",
    "Progress": "record",
    "Record": "record",
    "Submission": "client.submission",
    "Transfer": "client.files",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'trtcache' has no attribute {name!r}")
    return getattr(import_module(f"trtcache.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__

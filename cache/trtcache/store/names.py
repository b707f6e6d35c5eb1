"""Keys, and the names of the files that are stored under a key."""

import re

from trtcache.errors import NotFoundError

MANIFEST = "manifest.json"
MANIFEST_BACKUP = "manifest.json.bak"
BUILD_LOG = "build.log"
MODEL_NAME = "model.onnx"
DATA_NAME = "model.onnx.data"
# When no info file was asked for, the last line of the build log holds the engine info, after this mark.
INFO_MARK = b"engine info: "

_HEX_KEY = re.compile(r"[0-9a-f]{64}")


def engine_name(key: str) -> str:
    return f"trt_serialized_{key}.engine"


def info_name(key: str) -> str:
    return f"engine_info_{key}.json"


def table_name(key: str) -> str:
    return f"trt_calib_{key}.cache"


def part_name(index: int, role: str) -> str:
    return f"part-{index}.{role}"


def info_in_log(log: bytes) -> bytes | None:
    _, mark, info = log.rpartition(b"\n" + INFO_MARK)
    return info if mark else None


def is_key(text: object) -> bool:
    return isinstance(text, str) and _HEX_KEY.fullmatch(text) is not None


def checked_key(key: str) -> str:
    """Refuse text that is not a key. Every key passes through here before it becomes part of a path."""
    if not is_key(key):
        raise NotFoundError(f"{key!r:.100} is not a key. A key is 64 hex digits, as in the record of a build.")
    return key


def blob_key(digest: str) -> str:
    """The key under which the upload with this `sha256:` digest is stored."""
    return checked_key(digest.removeprefix("sha256:"))


def unknown_key(key: str) -> NotFoundError:
    return NotFoundError(f"There is no engine {key}. Send its request to build it.", remedy="build")

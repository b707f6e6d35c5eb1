"""Reading the backend and the version from the header of an engine file, without TensorRT."""

import os
import struct
from pathlib import Path

from pydantic import BaseModel, Field

from trtcache.capabilities import CLASSIC, RTX
from trtcache.errors import InvalidModelError

_BACKENDS = {b"ftrt": CLASSIC, b"vtrt": RTX, b"ptrt": CLASSIC}
_HEADER = struct.Struct("<4s12xQ4B")  # magic; size; major, minor, patch and build


class PlanHeader(BaseModel):
    backend: str
    version: str | None = Field(
        description="The TensorRT version. Null before TensorRT 10, which had a different header."
    )
    offset: int = Field(description="Where the plan starts in the file.")
    stated_size: int | None = Field(None, exclude=True, description="The plan's size by its header, if it has one.")
    warnings: list[str] = []


def read_plan_header(path: Path) -> PlanHeader:
    warnings = []
    with path.open("rb") as file:
        size, offset = os.fstat(file.fileno()).st_size, 0
        start = file.read(_HEADER.size)
        if start[:4] not in _BACKENDS and start[4:5] == b"{":
            offset = file.seek(4 + int.from_bytes(start[:4], "little"))
            start = file.read(_HEADER.size)
            warnings.append(
                f"{offset:,} bytes of JSON come before the plan, as Ultralytics writes it. TensorRT itself loads the "
                "file only without them."
            )
    if start[:4] not in _BACKENDS or len(start) < _HEADER.size:
        raise InvalidModelError(
            f"{str(path)!r} is not a TensorRT plan, which begins with ftrt, vtrt or ptrt and has a header of "
            f"{_HEADER.size} bytes. Give an engine's file; `trtcache key` takes a model."
        )
    magic, stated_size, *numbers = _HEADER.unpack(start)
    if magic == b"ptrt":
        warnings.append("It is a plan from before TensorRT 10, or a timing cache. Their version cannot be read.")
        return PlanHeader(backend=CLASSIC, version=None, offset=offset, warnings=warnings)
    if stated_size > size - offset:
        warnings.append(f"It is cut short: the header gives {stated_size:,} bytes, and there are {size - offset:,}.")
    version = ".".join(map(str, numbers))
    return PlanHeader(
        backend=_BACKENDS[magic], version=version, offset=offset, stated_size=stated_size, warnings=warnings
    )

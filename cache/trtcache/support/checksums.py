"""Digests of files, and JSON files that carry their own checksum."""

import errno
import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict


class DamagedError(Exception):
    """A stored file differs from what was written."""


class UnknownFormatError(DamagedError):
    """A stored file is intact, but a newer trtcache wrote it. Readers treat it as absent and leave it in place."""


@contextmanager
def unreadable_as_damaged() -> Iterator[None]:
    """Raise DamagedError for a bad sector, wrong permissions or a folder in place of a file.

    Such a fault may be temporary, so use this only where the file is skipped, or replaced by a sound copy.
    """
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EIO, errno.EACCES, errno.EISDIR, errno.ENOTDIR):
            raise
        raise DamagedError(f"it cannot be read: {error.strerror}") from error


class FileDigest(BaseModel):
    model_config = ConfigDict(frozen=True)

    size: int
    sha256: str

    @classmethod
    def of_bytes(cls, data: bytes) -> Self:
        return cls(size=len(data), sha256=hashlib.sha256(data).hexdigest())

    @classmethod
    def of_file(cls, path: Path) -> Self:
        with path.open("rb") as file:
            return cls(sha256=hashlib.file_digest(file, "sha256").hexdigest(), size=file.tell())


class ChecksummedModel(BaseModel):
    """A model that is stored as JSON with a checksum, so that a flipped byte is noticed and not read as a value."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    def dump(self) -> bytes:
        members = self.model_dump(mode="json")
        return json.dumps(members | {"checksum": _checksum(members)}, indent=1).encode() + b"\n"

    @classmethod
    def load(cls, data: bytes) -> Self:
        try:
            members = json.loads(data)
            if members.pop("checksum") != _checksum(members):
                raise ValueError("wrong checksum")
        except (ValueError, KeyError, AttributeError, TypeError, RecursionError) as error:
            raise DamagedError("it does not parse or does not match its checksum") from error
        try:
            return cls.model_validate(members)
        except ValueError as error:
            raise UnknownFormatError("a newer trtcache wrote it") from error


def canonical_json(value: object) -> bytes:
    """JSON with sorted names and no spaces, so that equal values give equal bytes."""
    return json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False).encode()


def _checksum(members: object) -> str:
    return hashlib.sha256(canonical_json(members)).hexdigest()

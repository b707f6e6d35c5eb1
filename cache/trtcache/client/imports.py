"""Sending a plan or an archive to a server, and checking an archive that came from one."""

import hashlib
import io
import math
import tarfile
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import httpx

from trtcache.client.files import OnProgress, StrPath, Transfer, existing_file, file_sha256
from trtcache.client.transport import RetryPolicy, Transport, with_retries
from trtcache.errors import DigestMismatchError, InvalidOptionsError
from trtcache.imports import PlanDescription, check_plan, is_archive
from trtcache.request import validate


class _ReportingFile(io.FileIO):
    def __init__(self, path: Path, progress: OnProgress) -> None:
        super().__init__(path)
        self._progress, self._name, self._size = progress, path.name, path.stat().st_size

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(-1 if size is None else size)
        self._progress(Transfer("upload", self._name, self.tell(), self._size))
        return data


def checked_import(
    path: StrPath,
    target: Mapping[str, Any],
    precision: str | None,
    labels: Mapping[str, str] | None,
    info: StrPath | None,
    calibration_table: StrPath | None,
) -> tuple[PlanDescription, dict[str, Path]]:
    """Check the arguments of `import_engine` before anything is sent. Returns the files by their parts' names."""
    description = validate(
        PlanDescription, {"target": dict(target), "precision": precision, "labels": dict(labels or {})}
    )
    given = {"engine": path, "info": info, "calibration_table": calibration_table}
    files = {part: existing_file(Path(it), f"The {part}") for part, it in given.items() if it is not None}
    if is_archive(files["engine"]):
        raise InvalidOptionsError(f"{str(path)!r} is an archive, and not a plan. Call import_archive.")
    check_plan(files["engine"], files["engine"].name, description.target)
    return description, files


def post_import(
    transport: Transport, policy: RetryPolicy, files: Mapping[str, Path], texts: Mapping[str, str], progress: OnProgress
) -> httpx.Response:
    """Post the form. Importing the same file twice changes nothing, so a lost answer is simply asked for again."""
    policy = replace(policy, read_timeout=math.inf)  # The server hashes and stores a large archive before it answers.
    # The digest lets the server notice a plan that was changed on its way. An archive holds its own digests.
    texts = {**texts, **({"sha256": file_sha256(files["engine"])} if "engine" in files else {})}

    def attempt() -> httpx.Response:
        with ExitStack() as stack:
            parts = {
                part: (path.name.encode(errors="replace").decode(), stack.enter_context(_ReportingFile(path, progress)))
                for part, path in files.items()
            }
            with transport.stream("POST", "/imports", policy, data=texts, files=parts) as response:
                response.read()
                return response

    return with_retries(attempt, policy)


def check_archive(file: BinaryIO) -> None:
    """Check each blob against its name now, so that damage is not first noticed at the other site."""
    file.seek(0)
    try:
        with tarfile.open(fileobj=file, mode="r:") as tar:
            blobs = [(it.name, tar.extractfile(it)) for it in tar if it.name.startswith("blobs/") and it.isfile()]
            if blobs and all(
                isinstance(blob, io.BufferedReader) and name.endswith(hashlib.file_digest(blob, "sha256").hexdigest())
                for name, blob in blobs
            ):
                return
    except tarfile.TarError:
        pass
    raise DigestMismatchError("The archive does not match its digests. Check any proxy on the way, and ask again.")

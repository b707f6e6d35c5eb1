"""Submitting a request whose files lie on this machine, but outside the store."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TypeVar

from trtcache.errors import BlobMissingError, DigestMismatchError
from trtcache.request import BuildRequest
from trtcache.store.operations.uploads import Upload
from trtcache.store.store import Store

_Answer = TypeVar("_Answer")
Submit = Callable[[BuildRequest, Mapping[str, Upload]], _Answer]


def submit_files(
    store: Store, submit: Submit[_Answer], request: BuildRequest, paths: Callable[[], Mapping[str, Path]]
) -> _Answer:
    """Submit by digest first, so that a hit copies nothing. `paths` is called only if the store lacks some files."""
    try:
        return submit(request, {})
    except BlobMissingError as error:
        missing: list[str] = error.extra["missing"]
    files = paths()
    with ExitStack() as stack:
        room = stack.enter_context(closing(store.uploads.reserve()))
        room.grow_to(sum(files[digest].stat().st_size for digest in missing))
        uploads = {digest: stack.enter_context(closing(store.uploads.begin())) for digest in missing}
        for digest, upload in uploads.items():
            upload.copy_from(files[digest])
            if upload.finish() != digest:
                raise DigestMismatchError(f"{str(files[digest])!r} changed while it was read. Try again.")
        return submit(request, uploads)


def with_files_stored(store: Store, work: Callable[[], _Answer], files: Mapping[str, Path]) -> _Answer:
    """Call `work`, and whenever it misses some of these files, store them and call it again."""
    left = dict(files)
    while True:
        try:
            return work()
        except BlobMissingError as error:
            if not (missing := left.keys() & set(error.extra["missing"])):
                raise
        for digest in missing:
            with closing(store.uploads.reserve()) as room, closing(store.uploads.begin()) as upload:
                room.grow_to((path := left.pop(digest)).stat().st_size)
                upload.copy_from(path)
                if upload.finish() != digest:
                    raise DigestMismatchError(f"{str(path)!r} changed while it was read. Try again.")
                store.uploads.put(upload)

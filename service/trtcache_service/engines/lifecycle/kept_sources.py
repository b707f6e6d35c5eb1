"""Getting an entry's request back from its source."""

from trtcache.errors import SourceNotKeptError
from trtcache.request import BuildRequest, validate
from trtcache.store.manifests import EngineManifest
from trtcache.store.store import Store


def source_request(entry: EngineManifest) -> BuildRequest:
    """The request that built an entry, or its substitute. Its files may be gone."""
    if entry.source is None:
        raise SourceNotKeptError(
            f"The engine {entry.key} was built by trtcache 0.1, which recorded no source. Repeat its build request "
            "with its files; that builds nothing.",
            key=entry.key,
        )
    if entry.source.imported:
        raise SourceNotKeptError(
            f"The engine {entry.key} was imported, so the cache does not have its model. Build it from the model.",
            key=entry.key,
        )
    return validate(BuildRequest, entry.source.in_use.request)


def kept_request(store: Store, entry: EngineManifest) -> BuildRequest:
    """As `source_request`, provided that the store has all its files."""
    request = source_request(entry)
    if missing := [digest for digest in request.digests() if not store.uploads.touch(digest)]:
        raise files_gone(entry, missing)
    return request


def files_gone(entry: EngineManifest, missing: list[str]) -> SourceNotKeptError:
    name = entry.source and entry.source.names.get("model")
    return SourceNotKeptError(
        f"The cache no longer has the files that built {entry.key}{f' ({name})' if name else ''}. Repeat its build "
        "request, with those files or a re-export of them, while the engine is pinned or in an alias; that builds "
        "nothing.",
        key=entry.key,
        missing=missing,
    )

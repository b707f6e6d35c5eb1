"""Remembering what each model was found to be, so that a hit never opens the model."""

import hashlib

from trtcache.graph.summary import SCHEME, ModelSummary, Selection
from trtcache.request import BuildRequest
from trtcache.store.index import Index
from trtcache.support.checksums import ChecksummedModel, DamagedError, canonical_json

# Raise it when a summary gains a member, or a check that a valid model can fail. Each hit by digest then needs its
# model again, which may have been evicted. A worker runs every check whatever is remembered.
_VERSION = 2
_VERSION_WITH_TABLE = 3  # A supplied calibration table has checks of its own.


class _Memo(ChecksummedModel):
    identity: str
    summary: ModelSummary
    selection: Selection


class Summaries:
    def __init__(self, index: Index) -> None:
        self._index = index

    def get(self, request: BuildRequest) -> tuple[ModelSummary, Selection] | None:
        identity = identity_of(request)
        try:
            memo = _Memo.load(self._index.recall(identity) or b"")
        except DamagedError:
            return None
        return (memo.summary, memo.selection) if memo.identity == identity else None

    def put(self, request: BuildRequest, summary: ModelSummary, selection: Selection) -> None:
        identity = identity_of(request)
        self._index.remember(identity, _Memo(identity=identity, summary=summary, selection=selection).dump())

    def forget(self, request: BuildRequest) -> None:
        self._index.remember(identity_of(request), b"")


def identity_of(request: BuildRequest) -> str:
    # The model's digest is not enough: two fine-tunes can have the same .onnx file.
    files = [request.model, request.external_data]
    version = _VERSION_WITH_TABLE if request.selectors()[0] else _VERSION
    parts = [SCHEME, version, files, request.selectors(), request.options.partition]
    return hashlib.sha256(canonical_json(parts)).hexdigest()

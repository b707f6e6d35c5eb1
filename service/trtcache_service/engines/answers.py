"""Serialized answers in the store's in-memory cache: hits, records, resolved aliases and engine infos.

Recalling one takes a few `stat` calls, so the server does it on its event loop, without a thread. An answer is
dropped when any file that it was computed from changes, when its alias moves, or when the builders change.
"""

import time
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from trtcache.store.store import Store
from trtcache.support.file_state import Watch
from trtcache_service.jobs.interface import Builders

MAX_BODY_BYTES = 1 << 20


class Answer(NamedTuple):
    key: str
    body: bytes
    headers: Sequence[tuple[bytes, bytes]]
    saved_seconds: float | None = None  # Only a hit has this. It is counted each time the answer is given.
    builders: object = None  # For a hit, this is the builders' version under which the key was computed.
    inputs: Sequence[str] = ()  # For a hit, these are the request's files, which may become the entry's source.
    alias: tuple[str, int] | None = None  # For a resolved alias, these are its name and its revision's number.


class Answers:
    def __init__(self, store: Store, builders: Builders) -> None:
        self._store = store
        self._builders = builders

    def recall(self, question: Hashable) -> Answer | None:
        """The answer to a question, if it is known and still right. This never blocks on a lock or the network."""
        answer: Answer | None = self._store.memory.recall(question)
        if answer is None:
            return None
        if answer.alias and self._store.references.known_revision(answer.alias[0]) != answer.alias[1]:
            return None
        if answer.saved_seconds is not None:
            if self._builders.version() is not answer.builders:
                return None
            self._store.usage.count_hit(answer.key, answer.saved_seconds)
        return answer

    def begin(self) -> "PendingAnswer":
        """Call this before computing an answer, so that a change during the computation is noticed."""
        return PendingAnswer(self._store, self._builders)


class PendingAnswer:
    def __init__(self, store: Store, builders: Builders) -> None:
        self._store = store
        self._builders = builders
        self._started = time.time_ns()
        self._version = builders.version()

    def remember(self, question: Hashable, question_bytes: int, answer: Answer, files: Iterable[str] = ()) -> None:
        """Keep an answer about a built and kept engine. `files` names further files of its entry that it depends on."""
        store = self._store
        manifest = store.entries.manifest(answer.key) if len(answer.body) <= MAX_BODY_BYTES else None
        if manifest is None or manifest.engine is None or not manifest.keeps_engine or store.jobs.exists(answer.key):
            return
        if not store.entries.has_all_for_record(manifest):
            return
        paths = store.entries.dependency_paths(manifest, files)
        digests = manifest.source.digests if manifest.source else []
        if manifest.source is None or not store.sources.is_kept(manifest.source):
            paths += store.sources.dependency_paths([*digests, *answer.inputs])
        elif not store.has_bucket:
            paths += store.sources.dependency_paths(digests)
        if answer.saved_seconds is not None:
            answer = answer._replace(builders=self._version)
            paths += self._builders.watched_paths(manifest.spec.plugins)
        else:  # A part's record names its models. A model that comes later touches the part's manifest.
            paths += [store.entries.manifest_path(it.key) for it in store.entries.models_with_part(answer.key)]
        if answer.alias:
            paths += store.references.dependency_paths(*answer.alias)
        store.memory.remember(question, answer, Watch.since(self._started, paths), question_bytes + len(answer.body))

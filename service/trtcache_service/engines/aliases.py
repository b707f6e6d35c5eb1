"""Moving and resolving aliases."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, Literal

from trtcache.aliases import MAX_ENGINES, Alias, AliasedEngine, Node, Revision, alias_name, choose_engine
from trtcache.errors import (
    InvalidOptionsError,
    NotFoundError,
    NotReadyError,
    PreconditionFailedError,
    UnavailableError,
)
from trtcache.precisions import min_compute_capability
from trtcache.record import Record
from trtcache.store.entries import keeps_engine
from trtcache.store.store import Store
from trtcache_service.engines.records import entry_record

Expected = int | Literal["present", "absent"] | None  # the revision that the caller has seen; None is any state

_MAX_HISTORY = 1000  # in one answer


class AliasService:
    def __init__(self, store: Store, read_record: Callable[[str], Record]) -> None:
        self._store = store
        self._stored = store.aliases
        self._read_record = read_record

    def all(self) -> list[Alias]:
        """A damaged alias is listed too, marked as such."""
        newest = ((name, self._stored.read(name, number)) for name, number in sorted(self._stored.newest().items()))
        return [Alias(name=name, **vars(self._completed(it))) for name, it in newest if it.engines or it.damaged]

    def get(self, name: str) -> Alias:
        numbers = self._stored.revisions(name := alias_name(name))[: _MAX_HISTORY + 1]
        revisions = [self._stored.read(name, number) for number in numbers]
        if not revisions or not (revisions[0].engines or revisions[0].damaged):
            raise _unknown(name)
        current, *history = map(self._completed, revisions)
        return Alias(**vars(current), name=name, history=history)

    def resolve(self, name: str, node: Node) -> tuple[Record, int]:
        """The record of the engine that loads on the node, and the alias's revision."""
        current = self._completed(self._current(name := alias_name(name)))
        return self._record(choose_engine(name, current.engines, node).key), current.revision

    def set(self, name: str, keys: Sequence[str], expected: Expected = None) -> tuple[Alias, bool]:
        """Also returns whether the alias is new."""
        if not 0 < len(keys) <= MAX_ENGINES:
            raise InvalidOptionsError(f"An alias takes 1 to {MAX_ENGINES} keys, not {len(keys)}. DELETE removes one.")
        was_absent = self._move(name := alias_name(name), expected, lambda _: keys)
        return self.get(name), was_absent

    def roll_back(self, name: str, to: int | None = None, expected: Expected = None) -> Alias:
        """A new revision with the engines of an earlier one: by default, of the last that had any."""

        def earlier_keys(newest: int) -> list[str]:
            numbers = [it for it in self._stored.revisions(name) if (it < newest if to is None else it == to)]
            for revision in (self._stored.read(name, number) for number in numbers):
                if revision.engines:
                    return revision.keys
            wanted = "earlier revision" if to is None else f"revision {to}"
            raise NotFoundError(f"The alias {name} has no {wanted} with engines. Its history lists what it has.")

        self._move(name := alias_name(name), expected, earlier_keys)
        return self.get(name)

    def delete(self, name: str, expected: Expected = None) -> None:
        """Its history stays, so that a rollback can bring it back and no ETag is used twice."""
        with suppress(UnavailableError):  # a damaged one can be deleted
            self._current(name := alias_name(name))
        self._move(alias_name(name), expected, lambda _: [])

    def _move(self, name: str, expected: Expected, keys_after: Callable[[int], Sequence[str]]) -> bool:
        with self._store.locks.space():  # nothing is evicted or deleted between the check and the move
            while True:
                newest = max(self._stored.revisions(name), default=0)
                old = self._stored.read(name, newest) if newest else None
                is_absent = old is None or not (old.engines or old.damaged)
                if expected not in ((None, "absent") if is_absent else (None, "present", newest)):
                    state = "does not exist" if is_absent else f"is at revision {newest}"
                    raise PreconditionFailedError(f"The alias {name} {state}. Look at it again before you move it.")
                engines = self._engines(keys_after(newest))
                new = Revision(revision=newest + 1, engines=engines, updated_at=datetime.now(UTC))
                # A repeated request adds no revision, so that a rollback still goes to what was there before.
                if (old and not old.damaged and old.keys == new.keys) or self._stored.add(name, new):
                    return is_absent

    def _engines(self, keys: Sequence[str]) -> list[AliasedEngine]:
        by_target: dict[str, AliasedEngine] = {}
        for record in map(self._record, sorted({key.strip().lower() for key in keys})):
            if record.status != "ready" or record.engine is None or not record.engine.kept:
                state = record.status if record.status != "ready" else "in parts" if record.parts else "not kept"
                raise NotReadyError(f"The engine {record.key} is {state}. An alias takes built engines that are kept.")
            is_portable = record.key_parts["options"].get("builder", {}).get("version_compatible", False)
            engine = AliasedEngine(
                key=record.key,
                target=record.target,
                version_compatible=is_portable,
                **self._needs(record.key),
            )
            # For the default GPUs, an FP8 engine and an FP16 one have one target, but load in different places.
            gpus = [] if record.target.compute_capability else engine.default_capabilities
            if (other := by_target.setdefault(f"{record.target.model_dump_json()} {gpus}", engine)) is not engine:
                raise InvalidOptionsError(
                    f"{other.key} and {engine.key} are both for {engine.describe()}. An alias names one engine for "
                    "each target; give the other an alias of its own."
                )
        return list(by_target.values())

    def _record(self, key: str) -> Record:
        """The entry's, even while a job saves the key's model or after that has failed."""
        entry = self._store.whole_entry(key)
        return entry_record(self._store, entry) if entry and keeps_engine(entry) else self._read_record(key)

    def _current(self, name: str) -> Revision:
        if (current := self._stored.current(name)) is None:
            raise _unknown(name)
        return current

    def _completed(self, revision: Revision) -> Revision:
        """The revisions of an older trtcache lack what `_needs` gives."""
        engines = [
            it if "min_compute_capability" in it.model_fields_set else it.model_copy(update=self._needs(it.key))
            for it in revision.engines
        ]
        return Revision(**{name: getattr(revision, name) for name in Revision.model_fields} | {"engines": engines})

    def _needs(self, key: str) -> dict[str, Any]:
        """What an engine needs of a node beyond its target."""
        if (entry := self._store.entries.manifest(key)) is None:
            return {}
        lowest = min_compute_capability(entry.spec.engine_target.backend, self._store.number_types(entry))
        return {"min_compute_capability": lowest, "embeds_plugins": entry.spec.embeds_plugins}


def _unknown(name: str) -> NotFoundError:
    return NotFoundError(f"There is no alias {name}. GET /aliases lists them, and PUT makes one.")

"""Moving and resolving aliases."""

from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import Any

from trtcache.aliases import MAX_ENGINES, Alias, AliasedEngine, Node, Revision, alias_name, choose_engine
from trtcache.errors import (
    InvalidOptionsError,
    NotFoundError,
    NotReadyError,
    UnavailableError,
)
from trtcache.precisions import min_compute_capability
from trtcache.record import Record
from trtcache.store.operations.references import ExpectedState
from trtcache.store.store import Store
from trtcache_service.engines.records import entry_record

_MAX_HISTORY = 1000  # One answer has at most this many earlier revisions.


class AliasService:
    def __init__(self, store: Store, read_record: Callable[[str], Record]) -> None:
        self._store = store
        self._references = store.references
        self._read_record = read_record

    def all(self) -> list[Alias]:
        """Every alias, without its history. A damaged alias is listed too, and marked as damaged."""
        newest = sorted(self._references.aliases().items())
        return [Alias(name=name, **vars(self._completed(it))) for name, it in newest if it.engines or it.damaged]

    def get(self, name: str) -> Alias:
        numbers = self._references.revision_numbers(name := alias_name(name))[: _MAX_HISTORY + 1]
        revisions = self._references.revisions(name, numbers)
        if not revisions or not (revisions[0].engines or revisions[0].damaged):
            raise _unknown(name)
        current, *history = map(self._completed, revisions)
        return Alias(**vars(current), name=name, history=history)

    def resolve(self, name: str, node: Node) -> tuple[Record, int]:
        """The record of the alias's engine that loads on a node, and the number of the alias's revision."""
        current = self._completed(self._current(name := alias_name(name)))
        return self._record(choose_engine(name, current.engines, node).key), current.revision

    def set(self, name: str, keys: Sequence[str], expected: ExpectedState = None) -> tuple[Alias, bool]:
        """Point an alias at these engines. Returns the alias, and whether it is new."""
        if not 0 < len(keys) <= MAX_ENGINES:
            raise InvalidOptionsError(
                f"An alias takes 1 to {MAX_ENGINES} keys, not {len(keys)}. To remove an alias, delete it."
            )
        was_absent = self._move(name := alias_name(name), expected, lambda _: keys)
        return self.get(name), was_absent

    def roll_back(self, name: str, to: int | None = None, expected: ExpectedState = None) -> Alias:
        """Add a revision with the engines of revision `to`. The default is the last earlier one that had engines."""

        def earlier_keys(newest: int) -> list[str]:
            for number in self._references.revision_numbers(name):
                is_wanted = number < newest if to is None else number == to
                if is_wanted and (keys := self._references.revisions(name, [number])[0].keys):
                    return keys
            wanted = "earlier revision" if to is None else f"revision {to}"
            raise NotFoundError(f"The alias {name} has no {wanted} with engines. Its history lists what it has.")

        self._move(name := alias_name(name), expected, earlier_keys)
        return self.get(name)

    def delete(self, name: str, expected: ExpectedState = None) -> None:
        """Add a revision with no engines. The history stays, so a rollback can restore the alias."""
        newest = self._references.newest_revision(name := alias_name(name))
        if newest is None or not (newest.engines or newest.damaged):
            raise _unknown(name)
        self._move(name, expected, lambda _: [])

    def _move(self, name: str, expected: ExpectedState, keys_after: Callable[[int], Sequence[str]]) -> bool:
        def next_revision(number: int) -> Revision:
            return Revision(
                revision=number, engines=self._engines(keys_after(number - 1)), updated_at=datetime.now(UTC)
            )

        return self._references.move_alias(name, expected, next_revision)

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
        """The record of a key's entry, even if the key also has a job that saves its model."""
        entry = self._store.entries.get(key)
        return entry_record(self._store, entry) if entry and entry.keeps_engine else self._read_record(key)

    def _current(self, name: str) -> Revision:
        """An older revision never replaces a damaged one, because it would name a wrong engine."""
        if (current := self._references.newest_revision(name)) and current.damaged:
            raise UnavailableError(
                f"Revision {current.revision} of the alias {name} is damaged. Set the alias again, or roll it back."
            )
        if current is None or not current.engines:
            raise _unknown(name)
        return current

    def _completed(self, revision: Revision) -> Revision:
        """Add the members that the revisions of an older trtcache lack."""
        engines = [
            it if "min_compute_capability" in it.model_fields_set else it.model_copy(update=self._needs(it.key))
            for it in revision.engines
        ]
        return Revision(**{name: getattr(revision, name) for name in Revision.model_fields} | {"engines": engines})

    def _needs(self, key: str) -> dict[str, Any]:
        """What an engine needs of a node beyond its target."""
        if (entry := self._store.entries.manifest(key)) is None:
            return {}
        lowest = min_compute_capability(entry.spec.engine_target.backend, self._store.entries.number_types(entry))
        return {"min_compute_capability": lowest, "embeds_plugins": entry.spec.embeds_plugins}


def _unknown(name: str) -> NotFoundError:
    return NotFoundError(f"There is no alias {name}. List the aliases, or set this one.", remedy="list_aliases")

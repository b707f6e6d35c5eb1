"""Moving and resolving aliases."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any, Protocol

from trtcache.aliases import (
    MAX_ENGINES,
    MAX_MEMBERS,
    MAX_MESSAGE_LENGTH,
    WHOLE,
    Alias,
    AliasedEngine,
    AliasedPart,
    AliasKeys,
    Node,
    Revision,
    alias_name,
    choose_engine,
    digest_of_parts,
    member_name,
)
from trtcache.errors import (
    InvalidOptionsError,
    NotFoundError,
    NotReadyError,
    TargetUnavailableError,
    UnavailableError,
    listed,
)
from trtcache.parts import Part
from trtcache.precisions import engine_precision, min_compute_capability
from trtcache.record import AliasMember, Record
from trtcache.store.index.listing import model_name
from trtcache.store.names import part_name
from trtcache.store.operations.references import ExpectedState
from trtcache.store.store import Store
from trtcache_service.engines.aliases.interfaces import dropped_targets, revision_changes
from trtcache_service.engines.files import Files
from trtcache_service.engines.records import entry_record
from trtcache_service.jobs.queueing import current_actor
from trtcache_service.tokens import require_alias_right

_MAX_HISTORY = 1000  # One answer has at most this many earlier revisions.
KeysByMember = dict[str, list[str]]


class RevisionSigner(Protocol):
    def attest_revision(self, name: str, revision: Revision) -> bytes | None: ...

    def revision_warnings(self, name: str, revision: Revision) -> list[str]: ...


class AliasService:
    def __init__(
        self, store: Store, files: Files, read_record: Callable[[str], Record], signer: RevisionSigner
    ) -> None:
        self._signer = signer
        self._store = store
        self._references = store.references
        self._files = files
        self._read_record = read_record

    def all(self, *, deleted: bool = False) -> list[Alias]:
        """Every alias, without its history. A damaged alias is listed too, and marked as damaged."""
        newest = sorted(self._references.aliases().items())
        return [Alias(name=name, **vars(self._completed(it))) for name, it in newest if deleted or not it.is_deletion]

    def get(self, name: str, *, deleted: bool = False) -> Alias:
        numbers = self._references.revision_numbers(name := alias_name(name))[: _MAX_HISTORY + 1]
        revisions = self._references.revisions(name, numbers)
        if not revisions or (revisions[0].is_deletion and not deleted):
            raise _unknown(name)
        current, *history = map(self._completed, revisions)
        return Alias(**vars(current), name=name, history=history)

    def newest(self, name: str) -> Revision | None:
        """The newest revision, even if it is a deletion or is damaged."""
        return (newest := self._references.newest_revision(name)) and self._completed(newest)

    def revisions_with(self, key: str, depth: int) -> list[tuple[str, int]]:
        """The revisions that need an engine, among each alias's newest and the `depth` revisions before it."""
        found = []
        for name in sorted(self._references.aliases()):
            revisions = self._references.revisions(name, self._references.revision_numbers(name)[: depth + 1])
            found += [(name, it.revision) for it in revisions if key in it.keys_with_parts]
        return found

    def current(self, name: str) -> Revision:
        """The newest revision. An older one never replaces a damaged one, because it would name a wrong engine."""
        if (current := self._references.newest_revision(name)) and current.damaged:
            remedy = "Set the alias again, or roll it back." if current.revision > 1 else "Set the alias again."
            raise UnavailableError(f"Revision {current.revision} of the alias {name} is damaged. {remedy}")
        if current is None or current.is_deletion:
            raise _unknown(name)
        return self._completed(current)

    def resolve(self, name: str, node: Node, member: str | None = None) -> tuple[Record, int]:
        """The record of the alias's engine that loads on a node, and the number of the alias's revision."""
        current = self.current(name := alias_name(name))
        member = WHOLE if member is None else member_name(member)
        if (engines := current.by_member.get(member)) is None:
            raise _other_members(name, member, list(current.members))
        record = self._record(choose_engine(f"{name} ({member})" if member else name, engines, node).key)
        if member:
            place = AliasMember(name=name, revision=current.revision, member=member, members=list(current.members))
            record = record.model_copy(update={"alias": place})
        return record, current.revision

    def set(
        self, name: str, keys: AliasKeys, expected: ExpectedState = None, message: str | None = None
    ) -> tuple[Alias, bool]:
        """Point an alias at these engines, or each of its members at its own.

        Returns the alias and whether it is new.
        """
        require_alias_right(name := alias_name(name))
        by_member = keys_by_member(keys)
        was_absent, warnings = self.move(name, lambda _: by_member, expected, message)
        return self._moved(name, warnings), was_absent

    def roll_back(
        self, name: str, to: int | None = None, expected: ExpectedState = None, message: str | None = None
    ) -> Alias:
        """Add a revision with the engines of revision `to`. The default is the last earlier one that had engines."""
        restored: list[Revision] = []
        notes: list[str] = []

        def earlier_keys(newest: int) -> KeysByMember:
            notes.clear()
            for number in self._references.revision_numbers(name):
                if not (number < newest if to is None else number == to):
                    continue
                revision, present = map(self._completed, self._references.revisions(name, [number, newest]))
                if revision.damaged:
                    notes.append(f"Revision {number} is damaged, so the rollback went further back.")
                elif revision.by_member:
                    self._require_entries(name, revision)
                    restored[:] = [revision]
                    notes.extend(dropped_targets(present, revision))
                    return keys_in(revision)
            wanted = "earlier revision" if to is None else f"revision {to}"
            raise NotFoundError(f"The alias {name} has no {wanted} with engines. Its history lists what it has.")

        _, warnings = self.move(name := alias_name(name), earlier_keys, expected, message)
        if not restored[0].has_engines_of(alias := self._moved(name, warnings + notes)):
            alias.warnings.append(
                f"An engine of revision {restored[0].revision} has been built again since, so its bytes differ."
            )
        return alias

    def delete(self, name: str, expected: ExpectedState = None, message: str | None = None) -> None:
        """Add a revision with no engines. The history stays, so a rollback can restore the alias."""
        require_alias_right(name := alias_name(name))
        if (newest := self._references.newest_revision(name)) is None or newest.is_deletion:
            raise _unknown(name)
        self.move(name, lambda _: {}, expected, message)

    def move(
        self, name: str, keys_after: Callable[[int], KeysByMember], expected: ExpectedState, message: str | None
    ) -> tuple[bool, list[str]]:
        """Every set, rollback, deletion, promotion and rebuild adds its revision here.

        `keys_after` gets the newest revision's number. Returns whether the alias was absent, and the move's warnings.
        """
        require_alias_right(name)
        message = checked_message(message)
        made: list[Revision] = []

        def next_revision(number: int) -> Revision:
            """This runs again if another node takes the number first."""
            made[:] = [self.draft(keys_after(number - 1), number, message)]
            return made[0]

        old = self._references.newest_revision(name)
        was_absent = self._references.move_alias(
            name, expected, next_revision, partial(self._signer.attest_revision, name)
        )
        warnings = []
        with suppress(OSError, UnavailableError):  # The move stands.
            warnings += revision_changes(self._files, self._completed(old), made[0]) if old else []
            warnings += self._keep_sources(made[0])
            warnings += self._signer.revision_warnings(name, self._references.newest_revision(name) or made[0])
        return was_absent, warnings

    def draft(self, keys: KeysByMember, number: int = 0, message: str | None = None) -> Revision:
        """The revision that these keys would make. Raises unless they are built and kept, and fit together."""
        members = {member: self._engines(own) for member, own in keys.items()}
        engines = members.pop(WHOLE, [])
        now, actor = datetime.now(UTC), current_actor()
        return Revision(revision=number, engines=engines, members=members, updated_at=now, actor=actor, message=message)

    def source_warnings(self, keys: Sequence[str]) -> list[str]:
        """A warning that names those of the engines whose source is not kept. An import never has one."""
        lacking = []
        for key in dict.fromkeys(keys):
            source = entry.source if (entry := self._store.entries.manifest(key)) else None
            if source is None or not (source.imported or self._store.sources.is_kept(source)):
                lacking.append(key[:12])
        text = (
            f"The source of {listed(lacking)} is not in the cache, so it cannot be rebuilt or compared. Repeat its "
            "build request with its files; that builds nothing."
        )
        return [text] if lacking else []

    def _moved(self, name: str, warnings: list[str]) -> Alias:
        return self.get(name).model_copy(update={"warnings": warnings})

    def _keep_sources(self, revision: Revision) -> list[str]:
        """Returns a warning if the cache lacks a source."""
        return self.source_warnings([key for key in revision.keys if not self._store.sources.prepare_to_keep(key)])

    def _require_entries(self, name: str, revision: Revision) -> None:
        if gone := [key for key in revision.keys_with_parts if self._store.entries.manifest(key) is None]:
            raise NotFoundError(
                f"Revision {revision.revision} of {name} needs {listed(gone)}, which was deleted or evicted. Build it "
                "again, or go back to another revision.",
                remedy="build",
            )

    def _engines(self, keys: Sequence[str]) -> list[AliasedEngine]:
        by_slot: dict[str, AliasedEngine] = {}
        for engine in map(self._engine, sorted(set(keys))):
            if (other := by_slot.setdefault(engine.slot, engine)) is not engine:
                raise InvalidOptionsError(
                    f"{other.key} and {engine.key} are both for {engine.describe()}. An alias names one engine for "
                    "each target; give the other an alias of its own, or make each a member, as in encoder=KEY."
                )
        return list(by_slot.values())

    def _engine(self, key: str) -> AliasedEngine:
        record = self._built(key)
        parts = [self._part(key, part) for part in record.parts or []]
        return AliasedEngine(
            key=key,
            sha256=record.engine.sha256 if record.engine else digest_of_parts(parts),
            parts=parts,
            target=record.target,
            version_compatible=record.key_parts.get("options", {}).get("builder", {}).get("version_compatible", False),
            **self._needs(key),
        )

    def _part(self, whole: str, part: Part) -> AliasedPart:
        if part.key and (engine := self._built(part.key).engine):
            return AliasedPart(index=part.index, key=part.key, sha256=engine.sha256)
        files = self._files.manifest(whole).files
        model, data = files[part_name(part.index, "onnx")], files.get(part_name(part.index, "onnx.data"))
        return AliasedPart(index=part.index, key=None, sha256=model.sha256, data_sha256=data.sha256 if data else None)

    def _built(self, key: str) -> Record:
        record = self._record(key)
        if record.status != "ready" or not (record.parts or (record.engine and record.engine.kept)):
            state = record.status if record.status != "ready" else "not kept"
            raise NotReadyError(f"The engine {key} is {state}. An alias takes built engines that are kept.")
        return record

    def _record(self, key: str) -> Record:
        """The record of a key's entry, even if the key also has a job that saves its model."""
        entry = self._store.entries.get(key)
        return entry_record(self._store, entry) if entry and entry.keeps_engine else self._read_record(key)

    def _completed(self, revision: Revision) -> Revision:
        """Fill in the fields that a revision written by an older trtcache lacks."""
        engines = [
            it if "min_compute_capability" in it.model_fields_set else it.model_copy(update=self._needs(it.key))
            for it in revision.engines
        ]
        return Revision(**{name: getattr(revision, name) for name in Revision.model_fields} | {"engines": engines})

    def _needs(self, key: str) -> dict[str, Any]:
        """What an engine needs of a node beyond its target, and what a listing shows of it."""
        if (entry := self._store.entries.manifest(key)) is None:
            return {}
        types = self._store.entries.number_types(entry)
        return {
            "min_compute_capability": min_compute_capability(entry.spec.engine_target.backend, types),
            "embeds_plugins": entry.spec.embeds_plugins,
            "name": model_name(entry.source_name, self._store.entries.labels(key)),
            "precision": engine_precision(entry.spec.precision, types),
        }


def _unknown(name: str) -> NotFoundError:
    return NotFoundError(f"There is no alias {name}. List the aliases, or set this one.", remedy="list_aliases")


def _other_members(name: str, member: str, members: list[str]) -> TargetUnavailableError:
    if not members:
        return TargetUnavailableError(f"The alias {name} has no members. Leave the member out.", members=[])
    fault = f"has no member {member}" if member else "names several engines that belong together"
    return TargetUnavailableError(
        f"The alias {name} {fault}. Its members are {listed(members)}. Name one, or pull them all into a folder with "
        "trtcache 0.2 or later.",
        members=members,
    )


def keys_in(revision: Revision) -> KeysByMember:
    return {member: [it.key for it in engines] for member, engines in revision.by_member.items()}


def keys_by_member(keys: AliasKeys) -> KeysByMember:
    """Check and normalise the keys that a caller gives for an alias."""
    if not isinstance(keys, Mapping):
        found = {WHOLE: keys}
    elif len(keys) > MAX_MEMBERS:
        raise InvalidOptionsError(f"An alias takes up to {MAX_MEMBERS} members, not {len(keys)}. Use several aliases.")
    elif len(found := {member_name(member): own for member, own in keys.items()}) < len(keys):
        raise InvalidOptionsError("A member is given twice, in different letter case. Give it once.")
    if not 0 < (count := sum(map(len, found.values()))) <= MAX_ENGINES:
        raise InvalidOptionsError(
            f"An alias takes 1 to {MAX_ENGINES} keys, not {count}. To remove an alias, delete it."
        )
    if empty := [member for member, own in found.items() if not own]:
        raise InvalidOptionsError(f"The member {listed(empty)} has no key. Give it one, or leave it out.")
    return {member: [key.strip().lower() for key in found[member]] for member in sorted(found)}


def checked_message(message: str | None) -> str | None:
    if message and len(message) > MAX_MESSAGE_LENGTH:
        raise InvalidOptionsError(
            f"The message has {len(message):,} characters, and the limit is {MAX_MESSAGE_LENGTH:,}. Shorten it."
        )
    return (message or "").strip().encode(errors="replace").decode() or None

"""Pins and aliases, and the operations that must not interleave with them: cancelling and deleting."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Protocol

from trtcache.aliases import Revision
from trtcache.errors import PreconditionFailedError
from trtcache.store.directory import Directory
from trtcache.store.disk.aliases import ALIAS_FILE, ATTESTATION_FILE, StoredRevision
from trtcache.store.index.listing import Query, part_tag
from trtcache.store.job import Job
from trtcache.store.manifests import EngineManifest
from trtcache.store.names import unknown_key
from trtcache.store.operations.entries import Entries
from trtcache.store.upkeep.protection import AliasUse, Protection
from trtcache.store.upkeep.verify import Finding

if TYPE_CHECKING:  # Importing the tier loads boto3, which is optional.
    from trtcache.store.bucket.tier import BucketTier

# This is the state that a caller expects an alias to be in: a revision's number, "present", "absent", or None for any.
ExpectedState = int | Literal["present", "absent"] | None


class JobControl(Protocol):
    """The part of a job runner that cancelling and deleting need. A farm keeps its jobs outside the store."""

    def job(self, key: str, may_lag: bool = False) -> Job | None:
        """The key's job as it was at some moment during this call. A caller that polls may accept an older state."""

    def cancel(self, job: Job) -> None: ...

    def forget(self, job: Job) -> None:
        """Remove a job that has ended."""


class References:
    def __init__(self, directory: Directory, tier: "BucketTier | None", entries: Entries) -> None:
        self._directory = directory
        self._locks = directory.locks
        self._tier = tier
        self._entries = entries
        self._history = tier.aliases if tier else directory.aliases
        self._alias_use = AliasUse(self._history, {})

    def is_pinned(self, key: str) -> bool:
        return self._directory.pins.has(key)

    def is_aliased(self, key: str) -> bool:
        """Whether an alias points at this engine now. Being a part of an aliased model does not count."""
        use = self._current_alias_use()
        return any(key in use.newest[name].keys for name in use.names_by_key.get(key, ()))

    def pinned_keys(self) -> set[str]:
        return self._directory.pins.all()

    def aliases_by_key(self) -> dict[str, list[str]]:
        """The names of the aliases that point at each engine now."""
        names: dict[str, list[str]] = {}
        for name, revision in sorted(self._history.all_newest(exact=False).items()):
            for key in dict.fromkeys(revision.keys):
                names.setdefault(key, []).append(name)
        return names

    def pin(self, key: str, require_engine: Callable[[], object]) -> None:
        """Pin a key, unless `require_engine` raises. Nothing is deleted or cancelled between the two."""
        with self._holding(key):
            require_engine()
            with self._locks.changing(key):
                if self._tier:
                    self._tier.set_pin(key, pinned=True)
                else:
                    self._directory.pins.add(key)

    def unpin(self, key: str, runner: JobControl) -> None:
        self._entries.refresh(key)
        with self._locks.changing(key):
            if not (self.is_pinned(key) or _engine_job(runner, key) or self._entries.get(key)):
                raise unknown_key(key)
            if self._tier:
                self._tier.set_pin(key, pinned=False)
            else:
                self._directory.pins.remove(key)

    def cancel(self, key: str, runner: JobControl) -> bool:
        """Stop a key's job, or the jobs of its parts. Returns True if its job has already published the engine."""
        with self._holding(key):
            keys = [key, *(entry.part_keys if (entry := self._entries.manifest(key)) else ())]
            is_active = any((job := _engine_job(runner, it)) and job.is_active for it in keys)
            if is_active and (refusal := self._protection().pin_refusal(key)):
                raise refusal
            with self._locks.changing(key):
                job, entry = _engine_job(runner, key), self._entries.manifest(key)
                # A farm's job outlasts the publishing of its engine by a moment.
                is_built = bool(job and entry and entry.keeps_engine and not job.request.options.debug.save_model)
                if job and job.is_active and not is_built:
                    runner.cancel(job)
            if entry:
                self._cancel_parts(entry, runner)
        return is_built

    def delete(self, key: str, runner: JobControl) -> None:
        """Cancel a key's active job. Otherwise remove its entry or ended job, and stop the builds of its parts."""
        with self._holding(key):
            if refusal := self._protection().refusal(key):
                raise refusal
            with self._locks.changing(key):
                if (job := runner.job(key)) and job.kind != "engine":
                    raise unknown_key(key)
                if job and job.is_active:
                    runner.cancel(job)
                    return
                if job:
                    runner.forget(job)
                entry = self._entries.manifest(key)
                if not self._remove(key) and job is None:
                    raise unknown_key(key)
            if entry:
                self._cancel_parts(entry, runner)

    def follow_aliases(self) -> dict[Callable[[], object], float]:
        """Prepare a server to answer for a bucket's aliases from memory. Returns the tasks that it must then run."""
        return self._tier.follow_aliases() if self._tier else {}

    def aliases(self) -> dict[str, Revision]:
        """The newest revision of every alias, including those that are deleted or damaged."""
        return self._history.all_newest(exact=self._tier is None)

    def newest_revision(self, name: str) -> Revision | None:
        return self._history.newest(name)

    def revision_numbers(self, name: str) -> list[int]:
        """The numbers of an alias's revisions, newest first."""
        return self._history.storage.numbers(name)

    def revisions(self, name: str, numbers: Iterable[int]) -> list[Revision]:
        return self._history.read_many([(name, number) for number in numbers])

    def known_revision(self, name: str) -> int | None:
        """The number of an alias's newest revision, if that is known without reading a folder or the bucket."""
        return self._tier.revisions.trusted_newest(name) if self._tier else self._directory.revisions.known_newest(name)

    def dependency_paths(self, name: str, number: int) -> list[Path]:
        """The local files that a revision is read from."""
        return [] if self._tier else [self._directory.revisions.path(name, number, ALIAS_FILE)]

    def move_alias(
        self,
        name: str,
        expected: ExpectedState,
        next_revision: Callable[[int], Revision],
        attest: Callable[[Revision], bytes | None] = lambda _: None,
    ) -> bool:
        """Add the revision that `next_revision` makes for the next number. Returns whether the alias was absent.

        `attest` gives the revision's attestation, if it is to have one.
        """
        # In a directory, the space lock keeps the engines from being evicted or deleted before the revision exists.
        with nullcontext() if self._tier else self._locks.space():
            while True:
                old = self._history.newest(name, exact=True)
                newest = old.revision if old else 0
                is_absent = old is None or old.is_deletion
                if expected not in ((None, "absent") if is_absent else (None, "present", newest)):
                    state = "does not exist" if is_absent else f"is at revision {newest}"
                    raise PreconditionFailedError(f"The alias {name} {state}. Look at it again before you move it.")
                new = next_revision(newest + 1)
                if old and old.has_engines_of(new):
                    # A repeated request adds no revision, so that a rollback still goes to what was there before.
                    if bundle := attest(old.model_copy(update={"engines": new.engines, "members": new.members})):
                        self._history.storage.write_bytes(name, old.revision, ATTESTATION_FILE, bundle)
                    if self._tier:  # The first request may have died before it told the other nodes.
                        self._tier.add_revision(name, old, None)
                    return is_absent
                data, bundle = StoredRevision(name=name, **vars(new)).dump(), attest(new)
                if (
                    self._tier.add_revision(name, new, data, bundle)
                    if self._tier
                    else self._history.storage.add(name, new.revision, data, bundle)
                ):
                    return is_absent

    def verify_aliases(self, *, dry_run: bool) -> Iterator[Finding]:
        for name in sorted(self._history.storage.all_newest(exact=True)):
            yield Finding("aliases", name, self._history.verify(name, dry_run=dry_run))

    def _protection(self) -> Protection:
        if self._tier:
            return self._tier.protection()
        return Protection.of(self._directory, self._current_alias_use())

    def _current_alias_use(self) -> AliasUse:
        if (newest := self._history.all_newest(exact=False)) is not self._alias_use.newest:
            self._alias_use = AliasUse(self._history, newest)
        return self._alias_use

    @contextmanager
    def _holding(self, key: str) -> Iterator[None]:
        """Until the block ends, no other process or node pins, cancels, deletes or moves an alias."""
        # Two slow steps come before the lock: hashing the engine, and learning which models share its parts.
        if (entry := self._entries.get(key)) and entry.parts and self._tier:
            self._tier.sync.catch_up()
        with self._tier.holding_references() if self._tier else self._locks.space():
            self._entries.refresh(key)
            yield

    def _remove(self, key: str) -> bool:
        if self._tier is None:
            return self._directory.remove_entry(key)
        had_job, had_entry = self._directory.layout.job(key).exists(), self._tier.remove_entry(key)
        self._directory.jobs.remove(key)
        return had_job or had_entry

    def _cancel_parts(self, model: EngineManifest, runner: JobControl) -> None:
        """Stop building a model's parts, except those that are pinned or that another request wants."""
        if model.parts:
            self._directory.inventory.reconcile()
        for key in model.part_keys:
            self._entries.refresh(key)
            models = {user for _, user in self._entries.page(Query({part_tag(key)}), None, 2)}
            if not self.is_pinned(key) and models <= {model.key}:
                with self._locks.changing(key):
                    if (job := _engine_job(runner, key)) and job.is_active and not job.asked_for:
                        runner.cancel(job)


def _engine_job(runner: JobControl, key: str) -> Job | None:
    return job if (job := runner.job(key)) and job.kind == "engine" else None

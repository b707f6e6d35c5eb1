"""The operations on signatures that commands and routes offer: reading them, signing afterwards, and auditing."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice

from trtcache.aliases import Revision, alias_name
from trtcache.errors import EngineNotKeptError, NotFoundError, NotReadyError, SignatureInvalidError
from trtcache.signatures.bundle import Bundle
from trtcache.signatures.statements import BUILT_AGAIN, Signed
from trtcache.store.index.listing import Filter, Query
from trtcache.store.manifests import EngineManifest
from trtcache.store.store import Store
from trtcache.upkeep import Damage
from trtcache_service.engines.aliases.service import AliasService, keys_in
from trtcache_service.engines.files import Files
from trtcache_service.engines.signing.signer import Signer
from trtcache_service.tokens import require_alias_right

_PAGE_ITEMS = 1000


class Signatures:
    def __init__(self, store: Store, files: Files, aliases: AliasService, signer: Signer) -> None:
        self._store = store
        self._files = files
        self._aliases = aliases
        self._signer = signer

    def of_engine(self, key: str) -> bytes:
        """An engine's bundle, as it is stored."""
        if self._files.manifest(key).attestation is None:
            self._store.entries.refresh(key)  # Another node may just have signed it.
        return _served(self._files.manifest(key).attestation, f"The engine {key}")

    def of_alias(self, name: str, revision: int | None = None) -> bytes:
        """The bundle of an alias's revision, by default the newest."""
        number = revision or self._aliases.current(alias_name(name)).revision
        stored = self._store.attestations.of_revision(name := alias_name(name), number)
        return _served(stored, f"Revision {number} of the alias {name}")

    def sign_engine(self, key: str) -> Signed:
        self._files.manifest(key)
        items = list(self._signer.vouch_for_entry(key))
        return Signed(key_id=str(self._signer.key_id), items=items)

    def sign_alias(self, name: str) -> Signed:
        """Vouch for the newest revision, and renew the signatures of the engines that are kept for a rollback.

        The admin has not looked at those engines, so one that no trusted key has signed stays unsigned. Earlier
        revisions are not signed, because a rollback makes a new revision, and a signed old one could be replayed.
        """
        require_alias_right(name := alias_name(name))
        alias = self._aliases.get(name, deleted=True)
        signed = Signed(key_id=self._signer.require_key().id, items=[])
        if not alias.is_deletion:
            signed.items += self._signer.vouch_for_revision(name, revision_with_digests(self._aliases, name))
        seen = {it.key for it in signed.items}
        for revision in islice((it for it in alias.history if it.by_member), self._store.keep_revisions):
            for key in (it for it in revision.keys_with_parts if it not in seen):
                seen.add(key)
                try:
                    if (item := self._signer.renew_entry(key)) and item.is_new:
                        signed.items.append(item)
                except (SignatureInvalidError, EngineNotKeptError) as error:
                    signed.warnings.append(
                        f"Nodes that verify would refuse a rollback to revision {revision.revision}. {error.detail}"
                    )
        return signed

    def audit(self, damaged: Collection[str]) -> tuple[list[Damage], list[str]]:
        """Check every attestation against what it is about. Nothing is changed, as a mismatch may be evidence.

        Returns the faults, and the keys and aliases that no trusted key has signed, if any key is trusted. Aliases
        of `damaged` engines are skipped, because reading those would set them aside even in a dry run.
        """
        faults, unsigned = [], []
        for manifest in self._manifests():
            try:
                if not self._signer.check_entry(manifest):
                    unsigned.append(manifest.key)
            except SignatureInvalidError as error:
                faults.append(_damage(manifest.key, error.detail))
        for name, newest in sorted(self._store.references.aliases().items()):
            if not newest.by_member or any(key in damaged for key in newest.keys_with_parts):
                continue
            if (stored := self._store.attestations.of_revision(name, newest.revision)) is None:
                unsigned.append(name)
                continue
            try:
                with suppress(NotFoundError, NotReadyError):  # A lost engine is reported as such.
                    if not self._signer.check_revision(name, revision_with_digests(self._aliases, name), stored):
                        unsigned.append(name)
            except (SignatureInvalidError, EngineNotKeptError) as error:
                if self._store.references.newest_revision(name) == newest:  # Otherwise it has just moved.
                    faults.append(_damage(name, error.detail))
        return faults, unsigned if self._signer.trusted else []

    def _manifests(self) -> Iterator[EngineManifest]:
        entries, before = self._store.entries, None
        entries.prepare_listing(Filter())
        self._store.update_index()
        while positions := entries.page(Query(), before, _PAGE_ITEMS):
            yield from filter(None, (entries.manifest(key) for _, key in positions))
            before = positions[-1]


def revision_with_digests(aliases: AliasService, name: str) -> Revision:
    """The newest revision, with the digests that an older trtcache left out. Its engines must still have its bytes."""
    current = aliases.current(name)
    if not current.has_engines_of(present := aliases.draft(keys_in(current))):
        raise EngineNotKeptError(
            f"An engine of the alias {name} has other bytes than when revision {current.revision} was made. "
            f"{BUILT_AGAIN}"
        )
    return current.model_copy(update={"engines": present.engines, "members": present.members})


def _served(data: str | bytes | None, subject: str) -> bytes:
    """A damaged attestation is never served."""
    with suppress(SignatureInvalidError):
        return Bundle.parse(data or "", subject).dump().encode()
    fault = "has no attestation" if data is None else "has a damaged attestation"
    raise NotFoundError(f"{subject} {fault}. If you trust where it came from, run `trtcache sign` on it.")


def _damage(name: str, detail: str) -> Damage:
    return Damage(kind="attestations", key=name, fault=detail.removesuffix(" Run `trtcache verify` there.").rstrip("."))

"""Making attestations, and checking the stored ones. Nothing is ever signed because it is read."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from trtcache.aliases import Revision
from trtcache.errors import EngineNotKeptError, InvalidOptionsError, SignatureInvalidError
from trtcache.signatures.bundle import Bundle, TrustedKeys
from trtcache.signatures.statements import AliasClaims, EngineClaims, PartClaims, SignedItem
from trtcache.store.manifests import EngineManifest
from trtcache.store.names import engine_name, part_name, unknown_key
from trtcache.store.outage import BucketDownError
from trtcache.store.store import Store
from trtcache.support.version import own_version
from trtcache_service.settings import Settings

if TYPE_CHECKING:  # Only a process that has a key loads `cryptography`.
    from trtcache_service.engines.signing.key import SigningKey


class Signer:
    """Signs with SIGNING_KEY, and trusts that key and the keys in VERIFY_KEY. Either setting may be absent."""

    def __init__(self, store: Store, settings: Settings) -> None:
        self._store = store
        self._key, self.verify_keys = read_keys(settings)
        self.key_id = self._key.id if self._key else None
        self._own = TrustedKeys([self._key.public_pem]) if self._key else None
        pems = [pem for keys in (self._own, self.verify_keys) if keys for pem in keys.pems]
        self.trusted = TrustedKeys(pems) if pems else None

    # Signing what is being published

    def attest_entry(self, manifest: EngineManifest, *, is_vouched: bool = False) -> str | None:
        """The attestation for an entry that has just been built, or for one that an admin vouches for."""
        if self._key is None:
            return None
        claims, source = claims_of(manifest), manifest.source
        with suppress(BucketDownError):
            if manifest.calibration and (table := self._store.tables.get(manifest.calibration.key)):
                claims.tables = {manifest.calibration.key: hashlib.sha256(table.text).hexdigest()}
        details = {
            "actor": manifest.built_by and manifest.built_by.actor,
            "created_at": manifest.created_at.isoformat(),
            "imported": bool(source and source.imported),
            "signed_afterwards": is_vouched,
        }
        subjects = {engine_name(claims.key): claims.sha256} if claims.sha256 else claims.files
        return self._key.sign(claims.statement(subjects, claims.source, details, own_version()))

    def attest_revision(self, name: str, revision: Revision) -> bytes | None:
        """The attestation for a new revision. There is none unless every engine's own attestation holds."""
        if self._key is None or revision.is_deletion or self._first_fault(name, revision):
            return None
        return self._revision_bundle(self._key, name, revision)

    def revision_warnings(self, name: str, revision: Revision) -> list[str]:
        """After a move, say why the revision is not signed."""
        if revision.is_deletion or self._store.attestations.of_revision(name, revision.revision):
            return []
        if self._key is None:
            return ["The revision is not signed, as there is no SIGNING_KEY. That matters only to nodes that verify."]
        fault = self._first_fault(name, revision) or "Set the alias again."
        return [f"Revision {revision.revision} of {name} is not signed, so nodes that verify refuse it. {fault}"]

    # Signing what was stored before

    def vouch_for_entry(self, key: str) -> Iterator[SignedItem]:
        """Sign an entry, and the engines of its parts."""
        self.require_key()
        self._store.entries.refresh(key)
        if (manifest := self._store.entries.get(key)) is None:
            raise unknown_key(key)
        for part in manifest.part_keys:
            yield from self.vouch_for_entry(part)
        yield self._sign_entry(manifest)

    def renew_entry(self, key: str) -> SignedItem | None:
        """Sign again only what a trusted key has signed. Returns None if the entry is gone."""
        self._store.entries.refresh(key)
        if (manifest := self._store.entries.manifest(key)) is None:
            return None
        if not self._trusted_bundle(manifest.attestation):
            raise SignatureInvalidError(
                f"No trusted key has signed the engine {key}. If you trust it, run `trtcache sign {key[:12]}`."
            )
        return self._sign_entry(manifest)

    def _sign_entry(self, manifest: EngineManifest) -> SignedItem:
        signing_key, key = self.require_key(), manifest.key
        if old := self._trusted_bundle(manifest.attestation):
            # An entry that differs from its trusted signature has been tampered with, so it is never signed anew.
            EngineClaims.read(old, f"the engine {key}").require_same(claims_of(manifest))
        if is_new := not self.has_signed(manifest.attestation):
            bundle = signing_key.sign(old.payload) if old else self.attest_entry(manifest, is_vouched=True)
            if not (bundle and self._store.attestations.put_for_entry(manifest, bundle)):
                raise EngineNotKeptError(f"The engine {key} was removed or built again meanwhile. Look at it again.")
        return SignedItem(key=key, is_new=is_new)

    def vouch_for_revision(self, name: str, revision: Revision) -> Iterator[SignedItem]:
        """Sign a revision and its engines. The revision keeps its number."""
        signing_key, stored = self.require_key(), self._store.attestations.of_revision(name, revision.revision)
        if old := self._trusted_bundle(stored):
            AliasClaims.read(old, f"the alias {name}").require_same(AliasClaims.of(name, revision))
        for key in dict.fromkeys(revision.keys):
            yield from self.vouch_for_entry(key)
        if is_new := not self.has_signed(stored):
            bundle = self._revision_bundle(signing_key, name, revision)
            self._store.attestations.put_for_revision(name, revision.revision, bundle)
        yield SignedItem(alias=name, revision=revision.revision, is_new=is_new)

    # Checking

    def has_signed(self, data: str | bytes | None) -> bool:
        """Whether this process's own key has signed an attestation."""
        return bool(self._own and (bundle := self._trusted_bundle(data)) and self._own.have_signed(bundle))

    def check_entry(self, manifest: EngineManifest) -> bool:
        """Whether a trusted key has signed an entry. An attestation that is damaged or does not fit is an error."""
        if manifest.attestation is None:
            return False
        bundle = Bundle.parse(manifest.attestation, subject := f"the engine {manifest.key}")
        is_trusted = self._is_trusted(bundle, subject)
        EngineClaims.read(bundle, subject).require_same(claims_of(manifest))
        return is_trusted

    def check_revision(self, name: str, revision: Revision, data: bytes | None) -> bool:
        """As `check_entry`, for a revision and its attestation."""
        if data is None:
            return False
        is_trusted = self._is_trusted(bundle := Bundle.parse(data, subject := f"the alias {name}"), subject)
        AliasClaims.read(bundle, subject).require_same(AliasClaims.of(name, revision))
        return is_trusted

    def _is_trusted(self, bundle: Bundle, subject: str) -> bool:
        if self.trusted and bundle.key_id in self.trusted.ids:
            return bool(self.trusted.verified(bundle.dump(), subject))
        return bool(self.trusted and self.trusted.have_signed(bundle))

    def _trusted_bundle(self, data: str | bytes | None) -> Bundle | None:
        with suppress(SignatureInvalidError):
            return self.trusted.verified(data, "") if self.trusted else None
        return None

    def _first_fault(self, name: str, revision: Revision) -> str | None:
        """What is wrong with the attestation of one of the revision's engines, if anything is."""
        engines = [it for own in revision.by_member.values() for it in own]
        digests = {it.key: None if it.parts else it.sha256 for it in engines}
        digests |= {part.key: part.sha256 for it in engines for part in it.parts if part.key}
        for key, sha256 in digests.items():
            if self._entry_fault(name, key, sha256):
                self._store.entries.refresh(key)  # Another node may just have signed it.
                if fault := self._entry_fault(name, key, sha256):
                    return fault
        return None

    def _entry_fault(self, name: str, key: str, sha256: str | None) -> str | None:
        assert self.trusted is not None
        if (manifest := self._store.entries.manifest(key)) is None:
            return unknown_key(key).detail
        try:
            subject, remedy = f"the engine {key}", f"If you trust the engine, run `trtcache sign {name}`."
            claims = EngineClaims.read(self.trusted.verified(manifest.attestation, subject, remedy), subject)
            claims.require_same(claims_of(manifest))
            claims.require_engine(key, sha256)  # The entry may have been replaced since the revision was drafted.
        except SignatureInvalidError as error:
            return error.detail
        return None

    def _revision_bundle(self, key: "SigningKey", name: str, revision: Revision) -> bytes:
        subjects = {}
        for engine in (it for own in revision.by_member.values() for it in own):
            if not engine.parts:
                subjects[engine_name(engine.key)] = str(engine.sha256)
            for part in engine.parts:
                file = engine_name(part.key) if part.key else f"{engine.key}/{part_name(part.index, 'onnx')}"
                subjects[file] = part.sha256
        details = revision.model_dump(mode="json", include={"actor", "message", "updated_at"})
        return key.sign(AliasClaims.of(name, revision).statement(subjects, {}, details, own_version())).encode()

    def require_key(self) -> "SigningKey":
        if self._key is None:
            raise InvalidOptionsError(
                "There is no key to sign with. Make one with `trtcache signing-key create`, and give it to the server, "
                "or to a command on the local cache, as --signing-key or TRTCACHE_SIGNING_KEY."
            )
        return self._key


def read_keys(settings: Settings) -> tuple["SigningKey | None", TrustedKeys | None]:
    """Read SIGNING_KEY and VERIFY_KEY."""
    verify_keys = TrustedKeys.read(settings.verify_key) if settings.verify_key else None
    if settings.signing_key is None:
        return None, verify_keys
    from trtcache_service.engines.signing.key import read_signing_key

    return read_signing_key(settings.signing_key), verify_keys


def claims_of(manifest: EngineManifest) -> EngineClaims:
    request = manifest.source.request if manifest.source else {}
    inputs = {part: it for part, it in request.items() if isinstance(it, str)}
    inputs |= {f"external_data/{name}": it for name, it in request.get("external_data", {}).items()}
    return EngineClaims(
        source={name: digest.removeprefix("sha256:") for name, digest in inputs.items()},
        key=manifest.key,
        sha256=manifest.engine.sha256 if manifest.engine else None,
        target=manifest.spec.engine_target,
        key_parts=manifest.spec.key_parts,
        parts=[PartClaims.of(stored.part) for stored in manifest.parts],
        files={} if manifest.engine else {name: it.sha256 for name, it in manifest.essential_files.items()},
    )

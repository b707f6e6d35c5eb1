"""Importing an OCI archive. All of it is unpacked and checked before anything is stored."""

import hashlib
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from trtcache.aliases import AliasedEngine
from trtcache.capabilities import numbers
from trtcache.errors import NotFoundError, SignatureInvalidError, TooLargeError, UnavailableError, listed
from trtcache.imports import ImportedArchive
from trtcache.signatures.bundle import Bundle
from trtcache.signatures.statements import EngineClaims
from trtcache.store.index.listing import tags_of
from trtcache.store.names import blob_key
from trtcache.store.store import Store
from trtcache_service.engines.admission import MAX_LABELS
from trtcache_service.engines.aliases.service import AliasService
from trtcache_service.engines.imports.rights import require_import_right
from trtcache_service.engines.oci.reader import ArchivedAlias, ArchivedEntry, damaged, read_archive
from trtcache_service.engines.records import entry_record
from trtcache_service.engines.signing.signer import Signer
from trtcache_service.jobs.interface import Runner


class ArchiveImporter:
    def __init__(self, store: Store, runner: Runner, aliases: AliasService, signer: Signer, max_bytes: int) -> None:
        self._store = store
        self._runner = runner
        self._aliases = aliases
        self._signer = signer
        self._max_bytes = max_bytes

    def add(self, path: Path) -> ImportedArchive:
        """The alias goes last, so an import that is interrupted leaves whole engines, and can be repeated."""
        imports, needed = self._store.imports, 0
        with ExitStack() as stack:
            room = stack.enter_context(closing(self._store.uploads.reserve()))

            def reserve(size: int) -> None:
                nonlocal needed
                if (needed := needed + size) > self._max_bytes:
                    raise TooLargeError(
                        f"The archive unpacks to over {self._max_bytes:,} bytes, the limit. Raise --max-upload."
                    )
                room.grow_to(needed)

            entries, alias = read_archive(path, lambda: stack.enter_context(self._store.temporary_folder()), reserve)
            require_import_right(self._store, entries, alias)
            for entry in entries:
                self._check_manifest(entry)
            warnings = self._check_signatures(entries, alias)
            if alias:
                imports.has_revision(alias.name, alias.revision)
            for entry in entries:
                imports.existing(entry.manifest)
            new, changed = set(), False
            for entry in sorted(entries, key=lambda it: bool(it.manifest.parts)):  # A model comes after its parts.
                warnings += self._add_table(entry)
                if imports.add_entry(entry.folder, entry.manifest, entry.labels):
                    new.add(entry.manifest.key)
                changed |= self._update_attestation(entry)
                self._end_job(entry.manifest.key)
        if alias:
            changed |= self._add_revision(alias)
            with suppress(OSError, UnavailableError):  # The import has succeeded, even if no source can be kept.
                for key in alias.revision.keys:
                    self._store.sources.prepare_to_keep(key)
        return self._answer(entries, new, alias, changed or bool(new), warnings)

    def _check_manifest(self, entry: ArchivedEntry) -> None:
        """Try to make the entry's record now, because a stored manifest that has none would break every listing."""
        manifest, spec = entry.manifest, entry.manifest.spec
        # An archive brings no source files. A bucket assumes that it has them unless `pruned` is set.
        source = manifest.source and manifest.source.as_built().model_copy(update={"pruned": self._store.has_bucket})
        entry.manifest = manifest = manifest.model_copy(update={"miss": None, "source": source})
        try:
            if spec.target is None or spec.number_types is None or manifest.created_at.tzinfo is None:
                raise ValueError
            tags_of(spec, entry.labels, spec.number_types, None)
            record = entry_record(self._store, manifest)
            record.model_dump_json()
            AliasedEngine(key=spec.key, target=record.target).describe()
            list(map(numbers, [record.target.version, *record.target.compute_capability]))
            record.key_parts["options"].get("builder", {}).get("version_compatible")
            for digest in manifest.source.digests if manifest.source else ():
                blob_key(digest)
        except (ValueError, LookupError, TypeError, AttributeError, NotFoundError):
            raise damaged(f"the manifest of {spec.key} is malformed") from None
        if len(entry.labels) > MAX_LABELS:
            raise TooLargeError(f"The engine {spec.key} in the archive has over {MAX_LABELS:,} labels, the limit.")

    def _check_signatures(self, entries: list[ArchivedEntry], alias: ArchivedAlias | None) -> list[str]:
        """An attestation must fit what it is about. With VERIFY_KEY, a trusted key must have signed everything."""
        signer = self._signer
        untrusted = [it.manifest.key[:12] for it in entries if not signer.check_entry(it.manifest)]
        if alias and not signer.check_revision(alias.name, alias.revision, alias.attestation):
            untrusted.append(alias.name)
        if untrusted and signer.verify_keys:
            raise SignatureInvalidError(
                f"No key in VERIFY_KEY has signed {listed(untrusted)} in the archive, so nothing was imported. Add the "
                "other site's public key to that file, or sign them there and export them again."
            )
        if any(it.manifest.attestation for it in entries) and untrusted:
            return ["The archive's signatures are kept, but were not verified here. Set VERIFY_KEY for that."]
        return ["The archive is not signed, so nodes that verify refuse its engines."] * bool(
            untrusted and signer.trusted
        )

    def _add_table(self, entry: ArchivedEntry) -> Iterator[str]:
        """Later builds use the table too, so the table of a signed engine must be the one that was signed."""
        manifest, spec, use = entry.manifest, entry.manifest.spec.calibration, entry.manifest.calibration
        if entry.table is None or spec is None or use is None or spec.key != use.key:
            return
        if manifest.attestation:
            signed = EngineClaims.read(Bundle.parse(manifest.attestation, manifest.key), manifest.key).tables
            if signed.get(use.key) != hashlib.sha256(entry.table).hexdigest():
                yield f"The calibration table of {manifest.key[:12]} is left out, as its signature does not cover it."
                return
        table = self._store.tables.get(use.key) or self._store.tables.publish(spec, entry.table, use.samples)
        if table.text != entry.table:
            yield f"The cache keeps its own calibration table {use.key[:12]}, which differs from the archive's."

    def _update_attestation(self, entry: ArchivedEntry) -> bool:
        """An engine that was here already takes the archive's signature, unless this cache's own key has signed it."""
        stored, bundle = self._store.entries.manifest(entry.manifest.key), entry.manifest.attestation
        if not (stored and bundle) or stored.attestation == bundle or self._signer.has_signed(stored.attestation):
            return False
        return self._store.attestations.put_for_entry(stored, bundle)

    def _end_job(self, key: str) -> None:
        """A farm keeps a failed job outside the store, where it would hide the engine."""
        with suppress(UnavailableError):
            if (job := self._runner.job(key)) and not job.is_active:
                self._runner.forget(job)

    def _add_revision(self, alias: ArchivedAlias) -> bool:
        if self._store.imports.add_revision(alias.name, alias.revision, alias.attestation):
            return True
        attestations, number = self._store.attestations, alias.revision.revision
        stored = attestations.of_revision(alias.name, number)
        if alias.attestation is None or stored == alias.attestation or self._signer.has_signed(stored):
            return False
        attestations.put_for_revision(alias.name, number, alias.attestation)
        return True

    def _answer(
        self,
        entries: list[ArchivedEntry],
        new: set[str],
        alias: ArchivedAlias | None,
        changed: bool,
        warnings: list[str],
    ) -> ImportedArchive:
        manifests = [self._store.entries.manifest(it.manifest.key) or it.manifest for it in entries]
        records = [entry_record(self._store, it).model_copy(update={"cached": it.key not in new}) for it in manifests]
        present = None
        if alias:
            with suppress(NotFoundError):
                present = self._aliases.get(alias.name)
            if present is None or present.revision != alias.revision.revision:
                state = f"is at revision {present.revision}" if present else "has been deleted"
                warnings.append(
                    f"The alias {alias.name} {state} here, after revision {alias.revision.revision}, and stays so."
                )
        return ImportedArchive(engines=records, alias=present, changed=changed, warnings=warnings)

"""Which archives a token may import."""

from trtcache.store.store import Store
from trtcache_service.engines.oci.reader import ArchivedAlias, ArchivedEntry
from trtcache_service.tokens import current_grant, require_admin, require_alias_right


def require_import_right(store: Store, entries: list[ArchivedEntry], alias: ArchivedAlias | None) -> None:
    """A team's token may bring in one of its aliases, but may not change what a pin or another alias serves."""
    if alias:
        require_alias_right(alias.name)
    if (grant := current_grant.get()) is None or grant.allows("admin"):
        return
    own = set(alias.revision.keys_with_parts if alias else ())
    if not alias or any(entry.manifest.key not in own for entry in entries):
        require_admin("importing engines that the archive's alias does not name")
    others = (revision for name, revision in store.references.aliases().items() if not grant.covers(name))
    in_use = store.references.pinned_keys().union(key for revision in others for key in revision.keys_with_parts)
    for manifest in (entry.manifest for entry in entries if entry.manifest.key in in_use):
        stored = store.imports.existing(manifest)
        if stored is None or manifest.attestation not in (None, stored.attestation):
            require_admin(f"replacing {manifest.key[:12]} or its signature, which a pin or another alias uses,")

"""Streaming an archive. Equal content gives equal bytes, so a registry stores each layer once."""

import hashlib
import os
import re
import tarfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import PurePosixPath
from typing import Any, Self

from trtcache.aliases import Revision, alias_name
from trtcache.errors import EngineNotKeptError, NotFoundError, TooLargeError, UnavailableError
from trtcache.store.manifests import EngineManifest
from trtcache.store.names import MANIFEST
from trtcache.store.store import Store
from trtcache.support.checksums import canonical_json
from trtcache_service.engines.aliases.service import AliasService
from trtcache_service.engines.files import Files, OpenFile
from trtcache_service.engines.oci import image
from trtcache_service.engines.signing.signatures import revision_with_digests
from trtcache_service.engines.signing.signer import Signer

_CHUNK_BYTES = 1 << 20
_Content = list[bytes | OpenFile]  # These are the pieces of one file, in order.


class Archive:
    """An archive to send. Its engine files stay open, so eviction cannot break it. The caller closes it."""

    def __init__(self, name: str, content: _Content, files: ExitStack) -> None:
        self.name = name
        self.size = _size(content)
        self._content = content
        self.close = files.close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def chunks(self) -> Iterator[bytes]:
        return _chunks(self._content)


class ArchiveWriter:
    """Any refusal is raised before a byte is sent."""

    def __init__(self, store: Store, files: Files, aliases: AliasService, signer: Signer) -> None:
        self._store = store
        self._files = files
        self._aliases = aliases
        self._signer = signer

    def of_engine(self, key: str) -> Archive:
        return self._archive(key[:12], [*self._files.manifest(key).part_keys, key], {}, None)

    def of_alias(self, name: str) -> Archive:
        revision = revision_with_digests(self._aliases, name := alias_name(name))
        labels = {image.ALIAS_LABEL: name, image.REVISION_LABEL: revision.model_dump_json()}
        if attestation := self._store.attestations.of_revision(name, revision.revision):
            self._signer.check_revision(name, revision, attestation)
            labels[image.ATTESTATION_LABEL] = attestation.decode()
        return self._archive(name.replace(":", "-"), revision.keys_with_parts, labels, revision)

    def _archive(self, name: str, keys: list[str], labels: dict[str, str], revision: Revision | None) -> Archive:
        if len(keys := list(dict.fromkeys(keys))) > image.MAX_ENTRIES:
            raise TooLargeError(f"An archive holds up to {image.MAX_ENTRIES:,} engines. Export them by their keys.")
        blobs: dict[str, _Content] = {}

        def add_blob(media_type: str, content: _Content) -> dict[str, Any]:
            digest = hashlib.sha256()
            for chunk in _chunks(content):
                digest.update(chunk)
            blobs[f"blobs/sha256/{digest.hexdigest()}"] = content
            return {"mediaType": media_type, "digest": f"sha256:{digest.hexdigest()}", "size": _size(content)}

        with ExitStack() as stack:
            entries = [self._entry(key, stack) for key in keys]
            manifests = {manifest.key: manifest for manifest, _ in entries}
            if revision and (changed := image.missing_engine(revision, manifests)):
                raise EngineNotKeptError(
                    f"The engine {changed} was built again during the export. Set the alias again."
                )
            layers = [add_blob(image.LAYER_TYPE, layer) for _, layer in entries]
            created = revision.updated_at if revision else entries[-1][0].created_at
            is_arm = all(it.spec.engine_target.platform.endswith("aarch64") for it in manifests.values())
            config = {
                "created": created.isoformat(),
                "architecture": "arm64" if is_arm else "amd64",
                "os": "linux",
                "config": {"Labels": {image.FORMAT_LABEL: image.FORMAT, **labels}},
                "rootfs": {"type": "layers", "diff_ids": [layer["digest"] for layer in layers]},
            }
            described = {"config": add_blob(image.CONFIG_TYPE, [canonical_json(config)]), "layers": layers}
            manifest = canonical_json({"schemaVersion": 2, "mediaType": image.MANIFEST_TYPE, **described})
            tag = {"annotations": {"org.opencontainers.image.ref.name": _tag(name, revision)}}
            index = {"mediaType": image.INDEX_TYPE, "manifests": [add_blob(image.MANIFEST_TYPE, [manifest]) | tag]}
            layout: dict[str, _Content] = {
                "oci-layout": [canonical_json({"imageLayoutVersion": "1.0.0"})],
                "index.json": [canonical_json({"schemaVersion": 2, **index})],
            }
            return Archive(f"{name}-oci.tar", _tar(layout | blobs, int(created.timestamp())), stack.pop_all())

    def _entry(self, key: str, stack: ExitStack) -> tuple[EngineManifest, _Content]:
        """An entry's manifest and its layer. A log or an info file that turns out damaged is left out."""
        store = self._store
        store.entries.refresh(key)
        if not (manifest := self._files.manifest(key)).keeps_engine:
            raise EngineNotKeptError(f"The engine {key} is not kept. Build it with use_static_engine.", remedy="build")
        self._signer.check_entry(manifest)
        files: dict[str, _Content] = {}
        for name in list(manifest.files):
            if (file := store.entries.open(manifest, name)) is None and manifest.is_essential(name):
                store.entries.get(key)  # This sets a damaged entry aside.
                raise NotFoundError(f"The engine {key} is damaged or gone. Build it again.", remedy="build")
            if file is None:
                manifest = manifest.without_file(name)
            elif manifest.is_essential(name):
                files[name] = [OpenFile(stack.enter_context(file), name)]
            else:
                with file:
                    files[name] = [file.read()]
        if manifest.attestation:
            files[image.ATTESTATION] = [manifest.attestation.encode()]
        if manifest.calibration and (table := store.tables.get(manifest.calibration.key)):
            files[image.TABLE] = [table.text]
        if labels := store.entries.labels(key):
            files[image.LABELS] = [canonical_json(labels)]
        # The attestation has a file of its own.
        changes = {
            "spec": manifest.spec.model_copy(update={"number_types": store.entries.number_types(manifest)}),
            "source": manifest.source and manifest.source.as_built(),
            "attestation": None,
        }
        files = {MANIFEST: [manifest.model_copy(update=changes).dump()], **dict(sorted(files.items()))}
        store.usage.note("engines", key)
        named = {f"{image.entry_folder(key)}/{name}": content for name, content in files.items()}
        return manifest, _tar(named, int(manifest.created_at.timestamp()))


def _tag(name: str, revision: Revision | None) -> str:
    """Tools refuse a name with two separators in a row, which an alias may have."""
    words = re.findall(r"[a-z0-9]+", name) + ([f"r{revision.revision}"] if revision else [])
    return "-".join(words)[-128:].lstrip("-")


def _tar(files: Mapping[str, _Content], mtime: int) -> _Content:
    def header(path: str, kind: bytes, mode: int, size: int) -> bytes:
        member = tarfile.TarInfo(path)
        member.type, member.mode, member.size, member.mtime = kind, mode, size, mtime
        return member.tobuf(tarfile.PAX_FORMAT)

    folders = sorted({str(it) for path in files for it in PurePosixPath(path).parents} - {"."})
    pieces: _Content = [header(folder, tarfile.DIRTYPE, 0o755, 0) for folder in folders]
    for path, content in files.items():
        size = _size(content)
        pieces += [header(path, tarfile.REGTYPE, 0o644, size), *content, bytes(-size % tarfile.BLOCKSIZE)]
    return [*pieces, bytes(2 * tarfile.BLOCKSIZE)]


def _size(content: _Content) -> int:
    return sum(len(it) if isinstance(it, bytes) else it.status.st_size for it in content)


def _chunks(content: _Content) -> Iterator[bytes]:
    for piece in content:
        if isinstance(piece, bytes):
            yield piece
            continue
        descriptor, verified = piece.file.fileno(), piece.status
        for start in range(0, verified.st_size, _CHUNK_BYTES):
            chunk, now = os.pread(descriptor, _CHUNK_BYTES, start), os.fstat(descriptor)
            if (now.st_size, now.st_mtime_ns) != (verified.st_size, verified.st_mtime_ns):
                raise UnavailableError(f"{piece.name} was changed on the disk during the export. Ask again.")
            yield chunk

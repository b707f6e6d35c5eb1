"""Reading an archive into temporary folders, and checking every digest in it.

No name in an archive becomes a path. Its members are looked up by name, and an entry's files are written only under the
names that an entry can have.
"""

import gzip
import hashlib
import json
import tarfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, cast

from pydantic import BaseModel, Field, TypeAdapter

from trtcache.aliases import Revision, alias_name
from trtcache.errors import InvalidImportError, InvalidOptionsError, TooLargeError
from trtcache.store.manifests import EngineManifest
from trtcache.store.names import MANIFEST, engine_name, is_key, part_name
from trtcache.support.checksums import DamagedError, FileDigest, UnknownFormatError
from trtcache.support.hashing_writer import HashingWriter
from trtcache_service.engines.aliases.service import checked_message, keys_by_member, keys_in
from trtcache_service.engines.oci import image

_CHUNK_BYTES = 1 << 20
_MAX_MEMBERS = 10_000
_MAX_HEADER_BYTES = 8 << 10  # `tarfile` keeps the header of every member in memory.
_MAX_SIDE_FILE_BYTES = 64 << 20  # This holds a calibration table or all the labels of an engine.
_MAX_PADDING_BYTES = 1 << 20
_GZIP, _ZSTD = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"


@dataclass
class ArchivedEntry:
    folder: Path  # The folder has the files that the manifest lists.
    manifest: EngineManifest
    labels: dict[str, str] = field(default_factory=dict)
    table: bytes | None = None


@dataclass
class ArchivedAlias:
    name: str
    revision: Revision
    attestation: bytes | None


class _Descriptor(BaseModel):
    digest: str = Field(pattern=r"^sha256:[0-9a-f]{64}$")
    size: int


class _Image(BaseModel):
    config: _Descriptor
    layers: list[_Descriptor] = Field(min_length=1)


class _Stream:
    """Wraps a file to limit each read, because `tarfile` reads into memory as much as a header tells it to."""

    def __init__(self, file: IO[bytes] | gzip.GzipFile, *, is_seekable: bool = False, digest: Any = None) -> None:
        self._file = file
        self._is_seekable = is_seekable
        self._position = 0
        self.digest = digest

    def read(self, size: int) -> bytes:
        if not 0 <= size <= 4 * _CHUNK_BYTES:
            raise tarfile.ReadError("a header is far too long")
        self._position += len(data := self._file.read(size))
        if self.digest:
            self.digest.update(data)
        return data

    def tell(self) -> int:
        return self._position

    def seekable(self) -> bool:
        return True

    def seek(self, position: int) -> None:
        if self._is_seekable:
            self._position = self._file.seek(position)
        else:  # Only the padding between two members is ever skipped.
            self.read(position - self._position)

    def as_tar(self) -> tarfile.TarFile:
        return tarfile.open(fileobj=cast(IO[bytes], self), mode="r:")


def damaged(fault: str) -> InvalidImportError:
    return InvalidImportError(f"The archive is damaged: {fault}. Nothing was imported. Copy or export it again.")


def read_archive(
    path: Path, new_folder: Callable[[], Path], reserve: Callable[[int], object]
) -> tuple[list[ArchivedEntry], ArchivedAlias | None]:
    """`reserve` is told the size of each file before that file is unpacked, and may refuse it."""
    with path.open("rb") as file, _explained("its tar"), _Stream(file, is_seekable=True).as_tar() as tar:
        layout = _Layout(tar)
        with _explained("its index or manifest"):
            described = layout.only_image()
            labels = layout.json(described.config).get("config", {}).get("Labels") or {}
            _check_format(labels.get(image.FORMAT_LABEL))
        if len(described.layers) > image.MAX_ENTRIES:
            raise TooLargeError(f"The archive has over {image.MAX_ENTRIES:,} layers, the limit. Export fewer engines.")
        with _explained("its alias"):
            alias = _alias(labels) if image.ALIAS_LABEL in labels else None
        entries = [_read_layer(layout, it, new_folder(), reserve) for it in described.layers]
    if len(manifests := {it.manifest.key: it.manifest for it in entries}) < len(entries):
        raise damaged("two layers have the same key")
    lacking = (key for it in manifests.values() for key in it.part_keys if key not in manifests or manifests[key].parts)
    if key := next(lacking, None) or (alias and image.missing_engine(alias.revision, manifests)):
        raise damaged(f"it lacks the engine {key!r:.80}, or has other bytes for it")
    return entries, alias


@contextmanager
def _explained(what: str) -> Iterator[None]:
    """Turn the errors that malformed content causes into one. The disk's own errors pass."""
    try:
        yield
    except UnknownFormatError:
        raise InvalidImportError("A newer trtcache wrote the archive. Upgrade trtcache here.") from None
    except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError, DamagedError) as error:
        raise damaged(f"{what} cannot be read ({error!s:.100})") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError, InvalidOptionsError):
        raise damaged(f"{what} is malformed") from None


class _Layout:
    def __init__(self, tar: tarfile.TarFile) -> None:
        self._tar = tar
        members = list(_members(tar))
        # This check comes first, because the links in a docker-archive are not damage.
        if "index.json" not in map(_name, members):
            raise InvalidImportError(
                "The tar has no index.json, so it is cut short or is no OCI archive. Give one from `trtcache export "
                "--format oci`, or from `skopeo copy` to oci-archive:FILE, not to docker-archive:FILE."
            )
        self._members = {_name(it): it for it in _plain_files(members)}

    def only_image(self) -> _Image:
        found = json.loads(_small(self._tar, self._members["index.json"], image.MAX_JSON_BYTES))
        for _ in range(2):  # Some tools wrap the image in a second index.
            if "manifests" in found:
                if len(found["manifests"]) != 1:
                    raise InvalidImportError(
                        f"The archive has {len(found['manifests'])} images, and an import takes one. Copy each image "
                        "into an archive of its own."
                    )
                found = self.json(_Descriptor.model_validate(found["manifests"][0]))
        return _Image.model_validate(found)

    def json(self, descriptor: _Descriptor) -> Any:
        data = _small(self._tar, self._member(descriptor), image.MAX_JSON_BYTES)
        _check_digest(descriptor, hashlib.sha256(data))
        return json.loads(data)

    def open(self, descriptor: _Descriptor) -> IO[bytes]:
        return cast(IO[bytes], self._tar.extractfile(self._member(descriptor)))

    def _member(self, descriptor: _Descriptor) -> tarfile.TarInfo:
        member = self._members.get(f"blobs/{descriptor.digest.replace(':', '/')}")
        if member is None or member.size != descriptor.size:
            raise damaged(f"the blob {descriptor.digest} is missing, or has another size")
        return member


def _members(tar: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    end = 0
    for count, member in enumerate(tar):
        if member.size < 0:  # The next header would then lie before this one.
            raise damaged(f"{member.name!r:.200} has a negative size")
        if member.offset_data - end > _MAX_HEADER_BYTES:
            raise damaged(f"the header of a member is over {_MAX_HEADER_BYTES:,} bytes, the limit")
        end = tar.offset
        if count >= _MAX_MEMBERS:
            raise TooLargeError(f"A tar in the archive has over {_MAX_MEMBERS:,} members, the limit. Export it again.")
        yield member


def _plain_files(members: Iterable[tarfile.TarInfo]) -> Iterator[tarfile.TarInfo]:
    for member in members:
        is_inside = not member.name.startswith("/") and ".." not in member.name.split("/")
        if not (is_inside and (member.isdir() or (member.isreg() and not member.issparse()))):
            raise damaged(f"{member.name!r:.200} is a link, a special file, or a path that leaves the archive")
        if member.isreg():
            yield member


def _name(member: tarfile.TarInfo) -> str:
    return member.name.removeprefix("./")


def _small(tar: tarfile.TarFile, member: tarfile.TarInfo, limit: int) -> bytes:
    if member.size > limit:
        raise TooLargeError(f"{member.name!r:.200} in the archive is over {limit:,} bytes, the limit for such a file.")
    file = cast(IO[bytes], tar.extractfile(member))
    return b"".join(iter(lambda: file.read(_CHUNK_BYTES), b""))


def _check_digest(descriptor: _Descriptor, digest: Any) -> None:
    if f"sha256:{digest.hexdigest()}" != descriptor.digest:
        raise damaged(f"the blob {descriptor.digest} does not match its digest")


def _check_format(found: object) -> None:
    if found is None:
        raise InvalidImportError("The archive is an image, but not one of engines. Give one from `trtcache export`.")
    if found != image.FORMAT:
        raise UnknownFormatError


def _alias(labels: dict[str, str]) -> ArchivedAlias:
    revision = Revision.model_validate_json(labels[image.REVISION_LABEL])
    is_normal = revision.by_member and keys_by_member(keys_in(revision) if revision.members else revision.keys)
    if not is_normal or revision.by_member.keys() != is_normal.keys() or (revision.members and revision.engines):
        raise ValueError
    if revision.damaged or not 0 < revision.revision < 10**15 or revision.updated_at.tzinfo is None:
        raise ValueError
    checked_message(revision.message)
    for engine in (it for own in revision.by_member.values() for it in own):
        engine.describe()  # Every listing of the aliases needs this to work.
    attestation = labels.get(image.ATTESTATION_LABEL)
    return ArchivedAlias(alias_name(labels[image.ALIAS_LABEL]), revision, attestation.encode() if attestation else None)


def _read_layer(layout: _Layout, layer: _Descriptor, folder: Path, reserve: Callable[[int], object]) -> ArchivedEntry:
    if (start := layout.open(layer).read(len(_ZSTD))) == _ZSTD:
        raise InvalidImportError(
            "The archive's layers are compressed with zstd. Copy it with `skopeo copy --dest-compress-format gzip`."
        )
    stream = blob = _Stream(layout.open(layer), digest=hashlib.sha256())
    if start.startswith(_GZIP):
        stream = _Stream(gzip.GzipFile(fileobj=cast(IO[bytes], blob), mode="rb"))
    with _explained(f"the layer {layer.digest}"):
        with stream.as_tar() as tar:
            entry = _unpack(tar, folder, reserve)
        stream.read(_MAX_PADDING_BYTES)  # The digest also covers what follows the last member.
    _check_digest(layer, blob.digest)
    return entry


def _unpack(tar: tarfile.TarFile, folder: Path, reserve: Callable[[int], object]) -> ArchivedEntry:
    members = _plain_files(_members(tar))
    if (first := next(members, None)) is None or not _name(first).endswith(f"/{MANIFEST}"):
        raise damaged(f"a layer does not begin with an engine's {MANIFEST}")
    manifest = EngineManifest.load(_small(tar, first, image.MAX_JSON_BYTES))
    _check_files(manifest)
    reserve(2 * first.size + sum(it.size for it in manifest.files.values()))
    entry, prefix = ArchivedEntry(folder, manifest), f"{image.entry_folder(manifest.key)}/"
    awaited, side_files = dict(manifest.files), {image.ATTESTATION, image.LABELS, image.TABLE}
    for member in members:
        name = _name(member).removeprefix(prefix) if _name(member).startswith(prefix) else ""
        if expected := awaited.pop(name, None):
            if member.size != expected.size or _write(tar, member, folder / name) != expected:
                raise damaged(f"{name} does not match its digest")
        elif name in side_files:
            side_files.remove(name)
            reserve(2 * min(member.size, _MAX_SIDE_FILE_BYTES))
            data = _small(tar, member, _MAX_SIDE_FILE_BYTES)
            if name == image.ATTESTATION:
                entry.manifest = manifest.model_copy(update={"attestation": data.decode()})
            elif name == image.LABELS:
                entry.labels = TypeAdapter(dict[str, str]).validate_json(data)
            else:
                entry.table = data
        else:
            raise damaged(f"the layer of {manifest.key} has the stray file {member.name!r:.200}")
    if awaited:
        raise damaged(f"the layer of {manifest.key} lacks {min(awaited)}")
    return entry


def _check_files(manifest: EngineManifest) -> None:
    if not is_key(key := manifest.key):
        raise damaged(f"{key!r:.100} is not a key")
    for name, digest in manifest.files.items():
        if not image.is_entry_file(key, name) or digest.size < 0:
            raise damaged(f"the manifest of {key} lists {name!r:.200}, which no entry has")
    for part in (stored.part for stored in manifest.parts):
        if part.key is None and part_name(part.index, "onnx") not in manifest.files:
            raise damaged(f"the manifest of {key} does not list the file of its part {part.index}")
    if manifest.files.get(engine_name(key)) != manifest.engine or bool(manifest.engine) == bool(manifest.parts):
        raise damaged(f"the manifest of {key} does not list its engine")


def _write(tar: tarfile.TarFile, member: tarfile.TarInfo, path: Path) -> FileDigest:
    source = cast(IO[bytes], tar.extractfile(member))
    with path.open("xb") as file:
        writer = HashingWriter(file)
        while chunk := source.read(_CHUNK_BYTES):
            writer.write(chunk)
        writer.wait()
    return writer.digest()

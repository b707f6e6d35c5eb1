"""What a node checks before it uses an engine, and what it remembers in order to notice a replayed alias."""

import hashlib
import logging
import tarfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock
from pydantic import Field

from trtcache.aliases import WHOLE, AliasedEngine, AliasedPart, Node, choose_engine
from trtcache.client.files import replacing
from trtcache.errors import SignatureInvalidError, TargetUnavailableError
from trtcache.record import Record
from trtcache.signatures.bundle import TrustedKeys
from trtcache.signatures.statements import ALARM, BUILT_AGAIN, AliasClaims, EngineClaims
from trtcache.support.checksums import ChecksummedModel, DamagedError

_RESET = "pull with --reset-revision, or call Client.forget_revision"
_log = logging.getLogger("trtcache.client")


class _Seen(ChecksummedModel):
    origin: str
    alias: str
    revision: int


class _AliasedModel(Record):
    """The record of a partitioned model, with the digests that its alias's revision was signed for."""

    signed_parts: list[AliasedPart] = Field(exclude=True)


class SeenRevisions:
    """The highest verified revision of each alias of one server.

    These numbers are kept outside the folder `copies`, so that they outlast the copies of the engines.
    """

    def __init__(self, cache_dir: Path, origin: str) -> None:
        self._folder = cache_dir / "verified"
        self._origin = origin

    def highest(self, name: str) -> int:
        try:
            return _Seen.load((path := self._path(name)).read_bytes()).revision
        except (FileNotFoundError, NotADirectoryError):
            return 0
        except DamagedError:
            raise SignatureInvalidError(
                f"{path}, which holds the last verified revision of {name}, is damaged, so a replay would go "
                f"unnoticed. To start anew, {_RESET}."
            ) from None

    def raise_to(self, name: str, revision: int) -> None:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with FileLock(self._folder / "lock"):
                if revision > self.highest(name):
                    with replacing(self._path(name)) as file:
                        file.write(_Seen(origin=self._origin, alias=name, revision=revision).dump())
        except OSError as error:  # A node with no writable disk is like a new node at every start.
            _log.warning(
                "Revision %d of %s cannot be remembered, so a replay will go unnoticed: %s", revision, name, error
            )

    def forget(self, name: str) -> None:
        with suppress(FileNotFoundError, NotADirectoryError):
            self._path(name).unlink()

    def _path(self, name: str) -> Path:
        return self._folder / hashlib.sha256(f"{self._origin} {name}".encode()).hexdigest()


class Verifier:
    """Each method takes an attestation, or None if there is none, and raises SignatureInvalidError unless it holds."""

    def __init__(self, keys: TrustedKeys, seen: SeenRevisions) -> None:
        self._keys = keys
        self._seen = seen

    def check_engine(self, data: bytes | None, key: str, sha256: str | None, record: Record | None) -> EngineClaims:
        """`key` is the key that the caller asked for. A server could answer with the record of another."""
        subject = f"the engine {key}"
        claims = EngineClaims.read(self._keys.verified(data, subject), subject)
        claims.require_engine(key, sha256)
        if record:
            claims.require_same(EngineClaims.of(record))
        return claims

    def alias_check(self, name: str, member: str | None, node: Node) -> Callable[[bytes | None, Record], AliasedEngine]:
        """Return the check for the answer to a request that is about to be sent.

        The highest revision is read before the request. Otherwise another process could verify a newer revision
        meanwhile, and make an honest answer look like a replay.
        """
        highest, subject = self._seen.highest(name), f"the alias {name}"

        def check(data: bytes | None, record: Record) -> AliasedEngine:
            claims = AliasClaims.read(self._keys.verified(data, subject), subject)
            claims.require_revision(name, record.alias.revision if record.alias else None)
            if claims.revision < highest:
                raise SignatureInvalidError(
                    f"The alias {name} came at revision {claims.revision}, and this node has verified revision "
                    f"{highest} before. Even a rollback adds a revision, so this is a replay, unless the cache was "
                    f"restored or set up anew. In that case, {_RESET}."
                )
            if claims.revision > highest:
                self._seen.raise_to(name, claims.revision)
            return _signed_engine(claims, member or WHOLE, node, record)

        return check


def with_signed_parts(record: Record, signed: AliasedEngine) -> Record:
    """A record has no digests of ONNX parts, so the revision's digests travel with it to `require_signed_parts`."""
    return _AliasedModel(**dict(record), signed_parts=signed.parts) if signed.parts else record


def require_signed_parts(claims: EngineClaims, record: Record, files: Mapping[str, Path]) -> None:
    """Refuse unless the files, by their stored names, are all the ONNX parts that were signed."""
    claims.require_files(files)
    for part in record.signed_parts if isinstance(record, _AliasedModel) else ():
        name = f"part-{part.index}.onnx"
        found = claims.files.get(name), claims.files.get(f"{name}.data")
        if part.key is None and found != (part.sha256, part.data_sha256):
            raise SignatureInvalidError(
                f"The alias was signed for other bytes in {name} of the model {record.key}. {BUILT_AGAIN}"
            )


def require_signed_export(file: BinaryIO, format: str, name: str | None, sha256: str) -> None:
    """Refuse an export unless it has the signed engine where the runtime looks for it, and no file that exports lack.

    A second plan, or a second file under the engine's name, could otherwise be loaded in place of the signed engine.
    """
    name, is_triton = "model" if name is None else name, format.strip().lower() == "triton"
    descriptions = {f"{name}/config.pbtxt"} if is_triton else {f"{name}_ctx.onnx", f"{name}_ctx.txt"}
    file.seek(0)
    with suppress(tarfile.TarError, ValueError), tarfile.open(fileobj=file, mode="r:") as tar:
        *others, engine = members = [it for it in tar if not it.isdir()]
        is_in_place = engine.name == f"{name}/1/model.plan" if is_triton else engine.name.endswith(".engine")
        if is_in_place and all(it.isfile() for it in members) and {it.name for it in others} <= descriptions:
            content: Any = tar.extractfile(engine)
            if hashlib.file_digest(content, "sha256").hexdigest() == sha256:
                return
    raise SignatureInvalidError(f"The export has an engine that was not signed, or an unexpected file. {ALARM}")


def _signed_engine(claims: AliasClaims, member: str, node: Node, record: Record) -> AliasedEngine:
    what = f"Revision {claims.revision} of the alias {claims.alias}"
    signed = next((it for it in claims.by_member.get(member, []) if it.key == record.key), None)
    if signed is None or signed.target != record.target:
        raise SignatureInvalidError(
            f"{what} was not signed for the engine {record.key:.64}, which came for it. {ALARM}"
        )
    if sorted(record.alias.members if record.alias else []) != sorted(claims.members):
        raise SignatureInvalidError(f"{what} was signed with other members than those that came for it. {ALARM}")
    if [it.key for it in signed.parts] != [it.key for it in record.parts or []]:
        raise SignatureInvalidError(f"{what} was signed with other parts than those that came for it. {ALARM}")
    for part, came in zip(signed.parts, record.parts or [], strict=True):
        if part.key and part.sha256 != came.engine_sha256:
            raise SignatureInvalidError(
                f"{what} was signed for the SHA-256 {part.sha256}, and its part {part.key} has {came.engine_sha256}. "
                f"{BUILT_AGAIN}"
            )
    if not signed.parts and signed.sha256 != (found := record.engine.sha256 if record.engine else None):
        raise SignatureInvalidError(
            f"{what} was signed for the SHA-256 {signed.sha256}, and its engine {record.key} has {found}. {BUILT_AGAIN}"
        )
    try:
        return choose_engine(claims.alias, [signed], node)
    except TargetUnavailableError:
        raise SignatureInvalidError(
            f"{what} has the engine {record.key} for {signed.describe()}, and not for this node. {ALARM}"
        ) from None

"""What attestations say: in-toto statements with SLSA provenance, about an engine or about a revision of an alias.

A valid signature on the wrong engine is still a wrong engine, so a verifier compares these claims with what it asked
for and with what it got.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, BaseModel, Field

from trtcache.aliases import WHOLE, AliasedEngine, Revision
from trtcache.errors import SignatureInvalidError
from trtcache.parts import Part, Tensor
from trtcache.record import Record
from trtcache.signatures.bundle import Bundle
from trtcache.support.checksums import FileDigest, canonical_json
from trtcache.target import Target

STATEMENT_TYPE = "https://in-toto.io/Statement/v1"
PREDICATE_TYPE = "https://slsa.dev/provenance/v1"
ALARM = "The cache, or the way to it, may have been tampered with. Run `trtcache verify` there."
BUILT_AGAIN = "If an engine was built again, set the alias again. Otherwise the cache may have been tampered with."


class Claims(BaseModel):
    """The `externalParameters` of a statement."""

    BUILD_TYPE: ClassVar[str]  # This stops a statement about an engine from passing for one about an alias.

    @classmethod
    def read(cls, bundle: Bundle, subject: str) -> Self:
        """Read the claims of a bundle. This does not check its signature."""
        try:
            statement = json.loads(bundle.payload)
            definition = statement["predicate"]["buildDefinition"]
            kind = statement["_type"], statement["predicateType"], definition["buildType"]
            if kind == (STATEMENT_TYPE, PREDICATE_TYPE, cls.BUILD_TYPE):
                return cls.model_validate(definition["externalParameters"])
        except (ValueError, LookupError, TypeError, RecursionError):
            pass
        raise SignatureInvalidError(
            f"The attestation of {subject} is damaged, or is about another kind of thing. `trtcache sign` makes a new "
            "one."
        )

    def statement(
        self, subjects: Mapping[str, str], inputs: Mapping[str, str], details: Mapping[str, Any], version: str
    ) -> bytes:
        """The payload to sign. `subjects` and `inputs` map the names of files to their SHA-256 in hex."""
        definition = {
            "buildType": self.BUILD_TYPE,
            "externalParameters": self.model_dump(mode="json", exclude_unset=True),
            "internalParameters": details,
            "resolvedDependencies": _descriptors(inputs),
        }
        run = {"builder": {"id": "urn:trtcache", "version": {"trtcache": version}}}
        return canonical_json(
            {
                "_type": STATEMENT_TYPE,
                "subject": _descriptors(subjects),
                "predicateType": PREDICATE_TYPE,
                "predicate": {"buildDefinition": definition, "runDetails": run},
            }
        )


class PartClaims(BaseModel):
    """A part of a partitioned model. An engine part has an attestation of its own, under its key."""

    index: int
    kind: str
    key: str | None
    inputs: list[Tensor]
    outputs: list[Tensor]

    @classmethod
    def of(cls, part: Part) -> Self:
        return cls(**{name: getattr(part, name) for name in cls.model_fields})


class EngineClaims(Claims):
    BUILD_TYPE = "urn:trtcache:engine:v1"

    key: str
    sha256: str | None  # A partitioned model has no engine of its own.
    target: Target
    key_parts: dict[str, Any]  # A node reads from these whether to let the engine run host code.
    parts: list[PartClaims] = []
    files: dict[str, str] = {}  # These are the SHA-256 of a partitioned model's files, by name.
    tables: dict[str, str] = {}  # This is the SHA-256 of the calibration table, by the table's key.
    source: dict[str, str] = {}  # These are the SHA-256 of the model and the data, which a rebuild will use again.

    @classmethod
    def of(cls, record: Record) -> Self:
        """What a record claims. It gives no digests of parts, tables or the source."""
        return cls(
            key=record.key,
            sha256=record.engine.sha256 if record.engine else None,
            target=record.target,
            key_parts=record.key_parts,
            parts=[PartClaims.of(part) for part in record.parts or []],
        )

    def require_engine(self, key: str, sha256: str | None) -> None:
        """Refuse unless these claims are about exactly this key and these bytes."""
        if self.key != key:
            raise SignatureInvalidError(
                f"The attestation that came for the engine {key} is about another one, {self.key:.64}. {ALARM}"
            )
        if self.sha256 != sha256:
            raise SignatureInvalidError(
                f"The engine {key} has the SHA-256 {sha256}, but {self.sha256} was signed. {ALARM}"
            )

    def require_files(self, files: Mapping[str, Path]) -> None:
        """Refuse unless these files of a partitioned model, by their stored names, have the signed bytes."""
        onnx = [f"part-{part.index}.onnx{end}" for part in self.parts if part.key is None for end in ("", ".data")]
        if lacking := [name for name in onnx if name in self.files and name not in files]:
            raise SignatureInvalidError(f"The model {self.key} came without its signed file {lacking[0]}. {ALARM}")
        for name, path in files.items():
            if FileDigest.of_file(path).sha256 != self.files.get(name):
                raise SignatureInvalidError(f"{name} of the model {self.key} differs from what was signed. {ALARM}")

    def require_same(self, found: "EngineClaims") -> None:
        """Refuse unless what a record or a manifest says is what was signed."""
        self.require_engine(found.key, found.sha256)
        optional = ["files"] * bool(found.files) + ["source"] * bool(self.source and found.source)
        for name in ("target", "key_parts", "parts", *optional):
            if self.model_dump(mode="json", include={name}) != found.model_dump(mode="json", include={name}):
                raise SignatureInvalidError(f"The engine {self.key} differs in `{name}` from what was signed. {ALARM}")


def _signed_fields(engine: AliasedEngine) -> AliasedEngine:
    """Keep only the fields that identify the engine and its target. Its display name can change after signing."""
    names = ("key", "sha256", "parts", "target", "version_compatible", "min_compute_capability", "embeds_plugins")
    return AliasedEngine(**{name: getattr(engine, name) for name in names})


_SignedEngine = Annotated[AliasedEngine, AfterValidator(_signed_fields)]


class AliasClaims(Claims):
    BUILD_TYPE = "urn:trtcache:alias:v1"

    alias: str
    revision: int
    engines: list[_SignedEngine]
    members: dict[str, list[_SignedEngine]]

    @classmethod
    def of(cls, name: str, revision: Revision) -> Self:
        return cls(alias=name, revision=revision.revision, engines=revision.engines, members=revision.members)

    @property
    def by_member(self) -> dict[str, list[AliasedEngine]]:
        return self.members or {WHOLE: self.engines}

    def require_revision(self, name: str, number: int | None) -> None:
        if self.alias != name or number not in (None, self.revision):
            raise SignatureInvalidError(
                f"The attestation that came for the alias {name}{f', revision {number},' if number else ''} is about "
                f"revision {self.revision} of {self.alias!r:.250}. {ALARM}"
            )

    def require_same(self, found: "AliasClaims") -> None:
        self.require_revision(found.alias, found.revision)
        if self.model_dump() != found.model_dump():
            raise SignatureInvalidError(
                f"Revision {self.revision} of the alias {self.alias} was signed for other engines or other bytes than "
                f"it has now. {BUILT_AGAIN}"
            )


class SignedItem(BaseModel):
    """An engine, or a revision of an alias."""

    key: str | None = None
    alias: str | None = None
    revision: int | None = None
    is_new: bool = Field(description="False if the same key had signed it before.")


class Signed(BaseModel):
    key_id: str = Field(description="The SHA-256 of the signing key's public PEM.")
    items: list[SignedItem]
    warnings: list[str] = []


def _descriptors(digests: Mapping[str, str]) -> list[dict[str, Any]]:
    return [{"name": name, "digest": {"sha256": sha256}} for name, sha256 in digests.items()]

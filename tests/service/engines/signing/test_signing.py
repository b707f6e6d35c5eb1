"""Who signs what and when, on the server's side."""

import base64
import hashlib
import json

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.support import models, signing
from tests.support.desk import DAMAGES, Desk, Order, flip
from tests.support.signing import key_pair, trusting
from tests.support.stories import partition
from trtcache.aliases import Node
from trtcache.errors import EngineNotKeptError, InvalidOptionsError, NotFoundError, SignatureInvalidError
from trtcache.signatures.bundle import TrustedKeys
from trtcache_service.engines.signing.key import create_signing_key, read_signing_key


def signed_desk(folder, name="main", **settings):
    return Desk(folder, signing_key=key_pair(name).private, **settings)


def statement(data, name="main"):
    return json.loads(TrustedKeys.read(key_pair(name).public).verified(data, "it").payload)


def is_signed(desk, alias):
    return desk.store.attestations.of_revision(alias, desk.service.aliases.get(alias).revision) is not None


def test_an_engine_is_signed_as_it_is_published(folder):
    with signed_desk(folder) as desk:
        record = desk.build(order := Order("int8"))
        data = desk.service.signatures.of_engine(record.key)
    bundle, said = json.loads(data), statement(data)
    assert (
        bundle["verificationMaterial"]["publicKey"]["hint"]
        == hashlib.sha256(key_pair().public.read_bytes()).hexdigest()
    )
    assert [it["digest"] for it in said["subject"]] == [{"sha256": record.engine.sha256}]
    definition = said["predicate"]["buildDefinition"]
    claims = definition["externalParameters"]
    assert (claims["key"], claims["target"]) == (record.key, record.target.model_dump())
    inputs = {it["name"]: f"sha256:{it['digest']['sha256']}" for it in definition["resolvedDependencies"]}
    assert inputs == {part: models.digest(it) for part, it in order.files.items()}
    assert record.links["attestation"].endswith("/attestation")


def test_no_read_or_move_signs_unsigned_bytes_and_sign_does(folder):
    with Desk(folder) as desk:
        key = desk.build(order := Order()).key
        assert "SIGNING_KEY" in desk.service.aliases.set("a", [key])[0].warnings[-1]
        with pytest.raises(InvalidOptionsError, match="no key to sign with"):
            desk.service.signatures.sign_engine(key)
    with signed_desk(folder) as desk:
        service = desk.service
        assert desk.submit(order).cached
        service.aliases.set("a", [desk.build(Order()).key])
        assert is_signed(desk, "a")
        for moved in (service.aliases.roll_back("a"), service.aliases.set("a", [key])[0]):
            assert f"no signature for the engine {key}" in moved.warnings[-1]
        assert service.verify().unsigned == [key, "a"]
        for read in (lambda: service.signatures.of_engine(key), lambda: service.signatures.of_alias("a")):
            with pytest.raises(NotFoundError, match="no attestation"):
                read()

        signed = service.signatures.sign_alias("a")
        assert [(it.key or it.revision, it.is_new) for it in signed.items] == [(key, True), (3, True)]
        assert not any(it.is_new for it in service.signatures.sign_alias("a").items)
        assert (service.aliases.get("a").revision, service.verify().unsigned) == (3, [])
        details = statement(service.signatures.of_engine(key))["predicate"]["buildDefinition"]["internalParameters"]
        assert details["signed_afterwards"]


def test_a_swapped_engine_is_reported_and_never_signed(folder):
    with signed_desk(folder) as desk:
        service, key = desk.service, desk.build(Order()).key
        service.aliases.set("a", [key])
        signing.swap_engine(folder / "cache", key)
        assert {(it.kind, it.key) for it in service.verify().damaged} == {("attestations", key), ("attestations", "a")}
        with pytest.raises(EngineNotKeptError, match="other bytes"):
            service.signatures.sign_alias("a")
        with pytest.raises(SignatureInvalidError, match="was signed"):
            service.signatures.sign_engine(key)
        moved = service.aliases.set("a", [key])[0]
        assert (moved.revision, is_signed(desk, "a"), "was signed" in moved.warnings[-1]) == (2, False, True)


def test_a_source_that_was_exchanged_stops_the_signing_of_revisions(folder):
    with signed_desk(folder) as desk:
        key, other = (desk.build(Order()).key for _ in range(2))
        signing.change_manifest(folder / "cache", key, source=desk.store.entries.manifest(other).source)
        assert "differs in `source`" in desk.service.aliases.set("a", [key])[0].warnings[-1]


def test_a_dry_run_of_verify_leaves_a_damaged_engine_of_a_signed_alias_in_place(folder):
    with signed_desk(folder) as desk:
        desk.service.aliases.set("a", [key := desk.build(Order()).key])
        flip(next(desk.layout.entry(key).glob("*.engine")))
        assert [it.kind for it in desk.service.verify(dry_run=True).damaged] == ["engines"]
        assert desk.layout.entry(key).exists()


def test_a_new_key_signs_revisions_of_old_engines_only_if_the_old_key_is_trusted(folder):
    with signed_desk(folder, "old") as desk:
        key = desk.build(Order()).key
        before = statement(desk.service.signatures.of_engine(key), "old")
    with signed_desk(folder) as desk:
        assert "the trusted keys are" in desk.service.aliases.set("a", [key])[0].warnings[-1]
    with signed_desk(folder, verify_key=key_pair("old").public) as desk:
        again = desk.service.aliases.set("a", [key])[0]
        assert (again.revision, again.warnings, is_signed(desk, "a")) == (1, [], True)
        desk.service.signatures.sign_alias("a")
        assert statement(desk.service.signatures.of_engine(key)) == before


@pytest.mark.parametrize("is_deleted", [False, True])
def test_rollbacks_work_after_the_key_is_replaced(folder, is_deleted):
    with signed_desk(folder, "old") as desk:
        whole, _ = partition(desk, Order(), Order())
        desk.work()
        for key in (desk.build(Order()).key, whole, desk.build(Order()).key):
            desk.service.aliases.set("a", [key])
        if is_deleted:
            desk.service.aliases.delete("a")
    with signed_desk(folder, verify_key=key_pair("old").public, keep_revisions=1 + is_deleted) as desk:
        assert desk.service.signatures.sign_alias("a").warnings == []
        assert statement(desk.service.signatures.of_alias("a", 2), "old")
    with signed_desk(folder) as desk:
        desk.service.aliases.roll_back("a", 2)
        assert statement(desk.service.signatures.of_alias("a"))
        warning = desk.service.aliases.roll_back("a", 1).warnings[-1]
        assert ("run `trtcache sign a`" in warning, "add it to" in warning, is_signed(desk, "a")) == (
            True,
            False,
            False,
        )
        desk.service.signatures.sign_alias("a")
        assert statement(desk.service.signatures.of_alias("a"))


def test_signing_an_alias_vouches_for_no_engine_kept_for_rollbacks(folder):
    with signed_desk(folder, "old") as desk:
        stripped, swapped, removed, current = keys = [desk.build(Order()).key for _ in range(4)]
        for key in keys:
            desk.service.aliases.set("a", [key])
        desk.service.delete(removed)
    signing.change_manifest(folder / "cache", stripped, attestation=None)
    signing.swap_engine(folder / "cache", swapped)
    with signed_desk(folder, verify_key=key_pair("old").public) as desk:
        signed = desk.service.signatures.sign_alias("a")
        assert [it.key for it in signed.items] == [current, None]
        assert [key in text for key, text in zip((swapped, stripped), signed.warnings, strict=True)] == [True, True]
        assert signing.read_manifest(folder / "cache", stripped).attestation is None
        assert statement(desk.service.signatures.of_engine(swapped), "old")


def test_a_revision_covers_members_and_parts(folder):
    with signed_desk(folder) as desk:
        whole, parts = partition(desk, Order(), Order())
        desk.work()
        keys = [*parts, desk.build(Order()).key]
        members = {"encoder": [whole], "decoder": keys[-1:]}
        desk.service.aliases.set("a", members)
        digests = {it["digest"]["sha256"] for it in statement(desk.service.signatures.of_alias("a"))["subject"]}
        assert digests == {desk.service.record(key).engine.sha256 for key in keys}

        signing.change_manifest(folder / "cache", parts[1], attestation=None)
        assert f"no signature for the engine {parts[1]}" in desk.service.aliases.set("b", members)[0].warnings[-1]
        assert [it.key for it in desk.service.signatures.sign_alias("b").items if it.is_new] == [parts[1], None]


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_attestation_costs_only_the_attestation(folder, damage):
    with signed_desk(folder) as desk:
        service, key = desk.service, desk.build(order := Order()).key
        service.aliases.set("a", [key])
        damage(folder / "cache/v1/aliases/a/1/attestation.json")
        signing.change_manifest(folder / "cache", key, attestation="{")
        assert desk.submit(order).cached
        assert service.aliases.resolve("a", Node())[0].key == key
        with pytest.raises(NotFoundError, match="damaged attestation"):
            service.signatures.of_engine(key)
        found = service.verify()
        assert {it.key for it in found.damaged} | set(found.unsigned) == {key, "a"}
        service.signatures.sign_alias("a")
        assert ((found := service.verify()).damaged, found.unsigned, desk.builds) == ([], [], 1)


def test_a_key_is_private_and_never_overwritten(tmp_path):
    public, _ = create_signing_key(private := tmp_path / "new" / "k.pem")
    assert private.stat().st_mode & 0o077 == 0
    private.rename(moved := tmp_path / "moved.pem")
    with pytest.raises(InvalidOptionsError, match="exists"):
        create_signing_key(private)
    assert (private.exists(), public.read_bytes()) == (False, read_signing_key(moved).public_pem)


def _pems(curve, encryption=None):
    key, pem = ec.generate_private_key(curve), serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, encryption or serialization.NoEncryption())
    return private, key.public_key().public_bytes(pem, serialization.PublicFormat.SubjectPublicKeyInfo)


def test_key_files_that_cannot_be_used_say_why(tmp_path):
    path, (private, public), other_curve = tmp_path / "secret-name", _pems(ec.SECP256R1()), _pems(ec.SECP384R1())
    locked = _pems(ec.SECP256R1(), serialization.BestAvailableEncryption(b"x"))[0]
    for data, fault in (
        (public, "public key"),
        (other_curve[0], "P-256"),
        (locked, "password"),
        (b"", "not a private"),
    ):
        path.write_bytes(data)
        with pytest.raises(InvalidOptionsError, match=fault) as caught:
            read_signing_key(path)
        assert "secret-name" not in caught.value.detail
    noise = b"-----BEGIN PUBLIC KEY-----\n" + base64.b64encode(b"0\x03abc") + b"\n-----END PUBLIC KEY-----"
    bad = [(private, "private key"), (other_curve[1], "P-256"), (noise, "damaged"), (b"", "whole PEM")]
    for data, fault in (*bad, (public + public[:80], "whole PEM"), (public * 1000, "limit")):
        path.write_bytes(data)
        with pytest.raises(InvalidOptionsError, match=fault):
            TrustedKeys.read(path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_key_files_from_windows_work(tmp_path, encoding):
    both, private = trusting(tmp_path / "keys", "old", "main"), tmp_path / "private"
    expected = TrustedKeys.read(both).ids
    for source, path in ((both, both), (key_pair().private, private)):
        path.write_bytes(source.read_text().replace("\n", "\r\n").encode(encoding))
    assert (TrustedKeys.read(both).ids, read_signing_key(private).id) == (expected, expected[1])

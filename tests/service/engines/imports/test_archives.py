"""OCI archives, between two caches in this process."""

import json
import random
import tarfile

import pytest

from tests.support import signing
from tests.support.desk import Desk, Order
from tests.support.signing import archive_of, files_in, import_archive, key_pair, repacked, tar_of
from tests.support.stories import partition
from trtcache.aliases import Node
from trtcache.errors import (
    CacheFullError,
    InUseError,
    InvalidImportError,
    PreconditionFailedError,
    SignatureInvalidError,
    TooLargeError,
)
from trtcache.store.manifests import EngineManifest
from trtcache.support.checksums import FileDigest


@pytest.fixture
def origin(folder):
    """Its alias `a` is at revision 2, with an INT8 engine."""
    with Desk(folder / "origin", signing_key=key_pair().private) as desk:
        desk.order = Order("int8", labels={"team": "x"})
        for order in (Order(), desk.order):
            desk.service.aliases.set("a", [desk.build(order).key], message="why")
        yield desk


@pytest.fixture
def site(folder):
    with Desk(folder / "site") as desk:
        yield desk


def assert_refused(site, data, error, match=None):
    with pytest.raises(error, match=match):
        import_archive(site, data)
    assert (site.listed(), site.layout.keys("calibration"), site.service.aliases.all()) == ([], [], [])
    assert site.temporaries() == []


def named(files, ending):
    return next(name for name in files if name.endswith(ending))


def with_manifest(change):
    def in_layer(files):
        manifest = EngineManifest.load(files[name := named(files, "manifest.json")])
        change(manifest, files)
        files[name] = manifest.dump()

    return in_layer


@pytest.mark.parametrize("compress", [False, True])
def test_an_alias_arrives_whole_and_its_engine_answers_builds(origin, site, compress):
    key, data = origin.order.key, archive_of(origin, "a")
    assert data == archive_of(origin, "a")
    result = import_archive(site, repacked(data, compress=True) if compress else data)
    assert (result.changed, result.alias.revision, result.alias.message) == (True, 2, "why")
    assert (site.engine(key), site.files.table(key)) == (origin.engine(key), origin.files.table(key))
    assert site.service.signatures.of_alias("a") == origin.service.signatures.of_alias("a")
    assert site.service.signatures.of_engine(key) == origin.service.signatures.of_engine(key)
    hit = site.submit(origin.order)
    assert (hit.cached, hit.labels, "info" in hit.links, site.builds) == (True, {"team": "x"}, True, 0)
    assert not import_archive(site, data).changed
    assert site.service.aliases.set("a", [site.build(Order()).key])[0].revision == 3
    assert site.service.aliases.roll_back("a").keys == [key]
    site.assert_tidy()


def test_a_docker_archive_is_not_called_damaged(site):
    link = tarfile.TarInfo("0a/layer.tar")
    link.type, link.linkname = tarfile.SYMTYPE, "../0b.tar"
    data = tar_of({"0b.tar": b"", link.name: link, "manifest.json": b"[]", "repositories": b"{}"})
    assert_refused(site, data, InvalidImportError, "oci-archive:FILE, not to docker-archive")


def test_members_and_parts_arrive(origin, site):
    whole, parts = partition(origin, Order(), Order())
    origin.work()
    origin.service.aliases.set("b", {"encoder": [whole], "decoder": [origin.order.key]})
    result = import_archive(site, archive_of(origin, "b"))
    assert {it.key for it in result.engines} == {whole, *parts, origin.order.key}
    record = site.service.aliases.resolve("b", Node(), "encoder")[0]
    assert (record.status, [it.key for it in record.parts], site.service.verify().damaged) == ("ready", parts, [])


def test_other_bytes_under_a_key_stop_the_whole_import(origin, site):
    origin.service.aliases.set("b", {"one": [origin.build(Order()).key], "two": [origin.order.key]})
    site.build(origin.order)
    with pytest.raises(InUseError, match="other bytes"):
        import_archive(site, archive_of(origin, "b"))
    assert (site.listed(), site.service.aliases.all()) == ([origin.order.key], [])


def test_a_revision_keeps_its_number(origin, site):
    second = archive_of(origin, "a")
    for _ in range(2):
        site.service.aliases.set("a", [site.build(Order()).key])
    with pytest.raises(PreconditionFailedError, match="has other engines"):
        import_archive(site, second)
    assert origin.order.key not in site.listed()
    origin.service.aliases.roll_back("a")
    third = archive_of(origin, "a")
    origin.service.aliases.roll_back("a")
    assert import_archive(site, fourth := archive_of(origin, "a")).alias.revision == 4
    with pytest.raises(PreconditionFailedError, match="never imported"):
        import_archive(site, third)
    site.service.aliases.delete("a")
    assert "has been deleted" in import_archive(site, fourth).warnings[-1]


def test_damage_anywhere_in_a_blob_imports_nothing(origin, site):
    rng = random.Random(0)
    for data in (plain := archive_of(origin, "a"), repacked(plain, compress=True)):
        files = files_in(data)
        for name in (name for name in files if name.startswith("blobs/")):
            for position in (0, len(files[name]) - 1, *rng.sample(range(len(files[name])), 8)):
                (blob := bytearray(files[name]))[position] ^= 1
                assert_refused(site, tar_of(files | {name: bytes(blob)}), InvalidImportError)
            assert_refused(site, tar_of({it: files[it] for it in files if it != name}), InvalidImportError)
        for size in (0, 100, 512, *rng.sample(range(len(data.rstrip(b"\0")) - 1), 10)):
            assert_refused(site, data[:size], InvalidImportError)


def test_no_path_leaves_the_cache(origin, site, folder):
    data, outside = archive_of(origin, "a"), folder / "outside"
    link = tarfile.TarInfo("link")
    link.type, link.linkname = tarfile.SYMTYPE, str(folder)

    def listing(name):
        def change(manifest, files):
            manifest.files[name] = FileDigest.of_bytes(b"x")
            files[f"engines/{manifest.key}/{name}"] = b"x"

        return with_manifest(change)

    for extra in ({"../../../../../outside": b"x"}, {str(outside): b"x"}, {"link": link, "link/outside": b"x"}):
        assert_refused(site, tar_of(files_in(data) | extra), InvalidImportError, "leaves the archive")
        assert_refused(site, repacked(data, layer=lambda it: it.update(extra)), InvalidImportError)  # noqa: B023
    for name in ("../../../../../outside", str(outside), "manifest.json.bak"):
        assert_refused(site, repacked(data, layer=listing(name)), InvalidImportError, "no entry has")
    renamed = repacked(data, labels=lambda it: it.update({"trtcache.alias": "../../../../outside"}))
    assert_refused(site, renamed, InvalidImportError, "alias is malformed")
    assert list(folder.rglob("outside")) == []


def test_content_that_does_not_fit_its_signature_is_refused(origin, site):
    data = archive_of(origin, "a")
    with origin.service.archives.of_engine(origin.order.key) as archive:
        alone = b"".join(archive.chunks())

    def swap(manifest, files):
        files[name := named(files, ".engine")] = signing.plan()
        manifest.engine = manifest.files[name.rpartition("/")[2]] = FileDigest.of_bytes(files[name])

    def renumber(labels):
        labels["trtcache.alias.revision"] = json.dumps(json.loads(labels["trtcache.alias.revision"]) | {"revision": 9})

    def other_backend(manifest, files):
        manifest.spec.target = manifest.spec.target.model_copy(update={"backend": "unknown"})

    assert_refused(site, repacked(alone, layer=with_manifest(swap)), SignatureInvalidError, "was signed")
    assert_refused(site, repacked(data, layer=with_manifest(swap)), InvalidImportError, "other bytes")
    assert_refused(site, repacked(data, labels=renumber), SignatureInvalidError, "is about revision 2")
    for change in (other_backend, lambda manifest, _: manifest.spec.key_parts.update(options=1)):
        assert_refused(site, repacked(alone, layer=with_manifest(change)), InvalidImportError, "malformed")
    other_table = repacked(data, layer=lambda files: files.update({named(files, ".cache"): b"TRT-1-X\n"}))
    assert "table" in import_archive(site, other_table).warnings[-1]
    assert site.layout.keys("calibration") == []


def test_with_verify_key_only_trusted_archives_come_in(origin, folder):
    data = archive_of(origin, "a")
    stripped = repacked(data, layer=lambda files: files.pop(named(files, "attestation.json")))
    with Desk(folder / "site", verify_key=key_pair("old").public) as site:
        assert_refused(site, data, SignatureInvalidError, "No key in VERIFY_KEY")
    with Desk(folder / "site", verify_key=key_pair().public) as site:
        assert_refused(site, stripped, SignatureInvalidError, "No key in VERIFY_KEY")
        assert import_archive(site, data).warnings == []


def test_an_import_never_signs_and_a_later_one_brings_the_signatures(origin, folder):
    data, key = archive_of(origin, "a"), origin.order.key
    stripped = repacked(
        data,
        layer=lambda files: files.pop(named(files, "attestation.json")),
        labels=lambda labels: labels.pop("trtcache.alias.attestation"),
    )
    with Desk(folder / "site", signing_key=key_pair("old").private) as site:
        assert "not signed" in import_archive(site, stripped).warnings[0]
        assert (site.store.entries.manifest(key).attestation, site.store.attestations.of_revision("a", 2)) == (
            None,
            None,
        )
        assert import_archive(site, data).changed
        assert site.service.signatures.of_alias("a") == origin.service.signatures.of_alias("a")
        assert site.service.signatures.of_engine(key) == origin.service.signatures.of_engine(key)


def test_an_archive_is_refused_before_it_expands_past_a_limit(origin, folder):
    origin.padding = 3_000_000
    origin.service.aliases.set("b", [origin.build(Order()).key])
    data = repacked(archive_of(origin, "b"), compress=True)
    assert len(data) < 100_000
    for settings, error in (({"max_upload": 1_000_000}, TooLargeError), ({"max_size": 1_000_000}, CacheFullError)):
        with Desk(folder / "site", **settings) as site:
            assert_refused(site, data, error)
    with Desk(folder / "site") as site:
        long_name = repacked(data, layer=lambda files: files.update({"x" * 5_000_000: b""}), compress=True)
        assert_refused(site, long_name, InvalidImportError, "far too long")


def test_long_headers_cannot_fill_the_memory(origin, site):
    (folder := tarfile.TarInfo("x" * 100_000)).type = tarfile.DIRTYPE
    data = repacked(archive_of(origin, "a"), layer=lambda files: files.update(folder=folder), compress=True)
    assert_refused(site, data, InvalidImportError, "header of a member")


def test_a_model_that_lacks_an_onnx_part_is_refused(origin, site):
    whole, _ = partition(origin, Order(), Order())
    origin.work()
    with origin.service.archives.of_engine(whole) as archive:
        data = b"".join(archive.chunks())

    def add_part(manifest, _):
        for stored in manifest.parts[:1]:
            part = stored.part.model_copy(update={"index": 9, "kind": "onnx", "key": None})
            manifest.parts.append(stored.model_copy(update={"part": part, "request": None}))

    assert_refused(site, repacked(data, layer=with_manifest(add_part)), InvalidImportError, "its part 9")

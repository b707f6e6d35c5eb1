"""Damage on a node and in the bucket, and buckets that must be refused."""

import socket
import subprocess
import sys

import pytest

from tests.fleet.bucket_server import NAME
from tests.support import models
from tests.support.desk import Order, flip
from tests.support.production import SIDE_FILES, Production, matching
from trtcache.errors import BlobMissingError, InUseError, InvalidOptionsError, NotFoundError, UnavailableError
from trtcache.store import outage
from trtcache.store.bucket import prune as collecting
from trtcache.store.bucket import transfers
from trtcache.store.bucket.objects import Objects
from trtcache.store.names import engine_name
from trtcache.store.outage import BucketDownError
from trtcache.support.checksums import DamagedError, FileDigest
from trtcache.support.retry import Backoff

pytestmark = pytest.mark.fleet


def test_a_damaged_copy_is_fetched_again_and_the_bucket_is_left_alone(fleet):
    node, order = fleet.node(), Order("int8")
    record = node.build(order)
    key, engine, before = record.key, node.engine(record.key), fleet.names("engines/")
    entry, table = node.layout.entry(key), next(node.layout.item("calibration", record.calibration.key).glob("*.cache"))
    for path in (entry / engine_name(key), entry / "manifest.json", table):
        flip(path)
        assert node.submit(order).cached
        assert node.engine(key) == engine
    flip(entry / engine_name(key))
    assert [(it.kind, it.key) for it in node.store.verify() if it.fault] == [("engines", key)]
    assert (node.listed(), node.engine(key), node.builds, fleet.names("engines/")) == ([key], engine, 1, before)


@pytest.mark.parametrize(
    ("damage", "folder", "ending"),
    [
        ("flip", "engines/", ".engine"),
        ("delete", "engines/", ".engine"),
        ("delete", "engines/", "manifest.json"),
    ],
)
def test_damage_in_the_bucket_is_a_miss_and_the_next_request_rebuilds(fleet, damage, folder, ending):
    first, second, order = fleet.node(), fleet.node(), Order()
    old = first.build(order)
    first.service.pin(old.key)
    getattr(fleet, damage)(fleet.name(folder, ending))

    def pull():
        return second.engine(second.service.record(old.key).key)

    with pytest.raises(NotFoundError):
        pull()
    new = second.build(order)
    assert (new.pinned, second.builds) == (True, 1)
    assert first.listed(sha256=new.engine.sha256) == [old.key]
    assert first.engine(old.key) == pull()


# A lost manifest is left out, as removing it is how an engine is deleted.
@pytest.mark.parametrize(
    ("damage", "kind", "ending", "lost"),
    [*(("flip", *it) for it in SIDE_FILES), *(("delete", *it) for it in SIDE_FILES[1:])],
)
def test_a_sound_engine_outlives_every_other_object(fleet, kind, ending, lost, damage):
    production = Production(fleet.node())
    getattr(fleet, damage)(matching(fleet.names(f"{kind}/"), ending))
    production.assert_only_loss_is(fleet.node(), lost)


def test_an_alias_that_cannot_be_read_protects_its_engine_in_the_bucket(fleet, monkeypatch):
    production, node = Production(fleet.node()), fleet.node()
    for name in fleet.names("aliases/"):
        fleet.write(name, b"")
    monkeypatch.setattr(collecting, "GRACE_SECONDS", -5)
    node.store.prune(unused_for=-5)
    with pytest.raises(InUseError, match="may be in the alias"):
        node.service.delete(production.key)
    assert ([it.damaged for it in node.service.aliases.all()], node.engine(production.key)) == (
        [True],
        production.engine,
    )


def test_verify_finds_what_the_bucket_has_lost(fleet):
    node = fleet.node()
    whole, lost = node.build(Order()).key, node.build(Order()).key
    fleet.delete(fleet.name("engines/", engine_name(lost)))
    for dry_run, listed in ((True, [lost, whole]), (False, [whole])):
        assert [(it.kind, it.key) for it in node.store.verify(dry_run=dry_run) if it.fault] == [
            ("bucket/engines", lost)
        ]
        assert node.listed() == listed


def test_a_damaged_upload_in_the_bucket_is_asked_for_again(fleet):
    first, second, order = fleet.node(), fleet.node(), Order()
    digest = first.put_blob(order.files["model"])
    fleet.flip(fleet.name("blobs/", digest[7:]))
    with pytest.raises(BlobMissingError):
        second.submit(order, upload=False)
    second.build(order)
    assert models.digest(fleet.read(fleet.name("blobs/", digest[7:]))) == digest


@pytest.mark.parametrize("size", [10, 2 << 20, 16 << 20])
def test_wrong_bytes_never_become_an_object(fleet, size):
    objects, path = fleet.node().tier.objects, fleet.folder / "file"
    path.write_bytes(bytes(size))
    with pytest.raises(DamagedError):
        transfers.upload(objects, "blobs/file", path, FileDigest(size=size, sha256="0" * 64))
    assert fleet.names("blobs/") == list(objects.unfinished_uploads()) == []


@pytest.mark.parametrize("is_kept", [True, False])
def test_a_job_outlasts_a_lost_answer_to_each_of_its_writes(fleet, monkeypatch, is_kept):
    node, other, order = fleet.node(), fleet.node(), Order("int8", use_static_engine=is_kept, labels={"a": "1"})
    key, objects, seen = node.submit(order).key, node.tier.objects, set()
    monkeypatch.setattr(outage, "_BACKOFF", Backoff(0, 0))

    def losing(write):
        def lose_first_answer(name, *arguments):
            answer = write(name, *arguments)
            if (which := (write.__name__, name.partition(".")[0])) not in seen:
                seen.add(which)
                assert not other.tier.bucket.entries.find(key).manifest or other.engine(key)
                raise BucketDownError("The answer was lost.")
            return answer

        return lose_first_answer

    for write in (objects.put, objects.try_put, objects.delete, objects.delete_if):
        monkeypatch.setattr(objects, write.__name__, losing(write))
    node.work()
    monkeypatch.undo()
    node.tier.bucket.finish_interrupted()
    assert {name.partition("/")[0] for _, name in seen} >= {"calibration", "engines", "labels", "locks", "changes"}
    assert (other.listed(labels=["a=1"]), node.builds, fleet.names("locks/")) == ([key], 1, [])
    assert other.service.record(key) == node.service.record(key)
    assert other.engine(key) == node.engine(key)


def test_a_node_starts_and_serves_its_hits_while_the_bucket_is_down(fleet, monkeypatch):
    order = Order("int8")
    engine = (node := fleet.node("warm")).engine(node.build(order).key)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        restarted = fleet.node("warm")
        assert restarted.submit(order, upload=False).cached
        assert restarted.engine(order.key) == engine
        with pytest.raises(BucketDownError, match="does not answer"):
            restarted.submit(Order())
        assert restarted.store.jobs.all() == []


def test_a_directory_and_a_bucket_that_do_not_belong_together_are_refused(fleet, bucket_server):
    key = fleet.node("alone", bucket=None).build(Order()).key
    with pytest.raises(UnavailableError, match="trtcache move-in"):
        fleet.node("alone")
    assert fleet.node("alone", bucket=None).listed() == [key]

    fleet.node("tier")
    with pytest.raises(UnavailableError, match="Set TRTCACHE_BUCKET"):
        fleet.node("tier", bucket=None)
    with pytest.raises(UnavailableError, match="another bucket"):
        fleet.node("tier", bucket=bucket_server.environment()["TRTCACHE_BUCKET"])


def test_a_bucket_that_cannot_be_used_is_refused_with_the_remedy(fleet, bucket_server, monkeypatch):
    for url in ("trtcache", "https://trtcache", "s3://", f"s3://{NAME}/../up", f"s3://{NAME}/a b"):
        with pytest.raises(InvalidOptionsError, match="Write s3://NAME"):
            Objects(url)
    with pytest.raises(UnavailableError, match="There is no bucket absent"):
        fleet.node(bucket="s3://absent/prefix")
    with monkeypatch.context() as lax:
        lax.setattr(Objects, "try_put", lambda self, name, data, etag: self.put(name, data) or True)
        with pytest.raises(UnavailableError, match="conditional writes"):
            fleet.node()
    bucket_server.client.put_object(Bucket=NAME, Key=f"{fleet.url.rpartition('/')[2]}/v2/bucket.json", Body=b"{}")
    with pytest.raises(UnavailableError, match="has format v2"):
        fleet.node()
    assert fleet.names() == []
    with monkeypatch.context() as mistyped:
        mistyped.setenv("AWS_SECRET_ACCESS_KEY", "mistyped")
        with pytest.raises(UnavailableError, match="SignatureDoesNotMatch"):
            fleet.node()


def test_one_machine_imports_nothing_of_the_bucket(tmp_path):
    script = """
import pathlib, sys
from trtcache.store.store import Store
(store := Store(pathlib.Path(sys.argv[1]))).open()
store.prune()
print([name for name in sys.modules if "boto" in name or "bucket" in name])
"""
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True) == "[]\n"

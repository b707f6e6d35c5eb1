"""Pruning a bucket, and moving a directory into one."""

import json

import pytest
from typer.testing import CliRunner

from tests.support import models
from tests.support.desk import Order, flip, recording
from tests.support.server import eventually
from trtcache.errors import InUseError, UnavailableError
from trtcache.store import kinds
from trtcache.store.bucket import prune as collecting
from trtcache.store.bucket import uses
from trtcache.store.names import engine_name
from trtcache.store.store import move_into_bucket
from trtcache_service.cli.main import app

pytestmark = pytest.mark.fleet


def _let_grace_pass(node, monkeypatch):
    """For all that is in the bucket now, and for nothing that comes later."""
    objects = node.tier.objects

    def time_of_a_write():
        objects.put("clock", b"")
        return objects.head("clock").modified

    last = time_of_a_write()
    eventually(lambda: time_of_a_write() > last)
    monkeypatch.setattr(objects, "now", lambda: last + 1 + collecting.GRACE_SECONDS)
    monkeypatch.setattr(uses, "_RENEW_SECONDS", 0)
    monkeypatch.setattr(node.tier.bucket.leases, "_is_free", lambda held: held is None)


def _in_bucket(removals):
    return {(it.kind.removeprefix("bucket/"), it.name) for it in removals if it.kind.startswith("bucket/")}


def test_prune_takes_what_is_unused_and_spares_what_any_node_needs(fleet, bucket_server, monkeypatch):
    node, pruner = fleet.node(), fleet.node()
    unused, pinned, aliased, used = (node.build(Order(it)) for it in ("int8", "int8", "fp32", "fp32"))
    node.service.pin(pinned.key)
    node.service.aliases.set("detector", [aliased.key])
    waiting, on_the_farm = Order(), Order()
    node.submit(waiting)
    node.submit(on_the_farm)
    fleet.write(f"jobs/{on_the_farm.key}/1.json", node.store.jobs.get(on_the_farm.key).dump())
    node.store.jobs.remove(on_the_farm.key)
    fleet.write(stray := f"engines/{used.key[:2]}/{used.key}/{'0' * 64}/lost.engine", b"of a publisher that died")
    begun = pruner.tier.objects.address("blobs/aa/begun")
    begun["UploadId"] = bucket_server.client.create_multipart_upload(**begun)["UploadId"]
    bucket_server.client.upload_part(**begun, PartNumber=1, Body=b"part")
    assert _in_bucket(pruner.store.prune(unused_for=0)) == set()

    _let_grace_pass(pruner, monkeypatch)
    node.engine(used.key)
    node.store.usage.flush()
    node.tier.renew_uses()
    fresh = node.put_blob(b"for a request to come")
    before = fleet.names()
    assert _in_bucket(pruner.store.tidy(unused_for=0)) == set()
    planned = _in_bucket(pruner.store.prune(unused_for=0, dry_run=True))
    assert fleet.names() == before
    assert _in_bucket(pruner.store.prune(unused_for=0)) == planned
    assert {it for it in planned if it[0] in ("engines", "calibration", "uploads")} == {
        ("engines", unused.key),
        ("calibration", unused.calibration.key),
        ("engines", stray.split("/", 2)[2]),
        ("uploads", "blobs/aa/begun"),
    }
    kept = {fresh, *(models.digest(order.files["model"]) for order in (waiting, on_the_farm))}
    kept |= {pinned.source.model, pinned.source.calibration_data, aliased.source.model}
    assert {f"sha256:{name[-64:]}" for name in fleet.names("blobs/")} == kept
    assert list(pruner.tier.objects.unfinished_uploads()) == []

    empty = fleet.node()
    assert empty.listed() == [used.key, aliased.key, pinned.key]
    assert all(empty.engine(key) == node.engine(key) for key in empty.listed())
    assert empty.files.table(pinned.key) == recording().table


def test_the_prune_command_reaches_the_bucket(fleet, monkeypatch):
    fleet.node("node").put_blob(b"never used")
    blob = fleet.name("blobs/", "")
    monkeypatch.setattr(collecting, "GRACE_SECONDS", -5)
    monkeypatch.setattr(kinds, "LEFTOVER_SECONDS", -5)
    flags = ["--cache-dir", str(fleet.folder / "node" / "cache"), "--json"]
    result = CliRunner().invoke(app, ["prune", *flags], env=fleet.environment, catch_exceptions=False)
    assert ("bucket/blobs", blob[-64:]) in [(it["kind"], it["name"]) for it in json.loads(result.stdout)["removed"]]
    assert fleet.names("blobs/") == []


def test_prune_spares_what_comes_into_use_while_it_runs(fleet, monkeypatch):
    node, pruner, order = fleet.node(), fleet.node(), Order("int8")
    pinned, record = node.build(Order()), node.build(order)
    node.service.delete(record.key)
    _let_grace_pass(pruner, monkeypatch)
    survey = collecting.BucketPruner._survey

    def be_overtaken(self):
        survey(self)
        node.service.pin(pinned.key)
        node.build(order, upload=False)

    monkeypatch.setattr(collecting.BucketPruner, "_survey", be_overtaken)
    removed = _in_bucket(pruner.prune_bucket())
    assert not [it for it in removed if it[0] in ("engines", "calibration")]
    assert {f"sha256:{name[-64:]}" for name in fleet.names("blobs/")} == {
        *order.request().digests(),
        pinned.source.model,
    }
    assert pruner.files.table(record.key) == recording().table
    assert pruner.engine(pinned.key) == node.engine(pinned.key)


def test_prune_spares_the_table_of_an_engine_whose_node_died_before_its_note(fleet, monkeypatch):
    node, pruner = fleet.node(), fleet.node()
    pruner.listed()
    key = node.build(Order("int8")).key
    for note in fleet.names("changes/"):
        fleet.delete(note)
    _let_grace_pass(pruner, monkeypatch)
    fleet.write(uses.use_name("engines", key), b"")
    monkeypatch.setattr(pruner.tier.sync, "catch_up", lambda: None)  # or the leap in time makes it compare
    pruner.prune_bucket()
    assert pruner.files.table(key) == recording().table


def test_a_command_marks_all_its_uses_before_it_ends(fleet, monkeypatch):
    monkeypatch.setattr(uses, "_BATCH", 2)
    store = fleet.node().store
    for digit in "01234":
        store.usage.note("engines", digit * 64)
    store.close()
    assert len(fleet.names("uses/engines/")) == 5


def test_one_command_moves_a_directory_in(fleet):
    old, order, contested = fleet.node("old", bucket=None), Order("int8", labels={"team": "vision"}), Order()
    first, second, damaged, _ = (old.build(it).key for it in (order, Order(), Order(), contested))
    old.service.pin(first)
    for key in (first, second):
        old.service.aliases.set("detector:prod", [key])
    old.service.aliases.set("taken", [first])
    flip(old.layout.entry(damaged) / engine_name(damaged))
    record, engine, alias = old.service.record(first), old.engine(first), old.service.aliases.get("detector:prod")
    other = fleet.node()
    old.store.entries.merge_labels(contested.key, {"by": "directory", "team": "vision"})
    other.service.aliases.set("taken", [other.build(contested, labels={"by": "bucket"}).key])
    old.__exit__()

    def move_in():
        flags = ["--cache-dir", str(old.layout.cache_dir), "--bucket", fleet.url, "--json"]
        result = CliRunner().invoke(app, ["move-in", *flags], catch_exceptions=False)
        return result.exit_code, {it["name"] for it in json.loads(result.stdout)["left_out"]}

    assert move_in() == (1, {damaged, contested.key, "taken"})
    old.layout.binding.unlink()  # as if it had been broken off at the end
    assert move_in() == (1, {damaged, contested.key, "taken"})
    assert move_in() == (0, set())

    tier = fleet.node("old")
    assert tier.has_engine(first)
    for node in (other, tier):
        assert set(node.listed()) == {first, second, contested.key}
        assert (node.service.record(first), node.engine(first)) == (record, engine)
        assert node.service.aliases.get("detector:prod") == alias
        assert node.service.aliases.get("taken").keys == [contested.key]
        assert node.service.record(contested.key).labels == {"by": "bucket", "team": "vision"}
        assert node.submit(order, upload=False).cached
    assert tier.engine(contested.key) == other.engine(contested.key)
    assert other.store.uploads.size(order.request().calibration_data)


def test_a_directory_is_not_moved_while_it_is_used_nor_used_while_it_is_moved(fleet):
    old = fleet.node("old", bucket=None)
    key = old.build(Order()).key
    with pytest.raises(InUseError, match="Stop it"):
        next(move_into_bucket(old.layout.cache_dir, None, fleet.url))
    assert (fleet.names("engines/"), old.layout.binding.exists()) == ([], False)
    old.__exit__()
    move = move_into_bucket(old.layout.cache_dir, None, fleet.url)
    next(move)
    with pytest.raises(UnavailableError, match="is being moved"):
        fleet.node("old", bucket=None)
    assert not any(it.fault for it in move)
    assert fleet.node("old").has_engine(key)

"""What one node does, another has."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import models
from tests.support.desk import Order, recording
from trtcache.errors import (
    BuildFailedError,
    EngineNotKeptError,
    InUseError,
    NotFoundError,
    PreconditionFailedError,
    UnavailableError,
)
from trtcache.record import Failure
from trtcache.store.bucket import objects
from trtcache.store.names import info_name
from trtcache_service.engines.histograms import histograms

pytestmark = pytest.mark.fleet


def test_an_empty_node_lists_and_serves_everything_and_fetches_only_what_is_read(fleet, monkeypatch):
    first, order = fleet.node(), Order("int8", labels={"team": "vision"})
    other, built = first.build(Order()), first.build(order)
    first.service.pin(built.key)
    for note in fleet.names("changes/"):  # as after ten minutes
        fleet.delete(note)
    monkeypatch.setattr(objects, "_PAGE_ITEMS", 2)
    second = fleet.node()

    assert second.listed() == [built.key, other.key]
    assert second.listed(labels=["team=vision"]) == second.listed(sha256=built.engine.sha256) == [built.key]
    assert second.service.record(built.key) == first.service.record(built.key)
    assert second.submit(order, upload=False).cached
    assert second.files.table(built.key) == recording().table
    assert histograms(second.store, second.files, built.key, None).histogram
    second.files.info(built.key).file.close()
    assert (second.has_engine(built.key), second.layout.keys("blobs")) == (False, [])

    assert second.engine(built.key) == first.engine(built.key)
    with second.requests() as calls:
        assert second.submit(order, upload=False).cached
        assert second.submit(order).cached
        assert second.service.record(built.key).pinned
        assert hashlib.sha256(second.engine(built.key)).hexdigest() == built.engine.sha256
    assert (calls, second.builds) == ([], 0)


def test_racing_publishers_leave_one_whole_entry(fleet):
    first, second, order = fleet.node(), fleet.node(), Order()
    manifests = second.tier.bucket.entries
    replace = manifests.replace

    def lose_at_the_last_moment(*arguments):
        first.build(order)
        return replace(*arguments)

    manifests.replace = lose_at_the_last_moment
    record = second.build(order)
    assert (first.builds, second.builds) == (1, 1)
    assert len([name for name in fleet.names("engines/") if name.endswith(".engine")]) == 2
    assert record.engine == first.service.record(order.key).engine
    assert second.engine(order.key) == first.engine(order.key)


def test_an_upload_to_one_node_is_built_on_another_and_its_table_outlives_a_failure(fleet):
    first, second, order = fleet.node(), fleet.node(), Order("int8")
    for data in order.files.values():
        first.put_blob(data)

    def fail(*arguments, **named):
        second.replay(*arguments, **named)
        return Failure.of(BuildFailedError("TensorRT found no tactic."))

    second.worker = fail
    second.submit(order, upload=False)
    second.work()
    failed = second.service.record(order.key)
    assert failed.status == "failed"
    assert first.service.calibrations.table(failed.calibration.key) == recording().table
    assert fleet.names("engines/") == []


def test_an_engine_is_not_published_beside_another_nodes_scales(fleet):
    first, second, order = fleet.node(), fleet.node(), Order("int8")
    theirs = recording().table.replace(b": 3", b": 2")

    def be_overtaken(settings, job, folder, is_wanted):
        first.store.tables.publish(job.spec.calibration, theirs, 8)
        return second.replay(settings, job, folder, is_wanted)

    second.worker = be_overtaken
    with pytest.raises(UnavailableError, match="other scales"):
        second.build(order)
    assert second.files.table(second.build(order).key) == theirs != recording().table


def test_a_delete_and_a_rebuild_reach_other_nodes(fleet):
    first, second, third, order = fleet.node(), fleet.node(), fleet.node(), Order(labels={"a": "1"})
    key = first.build(order).key
    old = second.engine(key)
    third.service.record(key)
    first.service.delete(key)
    assert fleet.names("engines/") == fleet.names("labels/") == []
    new = first.build(order, labels={})
    with second.files.engine(key, new.engine.sha256).file as file:  # by digest, it need not have heard
        assert file.read() != old
    assert second.service.record(key).labels == {}
    assert third.engine(key) == first.engine(key)  # its manifest names a file that has gone

    first.service.delete(key)
    assert second.listed() == []
    assert not second.layout.entry(key).exists()


def test_a_node_that_missed_the_notes_compares_when_it_starts(fleet):
    first, second = fleet.node(), fleet.node("second")
    key = first.build(Order()).key
    second.engine(key)
    first.service.delete(key)
    for note in fleet.names("changes/"):
        fleet.delete(note)
    (second.layout.root / "bucket-notes.json").unlink()
    (second.layout.root / "bucket-comparison.json").unlink()
    with pytest.raises(NotFoundError):
        fleet.node("second").service.record(key)


def test_pins_and_aliases_hold_against_a_node_that_has_not_heard(fleet):
    first, second = fleet.node(), fleet.node()
    key = first.build(Order()).key
    second.service.record(key)
    first.service.pin(key)
    with pytest.raises(InUseError, match="pinned"):
        second.tier.remove_entry(key)
    first.service.unpin(key)
    first.service.aliases.set("detector", [key])
    with pytest.raises(InUseError, match="alias detector"):
        second.tier.remove_entry(key)

    first.service.aliases.delete("detector")
    first.service.delete(key)
    with pytest.raises(NotFoundError, match="another node"):
        second.service.aliases.set("late", [key])
    with pytest.raises(NotFoundError):
        second.service.pin(key)
    assert (fleet.names("pins/"), fleet.names("locks/"), first.service.aliases.all()) == ([], [], [])


def test_changes_at_the_same_moment_are_not_lost(fleet):
    nodes = [fleet.node(), fleet.node()]
    old, *keys = (nodes[0].build(Order()).key for _ in range(3))
    nodes[0].service.aliases.set("detector:prod", [old])

    def change(node, key):
        node.store.entries.merge_labels(old, {key: "1"})
        try:
            return node.service.aliases.set("detector:prod", [key], expected=1)[0].keys
        except PreconditionFailedError:
            return None

    with ThreadPoolExecutor() as pool:
        (winner,) = filter(None, pool.map(change, nodes, keys))
    for node in nodes:
        alias = node.service.aliases.get("detector:prod")
        assert (alias.revision, alias.keys, alias.history[0].keys) == (2, winner, [old])
        assert node.listed(labels=keys) == [old]


def test_eviction_takes_copies_even_of_pinned_engines_and_leaves_the_bucket(fleet):
    first, small, tiny = fleet.node(), fleet.node(max_size=250_000), fleet.node(max_size=50_000)
    first.padding = 100_000
    keys = [first.build(Order()).key for _ in range(3)]
    first.service.pin(keys[0])
    before = fleet.names("engines/")
    for key in keys:
        assert small.engine(key) == tiny.engine(key) == first.engine(key)
    assert [small.has_engine(key) for key in keys] == [False, True, True]
    assert not any(map(tiny.has_engine, keys))
    assert 200_000 < small.space.used() <= 250_000
    assert (small.listed(), fleet.names("engines/")) == (keys[::-1], before)
    assert small.engine(keys[0]) == first.engine(keys[0])


def test_an_engine_that_is_not_kept_passes_through_the_bucket(fleet, monkeypatch):
    first, second, late = fleet.node(), fleet.node(), fleet.node()
    order = Order(use_static_engine=False, inspector_serialize=False)
    key = first.build(order).key
    assert not [name for name in fleet.names("engines/") if name.endswith(".engine")]
    with monkeypatch.context() as later:
        later.setattr("trtcache.store.bucket.items.LIFETIME_SECONDS", -5)
        with pytest.raises(EngineNotKeptError):
            late.engine(key)

    kept = second.submit(order, use_static_engine=True, inspector_serialize=True)
    assert (kept.cached, kept.engine.kept, second.builds) == (True, True, 0)
    assert late.engine(key) == first.engine(key)
    assert fleet.read(fleet.name("engines/", info_name(key))).startswith(b"{")


def test_large_files_travel_in_parts(fleet):
    first, second, data = fleet.node(), fleet.node(), bytes(range(256)) * 70_000
    with first.requests() as sent, second.requests() as fetched:
        digest = first.put_blob(data)
        assert second.store.uploads.size(digest) == len(data)
        assert models.digest(second.store.uploads.paths([digest])[digest].read_bytes()) == digest
    assert [operation for operation, _ in sent].count("UploadPart") == 3
    assert len([params for _, params in fetched if "Range" in params]) == 3


def test_equal_bytes_that_are_spooled_again_get_their_own_ten_minutes(fleet):
    node, key, path = fleet.node(), "a" * 64, fleet.folder / "engine"
    for _ in range(2):
        path.write_bytes(b"engine")
        with node.requests() as calls:
            node.tier.items.send_spooled(key, hashlib.sha256(b"engine").hexdigest(), path)
        assert "PutObject" in dict(calls)

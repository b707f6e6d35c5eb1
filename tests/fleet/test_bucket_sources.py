"""Sources, members and earlier revisions in a bucket."""

import onnx
import pytest

from tests.support import models
from tests.support.desk import Order
from trtcache.aliases import Node
from trtcache.errors import SourceNotKeptError
from trtcache.lifecycle import AliasRebuildRequest
from trtcache.store.bucket import prune
from trtcache.store.bucket.prune import BucketPruner

pytestmark = pytest.mark.fleet


@pytest.fixture(autouse=True)
def _no_grace(monkeypatch):
    monkeypatch.setattr(prune, "GRACE_SECONDS", -60)
    monkeypatch.setattr(prune, "kept_seconds", lambda kind, asked: -60 if kind == "blobs" or asked == 0 else None)


def _blob(order):
    return models.digest(order.files["model"])[7:]


def test_a_prune_leaves_sources_and_earlier_revisions_and_another_node_rebuilds(fleet):
    one, two = fleet.node(), fleet.node()
    old, encoder, decoder, loose = orders = [Order() for _ in range(4)]
    for order in orders:
        one.build(order)
    one.service.aliases.set("a", [old.key])
    one.service.aliases.set("a", {"encoder": [encoder.key], "decoder": [decoder.key]})
    two.prune_bucket()
    assert set(two.listed()) == {old.key, encoder.key, decoder.key}
    assert {name[-64:] for name in fleet.names("blobs/")} == set(map(_blob, orders)) - {_blob(loose)}

    asked = AliasRebuildRequest(target={"compute_capability": "8.9"})
    two.service.rebuilds.alias("a", asked)
    two.work()
    assert two.service.rebuilds.alias("a", asked).status == "moved"
    record, revision = one.service.aliases.resolve("a", Node(compute_capability="8.9"), "decoder")
    assert (revision, record.target.compute_capability, record.source.kept) == (3, ["8.9"], True)
    assert one.service.aliases.roll_back("a", 1).keys == [old.key]


def test_a_record_says_that_its_source_was_pruned_until_a_hit_brings_it_back(fleet):
    one, two = fleet.node(), fleet.node()
    key = one.build(order := Order()).key
    BucketPruner(two.directory, two.tier, None).run(dry_run=False)
    assert (fleet.names("blobs/"), two.service.record(key).source.kept) == ([], False)
    with pytest.raises(SourceNotKeptError):
        two.service.rebuilds.engine(key, {})
    two.service.pin(key)
    assert two.submit(order, upload=False).wants_source
    assert two.submit(order).source.kept
    one.run_periodic_tasks()
    assert (len(fleet.names("blobs/")), one.service.record(key).source.kept) == (1, True)


def test_a_substitute_for_a_pruned_source_stays_and_serves_every_node(fleet):
    one, two = fleet.node(), fleet.node()
    built = one.build(order := Order())
    BucketPruner(two.directory, two.tier, None).run(dry_run=False)
    two.service.aliases.set("a", [built.key])
    order.files["model"] = models.as_bytes(models.renamed(onnx.ModelProto.FromString(order.files["model"])))
    assert two.submit(order).source == built.source
    one.prune_bucket()
    assert [name[-64:] for name in fleet.names("blobs/")] == [_blob(order)]
    target = {"compute_capability": "8.9"}
    key = one.service.rebuilds.engine(built.key, {"target": target}).record.key
    one.work()
    assert (two.submit(order, target=target).cached, order.key) == (True, key)

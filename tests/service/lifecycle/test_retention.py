"""Sources and earlier revisions: what is recorded, what survives pruning, and what gives way to a write."""

from contextlib import closing

import onnx
import pytest

from tests.support import models
from tests.support.desk import Desk, Order, flip
from tests.support.signing import archive_of, key_pair
from trtcache.aliases import Node
from trtcache.errors import CacheFullError, InterfaceChangedError, NotFoundError, SourceNotKeptError
from trtcache.lifecycle import AliasRebuildRequest, PromotionRequest


def _has_model(desk, order):
    return desk.store.uploads.size(models.digest(order.files["model"])) is not None


def _release(desk, count):
    orders = [Order() for _ in range(count)]
    for order in orders:
        desk.service.aliases.set("a", [desk.build(order).key])
    return orders


def test_pinned_and_aliased_engines_keep_their_inputs_once_and_others_do_not(desk):
    shared, pinned, loose = Order("int8"), Order(), Order()
    keys = [desk.build(shared, target={"compute_capability": it}).key for it in ("8.9", "12.0")]
    desk.service.aliases.set("a", keys)
    desk.service.pin(desk.build(pinned).key)
    desk.build(loose)
    desk.service.prune(unused_for="0s", max_size="1B")
    wanted = {models.digest(data)[7:] for order in (shared, pinned) for data in order.files.values()}
    assert set(desk.layout.keys("blobs")) == wanted
    assert all(desk.service.record(key).source.kept for key in [*keys, pinned.key])
    desk.service.unpin(pinned.key)
    desk.service.prune(unused_for="0s")
    assert not _has_model(desk, pinned)


@pytest.mark.parametrize("keep", [0, 1, None])
def test_the_last_revisions_survive_a_prune(folder, keep):
    with Desk(folder, keep_revisions=keep) as desk:
        orders = _release(desk, 5)
        desk.service.prune(unused_for="0s", max_size="1B")
        staying = orders[4 - (3 if keep is None else keep) :]
        assert set(desk.listed()) == {order.key for order in staying}
        assert [order for order in orders if _has_model(desk, order)] == staying
        with pytest.raises(NotFoundError, match="deleted or evicted"):
            desk.service.aliases.roll_back("a", 1)
        if keep != 0:
            assert desk.service.aliases.roll_back("a").keys == [orders[3].key]


def test_a_command_keeps_as_many_revisions_as_the_last_server(folder):
    with Desk(folder, keep_revisions=4) as server:
        server.space.announce_limit()
        _release(server, 5)
    with Desk(folder) as command:
        command.service.prune(unused_for="0s")
        assert len(command.listed()) == 5


def test_an_engine_of_an_earlier_revision_can_be_deleted(desk):
    old, _ = _release(desk, 2)
    desk.service.delete(old.key)
    assert old.key not in desk.listed()


def test_retained_items_give_way_only_to_a_write_that_would_be_refused(folder):
    with Desk(folder, max_size=200_000) as desk:
        desk.padding = 30_000
        old, new = _release(desk, 2)
        loose = desk.build(Order()).key

        def reserve(beyond_free):
            with closing(desk.store.uploads.reserve()) as room:
                room.grow_to(200_000 - desk.space.used() + beyond_free)

        reserve(30_000)
        assert (set(desk.listed()), loose in desk.listed()) == ({old.key, new.key}, False)
        assert _has_model(desk, old)
        with pytest.raises(CacheFullError):  # Nothing is evicted for a write that cannot succeed.
            reserve(70_000)
        assert _has_model(desk, old)
        reserve(6_000)
        assert (len(desk.listed()), _has_model(desk, old), _has_model(desk, new)) == (2, False, False)
        with pytest.raises(SourceNotKeptError):
            desk.service.rebuilds.engine(new.key, {})
        reserve(20_000)
        assert desk.listed() == [new.key]


def test_a_hit_never_changes_a_source(desk):
    order = Order()
    first = desk.build(order).source
    order.files["model"] = models.as_bytes(models.renamed(onnx.ModelProto.FromString(order.files["model"])))
    hit = desk.submit(order)
    assert (hit.cached, hit.source) == (True, first)


def test_a_substitute_is_retained_but_is_neither_signed_nor_exported(folder):
    with Desk(folder, signing_key=key_pair().private) as desk:
        (order,) = _release(desk, 1)
        source, archive, first = desk.service.record(order.key).source, archive_of(desk, "a"), order.files["model"]
        desk.layout.blob(models.digest(first)).unlink()
        order.files["model"] = models.as_bytes(models.renamed(onnx.ModelProto.FromString(first)))
        assert desk.submit(order).source == source
        desk.service.prune(unused_for="0s", max_size="1B")
        assert (_has_model(desk, order), desk.service.verify().damaged) == (True, [])
        assert archive_of(desk, "a") == archive

        desk.layout.blob(models.digest(order.files["model"])).unlink()
        assert desk.service.record(order.key).wants_source
        order.files["model"] = first
        assert desk.submit(order).source == source
        assert desk.store.entries.manifest(order.key).source.substitute is None


def test_an_alias_asks_for_a_source_that_was_evicted_before(desk):
    key = desk.build(order := Order()).key
    desk.layout.blob(models.digest(order.files["model"])).unlink()
    assert not desk.submit(order, upload=False).wants_source
    assert "cannot be rebuilt" in desk.service.aliases.set("a", [key])[0].warnings[0]
    assert desk.submit(order, upload=False).wants_source
    assert (desk.submit(order).source.kept, desk.service.record(key).wants_source) == (True, False)


def test_new_bytes_under_a_key_add_a_revision_and_a_rebuild_restores_a_damaged_engine(desk):
    before = desk.build(order := Order()).engine.sha256
    aliases = desk.service.aliases
    assert [aliases.set("a", [order.key])[0].revision for _ in range(2)] == [1, 1]
    flip(next(desk.layout.entry(order.key).glob("*.engine")))
    desk.service.verify()
    started = desk.service.rebuilds.alias("a", AliasRebuildRequest()).started
    desk.work()
    assert desk.service.rebuilds.alias("a", AliasRebuildRequest(started=started)).status == "moved"
    alias = aliases.get("a")
    assert (alias.revision, alias.keys, alias.history[0].engines[0].sha256) == (2, [order.key], before)
    assert alias.engines[0].sha256 == aliases.resolve("a", Node())[0].engine.sha256 != before


def test_a_source_that_goes_after_the_pin_or_the_alias_is_asked_for(desk):
    (aliased,), pinned = _release(desk, 1), Order()
    desk.service.pin(desk.build(pinned).key)
    for order in (aliased, pinned):
        desk.layout.blob(models.digest(order.files["model"])).unlink()
        assert desk.submit(order, upload=False).wants_source
        assert (desk.submit(order).source.kept, desk.service.record(order.key).wants_source) == (True, False)


def test_a_deletion_does_not_count_as_a_kept_revision(folder):
    with Desk(folder, keep_revisions=1) as desk:
        (first,) = _release(desk, 1)
        desk.service.aliases.delete("a")
        _release(desk, 1)
        desk.service.prune(unused_for="0s")
        assert desk.service.aliases.roll_back("a").keys == [first.key]


def test_a_damaged_revision_keeps_its_sources_and_a_rollback_says_that_it_skipped_it(desk):
    first, second = _release(desk, 2)
    for file in desk.layout.aliases.glob("a/2/alias.json*"):
        file.write_bytes(file.read_bytes()[:-5])
    desk.service.prune(unused_for="0s")
    assert _has_model(desk, second)
    _release(desk, 1)
    alias = desk.service.aliases.roll_back("a")
    assert (alias.keys, "Revision 2 is damaged" in alias.warnings[-1]) == ([first.key], True)


def test_a_promotion_is_refused_if_the_inputs_and_outputs_cannot_be_read(desk):
    (present,), candidate = _release(desk, 1), desk.build(Order()).key
    for file in desk.layout.entry(present.key).iterdir():
        if file.name.startswith(("engine_info", "build.log")):
            flip(file)
    asked = PromotionRequest(keys=[candidate], validation_data=desk.put_blob(Order("int8").files["calibration_data"]))
    with pytest.raises(InterfaceChangedError, match=f"{present.key[:12]} cannot be read"):
        desk.service.promotions.attempt("a", asked)

"""Rebuilding aliases, with a test deciding when each build ends. tests/test_upgrade.py has two real TensorRTs."""

import pytest

from tests.support import models
from tests.support.desk import Desk, Order
from trtcache.aliases import Node
from trtcache.errors import BuildFailedError, InvalidOptionsError
from trtcache.lifecycle import AliasRebuildRequest
from trtcache.record import Failure

ADA, BLACKWELL = ({"compute_capability": [it]} for it in ("8.9", "12.0"))


def _step(desk, name="a", started=(), **how):
    return desk.service.rebuilds.alias(name, AliasRebuildRequest(target=BLACKWELL, started=list(started)), **how)


def _statuses(result):
    return sorted(engine.error.code if engine.error else engine.status for engine in result.engines)


def _fail(*_, **__):
    return Failure.of(BuildFailedError("No tactic."))


def test_the_new_engine_has_the_key_of_a_fresh_request_and_stands_beside_the_old(desk):
    old = desk.build(order := Order("int8", target=ADA, labels={"team": "a"}))
    desk.service.aliases.set("a", [old.key])
    assert (_statuses(_step(desk, dry_run=True)), desk.store.jobs.all()) == (["absent"], [])
    assert _step(desk).status == "building"
    desk.work()
    done = _step(desk)  # A caller that was interrupted knows nothing of the first call.
    fresh = desk.submit(order, target=BLACKWELL, labels={})
    assert (done.status, done.revision, done.engines[0].new_key, fresh.cached) == ("moved", 2, fresh.key, True)
    assert (fresh.calibration.key, fresh.labels) == (old.calibration.key, {"team": "a"})
    for capability, record in (("8.9", old), ("12.0", fresh)):
        assert desk.service.aliases.resolve("a", Node(compute_capability=capability))[0].key == record.key
    again = _step(desk)
    assert (again.status, again.revision, _statuses(again), desk.builds) == ("unchanged", 2, ["covered", "current"], 2)


def test_a_failed_build_is_reported_and_the_next_run_tries_it_again(desk):
    desk.service.aliases.set("a", [desk.build(Order(target=ADA)).key])
    started = _step(desk).started
    desk.work_on(None, _fail)
    result = _step(desk, started=started)
    assert (result.status, result.engines[0].error.detail) == ("unchanged", "No tactic.")
    assert _step(desk).status == "building"


def test_members_gain_a_target_together_or_not_at_all(desk):
    encoder, decoder = Order(target=ADA), Order(target=ADA)
    desk.service.aliases.set("a", {"encoder": [desk.build(encoder).key], "decoder": [desk.build(decoder).key]})
    desk.layout.blob(models.digest(decoder.files["model"])).unlink()
    started = _step(desk).started
    desk.work()
    result = _step(desk, started=started)
    assert (result.status, _statuses(result)) == ("unchanged", ["not_ready", "source_not_kept"])
    desk.submit(decoder)
    _step(desk)
    desk.work()
    assert _statuses(_step(desk)) == ["added", "added"]
    alias = desk.service.aliases.get("a")
    assert (alias.revision, [len(it) for it in alias.members.values()]) == (2, [2, 2])


def test_an_engine_without_a_source_is_no_failure_once_another_serves_the_target(desk):
    order = Order()
    keys = [desk.build(order, target=target).key for target in (ADA, BLACKWELL)]
    desk.service.aliases.set("a", keys)
    desk.layout.blob(models.digest(order.files["model"])).unlink()
    assert _statuses(_step(desk)) == ["covered", "current"]


def test_a_full_queue_delays_a_rebuild(folder):
    with Desk(folder, max_queue=1) as desk:
        desk.service.aliases.set("a", [desk.build(Order(target=ADA)).key])
        desk.submit(Order())
        assert ((result := _step(desk)).status, result.started, result.has_failures) == ("building", [], False)
        desk.work()
        assert len(_step(desk).started) == 1


def test_overrides_replace_single_fields_in_any_letter_case(desk):
    key = desk.build(order := Order(target=ADA, builder={"optimization_level": 1, "tf32": False})).key
    asked = desk.service.rebuilds.engine(key, {"Builder": {"Optimization_Level": 2}}, dry_run=True).record
    assert asked.key == desk.submit(order, builder={"optimization_level": 2, "tf32": False}).key
    with pytest.raises(InvalidOptionsError, match="nearest known name"):
        desk.service.rebuilds.engine(key, {"precison": "fp16"})

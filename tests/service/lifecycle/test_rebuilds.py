"""Rebuilding aliases, with a test deciding when each build ends. tests/test_upgrade.py has two real TensorRTs."""

import pytest

from tests.support import models
from tests.support.desk import Desk, Order, recording
from trtcache.aliases import Node
from trtcache.errors import BuildFailedError, InvalidOptionsError
from trtcache.lifecycle import AliasRebuildRequest
from trtcache.record import Failure
from trtcache_service.engines.lifecycle import rebuilds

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


def _fail_model(desk, order):
    def worker(settings, job, folder, is_wanted):
        is_its = job.request.model == models.digest(order.files["model"])
        return _fail() if is_its else desk.replay(settings, job, folder, is_wanted)

    desk.worker = worker


def test_an_engine_is_not_covered_by_a_failed_build(desk):
    encoder, decoder = Order(), Order()
    targets = ADA, {"compute_capability": ["8.6"]}
    keys = [[desk.build(order, target=it).key for it in targets] for order in (encoder, decoder)]
    desk.service.aliases.set("a", dict(zip(("encoder", "decoder"), keys, strict=True)))
    started = _step(desk).started
    _fail_model(desk, decoder)
    desk.work()
    result = _step(desk, started=started)
    assert (result.status, _statuses(result)) == ("unchanged", ["build_failed", "build_failed", "covered", "not_ready"])


def test_a_member_gains_no_target_that_another_member_has_failed_to_get(desk):
    encoder, decoder, lost = Order(), Order(), Order()
    members = {
        "encoder": [desk.build(encoder, target=it).key for it in (ADA, BLACKWELL)],
        "decoder": [desk.build(decoder, target=ADA).key, desk.build(lost, target=BLACKWELL).key],
    }
    desk.service.aliases.set("a", members)
    desk.layout.blob(models.digest(lost.files["model"])).unlink()
    asked = AliasRebuildRequest(target={"platform": "windows-x86_64"})
    desk.service.builders.targets = lambda: [
        it.model_copy(update={"platform": "windows-x86_64"}) for it in recording().targets
    ]
    desk.service.rebuilds.alias("a", asked)
    desk.work()
    assert _statuses(desk.service.rebuilds.alias("a", asked)) == ["added", "added", "not_ready", "source_not_kept"]


def test_a_rebuild_stays_within_the_limit_of_engines(desk, monkeypatch):
    desk.service.aliases.set("a", [desk.build(Order(target=ADA)).key])
    monkeypatch.setattr(rebuilds, "MAX_ENGINES", 1)
    _step(desk)
    desk.work()
    with pytest.raises(InvalidOptionsError, match="would have 2 engines"):
        _step(desk)


def test_a_dry_run_warns_of_a_missing_source_before_the_upgrade(desk):
    desk.service.aliases.set("a", [desk.build(order := Order(target=BLACKWELL)).key])
    assert _step(desk, dry_run=True).warnings == []
    desk.layout.blob(models.digest(order.files["model"])).unlink()
    assert order.key[:12] in _step(desk, dry_run=True).warnings[0]


def test_rolling_a_rebuild_back_warns_of_the_lost_target(desk):
    desk.service.aliases.set("a", [desk.build(Order(target=ADA)).key])
    _step(desk)
    desk.work()
    _step(desk)
    warning = desk.service.aliases.roll_back("a").warnings[-1]
    assert "no longer an engine" in warning
    assert "12.0" in warning

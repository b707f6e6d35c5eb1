"""What needs no server: which targets and queues a request gets, payloads, and settings."""

import socket
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack, closing
from dataclasses import replace
from datetime import UTC, datetime
from unittest.mock import patch

import pytest
from typer.testing import CliRunner

from tests.cache.keys.machines import H100, L4, L40S, classic
from trtcache.errors import InvalidOptionsError, TargetUnavailableError, UnavailableError
from trtcache.keys.specs import PluginDigests
from trtcache.options import TargetOptions
from trtcache.record import Failure, Progress
from trtcache.target import choose
from trtcache_service.build.plugins.catalogue import Catalogue
from trtcache_service.cli.main import app
from trtcache_service.jobs.farm import temporal_client as link
from trtcache_service.jobs.farm.attempt import is_worth_repeating
from trtcache_service.jobs.farm.capabilities import Requirements, WorkerCapabilities, describe_worker
from trtcache_service.jobs.farm.snapshot import WorkerSnapshot
from trtcache_service.jobs.farm.workflows import failure_of, job_error

pytestmark = pytest.mark.fleet


def _offer(gpu, day=1, plugins=None, **changes):
    digests = {name: PluginDigests({name: digest}) for name, digest in (plugins or {}).items()}
    return WorkerCapabilities(
        targets=[classic(gpu, **changes)], digests=digests, announced_at=datetime(2026, 1, day, tzinfo=UTC)
    )


def _census(up=(), down=(), leaving=()):
    there, going = (Counter(offer.queue for offer in offers) for offers in ([*up, *leaving], leaving))
    return WorkerSnapshot({offer.queue: offer for offer in (*up, *down, *leaving)}, there, going)


def _needs(census, plugins=None, **wanted):
    wanted = TargetOptions(**wanted)
    chosen = choose(census.targets_matching(wanted) or census.current_targets, wanted)
    return Requirements(target=chosen.target, wanted=wanted, plugins=plugins or {})


def test_equal_machines_share_a_queue_and_no_others_do():
    assert _offer(L4).queue == _offer(replace(L4, index=3, pci_bus_id="0000:07:00.0"), day=2).queue
    others = [_offer(L4), _offer(L40S), _offer(L4, cuda=13), _offer(L4, plugins={"a.so": "1"})]
    assert len({offer.queue for offer in others}) == 4


def test_a_gpu_whose_workers_are_down_is_not_replaced_by_another():
    census = _census(up=[_offer(L4)], down=[_offer(H100)])
    with pytest.raises(TargetUnavailableError, match="several targets"):
        _needs(census)
    assert census.queues_with_workers(_needs(census, compute_capability="9.0")) == {}
    assert census.queues_with_workers(_needs(census, hardware_compatibility="ampere_plus")) == {_offer(L4).queue: 1}


@pytest.mark.parametrize("is_new_up", [True, False])
def test_an_upgrade_takes_the_place_of_the_tensorrt_before_it(is_new_up):
    old, new = _offer(L4, version="10.8.0.43"), _offer(L4, day=2)
    census = _census(up=[new], down=[old]) if is_new_up else _census(down=[old, new])
    assert _needs(census).target.version == "10.16.1.11"
    assert _needs(census, version="10.8").target.version == "10.8.0.43"
    assert census.queues_with_workers(_needs(census, version="10.8")) == {}


def test_a_worker_that_is_leaving_gives_way_to_an_upgrade_and_keeps_its_jobs():
    old, new = _offer(L4, version="10.8.0.43"), _offer(L4, day=2)
    census = _census(up=[new], leaving=[old])
    assert _needs(census).target.version == "10.16.1.11"
    assert census.queues_with_workers(_needs(census, version="10.8")) == {old.queue: 0}


def test_a_job_goes_only_where_its_plugins_have_the_same_bytes():
    plain, first, second = _offer(L4), _offer(L4, plugins={"a.so": "1"}), _offer(L4, plugins={"a.so": "2"})
    census = _census(up=[plain, first, second])
    assert list(census.queues_with_workers(_needs(census, {"a.so": "2"}))) == [second.queue]
    assert len(census.queues_with_workers(_needs(census))) == 3


def test_a_native_table_is_made_on_its_own_gpu_even_for_a_portable_engine():
    census = _census(up=[_offer(L4), _offer(H100)])
    needs = Requirements(target=classic(H100).own(), wanted=TargetOptions(hardware_compatibility="ampere_plus"))
    assert list(census.queues_with_workers(needs)) == [_offer(H100).queue]


def test_only_tensorrt_rtx_takes_a_choice_of_compute_capabilities():
    with pytest.raises(InvalidOptionsError, match="--gpus"):
        describe_worker([classic(L4)], Catalogue(None), ["8.9"])
    with pytest.raises(InvalidOptionsError, match=r"names 6\.1"):
        describe_worker([classic(L4, backend="tensorrt-rtx")], Catalogue(None), ["6.1"])


@pytest.mark.parametrize(
    ("code", "step", "is_repeated"),
    [
        ("unavailable", "build", True),
        ("cache_full", "load", True),
        ("cache_full", "publish", False),
        ("builder_crashed", "load", False),
    ],
)
def test_only_a_workers_own_fault_is_repeated_and_no_engine_that_has_no_room(code, step, is_repeated):
    assert is_worth_repeating(Failure(code=code, detail="", retryable=True), [Progress(step=step)]) == is_repeated


def test_no_request_waits_for_a_temporal_that_is_known_to_be_silent(monkeypatch):
    monkeypatch.setattr(link, "_CALL_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent, ExitStack() as stack:
        temporal = stack.enter_context(closing(link.TemporalClient(f"127.0.0.1:{silent.getsockname()[1]}")))
        with pytest.raises(UnavailableError, match="no answer"):
            temporal.call(lambda client: client.count_workflows())
        silent.settimeout(60)
        for _ in range(4):  # the call's, and then those that look for its return
            stack.enter_context(silent.accept()[0])
        with patch.object(temporal, "spawn") as spawn, pytest.raises(UnavailableError, match="no answer"):
            temporal.call(lambda client: client.count_workflows())
        spawn.assert_not_called()


def test_a_failure_too_large_for_a_payload_keeps_its_code_and_detail():
    failure = Failure(code="unsupported_operator", detail="Det", retryable=False, nodes=["n" * 1000] * 3000)
    assert failure_of(job_error(failure)) == Failure(code=failure.code, detail="Det", retryable=False)


@pytest.mark.parametrize(
    ("line", "remedy"),
    [
        ("worker", "--temporal"),
        ("worker --temporal 127.0.0.1:1", "--bucket"),
        ("serve --temporal 127.0.0.1:1", "--bucket"),
        ("worker --temporal http://127.0.0.1:1", "host:port"),
        ("worker --temporal 127.0.0.1:1 --no-build --no-calibrate", "nothing to do"),
        ("worker --temporal 127.0.0.1:1 --compute-capability ada", "sm_89"),
    ],
)
def test_a_wrong_flag_is_one_line_with_its_remedy(line, remedy):
    result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
    assert (result.exit_code, remedy in result.stderr, result.stderr.count("\n")) == (1, True, 1)


def test_one_machine_imports_nothing_of_the_fleet(tmp_path):
    script = """import sys, trtcache_service.cli.commands.serve, trtcache_service.api.app as app
with app.EngineService(app.Settings(cache_dir=sys.argv[1])):
    print([name for name in sys.modules if name.startswith(("temporalio", "boto")) or ".farm" in name])"""
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True) == "[]\n"

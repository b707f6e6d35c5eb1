"""One farm for all these tests. Those that break its machines come last."""

import hashlib
import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.fleet.machines import QUEUE_PATIENCE, await_held, target
from tests.service.build.partition.helpers import parsed
from tests.support import models, plugins, signing
from tests.support.desk import Desk, Order
from tests.support.machine import H100
from tests.support.server import eventually, problem
from tests.support.signing import key_pair
from trtcache import Client

pytestmark = pytest.mark.fleet

ADA, BLACKWELL = target("8.9"), target("12.0")
INT8 = {"precision": "int8", "accuracy": {"on_miss": "warn"}}


def _accepted(node, model, options, **parts):
    response = node.post(model, options, wait=0, **parts)
    assert response.status_code == 202, response.text
    return response.json()


def _assert_whole(record, *nodes):
    assert record["status"] == "ready", record
    for node in nodes:
        assert hashlib.sha256(node.get(record, "blob").content).hexdigest() == record["engine"]["sha256"]


def _listed(node, status):
    return {item["key"] for item in node.client.get("/engines", params={"status": status}).json()["items"]}


def test_64_equal_requests_over_both_nodes_give_one_build_and_one_digest(farm):
    model, before = models.dense(), farm.ada.metric("builds_total")
    with ThreadPoolExecutor(64) as pool:
        answers = list(pool.map(lambda node: node.post(model, ADA), [farm.one, farm.two] * 32))
    assert {answer.status_code for answer in answers} <= {200, 201}, {answer.text for answer in answers}
    assert len({(answer.json()["key"], answer.json()["engine"]["sha256"]) for answer in answers}) == 1
    assert (farm.ada.metric("builds_total") - before, farm.blackwell.ran(answers[0].json()["key"])) == (1, 0)
    _assert_whole(answers[0].json(), farm.one, farm.two)


def test_a_worker_signs_the_engine_and_a_node_the_revision(farm, tmp_path):
    key = farm.one.build(models.dense(), ADA)["key"]
    assert "warnings" not in farm.two.client.put("/aliases/signed", json={"keys": [key]}).json()
    with Client(str(farm.one.client.base_url), cache_dir=tmp_path, verify_key=key_pair().public) as node:
        assert node.fetch(node.resolve("signed"), tmp_path / "engine").key == key


def test_a_plan_and_an_archive_come_in_through_one_node_and_are_pulled_from_another(farm, tmp_path):
    (plan := tmp_path / "plan").write_bytes(signing.plan())
    with Desk(tmp_path / "origin", signing_key=key_pair().private) as origin:
        origin.service.aliases.set("carried", [key := origin.build(Order()).key])
        (archive := tmp_path / "in.tar").write_bytes(signing.archive_of(origin, "carried"))
        expected = {"carried": origin.engine(key), "imported": plan.read_bytes()}
    with Client(str(farm.one.client.base_url), cache_dir=tmp_path / "admin") as admin:
        admin.set_alias("imported", admin.import_engine(plan, signing.RTX_TARGET).key)
        admin.sign("imported")
        assert admin.import_archive(archive).changed
    with Client(str(farm.two.client.base_url), cache_dir=tmp_path / "node", verify_key=key_pair().public) as node:
        for alias, engine in expected.items():
            node.pull(alias, tmp_path / alias)
            assert (tmp_path / alias).read_bytes() == engine
            node.export(alias, archive, "oci")
            assert not node.import_archive(archive).changed


def test_an_alias_is_rebuilt_for_another_gpu_and_promoted_on_the_workers(farm, tmp_path):
    model, data = models.conv(), models.images()
    (file := tmp_path / "data.npy").write_bytes(models.as_bytes(data))
    first, plain = farm.one.build(model, ADA | INT8, calibration_data=data), farm.one.build(model, ADA)
    assert (first["source"]["name"], first["source"]["kept"]) == ("model", True)
    with Client(str(farm.two.client.base_url), cache_dir=tmp_path) as client:
        client.set_alias("rebuilt", first["key"])
        (result,) = client.rebuild_aliases(["rebuilt"], BLACKWELL["target"])
        new = client.resolve("rebuilt", compute_capability="12.0")
        assert (result.status, farm.blackwell.ran(new.key), new.source.name) == ("moved", 1, "model")
        assert (new.calibration.key, new.calibration.cached) == (first["calibration"]["key"], True)
        promotion = client.promote_alias("rebuilt", [plain["key"], new.key], file, min_cosine=0.9)
        assert promotion.comparisons[0].cosine == pytest.approx(first["accuracy"]["cosine"], abs=0.002)
        assert promotion.alias.revision == 3


def test_workers_get_only_their_own_builds_and_share_one_calibration(farm):
    model, data = models.conv(), models.images()
    with farm.holding(farm.cpu, model, data):
        first = _accepted(farm.one, model, ADA | INT8, calibration_data=data)
        second = _accepted(farm.two, model, BLACKWELL | INT8, calibration_data=data)
        await_held(farm.two, first)
        await_held(farm.one, second)
        eventually(lambda: "Step: calibrate" in farm.two.get(first, "log").text)
    first, second = farm.two.ended(first), farm.one.ended(second)
    table = first["calibration"]["key"]
    assert (second["calibration"]["key"], first["calibration"]["cached"]) == (table, False)
    ran = [
        [worker.ran(key) for key in (table, first["key"], second["key"])]
        for worker in (farm.cpu, farm.ada, farm.blackwell)
    ]
    assert ran == [[1, 0, 0], [0, 1, 0], [0, 0, 1]]
    assert all("Reused the calibration table" in farm.one.get(it, "log").text for it in (first, second))
    assert farm.one.get(first, "calibration").content == farm.two.client.get(f"/calibrations/{table}").content
    other = farm.two.post(model, {"calibration": {"method": "minmax"}}, route="/calibrations", calibration_data=data)
    assert (other.status_code, farm.cpu.ran(other.json()["key"])) == (201, 1)


def test_nodes_without_tensorrt_offer_the_announced_targets_and_no_other(farm):
    targets = farm.one.client.get("/targets").json()["items"]
    assert sorted(it["compute_capability"] for it in targets) == [["12.0"], ["8.9"]]
    for capabilities in ("8.6", ["8.9", "12.0"]):
        assert "12.0" in problem(farm.one.post(models.dense(), target(capabilities)), 422, "target_unavailable")
    assert farm.one.metric('farm_workers{task_queue="trtcache-calibration"}') == 1
    assert not farm.has_tried_tensorrt()


def test_a_new_plugin_is_offered_at_once_and_breaks_no_build_off(farm):
    first, second = models.prequantized(), models.prequantized()
    with farm.holding(farm.ada, first):
        with farm.holding(farm.ada, second):
            held = [_accepted(farm.one, model, ADA) for model in (first, second)]
            for record in held:
                await_held(farm.one, record)
            behind = _accepted(farm.one, models.dense(), ADA)
            plugins.install(farm.plugins, {"libscale.so": plugins.operator_library(with_plugin=True)})
            eventually(lambda: farm.ada.taken_queues() == 2)
        assert farm.one.ended(behind)["status"] == "ready"  # it has moved, as nobody takes from its queue any more
        assert farm.one.status(held[0]) == "building"
    assert [(farm.one.ended(it)["status"], farm.ada.ran(it["key"])) for it in held] == [("ready", 1)] * 2


def test_plugins_are_those_of_the_targets_workers_and_calibrate_there(farm):
    library = plugins.operator_library(with_plugin=True)
    plugins.install(farm.plugins, {"libscale.so": library})
    (item,) = eventually(lambda: farm.two.client.get("/plugins").json()["items"])
    assert item["sha256"].endswith(hashlib.sha256(library).hexdigest())
    model, named = plugins.model(), {"plugins": [item["name"]]}
    assert "no plugins" in problem(farm.one.post(model, BLACKWELL | named), 422, "plugin_error")
    assert "provides ScaleBy" in problem(farm.one.post(model, ADA), 422, "unsupported_operator")
    analysis = farm.one.post(model, named, route="/analyses").json()  # for the default set, which either could build
    assert analysis["supported"] is True, analysis
    data = np.random.default_rng(0).normal(size=(8, 32)).astype(np.float32)
    record = farm.one.build(model, ADA | INT8 | named | {"embed_plugins": True}, calibration_data=data)
    assert record["key_parts"]["plugins"] == {item["name"]: item["sha256"]}
    assert library in farm.two.get(record, "blob").content
    assert [worker.ran(record["calibration"]["key"]) for worker in (farm.cpu, farm.ada)] == [0, 1]


def test_a_bad_model_fails_once_for_each_request_and_is_told_on_every_node(farm):
    model = parsed("(float[2,2] x) => (float y) { y = Det(x) }")
    answer = farm.one.post(model, ADA)
    assert "Det" in problem(answer, 422, "unsupported_operator")
    record = farm.two.get(answer.json()).json()
    assert (record["status"], record["error"]["nodes"], farm.ada.ran(record["key"])) == (
        "failed",
        answer.json()["nodes"],
        1,
    )
    assert "Failed with unsupported_operator" in farm.two.get(record, "log").text
    assert record["key"] in _listed(farm.two, "failed")
    problem(farm.two.post(model, ADA), 422, "unsupported_operator")
    assert farm.ada.ran(record["key"]) == 2
    assert farm.two.client.delete(f"/engines/{record['key']}").status_code == 204
    problem(farm.one.get(record), 404, "not_found")
    assert record["key"] not in _listed(farm.one, "failed")


def _told_in_turns(nodes, record):
    """Each change of status, as a client that is sent to one node after the other sees it."""
    told = []

    def have_all_told_an_end():
        told.extend(node.status(record) for node in nodes * 5)
        return not {"queued", "building"} & set(told[-len(nodes) :])

    eventually(have_all_told_an_end)
    return [status for status, _ in itertools.groupby(told)]


def test_no_node_goes_back_behind_what_another_has_told(farm):
    nodes, good, unwanted = [farm.one, farm.two], models.prequantized(), models.prequantized()
    with farm.holding(farm.ada, good), farm.holding(farm.ada, unwanted):
        kept, dropped = (_accepted(farm.one, model, ADA) for model in (good, unwanted))
        for node, record in itertools.product(nodes, (kept, dropped)):
            await_held(node, record)
        assert farm.one.client.delete(f"/engines/{dropped['key']}").status_code == 204
        assert farm.two.status(dropped) == "cancelled"
    assert _told_in_turns(nodes, kept) in (["building", "ready"], ["ready"])
    bad = _accepted(farm.one, parsed("(float[3,3] x) => (float y) { y = Det(x) }"), ADA)
    told = _told_in_turns(nodes, bad)
    assert told == [status for status in ("queued", "building") if status in told] + ["failed"]


def test_the_parts_of_a_model_are_jobs_of_the_farm(farm):
    text = """(float[4,32] x) => (float[4,32] y) {
        a = MatMul(x, w1)  b = Tanh(a)  c = Reshape(b, cubes)  d = Det(c)
        e = Tile(d, four)  f = Add(e, b)  y = MatMul(f, w2) }"""
    model = parsed(text, w1=(32, 32), w2=(32, 32), cubes=np.int64([0, 8, 2, 2]), four=np.int64([1, 4]))
    record = _accepted(farm.one, model, ADA | {"partition": True})
    eventually(lambda: farm.two.get(record).json()["parts"])  # so this node last saw the parts' jobs running
    record = farm.one.ended(record)
    first, _, last = record["parts"]
    for dry_run in (True, False):
        assert farm.two.post(model, ADA | {"partition": True}, wait=0, dry_run=dry_run).json()["cached"] is True
    assert all(farm.two.client.get(part["links"]["blob"]).content[:4] == b"vtrt" for part in (first, last))
    assert [farm.ada.ran(it["key"]) for it in (record, first, last)] == [1, 1, 1]


def test_a_part_that_one_node_was_asked_for_outlives_its_model_on_another(farm):
    text = """(float[4,32] x) => (float[4,32] y) {
        a = MatMul(x, w1)  b = Tanh(a)  c = Reshape(b, cubes)  d = Det(c)
        e = Tile(d, four)  f = Add(e, b)  y = MatMul(f, w2) }"""
    model = parsed(text, w1=(32, 32), w2=(32, 32), cubes=np.int64([0, 8, 2, 2]), four=np.int64([1, 4]))
    whole = farm.one.ended(_accepted(farm.one, model, ADA | {"partition": True}))
    wanted, _, unwanted = whole["parts"]
    part_model = farm.one.client.get(wanted["links"]["model"]).content
    for part in (wanted, unwanted):
        farm.one.client.delete(part["links"]["self"])
    with farm.holding(farm.ada, busy := models.prequantized()):
        await_held(farm.one, held := _accepted(farm.one, busy, ADA))
        _accepted(farm.one, model, ADA | {"partition": True})
        assert _accepted(farm.one, part_model, ADA)["key"] == wanted["key"]
        assert farm.two.client.delete(f"/engines/{whole['key']}").status_code == 204
    assert [farm.two.ended(it)["status"] for it in (held, wanted, unwanted)] == ["ready", "ready", "cancelled"]


def test_one_of_a_pin_and_a_cancel_on_two_nodes_is_refused(farm):
    with farm.holding(farm.ada, model := models.prequantized()), ThreadPoolExecutor() as pool:
        for method, route in (("POST", "/cancel"), ("DELETE", "")) * 3:
            url = f"/engines/{_accepted(farm.one, model, ADA)['key']}"
            stop, pin = (
                pool.submit(farm.one.client.request, method, url + route),
                pool.submit(farm.two.client.put, f"{url}/pin"),
            )
            assert sorted(it.result().is_success for it in (stop, pin)) == [False, True]
            farm.one.client.delete(f"{url}/pin")
        assert farm.two.client.post(f"{url}/cancel").json()["status"] == "cancelled"


def test_requests_that_join_add_their_wishes(farm):
    model, plain = models.prequantized(), {"use_static_engine": False, "inspector_serialize": False}
    labels = [{name: "x"} for name in "abc"]
    with farm.holding(farm.ada, model):
        record = _accepted(farm.one, model, ADA | plain | {"labels": labels[0]})
        await_held(farm.two, record)
        _accepted(farm.two, model, ADA | {"inspector_serialize": True, "labels": labels[1]})
        _accepted(farm.one, model, ADA | plain | {"debug": {"save_model": True}, "labels": labels[2]})
        eventually(lambda: len(farm.two.get(record).json()["labels"]) == 3)
    record = farm.two.ended(record)
    assert (record["engine"]["kept"], record["labels"] == labels[0] | labels[1] | labels[2]) == (True, True)
    assert [farm.two.get(record, link).status_code for link in ("blob", "info", "model")] == [200] * 3
    assert farm.ada.builds_of(record) == 1


def test_a_job_may_be_larger_than_temporal_allows_a_payload_to_be(farm):
    model = models.prequantized()
    with farm.holding(farm.ada, model):
        for name in "abc":
            record = _accepted(farm.one, model, ADA | {"labels": {f"{name}{n}": "x" * 1000 for n in range(750)}})
        eventually(lambda: len(farm.two.get(record).json()["labels"]) == 2250)
        assert farm.two.client.delete(f"/engines/{record['key']}").status_code == 204
    assert farm.two.client.delete(f"/engines/{record['key']}").status_code == 204


def test_an_engine_that_is_not_kept_is_still_handed_over(farm):
    record = farm.one.build(models.dense(), BLACKWELL | {"use_static_engine": False})
    assert record["engine"]["kept"] is False
    _assert_whole(record, farm.one, farm.two)


def test_progress_log_and_cancelling_pass_through_and_a_long_queue_fails_nothing(farm):
    model = models.prequantized()
    with farm.holding(farm.blackwell, model):
        held = _accepted(farm.one, model, BLACKWELL)
        with farm.two.client.stream("GET", f"/engines/{held['key']}/events") as events:
            assert any('"step":"calibrate"' in line for line in events.iter_lines())
        process, queued_at = farm.blackwell.worker(), time.monotonic()
        behind, dropped = (_accepted(farm.one, models.dense(), BLACKWELL) for _ in range(2))
        assert "3 jobs" in problem(farm.two.post(models.dense(), ADA), 429, "queue_full")
        assert farm.two.client.delete(f"/engines/{dropped['key']}").status_code == 204
        eventually(lambda: "Step: calibrate" in farm.two.get(held, "log").text)
        farm.later(farm.ada_worker)
        eventually(lambda: time.monotonic() > queued_at + 3.2 * QUEUE_PATIENCE)  # two looks for a worker
        assert (_listed(farm.two, "building"), _listed(farm.two, "queued")) == ({held["key"]}, {behind["key"]})
        assert farm.two.client.delete(f"/engines/{held['key']}").status_code == 204
        eventually(lambda: not process.is_running())
    assert [farm.one.ended(it)["status"] for it in (held, behind, dropped)] == ["cancelled", "ready", "cancelled"]
    assert farm.blackwell.ran(dropped["key"]) == 0
    assert farm.one.build(model, BLACKWELL)["key"] == held["key"]


def test_a_killed_worker_a_restarted_node_and_a_paused_bucket_lose_no_job(farm, bucket_server):
    model, pair = models.prequantized(), [farm.ada, farm.later(farm.ada_worker).result()]
    with farm.holding(pair[0], model), farm.holding(pair[1], model):
        record = _accepted(farm.one, model, ADA)
        await_held(farm.one, record)
        farm.ada, killed = sorted(pair, key=lambda worker: worker.ran(record["key"]))
        killed.kill()
        farm.one.kill()
        (farm.one,) = farm.start(farm.node("one-again"))
        eventually(lambda: farm.ada.ran(record["key"]))
        process = farm.ada.worker()
        eventually(lambda: farm.one.status(record) == "building")
        problem(farm.two.get(record, "blob"), 409, "not_ready")
        bucket_server.pause()
    try:
        eventually(lambda: not process.is_running())  # the engine is built, and cannot be published
        problem(farm.one.post(models.dense(), ADA, wait=0), 503, "unavailable")
        assert farm.one.status(record) == "building"
    finally:
        bucket_server.resume()
    eventually(lambda: [node.status(record) for node in (farm.one, farm.two)] == ["ready"] * 2)
    _assert_whole(farm.one.ended(record), farm.one, farm.two)
    assert (killed.ran(record["key"]), farm.ada.ran(record["key"])) == (1, 1)


def test_a_target_whose_workers_have_gone_has_its_hits_served_and_its_misses_refused(farm):
    built, model = models.dense(), models.prequantized()
    hit = farm.one.build(built, BLACKWELL)
    with farm.holding(farm.blackwell, model):
        held = _accepted(farm.one, model, BLACKWELL)
        await_held(farm.one, held)
        behind = _accepted(farm.one, models.dense(), BLACKWELL)
        farm.blackwell.process.terminate()
        assert farm.blackwell.process.wait(60) == 0
    farm.later(farm.hopper_worker)
    for record in (held, behind):
        error = farm.two.ended(record)["error"]
        assert (error["code"], "No worker is running" in error["detail"]) == ("unavailable", True)
    assert ["12.0"] in [it["compute_capability"] for it in farm.two.client.get("/targets").json()["items"]]
    assert "(12.0)" in problem(farm.two.post(models.dense(), BLACKWELL, wait=0), 503, "unavailable")
    assert farm.two.post(built, BLACKWELL).json()["engine"] == hit["engine"]
    assert farm.ada.ran(behind["key"]) == 0


def test_while_temporal_is_down_hits_are_served_and_a_running_build_goes_on(farm, temporal):
    built, model = models.dense(), models.prequantized()
    hit = farm.one.build(built, ADA)
    with farm.holding(farm.ada, model):
        record = _accepted(farm.one, model, ADA)
        await_held(farm.one, record)
        temporal.kill()
        assert "Temporal" in problem(farm.one.post(models.dense(), ADA), 503, "unavailable")
        assert farm.two.post(built, ADA).json()["engine"] == hit["engine"]
        assert (farm.one.status(hit), farm.one.status(record)) == ("ready", "building")
        assert hit["key"] in _listed(farm.one, "ready")
        temporal.start()
    _assert_whole(farm.one.ended(record), farm.one, farm.two)
    assert farm.ada.ran(record["key"]) == 1


def test_native_calibration_runs_on_its_own_gpu_once(farm):
    hopper = farm.later(farm.hopper_worker).result()
    model, data, native = models.conv(), models.images(2), INT8 | {"calibration": {"method": "native"}}
    wishes = {"gpu": H100["name"]}, {"backend": "tensorrt", "hardware_compatibility": "ampere_plus"}
    own, portable = (farm.one.build(model, native | {"target": it}, calibration_data=data) for it in wishes)
    table = own["calibration"]["key"]
    assert (own["calibration"]["method"], portable["calibration"]["key"]) == ("native", table)
    assert [worker.ran(table) for worker in (farm.cpu, farm.ada, hopper)] == [0, 0, 1]
    assert not farm.has_tried_tensorrt()

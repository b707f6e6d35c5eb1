from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import models
from tests.support.server import problem
from trtcache.aliases import AliasedEngine, Node, choose_engine
from trtcache.errors import TargetUnavailableError
from trtcache.store.directory import Directory
from trtcache.store.store import Store
from trtcache.target import Target


@pytest.fixture(scope="module")
def keys(server):
    """Two engines for the default target, and one for Ada alone."""
    options = [{}, {}, {"target": {"compute_capability": "8.9"}}]
    return [server.build(models.dense(), each)["key"] for each in options]


def _put(server, name, *keys, **headers):
    return server.client.put(
        f"/aliases/{name}", json={"keys": keys}, headers={k.replace("_", "-"): v for k, v in headers.items()}
    )


def test_a_preview_tells_what_each_kind_of_node_gets_and_moves_nothing(server, keys):
    old, new, ada = keys

    def preview(**body):
        answer = server.client.post("/aliases/previewed/preview", json=body).raise_for_status().json()
        sides = [[it[side] and it[side]["key"] for side in ("before", "after")] for it in answer["nodes"]]
        rows = [(it["member"], it["compute_capability"], *own) for it, own in zip(answer["nodes"], sides, strict=True)]
        return answer["revision"], rows, answer["warnings"]

    assert preview(keys=[ada]) == (None, [(None, ["8.9"], None, ada)], [])
    _put(server, "previewed", old, ada)
    assert preview(keys=[new, ada]) == (1, [(None, ["8.0", "8.6", "12.0"], old, new), (None, ["8.9"], ada, ada)], [])
    _, rows, warnings = preview(members={"encoder": [ada]})
    assert ([row[3] for row in rows], warnings) == ([None, None, ada], ["The members were none, and are encoder."])
    problem(server.client.post("/aliases/previewed/preview", json={"keys": [old, new]}), 422, "invalid_options")
    assert server.client.get("/aliases/previewed/history").json()["revision"] == 1


def test_a_deleted_alias_is_shown_on_request_and_still_needs_its_engines(server, keys):
    _put(server, "bygone", keys[0])
    server.client.delete("/aliases/bygone").raise_for_status()
    listings = [server.client.get("/aliases", params={"deleted": it}).json()["items"] for it in (False, True)]
    assert ["bygone" in [it["name"] for it in items] for items in listings] == [False, True]
    problem(server.client.get("/aliases/bygone/history"), 404, "not_found")
    alias = server.client.get("/aliases/bygone/history?deleted=true").json()
    assert (alias["engines"], alias["history"][0]["engines"][0]["key"]) == ([], keys[0])
    uses = [server.client.get(f"/engines/{key}/revisions").json()["items"] for key in keys[:2]]
    assert [{"alias": "bygone", "revision": 1} in items for items in uses] == [True, False]


def test_an_alias_moves_keeps_its_history_and_rolls_back(server, keys):
    old, new, ada = keys
    made = _put(server, "Detector:Prod", old, if_none_match="*")
    assert (made.status_code, made.headers["etag"], made.json()["name"]) == (201, '"1"', "detector:prod")
    problem(_put(server, "detector:prod", new, if_none_match="*"), 412, "precondition_failed")
    for _ in range(2):
        assert _put(server, "detector:prod", new, ada).json()["revision"] == 2
    assert "revision 2" in problem(_put(server, "detector:prod", old, if_match='"1"'), 412, "precondition_failed")

    def resolved(**node):
        return server.client.get("/aliases/detector:prod", params=node)

    assert [resolved(compute_capability=it).json()["key"] for it in ("sm_89", "8.6")] == [ada, new]
    assert "empty" in problem(resolved(compute_capability=""), 422, "invalid_options")
    detail = problem(resolved(compute_capability="9.0"), 422, "target_unavailable")
    assert ("compute capability 9.0" in detail, "(8.9)" in detail) == (True, True)
    assert "More than one" in problem(resolved(), 422, "target_unavailable")

    back = server.client.post("/aliases/detector:prod/rollback", headers={"If-Match": '"2"'}).json()
    assert ([it["revision"] for it in back["history"]], resolved().json()["key"]) == ([2, 1], old)
    assert server.client.delete("/aliases/detector:prod").status_code == 204
    problem(resolved(), 404, "not_found")
    assert server.client.post("/aliases/detector:prod/rollback?to=2").json()["revision"] == 5
    assert "detector:prod" in [it["name"] for it in server.client.get("/aliases").json()["items"]]


def test_of_racing_moves_from_one_revision_one_wins(server, keys):
    _put(server, "race", keys[0])
    with ThreadPoolExecutor(8) as pool:
        statuses = list(pool.map(lambda key: _put(server, "race", key, if_match='"1"').status_code, keys[1:] * 4))
    assert sorted(statuses) == [200] + [412] * 7


def test_what_cannot_be_aliased_is_refused(server, keys):
    assert "both for" in problem(_put(server, "twins", *keys[:2]), 422, "invalid_options")
    problem(_put(server, "nothing"), 422, "invalid_options")
    problem(_put(server, "unknown", "0" * 64), 404, "not_found")
    problem(
        _put(server, "fleeting", server.build(models.dense(), {"use_static_engine": False})["key"]), 409, "not_ready"
    )
    for name in ("%2E%2E", "a:b:c", "a@b", "x" * 101):
        problem(_put(server, name, keys[0]), 422, "invalid_options")


def test_an_aliased_engine_is_neither_deleted_nor_evicted(server):
    kept, other = (server.build(models.dense())["key"] for _ in range(2))
    _put(server, "kept", kept)
    assert "kept" in problem(server.client.delete(f"/engines/{kept}"), 409, "in_use")
    store = Store(server.cache, max_size=1)
    assert {kept, other} & {it.name for it in store.prune(dry_run=True)} == {other}
    store.close()
    _put(server, "kept", other)
    assert server.client.delete(f"/engines/{kept}").status_code == 204
    problem(server.client.post("/aliases/kept/rollback"), 404, "not_found")


def test_a_damaged_revision_never_falls_back_to_the_one_before(server, keys):
    for key in keys[:2]:
        _put(server, "damaged", key)
    for path in (server.cache / "v1/aliases/damaged/2").iterdir():
        path.write_text("{}")
    problem(server.client.get("/aliases/damaged"), 503, "unavailable")
    assert _put(server, "damaged", keys[1]).json()["revision"] == 3


def _classic(key, version="10.16.1.11", capability=("8.9",), later=False, **members):
    target = Target(
        backend="tensorrt", version=version, compute_capability=capability, platform="linux-x86_64", **members
    )
    return AliasedEngine(key=key, target=target, version_compatible=later)


_FLEET = [
    _classic("l4", gpu="NVIDIA L4", sm_count=58, cuda=12),
    _classic("ada", hardware_compatibility="same_compute_capability"),
    _classic("ampere", capability=(), hardware_compatibility="ampere_plus"),
    _classic("later", "10.8.0.43", later=True, gpu="NVIDIA L4", sm_count=58, cuda=12),
]


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({}, "l4"),
        ({"gpu": "L40S"}, "ada"),
        ({"gpu": None}, "ada"),
        ({"cuda": 13}, "ada"),
        ({"gpu": "H100", "compute_capability": "9.0"}, "ampere"),
        ({"version": "10.9.0.34"}, "later"),
        ({"version": "10.7.0.23"}, None),
        ({"version": "11.0.0.1"}, "later"),
        ({"version": "12.0.0.1"}, None),
        ({"platform": "windows"}, None),
        ({"gpu": "T4", "compute_capability": "7.5"}, None),
        ({"platform": "linux-arm64"}, None),
        ({"backend": "tensorrt-rtx"}, None),
    ],
)
def test_a_node_gets_the_closest_engine_that_loads_on_it(changes, key):
    node = Node(**{"backend": "tensorrt", "version": "10.16.1.11", "gpu": "l4", "compute_capability": 89} | changes)
    if key is None:
        with pytest.raises(TargetUnavailableError, match=r"No engine.*The node has.*NVIDIA L4"):
            choose_engine("a", _FLEET, node)
    else:
        assert choose_engine("a", _FLEET, node).key == key


def test_an_rtx_engine_loads_on_linux_and_windows_but_on_no_other_architecture():
    def engine(platform):
        target = Target(backend="tensorrt-rtx", version="1.7.1.116", compute_capability=[], platform=platform)
        return AliasedEngine(key=platform, target=target)

    linux, windows = engine("linux-x86_64"), engine("windows-x86_64")
    node = Node(platform="windows", compute_capability="8.9")
    assert (choose_engine("a", [linux], node), choose_engine("a", [linux, windows], node)) == (linux, windows)
    with pytest.raises(TargetUnavailableError):
        choose_engine("a", [linux], Node(platform="linux-aarch64"))
    with pytest.raises(TargetUnavailableError):
        choose_engine("a", [linux.model_copy(update={"embeds_plugins": True})], node)


def test_a_job_that_saves_the_model_hides_the_engine_from_no_alias_diff_or_export(server):
    with server.held_build() as post:
        key = post({"inspector_serialize": False}, wait=0).json()["key"]
    record = server.client.get(f"/engines/{key}?wait=150").json()
    _put(server, "saving", key)
    directory = Directory(server.cache, None)
    with directory.locks.calibrating(directory.entries.manifest(key).spec.calibration.statistics.key):
        assert post({"inspector_serialize": False, "debug": {"save_model": True}}, wait=0).status_code == 202
        assert server.client.get("/aliases/saving").json()["engine"] == record["engine"]
        assert [server.get(record, it).status_code for it in (f"diff/{key}", "export?format=ort")] == [200, 200]
    assert "model" in server.get(record, params={"wait": 150}).json()["links"]

import json
import platform
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import httpx
import psutil
import pytest

from tests.support import models
from tests.support.processes import is_gone
from tests.support.server import Server, eventually, problem


def test_a_request_that_joins_a_build_gets_all_that_it_asks_for(server):
    with server.held_build() as post:
        first = post({"use_static_engine": False, "inspector_serialize": False, "labels": {"a": "1"}}, wait=0)
        second = post({"labels": {"b": "2"}}, wait=0.3)
        assert (first.status_code, second.status_code) == (202, 202)
        assert post(dry_run=True).json()["status"] == "building"
        problem(server.get(first.json(), "blob"), 409, "not_ready")
        listed = server.client.get("/engines", params={"graph_hash": first.json()["graph_hash"]}).json()["items"]
        assert [item["key"] for item in listed] == [first.json()["key"]]
    record = server.get(first.json(), params={"wait": 150}).json()
    assert (record["engine"]["kept"], "info" in record["links"], record["labels"]) == (True, True, {"a": "1", "b": "2"})
    assert server.builds_of(record) == 1


def test_events_follow_tensorrts_phases_to_the_record(server):
    with server.held_build() as post:
        key = post(wait=0).json()["key"]
        response = server.client.send(server.client.build_request("GET", f"/engines/{key}/events"), stream=True)
        chunks = response.iter_text()
        text = next(chunks)
    blocks = [block.split("\n") for block in (text + "".join(chunks)).split("\n\n") if block.startswith("event")]
    events = [(name.removeprefix("event: "), json.loads(data.removeprefix("data: "))) for name, data in blocks]
    progress = [data for name, data in events if name == "progress"]
    steps = list(dict.fromkeys(item["step"] for item in progress))
    assert (steps[:3], steps[-3:]) == (["load", "calibrate", "lower"], ["parse", "build", "publish"])
    building = [item for item in progress if item["step"] == "build"]
    assert len({item["phase"] for item in building}) > 2
    assert [item["fraction"] for item in building] == sorted(item["fraction"] for item in building)
    assert (events[-1][0], events[-1][1]["key"]) == ("ready", key)


def test_a_crash_fails_that_job_only_and_the_retry_builds(server):
    with server.held_build() as post, ThreadPoolExecutor() as pool:
        record = post(wait=0).json()
        eventually(lambda: "Step: calibrate" in server.get(record, "log").text)
        waiter = pool.submit(post, {"labels": {"joined": "yes"}})
        eventually(lambda: server.get(record).json()["labels"])
        worker = server.worker()
        worker.send_signal(signal.SIGSEGV)
        response = waiter.result()
        assert "SIGSEGV" in problem(response, 422, "builder_crashed")
        assert "Segmentation fault" in response.json()["log"]
        assert server.post(models.dense()).status_code == 201
    assert post().status_code == 201


def test_cancel_stops_the_worker_and_answers_the_waiters(server):
    with server.held_build() as post, ThreadPoolExecutor() as pool:
        record = post(wait=0).json()
        worker = server.worker()
        waiter = pool.submit(server.get, record, params={"wait": 150})
        assert server.client.delete(f"/engines/{record['key']}").status_code == 204
        assert waiter.result().json()["status"] == "cancelled"
        eventually(lambda: is_gone(worker))
        assert not server.entry(record).exists()
    assert post().status_code == 201


def test_a_hang_ends_at_the_time_limit(tmp_path):
    with Server(tmp_path, "--build-timeout", "1.5") as server, server.held_build() as post:
        response = post()
        assert "1.5 seconds" in problem(response, 422, "build_timeout")
        assert response.json()["retryable"] is True
        assert server.client.get("/readyz").status_code == 200
        assert server.files("tmp", "engines") == set()


def _until_killed(server):
    yield bytes(3 << 20)
    eventually(lambda: any(path.stat().st_size for path in server.files("tmp")))
    server.process.kill()
    server.process.wait()


def test_entries_and_accepted_jobs_outlive_a_kill_and_a_lost_index(tmp_path):
    model = models.dense()
    with Server(tmp_path, PYTHONHASHSEED="1") as server:
        built = server.build(model, {"labels": {"kept": "yes"}})
        engine = server.get(built, "blob").content
        with server.held_build() as post:
            accepted = post(wait=0).json()
            server.worker()
            descendants = psutil.Process(server.process.pid).children(recursive=True)
            with pytest.raises(httpx.TransportError):
                server.client.put(f"/blobs/{models.digest(b'')}", content=_until_killed(server))
            eventually(lambda: all(map(is_gone, descendants)))
    leftovers = set(server.cache.glob("v1/tmp/*"))
    assert len(leftovers) == 3  # the upload, its reservation and the build's folder
    for path in server.cache.glob("v1/index.sqlite*"):
        path.unlink()
    with Server(tmp_path, PYTHONHASHSEED="2") as server:
        eventually(server.entry(accepted).exists)
        eventually(lambda: not any(path.exists() for path in leftovers))
        assert server.post(model).json() == built | {"cached": True, "miss": None}
        assert server.get(built, "blob").content == engine
        assert [item["key"] for item in server.client.get("/engines?label=kept").json()["items"]] == [built["key"]]


def test_equal_requests_to_two_servers_share_one_build(server):
    model = models.conv()
    with Server(server.folder, "--workers", "2", name="second") as second, ThreadPoolExecutor(16) as pool:
        records = [response.json() for response in pool.map(lambda to: to.post(model), [server, second] * 8)]
        assert len({record["engine"]["sha256"] for record in records}) == 1
        assert server.builds_of(records[0]) + second.builds_of(records[0]) == 1


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it patches x86-64 code")
def test_a_tensorrt_library_swapped_under_a_running_server_is_a_miss(tmp_path):
    packages = tmp_path / "packages"
    shutil.copytree(Path(find_spec("tensorrt_rtx_libs").origin).parent, packages / "tensorrt_rtx_libs")
    library = packages / "tensorrt_rtx_libs" / "libtensorrt_rtx.so.1"
    model = models.dense()
    with Server(tmp_path, PYTHONPATH=str(packages)) as server:
        before = server.build(model)
        _change_build_number(library, int(before["target"]["version"].rpartition(".")[2]))
        after = server.post(model, dry_run=True).json()
        assert after["target"]["version"].endswith(".1")
        assert after["status"] == "absent"
    shutil.rmtree(packages)


def _change_build_number(library, number):
    """Make the real library report build 1, by rewriting the few `return <number>` functions in it."""
    data = library.read_bytes()
    returns_number, returns_one = (b"\xb8" + value.to_bytes(4, "little") + b"\xc3" for value in (number, 1))
    assert returns_number in data
    library.unlink()
    library.write_bytes(data.replace(returns_number, returns_one))


def test_a_server_takes_over_the_job_of_a_process_that_has_gone(server):
    with Server(server.folder, name="short-lived") as other, server.held_build() as post:
        record = post(to=other, wait=0).json()
        other.process.kill()
    eventually(server.entry(record).exists)


def test_cancelling_stops_a_job_and_never_deletes(server):
    def cancel(record):
        return server.client.post(f"/engines/{record['key']}/cancel")

    with server.held_build() as post:
        pin = f"/engines/{(job := post(wait=0).json())['key']}/pin"
        server.client.put(pin)
        assert "pinned" in problem(cancel(job), 409, "in_use")
        server.client.delete(pin)
        assert [cancel(job).json()["status"] for _ in range(2)] == ["cancelled"] * 2
        assert "No engine is coming" in problem(server.client.put(pin), 409, "not_ready")
        assert server.get(job).json()["pinned"] is False
    built = post().json()
    problem(cancel(built), 409, "already_finished")
    assert server.get(built).json()["engine"] == built["engine"]
    problem(cancel({"key": "0" * 64}), 404, "not_found")

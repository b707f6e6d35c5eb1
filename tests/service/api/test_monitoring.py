import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.support import models
from tests.support.server import Server, eventually, problem


def _metrics(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {(it.name, *it.labels.values()): it.value for family in families for it in family.samples}


def test_the_log_ties_a_request_to_its_key_and_its_build(server):
    files = {"model": models.as_bytes(models.dense())}
    response = server.client.post("/engines?wait=150", files=files, headers={"X-Request-ID": "deploy-17"})
    assert response.headers["x-request-id"] == "deploy-17"

    def lines():
        found = [line for line in server.log_lines() if line.get("request_id") == "deploy-17"]
        return len(found) == 3 and {line["message"].split()[0]: line for line in found}

    by_kind = eventually(lines)
    assert by_kind.keys() == {"Building", "Built", "request"}
    assert {line["key"] for line in by_kind.values()} == {response.json()["key"]}
    assert (by_kind["request"]["status"], by_kind["request"]["path"]) == (201, "/engines")


def test_callers_text_cannot_forge_a_line(server):
    response = server.client.get('/x%0A{"level": "forged"}', headers={"X-Request-ID": 'a" b'})
    request_id = response.headers["x-request-id"]
    (line,) = eventually(lambda: [line for line in server.log_lines() if line.get("request_id") == request_id])
    assert (request_id.isalnum(), line["level"], line["code"]) == (True, "info", "not_found")
    assert line["path"] == '/x\n{"level": "forged"}'


def test_metrics_add_up_over_processes(tmp_path):
    model = models.dense()
    with Server(tmp_path, "--workers", "2") as server:
        eventually(lambda: sum("startup complete" in line["message"] for line in server.log_lines()) == 2)
        server.client.close()
        # A connection for each request, so that both processes get some.
        server.client = httpx.Client(base_url=server.client.base_url, headers={"Connection": "close"}, timeout=180)
        record = server.build(model)
        problem(server.post(models.conv(last="NoSuchOperator")), 422, "unsupported_operator")
        for _ in range(30):
            assert server.client.post("/engines", json={"model": models.digest(model)}).json()["cached"]
        server.post(model, dry_run=True)
        server.get(record, "blob")

        expected = {
            ("trtcache_hits_total",): 30,
            ("trtcache_misses_total",): 2,
            ("trtcache_builds_total",): 2,
            ("trtcache_build_failures_total", "unsupported_operator"): 1,
            ("trtcache_download_bytes_total",): record["engine"]["size"],
            ("trtcache_requests_total", "422"): 1,
            ("trtcache_queue_length",): 0,
            ("trtcache_cache_items", "engines"): 1,
            ("trtcache_cache_bytes", "engines"): sum(path.stat().st_size for path in server.files("engines")),
        }
        for metrics in (_metrics(server.client) for _ in range(6)):
            assert {name: metrics[name] for name in expected} == expected
            assert round(metrics["trtcache_build_seconds_saved_total",] / record["build_seconds"], 6) == 30
        eventually(lambda: server.client.get("/stats").json()["hits"] == 30)
        stats = server.client.get("/stats").json()
        assert (stats["hit_rate"], stats["failures"], stats["max_size"]) == (30 / 32, 1, 200 * 10**9)
    assert list(tmp_path.glob("trtcache-metrics-*")) == []

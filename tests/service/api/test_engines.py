import base64
import hashlib
import json

import pytest
from onnx import TensorProto, helper

from tests.support import models
from tests.support.desk import flip
from tests.support.server import problem


def test_a_model_is_built_once_and_then_served(server):
    model = models.dense()
    response = server.post(model)
    record = response.json()
    key = record["key"]
    assert (response.status_code, record["status"], record["cached"]) == (201, "ready", False)
    assert response.headers["location"] == f"/engines/{key}"

    engine = server.client.get(record["links"]["blob"]).content
    assert engine.startswith(b"vtrt")
    assert ".".join(map(str, engine[24:28])) == record["target"]["version"]
    assert record["engine"] == {"size": len(engine), "sha256": hashlib.sha256(engine).hexdigest(), "kept": True}
    stored = {path.name: path.read_bytes() for path in server.entry(record).iterdir()}
    assert stored.pop("manifest.json") == stored.pop("manifest.json.bak")
    assert stored.keys() == {f"trt_serialized_{key}.engine", f"engine_info_{key}.json", "build.log"}
    assert stored[f"trt_serialized_{key}.engine"] == engine
    assert stored[f"engine_info_{key}.json"] == server.get(record, "info").content
    assert stored["build.log"] == server.get(record, "log").content

    again = server.post(model)
    assert (again.status_code, again.json()) == (200, record | {"cached": True, "miss": None})
    assert server.builds_of(record) == 1
    assert server.files("tmp") == set()


def test_other_names_hit_with_a_warning_and_another_weight_misses(server):
    model = models.dense()
    record = server.build(model)
    hit = server.post(models.renamed(model)).json()
    assert (hit["key"], hit["cached"]) == (record["key"], True)
    assert "other inner names" in hit["warnings"][0]

    model.graph.initializer[0].raw_data = b"\0\0\0\0" + model.graph.initializer[0].raw_data[4:]
    assert server.post(model, dry_run=True).json()["status"] == "absent"


def test_a_dry_run_gives_the_key_and_keeps_nothing(server):
    model, before = models.dense(), server.files()
    absent = server.post(model, dry_run=True)
    assert (absent.status_code, absent.json()["status"]) == (200, "absent")
    assert server.files() == before
    assert server.build(model)["key"] == absent.json()["key"]
    assert server.post(model, dry_run=True).json()["status"] == "ready"


def test_a_request_by_digest_names_what_is_missing_and_a_hit_needs_no_model(server):
    model, weights = models.split_external(models.dense(), "model.onnx.data")
    body = {"model": models.digest(model), "external_data": {"model.onnx.data": models.digest(weights)}}
    missing = server.client.post("/engines", json=body)
    problem(missing, 422, "blob_missing")
    assert missing.json()["missing"] == [models.digest(model), models.digest(weights)]

    for content in (model, weights):
        url = f"/blobs/{models.digest(content)}"
        assert server.client.head(url).status_code == 404
        assert [server.client.put(url, content=content).status_code for _ in range(2)] == [201, 200]
        assert server.client.head(url).headers["content-length"] == str(len(content))
    assert server.client.post("/engines?wait=150", json=body).status_code == 201

    next(server.cache.glob(f"v1/blobs/*/{models.digest(model)[7:]}")).unlink()
    assert server.client.post("/engines", json=body).status_code == 200


def test_equal_onnx_files_with_other_external_weights_are_other_engines(server):
    inline = models.dense()
    model, weights = models.split_external(inline, "weights/w.bin")
    first = server.build(model, external={"w.bin": weights})
    second = server.build(model, external={"weights/w.bin": models.weight("w", 32, 32).raw_data})
    assert first["key"] != second["key"]
    assert server.post(inline).json()["key"] == first["key"]


def test_weights_reach_the_engine_from_their_place_in_the_upload(server):
    bias = models.weight("b", 1, 4096)
    add = helper.make_node("Add", ["x", "b"], ["y"])
    model = models.model([add], [models.tensor("x", [1, 4096])], [models.tensor("y", None)], [bias])
    assert bias.raw_data in server.get(server.build(model), "blob").content


def test_downloads_take_ranges_and_validators(server):
    record = server.build(models.dense())
    whole = server.get(record, "blob")
    etag = f'"{record["engine"]["sha256"]}"'
    assert (whole.headers["etag"], whole.headers["cache-control"]) == (etag, "no-cache")
    assert (
        whole.headers["repr-digest"] == f"sha-256=:{base64.b64encode(hashlib.sha256(whole.content).digest()).decode()}:"
    )
    head = server.client.head(f"/engines/{record['key']}/blob")
    assert (head.content, head.headers["content-length"]) == (b"", str(len(whole.content)))

    rest = server.get(record, "blob", headers={"Range": "bytes=1000-", "If-Range": etag})
    assert (rest.status_code, rest.content) == (206, whole.content[1000:])
    stale = server.get(record, "blob", headers={"Range": "bytes=1000-", "If-Range": '"other"'})
    assert (stale.status_code, stale.content) == (200, whole.content)
    assert server.get(record, "blob", headers={"Range": "bytes=999999999-"}).status_code == 416
    assert server.get(record, "blob", headers={"If-None-Match": etag}).status_code == 304

    assert "immutable" in server.client.get(record["links"]["blob"]).headers["cache-control"]
    problem(server.get(record, "blob", params={"sha256": "0" * 64}), 410, "engine_not_kept")


def test_delete_removes_the_entry_and_the_next_request_builds(server):
    model = models.dense()
    record = server.build(model, {"labels": {"team": "a"}})
    assert server.client.delete(f"/engines/{record['key']}").status_code == 204
    assert not server.entry(record).exists()
    for link in ("", "blob", "info", "log", "calibration", "events"):
        problem(server.get(record, link), 404, "not_found")
    problem(server.client.get(record["links"]["blob"]), 410, "engine_not_kept")
    problem(server.client.delete(f"/engines/{record['key']}"), 404, "not_found")
    assert server.build(model)["labels"] == {}


@pytest.mark.parametrize("pattern", ["*.engine", "manifest.json*"])
def test_a_damaged_entry_is_not_served_and_is_built_again(server, pattern):
    model = models.dense()
    record = server.build(model)
    for path in server.entry(record).glob(pattern):
        flip(path)
    assert server.get(record, "blob").status_code == 404
    rebuilt = server.build(model)
    assert hashlib.sha256(server.get(rebuilt, "blob").content).hexdigest() == rebuilt["engine"]["sha256"]


def test_a_damaged_upload_is_asked_for_again_and_never_built(server):
    model = models.dense()
    server.build(model)
    blob = next(server.cache.glob(f"v1/blobs/*/{models.digest(model)[7:]}"))
    weights = model.graph.initializer[0].raw_data
    blob.write_bytes(blob.read_bytes().replace(weights, weights[::-1]))
    body = {"model": models.digest(model), "options": {"builder": {"tf32": False}}}
    problem(server.client.post("/engines?wait=150", json=body), 422, "blob_missing")
    assert server.post(model, body["options"]).status_code == 201


def test_labels_merge_and_listings_filter_and_page(server):
    model = models.dense()
    odd = "a b&c=<d>'%"
    levels = [{"builder": {"optimization_level": level}, "labels": {"suite": odd}} for level in (0, 1, 2)]
    keys = [server.build(model, options)["key"] for options in levels]
    merged = server.post(model, levels[0] | {"labels": {"stage": "prod"}}).json()
    assert merged["labels"] == {"suite": odd, "stage": "prod"}

    def listed(**filters):
        page = server.client.get("/engines", params={"graph_hash": merged["graph_hash"]} | filters).json()
        return [item["key"] for item in page["items"]], page["next"]

    first, cursor = listed(limit=2)
    assert first == [keys[2], keys[1]]
    assert listed(limit=2, cursor=cursor) == ([keys[0]], None)
    assert listed(label=[f"suite={odd}", "stage"]) == ([keys[0]], None)
    assert listed(status="ready", precision="fp32", target="tensorrt-rtx")[0] == keys[::-1]
    for nothing in ({"status": "failed"}, {"precision": "int8"}, {"target": "7.5"}, {"label": "suite=b"}):
        assert listed(**nothing) == ([], None)


def test_info_has_the_fused_layers_in_the_inspectors_shape(server):
    record = server.build(models.conv())
    info = server.get(record, "info").json()
    fused = next(layer for layer in info["Layers"] if "[ONNX Layer: conv1]" in layer["Metadata"])
    assert "[ONNX Layer: relu1]" in fused["Metadata"]
    assert fused["Inputs"][0]["Dimensions"] == [1, 32, 8, 8]
    assert fused.keys() >= {"Name", "LayerType", "Outputs", "TacticName"}
    assert info["Bindings"] == ["x", "y"]
    assert [tensor["IOMode"] for tensor in info["I/O Tensors"]] == ["Input", "Output"]
    own = info["trtcache"]
    assert (own["key"], own["source"], own["target"]) == (record["key"], "build_log", record["target"])
    assert own["layers_by_precision"] == {"Float": len(info["Layers"])}
    assert own["memory"]["weights_bytes"] >= 2 * 32 * 32 * 9 * 4


def test_odd_names_reach_the_info_unchanged(server):
    name, node_name = "in, put:0 [é]", 'fc, LayerType: ] \x01\n"'
    model = models.dense(name=name)
    model.graph.node[0].name = node_name
    info = json.loads(server.get(server.build(model), "info").content)
    assert info["Bindings"] == [name, "y"]
    assert any(f"[ONNX Layer: {node_name}]" in layer["Metadata"] for layer in info["Layers"])


def test_without_inspector_serialize_the_layers_are_in_the_log_until_they_are_asked_for(server):
    model = models.dense()
    record = server.build(model, {"inspector_serialize": False})
    assert not list(server.entry(record).glob("engine_info_*"))
    assert "inspector_serialize" in problem(server.get(record, "info"), 404, "not_found")
    logged = json.loads(server.get(record, "log").text.rpartition("engine info: ")[2])
    assert logged["Bindings"] == ["x", "y"]

    later = server.post(model)
    assert (later.status_code, later.json()["engine"]) == (200, record["engine"])
    assert server.get(record, "info").json() == logged


def test_an_engine_that_is_not_kept_waits_outside_the_cache_for_a_while(server):
    model = models.dense()
    record = server.build(model, {"use_static_engine": False})
    assert record["engine"]["kept"] is False
    assert not list(server.entry(record).glob("*.engine"))
    engine = server.get(record, "blob").content
    assert hashlib.sha256(engine).hexdigest() == record["engine"]["sha256"]

    second = server.build(model, {"use_static_engine": False})
    assert server.client.get(record["links"]["blob"]).content == engine
    kept = server.post(model)
    assert (kept.status_code, kept.json()["engine"]) == (200, second["engine"] | {"kept": True})
    assert server.builds_of(record) == 2


def test_several_profiles_and_a_shape_input(server):
    nodes = [
        helper.make_node("Mul", ["input:0", "w"], ["h"]),
        helper.make_node("Reshape", ["h", "onnx::Shape_1"], ["y"]),
    ]
    inputs = [models.tensor("input:0", ["n", 6]), models.tensor("onnx::Shape_1", [2], TensorProto.INT64)]
    model = models.model(nodes, inputs, [models.tensor("y", None)], [models.weight("w", 6)])
    profiles = [
        {
            "input:0": {"min": [1, 6], "opt": [2, 6], "max": [4, 6]},
            "onnx::Shape_1": {"min": [2, 3], "opt": [4, 3], "max": [8, 3]},
        },
        {"input:0": [16, 6], "onnx::Shape_1": [32, 3]},
    ]
    data, shape, _ = server.get(server.build(model, {"profiles": profiles}), "info").json()["I/O Tensors"]
    ranges = [(it["MinShape"][0], it["OptShape"][0], it["MaxShape"][0]) for it in data["ProfileInfo"]]
    assert ranges == [(1, 2, 4), (16, 16, 16)]
    assert shape["IsShapeInferenceIO"] is True


def test_a_min_of_zero_and_no_opt(server):
    record = server.build(models.dense("n"), models.batches("x", 0, 4, 32))
    (profile,) = server.get(record, "info").json()["I/O Tensors"][0]["ProfileInfo"]
    assert (profile["MinShape"], profile["OptShape"], profile["MaxShape"]) == ([0, 32], [4, 32], [4, 32])


def test_an_input_with_no_shape_takes_its_rank_from_the_profile(server):
    model = models.dense()
    model.graph.input[0].type.tensor_type.ClearField("shape")
    problem(server.post(model), 422, "profile_required")
    record = server.build(model, {"profiles": [{"x": [3, 32]}]})
    assert server.get(record, "info").json()["I/O Tensors"][0]["Dimensions"] == [3, 32]


def test_compute_capabilities_and_the_workspace_reach_tensorrt(server):
    model = models.conv()
    one = server.build(model, {"target": {"compute_capability": "sm_89"}})
    assert one["target"]["compute_capability"] == ["8.9"]
    assert server.post(model, {"target": {"compute_capability": [8.9]}}).status_code == 200
    assert "SM75" in problem(server.post(models.dense(), {"target": {"compute_capability": [75]}}), 422, "build_failed")

    starved = server.post(model, {"builder": {"workspace_mib": 0}})
    assert "workspace_mib" in problem(starved, 422, "out_of_memory")
    assert starved.json()["retryable"] is True


def test_dead_nodes_functions_and_sparse_weights_build(server):
    body = [
        helper.make_node("Constant", [], ["k"], value=models.weight("", 32, 32)),
        helper.make_node("MatMul", ["a", "k"], ["b"]),
    ]
    function = helper.make_function("local", "Project", ["a"], ["b"], body, [helper.make_opsetid("", 17)])
    nodes = [
        helper.make_node("Det", ["x"], ["unused"]),
        helper.make_node("Add", ["p", "sparse"], ["y"]),
        helper.make_node("Project", ["x"], ["p"], domain="local"),
    ]
    model = models.model(
        nodes, [models.tensor("x", [1, 32])], [models.tensor("y", None)], domains=["local"], functions=[function]
    )
    indices = helper.make_tensor("", TensorProto.INT64, [2], [3, 9])
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(models.weight("sparse", 2), indices, [32]))
    assert server.get(server.build(model), "blob").content.startswith(b"vtrt")


@pytest.mark.parametrize(
    ("element", "built_as", "warnings"), [(TensorProto.UINT8, "UInt8", 0), (TensorProto.DOUBLE, "Float", 1)]
)
def test_uint8_builds_and_double_builds_with_a_warning(server, element, built_as, warnings):
    nodes = [helper.make_node("Cast", ["x"], ["f"], to=TensorProto.FLOAT), helper.make_node("Add", ["f", "w"], ["y"])]
    model = models.model(nodes, [models.tensor("x", [4], element)], [models.tensor("y", [4])], [models.weight("w", 4)])
    record = server.build(model)
    assert server.get(record, "info").json()["I/O Tensors"][0]["DataType"] == built_as
    assert sum("'x' is float32" in warning for warning in record["warnings"]) == warnings


def test_the_log_level_sets_how_much_is_kept(server):
    logs = [
        server.get(server.build(models.dense(), {"debug": {"log_level": level}}), "log").text
        for level in ("warning", "info", "verbose")
    ]
    assert [(" INFO " in log, " VERBOSE " in log) for log in logs] == [(False, False), (True, False), (True, True)]


def test_probes_targets_and_the_openapi_page(server):
    assert [server.client.get(path).status_code for path in ("/healthz", "/readyz", "/docs")] == [200] * 3
    (target,) = server.client.get("/targets").json()["items"]
    assert (target["backend"], "8.9" in target["compute_capability"]) == ("tensorrt-rtx", True)

    response = server.client.get("/openapi.json")
    document = response.json()
    referenced = {part.partition('"')[0] for part in response.text.split("#/components/schemas/")[1:]}
    assert {"Options", "Record", "Problem"} <= referenced <= document["components"]["schemas"].keys()
    bodies = document["paths"]["/engines"]["post"]["requestBody"]["content"]
    assert "model" in bodies["multipart/form-data"]["schema"]["properties"]
    for example in bodies["application/json"]["examples"].values():
        problem(server.client.post("/engines", json=example["value"]), 422, "blob_missing")


def test_a_request_that_changes_a_label_is_told_both_values(server):
    server.build(model := models.dense(), {"labels": {"stage": "test", "team": "a"}})
    (warning,) = server.post(model, {"labels": {"stage": "prod", "team": "a", "new": "1"}}).json()["warnings"]
    assert "'stage' was 'test'" in warning
    assert "to 'prod'" in warning
    assert server.post(model, {"labels": {"stage": "prod"}}).json()["warnings"] == []


def test_a_lost_table_is_there_again_when_the_next_request_is_answered(server):
    model, options, data = models.conv(), {"precision": "int8"}, models.images()
    record = server.build(model, options, calibration_data=data)
    table = server.get(record, "calibration").content
    flip(server.table(record))
    assert "the engine is sound" in problem(server.get(record, "calibration"), 404, "not_found")
    hit = server.post(model, options, calibration_data=data).json()
    assert (hit["cached"], hit["engine"], hit["warnings"]) == (True, record["engine"], record["warnings"])
    assert (server.get(record, "calibration").content, server.builds_of(record)) == (table, 1)

import numpy as np
import onnx

from tests.service.build.partition.helpers import floats, parsed, run
from tests.support import models
from tests.support.server import problem
from trtcache.parts import part_error_detail

_PARTITION = {"partition": True, "profiles": [{"x": {"min": [1, 32], "max": [8, 32]}}]}


def _with_det():
    text = """(float[n,32] x) => (float[n,32] y) {
        a = MatMul(x, w1)  b = Tanh(a)  c = Reshape(b, cubes)  d = Det(c)
        e = Tile(d, four)  f = Add(e, b)  y = MatMul(f, w2) }"""
    return parsed(text, w1=(32, 32), w2=(32, 32), cubes=np.int64([0, 8, 2, 2]), four=np.int64([1, 4]))


def test_an_analysis_lists_what_is_unsupported_and_builds_nothing(server):
    model, before = _with_det(), server.files("engines")
    analysis = server.post(model, route="/analyses").json()
    assert [(it["operator"], it["node"]) for it in analysis["unsupported"]] == [("Det", "D")]
    assert [group["nodes"] for group in analysis["groups"]] == [["A", "B", "C"], ["E", "F", "Y"]]
    assert server.client.post("/analyses", json={"model": models.digest(model)}).json() == analysis
    assert server.files("engines") == before


def test_what_an_analysis_lets_in_is_still_refused_for_a_build(server):
    model = models.prequantized(np.uint8(128))
    assert server.post(model, route="/analyses").json()["supported"] is False
    assert "symmetric" in problem(server.post(model, wait=0), 422, "unsupported_operator")


def test_the_parts_are_engines_of_their_own_and_give_the_whole_models_outputs(server):
    model = _with_det()
    assert "partition" in problem(server.post(model, _PARTITION | {"partition": False}), 422, "unsupported_operator")
    record = server.build(model, _PARTITION)
    assert (record["engine"], [part["kind"] for part in record["parts"]]) == (None, ["engine", "onnx", "engine"])
    tensors = {"x": floats(5, 32)}
    for part in record["parts"]:
        tensors |= run(server.client.get(part["links"]["model"]).content, tensors)
    np.testing.assert_array_equal(tensors["y"], run(model, tensors)["y"])
    first, _, last = record["parts"]
    assert all(server.client.get(part["links"]["blob"]).content[:4] == b"vtrt" for part in (first, last))
    assert "parts" in problem(server.get(record, "blob"), 404, "not_found")
    problem(server.get(record, "parts/3/model"), 404, "not_found")

    assert server.post(model, _PARTITION).json() == record | {"cached": True, "miss": None}
    server.client.delete(f"/engines/{last['key']}")
    for blob in server.cache.glob(f"v1/blobs/*/{models.digest(server.client.get(last['links']['model']).content)[7:]}"):
        blob.unlink()
    asked = server.post(model, _PARTITION, dry_run=True).json()
    assert (asked["status"], "a part" in asked["miss"]["summary"]) == ("absent", True)
    server.build(model, _PARTITION)
    assert [server.builds_of(it) for it in (record, first, last)] == [1, 1, 2]
    server.client.put(f"/engines/{record['key']}/pin")
    problem(server.client.delete(f"/engines/{first['key']}"), 409, "in_use")


def test_int8_parts_are_calibrated_on_what_reaches_them(server):
    options = _PARTITION | {"precision": "int8", "accuracy": {"on_miss": "warn"}}
    record = server.build(_with_det(), options, calibration_data=floats(8, 32))
    engines = [server.get(part).json() for part in record["parts"] if part["key"]]
    assert [(it["precision"], it["calibration"]["samples"]) for it in engines] == [("int8", 8)] * 2


def test_a_part_that_fails_fails_the_whole(server):
    response = server.post(_with_det(), _PARTITION | {"target": {"compute_capability": "7.5"}})
    assert problem(response, 422, "build_failed").startswith("Part ")


def test_a_node_that_fails_only_in_a_later_profile_stays_onnx(server):
    model = parsed("""(float[1,n] x) => (float[1,n] y) {
        a = Abs(x)  b = Sqrt(a)  c = Tanh(b)  k = Shape<start=1>(x)  y, i = TopK(c, k) }""")
    options = {"profiles": [{"x": [1, 10]}, {"x": [1, 4000]}]}
    detail = problem(server.post(model, options), 422, "unsupported_operator")
    assert "Set `partition` to" in detail
    # If this model were a part, its whole model would have set the option already.
    as_part = part_error_detail(2, detail)
    assert (as_part.count("`partition`"), "Download part 2 as ONNX" in as_part) == (1, True)
    assert "Set `partition`" not in as_part
    engine, rest = server.build(model, options | {"partition": True})["parts"]
    assert (engine["kind"], [it["node"] for it in rest["reasons"]]) == ("engine", ["Y"])


def test_a_wholly_supported_model_is_one_engine(server):
    record = server.build(models.dense(), {"partition": True})
    assert (record["parts"], record["engine"]["kept"]) == (None, True)


def test_folding_lets_tensorrt_build_and_the_saved_model_shows_it_either_way(server):
    model = parsed("(float[4,2] x) => (float[4,2] y) {d = Det(w)  y = Mul(x, d)}", w=(2, 3, 3))
    debug = {"debug": {"save_model": True}}
    failed = server.post(model, debug).json()
    assert failed["code"] == "unsupported_operator"
    given = onnx.load_from_string(server.get(failed, "model").content)
    assert [node.op_type for node in given.graph.node] == ["Det", "Mul"]
    folded = server.get(server.build(model, debug | {"fold_constants": True}), "model").content
    assert [node.op_type for node in onnx.load_from_string(folded).graph.node] == ["Mul"]
    np.testing.assert_array_equal(run(folded, {"x": floats(4, 2)})["y"], run(model, {"x": floats(4, 2)})["y"])


def test_a_model_that_is_asked_for_later_is_lowered_again_and_not_built(server):
    model = models.conv()
    record = server.build(model, {"precision": "fp16"})
    assert "save_model" in problem(server.get(record, "model"), 404, "not_found")
    again = server.post(model, {"precision": "fp16", "debug": {"save_model": True}}).json()
    assert (again["engine"], again["created_at"], server.builds_of(record)) == (
        record["engine"],
        record["created_at"],
        1,
    )
    saved = onnx.load_from_string(server.client.get(again["links"]["model"]).content)
    assert "Cast" in {node.op_type for node in saved.graph.node}
    server.client.delete(f"/engines/{record['key']}")
    problem(server.get(record, "model"), 404, "not_found")


def test_a_request_that_joins_a_running_build_gets_its_model(server):
    with server.held_build() as post:
        record = post(wait=0).json()
        server.worker()
        post({"debug": {"save_model": True}}, wait=0)
    assert "model" in server.get(record, params={"wait": 150}).json()["links"]

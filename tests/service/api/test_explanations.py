import numpy as np
import onnx
from onnx import helper

from tests.support import models
from tests.support.server import problem


def _tuned(model):
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    copy.graph.initializer[0].CopyFrom(models.weight("w", 32, 32))
    return copy


def test_a_miss_names_the_nearest_entry_and_what_differs(server):
    model = models.dense(name="explained")
    first = server.build(model)
    assert (first["miss"]["nearest"], first["miss"]["changed"]) == (None, ["graph"])
    plain = server.build(model, {"builder": {"tf32": False}})
    assert plain["miss"]["summary"] == f"It differs from {first['key'][:12]} in builder.tf32 (true, now false)."
    assert server.get(plain).json()["miss"] == plain["miss"]
    assert server.post(model).json()["miss"] is None

    longer = _tuned(model)
    longer.graph.node[1].CopyFrom(helper.make_node("Tanh", ["h"], ["y"]))
    for asked, options, nearest, changed in (
        (_tuned(model), {}, first, ["weights"]),
        (_tuned(model), {"builder": {"tf32": False}}, plain, ["weights"]),
        (longer, {}, first, ["graph"]),
        (model, {"precision": "fp16"}, first, ["precision"]),
        (model, {"target": {"compute_capability": 89}}, first, ["target.compute_capability"]),
    ):
        miss = server.post(asked, options, dry_run=True).json()["miss"]
        assert (miss["nearest"], miss["changed"]) == (nearest["key"], changed)


def test_calibration_is_explained_drawn_and_compared(server):
    model, data, int8 = models.conv(), models.images(), {"precision": "int8"}
    plain, record = (
        server.build(model, {"inspector_serialize": False}),
        server.build(model, int8, calibration_data=data),
    )
    other_data = server.post(model, int8, dry_run=True, calibration_data=models.images()).json()["miss"]
    assert (other_data["nearest"], other_data["changed"]) == (record["key"], ["calibration_data"])
    mse = server.post(model, int8 | {"calibration": {"method": "mse"}}, dry_run=True, calibration_data=data)
    assert mse.json()["miss"]["changed"] == ["calibration.method"]

    drawn = server.get(record, "calibration/histograms", params={"tensor": "x"}).json()
    scale = models.table_scales(server.get(record, "calibration").text)["x"]
    histogram = drawn["histogram"]
    assert (sum(histogram["counts"]), histogram["largest"]) == (data.size, np.abs(data).max())
    assert {"name": "x", "threshold": 127 * scale} in drawn["tensors"]
    problem(server.get(record, "calibration/histograms", params={"tensor": "none"}), 404, "not_found")

    diff = server.get(plain, f"diff/{record['key']}").json()
    assert (diff["changed"], diff["sizes"]) == (["precision"], [plain["engine"]["size"], record["engine"]["size"]])
    assert {"name": "conv2", "was": "Float", "now": "Int8"} in diff["layers"]
    same = server.get(record, f"diff/{record['key']}").json()
    assert same["changed"] == same["layers"] == []


def test_a_record_is_found_by_its_engines_digest_or_by_text(server):
    record = server.build(models.dense(), {"labels": {"model": "100%_Detector.onnx"}})

    def found(**query):
        return [item["key"] for item in server.client.get("/engines", params=query).json()["items"]]

    assert found(sha256=record["engine"]["sha256"].upper()) == [record["key"]]
    assert found(q="%_detec") == found(q=record["key"][:16]) == found(q=record["graph_hash"]) == [record["key"]]
    assert found(q="100_") == found(sha256="0" * 64) == []


def test_a_miss_is_explained_by_the_entry_in_the_same_precision_and_names_nodes(server):
    model, data = models.fragile()
    int8 = {"precision": "int8", "accuracy": {"on_miss": "warn"}}
    first = server.build(model, int8 | {"keep_float": ["second"]}, calibration_data=data)
    server.build(model)
    other = int8 | {"keep_float": ["sec*", "third"], "calibration": {"method": "minmax"}}
    miss = server.post(model, other, calibration_data=data, dry_run=True).json()["miss"]
    assert (miss["nearest"], miss["changed"]) == (first["key"], ["keep_float", "calibration.method"])
    assert miss["differences"][0] == {"what": "keep_float", "was": ["second"], "now": ["second", "third"]}
    assert "keep_float (second, now second and third)" in miss["summary"]

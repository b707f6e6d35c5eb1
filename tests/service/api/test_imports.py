import hashlib
import json
import pickle

import pytest

from tests.support import models
from tests.support.server import problem, run
from tests.support.signing import RTX_TARGET, plan
from trtcache import Client
from trtcache.errors import NotFoundError, TargetUnavailableError

JETSON = {"platform": "linux-arm64", "compute_capability": "sm_87", "gpu": "Orin"}
LAYER = {"Name": "fc", "LayerType": "gemm", "Inputs": [{"Name": "x", "Format/Datatype": "Row major linear FP8"}]}


def classic():
    return plan(b"ftrt", (10, 3, 0, 30))


def with_prefix(data):
    metadata = json.dumps({"names": {"0": "person"}}).encode()
    return len(metadata).to_bytes(4, "little") + metadata + data


def post(server, engine, target, **parts):
    files = {"engine": ("model.engine", engine)} | {name: (name, data) for name, data in parts.items()}
    return server.client.post("/imports", files=files, data={"target": json.dumps(target)})


def test_a_real_plan_gets_a_key_of_its_own_and_answers_no_build(server):
    built = server.build(model := models.dense(), {"target": {"compute_capability": "8.9"}})
    data = server.get(built, "blob").content
    server.client.delete(f"/engines/{built['key']}").raise_for_status()
    first = post(
        server, with_prefix(data), RTX_TARGET | {"platform": built["target"]["platform"]}, labels=b'{"a": "1"}'
    )
    record = first.json()
    assert (first.status_code, record["target"], record["labels"]) == (201, built["target"], {"a": "1"})
    assert (record["source"]["imported"], record["source"]["name"], record["precision"]) == (
        True,
        "model.engine",
        "unknown",
    )
    assert server.get(record, "blob").content == data
    assert '"person"' in server.get(record, "log").text
    assert "never loaded" in problem(server.get(record, "info"), 404, "not_found")
    again = post(server, data, built["target"])
    assert (again.status_code, again.json()["key"]) == (200, record["key"])
    assert post(server, data, RTX_TARGET | {"compute_capability": "default"}).json()["key"] != record["key"]
    assert server.post(model, {"target": {"compute_capability": "8.9"}}, dry_run=True).json()["status"] == "absent"


@pytest.mark.parametrize(
    ("data", "target", "code", "said"),
    [
        (plan()[:-1], RTX_TARGET, "invalid_import", "cut short"),
        (with_prefix(plan())[:-1], RTX_TARGET, "invalid_import", "cut short"),
        (plan()[:20], RTX_TARGET, "invalid_import", "neither"),
        (pickle.dumps({"engine": plan()}), RTX_TARGET, "invalid_import", "never opened"),
        (plan(), RTX_TARGET | {"backend": "tensorrt"}, "invalid_import", "says TensorRT-RTX 1.7.1.116"),
        (plan(), RTX_TARGET | {"version": "1.71"}, "invalid_import", "says TensorRT-RTX 1.7.1.116"),
        (plan(), RTX_TARGET | {"gpu": "L4"}, "invalid_import", "no gpu"),
        (plan(), {"compute_capability": "8.9"}, "invalid_options", "--platform"),
        (plan(), {"platform": "linux-x86_64"}, "invalid_options", "--compute-capability"),
        (plan(), RTX_TARGET | {"platfrom": "x"}, "invalid_options", "platform"),
        (classic(), JETSON | {"compute_capability": "default"}, "invalid_options", "--compute-capability"),
        (classic(), JETSON | {"compute_capability": "8.6,8.7"}, "invalid_import", "one compute capability"),
        (plan(b"ptrt"), JETSON, "invalid_options", "full version"),
        (plan(b"ptrt"), JETSON | {"version": "10.3.0"}, "invalid_import", "before 10"),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_what_is_not_whole_or_not_stated_is_refused(server, data, target, code, said):
    assert said in problem(post(server, data, target), 422, code)
    assert server.client.get("/engines", params={"sha256": hashlib.sha256(data).hexdigest()}).json()["items"] == []


def test_bad_side_files_are_refused(server):
    for info in (b"[]", b'{"Layers": [{"Name": 1}]}', b'{"Layers": [], "I/O Tensors": [{}]}', b"\xff"):
        problem(post(server, plan(), RTX_TARGET, info=info), 422, "invalid_import")
    problem(post(server, plan(), RTX_TARGET, calibration_table=b"no table"), 422, "invalid_calibration")
    problem(post(server, plan(), RTX_TARGET, labels=b'{"a=b": "c"}'), 422, "invalid_options")
    problem(post(server, plan(), RTX_TARGET, sha256=b"ab" * 32), 422, "digest_mismatch")
    problem(server.client.post("/imports", json={}), 422, "invalid_options")


def test_a_jetson_plan_with_its_info_and_table_is_aliased_and_pulled(server, tmp_path):
    (path := tmp_path / "model.engine").write_bytes(classic())
    (info := tmp_path / "layers.json").write_text(json.dumps({"Layers": [LAYER], "Bindings": ["x"]}), "utf-8-sig")
    (table := tmp_path / "table").write_bytes(b"TRT-100300-EntropyCalibration2\r\nx: 3c010a14\r\n")
    with Client(str(server.client.base_url), cache_dir=tmp_path) as client:
        record = client.import_engine(path, JETSON, info=info, calibration_table=table)
        assert (record.target.version, record.target.platform, record.precision) == (
            "10.3.0.30",
            "linux-aarch64",
            "fp8",
        )
        assert client.info(record.key)["Bindings"] == ["x"]
        assert client.table(record.key).endswith(b"x: 3c010a14\n")
        assert "was not used" in client.import_engine(path, JETSON, precision="int8").warnings[0]

        record = client.import_engine(path, JETSON | {"gpu": "Orin Nano"}, precision="fp16")
        client.set_alias("jetson", [record.key])
        client.fetch(client.resolve("jetson", version="10.3", compute_capability="8.7"), tmp_path / "pulled")
        assert (tmp_path / "pulled").read_bytes() == path.read_bytes()
        with pytest.raises(TargetUnavailableError):
            client.resolve("jetson", compute_capability="8.9")
        with pytest.raises(NotFoundError, match="import"):
            client.export(record.key, tmp_path / "triton.tar", "triton")


@pytest.mark.parametrize(
    ("field", "value", "example"),
    [
        ("platform", "jetson", "linux-aarch64 for a Jetson"),
        ("platform", "jetson-orin", "linux-aarch64 for a Jetson"),
        ("gpu", "?", "such as Orin"),
        ("version", "ten", "such as 10.3.0.30"),
    ],
)
def test_a_malformed_target_is_answered_with_an_example(server, field, value, example):
    assert example in problem(post(server, classic(), JETSON | {field: value}), 422, "invalid_options")


@pytest.mark.parametrize(("stated", "detected"), [("linux-arm64", "linux-aarch64"), ("Linux/AMD64", "linux-x86_64")])
def test_a_platform_is_stored_as_a_node_detects_it(server, stated, detected):
    assert post(server, classic(), JETSON | {"platform": stated}).json()["target"]["platform"] == detected


def test_a_contradicting_name_is_reported_for_a_plan_that_was_imported_before(server):
    engine, target = plan(), {"target": json.dumps(RTX_TARGET)}
    assert post(server, engine, RTX_TARGET).json()["warnings"] == []
    again = server.client.post("/imports", files={"engine": ("graph_sm86.engine", engine)}, data=target).json()
    assert (again["cached"], ["name says compute capability 8.6" in it for it in again["warnings"]]) == (True, [True])


def test_the_command_imports_the_cache_folder_of_onnx_runtime(tmp_path):
    (folder := tmp_path / "ort").mkdir()
    for name in ("graph_1_0_0_fp16_sm87.engine", "graph_1_1_1_fp16_sm89.engine", "graph_1_0_0_fp16_sm87.profile"):
        (folder / name).write_bytes(classic())
    flags = ["--platform=linux-aarch64", "--compute-capability=8.7", "--gpu=Orin", "--cache-dir", tmp_path / "cache"]
    (cut := tmp_path / "cut.engine").write_bytes(classic()[:-1])
    assert "cut short" in run("import", folder, cut, *flags).stderr
    assert not (tmp_path / "cache").exists()
    result = run("import", folder, *flags)
    assert (len(result.stdout.split()), result.stderr.count("name says compute capability 8.9")) == (2, 1), (
        result.stderr
    )

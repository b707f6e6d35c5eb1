import pickle
import socket

import numpy as np
import pytest
from onnx import TensorProto, helper

from tests.support import models
from tests.support.server import eventually, problem

_INT8 = {"precision": "int8"}
_EXTERNAL, _WEIGHTS = models.split_external(models.dense(), "model.onnx.data")


def _string_input():
    cast = helper.make_node("Cast", ["text"], ["y"], to=TensorProto.FLOAT)
    return models.model([cast], [models.tensor("text", [1], TensorProto.STRING)], [models.tensor("y", [1])])


def _outside(location):
    model, weights = models.split_external(models.dense(), location)
    return {"model": model, "external": {location: weights}}


@pytest.fixture(autouse=True)
def _nothing_is_left_behind(server):
    folders = ("engines", "calibration", "blobs", "labels", "tmp")
    before = server.files(*folders)
    yield
    eventually(lambda: server.files(*folders) == before, seconds=20)


@pytest.mark.parametrize(
    ("request_parts", "code", "words"),
    [
        ({"model": b""}, "invalid_model", "empty"),
        ({"model": b"version https://git-lfs.github.com/spec/v1\n"}, "invalid_model", "git lfs pull"),
        ({"model": b"\r\n<!DOCTYPE html><html>"}, "invalid_model", "HTML"),
        ({"model": pickle.dumps({"weight": 1}, 2)}, "invalid_model", "PyTorch checkpoint"),
        ({"model": b"vtrt" + bytes(60)}, "invalid_model", "TensorRT engine"),
        ({"model": models.as_bytes(models.dense())[:2000]}, "invalid_model", "cut short"),
        ({"model": _string_input()}, "invalid_model", "'text' (string)"),
        ({"model": _EXTERNAL}, "external_data_missing", "'model.onnx.data'"),
        ({"model": _EXTERNAL, "external": {"model.onnx.data": _WEIGHTS[:-1]}}, "external_data_missing", "cut short"),
        (_outside("../w.bin"), "invalid_model", "'../w.bin'"),
        (_outside("/w.bin"), "invalid_model", "'/w.bin'"),
        ({"model": models.prequantized(np.uint8(128))}, "unsupported_operator", "'quantize' (zero point 128)"),
        ({"model": models.dense("n")}, "profile_required", "axis 0"),
        ({"model": models.dense("n"), "options": models.batches("x", 4, 2, 32)}, "invalid_options", "min <= opt"),
        ({"model": models.dense("n"), "options": models.batches("X", 1, 2, 32)}, "invalid_options", "inputs are 'x'"),
        ({"model": models.dense(), "options": {"precison": "int8"}}, "invalid_options", "precision'"),
        ({"model": models.dense(), "options": {"labels": {"a": "\ud800"}}}, "invalid_options", "not Unicode"),
        ({"model": models.dense(), "options": {"target": {"compute_capability": 90}}}, "target_unavailable", "8.9"),
        ({"model": models.dense(), "options": {"target": {"backend": "tensorrt"}}}, "target_unavailable", "-rtx"),
        ({"model": models.conv(), "options": _INT8}, "calibration_required", "calibration_data"),
        (
            {"model": models.conv(), "options": _INT8, "calibration_data": np.ones((4, 9), "f")},
            "invalid_calibration",
            "'x'",
        ),
        ({"model": models.dense(), "calibration": b"1"}, "invalid_options", "Unknown form part 'calibration'"),
    ],
)
def test_bad_input_is_refused_at_once_with_its_cause(server, request_parts, code, words):
    jobs = server.files("jobs")
    assert words in problem(server.post(**request_parts, wait=0), 422, code)
    assert server.files("jobs") == jobs


def test_the_profile_that_a_refusal_shows_can_be_pasted(server):
    model = models.dense("n")
    example = server.post(model).json()["example"]
    assert server.post(model, example, dry_run=True).json()["status"] == "absent"


@pytest.mark.parametrize("options", [{}, _INT8])
def test_every_unknown_operator_is_named_with_its_node(server, options):
    def branch(node):
        return helper.make_graph([node], "branch", [], [models.tensor(node.output[0], [1, 32])])

    choice = helper.make_node(
        "If",
        ["flag"],
        ["chosen"],
        then_branch=branch(helper.make_node("Inner", ["x"], ["t"], name="in_if")),
        else_branch=branch(helper.make_node("Add", ["x", "w"], ["e"])),
    )
    nodes = [
        helper.make_node("Outer", ["x"], ["o"], name="on_top"),
        choice,
        helper.make_node("Add", ["o", "chosen"], ["y"]),
    ]
    inputs = [models.tensor("x", [1, 32]), models.tensor("flag", [1], TensorProto.BOOL)]
    model = models.model(nodes, inputs, [models.tensor("y", None)], [models.weight("w", 32)])
    response = server.post(model, options, calibration_data={"x": np.ones((2, 32), "f"), "flag": np.ones(2, bool)})
    detail = problem(response, 422, "unsupported_operator")
    assert "Outer node 'on_top'" in detail
    assert "Inner node 'in_if'" in detail

    record = server.client.get(response.headers["location"])
    assert (record.status_code, record.json()["status"], record.json()["error"]["detail"]) == (200, "failed", detail)
    problem(server.get(record.json(), "blob"), 409, "not_ready")


def test_a_shape_input_that_only_tensorrt_finds_is_asked_for(server):
    nodes = [helper.make_node("Add", ["x", "w"], ["h"]), helper.make_node("Pad", ["h", "pads"], ["y"])]
    inputs = [models.tensor("x", [4]), models.tensor("pads", [2], TensorProto.INT64)]
    model = models.model(nodes, inputs, [models.tensor("y", None)], [models.weight("w", 4)])
    assert "values of input 'pads'" in problem(server.post(model), 422, "profile_required")


def test_shapes_that_the_model_cannot_run_at_are_the_profiles_fault(server):
    model = models.dense()
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "width"
    detail = problem(server.post(model, {"profiles": [{"x": {"min": [1, 5], "max": [1, 7]}}]}), 422, "invalid_options")
    assert "profile" in detail


def test_nan_part_way_through_the_data_gives_no_table_and_no_engine(server):
    data = models.images(10)
    data[3, 0, 0, 0] = np.nan
    assert "'x'" in problem(server.post(models.conv(), _INT8, calibration_data=data), 422, "invalid_calibration")


_FORM = {"content-type": "multipart/form-data; boundary=b"}
_PART = b'--b\r\nContent-Disposition: form-data; name="model"'


@pytest.mark.parametrize(
    ("body", "headers", "status", "words"),
    [
        (b"{}", {}, 422, "model: Field required"),
        (b"{'model': 1}", {}, 422, "not valid JSON"),
        (b"[" * 100_000, {}, 422, "not valid JSON"),
        (b'{"model": "sha256:../../x"}', {}, 422, "64 hex digits"),
        (b" " * (2 << 20), {}, 413, "limit"),
        (b"\x08\x07", {"content-type": "application/octet-stream"}, 422, "-F model=@"),
        (b"x", {"content-type": "multipart/form-data"}, 422, "no boundary"),
        (b"not a form", _FORM, 422, "malformed"),
        (_PART + b'; filename="m"\r\n\r\n\x08\x07', _FORM, 422, "ends before its last boundary"),
        (_PART + b"\r\n\r\nmodel.onnx\r\n--b--\r\n", _FORM, 422, "put @ before"),
        (b'--b\r\nContent-Disposition: form-data; name="options"\r\n\r\n{}\r\n--b--\r\n', _FORM, 422, "no part named"),
    ],
    ids=range(11),
)
def test_malformed_bodies(server, body, headers, status, words):
    response = server.client.post("/engines", content=body, headers=headers)
    assert response.status_code == status
    assert words in response.json()["detail"]


@pytest.mark.parametrize(
    ("method", "url", "status", "code"),
    [
        ("GET", "/engines/short", 404, "not_found"),
        ("DELETE", "/engines/%2e%2e", 404, "not_found"),
        ("GET", "/nowhere", 404, "not_found"),
        ("PATCH", "/engines", 405, "method_not_allowed"),
        ("POST", "/engines?wait=3601", 422, "invalid_options"),
        ("POST", "/engines?wait=nan", 422, "invalid_options"),
        ("GET", "/engines?cursor=x", 422, "invalid_options"),
        ("PUT", "/blobs/md5:00", 422, "invalid_options"),
        ("PUT", "/blobs/sha256:" + "0" * 64, 422, "digest_mismatch"),
    ],
)
def test_bad_urls(server, method, url, status, code):
    assert problem(server.client.request(method, url, content=b"{}"), status, code)


def _begin_upload(server, length):
    connection = socket.create_connection(("127.0.0.1", server.client.base_url.port))
    connection.sendall(
        f"PUT /blobs/sha256:{'1' * 64} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n".encode()
    )
    return connection


def test_an_upload_over_the_limit_is_refused_before_it_is_sent(server):
    with _begin_upload(server, 10**12) as connection:
        assert connection.recv(4096).startswith(b"HTTP/1.1 413")


def test_an_upload_streams_to_disk_and_goes_when_it_breaks_off(server):
    with _begin_upload(server, 100 << 20) as connection:
        connection.sendall(bytes(8 << 20))
        assert eventually(lambda: any(path.stat().st_size >= 4 << 20 for path in server.files("tmp")))

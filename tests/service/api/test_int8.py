import os
import time

import numpy as np
import pytest

from tests.support import models
from tests.support.server import problem

_INT8 = {"precision": "int8"}


def test_with_static_engines_off_the_table_and_info_are_kept_and_the_engine_is_not(server):
    model, data, options = models.conv(), models.images(), _INT8 | {"use_static_engine": False}
    record = server.build(model, options, calibration_data=data)
    assert record["calibration"].items() >= {"cached": False, "method": "entropy", "samples": 8, "tensors": 5}.items()
    assert {path.name for path in server.entry(record).iterdir()} == {
        f"engine_info_{record['key']}.json",
        "manifest.json",
        "manifest.json.bak",
        "build.log",
    }
    table = server.table(record).read_text()
    assert table == server.get(record, "calibration").text
    assert table.splitlines()[0].endswith("-EntropyCalibration2")
    assert models.table_scales(table).keys() == {"x", "c1", "r1", "c2", "y"}

    layers = server.get(record, "info").json()["Layers"]
    for name in ("conv1", "conv2"):
        (layer,) = (layer for layer in layers if f"[ONNX Layer: {name}]" in layer["Metadata"])
        assert layer["Inputs"][0]["Datatype"] == "Int8"

    (spooled,) = server.folder.glob(f"trtcache-spool-*/{record['key']}-*")
    os.utime(spooled, (time.time() - 601,) * 2)
    problem(server.get(record, "blob"), 410, "engine_not_kept")
    again = server.build(model, options, calibration_data=data)
    assert again["calibration"] == record["calibration"] | {"cached": True}


def test_builds_that_differ_in_profiles_share_one_calibration_and_other_data_does_not(server):
    model, data = models.conv("n"), models.images()
    small, large = (_INT8 | models.batches("x", 1, high, 32, 8, 8) for high in (2, 4))
    started = [server.post(model, options, calibration_data={"x": data}, wait=0).json() for options in (small, large)]
    first, second = (server.get(record, params={"wait": 150}).json() for record in started)
    assert first["key"] != second["key"]
    assert first["calibration"]["key"] == second["calibration"]["key"]
    assert sorted(record["calibration"]["cached"] for record in (first, second)) == [False, True]

    data[0, 0, 0, 0] += 1
    changed = server.build(model, small, calibration_data={"x": data})
    assert changed["calibration"]["key"] != first["calibration"]["key"]


def test_minmax_maps_the_largest_value_to_127(server):
    data = models.images()
    record = server.build(models.conv(), _INT8 | {"calibration": {"method": "minmax"}}, calibration_data=data)
    table = server.get(record, "calibration").text
    assert table.splitlines()[0].endswith("-MinMaxCalibration")
    assert models.table_scales(table)["x"] == pytest.approx(np.abs(data).max() / 127)


def test_the_table_outlives_a_failed_build_and_the_failure_is_not_cached(server):
    model, data = models.conv(last="Det"), models.images()
    response = server.post(model, _INT8, calibration_data=data)
    assert "Det node 'last'" in problem(response, 422, "unsupported_operator")
    record = server.client.get(response.headers["location"]).json()
    assert server.table(record).read_text() == server.get(record, "calibration").text
    assert not server.entry(record).exists()
    problem(server.post(model, _INT8, calibration_data=data), 422, "unsupported_operator")
    assert server.builds_of(record) == 2


def test_a_model_with_qdq_needs_no_data_and_its_table_is_its_own_scales(server):
    model = models.prequantized()
    record = server.build(model, _INT8)
    assert (record["precision"], record["calibration"]["method"]) == ("int8", "qdq")
    assert models.table_scales(server.get(record, "calibration").text) == {"x": 0.25}
    assert (record["accuracy"]["checked"], "unchecked" in record["warnings"][0]) == (False, True)
    assert server.post(model).json()["key"] == record["key"]


def test_weights_alone_in_int8_do_not_make_a_model_int8(server):
    model = models.prequantized()
    model.graph.node[0].input[0], model.graph.node[2].input[:] = "w", ["x", "dq"]
    problem(server.post(model, _INT8), 422, "calibration_required")
    assert server.post(model, dry_run=True).json()["precision"] == "fp32"


def test_a_float_engine_has_no_table(server):
    assert "not INT8" in problem(server.get(server.build(models.dense()), "calibration"), 404, "not_found")

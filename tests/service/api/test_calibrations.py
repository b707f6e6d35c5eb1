import numpy as np
import pytest

from tests.support import models
from tests.support.server import problem
from trtcache_calibration.tables.formats import read_table

_INT8 = {"precision": "int8"}
_TABLE = "TRT-8601-EntropyCalibration2\nx: 3d000000\n(Unnamed Layer* 3) [Constant]_output: 3c010204\nr1: 3f000000\n"


def test_a_table_is_made_with_no_engine_or_profile_and_a_build_reuses_it(server):
    model, data = models.conv("n"), models.images()
    engines = server.files("engines")
    assert server.post(model, route="/calibrations", calibration_data=data, dry_run=True).json()["status"] == "absent"
    response = server.post(model, route="/calibrations", calibration_data=data)
    record = response.json()
    assert (response.status_code, record["status"], record["samples"], record["tensors"]) == (201, "ready", 8, 5)
    assert models.table_scales(server.client.get(response.headers["location"]).text).keys() == {
        "x",
        "c1",
        "r1",
        "c2",
        "y",
    }
    assert server.client.get(record["links"]["self"]).json() == record
    assert server.files("engines") == engines
    problem(server.get(record), 404, "not_found")

    again = server.post(model, route="/calibrations", calibration_data=data)
    assert (again.status_code, again.json()["cached"]) == (200, True)
    built = server.build(model, _INT8 | models.batches("x", 1, 2, 32, 8, 8), calibration_data=data)
    assert (built["calibration"]["key"], built["calibration"]["cached"]) == (record["key"], True)


def test_another_method_does_not_run_the_model_again(server):
    model, data = models.conv(), models.images()
    server.post(model, route="/calibrations", calibration_data=data)
    scales = {}
    for options in ({"method": "minmax"}, {"method": "percentile", "percentile": 99}, {"method": "mse"}):
        record = server.build(
            model, _INT8 | {"calibration": options, "accuracy": {"on_miss": "warn"}}, calibration_data=data
        )
        assert "Reused the statistics" in server.get(record, "log").text
        scales[options["method"]] = models.table_scales(server.get(record, "calibration").text)["x"]
    assert scales["percentile"] == pytest.approx(np.percentile(np.abs(data), 99) / 127, rel=0.01)
    assert scales["percentile"] < scales["mse"] <= scales["minmax"]


def test_a_calibration_that_breaks_off_publishes_nothing_and_says_why(server):
    data = models.images(10)
    data[3, 0, 0, 0] = np.inf
    before = server.files("calibration", "statistics")
    response = server.post(models.conv(), route="/calibrations", calibration_data=data)
    detail = problem(response, 422, "invalid_calibration")
    assert server.files("calibration", "statistics") == before
    record = server.client.get(response.headers["location"]).json()
    assert record["status"] == "failed"
    assert problem(server.client.get(record["links"]["table"]), 422, "invalid_calibration") == detail
    assert record["key"] not in server.client.get("/engines?status=failed").text
    assert server.client.delete(record["links"]["table"]).status_code == 204
    problem(server.client.get(record["links"]["table"]), 404, "not_found")


def test_a_supplied_table_builds_int8_with_no_data_and_its_form_does_not_count(server):
    model = models.conv()
    record = server.build(model, _INT8, calibration_table=_TABLE.encode())
    assert record["calibration"].items() >= {"method": "supplied", "tensors": 2, "table_entries": 3}.items()
    assert record["accuracy"]["checked"] is False
    assert server.get(record, "info").json()["trtcache"]["layers_by_precision"]["Int8"] >= 2

    forms = [b"\xef\xbb\xbf" + _TABLE.replace("\n", "\r\n\r\n").encode()]
    forms += [
        server.get(record, "calibration", params={"format": form}).content for form in ("tensorrt", "json", "ort")
    ]
    for table in forms:
        assert read_table(table).scales.items() >= {"x": 1 / 32, "r1": 0.5}.items()
        assert server.post(model, _INT8, calibration_table=table).json()["key"] == record["key"]
    renamed = server.post(models.renamed(model), _INT8, calibration_table=_TABLE.replace("r1", "other_r1").encode())
    assert renamed.json()["key"] == record["key"]
    other = server.post(model, _INT8, calibration_table=_TABLE.replace("3f00", "3f01").encode(), dry_run=True)
    assert other.json()["status"] == "absent"


def test_the_caller_chooses_the_header(server):
    record = server.build(models.prequantized())
    text = server.get(record, "calibration", params={"header": "TRT-8601-MinMaxCalibration"}).text
    assert text == "TRT-8601-MinMaxCalibration\nx: 3e800000\n"
    problem(server.get(record, "calibration", params={"header": "TRT-1-A\nx: 0"}), 422, "invalid_options")


@pytest.mark.parametrize(
    ("table", "words"),
    [
        (_TABLE.replace("r1:", "pool5:"), "for another model"),
        ("TRT-8601-EntropyCalibration2\nx: 3d000000\ny: 3d000000\n", "for another model"),
        (_TABLE.replace("3f000000", "7f800000"), "'r1' the scale inf"),
        (_TABLE.replace("3f000000", "7fc00000"), "'r1' the scale nan"),
        ("<html></html>", "table"),
    ],
)
def test_a_bad_table_is_refused_at_once(server, table, words):
    before = server.files()
    assert words in problem(
        server.post(models.conv(), _INT8, calibration_table=table.encode(), wait=0), 422, "invalid_calibration"
    )
    assert server.files() == before


def test_inf_for_a_tensor_that_no_layer_reads_is_no_fault(server):
    assert (
        server.build(models.conv(), _INT8, calibration_table=(_TABLE + "y: 7f800000\n").encode())["calibration"][
            "tensors"
        ]
        == 3
    )


def test_images_with_a_recipe_calibrate_and_arrays_validate(server):
    model = models.picture_model()
    photos = models.zipped(
        {"a/1.PNG": models.picture((255, 0, 0)), "a/2.png": models.picture((0, 90, 0)), ".DS_Store": b"x"}
    )
    assert "preprocess" in problem(server.post(model, _INT8, calibration_data=photos), 422, "invalid_calibration")
    recipe = {"scale": "1/255", "mean": 0.25, "std": 0.5, "resize": "crop"}
    options = _INT8 | {"calibration": {"method": "minmax", "preprocess": recipe}}
    record = server.build(model, options, calibration_data=photos, validation_data=models.images(2)[:, :3] / 4)
    assert models.table_scales(server.get(record, "calibration").text)["x"] == pytest.approx(1.5 / 127)
    assert (record["calibration"]["samples"], record["accuracy"]["data"]) == (2, "validation_data")


def test_samples_of_different_lengths(server):
    samples = {f"{length}.npz": {"x": models.images(1).reshape(1, 64, 32)[:, :length]} for length in (3, 20, 7)}
    model = models.dense()
    model.graph.input[0].CopyFrom(models.tensor("x", ["batch", "length", 32]))
    model.graph.output[0].CopyFrom(models.tensor("y", None))
    options = _INT8 | {"profiles": [{"x": {"min": [1, 1, 32], "max": [2, 32, 32]}}]}
    record = server.build(model, options, calibration_data=models.zipped(samples))
    assert (record["calibration"]["samples"], record["accuracy"]["met"]) == (3, True)


def test_a_recipe_is_refused_when_neither_data_set_has_images(server):
    options = _INT8 | {"calibration": {"preprocess": {"scale": "1/255"}}}
    response = server.post(models.conv(), options, calibration_data=models.images(), validation_data=models.images())
    assert "holds none" in problem(response, 422, "invalid_calibration")


def test_a_percentile_without_its_method_gives_a_warning(server):
    for method, count in (("entropy", 1), ("percentile", 0)):
        options = {"precision": "int8", "calibration": {"method": method, "percentile": 99}}
        record = server.post(models.conv(), options, calibration_data=models.images(), dry_run=True).json()
        assert sum("calibration.percentile was not used" in it for it in record["warnings"]) == count
